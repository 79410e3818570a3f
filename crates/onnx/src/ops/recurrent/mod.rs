//! RNN, GRU and LSTM: one matmul projects the inputs of all the time steps, and one launch then runs over the steps.
//! What that launch does not suit is a loop, in `stepwise`.

mod layer;
mod stepwise;

use tenstow_compiler::{Quantized, RecurrentOperands, Tensor};
use tenstow_core::primitive::{Recurrence, RecurrentCell};
use tenstow_core::{Result, ensure};
use tenstow_ir::dim::Dim;

use self::layer::Layer;
use crate::lower::node::Node;
use crate::lower::operator::{Operator, many};

pub(super) const OPERATORS: &[Operator] = &[
    many("DynamicQuantizeLSTM", quantized_lstm).microsoft(),
    many("GRU", |node| of_floats(node, RecurrentCell::Gru { resets_last: node.flag("linear_before_reset") })),
    many("LSTM", |node| of_floats(node, lstm(node))),
    many("RNN", |node| of_floats(node, RecurrentCell::Rnn)),
];

fn lstm(node: &Node<'_, '_>) -> RecurrentCell {
    RecurrentCell::Lstm { peepholes: node.has_input(7), coupled: node.flag("input_forget") }
}

fn of_floats(node: &mut Node<'_, '_>, cell: RecurrentCell) -> Result<Vec<Tensor>> {
    let [_, weights, recurrence] = node.first()?;
    recur(node, cell, [weights, recurrence])
}

/// Lowers an LSTM whose weights are bytes, and transposed. The activations stay floats.
fn quantized_lstm(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    let mut dequantized = |values: usize, scale: usize| {
        let (values, zero, scale) = (node.input(values)?, node.input(scale + 1)?, node.input(scale)?);
        let has_ranks = values.rank() == 3 && [&zero, &scale].iter().all(|each| matches!(each.rank(), 1 | 2));
        ensure!(has_ranks, InvalidModel, "W and R must have rank 3, and their scales and zero points rank 1 or 2");
        // One matrix has the columns of all the directions, as the projection wants them.
        let [count, depth, width] = [0, 1, 2].map(|axis| values.shape()[axis].clone());
        let values = node.graph.reshape(&values.permute([1, 0, 2]), &[depth, &count * &width])?;
        let mut by_column = |each: Tensor| {
            let each = if each.rank() == 1 { each.insert_axis(1) } else { each };
            let each = node.graph.broadcast_to(&each, &[count.clone(), width.clone()])?;
            node.graph.reshape(&each, &[&count * &width])
        };
        let (zero, scale) = (by_column(zero)?, by_column(scale)?);
        let floats = node.graph.dequantize(Quantized { values: &values, zero: &zero }, &scale)?;
        Ok(floats.split_axis(1, &count, &width).permute([1, 2, 0]))
    };
    let weights = [dequantized(1, 8)?, dequantized(2, 10)?];
    // The projection multiplies bytes as they are stored, but the steps take only floats.
    node.graph.compute_on_load(&weights[1]);
    recur(node, lstm(node), weights)
}

fn recur(node: &mut Node<'_, '_>, cell: RecurrentCell, weights: [Tensor; 2]) -> Result<Vec<Tensor>> {
    let layer = Layer::read(node, cell, weights)?;
    let projected = layer.project(node)?;
    let outputs = match layer.recurrence().filter(|_| node.graph.suits_recurrent(&layer.recurrence)) {
        Some(recurrence) => in_one_launch(node, &layer, recurrence, projected)?,
        None => stepwise::run(node, &layer, &projected)?,
    };
    let finish = |(output, tensor): (usize, &Tensor)| {
        let tensor = node.graph.cast(tensor, layer.x.dtype())?;
        Ok(if layer.is_batch_first { tensor.move_axis(1 + usize::from(output == 0), 0) } else { tensor })
    };
    outputs.iter().enumerate().map(finish).collect()
}

fn in_one_launch(
    node: &mut Node<'_, '_>,
    layer: &Layer,
    recurrence: Recurrence,
    projected: Tensor,
) -> Result<Vec<Tensor>> {
    let weights = layer.recurrence.split_axis(1, &Dim::from(layer.cell.gates()), &layer.hidden).permute([0, 1, 3, 2]);
    let (states, vectors, lengths) = (layer.states.clone(), layer.vectors.clone(), layer.lengths.clone());
    node.graph.recurrent(recurrence, RecurrentOperands { projected, weights, states, vectors, lengths })
}
