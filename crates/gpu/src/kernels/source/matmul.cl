// GEMM for float32, tiled in registers. A work-item keeps ROWS rows by eight columns. Tiles at the edges repeat the
// last row or columns, and store only the elements that exist.

if (GLOBAL_ID >= p.items) return;
int across = (p.columns + 7) / 8, down = (p.rows + ROWS - 1) / ROWS;
int row = GLOBAL_ID % down * ROWS, column = GLOBAL_ID / down % across * 8;
int second = column + 4 < p.columns ? column + 4 : column;
int starts[4], lhs_rows[ROWS];
locate_batch(&p, GLOBAL_ID / down / across, starts);
float4 sums[ROWS][2];
#pragma unroll
for (int r = 0; r < ROWS; r++) {
    lhs_rows[r] = starts[0] + min(row + r, p.rows - 1) * p.lhs_stride;
    sums[r][0] = sums[r][1] = ZERO4;
}
#pragma unroll 1
for (int k = 0; k < p.k_size; k++) {
    float4 first_factors = rhs_load(starts[1], k, column), second_factors = rhs_load(starts[1], k, second);
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        float scalar = lhs[lhs_rows[r] + k * p.lhs_step];
        sums[r][0] = scale_add4(scalar, first_factors, sums[r][0]);
        sums[r][1] = scale_add4(scalar, second_factors, sums[r][1]);
    }
}
#pragma unroll
for (int index = 0; index < 2 * ROWS; index++) {
    int r = row + index / 2, c = column + index % 2 * 4;
    if (r < p.rows && c < p.columns) {
        EPILOGUE(sums[index / 2][index % 2], starts[2] + r * p.out_stride, starts[3] + r * p.residual_stride,
                 c, p.columns - c)
    }
}
