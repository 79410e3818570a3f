// Gather, with one element for each work-item. The first to find a bad index reports it, and none reads through one.
// A negative index is wrapped with a mask, because rusticl 22 miscompiles the plain comparison for 32-bit indices.

if (GLOBAL_ID >= p.items) return;
int starts[3], within[2];
locate_lookups(&p, GLOBAL_ID / p.slice_length, starts);
locate_slice(&p, GLOBAL_ID % p.slice_length, within);
int position = starts[2], bad_size = -1;
i64 bad_index = 0;
#define FOLLOW(axis, size, stride)                                                              \
    {                                                                                           \
        i64 given = indices[starts[1] + axis * p.index_stride];                                 \
        int is_bad = given < -(i64)size || given >= (i64)size;                                  \
        int index = is_bad ? 0 : (int)given + ((int)given >> 31 & size);                        \
        bad_index = is_bad ? given : bad_index;                                                 \
        bad_size = is_bad ? size : bad_size;                                                    \
        position += index / p.panel_width * p.panel_width * stride + index % p.panel_width;     \
    }
EACH_AXIS
out[starts[0] + within[0]] = bad_size < 0 ? table[position + within[1]] : 0;
if (bad_size >= 0) report_bad_index(report, step, bad_size, bad_index);
