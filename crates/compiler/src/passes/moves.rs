//! Hands a buffer itself to a variable, rather than a copy, where no path goes on to use it. So a tensor that grows
//! passes through branches and nested loops in constant time.

use std::ops::Range;

use tenstow_core::index::IndexVec;
use tenstow_core::primitive::Primitive;

use crate::analysis::uses::Uses;
use crate::graph::{BasicBlockId, BlockArgument, BufferId, Graph, Jump, Target, Tensor, View};

/// The basic blocks, in order, in which a buffer gets a value and in which it is read.
#[derive(Clone, Default)]
struct Occurrences {
    /// Where the buffer first has a value. That of a variable starts after the terminator which sets it.
    first: Option<usize>,
    reads: Vec<usize>,
}

/// A branch or a loop around a basic block.
enum Around {
    /// A branch, with the basic blocks of the arm that is still to come. They do not run if this one does.
    Branch {
        other_arm: Range<usize>,
    },
    Loop {
        body: Range<usize>,
    },
}

pub(super) fn run(graph: &mut Graph) {
    if graph.terminators.is_empty() {
        return;
    }
    let (uses, occurrences, ends) = (Uses::of(graph), occurrences(graph), ends(graph));
    let mut around = Vec::new();
    for (block, &end) in ends.iter().enumerate() {
        let id = BasicBlockId::new(block);
        for position in 0..graph.terminators[id].arguments.len() {
            let arguments = &graph.terminators[id].arguments;
            // A terminator hands on its arguments one after another, so none may be another's source or target.
            let is_free = |&buffer: &BufferId| {
                arguments.iter().all(|other| other.from != buffer && other.variable() != Some(buffer))
                    && is_last_use(&occurrences[buffer], block, &around)
            };
            if let Some(original) = original(graph, &uses, &arguments[position]).filter(is_free) {
                graph.terminators[id].arguments[position].from = original;
            }
        }
        match graph.terminators[id].jump {
            Jump::If(_) => around.push(Around::Branch { other_arm: end + 1..ends[end] + 1 }),
            Jump::Loop { .. } => around.push(Around::Loop { body: block + 1..end + 1 }),
            Jump::EndIf | Jump::Repeat => drop(around.pop()),
            Jump::Else => *around.last_mut().expect("jumps nest") = Around::Branch { other_arm: 0..0 },
            Jump::None => {}
        }
    }
}

/// The computed buffer of which `argument` is a plain copy, made only to be given to a variable.
fn original(graph: &Graph, uses: &Uses, argument: &BlockArgument) -> Option<BufferId> {
    let copy = &graph.nodes[uses.writer_of_buffer(argument.from)?];
    let is_dense = |tensor: &Tensor| tensor.view == View::dense(tensor.shape()) && graph.is_whole(tensor);
    let is_plain = matches!((&argument.to, &copy.primitive), (Target::Variable(_), Primitive::Copy))
        && uses.is_only_read(&copy.output)
        && graph.is_computed(&copy.inputs[0])
        && copy.inputs[0].view == copy.output.view
        && copy.operands().all(is_dense);
    is_plain.then(|| copy.inputs[0].buffer)
}

/// Whether no path from the end of `block` reads the buffer before it gets another value.
fn is_last_use(buffer: &Occurrences, block: usize, around: &[Around]) -> bool {
    let is_read_in = |blocks: Range<usize>| {
        buffer
            .reads
            .get(buffer.reads.partition_point(|&read| read < blocks.start))
            .is_some_and(|&read| read < blocks.end)
    };
    let mut next = block + 1;
    for construct in around.iter().rev() {
        match construct {
            Around::Branch { other_arm } if other_arm.is_empty() => {}
            Around::Branch { other_arm } if is_read_in(next..other_arm.start) => return false,
            Around::Branch { other_arm } => next = other_arm.end,
            // The next iteration reads again what comes from outside. All else gets a new value first.
            Around::Loop { body } => return buffer.first >= Some(body.start) && !is_read_in(next..body.end),
        }
    }
    !is_read_in(next..usize::MAX)
}

fn occurrences(graph: &Graph) -> IndexVec<BufferId, Occurrences> {
    let mut all = graph.per_buffer(Occurrences::default());
    let mut nodes = graph.nodes.iter().peekable();
    for id in graph.basic_blocks() {
        while let Some(node) = nodes.next_if(|node| node.basic_block == id) {
            node.inputs.iter().for_each(|input| all[input.buffer].reads.push(id.index()));
            node.outputs().for_each(|output| _ = all[output.buffer].first.get_or_insert(id.index()));
        }
        for argument in graph.terminators.get(id).iter().flat_map(|terminator| &terminator.arguments) {
            all[argument.from].reads.push(id.index());
            argument.variable().map(|variable| all[variable].first.get_or_insert(id.index() + 1));
        }
    }
    graph.outputs.iter().for_each(|output| all[output.tensor.buffer].reads.push(graph.terminators.len() + 1));
    all
}

/// For each terminator that starts an arm or a body, the terminator that ends it.
fn ends(graph: &Graph) -> Vec<usize> {
    let (mut ends, mut open) = (vec![0; graph.terminators.len()], Vec::new());
    for (block, terminator) in graph.terminators.iter().enumerate() {
        if matches!(terminator.jump, Jump::Else | Jump::EndIf | Jump::Repeat) {
            ends[open.pop().expect("jumps nest")] = block;
        }
        if matches!(terminator.jump, Jump::If(_) | Jump::Else | Jump::Loop { .. }) {
            open.push(block);
        }
    }
    ends
}
