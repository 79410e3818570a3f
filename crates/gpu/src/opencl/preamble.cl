// What OpenCL C spells in its own way. The kernels use only these names, and the C that CUDA also accepts.

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

typedef char i8;
typedef short i16;
typedef int i32;
typedef uchar u8;
typedef ushort u16;
typedef uint u32;
#ifdef LACKS_INT64
typedef uint Offset;
#else
typedef long i64;
typedef ulong u64;
typedef ulong Offset;
#endif

#define KERNEL __kernel __attribute__((reqd_work_group_size(WORK_GROUP_SIZE, 1, 1)))
#define FUNCTION static inline __attribute__((always_inline))
#define GLOBAL __global
#define LOCAL __local
#define IN_LOCAL __local
// The longest loops take a driver for the CPU many seconds to compile when they are unrolled, and gain nothing there.
#ifdef IS_CPU
#define UNROLL_ON_GPU _Pragma("unroll 1")
#else
#define UNROLL_ON_GPU UNROLL
#endif
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define GLOBAL_ID ((int)get_global_id(0))
#define GROUP_ID ((int)get_group_id(0))
#define LOCAL_ID ((int)get_local_id(0))

#define float_of_bits(bits) as_float((u32)(bits))
#define double_of_bits(bits) as_double((u64)(bits))
#define bits_of_float(value) as_uint(value)
#define saturate_i64(value) convert_long_sat(value)
#define saturate_u64(value) convert_ulong_sat(value)
#define claim(word, value) (atomic_cmpxchg((word), 0u, (value)) == 0u)
#define high_product mul_hi

#define make_int2(x, y) ((int2)((x), (y)))
#define make_int4(x, y, z, w) ((int4)((x), (y), (z), (w)))
#define make_uint4(x, y, z, w) ((uint4)((x), (y), (z), (w)))
#define make_float4(x, y, z, w) ((float4)((x), (y), (z), (w)))
#define load_float4(address) vload4(0, (address))
#define store_float4(address, value) vstore4((value), 0, (address))
#define add4(a, b) ((a) + (b))

// Only these may fuse a product with a sum. Every other operation rounds as it does on the CPU.
FUNCTION float multiply_add(float a, float b, float sum) { return a * b + sum; }
FUNCTION float4 multiply_add4(float4 a, float4 b, float4 sum) { return a * b + sum; }
FUNCTION float4 scale_add4(float scalar, float4 vector, float4 sum) { return scalar * vector + sum; }
#pragma OPENCL FP_CONTRACT OFF

// Adds the products of the four signed bytes of two words.
FUNCTION int dot_add_bytes(u32 a, u32 b, int sum) {
    int4 products = convert_int4(as_char4(a)) * convert_int4(as_char4(b));
    return (int)((u32)sum + (u32)(products.x + products.y + products.z + products.w));
}

#ifdef DIVIDES_EXACTLY
#define exact_quotient(a, b) ((a) / (b))
#define exact_root(x) sqrt(x)
#else
// OpenCL lets these be a few last places off, but `fma` gives the exact remainder with which to mend them.
FUNCTION float exact_quotient(float a, float b) {
    float rough = ROUGH_QUOTIENT(a, b), near = rough + fma(-rough, b, a) / b, rest = fma(-near, b, a);
    if (!isnormal(near) || !isfinite(rest)) return rough;
    float other = as_float(as_int(near) + ((rest < 0.0f) == (a < 0.0f) ? 1 : -1));
    return fabs(fma(-other, b, a)) < fabs(rest) ? other : near;
}

FUNCTION float exact_root(float x) {
    float rough = sqrt(x), near = rough + fma(-rough, rough, x) / (2.0f * rough);
    return isnormal(near) ? near : rough;
}
#endif

FUNCTION float float_of_half(u16 bits) { return vload_half(0, (const half *)&bits); }

FUNCTION u16 half_of_float(float value) {
    u16 bits = 0;
    vstore_half_rte(value, 0, (half *)&bits);
    return bits;
}

// Four half floats. A device without arithmetic on them has floats that are rounded after each operation.
#ifdef HAS_HALVES
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
typedef half4 Half4;
#define narrow4 convert_half4
#define widen4 convert_float4
FUNCTION Half4 scale_add_half4(float scalar, Half4 vector, Half4 sum) { return mad((half4)((half)scalar), vector, sum); }
#else
typedef float4 Half4;
#define ROUNDED(value) float_of_half(half_of_float(value))
FUNCTION Half4 narrow4(float4 v) { return (float4)(ROUNDED(v.x), ROUNDED(v.y), ROUNDED(v.z), ROUNDED(v.w)); }
#define widen4(v) (v)
FUNCTION Half4 scale_add_half4(float scalar, Half4 vector, Half4 sum) { return narrow4(ROUNDED(scalar) * vector + sum); }
#endif

#define READ_IMAGE __read_only image2d_t
#define WRITE_IMAGE __write_only image2d_t
#define read_texel(image, x, y) read_imagef((image), nearest, (int2)((x), (y)))
#define write_texel(image, x, y, value) write_imagef((image), (int2)((x), (y)), (value))
#ifdef USES_IMAGES
__constant sampler_t nearest = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_NONE | CLK_FILTER_NEAREST;
#endif
