// GEMV, for up to ROWS rows at once. A team of TEAM work-items shares ITEM_COLUMNS columns, of which each member loads a
// piece of 16 bytes at a time, one turn before it needs it. The activations come through local memory, STAGE pieces at a
// time. A block's scale is applied to its sum, and not to each value.

#define VALUES (4 * PER_WORD)
#define QUADS (VALUES / 4)
// An odd number of quads for a piece spreads a team's loads over the banks of local memory.
#define PITCH (QUADS | 1)
#define COLUMNS (WORK_GROUP_SIZE / TEAM * ITEM_COLUMNS)
LOCAL float4 staged[ROWS * STAGE * PITCH];
LOCAL float shares[ROWS * COLUMNS * (TEAM + 1)];

int across = (p.columns + COLUMNS - 1) / COLUMNS, down = (p.rows + ROWS - 1) / ROWS;
int first_column = GROUP_ID % across * COLUMNS, first_row = GROUP_ID / across % down * ROWS;
int split = GROUP_ID / across / down % p.splits, product = GROUP_ID / across / down / p.splits;
int end = min((split + 1) * p.split_size, (p.k_size + VALUES - 1) / VALUES);
int member = LOCAL_ID % TEAM, team_column = LOCAL_ID / TEAM * ITEM_COLUMNS;
int starts[BATCH_VIEWS], row_starts[ROW_VIEWS], lhs_rows[ROWS];
locate_batch(&p, product, starts);
UNROLL for (int r = 0; r < ROWS; r++) {
    locate_row(&p, min(first_row + r, p.rows - 1), row_starts);
    lhs_rows[r] = starts[LHS] + row_starts[LHS_ROW];
}

// The result that this work-item finishes, if any. What the epilogue adds to it is loaded while the weights are.
int own_row = first_row + LOCAL_ID / COLUMNS, own_column = first_column + LOCAL_ID % COLUMNS;
int has_result = LOCAL_ID < ROWS * COLUMNS && own_row < p.rows && own_column < p.columns;
#ifdef HAS_out
locate_row(&p, min(own_row, p.rows - 1), row_starts);
float addend = has_result ? SUMMED(0.0f, row_starts[RESIDUAL_ROW], own_column) : 0.0f;
#endif

int rhs_columns[ITEM_COLUMNS], scale_columns[ITEM_COLUMNS], zero_columns[ITEM_COLUMNS];
u32 next[ITEM_COLUMNS][4];
scales_Element next_scales[ITEM_COLUMNS][SPANS(VALUES)];
zeros_Element next_zeros[ITEM_COLUMNS][SPANS(VALUES)];
UNROLL for (int c = 0; c < ITEM_COLUMNS; c++) {
    int column = min(first_column + team_column + c, p.columns - 1);
    rhs_columns[c] = starts[RHS] + column * p.rhs_step, scale_columns[c] = scales_column(column), zero_columns[c] = zeros_column(column);
    if (!ZEROS_VARY) {
        LOAD_BLOCKS(next_zeros[c], zeros, VALUES, 0, zero_columns[c], 1)
    }
}
#define LOAD_PIECE(piece)                                                                                      \
    UNROLL for (int c = 0; c < ITEM_COLUMNS; c++) {                                                            \
        if (rhs_IS_WIDE) {                                                                                     \
            load_words(next[c], 4, (GLOBAL const u32 *)((GLOBAL const uint4 *)(rhs + rhs_columns[c]) + (piece))); \
        } else LOAD_RHS(next[c], 4, rhs_columns[c], 4 * (piece))                                               \
        LOAD_BLOCKS(next_scales[c], scales, VALUES, piece, scale_columns[c], 1)                                \
        if (ZEROS_VARY) {                                                                                      \
            LOAD_BLOCKS(next_zeros[c], zeros, VALUES, piece, zero_columns[c], 1)                               \
        }                                                                                                      \
    }

