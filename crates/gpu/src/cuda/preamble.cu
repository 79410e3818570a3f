// What CUDA C spells in its own way. NVRTC finds no headers, so this uses none.

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef u64 Offset;

#define KERNEL extern "C" __global__ __launch_bounds__(WORK_GROUP_SIZE, RESIDENT_WORK_GROUPS)
#define FUNCTION static __device__ __forceinline__
#define GLOBAL
#define LOCAL __shared__
#define IN_LOCAL
#define UNROLL_ON_GPU UNROLL
#define BARRIER() __syncthreads()
#define GLOBAL_ID ((int)(blockIdx.x * WORK_GROUP_SIZE + threadIdx.x))
#define GROUP_ID ((int)blockIdx.x)
#define LOCAL_ID ((int)threadIdx.x)

#define float_of_bits(bits) __uint_as_float((u32)(bits))
#define double_of_bits(bits) __longlong_as_double((i64)(bits))
#define bits_of_float(value) __float_as_uint(value)
#define saturate_i64(value) ((value) != (value) ? 0 : __double2ll_rz((double)(value)))
#define saturate_u64(value) ((value) != (value) ? 0 : __double2ull_rz((double)(value)))
#define claim(word, value) (atomicCAS((word), 0u, (value)) == 0u)
#define high_product __umulhi

// The compiler is told to fuse nothing by itself, so each operation rounds as it does on the CPU.
#define multiply_add fmaf
#define exact_quotient(a, b) ((a) / (b))
#define exact_root(x) sqrt(x)

// Adds the products of the four signed bytes of two words.
FUNCTION int dot_add_bytes(u32 a, u32 b, int sum) {
#if __CUDA_ARCH__ >= 610
    return __dp4a((int)a, (int)b, sum);
#else
    for (int shift = 0; shift < 32; shift += 8) sum += (i8)(a >> shift) * (i8)(b >> shift);
    return sum;
#endif
}

// A float4 must be aligned to its size, and a tensor's rows need not be.
FUNCTION float4 load_float4(const float *from) {
    if ((u64)from % 16 == 0) return *(const float4 *)from;
    return make_float4(from[0], from[1], from[2], from[3]);
}

FUNCTION void store_float4(float *to, float4 value) {
    if ((u64)to % 16 == 0) {
        *(float4 *)to = value;
    } else {
        to[0] = value.x, to[1] = value.y, to[2] = value.z, to[3] = value.w;
    }
}

FUNCTION float4 add4(float4 a, float4 b) { return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w); }

FUNCTION float4 multiply_add4(float4 a, float4 b, float4 sum) {
    return make_float4(fmaf(a.x, b.x, sum.x), fmaf(a.y, b.y, sum.y), fmaf(a.z, b.z, sum.z), fmaf(a.w, b.w, sum.w));
}

FUNCTION float4 scale_add4(float scalar, float4 vector, float4 sum) {
    return multiply_add4(make_float4(scalar, scalar, scalar, scalar), vector, sum);
}

FUNCTION float float_of_half(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

FUNCTION u16 half_of_float(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
