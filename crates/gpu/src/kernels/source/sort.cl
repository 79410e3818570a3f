// One step of a merge sort, over runs of `width` positions. Each work-item finds where its element goes by a binary
// search for the number of elements in the neighbouring run that come before it.

if (GLOBAL_ID >= p.items) return;
int starts[2], index = GLOBAL_ID % p.length;
locate_rows(&p, GLOBAL_ID / p.length, starts);
GLOBAL int *sorted = order + p.from + (GLOBAL_ID - index);
int element = p.width == 1 ? index : sorted[index], run = index / p.width;
Element key = x_get(starts[0] + element * p.x_step);
int first = (int)min((i64)(run ^ 1) * p.width, (i64)p.length);
int low = first, high = first + min(p.width, p.length - first);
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
int place = (run & ~1) * p.width + index % p.width + (low - first);
if (p.width < p.length - p.width) {
    (order + p.to)[GLOBAL_ID - index + place] = element;
} else if (place < p.wanted) {
    out[starts[1] + place * p.out_step] = element;
}
