//! RNN, GRU and LSTM: one product for all the steps' inputs, and then a loop over the steps.

use tenstow_compiler::{Arithmetic, Formula, Iteration, Tensor};
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::activations::activation;
use super::{Operator, many};
use crate::call::Call;
use crate::flow::row_at;

pub(super) const OPERATORS: &[Operator] = &[
    many("GRU", |call| recur(call, Cell { gates: 3, states: 1, activations: &["Sigmoid", "Tanh"], step: gru })),
    many("LSTM", |call| {
        recur(call, Cell { gates: 4, states: 2, activations: &["Sigmoid", "Tanh", "Tanh"], step: lstm })
    }),
    many("RNN", |call| recur(call, Cell { gates: 1, states: 1, activations: &["Tanh"], step: rnn })),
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

/// A name, and the parameters that were given for it.
type Activation = (&'static str, [Option<f64>; 3]);

struct Cell {
    gates: usize,
    states: usize,
    activations: &'static [&'static str],
    step: Step,
}

/// The next state, from the projected input and the state.
type Step = fn(&mut Call<'_, '_>, &Direction<'_>, &Tensor, &[Tensor]) -> Result<Vec<Tensor>>;

/// What the steps of one direction share.
struct Direction<'a> {
    hidden: &'a Dim,
    /// `[hidden, gates * hidden]`.
    recurrence: Tensor,
    /// The recurrence's bias, where it cannot be added to the input's.
    bias: Option<Tensor>,
    peepholes: Option<Tensor>,
    activations: &'a [Activation],
}

impl Direction<'_> {
    /// `count` gates from the `first` on, along the last axis.
    fn gates(&self, all: &Tensor, first: i64, count: i64) -> Tensor {
        all.narrow(all.rank() - 1, &(self.hidden * first), &(self.hidden * count))
    }

    fn activate(&self, call: &mut Call<'_, '_>, which: usize, x: Formula) -> Result<Tensor> {
        let bound = call.attribute("clip").map(|clip| f64::from(clip.f));
        let x = call.graph.eval(bound.map_or(x.clone(), |bound| x.at_least(-bound).at_most(bound)))?;
        apply(call, &self.activations[which], x)
    }
}

fn apply(call: &mut Call<'_, '_>, &(name, given): &Activation, x: Tensor) -> Result<Tensor> {
    call.graph.eval(activation(name, &x, given)?)
}

/// Each direction's activations.
fn activations(call: &Call<'_, '_>, cell: &Cell, directions: usize) -> Result<Vec<Activation>> {
    let count = cell.activations.len() * directions;
    let given =
        call.attribute("activations").map(|names| names.strings.iter().map(|name| String::from_utf8_lossy(name)));
    let names: Vec<_> = given
        .map_or_else(|| cell.activations.repeat(directions).into_iter().map(Into::into).collect(), Iterator::collect);
    ensure!(names.len() >= count, InvalidModel, "it needs {count} activations, but names {}", names.len());
    let mut parameters = ["alpha", "beta"].map(|name| {
        let values = call.attribute(&format!("activation_{name}")).into_iter().flat_map(|values| &values.floats);
        values.map(|&value| f64::from(value))
    });
    let parse = |name: &str| {
        let Some(&(known, takes)) = ACTIVATIONS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) else {
            bail!(InvalidModel, "there is no activation '{name}'");
        };
        Ok((known, [0, 1, 2].map(|index| parameters[..takes].get_mut(index).and_then(Iterator::next))))
    };
    names[..count].iter().map(|name| &**name).map(parse).collect()
}

