//! The loops of a float GEMM around the microkernel: over cache blocks of K, and within each over panels.

use std::cell::Cell;
use std::ops::Range;

use tenstow_core::primitive::{Activation, Binary};

use super::{Bf16Microkernel, Blocking, FloatMicrokernel, GemmOutput, Lhs, Microkernel, Rhs, TILE_ROWS, Task, gemv};
use crate::cells::{self, ByteCells, Floats, as_cells};
use crate::elementwise::{ComputeType, activate, subnormals};
use crate::simd::{Isa, MAX_PANEL_WIDTH};
use crate::view::{Grid, Matrix};

/// One float GEMM, without its LHS, which each kernel finds in its own way.
#[derive(Clone, Copy)]
pub struct Gemm<'a> {
    pub isa: Isa,
    pub blocking: &'a Blocking,
    pub rhs: Rhs<'a>,
    pub output: GemmOutput<'a>,
    /// The thread's scratch for a cache block of the RHS, or for quantised or rounded rows of the LHS.
    pub scratch: ByteCells<'a>,
}

impl<'a> Gemm<'a> {
    /// The given rows of an RHS panel, which are at most one cache block, as packed `f32`s.
    pub fn rhs_block(&self, panel: usize, rows: Range<usize>) -> Floats<'a> {
        self.rhs.block(self.isa, self.blocking, self.scratch.of(), panel, rows)
    }

    /// The given rows of a panel where they lie, with their stride, if they are whole vectors and the task has a single tile.
    /// That reads them once, so packing them would only double the work.
    fn rhs_in_place(&self, task: &Task, panel: usize, rows: Range<usize>) -> Option<(Floats<'a>, usize)> {
        let Rhs::Strided(matrix) = self.rhs else { return None };
        let block = matrix.block(rows, self.blocking.panel_columns(panel));
        let has_vectors = block.grid.column_stride == 1 && block.grid.columns.is_multiple_of(self.isa.tile_lanes());
        (task.rows.len() <= TILE_ROWS && has_vectors)
            .then_some((block.cells.get(block.offset..)?, block.grid.row_stride as usize))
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
                let (rhs, rhs_stride) = self
                    .rhs_in_place(task, panel, ks.clone())
                    .unwrap_or_else(|| (self.rhs_block(panel, ks.clone()), width));
                let microkernel = FloatMicrokernel {
                    bias: bias.filter(|_| first),
                    addend: if first { residual } else { Some(out) },
                    clamp,
                    upcoming: self.stored(next_panel, next_start..next_start + k_block),
                    ..FloatMicrokernel::new(lhs, rhs, rhs_stride, out)
                };
                match self.rhs {
                    Rhs::Pairs(_) => Bf16Microkernel(microkernel).run(self.isa),
                    _ => microkernel.run(self.isa),
                }
                activate(self.isa, function, out);
            }
        }
    }

    /// Computes the task's part of a product by pairs, whose LHS has `k` columns. `round` writes the task's rows of that
    /// from a given column on.
    pub fn run_rounded(&self, k: usize, round: &dyn Fn(usize, Matrix<'_, u16>), task: &Task) {
        let rounded = |pairs: Range<usize>| {
            let (rows, first, stride) = (task.rows.len(), 2 * pairs.start, 2 * pairs.len());
            if !(task.same_rows && pairs.len() == self.blocking.k) {
                let to = Grid::rows(rows, stride.min(k - first), stride).over(self.scratch.of(), 0);
                round(first, to);
                // An odd K leaves half a pair.
                (0..rows).filter(|_| to.grid.columns < stride).for_each(|row| to.cells[(row + 1) * stride - 1].set(0));
            }
            Grid::rows(rows, pairs.len(), pairs.len()).over(self.scratch.of(), 0).into()
        };
        self.run(&rounded, task);
    }

    /// Computes the task's part of the output for a strided LHS, by GEMV if it has a single row.
    pub fn multiply(&self, lhs: Matrix<'_>, task: &Task) {
        let (is_row, rows) = (lhs.grid.rows == 1 && lhs.grid.column_stride == 1, &task.rows);
        match self.rhs {
            Rhs::Packed(dtype, panels) if is_row => {
                self.gemv(panels, dtype.size(), task, &|panel, sums| {
                    gemv::multiply(self.isa, lhs.row(0), dtype, panel, sums)
                });
            }
            Rhs::Pairs(panels) if is_row => {
                self.gemv(panels, size_of::<f32>(), task, &|panel, sums| {
                    gemv::multiply_pairs(self.isa, lhs.row(0), panel.of(), sums)
                });
            }
            Rhs::Pairs(_) => {
                let round = |first, to: Matrix<'_, u16>| {
                    Bf16Microkernel::round(self.isa, lhs.block(rows.clone(), first..first + to.grid.columns), to);
                };
                self.run_rounded(lhs.grid.columns, &round, task);
            }
            _ => self.run(&|ks| lhs.block(rows.clone(), ks).into(), task),
        }
    }

    /// Has `multiply` find the sums of each of the task's panels, whose elements have `size` bytes, and finishes them.
    fn gemv(&self, panels: ByteCells<'_>, size: usize, task: &Task, multiply: &dyn Fn(ByteCells<'_>, Floats<'_>)) {
        let (mut sums, mut bias_buffer) = ([0.0; MAX_PANEL_WIDTH], [0.0; MAX_PANEL_WIDTH]);
        let sums = &as_cells(&mut sums)[..self.blocking.width];
        let panel_bytes = self.blocking.k * sums.len() * size;
        for panel in task.panels.clone() {
            multiply(panels.part(panel * panel_bytes, panel_bytes), sums);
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
