// Writes the rows of a KV cache that follow the past rows that it keeps: the new rows, and zeros. A head's rows are dealt
// out to `p.parts` teams of TEAM work-items, and a row's elements to the members of its team.

if (GLOBAL_ID >= p.items) return;
int member = GLOBAL_ID % TEAM, part = GLOBAL_ID / TEAM % p.parts, at[3];
locate_heads(&p, GLOBAL_ID / TEAM / p.parts, at);
#ifdef HAS_starts
i64 given = starts[at[2]];
if (given < 0 || given > p.total - p.count) {
    report_bad_index(report, step, p.reported_size, given);
    return;
}
int start = (int)given;
#else
int start = p.before;
#endif
for (int row = min(start, p.before) + part; row < p.total; row += p.parts) {
    int to = at[0] + row * p.out_stride;
    if (row < start || row >= start + p.count) {
        for (int column = member; column < p.width; column += TEAM) out_set(to + column * p.out_step, 0);
        continue;
    }
    int from = at[1] + (row - start) * p.new_stride;
#ifdef IS_INT8
    float largest = 0.0f;
    for (int column = 0; column < p.features; column++) {
        float size = fabs(new_rows[from + column * p.new_step]);
        largest = max_or_nan(largest, size);
    }
    float scale = exact_quotient(largest, 127.0f);
    if (member < p.width - p.features) out[to + (p.features + member) * p.out_step] = (i8)(bits_of_float(scale) >> 8 * member);
#endif
    for (int column = member; column < p.features; column += TEAM) {
        float value = new_rows[from + column * p.new_step];
#ifdef IS_INT8
        value = rint(exact_quotient(value, scale));
        value = value != value ? 0.0f : value;
#endif
#ifdef LARGEST
        value = value > LARGEST ? LARGEST : value < -LARGEST ? -LARGEST : value;
#endif
        out_set(to + column * p.out_step, value);
    }
}
