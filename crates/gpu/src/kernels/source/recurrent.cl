// One round of a recurrent layer. Round 0 takes in the first states, and each later one is a step, or half the step of a
// GRU that resets first. A work-group has UNITS hidden units of up to ROWS sequences, and a team shares each unit's sums.
// `planes` holds the hidden state before even steps, that before odd steps, the update gate, and the reset hidden state.

#define TEAM (WORK_GROUP_SIZE / UNITS)
LOCAL float partial[ROWS * GATES * WORK_GROUP_SIZE];
int lane = LOCAL_ID % UNITS, member = LOCAL_ID / UNITS;
int across = (p.hidden + UNITS - 1) / UNITS, blocks = (p.batch + ROWS - 1) / ROWS;
int unit = GROUP_ID % across * UNITS + lane, first_row = GROUP_ID / across % blocks * ROWS;
int direction = GROUP_ID / across / blocks, plane = p.directions * p.batch * p.hidden;
int step = ((int)round_number - 1) / ROUNDS, is_second = ROUNDS == 2 && round_number % 2 == 0;
int from = is_second ? 3 * plane : (step & 1) * plane;

float sums[ROWS][GATES];
UNROLL for (int row = 0; row < ROWS; row++) {
    UNROLL for (int gate = 0; gate < GATES; gate++) sums[row][gate] = 0.0f;
}
for (int k = member; k < p.hidden && unit < p.hidden && round_number > 0; k += TEAM) {
    float lhs[ROWS];
    UNROLL for (int row = 0; row < ROWS; row++) {
        lhs[row] = first_row + row < p.batch ? planes[from + (direction * p.batch + first_row + row) * p.hidden + k] : 0.0f;
    }
    UNROLL for (int gate = 0; gate < GATES; gate++) {
        if (ROUNDS == 2 && is_second != (gate == 2)) continue;
        float weight = weights_get(weights_at(direction, gate, k, unit));
        UNROLL for (int row = 0; row < ROWS; row++) sums[row][gate] = multiply_add(lhs[row], weight, sums[row][gate]);
    }
}
UNROLL for (int row = 0; row < ROWS; row++) {
    UNROLL for (int gate = 0; gate < GATES; gate++) partial[(row * GATES + gate) * WORK_GROUP_SIZE + LOCAL_ID] = sums[row][gate];
}
BARRIER();

// The members of a team share out the sequences.
for (int row = first_row + member; row < first_row + ROWS && row < p.batch && unit < p.hidden; row += TEAM) {
    int own = (direction * p.batch + row) * p.hidden + unit;
    float hidden;
    if (round_number == 0) {
        hidden = planes[own] = first_hidden[first_hidden_at(direction, row, unit)];
#ifdef HAS_last_cell
        last_cell[last_cell_at(direction, row, unit)] = first_cell[first_cell_at(direction, row, unit)];
#endif
    } else {
        int time = p.backwards >> direction & 1 ? p.steps - 1 - step : step;
        float product[GATES], input[GATES], before = planes[(step & 1) * plane + own];
        UNROLL for (int gate = 0; gate < GATES; gate++) {
            product[gate] = 0.0f;
            for (int other = 0; other < TEAM; other++) {
                product[gate] += partial[((row - first_row) * GATES + gate) * WORK_GROUP_SIZE + other * UNITS + lane];
            }
            input[gate] = projected[projected_at(time, direction, row, gate * p.hidden + unit)];
        }
#ifdef HAS_vectors
#define VECTOR(index) vectors[vectors_at(direction, (index) * p.hidden + unit)]
#define PEEP(index, state) (VECTOR(index) * (state))
#else
#define PEEP(index, state) 0.0f
#endif
#ifdef HAS_lengths
        int is_going = time < lengths[lengths_at(row)];
#else
        int is_going = 1;
#endif

#if GATES == 1
        hidden = function0(clipped(input[0] + product[0]));
#elif GATES == 3
        float update = function0(clipped(input[0] + product[0])), reset = function0(clipped(input[1] + product[1]));
#if ROUNDS == 1
        float remembered = reset * (product[2] + VECTOR(0));
#else
        if (!is_second) {
            planes[2 * plane + own] = update;
            planes[3 * plane + own] = reset * before;
        }
        update = planes[2 * plane + own];
        float remembered = product[2];
#endif
        hidden = (1.0f - update) * function1(clipped(input[2] + remembered)) + update * before;
#else
        float state = last_cell[last_cell_at(direction, row, unit)];
        float admit = function0(clipped(input[0] + product[0] + PEEP(0, state)));
        float keep = IS_COUPLED ? 1.0f - admit : function0(clipped(input[2] + product[2] + PEEP(2, state)));
        state = keep * state + admit * function1(clipped(input[3] + product[3]));
        if (is_going) last_cell[last_cell_at(direction, row, unit)] = state;
        hidden = function0(clipped(input[1] + product[1] + PEEP(1, state))) * function2(state);
#endif
        // What the first of two rounds writes here, nothing reads before the second has replaced it.
        out[out_at(time, direction, row, unit)] = is_going ? hidden : 0.0f;
        hidden = planes[(~step & 1) * plane + own] = is_going ? hidden : before;
    }
    last_hidden[last_hidden_at(direction, row, unit)] = hidden;
}
