//! The loop over the steps of some sequences: the product of each gate, and then the cell.

use std::cell::Cell;
use std::ops::Range;

use fearless_simd::prelude::*;
use tenstow_core::DType;
use tenstow_core::primitive::{Recurrence, RecurrentCell};

use super::cell::{self, Units};
use super::gemv;
use crate::cells::{self, ByteCells, Floats};
use crate::gemm::{Blocking, FloatMicrokernel, Gemm, GemmOutput, Microkernel, Rhs, Task};
use crate::simd::{Isa, Native, vectorized};
use crate::view::{Grid, Matrix};

/// The most multiplications for one gate that take less time row by row than the call of a microkernel does.
const FEW_PRODUCTS: usize = 4096;
/// The most bytes of weights that a step still finds mostly in the second-level cache, and so does not prefetch.
const NEAR_BYTES: usize = 1 << 20;

/// A row for each step of each sequence.
#[derive(Clone, Copy)]
pub struct Timeline<'a> {
    pub cells: Floats<'a>,
    pub first: usize,
    pub time_stride: usize,
    pub row_stride: usize,
}

impl<'a> Timeline<'a> {
    #[inline(always)]
    fn row(self, time: usize, row: usize) -> Floats<'a> {
        &self.cells[self.first + time * self.time_stride + row * self.row_stride..]
    }
}

