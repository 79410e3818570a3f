// Flash attention. A work-group takes ROWS queries that share their keys through those keys, TILE at a time, with an online
// softmax. A team of TEAM work-items has ITEM_ROWS of the queries. Each member scores ITEM_KEYS keys of a tile, and sums
// a quad of features in each of CHUNKS chunks. Heads go through local memory a chunk of TEAM quads at a time, so they may
// have any size. With `p.splits`, work-groups take the tiles in turn, and `attention_merge.cl` joins their results.

#define TEAMS (WORK_GROUP_SIZE / TEAM)
#define ROWS (TEAMS * ITEM_ROWS)
#define TILE (TEAM * ITEM_KEYS)
#define CHUNK (4 * TEAM)
#define LOADS (TILE / TEAMS)
// An odd number of quads in a line spreads the lines over the banks of local memory.
#define PITCH (TEAM + 1)
#define WEIGHT_PITCH (TILE / 4 + 1)
// A chunk of the queries, and later the weights of the tile's keys.
LOCAL float4 by_query[ROWS * (PITCH > WEIGHT_PITCH ? PITCH : WEIGHT_PITCH)];
// A chunk of the tile's keys, and later of its values.
LOCAL float4 by_key[TILE * PITCH];
// One number from each member for each query.
LOCAL float shares[ROWS * (TEAM + 1)];

int across = (p.features + CHUNKS * CHUNK - 1) / (CHUNKS * CHUNK), down = (p.rows + ROWS - 1) / ROWS;
int first_feature = GROUP_ID % across * CHUNKS * CHUNK, split = GROUP_ID / across % p.splits;
// The last queries see the most keys under a causal mask, so they start first.
int first_row = (down - 1 - GROUP_ID / across / p.splits % down) * ROWS, head = GROUP_ID / across / p.splits / down;
int member = COLUMN_OF_ITEM(TEAM), team = LINE_OF_ITEM(TEAM);
int starts[VIEWS], row_starts[ITEM_ROWS][ROW_VIEWS];
locate_heads(&p, head, starts);
Band band;
FIND_BAND(&band);
int2 seen[ITEM_ROWS];
float4 totals[ITEM_ROWS][CHUNKS];
float running_max[ITEM_ROWS], sums[ITEM_ROWS];
UNROLL for (int r = 0; r < ITEM_ROWS; r++) {
    int row = min(first_row + team + r * TEAMS, p.rows - 1);
    locate_rows(&p, row, row_starts[r]);
    seen[r] = keys_of(&band, DIVIDE(row, p.group), DIVIDE(row, p.group), 0);
    running_max[r] = LOWEST, sums[r] = 0.0f;
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) totals[r][chunk] = ZERO4;
}

// Loads this work-item's quads of a chunk of keys or values. They are zero past the last key and the last feature.
#define LOAD_CHUNK(quads, name, view, size, first)                                                             \
    UNROLL for (int load = 0; load < LOADS; load++) {                                                          \
        int key = tile + team + load * TEAMS, feature = (first) + 4 * member;                                  \
        quads[load] = ZERO4;                                                                                   \
        if (key < end && feature < (size)) quads[load] = name##_quad(starts[view] + key * p.name##_stride, feature, size); \
    }
#define STORE_CHUNK(quads) UNROLL for (int load = 0; load < LOADS; load++) by_key[(team + load * TEAMS) * PITCH + member] = quads[load];

