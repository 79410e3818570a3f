// An elementwise program, some of whose inputs are contiguous down the columns of the output. A work-group takes a square
// of the output, and turns those inputs in local memory, so that loads and stores both follow memory. DECLARE_SQUARES,
// LOAD_SQUARES and COMPUTE are generated.

#define LINES (WORK_GROUP_SIZE / SIDE)
#define LOCATE(row, column) \
    UNROLL for (int view = 0; view < VIEWS; view++) at[view] = starts[view] + (row) * downs[view] + (column) * acrosses[view];
DECLARE_SQUARES
int across = (p.columns + SIDE - 1) / SIDE, down = (p.rows + SIDE - 1) / SIDE, member = LOCAL_ID % SIDE;
int first_column = GROUP_ID % across * SIDE, first_row = GROUP_ID / across % down * SIDE;
int starts[VIEWS], at[VIEWS], downs[VIEWS] = {DOWNS}, acrosses[VIEWS] = {ACROSSES};
locate_elements(&p, GROUP_ID / across / down, starts);
UNROLL for (int turn = 0, line = LOCAL_ID / SIDE; turn < SIDE / LINES; turn++, line += LINES) {
    LOCATE(min(first_row + member, p.rows - 1), min(first_column + line, p.columns - 1))
    LOAD_SQUARES
}
BARRIER();
UNROLL for (int turn = 0, line = LOCAL_ID / SIDE; turn < SIDE / LINES; turn++, line += LINES) {
    if (first_row + line < p.rows && first_column + member < p.columns) {
        LOCATE(first_row + line, first_column + member)
        COMPUTE
        out_set(at[0], RESULT);
    }
}
