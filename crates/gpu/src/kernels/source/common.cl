// Helpers for every kernel.

#define UNROLL _Pragma("unroll")
#define ZERO4 make_float4(0.0f, 0.0f, 0.0f, 0.0f)
#define LOWEST float_of_bits(0xFF800000u)
#define NOT_A_NUMBER float_of_bits(0x7FC00000u)

// The quotient of a number that is not negative and a divisor among the arguments.
#define DIVIDE(number, divisor) ((int)((high_product((u32)(number), (u32)divisor##_factor) + (u32)(number)) >> divisor##_shift))

// The work-items that share a tile form lines of `across`. Neighbours lie in different lines and every other one in
// different columns, because local memory serves a wide load in half the time when pairs of them ask for the same.
#define LINE_OF_ITEM(across) (LOCAL_ID % 2 + LOCAL_ID / (2 * (across)) * 2)
#define COLUMN_OF_ITEM(across) (LOCAL_ID / 2 % (across))

FUNCTION float dot_add4(float4 a, float4 b, float sum) {
    return multiply_add(a.w, b.w, multiply_add(a.z, b.z, multiply_add(a.y, b.y, multiply_add(a.x, b.x, sum))));
}

// Where a pixel starts: a position in a buffer, or a texel of an image.
typedef int2 Spot;
#define spot make_int2

FUNCTION float lane_of(float4 v, int lane) { return lane == 0 ? v.x : lane == 1 ? v.y : lane == 2 ? v.z : v.w; }

FUNCTION float4 first_lanes(float4 v, int count) {
    return make_float4(v.x, count > 1 ? v.y : 0.0f, count > 2 ? v.z : 0.0f, count > 3 ? v.w : 0.0f);
}

// Up to four elements, `step` apart, with zeros after them.
FUNCTION float4 load_lanes(GLOBAL const float *from, int step, int count) {
    if (step == 1 && count >= 4) return load_float4(from);
    return make_float4(from[0], count > 1 ? from[step] : 0.0f, count > 2 ? from[2 * step] : 0.0f,
                       count > 3 ? from[3 * step] : 0.0f);
}

FUNCTION void store_lanes(GLOBAL float *to, int count, float4 v) {
    if (count >= 4) {
        store_float4(to, v);
        return;
    }
    to[0] = v.x;
    if (count > 1) to[1] = v.y;
    if (count > 2) to[2] = v.z;
}

FUNCTION float float_of_bfloat(u16 bits) { return float_of_bits((u32)bits << 16); }

FUNCTION u16 bfloat_of_float(float value) {
    u32 bits = bits_of_float(value);
    return (u16)(value != value ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

#ifndef LACKS_INT64
FUNCTION u64 whole_power(u64 base, u64 exponent) {
    u64 result = 1;
    for (; exponent != 0; exponent >>= 1, base *= base) {
        if (exponent & 1) result *= base;
    }
    return result;
}

// Only the first bad index of a run is reported.
FUNCTION void report_bad_index(GLOBAL u32 *report, u32 launch, int size, i64 index) {
    if (claim(report, launch + 1)) {
        report[1] = (u32)size;
        report[2] = (u32)index;
        report[3] = (u32)((u64)index >> 32);
    }
}
#endif

#define max_or_nan(a, b) ((a) > (b) || (a) != (a) ? (a) : (b))
#define sum_of(a, b) ((a) + (b))

// Combines `value` over a work-group, through `shared`, and gives every work-item the result.
#define WORK_GROUP_REDUCE(shared, value, combine)                                                                  \
    shared[LOCAL_ID] = value;                                                                                      \
    BARRIER();                                                                                                     \
    if (LOCAL_ID < 8) {                                                                                            \
        for (int other = LOCAL_ID + 8; other < WORK_GROUP_SIZE; other += 8) value = combine(value, shared[other]); \
        shared[LOCAL_ID] = value;                                                                                  \
    }                                                                                                              \
    BARRIER();                                                                                                     \
    value = shared[0];                                                                                             \
    for (int other = 1; other < 8; other++) value = combine(value, shared[other]);                                 \
    BARRIER();