fn recur(call: &mut Call<'_, '_>, cell: Cell) -> Result<Vec<Tensor>> {
    let [x, weights, recurrence] = call.first()?;
    ensure!([&x, &weights, &recurrence].map(Tensor::rank) == [3; 3], InvalidModel, "X, W and R must have rank 3");
    let is_batch_first = call.flag("layout");
    let swapped = |tensor: Tensor| if is_batch_first && tensor.rank() > 1 { tensor.move_axis(1, 0) } else { tensor };
    let x = swapped(x);
    let backwards: &[bool] = match call.string("direction", "forward") {
        "forward" => &[false],
        "reverse" => &[true],
        "bidirectional" => &[false, true],
        other => bail!(InvalidModel, "there is no direction '{other}'"),
    };
    let (length, batch, hidden) = (&x.shape()[0], &x.shape()[1], &recurrence.shape()[2]);
    let (count, width) = (Dim::from(backwards.len()), hidden * cell.gates as i64);
    call.graph.require_shape("W", &weights, &[count.clone(), width.clone(), x.shape()[2].clone()])?;
    call.graph.require_shape("R", &recurrence, &[count.clone(), width.clone(), hidden.clone()])?;
    let mut shaped = |index: usize, name: &str, shape: &[Dim]| {
        let tensor = call.optional(index)?.map(|tensor| if shape.len() == 3 { swapped(tensor) } else { tensor });
        tensor.iter().try_for_each(|tensor| call.graph.require_shape(name, tensor, shape)).map(|()| tensor)
    };
    let state_shape = [count.clone(), batch.clone(), hidden.clone()];
    let (biases, lengths) =
        (shaped(3, "B", &[count.clone(), &width * 2])?, shaped(4, "sequence_lens", &state_shape[1..2])?);
    let initial = [shaped(5, "initial_h", &state_shape)?, shaped(6, "initial_c", &state_shape)?];
    let peepholes = shaped(7, "P", &[count, hidden * 3])?;
    let zeros = call.graph.full(x.dtype(), 0, &state_shape)?;
    let activations = activations(call, &cell, backwards.len())?;

    // For each output, each direction's part.
    let mut parts = vec![Vec::new(); 1 + cell.states];
    for (index, &is_backwards) in backwards.iter().enumerate() {
        let own = |tensor: &Tensor| tensor.at(0, index);
        let mut projected = call.graph.matmul(&x, &own(&weights).permute([1, 0]))?;
        let mut bias = None;
        if let Some(both) = biases.as_ref().map(own) {
            let [input, recurrent] = [Dim::ZERO, width.clone()].map(|start| both.narrow(0, &start, &width));
            bias = call.flag("linear_before_reset").then(|| recurrent.clone());
            let early = call.graph.eval(if bias.is_some() { input.into() } else { input + recurrent })?;
            projected = call.graph.eval(projected + early)?;
        }
        let direction = Direction {
            hidden,
            recurrence: own(&recurrence).permute([1, 0]),
            bias,
            peepholes: peepholes.as_ref().map(own),
            activations: &activations[index * cell.activations.len()..],
        };
        let state: Vec<_> = initial[..cell.states].iter().map(|given| own(given.as_ref().unwrap_or(&zeros))).collect();
        let Call { graph, sizes, origin, .. } = call;
        let (state, rows) = graph.repeat(&state, length, &Dim::ONE, |graph, number, before| {
            let call = &mut Call { graph, sizes, origin, inputs: Vec::new(), ..*call };
            let input = row_at(call.graph, &projected, number, is_backwards)?;
            let mut state = (cell.step)(call, &direction, &input, before)?;
            let mut row = state[0].clone();
            if let Some(lengths) = &lengths {
                let time = if is_backwards { Formula::from(length - 1).to(DType::I64) - number } else { number.into() };
                let inside = call.graph.eval(time.below(lengths.insert_axis(1).to(DType::I64)))?;
                row = call.graph.eval(inside.choose(row, 0))?;
                let kept = state.iter().zip(before).map(|(new, old)| call.graph.select(&inside, new, old));
                state = kept.collect::<Result<_>>()?;
            }
            Ok(Iteration { state, rows: vec![row], proceeds: Dim::ONE })
        })?;
        let steps = rows[0].narrow(0, &Dim::ZERO, length);
        let steps = if is_backwards { call.graph.slice(&steps, 0, &(length - 1), length, -1)? } else { steps };
        parts[0].push(steps.insert_axis(1));
        parts[1..].iter_mut().zip(state).for_each(|(parts, state)| parts.push(state.insert_axis(0)));
    }
    let joined = |(output, parts): (usize, &Vec<Tensor>)| {
        let axis = usize::from(output == 0);
        let whole = if let [only] = &parts[..] { only.clone() } else { call.graph.concat(parts, axis)? };
        Ok(if is_batch_first { whole.move_axis(axis + 1, 0) } else { whole })
    };
    parts.iter().enumerate().map(joined).collect()
}

fn rnn(call: &mut Call<'_, '_>, own: &Direction<'_>, input: &Tensor, state: &[Tensor]) -> Result<Vec<Tensor>> {
    let fed_back = call.graph.matmul(&state[0], &own.recurrence)?;
    Ok(vec![own.activate(call, 0, fed_back + input)?])
}

fn gru(call: &mut Call<'_, '_>, own: &Direction<'_>, input: &Tensor, state: &[Tensor]) -> Result<Vec<Tensor>> {
    let resets_last = call.flag("linear_before_reset");
    let mut fed_back = call.graph.matmul(&state[0], &own.gates(&own.recurrence, 0, 2 + i64::from(resets_last)))?;
    if let Some(bias) = &own.bias {
        fed_back = call.graph.eval(fed_back + bias)?;
    }
    let both = own.activate(call, 0, own.gates(&fed_back, 0, 2) + own.gates(input, 0, 2))?;
    let [update, reset] = [0, 1].map(|gate| own.gates(&both, gate, 1));
    let remembered = if resets_last {
        reset * own.gates(&fed_back, 2, 1)
    } else {
        let kept = call.graph.eval(reset * &state[0])?;
        call.graph.matmul(&kept, &own.gates(&own.recurrence, 2, 1))?.into()
    };
    let candidate = own.activate(call, 1, remembered + own.gates(input, 2, 1))?;
    Ok(vec![call.graph.eval((1.0 - &update) * candidate + &update * &state[0])?])
}

fn lstm(call: &mut Call<'_, '_>, own: &Direction<'_>, input: &Tensor, state: &[Tensor]) -> Result<Vec<Tensor>> {
    let fed_back = call.graph.matmul(&state[0], &own.recurrence)?;
    let sums = call.graph.eval(fed_back + input)?;
    // The gates, and their peepholes, are in the order input, output, forget.
    let gate = |call: &mut Call<'_, '_>, index: i64, cell: &Tensor| {
        let sum = own.gates(&sums, index, 1);
        own.activate(
            call,
            0,
            own.peepholes.as_ref().map_or(sum.formula(), |all| &sum + own.gates(all, index, 1) * cell),
        )
    };
    let admit = gate(call, 0, &state[1])?;
    let keep = if call.flag("input_forget") { 1.0 - &admit } else { gate(call, 2, &state[1])?.into() };
    let candidate = own.activate(call, 1, own.gates(&sums, 3, 1).into())?;
    let cell = call.graph.eval(keep * &state[1] + admit * candidate)?;
    let (show, shown) = (gate(call, 1, &cell)?, apply(call, &own.activations[2], cell.clone())?);
    Ok(vec![call.graph.eval(show * shown)?, cell])
}
