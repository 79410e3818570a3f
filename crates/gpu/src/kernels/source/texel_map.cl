// An elementwise program that has a texture among its operands. Each work-item computes one texel. LOAD_TEXELS, COMPUTE,
// STORE_LANE and STORE_TEXEL are generated.

if (GLOBAL_ID >= p.items) return;
int pixel = GLOBAL_ID / ((p.channels + 3) / 4), channel = GLOBAL_ID % ((p.channels + 3) / 4) * 4, at[VIEWS];
float lanes[4] = {0.0f, 0.0f, 0.0f, 0.0f};
LOAD_TEXELS
for (int lane = 0; lane < 4 && channel + lane < p.channels; lane++) {
    locate_elements(&p, pixel * p.channels + channel + lane, at);
    COMPUTE
    STORE_LANE
}
STORE_TEXEL
