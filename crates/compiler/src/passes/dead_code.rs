//! Dead code elimination: removes the nodes that no output depends on. Other passes leave what they replace for this one.

use tenstow_core::index::IndexVec;

use crate::graph::{BasicBlockId, BufferId, Graph, Jump, Target};

pub(super) fn run(graph: &mut Graph) {
    let mut needed = graph.per_buffer(false);
    graph.outputs.iter().for_each(|output| needed[output.tensor.buffer] = true);
    let mut terminators = graph.terminators.iter_mut_enumerated().rev().peekable();
    let mut visit_terminators = |from: BasicBlockId, needed: &mut IndexVec<BufferId, bool>| {
        while let Some((_, terminator)) = terminators.next_if(|(index, _)| *index >= from) {
            terminator.arguments.retain(|argument| match (&argument.to, &terminator.jump) {
                // The next iteration may need a loop's state.
                (Target::Symbols(_), _) | (Target::Variable(_), Jump::Loop { .. } | Jump::Repeat) => true,
                (Target::Variable(variable) | Target::Stack { stack: variable, .. }, _) => needed[*variable],
            });
            terminator.arguments.iter().for_each(|argument| needed[argument.from] = true);
        }
    };
    graph.nodes.reverse();
    graph.nodes.retain(|node| {
        visit_terminators(node.basic_block, &mut needed);
        let live = node.outputs().any(|output| needed[output.buffer]);
        node.inputs.iter().for_each(|input| needed[input.buffer] |= live);
        live
    });
    visit_terminators(BasicBlockId::new(0), &mut needed);
    graph.nodes.reverse();
}
