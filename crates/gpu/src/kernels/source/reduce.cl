// A reduction. Each work-item computes one result or, with BY_WORK_GROUP, each work-group does.

int starts[2], within[1];
#ifdef BY_WORK_GROUP
LOCAL Total partial[WORK_GROUP_SIZE];
int result = GROUP_ID, first = LOCAL_ID, step_size = WORK_GROUP_SIZE;
#else
int result = GLOBAL_ID, first = 0, step_size = 1;
if (result >= p.items) return;
#endif
locate_results(&p, result, starts);
Total total = START;
int best = 0;
for (int index = first; index < p.count; index += step_size) {
    locate_reduced(&p, index, within);
    Total value = x_get(starts[0] + within[0]);
#ifdef BEATS
    // The first NaN beats everything.
    if (index == 0 || (total == total && (value != value || value BEATS total))) {
        total = value;
        best = index;
    }
#else
    total = COMBINE(total, value);
#endif
}
#ifdef BY_WORK_GROUP
WORK_GROUP_REDUCE(partial, total, COMBINE)
if (LOCAL_ID != 0) return;
#endif
out_set(starts[1], RESULT(total, best));
