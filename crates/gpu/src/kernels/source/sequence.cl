// Writes sizes, or the numbers from 0 on. VALUE is generated.

if (GLOBAL_ID < p.items) out[p.offset + GLOBAL_ID] = VALUE(GLOBAL_ID);
