// Reads a column of the RHS as words of 32 bits. A word has PER_WORD values of BITS bits, from its lowest bits up.

#define PER_WORD (32 / BITS)

// Loads `count` words, which are 1, 2 or 4, from an address that is aligned for them all.
FUNCTION void load_words(u32 *words, int count, GLOBAL const u32 *from) {
    if (count == 4) {
        uint4 four = *(GLOBAL const uint4 *)from;
        words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
    } else if (count == 2) {
        uint2 two = *(GLOBAL const uint2 *)from;
        words[0] = two.x, words[1] = two.y;
    } else {
        words[0] = *from;
    }
}

// Loads `count` words from word `first` on, of the column at `start`. Past its end they are zero once they are flipped.
#define PER_ELEMENT_WORD (32 / ELEMENT_BITS)
#define LOAD_RHS(words, count, start, first)                                                          \
    {                                                                                                 \
        UNROLL for (int word = 0; word < (count); word++) (words)[word] = RHS_FLIP;                   \
        if (rhs_IS_WIDE) {                                                                            \
            if ((first) * PER_ELEMENT_WORD < p.rhs_rows) {                                            \
                load_words(words, count, (GLOBAL const u32 *)(rhs + (start)) + (first));              \
            }                                                                                         \
        } else {                                                                                      \
            UNROLL for (int each = 0; each < (count) * PER_ELEMENT_WORD; each++) {                    \
                int at = (first) * PER_ELEMENT_WORD + each, shift = each % PER_ELEMENT_WORD * ELEMENT_BITS; \
                u32 element = at < p.rhs_rows ? rhs[(start) + at * p.rhs_stride] ^ (RHS_FLIP & 0xFF) : 0; \
                (words)[each / PER_ELEMENT_WORD] ^= element << shift;                                 \
            }                                                                                         \
        }                                                                                             \
    }

#ifdef HAS_scales
// How many blocks a run of `count` values can meet.
#define SPANS(count) (((count) + SPAN - 1) / SPAN)

// The whole part of a zero point, and the rest.
#define WHOLE(zero) (HAS_WHOLE_ZEROS ? (zero) : rint(fmin(fmax(zero, -512.0f), 512.0f)))
#define FRACTION(zero) (HAS_WHOLE_ZEROS ? 0.0f : (zero) - WHOLE(zero))

// Value `index` of a word, less the whole part of its zero point. Its bits stay where they are in a half of the word, under
// the exponent that gives the lowest of them a weight of one: a mask and a subtraction, where a conversion would be slower.
// `one` has the bits of 1.0. It is an argument because two constants don't fit the instruction that masks and sets bits.
FUNCTION float value_of(u32 word, int index, float zero, u32 one) {
    int shift = index * BITS % 16;
    u32 bits = (word ^ RHS_FLIP) >> (index * BITS - shift), lift = one + ((u32)(23 - shift) << 23);
    float lifted = float_of_bits((bits & (((1u << BITS) - 1) << shift)) | lift);
    return lifted - (float_of_bits(lift) + WHOLE(zero));
}
#define VALUE(words, index, zero_points) value_of((words)[(index) / PER_WORD], (index) % PER_WORD, (zero_points)[(index) / SPAN], p.one)

// Loads the elements of `scales` or `zeros` for the blocks that one of a column's runs of `count` values meets. Past the
// end of K they are the last block's. Decoding is a step of its own, so that nothing waits for the loads before their turn.
#define BLOCK(count, run, span) ((int)block_of((run) * SPANS(count) + (span), (count) / SPANS(count)))
#define LOAD_BLOCKS(elements, name, count, run, column, starts_inside)                              \
    UNROLL for (int span = 0; span < SPANS(count); span++) {                                        \
        int block = BLOCK(count, run, span);                                                        \
        (elements)[span] = name##_at(column, (starts_inside) && span == 0 ? block : min(block, p.last_block)); \
    }
#define DECODE_BLOCKS(to, elements, name, count, run) \
    UNROLL for (int span = 0; span < SPANS(count); span++) (to)[span] = name##_of((elements)[span], BLOCK(count, run, span));
#else
#define SPANS(count) 1
#define ZEROS_VARY 0
#define scales_Element float
#define zeros_Element float
#define scales_column(column) 0
#define zeros_column(column) 0
#define LOAD_BLOCKS(elements, name, count, run, column, starts_inside)
#define DECODE_BLOCKS(to, elements, name, count, run)
#if BITS == 16
#define VALUE(words, index, zero_points) decode_half((u16)((words)[(index) / 2] >> (index) % 2 * 16))
#else
#define VALUE(words, index, zero_points) float_of_bits((words)[index])
#endif
#endif
