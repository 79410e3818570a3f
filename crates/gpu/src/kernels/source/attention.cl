// Attention with an online softmax. A work-group takes one query, and one feature of its result for each work-item,
// through the keys a tile at a time. Each work-item scores one key of the tile, and then sums its feature over the
// tile.

LOCAL float partial[WORK_GROUP_SIZE];
LOCAL float weights[WORK_GROUP_SIZE];
int chunks = (p.features + WORK_GROUP_SIZE - 1) / WORK_GROUP_SIZE;
int feature = GROUP_ID % chunks * WORK_GROUP_SIZE + LOCAL_ID;
int starts[5];
locate_queries(&p, GROUP_ID / chunks, starts);
float running_max = LOWEST, sum = 0.0f, total = 0.0f;
for (int tile = 0; tile < p.key_count; tile += WORK_GROUP_SIZE) {
    int key = tile + LOCAL_ID;
    float score = LOWEST;
    if (key < p.key_count) {
        float4 products = ZERO4;
        for (int index = 0; index < p.head_size; index += 4) {
            int count = p.head_size - index;
            float4 from_query = load_lanes(queries + starts[0] + index * p.query_step, p.query_step, count);
            float4 from_key = load_lanes(keys + starts[1] + key * p.key_stride + index * p.key_step, p.key_step, count);
            products = multiply_add4(from_query, from_key, products);
        }
        score = (products.x + products.y + products.z + products.w) * float_of_bits(p.scale);
#ifdef HAS_mask
        score += mask[starts[4] + key * p.mask_step];
#endif
    }
    float new_max = fmax(running_max, score);
    WORK_GROUP_REDUCE(partial, new_max, fmax)
    // While every key is masked, subtracting the largest score would give NaN.
    float base = new_max == LOWEST ? 0.0f : new_max, correction = exp(running_max - base);
    running_max = new_max;
    weights[LOCAL_ID] = exp(score - base);
    BARRIER();
    sum *= correction;
    total *= correction;
    if (feature < p.features) {
        for (int index = 0; index < WORK_GROUP_SIZE && tile + index < p.key_count; index++) {
            sum += weights[index];
            total += weights[index] * values[starts[2] + (tile + index) * p.value_stride + feature * p.value_step];
        }
    }
    BARRIER();
}
if (feature < p.features) {
    out[starts[3] + feature * p.out_step] = sum > 0.0f ? total / sum : p.zero_nan_rows ? 0.0f : NOT_A_NUMBER;
}
