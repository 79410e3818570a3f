//! Lets a node write its result over an input that nothing needs afterwards.

use std::collections::HashSet;

use tenstow_core::Devices;
use tenstow_core::index::IndexVec;
use tenstow_ir::bytecode::PlaceId;

use crate::analysis::liveness::live_until;
use crate::analysis::uses::Uses;
use crate::graph::{BufferId, Graph, Node, Tensor};

pub(super) fn run(graph: &mut Graph, devices: &Devices) {
    let (uses, live_until) = (Uses::of(graph), live_until(graph));
    // What the host gets from unified memory is mapped, and would have to be copied to be overwritten.
    let is_mapped = |node: &&Node| {
        node.changes_place
            && graph.place(&node.output).device == devices.host()
            && devices[graph.place(&node.inputs[0]).device].global().unified().is_some()
    };
    let mapped: HashSet<_> = graph.nodes.iter().filter(is_mapped).map(|node| node.output.buffer).collect();
    let mut merged_into: IndexVec<BufferId, BufferId> = graph.buffers.indices().collect();
    for (index, node) in graph.nodes.iter().enumerate() {
        let reusable = |input: &&Tensor| {
            live_until[input.buffer] == graph.step_of(index)
                && !mapped.contains(&input.buffer)
                && can_overwrite(graph, &uses, node, input)
        };
        if let Some(input) = node.inputs.iter().find(reusable) {
            merged_into[node.output.buffer] = merged_into[input.buffer];
        }
    }
    graph.tensors_mut().for_each(|tensor| tensor.buffer = merged_into[tensor.buffer]);
    let arguments = graph.terminators.iter_mut().flat_map(|terminator| &mut terminator.arguments);
    arguments.for_each(|argument| argument.from = merged_into[argument.from]);
}

/// Whether `node` could write its result over `input`, if nothing needed that afterwards.
pub(super) fn can_overwrite(graph: &Graph, uses: &Uses, node: &Node, input: &Tensor) -> bool {
    let output = &node.output;
    let mut aliases = node.inputs.iter().enumerate().filter(|(_, other)| other.buffer == input.buffer);
    graph.is_computed(input)
        && [graph.place(input), graph.place(output)] == [PlaceId::global(graph.place(output).device); 2]
        && input.dtype == output.dtype
        && aliases.all(|(position, other)| other.view == output.view && node.primitive.may_overwrite(position))
        && graph.is_whole(input)
        && uses.writer(output).is_some()
        && graph.is_whole(output)
}
