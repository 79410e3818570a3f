// Softmax and its logarithm, with one row for each work-group. A work-item writes only what it alone has read, so the
// result may overwrite the row.

LOCAL float partial[WORK_GROUP_SIZE];
int starts[2];
locate_rows(&p, GROUP_ID, starts);
float row_max = LOWEST, sum = 0.0f;
#pragma unroll 4
for (int index = LOCAL_ID; index < p.length; index += WORK_GROUP_SIZE) row_max = fmax(row_max, x[starts[0] + index]);
WORK_GROUP_REDUCE(partial, row_max, fmax)
// For the logarithm the largest weights, which are 1, are counted apart, so that a small rest is not rounded away.
float largest = 0.0f;
#pragma unroll 4
for (int index = LOCAL_ID; index < p.length; index += WORK_GROUP_SIZE) {
    float shifted = x[starts[0] + index] - row_max;
    int is_apart = p.takes_log && shifted == 0.0f;
    largest += (float)is_apart;
    sum += is_apart ? 0.0f : exp(shifted);
}
WORK_GROUP_REDUCE(partial, sum, sum_of)
if (p.takes_log) {
    WORK_GROUP_REDUCE(partial, largest, sum_of)
    sum = log1p(largest - 1.0f + sum);
}
#pragma unroll 4
for (int index = LOCAL_ID; index < p.length; index += WORK_GROUP_SIZE) {
    float shifted = x[starts[0] + index] - row_max;
    out[starts[1] + index] = p.takes_log ? shifted - sum : exp(shifted) / sum;
}
