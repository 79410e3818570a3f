// What OpenCL C spells in its own way. The kernels use only these names, and the C that CUDA also accepts.

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

typedef char i8;
typedef short i16;
typedef int i32;
typedef long i64;
typedef uchar u8;
typedef ushort u16;
typedef uint u32;
typedef ulong u64;

#define KERNEL __kernel __attribute__((reqd_work_group_size(WORK_GROUP_SIZE, 1, 1)))
#define FUNCTION static inline __attribute__((always_inline))
#define GLOBAL __global
#define LOCAL __local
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

#define make_int2(x, y) ((int2)((x), (y)))
#define make_int4(x, y, z, w) ((int4)((x), (y), (z), (w)))
#define make_float4(x, y, z, w) ((float4)((x), (y), (z), (w)))
#define load_float4(address) vload4(0, (address))
#define store_float4(address, value) vstore4((value), 0, (address))
#define add4(a, b) ((a) + (b))
#define scale_add4(scalar, vector, sum) ((scalar) * (vector) + (sum))
#define multiply_add4(a, b, sum) ((a) * (b) + (sum))

FUNCTION float float_of_half(u16 bits) { return vload_half(0, (const half *)&bits); }

FUNCTION u16 half_of_float(float value) {
    u16 bits = 0;
    vstore_half_rte(value, 0, (half *)&bits);
    return bits;
}

#define READ_IMAGE __read_only image2d_t
#define WRITE_IMAGE __write_only image2d_t
#define read_texel(image, x, y) read_imagef((image), nearest, (int2)((x), (y)))
#define write_texel(image, x, y, value) write_imagef((image), (int2)((x), (y)), (value))
#ifdef USES_IMAGES
__constant sampler_t nearest = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_NONE | CLK_FILTER_NEAREST;
#endif