float sums[ROWS][ITEM_COLUMNS];
UNROLL for (int at = 0; at < ROWS * ITEM_COLUMNS; at++) sums[at / ITEM_COLUMNS][at % ITEM_COLUMNS] = 0.0f;
if (split * p.split_size + member < end) {
    LOAD_PIECE(split * p.split_size + member)
}
for (int stage = split * p.split_size; stage < end; stage += STAGE) {
    int count = min(STAGE, end - stage);
#pragma unroll 4
    for (int q = LOCAL_ID; q < count * QUADS; q += WORK_GROUP_SIZE) {
        int k = stage * VALUES + 4 * q;
        UNROLL for (int r = 0; r < ROWS; r++) {
            float4 four = ZERO4;
            if (k < p.k_size) {
                four = lhs_IS_WIDE ? *(GLOBAL const float4 *)(lhs + lhs_rows[r] + k)
                                   : load_lanes(lhs + lhs_rows[r] + k * p.lhs_step, p.lhs_step, p.k_size - k);
            }
            staged[(r * STAGE + (u32)q / QUADS) * PITCH + (u32)q % QUADS] = four;
        }
    }
    BARRIER();
#pragma unroll 1
    for (int ahead = stage + member + TEAM, at = member * PITCH; at < count * PITCH; ahead += TEAM, at += TEAM * PITCH) {
        u32 words[ITEM_COLUMNS][4];
        float factors[ITEM_COLUMNS][SPANS(VALUES)], zero_points[ITEM_COLUMNS][SPANS(VALUES)];
        UNROLL for (int c = 0; c < ITEM_COLUMNS; c++) {
            UNROLL for (int word = 0; word < 4; word++) words[c][word] = next[c][word];
            DECODE_BLOCKS(factors[c], next_scales[c], scales, VALUES, ahead - TEAM)
            DECODE_BLOCKS(zero_points[c], next_zeros[c], zeros, VALUES, ahead - TEAM)
        }
        if (ahead < end) {
            LOAD_PIECE(ahead)
        }
        float block_sums[ROWS][ITEM_COLUMNS];
        UNROLL for (int q = 0; q < QUADS; q++) {
            float4 left[ROWS];
            UNROLL for (int r = 0; r < ROWS; r++) left[r] = staged[r * STAGE * PITCH + at + q];
            UNROLL for (int each = 0; each < 4 * ITEM_COLUMNS; each++) {
                int c = each % ITEM_COLUMNS, index = 4 * q + each / ITEM_COLUMNS;
                float value = VALUE(words[c], index, zero_points[c]);
                UNROLL for (int r = 0; r < ROWS; r++) {
                    float activation = lane_of(left[r], index % 4);
#ifdef HAS_scales
                    block_sums[r][c] = multiply_add(activation, value, index % SPAN == 0 ? 0.0f : block_sums[r][c]);
                    if ((index + 1) % SPAN == 0 || index + 1 == VALUES) {
                        sums[r][c] = multiply_add(block_sums[r][c], factors[c][index / SPAN], sums[r][c]);
                    }
#else
                    sums[r][c] = multiply_add(activation, value, sums[r][c]);
#endif
                }
            }
        }
    }
#if defined(HAS_scales) && !HAS_WHOLE_ZEROS
    // Zero points are seldom fractions, so what those take off has a loop of its own.
    UNROLL for (int c = 0; c < ITEM_COLUMNS; c++) {
#pragma unroll 1
        for (int span = member; span < count * SPANS(VALUES); span += TEAM) {
            int piece = span / SPANS(VALUES), first = span % SPANS(VALUES) * SPAN;
            int block = min(BLOCK(VALUES, stage, span), p.last_block);
            float fraction = FRACTION(zeros_of(ZEROS_VARY ? zeros_at(zero_columns[c], block) : next_zeros[c][0], block));
            if (fraction == 0.0f) continue;
#pragma unroll 1
            for (int index = first; index < min(first + SPAN, VALUES); index++) {
                UNROLL for (int r = 0; r < ROWS; r++) {
                    float activation = ((IN_LOCAL float *)staged)[(r * STAGE + piece) * PITCH * 4 + index];
                    sums[r][c] = multiply_add(-fraction * scales_of(scales_at(scale_columns[c], block), block), activation, sums[r][c]);
                }
            }
        }
    }
#endif
    BARRIER();
}

UNROLL for (int at = 0; at < ROWS * ITEM_COLUMNS; at++) {
    int r = at / ITEM_COLUMNS, c = at % ITEM_COLUMNS;
    shares[(r * COLUMNS + team_column + c) * (TEAM + 1) + member] = sums[r][c];
}
BARRIER();
if (has_result) {
    float total = 0.0f;
    UNROLL for (int other = 0; other < TEAM; other++) total += shares[LOCAL_ID * (TEAM + 1) + other];
#ifdef HAS_out
    out[starts[OUT] + row_starts[OUT_ROW] + own_column] = activate(total + addend);
#else
    parts[PART(split, product, own_row, own_column)] = total;
#endif
}
