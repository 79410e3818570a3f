// GEMM, and convolution as an implicit GEMM, of floats or of bytes. A work-group makes ROWS by COLUMNS results from its
// part of K, a step of DEPTH words at a time. It loads the next step into registers while it multiplies the one in local
// memory. Tiles at the edges repeat the last row or column, and store only the elements that exist.

#define ACROSS (COLUMNS / ITEM_COLUMNS)
#define DOWN (ROWS / ITEM_ROWS)
LOCAL uint4 lhs_tile[ROWS * PITCH];
LOCAL uint4 rhs_tile[COLUMNS * PITCH];
LOCAL Row lhs_rows[ROWS];
// Where each row starts in the output and in the residual.
LOCAL int2 out_rows[ROWS];
#ifdef IS_INTEGER
// The sum of each line of the two tiles, through which the zero points come off at the end.
LOCAL int line_sums[ROWS + COLUMNS];
for (int line = LOCAL_ID; line < ROWS + COLUMNS; line += WORK_GROUP_SIZE) line_sums[line] = 0;
#endif

int across = (p.columns + COLUMNS - 1) / COLUMNS, down = (p.rows + ROWS - 1) / ROWS;
int first_column = GROUP_ID % across * COLUMNS, first_row = GROUP_ID / across % down * ROWS;
int split = GROUP_ID / across / down % p.splits, product = GROUP_ID / across / down / p.splits;
int k_start = min(split * p.split_size, p.k_size), k_end = k_start + min(p.split_size, p.k_size - k_start);
int item_row = LINE_OF_ITEM(ACROSS), item_column = COLUMN_OF_ITEM(ACROSS), starts[BATCH_VIEWS];
locate_batch(&p, product, starts);
for (int line = LOCAL_ID; line < ROWS; line += WORK_GROUP_SIZE) {
    int row = min(first_row + line, p.rows - 1), row_starts[ROW_VIEWS];
    locate_row(&p, row, row_starts);
    lhs_rows[line] = row_of(&p, row, starts[LHS], row_starts[LHS_ROW]);
    out_rows[line] = make_int2(row_starts[OUT_ROW], row_starts[RESIDUAL_ROW]);
}
BARRIER();

u32 padding = PADDING, lhs_words[LHS_LOADS][4], rhs_words[RHS_LOADS][4];
scales_Element next_scales[RHS_LOADS][SPANS(RHS_FILLS)];
zeros_Element next_zeros[RHS_LOADS][SPANS(RHS_FILLS)];
#define LOAD_STEP(step)                                                                                   \
    FIND_REACHES((step) + LHS_WORD(0) * K_PER_WORD)                                                       \
    UNROLL for (int load = 0; load < LHS_LOADS; load++) {                                                 \
        Row row = lhs_rows[LHS_LINE(load)];                                                               \
        int k = (step) + LHS_WORD(load) * K_PER_WORD;                                                     \
        LOAD_LHS(lhs_words[load], row, k)                                                                 \
    }                                                                                                     \
    UNROLL for (int load = 0; load < RHS_LOADS; load++) {                                                 \
        int column = min(first_column + RHS_LINE(load), p.columns - 1), k = (step) + RHS_WORD(load) * K_PER_WORD; \
        LOAD_RHS(rhs_words[load], RHS_WORDS, starts[RHS] + column * p.rhs_step, (int)((u32)k / PER_WORD)) \
        LOAD_BLOCKS(next_scales[load], scales, RHS_FILLS, (u32)k / RHS_FILLS, scales_column(column), 0)           \
        if (ZEROS_VARY || (step) == k_start) {                                                            \
            LOAD_BLOCKS(next_zeros[load], zeros, RHS_FILLS, (u32)k / RHS_FILLS, zeros_column(column), 0)  \
        }                                                                                                 \
    }
#define LHS_VALUE(index) (lhs_words[load][(index) % 4] ^ LHS_FLIP)
#define RHS_VALUE(index) TILE_WORD(rhs_words[load], (index) % RHS_FILLS, factors, zero_points)

