//! Each recurrent cell, in both directions and on sequences of unequal lengths.

use tenstow_compiler::{Builder, RecurrentOperands, Tensor};
use tenstow_core::DType;
use tenstow_core::primitive::{GateFunction, Recurrence, RecurrentCell};
use tenstow_ir::dim::Dim;

use crate::harness::{array, check, floats, sizes};

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// The states of one sequence after a step whose input `projected` gives. `vector` gives the cell's vectors.
fn step(
    cell: RecurrentCell,
    [hidden, state]: &[Vec<f64>; 2],
    projected: impl Fn(usize) -> f64,
    weight: impl Fn([usize; 3]) -> f64,
    vector: impl Fn(usize) -> f64,
) -> [Vec<f64>; 2] {
    let count = hidden.len();
    let product = |lhs: &[f64], gate, unit| (0..count).map(|k| lhs[k] * weight([gate, k, unit])).sum::<f64>();
    let sum = |gate, unit| projected(gate * count + unit) + product(hidden, gate, unit);
    let is_gru = matches!(cell, RecurrentCell::Gru { .. });
    let resets: Vec<_> = (0..count).filter(|_| is_gru).map(|unit| sigmoid(sum(1, unit))).collect();
    let kept: Vec<_> = resets.iter().zip(hidden).map(|(reset, value)| reset * value).collect();
    let next = |unit: usize| match cell {
        RecurrentCell::Rnn => (sum(0, unit).tanh(), 0.0),
        RecurrentCell::Gru { resets_last } => {
            let remembered = match resets_last {
                true => resets[unit] * (product(hidden, 2, unit) + vector(unit)),
                false => product(&kept, 2, unit),
            };
            let update = sigmoid(sum(0, unit));
            ((1.0 - update) * (projected(2 * count + unit) + remembered).tanh() + update * hidden[unit], 0.0)
        }
        RecurrentCell::Lstm { .. } => {
            let gate = |gate, state: f64| sigmoid(sum(gate, unit) + vector(gate * count + unit) * state);
            let state = gate(2, state[unit]) * state[unit] + gate(0, state[unit]) * sum(3, unit).tanh();
            (gate(1, state) * state.tanh(), state)
        }
    };
    <(Vec<_>, Vec<_>)>::into((0..count).map(next).unzip())
}

#[test]
fn recurrent() {
    let [early, late] = [false, true].map(|resets_last| RecurrentCell::Gru { resets_last });
    for cell in [RecurrentCell::Rnn, early, late, RecurrentCell::Lstm { peepholes: true, coupled: false }] {
        for &(steps, batch, hidden) in sizes(&[(2, 1, 3), (0, 2, 4), (3, 5, 9), (4, 7, 70)]) {
            let (projected, first) = (floats(&[steps, 2, batch, cell.gates() * hidden]), floats(&[2, batch, hidden]));
            let mut weights = floats(&[2, cell.gates(), hidden, hidden]).constant(batch > 1);
            weights.values.iter_mut().for_each(|weight| *weight /= 8.0);
            let vectors = floats(&[2, 3 * hidden]);
            let length = |row: usize| steps.saturating_sub(row % 3);
            // As a second constant, they would make Oclgrind forget that the weights have been written.
            let mut lengths = array(DType::I32, &[batch]);
            lengths.values = (0..batch).map(|row| length(row) as f64).collect();

            let mut expected = vec![vec![0.0; hidden]; steps * 2 * batch];
            for (direction, row) in (0..2 * batch).map(|index| (index / batch, index % batch)) {
                let mut states = [(); 2].map(|()| (0..hidden).map(|unit| first.at(&[direction, row, unit])).collect());
                for time in (0..length(row)).map(|time| if direction == 0 { time } else { length(row) - 1 - time }) {
                    states = step(
                        cell,
                        &states,
                        |column| projected.at(&[time, direction, row, column]),
                        |[gate, k, unit]| weights.at(&[direction, gate, k, unit]),
                        |column| vectors.at(&[direction, column]),
                    );
                    expected[(time * 2 + direction) * batch + row].clone_from(&states[0]);
                }
            }

            let body = |graph: &mut Builder<'_>, [projected, weights, first, vectors, lengths]: [Tensor; 5]| {
                let functions = [GateFunction::Sigmoid, GateFunction::Tanh, GateFunction::Tanh];
                let functions = functions[usize::from(cell == RecurrentCell::Rnn)..][..cell.functions()].to_vec();
                let recurrence =
                    Recurrence { cell, backwards: vec![false, true], functions, clip: f32::INFINITY, lengths: true };
                let vectors =
                    (cell.vectors() > 0).then(|| vectors.narrow(1, &Dim::ZERO, &(cell.vectors() * hidden).into()));
                let states = vec![first; cell.states()];
                let operands = RecurrentOperands { projected, weights, states, vectors, lengths: Some(lengths) };
                Ok(graph.recurrent(recurrence, operands)?.swap_remove(0))
            };
            let operands = [&projected, &weights, &first, &vectors, &lengths];
            check(("recurrent", false), operands, body, &[steps, 2, batch, hidden], |at| {
                expected[(at[0] * 2 + at[1]) * batch + at[2]][at[3]]
            });
        }
    }
}
