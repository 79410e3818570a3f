// Convolution as an implicit GEMM, tiled in registers. A work-item keeps PIXELS pixels by four features of one group,
// and takes channels four at a time.

if (GLOBAL_ID >= p.items) return;
int across = (p.features + 3) / 4, down = (p.pixels + PIXELS - 1) / PIXELS;
int pixel = GLOBAL_ID % down * PIXELS, feature = GLOBAL_ID / down % across * 4, group = GLOBAL_ID / down / across;
float4 sums[PIXELS];
#pragma unroll
for (int r = 0; r < PIXELS; r++) sums[r] = ZERO4;
#pragma unroll 1
for (int tap = 0; tap < p.taps; tap++) {
    int positions[PIXELS];
    Spot spots[PIXELS];
#pragma unroll
    for (int r = 0; r < PIXELS; r++) {
        positions[r] = tap_position(&p, origin_of(&p, min(pixel + r, p.pixels - 1)), tap);
        spots[r] = x_spot(max(positions[r], 0));
    }
#pragma unroll 1
    for (int channel = 0; channel < p.channels; channel += 4) {
        int count = p.channels - channel, k = tap * p.channels + channel;
        float4 factors[4];
#pragma unroll
        for (int lane = 0; lane < 4; lane++) {
            factors[lane] = lane < count ? rhs_load(group * p.group_step + p.rhs_offset, k + lane, feature) : ZERO4;
        }
#pragma unroll
        for (int r = 0; r < PIXELS; r++) {
            float4 value = positions[r] < 0 ? ZERO4 : x_load(spots[r], group * p.channels + channel, count);
            sums[r] = scale_add4(value.x, factors[0], sums[r]);
            sums[r] = scale_add4(value.y, factors[1], sums[r]);
            sums[r] = scale_add4(value.z, factors[2], sums[r]);
            sums[r] = scale_add4(value.w, factors[3], sums[r]);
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
