// GEMM for float32, tiled in registers. A work-item keeps ROWS rows by eight columns. Tiles at the edges repeat the
// last row or columns, and store only the elements that exist.

if (GLOBAL_ID >= p.items) return;
int across = (p.columns + 7) / 8, down = (p.rows + ROWS - 1) / ROWS;
int row = GLOBAL_ID % down * ROWS, column = GLOBAL_ID / down % across * 8;
int second = column + 4 < p.columns ? column + 4 : column;
int starts[4], lhs_rows[ROWS];
locate_batch(&p, GLOBAL_ID / down / across, starts);
DECLARE_SUMS(2 * ROWS)
UNROLL for (int r = 0; r < ROWS; r++) lhs_rows[r] = starts[0] + min(row + r, p.rows - 1) * p.lhs_stride;
#pragma unroll 1
for (int k = 0; k < p.k_size; k++) {
    Factors first_factors = factors_of(rhs_load(starts[1], k, column)), second_factors = factors_of(rhs_load(starts[1], k, second));
    UNROLL for (int r = 0; r < ROWS; r++) {
        float scalar = lhs[lhs_rows[r] + k * p.lhs_step];
        runs[2 * r] = add_product(scalar, first_factors, runs[2 * r]);
        runs[2 * r + 1] = add_product(scalar, second_factors, runs[2 * r + 1]);
    }
    if (k % RUN == RUN - 1 || k + 1 == p.k_size) {
        END_RUNS(2 * ROWS)
    }
}
#pragma unroll
for (int index = 0; index < 2 * ROWS; index++) {
    int r = row + index / 2, c = column + index % 2 * 4;
    if (r < p.rows && c < p.columns) {
        EPILOGUE(sums[index], starts[2] + r * p.out_stride, starts[3] + r * p.residual_stride,
                 c, p.columns - c)
    }
}
