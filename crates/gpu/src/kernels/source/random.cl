// The SplitMix64 generator, which gives the same numbers as `RandomStream::uniform`.

if (GLOBAL_ID >= p.items) return;
u64 state = ((u64)key_high << 32 | key_low) + (u64)(GLOBAL_ID + 1) * 0x9E3779B97F4A7C15ul;
state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9ul;
state = (state ^ state >> 27) * 0x94D049BB133111EBul;
out[p.offset + GLOBAL_ID] = (float)((u32)((state ^ state >> 31) >> 40) | 1u) * (1.0f / 16777216.0f);
