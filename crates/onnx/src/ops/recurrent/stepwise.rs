//! Recurrent layers as loops, for `float64`, rare activations and very large weights. The counter is a tensor, so every
//! step has the same binding.

use tenstow_compiler::{Arithmetic, Formula, Iteration, Tensor};
use tenstow_core::primitive::RecurrentCell;
use tenstow_core::{DType, Result};
use tenstow_ir::dim::Dim;

use super::layer::{Activation, Layer};
use crate::lower::node::Node;
use crate::ops::activations::activation;
use crate::ops::control::scan::row_at;

/// One time step of a cell, which computes the next state from the projected input and the present state.
type Step = fn(&mut Node<'_, '_>, &Direction<'_>, &Tensor, &[Tensor]) -> Result<Vec<Tensor>>;

/// The weights and settings that all the time steps of one direction share.
struct Direction<'a> {
    /// The size of the hidden state.
    hidden: &'a Dim,
    /// The number of time steps.
    length: &'a Dim,
    is_backwards: bool,
    /// The recurrence weights, as `[hidden, gates * hidden]`.
    recurrence: Tensor,
    /// An LSTM's peepholes, or the bias of the candidate of a GRU that resets last.
    vectors: Option<Tensor>,
    activations: &'a [Activation],
    clip: Option<f64>,
}

impl Direction<'_> {
    /// Slices `count` gates, from gate `first` on, out of the last axis of `all`.
    fn gates(&self, all: &Tensor, first: i64, count: i64) -> Tensor {
        all.narrow(all.rank() - 1, &(self.hidden * first), &(self.hidden * count))
    }

    /// Clamps `x` by `clip`, and applies the direction's activation with the index `which`.
    fn activate(&self, node: &mut Node<'_, '_>, which: usize, x: Formula) -> Result<Tensor> {
        let x = node.graph.eval(self.clip.map_or(x.clone(), |bound| x.at_least(-bound).at_most(bound)))?;
        apply(node, &self.activations[which], x)
    }

    /// Builds the loop over the time steps of `projected`, and returns the last state and the output of every step. A
    /// sequence that is past its entry in `lengths` keeps its state, and gives zeros.
    fn run(
        &self,
        node: &mut Node<'_, '_>,
        step: Step,
        projected: &Tensor,
        initial: &[Tensor],
        lengths: Option<&Tensor>,
    ) -> Result<(Vec<Tensor>, Tensor)> {
        let Self { length, is_backwards, .. } = *self;
        let Node { graph, sizes, origin, .. } = node;
        let (state, rows) = graph.repeat(initial, length, &Dim::ONE, |graph, number, before| {
            let node = &mut Node { graph, sizes, origin, inputs: Vec::new(), ..*node };
            let input = row_at(node.graph, projected, number, is_backwards)?;
            let mut state = step(node, self, &input, before)?;
            let mut row = state[0].clone();
            if let Some(lengths) = lengths {
                let time = if is_backwards { Formula::from(length - 1).to(DType::I64) - number } else { number.into() };
                let inside = node.graph.eval(time.below(lengths.insert_axis(1).to(DType::I64)))?;
                row = node.graph.eval(inside.choose(row, 0))?;
                let kept = state.iter().zip(before).map(|(new, old)| node.graph.select(&inside, new, old));
                state = kept.collect::<Result<_>>()?;
            }
            Ok(Iteration { state, rows: vec![row], proceeds: Dim::ONE })
        })?;
        let steps = rows[0].narrow(0, &Dim::ZERO, length);
        let steps = if is_backwards { node.graph.slice(&steps, 0, &(length - 1), length, -1)? } else { steps };
        Ok((state, steps))
    }
}

fn apply(node: &mut Node<'_, '_>, &Activation { name, given }: &Activation, x: Tensor) -> Result<Tensor> {
    node.graph.eval(activation(name, &x, given)?)
}

