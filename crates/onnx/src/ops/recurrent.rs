//! RNN, GRU and LSTM: one matmul projects the inputs of all the time steps, and then a loop runs over the steps.

use tenstow_compiler::{Arithmetic, Formula, Iteration, Tensor};
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::activations::{Parameters, activation};
use super::control::scan::row_at;
use crate::lower::node::Node;
use crate::lower::operator::{Operator, many};

pub(super) const OPERATORS: &[Operator] = &[
    many("GRU", |node| recur(node, Cell { gates: 3, states: 1, activations: &["Sigmoid", "Tanh"], step: gru })),
    many("LSTM", |node| {
        recur(node, Cell { gates: 4, states: 2, activations: &["Sigmoid", "Tanh", "Tanh"], step: lstm })
    }),
    many("RNN", |node| recur(node, Cell { gates: 1, states: 1, activations: &["Tanh"], step: rnn })),
];

/// The activations that ONNX allows, with the number of parameters that each takes.
const ACTIVATIONS: [(&str, usize); 11] = [
    ("Relu", 0),
    ("Tanh", 0),
    ("Sigmoid", 0),
    ("Softsign", 0),
    ("Softplus", 0),
    ("LeakyRelu", 1),
    ("ThresholdedRelu", 1),
    ("Elu", 1),
    ("HardSigmoid", 2),
    ("Affine", 2),
    ("ScaledTanh", 2),
];

/// An activation function, with the parameters that the node gives for it.
struct Activation {
    name: &'static str,
    given: Parameters,
}

/// What sets RNN, GRU and LSTM apart from one another.
struct Cell {
    gates: usize,
    /// The number of state tensors: the hidden state, and for LSTM the cell state too.
    states: usize,
    /// The default activations of one direction.
    activations: &'static [&'static str],
    step: Step,
}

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
    /// The recurrence bias, if `linear_before_reset` keeps it from being added to the input's bias.
    bias: Option<Tensor>,
    peepholes: Option<Tensor>,
    activations: &'a [Activation],
}

impl Direction<'_> {
    /// Slices `count` gates, from gate `first` on, out of the last axis of `all`.
    fn gates(&self, all: &Tensor, first: i64, count: i64) -> Tensor {
        all.narrow(all.rank() - 1, &(self.hidden * first), &(self.hidden * count))
    }

    /// Clamps `x` by the attribute `clip`, and applies the direction's activation with the index `which`.
    fn activate(&self, node: &mut Node<'_, '_>, which: usize, x: Formula) -> Result<Tensor> {
        let bound = node.attribute("clip").map(|clip| f64::from(clip.f));
        let x = node.graph.eval(bound.map_or(x.clone(), |bound| x.at_least(-bound).at_most(bound)))?;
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

/// The activations of all the directions, one direction after another, from the node's attributes or the cell's
/// defaults.
fn activations(node: &Node<'_, '_>, cell: &Cell, directions: usize) -> Result<Vec<Activation>> {
    let count = cell.activations.len() * directions;
    let given =
        node.attribute("activations").map(|names| names.strings.iter().map(|name| String::from_utf8_lossy(name)));
    let names: Vec<_> = given
        .map_or_else(|| cell.activations.repeat(directions).into_iter().map(Into::into).collect(), Iterator::collect);
    ensure!(names.len() >= count, InvalidModel, "it needs {count} activations, but names {}", names.len());
    let mut parameters = ["alpha", "beta"].map(|name| {
        let values = node.attribute(&format!("activation_{name}")).into_iter().flat_map(|values| &values.floats);
        values.map(|&value| f64::from(value))
    });
    let parse = |name: &str| {
        let Some(&(known, takes)) = ACTIVATIONS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) else {
            bail!(InvalidModel, "there is no activation '{name}'");
        };
        let mut next = |index: usize| parameters[..takes].get_mut(index).and_then(Iterator::next);
        Ok(Activation { name: known, given: Parameters { alpha: next(0), beta: next(1), gamma: None } })
    };
    names[..count].iter().map(|name| &**name).map(parse).collect()
}

