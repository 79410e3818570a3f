// What the kernels of attention share: rows of a KV cache, bands, and the masking of a score.

// The views that `locate_heads` finds. `locate_rows` finds the first ROW_VIEWS of them.
enum { QUERIES, OUT, BIAS, FLAGS, KEYS, VALUES, OFFSETS, LENGTHS, VIEWS, ROW_VIEWS = KEYS };

#define wide(name) ((u64)(u32)p.name##_high << 32 | (u32)p.name##_low)

// These give four features of a row that has `size`, which are `step` apart, with zeros after the last.
#define LANES(widen)                                                                                         \
    make_float4(widen(row[feature * step]), feature + 1 < size ? widen(row[(feature + 1) * step]) : 0.0f,    \
                feature + 2 < size ? widen(row[(feature + 2) * step]) : 0.0f,                                \
                feature + 3 < size ? widen(row[(feature + 3) * step]) : 0.0f)

FUNCTION float4 float_quad(GLOBAL const float *row, int feature, int size, int step, int is_wide) {
    return is_wide ? *(GLOBAL const float4 *)(row + feature) : LANES((float));
}

FUNCTION float4 half_quad(GLOBAL const u16 *row, int feature, int size, int step, int is_wide) {
    if (!is_wide) return LANES(float_of_half);
    uint2 pairs = *(GLOBAL const uint2 *)(row + feature);
    return make_float4(float_of_half((u16)pairs.x), float_of_half((u16)(pairs.x >> 16)), float_of_half((u16)pairs.y),
                       float_of_half((u16)(pairs.y >> 16)));
}

// The row ends in the scale of its bytes.
FUNCTION float4 byte_quad(GLOBAL const i8 *row, int feature, int size, int step, int is_wide) {
    u32 scale = 0;
    if (!is_wide) {
        UNROLL for (int byte = 0; byte < 4; byte++) scale |= (u32)(u8)row[(size + byte) * step] << 8 * byte;
        return scale_add4(float_of_bits(scale), LANES((float)), ZERO4);
    }
    u32 bytes = *(GLOBAL const u32 *)(row + feature);
    scale = *(GLOBAL const u32 *)(row + size);
    float4 four = make_float4((float)(i8)bytes, (float)(i8)(bytes >> 8), (float)(i8)(bytes >> 16), (float)(i8)(bytes >> 24));
    return scale_add4(float_of_bits(scale), four, ZERO4);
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
#define biased(score, row, key) ((score) + bias[starts[BIAS] + (row)[BIAS] + (key) * p.bias_step])
#else
#define biased(score, row, key) (score)
#endif
#ifdef HAS_flags
#define flag_of(row, key) (flags[starts[FLAGS] + (row)[FLAGS] + (key) * p.flags_step] != 0)
#else
#define flag_of(row, key) 1
#endif

FUNCTION float unless_hidden(const Args *p, float score, int is_seen) {
    return is_seen ? score : p->replaces ? float_of_bits(p->fill) : score + float_of_bits(p->fill);
}

// The score of a key from its product with the query that starts at `row`, and sees the keys of `seen`.
#define score_of(product, row, key, seen)                                             \
    unless_hidden(&p, biased(capped((product) * float_of_bits(p.scale)), row, key),   \
                  (!HAS_BAND || ((key) >= (seen).x && (key) < (seen).y)) && flag_of(row, key))

// What is taken off each score before its exponential. While every key is masked, the largest score would give NaN.
#define base_of(max) ((max) == LOWEST ? 0.0f : (max))

#define result_of(total, sum, band) ((sum) > 0.0f ? (total) / (sum) : p.zero_nan_rows || (band).length == 0 ? 0.0f : NOT_A_NUMBER)
