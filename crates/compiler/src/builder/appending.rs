//! Tensors that grow at their end, in amortised constant time for each element.

use tenstow_core::Result;
use tenstow_ir::bytecode::UNEVEN_PARTS;
use tenstow_ir::dim::Dim;

use super::Builder;
use crate::graph::{BlockArgument, Contents, Jump, Target, Tensor, View};

impl Builder<'_> {
    /// For each pair, the first tensor and then the second along their first axis. Their types and other sizes must be
    /// equal. If nothing else needs a first tensor, its memory grows and it is not copied. This ends a region.
    pub fn append<const N: usize>(&mut self, pairs: [[&Tensor; 2]; N]) -> Result<[Tensor; N]> {
        let (mut arguments, mut results) = (Vec::new(), Vec::new());
        for [before, rows] in pairs {
            Self::require_same_type(before, rows)?;
            let mut shape = before.shape().to_vec();
            shape[0] = shape[0].running_total(&rows.shape()[0]);
            let (from, rows) = (self.dense_copy(before)?.buffer, self.whole_buffer(rows)?);
            let grown = self.buffer(Contents::Computed, before.dtype, View::dense(&shape))?;
            let stack = Target::Stack { stack: grown.buffer, expected_rows: Dim::of(UNEVEN_PARTS) };
            arguments.push(BlockArgument { from, to: Target::Variable(grown.buffer) });
            arguments.push(BlockArgument { from: rows, to: stack });
            // An output must hold only its own bytes.
            self.given_away.insert(grown.buffer);
            results.push(grown);
        }
        self.terminate(arguments, Vec::new(), Jump::None);
        Ok(results.try_into().expect("there is one for each pair"))
    }
}
