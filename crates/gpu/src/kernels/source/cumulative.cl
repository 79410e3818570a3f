// A prefix scan, such as a cumulative sum. Each work-item scans one row.

if (GLOBAL_ID >= p.items) return;
int starts[2];
locate_rows(&p, GLOBAL_ID, starts);
Total total = START;
for (int index = 0; index < p.length; index++) {
    Total value = x_get(starts[0] + index * p.x_step);
    Total next = COMBINE(total, value);
    out_set(starts[1] + index * p.out_step, p.exclusive ? total : next);
    total = next;
}
