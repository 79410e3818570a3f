// As much of CUDA C as the kernels use, for the host's C++ compiler. C++'s own headers would triple the time to compile.

#include <setjmp.h>
#include <ucontext.h>

#define __CUDA_ARCH__ 900
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
// Blocks run one after another.
#define __shared__ static

struct int2 { int x, y; };
struct int4 { int x, y, z, w; };
// A card copies each of these by one instruction, and so must the host if an audit is to see the same accesses.
#define WIDE(Name, Element, count, ...) \
    struct alignas(4 * count) Name { \
        typedef Element Whole __attribute__((vector_size(4 * count))); \
        Element __VA_ARGS__; \
        Name() = default; \
        template <class... T> Name(Element first, T... rest) { *(Whole *)this = Whole{first, rest...}; } \
        Name(const Name &other) { *this = other; } \
        void operator=(const Name &other) { *(Whole *)this = (Whole) * (const volatile Whole *)&other; } \
    };
WIDE(float4, float, 4, x, y, z, w)
WIDE(uint2, unsigned, 2, x, y)
WIDE(uint4, unsigned, 4, x, y, z, w)
static inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
static inline int2 make_int2(int x, int y) { return {x, y}; }
static inline int4 make_int4(int x, int y, int z, int w) { return {x, y, z, w}; }
static inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

#define ONE(name) \
    static inline float name(float x) { return __builtin_##name##f(x); } \
    static inline double name(double x) { return __builtin_##name(x); }
#define TWO(name) \
    static inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
    static inline double name(double x, double y) { return __builtin_##name(x, y); }
ONE(fabs) ONE(floor) ONE(ceil) ONE(rint) ONE(round) ONE(trunc) ONE(sqrt) ONE(erf)
ONE(exp) ONE(exp2) ONE(expm1) ONE(log) ONE(log2) ONE(log1p)
ONE(sin) ONE(cos) ONE(tan) ONE(asin) ONE(acos) ONE(atan)
ONE(sinh) ONE(cosh) ONE(tanh) ONE(asinh) ONE(acosh) ONE(atanh)
TWO(fmin) TWO(fmax) TWO(fmod) TWO(hypot) TWO(pow) TWO(atan2) TWO(copysign)
#undef ONE
#undef TWO

template <class A, class B> static inline auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> static inline auto max(A a, B b) { return a > b ? a : b; }
template <class T> static inline T abs(T a) { return a < 0 ? -a : a; }

#define __uint_as_float(bits) __builtin_bit_cast(float, (unsigned)(bits))
#define __float_as_uint(value) __builtin_bit_cast(unsigned, (float)(value))
#define __longlong_as_double(bits) __builtin_bit_cast(double, (long long)(bits))
#define __double_as_longlong(value) __builtin_bit_cast(long long, (double)(value))

// A card saturates where C++ leaves the result undefined.
static inline long long __double2ll_rz(double x) {
    return x >= 0x1p63 ? __LONG_LONG_MAX__ : x > -0x1p63 ? (long long)x : -__LONG_LONG_MAX__ - 1;
}
static inline unsigned long long __double2ull_rz(double x) {
    return x >= 0x1p64 ? ~0ull : x > 0 ? (unsigned long long)x : 0;
}

static unsigned long long multiply_adds;

// Rounding twice is close enough, and the host may have no instruction for this.
static inline float fmaf(float a, float b, float sum) { return multiply_adds++, (float)((double)a * b + sum); }
static inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
static inline int __dp4a(int a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
    return multiply_adds++, sum;
}

#define atomicCAS __sync_val_compare_and_swap
#define atomicAdd __sync_fetch_and_add

// The only instructions that are spelt out convert between `value` and the half in `bits`: cvt.f32.f16 and cvt.rn.f16.f32.
#define asm(...) \
    (#__VA_ARGS__[5] == 'f' ? (void)(value = __builtin_bit_cast(_Float16, bits)) \
                            : (void)(bits = __builtin_bit_cast(unsigned short, (_Float16)value)))

namespace host {

static struct { unsigned x; } block, thread;
static void (*body)(const void *const *);
static const void *const *arguments;
// For an audit: what is told of each access, while the block is one of those that are sampled.
static void *meter;
static void (*record)(void *meter, const void *access);
static unsigned barriers;

// A thread that meets barriers is a fibre, which runs from one barrier to the next. It is made once, and then serves every
// block. Switching by `_longjmp` makes no system call.
static jmp_buf scheduler, fibres[1024];
static char stacks[1024][32 << 10];
static unsigned made;
static bool has_ended;

static __attribute__((noinline)) void yield() {
    if (!_setjmp(fibres[thread.x])) _longjmp(scheduler, 1);
}

static void fibre() {
    for (;; has_ended = true) {
        yield();
        body(arguments);
    }
}

static __attribute__((noinline)) bool resume(unsigned index) {
    thread.x = index, has_ended = false;
    if (!_setjmp(scheduler)) _longjmp(fibres[index], 1);
    return has_ended;
}

static __attribute__((noinline)) void make_fibre(unsigned index) {
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack = {stacks[index], 0, sizeof stacks[index]};
    makecontext(&start, fibre, 0);
    thread.x = index;
    if (!_setjmp(scheduler)) setcontext(&start);
}

static void run_block(unsigned threads) {
    while (made < threads) make_fibre(made++);
    // Going both ways shows a missing barrier, whichever thread writes and whichever reads.
    for (unsigned ended = 0; ended == 0; barriers++) {
        for (unsigned index = 0; index < threads; index++) ended += resume(block.x % 2 ? threads - 1 - index : index);
        // Some threads have left while others wait at a barrier.
        if (ended % threads != 0) __builtin_trap();
    }
}

template <class T> static T argument(const void *bytes) {
    T value;
    __builtin_memcpy(&value, bytes, sizeof value);
    return value;
}

struct Call {
    // Braces, unlike parentheses, evaluate their contents in order.
    template <class... T> Call(void (*kernel)(T...), T... values) { kernel(values...); }
};

template <class... T> static void call(void (*kernel)(T...), const void *const *next) {
    Call{kernel, argument<T>(*next++)...};
}

}

#define blockIdx host::block
#define threadIdx host::thread
#define __syncthreads() host::yield()

// Runs a kernel, of whose blocks the meter sees one in `period`, and returns its multiply-adds.
#define EXPORT_KERNEL(kernel, has_barriers) \
    extern "C" unsigned long long launch(unsigned blocks, unsigned threads, const void *const *arguments, void *meter, \
                                         decltype(host::record) record, unsigned period) { \
        host::body = [](const void *const *next) { host::call(kernel, next); }; \
        host::arguments = arguments, host::record = record, multiply_adds = 0; \
        for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) { \
            host::meter = blockIdx.x % period == 0 ? meter : nullptr; \
            if (has_barriers) host::run_block(threads); \
            else for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) host::body(arguments); \
        } \
        return multiply_adds; \
    }
