// One step of a merge sort, over runs of `width` positions of which the first `kept` are filled. Each work-item finds
// where its element goes by a binary search for the number of elements in the neighbouring run that come before it.

if (GLOBAL_ID >= p.items) return;
int starts[2], row = GLOBAL_ID / p.per_row, run = GLOBAL_ID % p.per_row / p.kept, rank = GLOBAL_ID % p.per_row % p.kept;
if (rank >= p.length - run * p.width) return;
int index = run * p.width + rank;
locate_rows(&p, row, starts);
GLOBAL int *sorted = order + p.from + row * p.length;
int element = p.width == 1 ? index : sorted[index];
Element key = x_get(starts[0] + element * p.x_step);
int first = (int)min((i64)(run ^ 1) * p.width, (i64)p.length);
int low = first, high = first + min(p.kept, p.length - first);
while (low < high) {
    int middle = low + (high - low) / 2, other = p.width == 1 ? middle : sorted[middle];
    Element rival = x_get(starts[0] + other * p.x_step);
    int below = rival < key || (key != key && rival == rival), above = key < rival || (rival != rival && key == key);
    if (below || above ? below != p.descending : other < element) {
        low = middle + 1;
    } else {
        high = middle;
    }
}
int place = rank + (low - first);
if (place >= p.wanted) return;
if (p.width < p.length - p.width) {
    (order + p.to)[row * p.length + (run & ~1) * p.width + place] = element;
} else {
    out[starts[1] + place * p.out_step] = element;
}