Total sums[ITEM_ROWS][ITEM_COLUMNS];
UNROLL for (int at = 0; at < ITEM_ROWS * ITEM_COLUMNS; at++) sums[at / ITEM_COLUMNS][at % ITEM_COLUMNS] = 0;
if (k_start < k_end) {
    LOAD_STEP(k_start)
}
#pragma unroll 1
for (int step = k_start; step < k_end; step += DEPTH * K_PER_WORD) {
    UNROLL for (int load = 0; load < LHS_LOADS; load++) {
        STORE_WORDS(lhs_tile, LHS_LINE(load), LHS_WORD(load), LHS_WORDS, LHS_VALUE)
    }
    UNROLL for (int load = 0; load < RHS_LOADS; load++) {
        if (HAS_RHS_LOAD(load)) {
            float factors[SPANS(RHS_FILLS)], zero_points[SPANS(RHS_FILLS)];
            DECODE_BLOCKS(factors, next_scales[load], scales, RHS_FILLS, (u32)(step + RHS_WORD(load)) / RHS_FILLS)
            DECODE_BLOCKS(zero_points, next_zeros[load], zeros, RHS_FILLS, (u32)(step + RHS_WORD(load)) / RHS_FILLS)
            STORE_WORDS(rhs_tile, RHS_LINE(load), RHS_WORD(load), RHS_FILLS, RHS_VALUE)
        }
    }
    BARRIER();
    if (step + DEPTH * K_PER_WORD < k_end) {
        LOAD_STEP(step + DEPTH * K_PER_WORD)
    }
    UNROLL_ON_GPU for (int q = 0; q < DEPTH / 4; q++) {
        uint4 right[ITEM_COLUMNS];
        UNROLL for (int c = 0; c < ITEM_COLUMNS; c++) right[c] = rhs_tile[(item_column + c * ACROSS) * PITCH + q];
        UNROLL for (int r = 0; r < ITEM_ROWS; r++) {
            uint4 left = lhs_tile[(item_row + r * DOWN) * PITCH + q];
            UNROLL for (int c = 0; c < ITEM_COLUMNS; c++) sums[r][c] = accumulate(left.x, right[c].x, sums[r][c]);
            UNROLL for (int c = 0; c < ITEM_COLUMNS; c++) sums[r][c] = accumulate(left.y, right[c].y, sums[r][c]);
            UNROLL for (int c = 0; c < ITEM_COLUMNS; c++) sums[r][c] = accumulate(left.z, right[c].z, sums[r][c]);
            UNROLL for (int c = 0; c < ITEM_COLUMNS; c++) sums[r][c] = accumulate(left.w, right[c].w, sums[r][c]);
        }
    }
#ifdef IS_INTEGER
    UNROLL for (int turn = 0; turn < (ROWS + COLUMNS + WORK_GROUP_SIZE - 1) / WORK_GROUP_SIZE; turn++) {
        int line = LOCAL_ID + turn * WORK_GROUP_SIZE;
        if (line < ROWS + COLUMNS) {
            int sum = line_sums[line];
            UNROLL for (int q = 0; q < DEPTH / 4; q++) {
                uint4 words = line < ROWS ? lhs_tile[line * PITCH + q] : rhs_tile[(line - ROWS) * PITCH + q];
                sum = dot_add_bytes(words.x, 0x01010101u, dot_add_bytes(words.y, 0x01010101u, sum));
                sum = dot_add_bytes(words.z, 0x01010101u, dot_add_bytes(words.w, 0x01010101u, sum));
            }
            line_sums[line] = sum;
        }
    }
#endif
    BARRIER();
}

#define EACH_RESULT \
    UNROLL for (int r = 0, line = item_row; r < ITEM_ROWS; r++, line += DOWN) \
        UNROLL for (int c = 0, column = first_column + item_column; c < ITEM_COLUMNS; c++, column += ACROSS)
#define EXISTS (first_row + line < p.rows && column < p.columns)
#ifdef IS_INTEGER
EACH_RESULT {
    u32 left_zero = (u32)(int)(i8)(padding ^ LHS_FLIP);
    u32 right_zero = (u32)(int)(i8)((u8)rhs_zero_of(starts[GROUP], min(column, p.columns - 1)) ^ RHS_FLIP);
    u32 left_sum = (u32)line_sums[line] - (u32)(k_end - k_start) * left_zero;
    sums[r][c] = (int)((u32)sums[r][c] - right_zero * left_sum - left_zero * (u32)line_sums[ROWS + column - first_column]);
}
#endif
#ifdef HAS_out
// All loads come before the stores, since the residual may be the output.
Element results[ITEM_ROWS][ITEM_COLUMNS];
EACH_RESULT results[r][c] = EXISTS ? SUMMED(sums[r][c], out_rows[line].y, column) : 0;
EACH_RESULT if (EXISTS) out[starts[OUT] + out_rows[line].x + column] = quantized(activate(results[r][c]));
#else
EACH_RESULT if (EXISTS) parts[PART(split, product, first_row + line, column)] = sums[r][c];
#endif
