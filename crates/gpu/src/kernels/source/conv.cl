// Convolution as an implicit GEMM, tiled in registers. A work-item keeps PIXELS pixels by four features of one group,
// and takes channels four at a time.

if (GLOBAL_ID >= p.items) return;
int across = (p.features + 3) / 4, down = (p.pixels + PIXELS - 1) / PIXELS;
int pixel = GLOBAL_ID % down * PIXELS, feature = GLOBAL_ID / down % across * 4, group = GLOBAL_ID / down / across;
DECLARE_SUMS(PIXELS)
#pragma unroll 1
for (int tap = 0; tap < p.taps; tap++) {
    // In the padding a spot's first coordinate is negative.
    Spot spots[PIXELS];
    UNROLL for (int r = 0; r < PIXELS; r++) {
        int position = tap_position(&p, origin_of(&p, min(pixel + r, p.pixels - 1)), tap);
        spots[r] = position < 0 ? spot(-1, 0) : x_spot(position);
    }
#pragma unroll 1
    for (int channel = 0; channel < p.channels; channel += 4) {
        int count = p.channels - channel, k = tap * p.channels + channel;
        Factors factors[4];
#pragma unroll
        for (int lane = 0; lane < 4; lane++) {
            factors[lane] = factors_of(lane < count ? rhs_load(group * p.group_step + p.rhs_offset, k + lane, feature) : ZERO4);
        }
#pragma unroll
        for (int r = 0; r < PIXELS; r++) {
            float4 value = spots[r].x < 0 ? ZERO4 : x_load(spots[r], group * p.channels + channel, count);
            UNROLL for (int lane = 0; lane < 4; lane++) runs[r] = add_product(lane_of(value, lane), factors[lane], runs[r]);
        }
        if (channel % RUN == RUN - 4 || count <= 4) {
            END_RUNS(PIXELS)
        }
    }
}
#pragma unroll
for (int r = 0; r < PIXELS; r++) {
    if (pixel + r < p.pixels) {
        EPILOGUE(sums[r], p.out_offset + (pixel + r) * p.out_stride, p.residual_offset + (pixel + r) * p.residual_stride,
                 group * p.features + feature, p.features - feature)
    }
}
