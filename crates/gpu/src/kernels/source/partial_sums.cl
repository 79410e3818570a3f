// The arithmetic of the register-tiled products. In half precision, runs of RUN products are summed as half floats and then
// added to sums of floats, so the error grows no faster with K than it does in floats.

#define RUN 32
#if MULTIPLIES_HALVES
typedef Half4 Factors;
#define factors_of narrow4
#define add_product scale_add_half4
#define DECLARE_SUMS(count) \
    float4 sums[count];     \
    Half4 runs[count];      \
    UNROLL for (int each = 0; each < (count); each++) sums[each] = ZERO4, runs[each] = narrow4(ZERO4);
#define END_RUNS(count) \
    UNROLL for (int each = 0; each < (count); each++) sums[each] = add4(sums[each], widen4(runs[each])), runs[each] = narrow4(ZERO4);
#else
typedef float4 Factors;
#define factors_of(four) (four)
#define add_product scale_add4
#define runs sums
#define DECLARE_SUMS(count) \
    float4 sums[count];     \
    UNROLL for (int each = 0; each < (count); each++) sums[each] = ZERO4;
#define END_RUNS(count)
#endif
