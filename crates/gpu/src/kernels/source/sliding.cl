// Pooling and depthwise convolution: four channels of one pixel for each work-item.

if (GLOBAL_ID >= p.items) return;
int pixel = GLOBAL_ID / ((p.features + 3) / 4), channel = GLOBAL_ID % ((p.features + 3) / 4) * 4;
// The taps that meet a pixel, and those that meet a pixel or the padding.
int count = p.features - channel, inside = 0, padded = 0;
Origin origin = origin_of(&p, pixel);
#ifdef LARGEST
float4 total = make_float4(LOWEST, LOWEST, LOWEST, LOWEST);
#else
float4 total = ZERO4;
#endif
for (int line = 0; line < p.taps; line += p.taps_x) {
    int4 apart = distance_of(&p, line);
    int y = origin.y + apart.y, z = IS_VOLUME ? origin.z + apart.z : 0;
    if (y >= p.size_y + p.after_y || z >= p.size_z + p.after_z) continue;
    int has_pixels = y >= 0 && z >= 0 && y < p.size_y && z < p.size_z;
    int start = has_pixels ? origin.w + z * p.step_z + y * p.step_y : 0;
    for (int tap = line, along = origin.x; tap < line + p.taps_x; tap++, along += p.dilation_x) {
        padded += along < p.size_x + p.after_x;
        if (!has_pixels || (u32)along >= (u32)p.size_x) continue;
        inside++;
        float4 value = x_load(x_spot(start + along * p.step_x), channel, count);
#if defined(LARGEST)
        total = make_float4(max_or_nan(total.x, value.x), max_or_nan(total.y, value.y), max_or_nan(total.z, value.z),
                            max_or_nan(total.w, value.w));
#elif defined(MEAN)
        total = add4(total, value);
#else
        total = multiply_add4(value, rhs_load(p.rhs_offset, tap, channel), total);
#endif
    }
}
#ifdef MEAN
float divisor = (float)max(p.counts_padding ? padded : inside, 1);
total = make_float4(exact_quotient(total.x, divisor), exact_quotient(total.y, divisor),
                    exact_quotient(total.z, divisor), exact_quotient(total.w, divisor));
#endif
EPILOGUE(total, p.out_offset + pixel * p.out_stride, p.residual_offset + pixel * p.residual_stride, channel, count)
