// A reduction. A team of TEAM work-items makes one result or, with WRITES_PARTS, one of its `p.splits` parts. With
// READS_PARTS the elements are those parts.

#ifdef BEATS
// The first NaN beats everything, and of equal elements the first wins.
#define TAKE(with, value, place)                                                                          \
    if (total != total ? value != value && place < best                                                   \
                       : value != value || value BEATS total || (value == total && place < best)) {       \
        total = value, best = place;                                                                      \
    }
#else
#define TAKE(with, value, place) total = with(total, value);
#endif

int member = LOCAL_ID % TEAM, task = GROUP_ID * (WORK_GROUP_SIZE / TEAM) + LOCAL_ID / TEAM;
int result = task % p.outputs, split = task / p.outputs, starts[2];
locate_results(&p, result, starts);
Total total = START;
int best = 0x7FFFFFFF, end = split < p.splits ? min(p.length - split * p.split_size, p.split_size) + split * p.split_size : 0;
#pragma unroll 4
for (int index = min(split, p.splits) * p.split_size + member; index < end; index += TEAM) {
#if READS_PARTS
    Total value = totals[index * p.outputs + result];
#ifdef BEATS
    int place = places[p.first_place + index * p.outputs + result];
#endif
#else
    int within[1] = {index * p.reduced_step0_0}, place = index;
    if (!IS_FLAT) locate_reduced(&p, index, within);
    Total value = x_get(starts[0] + within[0]);
#endif
    TAKE(WITH_ELEMENT, value, place)
}

#if TEAM > 1
LOCAL Total team_totals[WORK_GROUP_SIZE];
LOCAL int team_places[WORK_GROUP_SIZE];
// Each round leaves an eighth of the members.
UNROLL for (int count = TEAM; count > 1; count = (count + 7) / 8) {
    int left = (count + 7) / 8;
    team_totals[LOCAL_ID] = total, team_places[LOCAL_ID] = best;
    BARRIER();
    for (int other = member + left; member < left && other < count; other += left) {
        Total value = team_totals[LOCAL_ID - member + other];
        int place = team_places[LOCAL_ID - member + other];
        TAKE(WITH_TOTAL, value, place)
    }
    BARRIER();
}
#endif
if (member == 0 && split < p.splits) {
#if WRITES_PARTS
    totals[task] = total, places[p.first_place + task] = best;
#else
    out_set(starts[1], RESULT(total, best));
#endif
}
