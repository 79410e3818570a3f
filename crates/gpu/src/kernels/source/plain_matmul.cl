// GEMM for float64 and the integers. Each work-item computes one element.

if (GLOBAL_ID >= p.items) return;
int column = GLOBAL_ID % p.columns, row = GLOBAL_ID / p.columns % p.rows;
int starts[4];
locate_batch(&p, GLOBAL_ID / p.columns / p.rows, starts);
Total total = 0;
for (int k = 0; k < p.k_size; k++) {
    total += (Total)lhs[starts[0] + row * p.lhs_stride + k * p.lhs_step] *
             (Total)rhs[starts[1] + k * p.rhs_stride + column * p.rhs_step];
}
out[starts[2] + row * p.out_stride + column] = total;
