//! Stores the `float32` weights of matmuls and convolutions as `float16`, on devices whose precision allows that.
//!
//! A weight that anything else reads keeps its type, since it would otherwise be held twice.

use std::sync::Arc;

use tenstow_core::primitive::{Lhs, Primitive};
use tenstow_core::{Converted, DType, Devices, Precision};

use crate::graph::{Contents, Graph, Node};

pub(super) fn run(graph: &mut Graph, devices: &Devices) {
    let takes_halves = |node: &Node, position: usize| {
        let weights = &node.inputs[position];
        let is_product = match node.primitive {
            Primitive::MatMul(..) => weights.rank() == 2,
            _ => matches!(node.primitive, Primitive::Conv(..)),
        };
        let has_elements = weights.view.fixed().is_some_and(|layout| !layout.is_empty());
        let precision = devices[graph.place(&node.output).device].precision();
        is_product && position == 1 && has_elements && weights.dtype == DType::F32 && precision == Precision::F16
    };
    // For each buffer that is read, whether all its readers take half floats.
    let mut is_wanted = graph.per_buffer(None);
    for node in &graph.nodes {
        for (position, input) in node.inputs.iter().enumerate() {
            *is_wanted[input.buffer].get_or_insert(true) &= takes_halves(node, position);
        }
    }

    let is_given_away = graph.given_away();
    let mut is_halved = graph.per_buffer(false);
    for (id, buffer) in graph.buffers.iter_mut_enumerated() {
        if let Contents::Constant(source) = &mut buffer.contents
            && is_wanted[id] == Some(true)
            && !is_given_away[id]
        {
            *source = Arc::new(Converted { source: Arc::clone(source), from: DType::F32, to: DType::F16 });
            (buffer.dtype, is_halved[id]) = (DType::F16, true);
        }
    }
    for node in &mut graph.nodes {
        if let Primitive::MatMul(_, lhs) | Primitive::Conv(_, _, lhs) = &mut node.primitive
            && is_halved[node.inputs[1].buffer]
        {
            (*lhs, node.inputs[1].dtype) = (Lhs::Half, DType::F16);
        }
    }
}
