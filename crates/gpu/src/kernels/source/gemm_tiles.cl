// How `gemm.cl` fills its two tiles. A tile has a line of DEPTH words for each row of the LHS or column of the RHS. A
// word is a float, or four signed bytes. Each work-item makes a few loads, which are wide where the operand allows it.

// The quads of words in a line. An odd number spreads the lines over the banks of local memory.
#define PITCH (DEPTH / 4 + 1)

#ifdef IS_INTEGER
#define K_PER_WORD 4
// The words of the tile that one word of the RHS becomes.
#define GROWTH 1
#define PADDING (lhs_zero[p.lhs_zero_offset] * 0x01010101u)
#define accumulate(a, b, sum) dot_add_bytes(a, b, sum)
#define TILE_WORD(words, index, factors, zero_points) ((words)[index] ^ RHS_FLIP)
#else
#define K_PER_WORD 1
#define GROWTH PER_WORD
#define LHS_FLIP 0u
#define PADDING 0u
#define accumulate(a, b, sum) multiply_add(float_of_bits(a), float_of_bits(b), sum)
#ifdef HAS_scales
#define TILE_WORD(words, index, factors, zero_points) \
    bits_of_float((VALUE(words, index, zero_points) - FRACTION((zero_points)[(index) / SPAN])) * (factors)[(index) / SPAN])
#else
#define TILE_WORD(words, index, factors, zero_points) bits_of_float(VALUE(words, index, zero_points))
#endif
#endif

#define LHS_WORDS (lhs_IS_WIDE ? 4 : 1)
#define LHS_LOADS (ROWS * DEPTH / LHS_WORDS / WORK_GROUP_SIZE)
#define RHS_WORDS (rhs_IS_WIDE && GROWTH < 4 ? 4 / GROWTH : 1)
// The words of the tile that one load of the RHS fills.
#define RHS_FILLS (RHS_WORDS * GROWTH)
#define RHS_LOADS ((COLUMNS * DEPTH / RHS_FILLS + WORK_GROUP_SIZE - 1) / WORK_GROUP_SIZE)

// The line of a load that fills `width` words, and its first word there. Neighbouring work-items load what is adjacent in
// memory: parts of one line if that is contiguous, and otherwise the same word of several lines.
#define LINE(load, width, lines, is_contiguous)                                                        \
    ((is_contiguous) ? LOCAL_ID / (DEPTH / (width)) + (load) * (WORK_GROUP_SIZE / (DEPTH / (width))) \
                     : (LOCAL_ID + (load) * WORK_GROUP_SIZE) % (lines))
#define WORD(load, width, lines, is_contiguous) \
    (((is_contiguous) ? LOCAL_ID % (DEPTH / (width)) : (LOCAL_ID + (load) * WORK_GROUP_SIZE) / (lines)) * (width))
#define LHS_LINE(load) LINE(load, LHS_WORDS, ROWS, LHS_RUNS_ACROSS)
#define LHS_WORD(load) WORD(load, LHS_WORDS, ROWS, LHS_RUNS_ACROSS)
#define RHS_LINE(load) LINE(load, RHS_FILLS, COLUMNS, RHS_RUNS_DOWN)
#define RHS_WORD(load) WORD(load, RHS_FILLS, COLUMNS, RHS_RUNS_DOWN)
#define HAS_RHS_LOAD(load) (COLUMNS * DEPTH / RHS_FILLS >= WORK_GROUP_SIZE || LOCAL_ID < COLUMNS * DEPTH / RHS_FILLS)

#ifdef IS_CONV
// A row is an output pixel. In `w` it has the position of its first tap, as if the padding were in memory.
typedef int4 Row;
#define SHIFTED(start, by) ((int)((u32)(start) + (u32)(by).x * p->step_x + (u32)(by).y * p->step_y + (u32)(by).z * p->step_z))
FUNCTION Row row_of(const Args *p, int row, int group_start, int row_start) {
    Origin origin = origin_of(p, row);
    origin.w = SHIFTED(origin.w - p->x_offset + group_start, origin);
    return origin;
}

// How far the element of a window that is number `k` of K lies from the first: along each axis, and in `w` in memory.
FUNCTION int4 reach_of(const Args *p, int k) {
    int tap = DIVIDE(k, p->channels);
    int4 reach = distance_of(p, tap);
    // The choice also keeps the compiler from working this sum out again for each row.
    reach.w = k < p->k_size ? SHIFTED(k - tap * p->channels, reach) : 0;
    return reach;
}

// All the loads of a work-item in a step have the same part of K, so they share this work.
#define FIND_REACHES(k)          \
    int4 reaches[K_PER_WORD];    \
    UNROLL for (int each = 0; each < K_PER_WORD; each++) reaches[each] = reach_of(&p, (k) + each);
#define IS_WITHIN(row, each, axis) ((u32)((row).axis + reaches[each].axis) < (u32)p.size_##axis)
#define is_inside(row, each) (IS_WITHIN(row, each, x) & IS_WITHIN(row, each, y) & (!IS_VOLUME || IS_WITHIN(row, each, z)))
#define lhs_position(row, k, each) ((int)((u32)(row).w + (u32)reaches[each].w))
#else
typedef int Row;
#define row_of(p, row, product_start, row_start) ((product_start) + (row_start))
#define FIND_REACHES(k)
#define is_inside(row, each) 1
#define lhs_position(row, k, each) ((row) + (lhs_IS_WIDE ? (k) : ((k) + (each)) * p.lhs_step))
#endif

// Loads the words of a row from `k` on. Past the end of K they are zero once they are flipped.
#define LOAD_LHS(words, row, k)                                                                                  \
    if (lhs_IS_WIDE) {                                                                                           \
        UNROLL for (int word = 0; word < LHS_WORDS; word++) (words)[word] = (k) < p.k_size ? padding : LHS_FLIP; \
        if (((k) < p.k_size) & is_inside(row, 0)) {                                                              \
            load_words(words, LHS_WORDS, (GLOBAL const u32 *)(lhs + lhs_position(row, k, 0)));                   \
        }                                                                                                        \
    } else {                                                                                                     \
        (words)[0] = 0;                                                                                          \
        UNROLL for (int each = 0; each < K_PER_WORD; each++) {                                                   \
            u32 element = ((k) + each < p.k_size ? padding : LHS_FLIP) & 0xFF;                                   \
            if (((k) + each < p.k_size) & is_inside(row, each)) element = lhs[lhs_position(row, k, each)];       \
            (words)[0] |= element << 8 * each;                                                                   \
        }                                                                                                        \
    }

// Stores `count` words in a line of a tile, from word `first` on. `value(index)` gives each.
#define STORE_WORDS(tile, line, first, count, value)                                                       \
    if ((count) >= 4) {                                                                                    \
        UNROLL for (int at = 0; at < (count) / 4 * 4; at += 4) {                                           \
            tile[(line) * PITCH + ((first) + at) / 4] = make_uint4(value(at), value(at + 1), value(at + 2), value(at + 3)); \
        }                                                                                                  \
    } else {                                                                                               \
        UNROLL for (int at = 0; at < (count); at++) ((IN_LOCAL u32 *)tile)[(line) * PITCH * 4 + (first) + at] = value(at); \
    }
