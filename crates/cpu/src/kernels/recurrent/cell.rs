//! The elementwise part of a recurrent step, which takes the sums of the gates to the next state.

use fearless_simd::prelude::*;
use tenstow_core::primitive::{GateFunction, Recurrence, RecurrentCell};

use crate::cells::Floats;
use crate::simd::lanes::{at_least, clamp, load_some, splat, store_some};
use crate::simd::{inlined, math};

/// Some hidden units of one sequence at one step. Each slice starts at the first of them.
#[derive(Clone, Copy)]
pub struct Units<'a> {
    /// The projected input of each gate, `gate_stride` apart.
    pub projected: Floats<'a>,
    /// The cell's vectors, `gate_stride` apart.
    pub vectors: Floats<'a>,
    pub gate_stride: usize,
    /// The product of each gate, `sum_stride` apart.
    pub sums: Floats<'a>,
    pub sum_stride: usize,
    pub hidden: Floats<'a>,
    pub next_hidden: Floats<'a>,
    /// An LSTM's cell state, or the update gate of a GRU between its two rounds.
    pub kept: Floats<'a>,
    /// The LHS of a GRU's second round.
    pub reset_hidden: Floats<'a>,
    /// This step's part of the output, which is as long as the units are many.
    pub out: Floats<'a>,
}

#[inline(always)]
fn apply<S: Simd>(simd: S, function: GateFunction, x: S::f32s) -> S::f32s {
    match function {
        GateFunction::Sigmoid => math::scaled_sigmoid(simd, splat(simd, 1.0), x),
        GateFunction::Tanh => math::tanh(simd, x),
        GateFunction::Relu => at_least(simd, x, 0.0),
        GateFunction::HardSigmoid { slope, offset } => clamp(simd, x.mul_add(slope, offset), 0.0, 1.0),
    }
}

/// Does one round of a step for these units.
#[inline(always)]
pub fn advance<S: Simd>(simd: S, recurrence: &Recurrence, round: usize, units: Units<'_>) {
    let (Recurrence { cell, functions, clip, .. }, count) = (recurrence, units.out.len());
    let activate = inlined!(|which: usize, x: S::f32s| apply(simd, functions[which], clamp(simd, x, -clip, *clip)));
    // An LSTM finds all its cell states first, since the processor overlaps short chains of operations better.
    for pass in 0..cell.states() {
        for start in (0..count).step_by(S::f32s::LEN) {
            let len = S::f32s::LEN.min(count - start);
            let get = inlined!(|from: Floats<'_>, offset: usize| load_some(simd, &from[offset + start..][..len], 0.0));
            let set = inlined!(|to: Floats<'_>, value: S::f32s| store_some::<S>(value, &to[start..][..len]));
            let input = inlined!(|gate: usize| get(units.projected, gate * units.gate_stride));
            let product = inlined!(|gate: usize| get(units.sums, gate * units.sum_stride));
            let vector = inlined!(|index: usize| get(units.vectors, index * units.gate_stride));
            let hidden = match *cell {
                RecurrentCell::Rnn => activate(0, input(0) + product(0)),
                RecurrentCell::Gru { resets_last } => {
                    let before = get(units.hidden, 0);
                    let (update, remembered) = if round == 0 {
                        let (update, reset) = (activate(0, input(0) + product(0)), activate(0, input(1) + product(1)));
                        if !resets_last {
                            set(units.kept, update);
                            set(units.reset_hidden, reset * before);
                            continue;
                        }
                        (update, reset * (product(2) + vector(0)))
                    } else {
                        (get(units.kept, 0), product(2))
                    };
                    (splat(simd, 1.0) - update).mul_add(activate(1, input(2) + remembered), update * before)
                }
                RecurrentCell::Lstm { peepholes, coupled } => {
                    let gate = inlined!(|gate: usize, state: S::f32s| {
                        let sum = input(gate) + product(gate);
                        activate(0, if peepholes { vector(gate).mul_add(state, sum) } else { sum })
                    });
                    let state = get(units.kept, 0);
                    if pass == 0 {
                        let admit = gate(0, state);
                        let keep = if coupled { splat(simd, 1.0) - admit } else { gate(2, state) };
                        set(units.kept, admit.mul_add(activate(1, input(3) + product(3)), keep * state));
                        continue;
                    }
                    gate(1, state) * apply(simd, functions[2], state)
                }
            };
            set(units.next_hidden, hidden);
            set(units.out, hidden);
        }
    }
}
