//! The loops of a float GEMM around the microkernel: over cache blocks of K, and within each over panels.

use std::cell::Cell;
use std::ops::Range;

use tenstow_core::DType;
use tenstow_core::primitive::{Activation, Binary};

use super::{Blocking, FloatMicrokernel, GemmOutput, Lhs, Microkernel, Rhs, Task, gemv};
use crate::cells::{self, ByteCells, Floats, as_cells};
use crate::elementwise::{ComputeType, activate, subnormals};
use crate::simd::{Isa, MAX_PANEL_WIDTH};
use crate::view::Matrix;

/// One float GEMM, without its LHS, which each kernel finds in its own way.
#[derive(Clone, Copy)]
pub struct Gemm<'a> {
    pub isa: Isa,
    pub blocking: &'a Blocking,
    pub rhs: Rhs<'a>,
    pub output: GemmOutput<'a>,
    /// The thread's scratch for a cache block of the RHS, or for quantised rows of the LHS.
    pub scratch: Floats<'a>,
}

impl<'a> Gemm<'a> {
    /// The given rows of an RHS panel, which are at most one cache block, as packed `f32`s.
    pub fn rhs_block(&self, panel: usize, rows: Range<usize>) -> Floats<'a> {
        self.rhs.block(self.isa, self.blocking, self.scratch, panel, rows)
    }

    /// The bytes in which the given rows of an RHS panel are stored, for prefetching.
    pub fn stored(&self, panel: usize, rows: Range<usize>) -> &'a [Cell<u8>] {
        self.rhs.stored(self.blocking, panel, rows)
    }

    /// The output and epilogue of the given rows of a panel. Where subnormals are flushed, the bias is a flushed copy
    /// in `buffer`.
    #[inline]
    pub fn panel_output<'b>(
        &self,
        rows: Range<usize>,
        panel: usize,
        buffer: &'b mut [f32; MAX_PANEL_WIDTH],
    ) -> GemmOutput<'b>
    where
        'a: 'b,
    {
        let output = self.output.block(rows, self.blocking.panel_columns(panel));
        let Some(bias) = output.bias.filter(|_| subnormals::are_flushed(self.isa)) else { return output };
        let flushed = &as_cells(buffer)[..bias.len()];
        subnormals::flush(self.isa, subnormals::MIN_BIAS, bias, flushed);
        GemmOutput { bias: Some(flushed), ..output }
    }

    /// Computes the task's part of the output. `lhs` gives the task's rows of the LHS over a range of K.
    pub fn run<'l>(&self, lhs: &dyn Fn(Range<usize>) -> Lhs<'l>, task: &Task) {
        let Blocking { k, k_block, width, .. } = *self.blocking;
        let mut bias_buffer = [0.0; MAX_PANEL_WIDTH];
        for start in (0..k.max(1)).step_by(k_block) {
            let ks = start..k.min(start + k_block);
            let (lhs, first, last) = (lhs(ks.clone()), start == 0, ks.end == k);
            let (clamp, function) = match self.output.activation.filter(|_| last) {
                Some(Activation::Clamp(low, high)) => (Some((low, high)), None),
                other => (None, other),
            };
            for panel in task.panels.clone() {
                let GemmOutput { bias, residual, out, .. } =
                    self.panel_output(task.rows.clone(), panel, &mut bias_buffer);
                let (next_panel, next_start) = match (panel + 1 < task.panels.end, last) {
                    (true, _) => (panel + 1, start),
                    (false, false) => (task.panels.start, ks.end),
                    (false, true) => (panel + 1, 0),
                };
                let microkernel = FloatMicrokernel {
                    bias: bias.filter(|_| first),
                    addend: if first { residual } else { Some(out) },
                    clamp,
                    upcoming: self.stored(next_panel, next_start..next_start + k_block),
                    ..FloatMicrokernel::new(lhs, self.rhs_block(panel, ks.clone()), width, out)
                };
                microkernel.run(self.isa);
                activate(self.isa, function, out);
            }
        }
    }

    /// Computes the task's part of the output for a strided LHS, by GEMV if it has a single row.
    pub fn multiply(&self, lhs: Matrix<'_>, task: &Task) {
        match self.rhs {
            Rhs::Packed(dtype, bytes) if lhs.grid.rows == 1 && lhs.grid.column_stride == 1 => {
                self.gemv(lhs.row(0), dtype, bytes, task);
            }
            _ => self.run(&|ks| lhs.block(task.rows.clone(), ks).into(), task),
        }
    }

    fn gemv(&self, row: Floats<'_>, dtype: DType, panels: ByteCells<'_>, task: &Task) {
        let (mut sums, mut bias_buffer) = ([0.0; MAX_PANEL_WIDTH], [0.0; MAX_PANEL_WIDTH]);
        let sums = &as_cells(&mut sums)[..self.blocking.width];
        let panel_bytes = row.len() * sums.len() * dtype.size();
        for panel in task.panels.clone() {
            gemv::multiply(self.isa, row, dtype, panels.part(panel * panel_bytes, panel_bytes), sums);
            let GemmOutput { bias, residual, out, .. } = self.panel_output(0..1, panel, &mut bias_buffer);
            let sums = &sums[..out.grid.columns];
            for addend in bias.into_iter().chain(residual.map(|residual| residual.row(0))) {
                f32::binary(self.isa, Binary::Add, sums, addend, sums);
            }
            cells::copy(sums, out.row(0));
        }
        let columns = task.panels.start * self.blocking.width..self.blocking.panel_columns(task.panels.end - 1).end;
        activate(self.isa, self.output.activation, self.output.out.block(0..1, columns));
    }
}
