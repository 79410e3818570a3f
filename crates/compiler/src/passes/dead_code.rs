//! Dead code elimination: removes the nodes that no output depends on. Other passes leave what they replace for this one.

use tenstow_core::index::IndexVec;

use crate::graph::{BasicBlockId, BlockArgument, BufferId, Graph, Jump, Node};

type Needed = IndexVec<BufferId, bool>;

pub(super) fn run(graph: &mut Graph) {
    let mut needed = graph.per_buffer(false);
    graph.outputs.iter().for_each(|output| needed[output.tensor.buffer] = true);
    // A loop's state may turn out to be needed only after the end of its body has been passed.
    let carried = graph.terminators.iter().filter(|terminator| matches!(terminator.jump, Jump::Repeat));
    let carried: Vec<_> = carried.flat_map(|terminator| &terminator.arguments).collect();
    mark(graph, &mut needed);
    while carried.iter().any(|argument| is_handed_on(argument, &needed) && !needed[argument.from]) {
        mark(graph, &mut needed);
    }
    graph.nodes.retain(|node| is_live(node, &needed));
    for terminator in &mut graph.terminators {
        terminator.arguments.retain(|argument| is_handed_on(argument, &needed));
    }
}

/// Goes through the graph backwards, and marks what is read for the sake of anything that is `needed`.
fn mark(graph: &Graph, needed: &mut Needed) {
    let mut nodes = graph.nodes.iter().rev().peekable();
    for basic_block in (0..=graph.terminators.len()).rev().map(BasicBlockId::new) {
        for argument in graph.terminators.get(basic_block).iter().flat_map(|terminator| &terminator.arguments) {
            needed[argument.from] |= is_handed_on(argument, needed);
        }
        while let Some(node) = nodes.next_if(|node| node.basic_block >= basic_block) {
            let is_live = is_live(node, needed);
            node.inputs.iter().for_each(|input| needed[input.buffer] |= is_live);
        }
    }
}

fn is_live(node: &Node, needed: &Needed) -> bool {
    node.outputs().any(|output| needed[output.buffer])
}

fn is_handed_on(argument: &BlockArgument, needed: &Needed) -> bool {
    argument.variable().is_none_or(|variable| needed[variable])
}