fn recur(node: &mut Node<'_, '_>, cell: Cell) -> Result<Vec<Tensor>> {
    let [x, weights, recurrence] = node.first()?;
    ensure!([&x, &weights, &recurrence].map(Tensor::rank) == [3; 3], InvalidModel, "X, W and R must have rank 3");
    let is_batch_first = node.flag("layout");
    let swapped = |tensor: Tensor| if is_batch_first && tensor.rank() > 1 { tensor.move_axis(1, 0) } else { tensor };
    let x = swapped(x);
    let backwards: &[bool] = match node.string("direction", "forward") {
        "forward" => &[false],
        "reverse" => &[true],
        "bidirectional" => &[false, true],
        other => bail!(InvalidModel, "there is no direction '{other}'"),
    };
    let (length, batch, hidden) = (&x.shape()[0], &x.shape()[1], &recurrence.shape()[2]);
    let (count, width) = (Dim::from(backwards.len()), hidden * cell.gates as i64);
    node.graph.require_shape("W", &weights, &[count.clone(), width.clone(), x.shape()[2].clone()])?;
    node.graph.require_shape("R", &recurrence, &[count.clone(), width.clone(), hidden.clone()])?;
    let mut shaped = |index: usize, name: &str, shape: &[Dim]| {
        let tensor = node.optional(index)?.map(|tensor| if shape.len() == 3 { swapped(tensor) } else { tensor });
        tensor.iter().try_for_each(|tensor| node.graph.require_shape(name, tensor, shape)).map(|()| tensor)
    };
    let state_shape = [count.clone(), batch.clone(), hidden.clone()];
    let (biases, lengths) =
        (shaped(3, "B", &[count.clone(), &width * 2])?, shaped(4, "sequence_lens", &state_shape[1..2])?);
    let initial = [shaped(5, "initial_h", &state_shape)?, shaped(6, "initial_c", &state_shape)?];
    let peepholes = shaped(7, "P", &[count, hidden * 3])?;
    let zeros = node.graph.full(x.dtype(), 0, &state_shape)?;
    let activations = activations(node, &cell, backwards.len())?;

    // `parts[output]` collects that output's part from each direction.
    let mut parts = vec![Vec::new(); 1 + cell.states];
    for (index, &is_backwards) in backwards.iter().enumerate() {
        let of_direction = |tensor: &Tensor| tensor.at(0, index);
        let mut projected = node.graph.matmul(&x, &of_direction(&weights).permute([1, 0]))?;
        let mut bias = None;
        if let Some(both) = biases.as_ref().map(of_direction) {
            let [input, recurrent] = [Dim::ZERO, width.clone()].map(|start| both.narrow(0, &start, &width));
            bias = node.flag("linear_before_reset").then(|| recurrent.clone());
            let early = node.graph.eval(if bias.is_some() { input.into() } else { input + recurrent })?;
            projected = node.graph.eval(projected + early)?;
        }
        let direction = Direction {
            hidden,
            length,
            is_backwards,
            recurrence: of_direction(&recurrence).permute([1, 0]),
            bias,
            peepholes: peepholes.as_ref().map(of_direction),
            activations: &activations[index * cell.activations.len()..],
        };
        let state: Vec<_> =
            initial[..cell.states].iter().map(|given| of_direction(given.as_ref().unwrap_or(&zeros))).collect();
        let (state, steps) = direction.run(node, cell.step, &projected, &state, lengths.as_ref())?;
        parts[0].push(steps.insert_axis(1));
        parts[1..].iter_mut().zip(state).for_each(|(parts, state)| parts.push(state.insert_axis(0)));
    }
    let joined = |(output, parts): (usize, &Vec<Tensor>)| {
        let axis = usize::from(output == 0);
        let whole = if let [only] = &parts[..] { only.clone() } else { node.graph.concat(parts, axis)? };
        Ok(if is_batch_first { whole.move_axis(axis + 1, 0) } else { whole })
    };
    parts.iter().enumerate().map(joined).collect()
}

fn rnn(node: &mut Node<'_, '_>, direction: &Direction<'_>, input: &Tensor, state: &[Tensor]) -> Result<Vec<Tensor>> {
    let fed_back = node.graph.matmul(&state[0], &direction.recurrence)?;
    Ok(vec![direction.activate(node, 0, fed_back + input)?])
}

fn gru(node: &mut Node<'_, '_>, direction: &Direction<'_>, input: &Tensor, state: &[Tensor]) -> Result<Vec<Tensor>> {
    let resets_last = node.flag("linear_before_reset");
    let mut fed_back =
        node.graph.matmul(&state[0], &direction.gates(&direction.recurrence, 0, 2 + i64::from(resets_last)))?;
    if let Some(bias) = &direction.bias {
        fed_back = node.graph.eval(fed_back + bias)?;
    }
    let both = direction.activate(node, 0, direction.gates(&fed_back, 0, 2) + direction.gates(input, 0, 2))?;
    let [update, reset] = [0, 1].map(|gate| direction.gates(&both, gate, 1));
    let remembered = if resets_last {
        reset * direction.gates(&fed_back, 2, 1)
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
            direction.peepholes.as_ref().map_or(sum.formula(), |all| &sum + direction.gates(all, index, 1) * cell),
        )
    };
    let admit = gate(node, 0, &state[1])?;
    let keep = if node.flag("input_forget") { 1.0 - &admit } else { gate(node, 2, &state[1])?.into() };
    let candidate = direction.activate(node, 1, direction.gates(&sums, 3, 1).into())?;
    let cell = node.graph.eval(keep * &state[1] + admit * candidate)?;
    let (show, shown) = (gate(node, 1, &cell)?, apply(node, &direction.activations[2], cell.clone())?);
    Ok(vec![node.graph.eval(show * shown)?, cell])
}
