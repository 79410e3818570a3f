// A weighted sum of table rows. Each work-item computes one element.

if (GLOBAL_ID >= p.items) return;
int starts[4], column = GLOBAL_ID % p.width;
locate_results(&p, GLOBAL_ID / p.width, starts);
float sum = 0.0f;
for (int tap = 0; tap < p.taps; tap++) {
    int row = indices[starts[1] + tap * p.index_step];
    if (row >= 0 && row < p.rows) {
        sum += weights[starts[2] + tap * p.weight_step] * table[starts[0] + row * p.row_stride + column * p.table_step];
    }
}
out[starts[3] + column * p.out_step] = sum;
