//! Stores the `float32` weights of products, recurrent layers and embeddings as half floats, on devices whose precision allows
//! that, and lets attention round its factors to `bfloat16`.
//!
//! A weight that anything else reads keeps its type, since it would otherwise be held twice.

use std::sync::Arc;

use tenstow_core::primitive::{Lhs, Op, Primitive, Program};
use tenstow_core::{Converted, DType, Devices, Precision};
use tenstow_ir::dim::Dim;

use super::patterns::indexed_axes;
use crate::graph::{Contents, Graph, Node};

/// The fewest columns of a table that is taken for an embedding. Narrower ones, such as anchor boxes, may have to be exact.
const MIN_EMBEDDING: i64 = 128;
/// The most rows of a table that is taken for one of positions. Those save little, and models are sensitive to them.
const MAX_POSITIONS: i64 = 4096;

pub(super) fn run(graph: &mut Graph, devices: &Devices) {
    let half_type = |graph: &Graph, node: &Node| match devices[graph.place(&node.output).device].precision() {
        Precision::F16 => Some(DType::F16),
        Precision::BF16 => Some(DType::BF16),
        _ => None,
    };
    // For each buffer that is read, the half floats that all its readers take.
    let (mut wanted, mut is_worthwhile) = (graph.per_buffer(None), graph.per_buffer(false));
    for node in &graph.nodes {
        for (position, input) in node.inputs.iter().enumerate() {
            let own = half_type(graph, node).filter(|_| weights_input(node) == Some(position));
            let common = wanted[input.buffer].get_or_insert(own);
            *common = common.filter(|_| *common == own);
            is_worthwhile[input.buffer] |=
                own.is_some() && (position == 1 || input.shape()[0].fixed() > Some(MAX_POSITIONS));
        }
    }

    let is_given_away = graph.given_away();
    for (id, buffer) in graph.buffers.iter_mut_enumerated() {
        if let Contents::Constant(source) = &mut buffer.contents
            && let Some(Some(to)) = wanted[id]
            && is_worthwhile[id]
            && !is_given_away[id]
        {
            *source = Arc::new(Converted { source: Arc::clone(source), from: DType::F32, to });
            buffer.dtype = to;
        }
    }
    for mut node in std::mem::take(&mut graph.nodes) {
        let takes_bf16 = half_type(graph, &node) == Some(DType::BF16);
        let weights = weights_input(&node).map(|position| &mut node.inputs[position]);
        let halved = weights.and_then(|weights| {
            weights.dtype = graph.buffers[weights.buffer].dtype;
            weights.dtype.is_half().then_some(weights.dtype)
        });
        match (&mut node.primitive, halved) {
            (Primitive::Attention { allows_bf16, .. }, _) => *allows_bf16 = takes_bf16,
            (Primitive::MatMul(_, lhs) | Primitive::Conv(_, _, lhs), Some(_)) => *lhs = Lhs::Half,
            (Primitive::Gather { .. }, Some(dtype)) => node = widened_look_up(graph, node, dtype),
            _ => {}
        }
        graph.nodes.push(node);
    }
}

/// The position of the `float32` input of `node` that may be held as half floats.
fn weights_input(node: &Node) -> Option<usize> {
    let is_embedding = |table: &[Dim]| {
        indexed_axes(node) == Some(1) && matches!(table, [_, columns] if columns.fixed() >= Some(MIN_EMBEDDING))
    };
    let position = match node.primitive {
        Primitive::MatMul(..) if node.inputs[1].rank() == 2 => 1,
        Primitive::Conv(..) | Primitive::Recurrent(_) => 1,
        Primitive::Gather { batch_axes: 0 } if is_embedding(node.inputs[0].shape()) => 0,
        _ => return None,
    };
    let weights = &node.inputs[position];
    (weights.dtype == DType::F32 && weights.view.fixed().is_some_and(|layout| !layout.is_empty())).then_some(position)
}

/// Adds the look-up `node`, whose table has become `dtype`, and returns the node that widens what it finds.
fn widened_look_up(graph: &mut Graph, node: Node, dtype: DType) -> Node {
    let rows = graph.add_node(&node, node.primitive.clone(), node.inputs.clone(), dtype, node.output.shape());
    graph.buffers[rows.buffer].place = graph.place(&node.output);
    let mut program = Program::default();
    let halves = program.push(Op::Input(0), dtype);
    program.push(Op::Cast(halves), DType::F32);
    Node { primitive: Primitive::Map(program), inputs: vec![rows], ..node }
}
