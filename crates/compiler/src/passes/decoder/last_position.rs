//! Computes only the last position's logits: the head, and all before it back to the last attention, runs on one row.

use tenstow_core::primitive::{IntegerGemm, Primitive};
use tenstow_core::{Result, ensure, text};
use tenstow_ir::dim::Dim;

use crate::analysis::uses::Uses;
use crate::graph::{Graph, Node, Tensor};

/// Makes an output of logits `[1, length, vocabulary]` a `float32` copy of its last row.
pub(super) fn return_last_row(graph: &mut Graph, output: usize) -> Result<()> {
    let (mut logits, name) = (graph.outputs[output].tensor.clone(), graph.outputs[output].name.clone());
    let has_vocabulary = logits.shape().last().and_then(Dim::fixed).is_some_and(|size| size > 0);
    ensure!(
        logits.dtype.is_float() && has_vocabulary,
        Unsupported,
        "the model is no decoder: its output '{name}' is {} {}, which cannot be logits",
        logits.dtype,
        text::shape(logits.shape())
    );
    for axis in 0..logits.rank() - 1 {
        logits = last_of(&logits, axis, &logits.shape()[axis]);
    }
    let node = graph.cast_to_f32(logits, &format!("output '{name}'").into(), graph.terminators.next_idx());
    graph.outputs[output].tensor = node.output.clone();
    graph.nodes.push(node);
    Ok(())
}

/// Shrinks each buffer of `length` rows of which only the last is read, and has its writer compute just that row.
pub(super) fn compute_last_rows(graph: &mut Graph, length: &Dim) {
    let uses = Uses::of(graph);
    // For each buffer, whether something after the present node needs more than its last row.
    let mut is_needed_whole = graph.given_away();
    let mut shrunk = graph.per_buffer(None);
    for index in (0..graph.nodes.len()).rev() {
        let output = &graph.nodes[index].output;
        if !is_needed_whole[output.buffer]
            && uses.writer(output).is_some()
            && graph.is_whole(output)
            && let Some(axis) = output.shape().iter().position(|size| size == length)
            && let Some(node) = for_last_row(&graph.nodes[index], axis, length)
            && let Some(width) = last_row_width(graph, &node.output, length)
        {
            shrunk[output.buffer] = Some(width);
            graph.nodes[index] = node;
        }
        for input in &graph.nodes[index].inputs {
            is_needed_whole[input.buffer] |= last_row_width(graph, input, length).is_none();
        }
    }
    for tensor in graph.tensors_mut() {
        shrunk[tensor.buffer]
            .into_iter()
            .for_each(|width| tensor.view.offset = &tensor.view.offset - (length - 1) * width);
    }
    for (buffer, width) in graph.buffers.iter_mut().zip(shrunk) {
        width.into_iter().for_each(|width| buffer.shape = vec![Dim::of(width)]);
    }
}

fn last_of(tensor: &Tensor, axis: usize, length: &Dim) -> Tensor {
    tensor.narrow(axis, &(length - 1), &Dim::ONE)
}

/// The elements in each of the `length` rows of a tensor's buffer, if the tensor lies within the last row.
fn last_row_width(graph: &Graph, tensor: &Tensor, length: &Dim) -> Option<i64> {
    let width = Dim::product(&graph.buffers[tensor.buffer].shape).divide_exactly(length)?.fixed()?;
    let mut within = tensor.view.clone();
    within.offset = &within.offset - (length - 1) * width;
    (within.fixed()?.span()?.end as i64 <= width).then_some(width)
}

/// The node that computes the last index of `axis` of what `node` computes, if that takes only the same of its inputs.
fn for_last_row(node: &Node, axis: usize, length: &Dim) -> Option<Node> {
    let after = node.output.rank() - 1 - axis;
    let residual = node.primitive.epilogue().and_then(|epilogue| epilogue.residual_input());
    // Each input that has the rows, with the number of its axes that follow theirs.
    let with_rows: Vec<(usize, usize)> = match node.primitive {
        Primitive::Map(_) | Primitive::Copy => (0..node.inputs.len()).map(|input| (input, after)).collect(),
        Primitive::Normalize(_) | Primitive::Softmax { .. } if after > 0 => vec![(0, after)],
        Primitive::Reduce { axes, .. } => vec![(0, after + axes)],
        Primitive::MatMul(..)
        | Primitive::BlockQuantMatMul(..)
        | Primitive::IntegerGemm(IntegerGemm { window: None, .. })
            if after == 1 =>
        {
            [0].into_iter().chain(residual).map(|input| (input, 1)).collect()
        }
        _ => return None,
    };
    let mut narrowed = Node { output: last_of(&node.output, axis, length), ..node.clone() };
    for (position, after) in with_rows {
        let input = &mut narrowed.inputs[position];
        if let Some(axis) = input.rank().checked_sub(after + 1).filter(|&axis| !input.shape()[axis].is(1)) {
            *input = (input.shape()[axis] == *length).then(|| last_of(input, axis, length))?;
        }
    }
    Some(narrowed)
}
