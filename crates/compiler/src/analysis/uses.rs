//! Def-use information: which nodes write and read each buffer.

use tenstow_core::index::IndexVec;

use crate::graph::{BasicBlockId, BufferId, Graph, Tensor};

#[derive(Clone, Copy, Default)]
enum Writers {
    #[default]
    None,
    /// The node at this position writes the buffer and no other, and no other node writes the buffer.
    Sole(usize),
    /// Several nodes write the buffer, or its writer has several outputs.
    Shared,
}

#[derive(Clone, Copy, Default)]
struct BufferUses {
    writers: Writers,
    readers: usize,
    /// Whether a basic block other than its sole writer's reads the buffer.
    is_live_out: bool,
}

/// The writers and the readers of each buffer.
pub(crate) struct Uses(IndexVec<BufferId, BufferUses>);

impl Uses {
    pub fn of(graph: &Graph) -> Self {
        let mut uses = graph.per_buffer(BufferUses::default());
        for (index, node) in graph.nodes.iter().enumerate() {
            for output in node.outputs() {
                let writers = &mut uses[output.buffer].writers;
                let is_sole = matches!(writers, Writers::None) && node.more_outputs.is_empty();
                *writers = if is_sole { Writers::Sole(index) } else { Writers::Shared };
            }
        }
        graph.outputs.iter().for_each(|output| uses[output.tensor.buffer].readers += 1);
        let mut read = |buffer: BufferId, basic_block: BasicBlockId| {
            let BufferUses { writers, readers, is_live_out } = &mut uses[buffer];
            *readers += 1;
            *is_live_out |= matches!(*writers, Writers::Sole(node) if graph.nodes[node].basic_block != basic_block);
        };
        for node in &graph.nodes {
            node.inputs.iter().for_each(|input| read(input.buffer, node.basic_block));
        }
        for (basic_block, terminator) in graph.terminators.iter_enumerated() {
            terminator.arguments.iter().for_each(|argument| read(argument.from, basic_block));
        }
        Self(uses)
    }

    /// The position of the one node that writes the buffer of `tensor`, unless that node has other outputs. So no rewrite
    /// loses an output.
    pub fn writer_anywhere(&self, tensor: &Tensor) -> Option<usize> {
        if let Writers::Sole(node) = self.0[tensor.buffer].writers { Some(node) } else { None }
    }

    /// The [one writer](Uses::writer_anywhere) of the buffer of `tensor`, unless another basic block reads that buffer.
    /// So no rewrite moves work across control flow.
    pub fn writer(&self, tensor: &Tensor) -> Option<usize> {
        self.writer_of_buffer(tensor.buffer)
    }

    /// As [`Uses::writer`], for a whole buffer.
    pub fn writer_of_buffer(&self, buffer: BufferId) -> Option<usize> {
        if let BufferUses { writers: Writers::Sole(node), is_live_out: false, .. } = self.0[buffer] {
            Some(node)
        } else {
            None
        }
    }

    /// Whether no other operand and no output reads the buffer of `tensor`.
    pub fn is_only_read(&self, tensor: &Tensor) -> bool {
        self.0[tensor.buffer].readers == 1
    }
}
