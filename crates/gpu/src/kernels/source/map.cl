// An elementwise program. Each work-item computes ROUNDS elements or, where an operand is a texture, one texel.
// LOAD_TEXELS, COMPUTE and STORE_TEXEL are generated.

if (GLOBAL_ID >= p.items) return;
int at[VIEWS];
#ifdef BY_TEXEL
int pixel = GLOBAL_ID / ((p.channels + 3) / 4), channel = GLOBAL_ID % ((p.channels + 3) / 4) * 4;
float lanes[4] = {0.0f, 0.0f, 0.0f, 0.0f};
LOAD_TEXELS
for (int lane = 0; lane < 4 && channel + lane < p.channels; lane++) {
    locate_elements(&p, pixel * p.channels + channel + lane, at);
    COMPUTE
}
STORE_TEXEL
#else
// All loads come before the stores, which for all that the compiler knows could change the inputs.
Element results[ROUNDS];
int places[ROUNDS];
#pragma unroll
for (int turn = 0; turn < ROUNDS; turn++) {
    places[turn] = -1;
    if (ROUNDS > 1 && GLOBAL_ID + turn * p.items >= p.length) continue;
    locate_elements(&p, GLOBAL_ID + turn * p.items, at);
    places[turn] = at[0];
    COMPUTE
}
#pragma unroll
for (int turn = 0; turn < ROUNDS; turn++) {
    if (places[turn] >= 0) out_set(places[turn], results[turn]);
}
#endif
