// Flash attention. A work-item takes one query through the keys with an online softmax. It keeps the query in registers
// as KEY_VECTORS vectors of four, and the result as VALUE_VECTORS. Its work-group loads each tile of keys and values
// into local memory once, with zeros past their ends.

#define TILE 16
LOCAL float4 key_tile[TILE * KEY_VECTORS];
LOCAL float4 value_tile[TILE * VALUE_VECTORS];
LOCAL float partial[WORK_GROUP_SIZE];
int chunks = (p.length + WORK_GROUP_SIZE - 1) / WORK_GROUP_SIZE;
int first = GROUP_ID % chunks * WORK_GROUP_SIZE, last = min(first + WORK_GROUP_SIZE, p.length) - 1;
int row = min(first + LOCAL_ID, last);
int starts[VIEWS];
locate_queries(&p, GROUP_ID / chunks * p.length + row, starts);
Band band;
FIND_BAND(&band);
int2 seen = keys_of(&band, row, row, 0);
#define FOUR(load, from, step, index, size) (4 * (index) < (size) ? load((from) + 4 * (index) * (step), step, (size) - 4 * (index)) : ZERO4)
#define SCALED_FOUR(name, from, step, index, size) \
    scale_add4(name##_scale((from) + (size) * (step), step), FOUR(name##_lanes, from, step, index, size), ZERO4)

float4 query[KEY_VECTORS], totals[VALUE_VECTORS];
#pragma unroll
for (int index = 0; index < KEY_VECTORS; index++) {
    query[index] = FOUR(load_lanes, queries + starts[QUERIES], p.query_step, index, p.head_size);
}
#pragma unroll
for (int index = 0; index < VALUE_VECTORS; index++) totals[index] = ZERO4;
float running_max = LOWEST, sum = 0.0f;

for (int part = 0; part < 3; part++) {
    float least_max = running_max;
    WORK_GROUP_REDUCE(partial, least_max, fmin)
    int2 range = keys_of(&band, first, last, part);
    int end = part == 0 || heeds_hidden(least_max) ? range.y : 0;
    for (int tile = range.x; tile < end; tile += TILE) {
        int count = min(TILE, end - tile);
        for (int at = LOCAL_ID; at < TILE * KEY_VECTORS; at += WORK_GROUP_SIZE) {
            int key = at / KEY_VECTORS, start = starts[KEYS] + (tile + min(key, count - 1)) * p.key_stride;
            key_tile[at] = key < count ? SCALED_FOUR(keys, keys + start, p.key_step, at % KEY_VECTORS, p.head_size) : ZERO4;
        }
        for (int at = LOCAL_ID; at < TILE * VALUE_VECTORS; at += WORK_GROUP_SIZE) {
            int key = at / VALUE_VECTORS, start = starts[VALUES] + (tile + min(key, count - 1)) * p.value_stride;
            value_tile[at] = key < count ? SCALED_FOUR(values, values + start, p.value_step, at % VALUE_VECTORS, p.features) : ZERO4;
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
            int position = tile + min(key, count - 1);
            float score = score_of(products.x + products.y + products.z + products.w, position, seen);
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
}

#pragma unroll
for (int feature = 0; feature < 4 * VALUE_VECTORS; feature++) {
    if (first + LOCAL_ID <= last && feature < p.features) {
        out[starts[OUT] + feature * p.out_step] = result_of(lane_of(totals[feature / 4], feature % 4), sum, band);
    }
}
