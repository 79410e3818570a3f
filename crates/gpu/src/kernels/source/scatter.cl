// Scatter, in two kernels. With COPY, each work-item copies one element of the table. Without it, each writes one
// element of the updates. If updates combine, a work-item instead takes one element of a slice through all the look-ups
// of its batch, so that no two work-items can write the same element.

if (GLOBAL_ID >= p.items) return;
#ifdef COPY
int at[2];
locate_elements(&p, GLOBAL_ID, at);
out_set(at[0], from_get(at[1]));
#else
int starts[3], within[2];
locate_slice(&p, GLOBAL_ID % p.slice_length, within);
for (int lookup = 0; lookup < p.lookups_per_item; lookup++) {
    locate_lookups(&p, GLOBAL_ID / p.slice_length * p.lookups_per_item + lookup, starts);
    int position = starts[2] + within[1], bad_size = -1;
    i64 bad_index = 0;
#define FOLLOW(axis, size, stride)                                                       \
    {                                                                                    \
        i64 given = indices[starts[1] + axis * p.index_stride];                          \
        int is_bad = given < -(i64)size || given >= (i64)size;                           \
        position += (is_bad ? 0 : (int)given + ((int)given >> 31 & size)) * stride;      \
        bad_index = is_bad ? given : bad_index;                                          \
        bad_size = is_bad ? size : bad_size;                                             \
    }
    EACH_AXIS
    if (bad_size >= 0) {
        report_bad_index(report, step, bad_size, bad_index);
        return;
    }
    Element update = from_get(starts[0] + within[0]);
#ifdef COMBINED
    Element old = out_get(position);
    update = COMBINED;
#endif
    out_set(position, update);
}
#endif
