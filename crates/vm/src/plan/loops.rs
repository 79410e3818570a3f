//! Takes a dry run through a loop to its fixed point. Once an iteration leaves every size and pool as it found them, the
//! ones that follow are skipped, up to the last or to the next that must move a stack.

use std::ops::Range;

use tenstow_core::index::IndexVec;
use tenstow_ir::bytecode::{Executable, Instruction, InstructionId, StorageRegister};
use tenstow_ir::dim::SymbolId;
use tenstow_ir::expr::{Entry, Expr};

use crate::exec::Frame;
use crate::pools::Pools;

/// Iterations are skipped in multiples of this. A loop's blocks may take turns in their pool's pages, and any such cycle
/// of up to eight then ends as it would in the run.
const CYCLE: usize = 840;

/// What a dry run has seen of one loop.
pub(super) struct Watch {
    counter: SymbolId,
    /// The other symbols that the body sets.
    symbols: Vec<SymbolId>,
    /// The registers that the body appends to.
    stacks: Vec<StorageRegister>,
    /// Whether any size in the body depends on the counter, so that no two iterations need be alike.
    reads_counter: bool,
    /// Whether those symbols have changed from one iteration to the next.
    pub has_changed: bool,
    /// The symbols and the pools' bytes before the last iteration, and then the bytes of each stack.
    last: (Vec<i64>, Vec<usize>),
}

impl Watch {
    pub fn new(program: &Executable, body: Range<InstructionId>, counter: SymbolId) -> Self {
        let mut is_counted = IndexVec::<Expr, bool>::with_capacity(program.expressions.len());
        for entry in &program.expressions {
            is_counted.push(match *entry {
                Entry::Fixed(_) => false,
                Entry::Symbol(symbol) => symbol == counter,
                Entry::Apply(_, a, b) => is_counted[a] || is_counted[b],
            });
        }
        let (mut symbols, mut stacks, mut sizes) = (Vec::new(), Vec::new(), Vec::<Expr>::new());
        for instruction in &program.code[body] {
            match instruction {
                Instruction::SetDims(values) => {
                    let others = values.iter().filter(|(symbol, _)| *symbol != counter);
                    symbols.extend(others.clone().map(|&(symbol, _)| symbol));
                    sizes.extend(others.map(|&(_, value)| value));
                }
                Instruction::Append { to, expected, .. } => {
                    stacks.push(*to);
                    sizes.push(*expected);
                }
                Instruction::Check { zero: size, .. } | Instruction::If { condition: size, .. } => sizes.push(*size),
                Instruction::AllocStorage { shape, .. } | Instruction::Launch { dims: shape, .. } => {
                    sizes.extend(shape)
                }
                Instruction::AllocTensor { shape, strides, offset, .. } => {
                    sizes.extend(shape.iter().chain(strides).chain([offset]))
                }
                _ => {}
            }
        }
        let reads_counter = sizes.iter().any(|&size| is_counted[size]);
        Self { counter, symbols, stacks, reads_counter, has_changed: false, last: Default::default() }
    }

    /// Skips what it can of the iterations before number `end`, short of the last. Says whether the loop has reached a
    /// fixed point at which its memory stays the same for ever.
    pub fn skip(&mut self, frame: &mut Frame, pools: &Pools, end: i64) -> bool {
        let count = frame.sizes.get(self.counter);
        let held = pools.all.iter().map(|pool| pool.budget().held() as i64);
        let state: Vec<_> = self.symbols.iter().map(|&symbol| frame.sizes.get(symbol)).chain(held).collect();
        let bytes = |frame: &Frame| -> Vec<usize> {
            self.stacks.iter().map(|&stack| frame.storage(stack).map_or(0, |(extent, _)| extent.bytes)).collect()
        };
        let (is_steady, now) = (count > 1 && !self.reads_counter && state == self.last.0, bytes(frame));
        self.has_changed |= count > 1 && !self.last.0.starts_with(&state[..self.symbols.len()]);
        let rows = now.iter().zip(&self.last.1).map(|(now, before)| now.saturating_sub(*before));
        let rows: Vec<_> = self.stacks.iter().copied().zip(rows).filter(|&(_, row)| row > 0).collect();
        if is_steady {
            let rooms = rows.iter().map(|&(stack, row)| frame.spare_bytes(stack) / row);
            let skipped = rooms.fold((end - count - 1).max(0) as usize, usize::min) / CYCLE * CYCLE;
            rows.iter().for_each(|&(stack, row)| frame.use_spare_bytes(stack, skipped * row));
            frame.sizes.set(self.counter, count + skipped as i64);
        }
        self.last = (state, bytes(frame));
        is_steady && rows.is_empty()
    }
}
