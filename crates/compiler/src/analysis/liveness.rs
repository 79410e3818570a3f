//! Liveness: how long each buffer is needed.

use tenstow_core::index::IndexVec;

use crate::graph::{BlockArgument, BufferId, Graph, Jump, Step};

/// The end of the live range of a model's output, which no step reaches.
pub(crate) const NEVER: usize = usize::MAX;

/// A branch or a loop whose end has not been reached.
struct Open {
    first_step: usize,
    /// The buffers from outside that it is the outermost to use.
    captured: Vec<BufferId>,
}

/// For each buffer, the last [step](Graph::steps) at which it is live. What a branch or a loop uses from outside is live
/// up to its end.
pub(crate) fn live_until(graph: &Graph) -> IndexVec<BufferId, usize> {
    let (mut first, mut last) = (graph.per_buffer(NEVER), graph.per_buffer(0));
    let mut open: Vec<Open> = Vec::new();
    for (now, step) in graph.steps().enumerate() {
        let mut touch = |buffer: BufferId| {
            (first[buffer], last[buffer]) = (first[buffer].min(now), now);
            if let Some(outermost) = open.iter_mut().find(|open| open.first_step >= first[buffer]) {
                outermost.captured.push(buffer);
            }
        };
        match step {
            Step::Node(node) => node.operands().for_each(|tensor| touch(tensor.buffer)),
            Step::Arguments(terminator) => terminator.arguments.iter().for_each(|argument| touch(argument.from)),
            Step::Jump(terminator) => {
                terminator.arguments.iter().filter_map(BlockArgument::variable).for_each(&mut touch);
                match &terminator.jump {
                    Jump::If(_) | Jump::Loop { .. } => open.push(Open { first_step: now, captured: Vec::new() }),
                    Jump::EndIf | Jump::Repeat => {
                        open.pop().into_iter().flat_map(|open| open.captured).for_each(|buffer| last[buffer] = now)
                    }
                    Jump::None | Jump::Else => {}
                }
            }
        }
    }
    graph.outputs.iter().for_each(|output| last[output.tensor.buffer] = NEVER);
    last
}
