//! Lets a node write its result over an input that nothing needs afterwards.

use tenstow_core::index::IndexVec;
use tenstow_ir::bytecode::PlaceId;

use crate::analysis::liveness::live_until;
use crate::analysis::uses::Uses;
use crate::graph::{BufferId, Graph, Tensor};

pub(super) fn run(graph: &mut Graph) {
    let (uses, live_until) = (Uses::of(graph), live_until(graph));
    let mut merged_into: IndexVec<BufferId, BufferId> = graph.buffers.indices().collect();
    for (index, node) in graph.nodes.iter().enumerate() {
        let output = &node.output;
        let reusable = |input: &&Tensor| {
            let mut aliases = node.inputs.iter().enumerate().filter(|(_, other)| other.buffer == input.buffer);
            live_until[input.buffer] == graph.step_of(index)
                && graph.is_computed(input)
                && [graph.place(input), graph.place(output)] == [PlaceId::global(graph.place(output).device); 2]
                && input.dtype == output.dtype
                && aliases.all(|(position, other)| other.view == output.view && node.primitive.may_overwrite(position))
                && graph.is_whole(input)
        };
        if let Some(input) = node.inputs.iter().find(reusable)
            && uses.writer(output).is_some()
            && graph.is_whole(output)
        {
            merged_into[output.buffer] = merged_into[input.buffer];
        }
    }
    graph.tensors_mut().for_each(|tensor| tensor.buffer = merged_into[tensor.buffer]);
    let arguments = graph.terminators.iter_mut().flat_map(|terminator| &mut terminator.arguments);
    arguments.for_each(|argument| argument.from = merged_into[argument.from]);
}
