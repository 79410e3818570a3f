// Pooling and depthwise convolution: four channels of one pixel for each work-item.

if (GLOBAL_ID >= p.items) return;
int pixel = GLOBAL_ID / ((p.features + 3) / 4), channel = GLOBAL_ID % ((p.features + 3) / 4) * 4;
int count = p.features - channel, inside = 0, padded = 0;
Origin origin = origin_of(&p, pixel);
#ifdef LARGEST
float4 total = make_float4(LOWEST, LOWEST, LOWEST, LOWEST);
#else
float4 total = ZERO4;
#endif
for (int tap = 0; tap < p.taps; tap++) {
    int position = tap_position(&p, origin, tap);
    padded += position == -1;
    if (position < 0) continue;
    inside++;
    float4 value = x_load(x_spot(position), channel, count);
#if defined(LARGEST)
    total = make_float4(max_or_nan(total.x, value.x), max_or_nan(total.y, value.y), max_or_nan(total.z, value.z),
                        max_or_nan(total.w, value.w));
#elif defined(MEAN)
    total = add4(total, value);
#else
    total = multiply_add4(value, rhs_load(p.rhs_offset, tap, channel), total);
#endif
}
#ifdef MEAN
float divisor = (float)max(inside + padded * p.counts_padding, 1);
total = make_float4(exact_quotient(total.x, divisor), exact_quotient(total.y, divisor),
                    exact_quotient(total.z, divisor), exact_quotient(total.w, divisor));
#endif
EPILOGUE(total, p.out_offset + pixel * p.out_stride, p.residual_offset + pixel * p.residual_stride, channel, count)
