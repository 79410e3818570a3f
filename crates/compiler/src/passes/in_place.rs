//! Lets a node write its result over an input that nothing needs afterwards.

use tenstow_ir::bytecode::PlaceId;

use super::patterns::Uses;
use crate::graph::{Graph, Tensor};

pub(super) fn run(graph: &mut Graph) {
    let (uses, last_uses) = (Uses::of(graph), graph.last_uses());
    let mut merged_into: Vec<usize> = (0..graph.buffers.len()).collect();
    for (index, node) in graph.nodes.iter().enumerate() {
        let output = &node.output;
        let reusable = |input: &&Tensor| {
            let mut aliases = node.inputs.iter().enumerate().filter(|(_, other)| other.buffer == input.buffer);
            last_uses[input.buffer] == graph.step_of(index)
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
    let passes = graph.controls.iter_mut().flat_map(|control| &mut control.passes);
    passes.for_each(|pass| pass.from = merged_into[pass.from]);
}
