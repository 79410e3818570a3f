//! Structured control flow. The nodes of a graph are one list, which terminators cut into basic blocks.

use std::sync::Arc;

use tenstow_ir::bytecode::DataSizeKind;
use tenstow_ir::dim::{Dim, Symbol, SymbolId};

use super::tensor::BufferId;

tenstow_core::index_types! {
    /// The position of a basic block in the code, and of the terminator that ends it.
    pub(crate) struct BasicBlockId;
}

/// The end of a basic block. It hands on its arguments, then sets its sizes, and then jumps.
#[derive(Clone)]
pub(crate) struct Terminator {
    pub name: Arc<str>,
    pub arguments: Vec<BlockArgument>,
    /// Symbols with their new values.
    pub sizes: Vec<(SymbolId, Dim)>,
    pub jump: Jump,
}

/// A whole computed buffer, which is dense, that a terminator hands to the code after it.
#[derive(Clone)]
pub(crate) struct BlockArgument {
    pub from: BufferId,
    pub to: Target,
}

/// What receives a block argument. A *variable* is a computed buffer that no node writes.
#[derive(Clone)]
pub(crate) enum Target {
    /// The argument's elements become the symbols from this one on.
    Symbols(SymbolId),
    /// The argument's memory becomes that of a variable. Nothing uses the argument afterwards.
    Variable(BufferId),
    /// The argument is appended to the variable `stack`, which will probably get `expected_rows` of them in all,
    /// unless that is [`UNEVEN_PARTS`](tenstow_ir::bytecode::UNEVEN_PARTS).
    Stack { stack: BufferId, expected_rows: Dim },
}

/// Where a terminator sends execution.
#[derive(Clone)]
pub(crate) enum Jump {
    /// Execution falls through to the next basic block.
    None,
    /// What follows up to the `Else` runs if the condition is 1, and what follows that up to the `EndIf` if it is 0.
    If(Dim),
    Else,
    EndIf,
    /// What follows up to the `Repeat` runs while the condition is not 0. The stacks start empty.
    Loop {
        condition: Dim,
        stacks: Vec<BufferId>,
    },
    Repeat,
}

/// A symbol that is read from a tensor or counts a loop's iterations, as the [program](tenstow_ir::bytecode::DataSize)
/// will list it. Its name may not be unique yet.
pub(crate) struct DataSize {
    pub name: String,
    pub node: Arc<str>,
    pub symbol: Symbol,
    pub kind: DataSizeKind,
    pub bound: Option<Dim>,
}

impl Terminator {
    /// Whether the code after the terminator is another region. A binding holds for one set of sizes, so it cannot reach
    /// past a read or a storage that grows, and must not count a loop's iterations.
    pub fn ends_region(&self) -> bool {
        let reads_or_appends = self.arguments.iter().any(|argument| !matches!(argument.to, Target::Variable(_)));
        reads_or_appends || matches!(self.jump, Jump::Loop { .. } | Jump::Repeat)
    }

    /// The sizes that the terminator evaluates.
    pub fn dims_mut(&mut self) -> impl Iterator<Item = &mut Dim> {
        let rows = self.arguments.iter_mut().filter_map(|argument| match &mut argument.to {
            Target::Stack { expected_rows, .. } => Some(expected_rows),
            _ => None,
        });
        let condition = match &mut self.jump {
            Jump::If(condition) | Jump::Loop { condition, .. } => Some(condition),
            _ => None,
        };
        rows.chain(self.sizes.iter_mut().map(|(_, size)| size)).chain(condition)
    }
}

impl BlockArgument {
    /// The variable that receives the argument, unless symbols do.
    pub fn variable(&self) -> Option<BufferId> {
        match self.to {
            Target::Symbols(_) => None,
            Target::Variable(variable) | Target::Stack { stack: variable, .. } => Some(variable),
        }
    }
}
