//! The inputs and attributes of a recurrent node, checked and with time as the first axis.

use tenstow_compiler::Tensor;
use tenstow_core::primitive::{GateFunction, Recurrence, RecurrentCell};
use tenstow_core::{Result, bail, ensure};
use tenstow_ir::dim::Dim;

use crate::lower::node::Node;
use crate::ops::activations::Parameters;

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
pub(super) struct Activation {
    pub name: &'static str,
    pub given: Parameters,
}

/// A recurrent node. Each of its tensors but `x` and `lengths` has the directions as its first axis.
pub(super) struct Layer {
    pub cell: RecurrentCell,
    pub is_batch_first: bool,
    /// For each direction, whether it starts at the last step.
    pub backwards: &'static [bool],
    /// The size of the hidden state.
    pub hidden: Dim,
    pub x: Tensor,
    weights: Tensor,
    pub recurrence: Tensor,
    /// The biases that can be added ahead of the steps.
    bias: Option<Tensor>,
    /// The cell's [vectors](RecurrentCell::vectors).
    pub vectors: Option<Tensor>,
    pub states: Vec<Tensor>,
    pub lengths: Option<Tensor>,
    /// The activations of one direction after another.
    pub activations: Vec<Activation>,
    pub clip: Option<f32>,
}

impl Layer {
    /// Reads a node, whose inputs W and R are given.
    pub fn read(node: &mut Node<'_, '_>, cell: RecurrentCell, [weights, recurrence]: [Tensor; 2]) -> Result<Self> {
        let x = node.input(0)?;
        ensure!([&x, &weights, &recurrence].map(Tensor::rank) == [3; 3], InvalidModel, "X, W and R must have rank 3");
        let dtype = x.dtype();
        ensure!(dtype.is_float(), InvalidModel, "X must be of floats, not {dtype}");
        let is_batch_first = node.flag("layout");
        let swapped =
            |tensor: Tensor| if is_batch_first && tensor.rank() > 1 { tensor.move_axis(1, 0) } else { tensor };
        let x = swapped(x);
        let backwards: &[bool] = match node.string("direction", "forward") {
            "forward" => &[false],
            "reverse" => &[true],
            "bidirectional" => &[false, true],
            other => bail!(InvalidModel, "there is no direction '{other}'"),
        };
        let (batch, hidden) = (&x.shape()[1], recurrence.shape()[2].clone());
        let (count, width) = (Dim::from(backwards.len()), &hidden * cell.gates() as i64);
        let check = |node: &mut Node<'_, '_>, name: &str, tensor: &Tensor, shape: &[Dim]| {
            ensure!(tensor.dtype() == dtype, InvalidModel, "X is {dtype}, but {name} is {}", tensor.dtype());
            node.graph.require_shape(name, tensor, shape)
        };
        check(node, "W", &weights, &[count.clone(), width.clone(), x.shape()[2].clone()])?;
        check(node, "R", &recurrence, &[count.clone(), width.clone(), hidden.clone()])?;
        let mut shaped = |index: usize, name: &str, shape: &[Dim]| {
            let tensor = node.optional(index)?.map(|tensor| if shape.len() == 3 { swapped(tensor) } else { tensor });
            tensor.iter().try_for_each(|tensor| check(node, name, tensor, shape)).map(|()| tensor)
        };
        let state_shape = [count.clone(), batch.clone(), hidden.clone()];
        let biases = shaped(3, "B", &[count.clone(), &width * 2])?;
        let initial = [shaped(5, "initial_h", &state_shape)?, shaped(6, "initial_c", &state_shape)?];
        let peepholes = shaped(7, "P", &[count.clone(), &hidden * 3])?;
        let lengths = node.optional(4)?;
        lengths
            .iter()
            .try_for_each(|lengths| node.graph.require_shape("sequence_lens", lengths, &state_shape[1..2]))?;
        let zeros = node.graph.full(dtype, 0, &state_shape)?;
        let states = initial.into_iter().take(cell.states()).map(|given| given.unwrap_or(zeros.clone())).collect();

        let resets_last = cell == RecurrentCell::Gru { resets_last: true };
        let bias =
            biases.as_ref().map(|both| early_bias(node, both, &width, resets_last.then_some(&hidden))).transpose()?;
        let vectors = match biases {
            _ if !resets_last => peepholes.filter(|_| cell.vectors() > 0),
            Some(both) => Some(both.narrow(1, &(&hidden * 5), &hidden)),
            None => Some(node.graph.full(dtype, 0, &[count, hidden.clone()])?),
        };
        let activations = activations(node, cell, backwards.len())?;
        let clip = node.attribute("clip").map(|clip| clip.f);
        Ok(Self {
            cell,
            is_batch_first,
            backwards,
            hidden,
            x,
            weights,
            recurrence,
            bias,
            vectors,
            states,
            lengths,
            activations,
            clip,
        })
    }

