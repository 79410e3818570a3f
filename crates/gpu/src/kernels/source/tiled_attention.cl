// Flash attention. A work-item takes one query through the keys with an online softmax. It keeps the query in registers
// as KEY_VECTORS vectors of four, and the result as VALUE_VECTORS. Its work-group loads each tile of keys and values
// into local memory once, with zeros past their ends.

#define TILE 16
LOCAL float4 key_tile[TILE * KEY_VECTORS];
LOCAL float4 value_tile[TILE * VALUE_VECTORS];
int chunks = (p.length + WORK_GROUP_SIZE - 1) / WORK_GROUP_SIZE;
int row = GROUP_ID % chunks * WORK_GROUP_SIZE + LOCAL_ID;
int starts[5];
locate_queries(&p, GROUP_ID / chunks * p.length + min(row, p.length - 1), starts);
#define FOUR(from, step, index, size) (4 * (index) < (size) ? load_lanes((from) + 4 * (index) * (step), step, (size) - 4 * (index)) : ZERO4)

float4 query[KEY_VECTORS], totals[VALUE_VECTORS];
#pragma unroll
for (int index = 0; index < KEY_VECTORS; index++) query[index] = FOUR(queries + starts[0], p.query_step, index, p.head_size);
#pragma unroll
for (int index = 0; index < VALUE_VECTORS; index++) totals[index] = ZERO4;
float running_max = LOWEST, sum = 0.0f;

for (int tile = 0; tile < p.key_count; tile += TILE) {
    int count = min(TILE, p.key_count - tile);
    for (int at = LOCAL_ID; at < TILE * KEY_VECTORS; at += WORK_GROUP_SIZE) {
        int key = at / KEY_VECTORS, size = key < count ? p.head_size : 0;
        key_tile[at] = FOUR(keys + starts[1] + (tile + key) * p.key_stride, p.key_step, at % KEY_VECTORS, size);
    }
    for (int at = LOCAL_ID; at < TILE * VALUE_VECTORS; at += WORK_GROUP_SIZE) {
        int key = at / VALUE_VECTORS, size = key < count ? p.features : 0;
        value_tile[at] = FOUR(values + starts[2] + (tile + key) * p.value_stride, p.value_step, at % VALUE_VECTORS, size);
    }
    BARRIER();

    float scores[TILE], new_max = running_max;
#pragma unroll
    for (int key = 0; key < TILE; key++) {
        float4 products = ZERO4;
#pragma unroll
        for (int index = 0; index < KEY_VECTORS; index++) {
            products = multiply_add4(query[index], key_tile[key * KEY_VECTORS + index], products);
        }
        float score = (products.x + products.y + products.z + products.w) * float_of_bits(p.scale);
#ifdef HAS_mask
        score += mask[starts[4] + (tile + min(key, count - 1)) * p.mask_step];
#endif
        scores[key] = key < count ? score : LOWEST;
        new_max = fmax(new_max, scores[key]);
    }
    // While every key is masked, subtracting the largest score would give NaN.
    float base = new_max == LOWEST ? 0.0f : new_max, correction = exp(running_max - base);
    running_max = new_max;
    sum *= correction;
#pragma unroll
    for (int index = 0; index < VALUE_VECTORS; index++) totals[index] = scale_add4(correction, totals[index], ZERO4);
#pragma unroll
    for (int key = 0; key < TILE; key++) {
        float weight = exp(scores[key] - base);
        sum += weight;
#pragma unroll
        for (int index = 0; index < VALUE_VECTORS; index++) {
            totals[index] = scale_add4(weight, value_tile[key * VALUE_VECTORS + index], totals[index]);
        }
    }
    BARRIER();
}

#pragma unroll
for (int feature = 0; feature < 4 * VALUE_VECTORS; feature++) {
    if (row < p.length && feature < p.features) {
        float total = lane_of(totals[feature / 4], feature % 4);
        out[starts[3] + feature * p.out_step] = sum > 0.0f ? total / sum : p.zero_nan_rows ? 0.0f : NOT_A_NUMBER;
    }
}
