// A weighted sum of table rows, or its largest term. Each work-item computes one element.

if (GLOBAL_ID >= p.items) return;
int starts[6], column = GLOBAL_ID % p.width;
locate_results(&p, GLOBAL_ID / p.width, starts);
float total = LARGEST ? LOWEST : 0.0f;
#if TWO_AXES
for (int outer = 0; outer < p.outer_taps; outer++) {
    int line = outer_indices[starts[2] + outer * p.outer_index_step];
    if (line < 0 || line >= p.outer_size) continue;
    int first = starts[0] + line * p.outer_stride + column * p.table_step;
    float share = outer_weights[starts[3] + outer * p.outer_weight_step];
#else
{
    int first = starts[0] + column * p.table_step;
    float share = 1.0f;
#endif
    for (int inner = 0; inner < p.inner_taps; inner++) {
        int row = inner_indices[starts[4] + inner * p.inner_index_step];
        if (row < 0 || row >= p.inner_size) continue;
        float weight = share * inner_weights[starts[5] + inner * p.inner_weight_step];
        float term = weight * (float)table[first + row * p.inner_stride];
        total = !LARGEST ? total + term : term > total || term != term ? term : total;
    }
}
out[starts[1] + column * p.out_step] = total;
