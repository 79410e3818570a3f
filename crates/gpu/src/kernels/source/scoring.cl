// What both kernels of attention share: rows of a KV cache, bands, and the masking of a score.

// The views that `locate_queries` finds.
enum { QUERIES, KEYS, VALUES, OUT, BIAS, FLAGS, OFFSETS, LENGTHS, VIEWS };

#define wide(name) ((u64)(u32)p.name##_high << 32 | (u32)p.name##_low)

// Up to four elements, `step` apart, with zeros after them.
#define LANES(widen)                                                                                          \
    make_float4(widen(from[0]), count > 1 ? widen(from[step]) : 0.0f, count > 2 ? widen(from[2 * step]) : 0.0f, \
                count > 3 ? widen(from[3 * step]) : 0.0f)
FUNCTION float4 load_half_lanes(GLOBAL const u16 *from, int step, int count) { return LANES(float_of_half); }
FUNCTION float4 load_byte_lanes(GLOBAL const i8 *from, int step, int count) { return LANES((float)); }

// The scale at the end of an int8 row, which need not be aligned.
FUNCTION float load_scale(GLOBAL const i8 *from, int step) {
    u32 bits = 0;
    for (int byte = 0; byte < 4; byte++) bits |= (u32)(u8)from[byte * step] << 8 * byte;
    return float_of_bits(bits);
}

// Query i sees the keys from i + start to just before i + end, of the `length` keys that exist.
typedef struct { i64 start, end; int length; } Band;

// Nothing overflows, whatever the offset and the bounds are. Oclgrind cannot run a function that returns a struct.
FUNCTION void find_band(Band *band, i64 offset, u64 before, u64 after, int queries, int length) {
    u64 whole = (u64)queries + (u64)length, from_lowest = (u64)offset + (u64)queries, to_highest = (u64)length - (u64)offset;
    u64 skipped = offset <= -(i64)queries || from_lowest <= before ? 0 : from_lowest - before;
    u64 left = offset >= (i64)length || to_highest <= after ? 0 : to_highest - after - 1;
    band->start = (i64)(skipped < whole ? skipped : whole) - queries;
    band->end = length - (i64)(left < whole ? left : whole);
    band->length = length;
}

FUNCTION int clamped(i64 key, int length) { return key < 0 ? 0 : key > length ? length : (int)key; }

// The keys that queries from `first` to `last` see (part 0), those before them (1), or those after them (2).
FUNCTION int2 keys_of(const Band *band, int first, int last, int part) {
    int start = clamped(first + band->start, band->length), end = clamped(last + band->end, band->length);
    return part == 0 ? make_int2(start, end) : part == 1 ? make_int2(0, start) : make_int2(end, band->length);
}

// Whether a hidden key could have weight beside a score of `max`, as when a finite fill hides a whole row.
#define heeds_hidden(max) (float_of_bits(p.ceiling) != LOWEST && !(float_of_bits(p.ceiling) - (max) < -104.0f))

#ifdef HAS_offsets
#define OFFSET offsets[starts[OFFSETS]]
#else
#define OFFSET ((i64)wide(offset))
#endif
#ifdef HAS_lengths
#define LENGTH clamped(lengths[starts[LENGTHS]], p.key_count)
#else
#define LENGTH p.key_count
#endif
#define FIND_BAND(band) find_band(band, OFFSET, wide(before), wide(after), p.length, LENGTH)

#ifdef IS_CAPPED
#define capped(score) (float_of_bits(p.softcap) * tanh((score) / float_of_bits(p.softcap)))
#else
#define capped(score) (score)
#endif
#ifdef HAS_bias
#define biased(score, key) ((score) + bias[starts[BIAS] + (key) * p.bias_step])
#else
#define biased(score, key) (score)
#endif
#ifdef HAS_flags
#define flag_of(key) (flags[starts[FLAGS] + (key) * p.flags_step] != 0)
#else
#define flag_of(key) 1
#endif

FUNCTION float unless_hidden(const Args *p, float score, int is_seen) {
    return is_seen ? score : p->replaces ? float_of_bits(p->fill) : score + float_of_bits(p->fill);
}

// The score of a key from its product with the query, which sees the keys of `seen`.
#define score_of(product, key, seen)                                                 \
    unless_hidden(&p, biased(capped((product) * float_of_bits(p.scale)), key),       \
                  (key) >= (seen).x && (key) < (seen).y && flag_of(key))

#define result_of(total, sum, band) ((sum) > 0.0f ? (total) / (sum) : p.zero_nan_rows || (band).length == 0 ? 0.0f : NOT_A_NUMBER)
