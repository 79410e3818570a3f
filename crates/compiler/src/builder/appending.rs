//! Tensors that grow at their end, in amortised constant time for each element.

use tenstow_core::Result;
use tenstow_ir::bytecode::UNEVEN_PARTS;
use tenstow_ir::dim::Dim;

use super::Builder;
use crate::graph::{BasicBlockId, BlockArgument, Contents, Jump, Target, Tensor, View};

/// How a buffer was made by [`Builder::append`].
pub(super) struct Appended {
    before: Tensor,
    rows: Dim,
    terminator: BasicBlockId,
}

impl Builder<'_> {
    /// For each pair, the first tensor and then the second along their first axis. Their types and other sizes must be
    /// equal. If nothing else needs a first tensor, its memory grows and it is not copied. This ends a region.
    pub fn append<const N: usize>(&mut self, pairs: [[&Tensor; 2]; N]) -> Result<[Tensor; N]> {
        let (mut arguments, mut results) = (Vec::new(), Vec::new());
        for [before, rows] in pairs {
            Self::require_same_type(before, rows)?;
            let mut shape = before.shape().to_vec();
            shape[0] = shape[0].running_total(&rows.shape()[0]);
            let appended =
                Appended { before: before.clone(), rows: rows.shape()[0].clone(), terminator: self.basic_block() };
            let (from, rows) = (self.dense_copy(before)?.buffer, self.whole_buffer(rows)?);
            let grown = self.buffer(Contents::Computed, before.dtype, View::dense(&shape))?;
            let stack = Target::Stack { stack: grown.buffer, expected_rows: Dim::of(UNEVEN_PARTS) };
            arguments.push(BlockArgument { from, to: Target::Variable(grown.buffer) });
            arguments.push(BlockArgument { from: rows, to: stack });
            // An output must hold only its own bytes.
            self.given_away.insert(grown.buffer);
            self.appended.insert(grown.buffer, appended);
            results.push(grown);
        }
        self.terminate(arguments, Vec::new(), Jump::None);
        Ok(results.try_into().expect("there is one for each pair"))
    }

    /// The number of rows that a loop's body, which starts after `head`, has appended to `before` to make `after`, if it is
    /// the same in each iteration. The memory of `after` then gets room for all the `trips` at once.
    pub(super) fn expect_appends(
        &mut self,
        [before, after]: [&Tensor; 2],
        head: BasicBlockId,
        trips: &Dim,
    ) -> Option<Dim> {
        let appended =
            self.appended.get(&after.buffer).filter(|appended| appended.rows.known_from() <= head.index())?;
        let is_whole = after.view == View::dense(&self.graph.buffers[after.buffer].shape);
        (is_whole && appended.before == *before).then_some(())?;
        for argument in &mut self.graph.terminators[appended.terminator].arguments {
            match &mut argument.to {
                Target::Stack { stack, expected_rows } if *stack == after.buffer => *expected_rows = trips.clone(),
                _ => {}
            }
        }
        Some(appended.rows.clone())
    }
}
