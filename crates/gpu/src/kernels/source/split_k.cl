// Adds up the parts of a product whose K was split, in their order, and applies the epilogue. Each work-item makes one
// element.

if (GLOBAL_ID >= p.items) return;
int column = GLOBAL_ID % p.columns, row = GLOBAL_ID / p.columns, starts[BATCH_VIEWS], row_starts[ROW_VIEWS];
Total total = 0;
#pragma unroll 4
for (int split = 0; split < p.splits; split++) total += parts[split * p.outputs + GLOBAL_ID];
locate_batch(&p, row / p.rows, starts);
locate_row(&p, row % p.rows, row_starts);
out[starts[OUT] + row_starts[OUT_ROW] + column] = quantized(activate(SUMMED(total, row_starts[RESIDUAL_ROW], column)));