/// Some hidden units of some sequences, in one direction. Each operand starts at the first of those sequences, but has
/// all the units.
pub struct Sequences<'a> {
    pub isa: Isa,
    pub recurrence: &'a Recurrence,
    pub blocking: &'a Blocking,
    pub steps: usize,
    pub is_backwards: bool,
    pub rows: usize,
    pub panels: Range<usize>,
    pub projected: Timeline<'a>,
    pub out: Timeline<'a>,
    /// The panels of one gate after another.
    pub weights: ByteCells<'a>,
    pub weight_dtype: DType,
    pub vectors: Floats<'a>,
    /// The lengths, with the distance between them.
    pub lengths: Option<(&'a [Cell<i32>], usize)>,
    /// The distance between the rows of the states, and between the gates of the sums.
    pub pitch: usize,
    /// The hidden state before even steps, and before odd ones.
    pub hidden: [Floats<'a>; 2],
    /// As in [`Units`]. They are empty for a cell that has no use for them.
    pub kept: Floats<'a>,
    pub reset_hidden: Floats<'a>,
    /// The thread's scratch: for the product of each gate of each sequence, and for a cache block of half floats.
    pub sums: Floats<'a>,
    pub rhs_scratch: ByteCells<'a>,
}

/// The element of `range` that comes at `index`. Odd steps go backwards, and so start with the weights that the step
/// before left in the cache.
#[inline(always)]
fn in_turn(range: &Range<usize>, index: usize, step: usize) -> usize {
    if step.is_multiple_of(2) { index } else { range.start + range.end - 1 - index }
}

impl Sequences<'_> {
    /// Does the given rounds, counted through all the steps.
    pub fn advance(&self, rounds: Range<usize>) {
        vectorized!(self.isa, |simd| self.advance_on(simd, rounds))
    }

    #[inline(always)]
    fn advance_on<S: Native>(&self, simd: S, rounds: Range<usize>) {
        let (cell, Blocking { k, width, .. }, pitch) = (self.recurrence.cell, *self.blocking, self.pitch);
        let (columns, sum_pitch) = (self.panels.start * width..k.min(self.panels.end * width), cell.gates() * pitch);
        for count in rounds {
            let (step, round, gates) = match cell {
                RecurrentCell::Gru { resets_last: false } if count.is_multiple_of(2) => (count / 2, 0, 0..2),
                RecurrentCell::Gru { resets_last: false } => (count / 2, 1, 2..3),
                _ => (count, 0, 0..cell.gates()),
            };
            let time = if self.is_backwards { self.steps - 1 - step } else { step };
            let (hidden, next_hidden) = (self.hidden[step % 2], self.hidden[1 - step % 2]);
            let is_going = |&row: &usize| {
                self.lengths.is_none_or(|(lengths, stride)| i64::from(lengths[row * stride].get()) > time as i64)
            };
            // Batches are mostly sorted by length, so the sequences that have ended are at one end.
            if let Some((first, last)) = (0..self.rows).find(is_going).zip((0..self.rows).rfind(is_going)) {
                let lhs = if round == 0 { hidden } else { self.reset_hidden };
                let (lhs, sums) =
                    (Grid::rows(last + 1 - first, k, pitch).over(lhs, first * pitch), &self.sums[first * sum_pitch..]);
                let is_near = k * columns.len() * cell.gates() * size_of::<f32>() <= NEAR_BYTES;
                match self.weight_dtype == DType::F32 && (first == last || is_near) {
                    true => self.multiply_panels(simd, lhs, gates, step, sums),
                    false => self.multiply_by_gemm(lhs, gates, step, sums),
                }
            }
            for row in 0..self.rows {
                let (out, own) = (&self.out.row(time, row)[columns.clone()], row * pitch + columns.start);
                if !is_going(&row) {
                    cells::copy(&hidden[own..][..out.len()], &next_hidden[own..][..out.len()]);
                    cells::fill(out, 0.0);
                    continue;
                }
                let units = Units {
                    projected: &self.projected.row(time, row)[columns.start..],
                    vectors: self.vectors.get(columns.start..).unwrap_or_default(),
                    gate_stride: k,
                    sums: &self.sums[row * sum_pitch + columns.start..],
                    sum_stride: pitch,
                    hidden: &hidden[own..],
                    next_hidden: &next_hidden[own..],
                    kept: self.kept.get(own..).unwrap_or_default(),
                    reset_hidden: self.reset_hidden.get(own..).unwrap_or_default(),
                    out,
                };
                cell::advance(simd, self.recurrence, round, units);
            }
        }
    }

    #[inline(always)]
    fn multiply_panels<S: Native>(&self, simd: S, lhs: Matrix<'_>, gates: Range<usize>, step: usize, sums: Floats<'_>) {
        let (Blocking { k, width, .. }, weights) = (*self.blocking, self.weights.of());
        let all_gates = self.recurrence.cell.gates();
        let (gate_len, rows) = (weights.len() / all_gates, lhs.grid.rows);
        for gate in gates.clone().map(|index| in_turn(&gates, index, step)) {
            for first in self.panels.clone().map(|index| in_turn(&self.panels, index, step) * width) {
                let (panel, count) = (&weights[gate * gate_len + first * k..], width.min(k - first));
                if rows > 1 && rows * k * k > FEW_PRODUCTS {
                    let out = Grid::rows(rows, count, all_gates * self.pitch).over(sums, gate * self.pitch + first);
                    FloatMicrokernel::new(lhs, panel, width, out).run(self.isa);
                    continue;
                }
                for row in 0..rows {
                    let sums = &sums[(row * all_gates + gate) * self.pitch + first..];
                    gemv::multiply(simd, lhs.row(row), panel, width, &sums[..count.next_multiple_of(S::f32s::LEN)]);
                }
            }
        }
    }

    #[inline(never)]
    fn multiply_by_gemm(&self, lhs: Matrix<'_>, gates: Range<usize>, step: usize, sums: Floats<'_>) {
        let all_gates = self.recurrence.cell.gates();
        let task = Task { gemm: 0, rows: 0..lhs.grid.rows, panels: self.panels.clone(), same_rows: false };
        for gate in gates.clone().map(|index| in_turn(&gates, index, step)) {
            let out = Grid::rows(lhs.grid.rows, lhs.grid.columns, all_gates * self.pitch).over(sums, gate * self.pitch);
            let gemm = Gemm {
                isa: self.isa,
                blocking: self.blocking,
                rhs: Rhs::Packed(self.weight_dtype, self.weights.equal_part(gate, all_gates)),
                output: GemmOutput { bias: None, residual: None, activation: None, out },
                scratch: self.rhs_scratch,
            };
            gemm.multiply(lhs, &task);
        }
    }
}