#pragma unroll 1
for (int part = 0; part < PARTS; part++) {
    int2 range = keys_of(&band, DIVIDE(first_row, p.group), DIVIDE(min(first_row + ROWS, p.rows) - 1, p.group), part);
    int end = range.y;
#if PARTS > 1
    float least_max = running_max[0];
    UNROLL for (int r = 1; r < ITEM_ROWS; r++) least_max = fmin(least_max, running_max[r]);
    WORK_GROUP_REDUCE(shares, least_max, fmin)
    if (part > 0 && !heeds_hidden(least_max)) end = 0;
#endif
#pragma unroll 1
    for (int tile = range.x + split * TILE; tile < end; tile += p.splits * TILE) {
        float4 value_quads[LOADS];
        LOAD_CHUNK(value_quads, values, VALUES, p.features, first_feature)
        float scores[ITEM_ROWS][ITEM_KEYS];
        UNROLL for (int at = 0; at < ITEM_ROWS * ITEM_KEYS; at++) scores[at / ITEM_KEYS][at % ITEM_KEYS] = 0.0f;
#pragma unroll 1
        for (int depth = 0; depth < p.head_size; depth += CHUNK) {
            float4 key_quads[LOADS], query_quads[ITEM_ROWS];
            LOAD_CHUNK(key_quads, keys, KEYS, p.head_size, depth)
            UNROLL for (int r = 0; r < ITEM_ROWS; r++) {
                query_quads[r] = ZERO4;
                if (depth + 4 * member < p.head_size) {
                    query_quads[r] = queries_quad(starts[QUERIES] + row_starts[r][QUERIES], depth + 4 * member, p.head_size);
                }
            }
            BARRIER();
            STORE_CHUNK(key_quads)
            UNROLL for (int r = 0; r < ITEM_ROWS; r++) by_query[(team + r * TEAMS) * PITCH + member] = query_quads[r];
            BARRIER();
            UNROLL_ON_GPU for (int q = 0; q < TEAM; q++) {
                UNROLL for (int r = 0; r < ITEM_ROWS; r++) query_quads[r] = by_query[(team + r * TEAMS) * PITCH + q];
                UNROLL for (int k = 0; k < ITEM_KEYS; k++) {
                    float4 from_key = by_key[(member + k * TEAM) * PITCH + q];
                    UNROLL for (int r = 0; r < ITEM_ROWS; r++) scores[r][k] = dot_add4(query_quads[r], from_key, scores[r][k]);
                }
            }
        }

        UNROLL for (int r = 0; r < ITEM_ROWS; r++) {
            float largest = LOWEST;
            UNROLL for (int k = 0; k < ITEM_KEYS; k++) {
                int key = tile + member + k * TEAM;
                float score = score_of(scores[r][k], row_starts[r], min(key, end - 1), seen[r]);
                scores[r][k] = key < end ? score : LOWEST;
                largest = fmax(largest, scores[r][k]);
            }
            shares[(team + r * TEAMS) * (TEAM + 1) + member] = largest;
        }
        BARRIER();
        UNROLL for (int r = 0; r < ITEM_ROWS; r++) {
            int line = team + r * TEAMS;
            float new_max = running_max[r];
            UNROLL for (int other = 0; other < TEAM; other++) new_max = fmax(new_max, shares[line * (TEAM + 1) + other]);
            float base = base_of(new_max), correction = exp(running_max[r] - base);
            running_max[r] = new_max;
            sums[r] *= correction;
            UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) totals[r][chunk] = scale_add4(correction, totals[r][chunk], ZERO4);
            UNROLL for (int k = 0; k < ITEM_KEYS; k++) {
                float weight = exp(scores[r][k] - base);
                sums[r] += weight;
                ((IN_LOCAL float *)by_query)[line * WEIGHT_PITCH * 4 + member + k * TEAM] = weight;
            }
        }
        UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
            if (chunk > 0) BARRIER();
            STORE_CHUNK(value_quads)
            BARRIER();
            if (chunk + 1 < CHUNKS) {
                LOAD_CHUNK(value_quads, values, VALUES, p.features, first_feature + (chunk + 1) * CHUNK)
            }
#pragma unroll 4
            for (int q = 0; q < TILE / 4; q++) {
                float4 from_values[4];
                UNROLL for (int k = 0; k < 4; k++) from_values[k] = by_key[(4 * q + k) * PITCH + member];
                UNROLL for (int r = 0; r < ITEM_ROWS; r++) {
                    float4 weights = by_query[(team + r * TEAMS) * WEIGHT_PITCH + q];
                    UNROLL for (int k = 0; k < 4; k++) totals[r][chunk] = scale_add4(lane_of(weights, k), from_values[k], totals[r][chunk]);
                }
            }
        }
    }
}

UNROLL for (int r = 0; r < ITEM_ROWS; r++) shares[(team + r * TEAMS) * (TEAM + 1) + member] = sums[r];
BARRIER();
UNROLL for (int r = 0; r < ITEM_ROWS; r++) {
    int line = team + r * TEAMS;
    float sum = 0.0f;
    UNROLL for (int other = 0; other < TEAM; other++) sum += shares[line * (TEAM + 1) + other];
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        int feature = first_feature + chunk * CHUNK + 4 * member;
        float4 total = totals[r][chunk];
        if (first_row + line >= p.rows || feature >= p.features) continue;
#ifdef HAS_parts
        GLOBAL float *to = parts + PART(split, head * p.rows + first_row + line);
        if (feature == 0) to[0] = running_max[r], to[1] = sum;
        store_lanes(to + PART_HEADER + feature, 4, total);
#else
        GLOBAL float *to = out + starts[OUT] + row_starts[r][OUT] + feature * p.out_step;
        total = make_float4(result_of(total.x, sum, band), result_of(total.y, sum, band), result_of(total.z, sum, band),
                            result_of(total.w, sum, band));
        if (p.out_step == 1) {
            store_lanes(to, p.features - feature, total);
        } else {
            for (int lane = 0; lane < 4 && feature + lane < p.features; lane++) to[lane * p.out_step] = lane_of(total, lane);
        }
#endif
    }
}