    /// The input of each gate, as `[steps, directions, batch, gates * hidden]`, in the type in which it is summed.
    pub fn project(&self, node: &mut Node<'_, '_>) -> Result<Tensor> {
        let [count, width, depth] = [0, 1, 2].map(|axis| self.weights.shape()[axis].clone());
        let columns = node.graph.reshape(&self.weights, &[&count * &width, depth])?.permute([1, 0]);
        let mut projected = node.graph.project_steps(&self.x, &columns)?;
        if let Some(bias) = &self.bias {
            let bias = node.graph.reshape(bias, &[&count * &width])?;
            projected = node.graph.eval(projected + bias)?;
        }
        Ok(projected.split_axis(2, &count, &width).permute([0, 2, 1, 3]))
    }

    /// The settings of one launch for the whole layer, if that has its activations and they serve all directions.
    pub fn recurrence(&self) -> Option<Recurrence> {
        let function = |&Activation { name, given }: &Activation| match name {
            "Sigmoid" => Some(GateFunction::Sigmoid),
            "Tanh" => Some(GateFunction::Tanh),
            "Relu" => Some(GateFunction::Relu),
            "HardSigmoid" => {
                let [slope, offset] = [given.alpha.unwrap_or(0.2), given.beta.unwrap_or(0.5)].map(|value| value as f32);
                Some(GateFunction::HardSigmoid { slope, offset })
            }
            _ => None,
        };
        let mut functions: Vec<_> = self.activations.iter().map(function).collect::<Option<_>>()?;
        let others = functions.split_off(self.cell.functions());
        (others.is_empty() || others == functions).then(|| Recurrence {
            cell: self.cell,
            backwards: self.backwards.into(),
            functions,
            clip: self.clip.unwrap_or(f32::INFINITY),
            lengths: self.lengths.is_some(),
        })
    }
}

/// The sum of the input's and the recurrence's biases, each `width` long, without the last `late` of the recurrence's.
fn early_bias(node: &mut Node<'_, '_>, both: &Tensor, width: &Dim, late: Option<&Dim>) -> Result<Tensor> {
    let both = node.graph.widen_half(both)?;
    let early = late.map_or(width.clone(), |late| width - late);
    let sum = node.graph.eval(both.narrow(1, &Dim::ZERO, &early) + both.narrow(1, width, &early))?;
    match late {
        Some(late) => node.graph.concat(&[sum, both.narrow(1, &early, late)], 1),
        None => Ok(sum),
    }
}

/// The activations of all the directions, one direction after another, from the node's attributes or the cell's
/// defaults.
fn activations(node: &Node<'_, '_>, cell: RecurrentCell, directions: usize) -> Result<Vec<Activation>> {
    let defaults =
        if cell == RecurrentCell::Rnn { &["Tanh"] } else { &["Sigmoid", "Tanh", "Tanh"][..cell.functions()] };
    let count = defaults.len() * directions;
    let given =
        node.attribute("activations").map(|names| names.strings.iter().map(|name| String::from_utf8_lossy(name)));
    let names: Vec<_> =
        given.map_or_else(|| defaults.repeat(directions).into_iter().map(Into::into).collect(), Iterator::collect);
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
