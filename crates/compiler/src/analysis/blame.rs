//! Traces indices back to the model's inputs, so that a message about a bad index can name them.

use tenstow_core::index::IndexVec;
use tenstow_core::primitive::Primitive;
use tenstow_ir::bytecode::InputId;

use crate::graph::{BufferId, Contents, Graph, Node};

/// The most inputs that a message about a bad index names.
const MAX_BLAMED: usize = 4;

/// For each node that looks things up, the inputs of the graph that its indices come from.
pub(crate) fn blames(graph: &Graph) -> Vec<Vec<InputId>> {
    let origin = |contents: &Contents| if let Contents::Input(input) = *contents { vec![input] } else { Vec::new() };
    let mut origins: IndexVec<BufferId, _> = graph.buffers.iter().map(|buffer| origin(&buffer.contents)).collect();
    let blame = |node: &Node| {
        let blame = if matches!(node.primitive, Primitive::Gather { .. } | Primitive::Scatter { .. }) {
            origins[node.inputs[1].buffer].clone()
        } else {
            Vec::new()
        };
        let operands = node.operands();
        let mut all: Vec<InputId> = operands.flat_map(|tensor| origins[tensor.buffer].iter().copied()).collect();
        all.sort_unstable();
        all.dedup();
        all.truncate(MAX_BLAMED);
        node.outputs().for_each(|output| origins[output.buffer].clone_from(&all));
        blame
    };
    graph.nodes.iter().map(blame).collect()
}
