// Convolution as an implicit GEMM. A work-item keeps PIXELS pixels by eight features of one group in registers, and
// takes channels four at a time.

if (GLOBAL_ID >= p.items) return;
int across = (p.features + 7) / 8, down = (p.pixels + PIXELS - 1) / PIXELS;
int pixel = GLOBAL_ID % down * PIXELS, feature = GLOBAL_ID / down % across * 8, group = GLOBAL_ID / down / across;
int second = feature + 4 < p.features ? feature + 4 : feature;
Origin origins[PIXELS];
float4 sums[PIXELS][2];
#pragma unroll
for (int r = 0; r < PIXELS; r++) {
    origins[r] = origin_of(&p, min(pixel + r, p.pixels - 1));
    sums[r][0] = sums[r][1] = ZERO4;
}
for (int tap = 0; tap < p.taps; tap++) {
    int positions[PIXELS];
    Spot spots[PIXELS];
#pragma unroll
    for (int r = 0; r < PIXELS; r++) {
        positions[r] = tap_position(&p, origins[r], tap);
        spots[r] = x_spot(max(positions[r], 0));
    }
    for (int channel = 0; channel < p.channels; channel += 4) {
        int count = p.channels - channel, k = tap * p.channels + channel;
        float4 factors[4][2];
#pragma unroll
        for (int lane = 0; lane < 4; lane++) {
            factors[lane][0] = lane < count ? rhs_load(group * p.group_step + p.rhs_offset, k + lane, feature) : ZERO4;
            factors[lane][1] = lane < count ? rhs_load(group * p.group_step + p.rhs_offset, k + lane, second) : ZERO4;
        }
#pragma unroll
        for (int r = 0; r < PIXELS; r++) {
            float4 value = positions[r] < 0 ? ZERO4 : x_load(spots[r], group * p.channels + channel, count);
#pragma unroll
            for (int side = 0; side < 2; side++) {
                sums[r][side] = scale_add4(value.x, factors[0][side], sums[r][side]);
                sums[r][side] = scale_add4(value.y, factors[1][side], sums[r][side]);
                sums[r][side] = scale_add4(value.z, factors[2][side], sums[r][side]);
                sums[r][side] = scale_add4(value.w, factors[3][side], sums[r][side]);
            }
        }
    }
}
#pragma unroll
for (int index = 0; index < 2 * PIXELS; index++) {
    int r = pixel + index / 2, f = feature + index % 2 * 4;
    if (r < p.pixels && f < p.features) {
        EPILOGUE(sums[index / 2][index % 2], p.out_offset + r * p.out_stride, p.residual_offset + r * p.residual_stride,
                 group * p.features + f, p.features - f)
    }
}
