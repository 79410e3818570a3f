// Layer and RMS norm, with one row for each work-group. A work-item writes only what it alone has read, so the result
// may overwrite the row.

LOCAL float partial[WORK_GROUP_SIZE];
int starts[2];
locate_rows(&p, GROUP_ID, starts);
float sum = 0.0f, squares = 0.0f;
#if CENTERS
#pragma unroll 4
for (int index = LOCAL_ID; index < p.length; index += WORK_GROUP_SIZE) sum += x[starts[0] + index];
WORK_GROUP_REDUCE(partial, sum, sum_of)
#endif
float mean = exact_quotient(sum, (float)p.length);
#pragma unroll 4
for (int index = LOCAL_ID; index < p.length; index += WORK_GROUP_SIZE) {
    float deviation = x[starts[0] + index] - mean;
    squares = multiply_add(deviation, deviation, squares);
}
WORK_GROUP_REDUCE(partial, squares, sum_of)
float factor = 1.0f / sqrt(squares / (float)p.length + float_of_bits(p.epsilon));
for (int index = LOCAL_ID; index < p.length; index += WORK_GROUP_SIZE) {
    float value = (x[starts[0] + index] - mean) * factor;
#ifdef HAS_scale
    value *= scale[p.scale_offset + index];
#endif
#ifdef HAS_shift
    value += shift[p.shift_offset + index];
#endif
    out[starts[1] + index] = value;
}
