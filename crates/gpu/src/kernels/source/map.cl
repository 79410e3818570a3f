// An elementwise program. Each work-item computes one element or, where an operand is a texture, one texel.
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
locate_elements(&p, GLOBAL_ID, at);
COMPUTE
#endif