/// The hidden state after each step, and the last of each state.
pub(super) fn run(node: &mut Node<'_, '_>, layer: &Layer, projected: &Tensor) -> Result<Vec<Tensor>> {
    let step: Step = match layer.cell {
        RecurrentCell::Rnn => rnn,
        RecurrentCell::Gru { .. } => gru,
        RecurrentCell::Lstm { .. } => lstm,
    };
    let projected = node.graph.cast(projected, layer.x.dtype())?;
    // `parts[output]` collects that output's part from each direction.
    let mut parts = vec![Vec::new(); 1 + layer.states.len()];
    for (index, &is_backwards) in layer.backwards.iter().enumerate() {
        let of_direction = |tensor: &Tensor| tensor.at(0, index);
        let direction = Direction {
            hidden: &layer.hidden,
            length: &layer.x.shape()[0],
            is_backwards,
            recurrence: of_direction(&layer.recurrence).permute([1, 0]),
            vectors: layer.vectors.as_ref().map(of_direction),
            activations: &layer.activations[index * layer.cell.functions()..],
            clip: layer.clip.map(f64::from),
        };
        let state: Vec<_> = layer.states.iter().map(of_direction).collect();
        let (state, steps) = direction.run(node, step, &projected.at(1, index), &state, layer.lengths.as_ref())?;
        parts[0].push(steps.insert_axis(1));
        parts[1..].iter_mut().zip(state).for_each(|(parts, state)| parts.push(state.insert_axis(0)));
    }
    let joined = |(output, parts): (usize, &Vec<Tensor>)| match &parts[..] {
        [only] => Ok(only.clone()),
        _ => node.graph.concat(parts, usize::from(output == 0)),
    };
    parts.iter().enumerate().map(joined).collect()
}

fn rnn(node: &mut Node<'_, '_>, direction: &Direction<'_>, input: &Tensor, state: &[Tensor]) -> Result<Vec<Tensor>> {
    let fed_back = node.graph.matmul(&state[0], &direction.recurrence)?;
    Ok(vec![direction.activate(node, 0, fed_back + input)?])
}

fn gru(node: &mut Node<'_, '_>, direction: &Direction<'_>, input: &Tensor, state: &[Tensor]) -> Result<Vec<Tensor>> {
    let gates = 2 + i64::from(direction.vectors.is_some());
    let fed_back = node.graph.matmul(&state[0], &direction.gates(&direction.recurrence, 0, gates))?;
    let both = direction.activate(node, 0, direction.gates(&fed_back, 0, 2) + direction.gates(input, 0, 2))?;
    let [update, reset] = [0, 1].map(|gate| direction.gates(&both, gate, 1));
    let remembered = if let Some(bias) = &direction.vectors {
        reset * (direction.gates(&fed_back, 2, 1) + bias)
    } else {
        let kept = node.graph.eval(reset * &state[0])?;
        node.graph.matmul(&kept, &direction.gates(&direction.recurrence, 2, 1))?.into()
    };
    let candidate = direction.activate(node, 1, remembered + direction.gates(input, 2, 1))?;
    Ok(vec![node.graph.eval((1.0 - &update) * candidate + &update * &state[0])?])
}

fn lstm(node: &mut Node<'_, '_>, direction: &Direction<'_>, input: &Tensor, state: &[Tensor]) -> Result<Vec<Tensor>> {
    let fed_back = node.graph.matmul(&state[0], &direction.recurrence)?;
    let sums = node.graph.eval(fed_back + input)?;
    // The gates, and their peepholes, are in the order input, output, forget.
    let gate = |node: &mut Node<'_, '_>, index: i64, cell: &Tensor| {
        let sum = direction.gates(&sums, index, 1);
        direction.activate(
            node,
            0,
            direction.vectors.as_ref().map_or(sum.formula(), |all| &sum + direction.gates(all, index, 1) * cell),
        )
    };
    let admit = gate(node, 0, &state[1])?;
    let keep = if node.flag("input_forget") { 1.0 - &admit } else { gate(node, 2, &state[1])?.into() };
    let candidate = direction.activate(node, 1, direction.gates(&sums, 3, 1).into())?;
    let cell = node.graph.eval(keep * &state[1] + admit * candidate)?;
    let (show, shown) = (gate(node, 1, &cell)?, apply(node, &direction.activations[2], cell.clone())?);
    Ok(vec![node.graph.eval(show * shown)?, cell])
}
