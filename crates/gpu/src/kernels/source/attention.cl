// Attention with an online softmax. A work-group takes one query, and one feature of its result for each work-item,
// through the keys a tile at a time. Each work-item scores one key of the tile, and then sums its feature over the
// tile.

LOCAL float partial[WORK_GROUP_SIZE];
LOCAL float weights[WORK_GROUP_SIZE];
int chunks = (p.features + WORK_GROUP_SIZE - 1) / WORK_GROUP_SIZE;
int feature = GROUP_ID % chunks * WORK_GROUP_SIZE + LOCAL_ID, row = GROUP_ID / chunks % p.length;
int starts[VIEWS];
locate_queries(&p, GROUP_ID / chunks, starts);
Band band;
FIND_BAND(&band);
int2 seen = keys_of(&band, row, row, 0);
float running_max = LOWEST, sum = 0.0f, total = 0.0f;
for (int part = 0; part < 3; part++) {
    int2 range = keys_of(&band, row, row, part);
    int end = part == 0 || heeds_hidden(running_max) ? range.y : 0;
    for (int tile = range.x; tile < end; tile += WORK_GROUP_SIZE) {
        int key = tile + LOCAL_ID;
        float score = LOWEST;
        if (key < end) {
            float4 products = ZERO4;
            int at = starts[KEYS] + key * p.key_stride;
            for (int index = 0; index < p.head_size; index += 4) {
                int count = p.head_size - index;
                float4 from_query = load_lanes(queries + starts[QUERIES] + index * p.query_step, p.query_step, count);
                products = multiply_add4(from_query, keys_lanes(keys + at + index * p.key_step, p.key_step, count), products);
            }
            float product = products.x + products.y + products.z + products.w;
            score = score_of(product * keys_scale(keys + at + p.head_size * p.key_step, p.key_step), key, seen);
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
            for (int index = 0; index < WORK_GROUP_SIZE && tile + index < end; index++) {
                int at = starts[VALUES] + (tile + index) * p.value_stride;
                float scale = values_scale(values + at + p.features * p.value_step, p.value_step);
                sum += weights[index];
                total += weights[index] * scale * values_lanes(values + at + feature * p.value_step, 0, 1).x;
            }
        }
        BARRIER();
    }
}
if (feature < p.features) out[starts[OUT] + feature * p.out_step] = result_of(total, sum, band);
