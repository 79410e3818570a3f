//! Traces indices back to the model's inputs, so that a message about a bad index can name them.

use tenstow_core::index::IndexVec;
use tenstow_core::primitive::Primitive;
use tenstow_ir::bytecode::InputId;

use crate::graph::{BufferId, Contents, Graph, Node};

/// The most inputs that a message about a bad index names.
const MAX_BLAMED: usize = 4;

/// For each node that takes indices or starts, the inputs of the graph that those come from.
pub(crate) fn blames(graph: &Graph) -> Vec<Vec<InputId>> {
    let origin = |contents: &Contents| if let Contents::Input(input) = *contents { vec![input] } else { Vec::new() };
    let mut origins: IndexVec<BufferId, _> = graph.buffers.iter().map(|buffer| origin(&buffer.contents)).collect();
    let blame = |node: &Node| {
        let indices = match node.primitive {
            Primitive::Gather { .. } | Primitive::Scatter { .. } => node.inputs.get(1),
            Primitive::KvAppend => node.inputs.get(2),
            _ => None,
        };
        let blame = indices.map_or(Vec::new(), |indices| origins[indices.buffer].clone());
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
