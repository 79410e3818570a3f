// Joins the parts of attention that was split over the keys, as in flash-decoding. Each work-item makes one element.

if (GLOBAL_ID >= p.items) return;
int feature = GLOBAL_ID % p.features, row = GLOBAL_ID / p.features, starts[VIEWS], row_starts[ROW_VIEWS];
float largest = LOWEST, sum = 0.0f, total = 0.0f;
#pragma unroll 8
for (int split = 0; split < p.splits; split++) largest = fmax(largest, parts[PART(split, row)]);
#pragma unroll 8
for (int split = 0; split < p.splits; split++) {
    GLOBAL const float *from = parts + PART(split, row);
    float weight = exp(from[0] - base_of(largest));
    sum = multiply_add(weight, from[1], sum);
    total = multiply_add(weight, from[PART_HEADER + feature], total);
}
locate_heads(&p, row / p.rows, starts);
locate_rows(&p, row % p.rows, row_starts);
Band band;
FIND_BAND(&band);
out[starts[OUT] + row_starts[OUT] + feature * p.out_step] = result_of(total, sum, band);
