// An elementwise program. Each work-item computes ROUNDS elements. COMPUTE is generated.

if (GLOBAL_ID >= p.items) return;
// All loads come before the stores, which for all that the compiler knows could change the inputs.
Element results[ROUNDS];
int places[ROUNDS], at[VIEWS];
UNROLL for (int turn = 0; turn < ROUNDS; turn++) {
    // Past the end the first round is repeated, so that no load has to wait for a branch.
    int index = GLOBAL_ID + turn * p.items, exists = turn == 0 || index < p.length;
    locate_elements(&p, exists ? index : GLOBAL_ID, at);
    places[turn] = exists ? at[0] : -1;
    COMPUTE
    results[turn] = RESULT;
}
UNROLL for (int turn = 0; turn < ROUNDS; turn++) {
    if (places[turn] >= 0) out_set(places[turn], results[turn]);
}
