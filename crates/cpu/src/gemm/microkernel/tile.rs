//! The microkernel's inner loops: tiles of sums that stay in registers over the whole of K.

#![allow(unsafe_code)]

use std::cell::Cell;

use super::vector_ops::VectorOps;
use super::{Microkernel, TILE_ROWS};
use crate::gemm::Lhs;
use crate::simd::{MAX_PANEL_WIDTH, inlined, prefetch};
use crate::view::{Grid, Matrix};

/// The steps along K between prefetches.
const UNROLL: usize = 4;

impl Microkernel<'_> {
    /// Computes `count` tiles of `R` rows by `V` vectors, from row `first` on.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    pub(super) fn tiles<S: VectorOps, const R: usize, const V: usize, const INT8: bool>(
        &self,
        simd: S,
        first: usize,
        count: usize,
        fixup_columns: &[Cell<u32>],
    ) {
        if const { V > S::TILE_VECTORS } {
            unreachable!("a tile is at most one panel wide");
        }
        let (lanes, k, columns) = (S::LANES, self.lhs.k(), self.out.grid.columns);
        let (width, rows, last) = (V * lanes, first..first + count * R, (V - 1) * lanes);
        assert!(self.addend.iter().chain([&self.out]).all(|matrix| matrix.grid.column_stride == 1));
        assert!(last < columns && columns <= width);
        let (all_lhs, row_stride, column_stride) = match self.lhs {
            Lhs::Strided(matrix) => {
                (matrix.block(rows.clone(), 0..k).first_cell(), matrix.grid.row_stride, matrix.grid.column_stride)
            }
            Lhs::Indirect(_) if INT8 => unreachable!("an 8-bit LHS is packed"),
            Lhs::Indirect(_) => (std::ptr::null_mut(), 0, 1),
        };
        let all_rhs = Grid::rows(k + fixup_columns.len(), width, self.rhs_stride).over(self.rhs, 0).first_cell();
        let mut out = self.out.block(rows.clone(), 0..columns).first_cell();
        let mut addend =
            self.addend.map(|addend| (addend.block(rows, 0..columns).first_cell(), addend.grid.row_stride));
        // SAFETY: it is called only on rows of the bias or of `fused_sums`, and of the matrices that `first_cell`
        // checked.
        let load_columns = inlined!(|row: *mut f32, vector: usize| unsafe {
            if vector + 1 < V {
                simd.load(row.add(vector * lanes))
            } else {
                simd.load_partial(row.add(last), columns - last)
            }
        });
        let mut start = [simd.splat(0.0); V];
        if let Some(bias) = self.bias {
            for vector in 0..V {
                start[vector] = load_columns(bias[..columns].as_ptr().cast::<f32>().cast_mut(), vector);
            }
        }
        // The tiles share out the prefetching, so that weights arrive from memory while the arithmetic goes on.
        let steps = (self.out.grid.rows.div_ceil(TILE_ROWS) * k).max(1);
        let upcoming_step = self.upcoming.len().div_ceil(steps).min(64);
        let upcoming = if self.upcoming.is_empty() { all_rhs.cast_const().cast() } else { self.upcoming.as_ptr() };
        let mut upcoming = upcoming.cast::<u8>().wrapping_add(first.div_ceil(TILE_ROWS) * k * upcoming_step);
        // Integer sums may be reordered, so if they were unrolled the compiler would keep products in memory.
        // With few tiles, every step has to prefetch.
        let can_unroll = !INT8 && R > 2 && upcoming_step <= 16 * V.div_ceil(2);
        let can_unroll = can_unroll && (column_stride, self.rhs_stride) == (1, width);

        for tile in 0..count {
            let mut sums = [start; R];
            let mut step = inlined!(|lhs: &[*mut f32; R], along: usize, rhs: *mut f32| {
                let mut factors = start;
                for vector in 0..V {
                    // SAFETY: each step is of a row of the RHS and a column of the LHS, whose bounds were checked.
                    factors[vector] = unsafe { simd.load(rhs.add(vector * lanes)) };
                }
                for row in 0..R {
                    // SAFETY: `along` is a column of this row of the LHS, whose bounds were checked.
                    let scalar = simd.splat(unsafe { *lhs[row].add(along) });
                    for vector in 0..V {
                        sums[row][vector] = simd.accumulate::<INT8>(sums[row][vector], scalar, factors[vector]);
                    }
                }
            });
            let whole: [*mut f32; R] =
                std::array::from_fn(|row| all_lhs.wrapping_offset((tile * R + row) as isize * row_stride));
            let (mut done, mut segment) = (0, 0);
            while done < k {
                let (mut lhs, mut length) = (whole, k);
                if let (false, Lhs::Indirect(indirect)) = (INT8, self.lhs) {
                    length = indirect.length_of(segment).min(k - done);
                    let starts = &indirect.starts_of(segment)[first + tile * R..][..R];
                    for row in 0..R {
                        lhs[row] = indirect.cells_from(starts[row].get())[..length].as_ptr().cast::<f32>().cast_mut();
                    }
                }
                let rhs = all_rhs.wrapping_add(done * self.rhs_stride);
                let unrolled = if can_unroll { length / UNROLL } else { 0 };
                for group in 0..unrolled {
                    for index in 0..UNROLL {
                        if index % (UNROLL / V.div_ceil(2)) == 0 {
                            prefetch(upcoming.wrapping_add(index * upcoming_step));
                        }
                        step(&lhs, group * UNROLL + index, rhs.wrapping_add((group * UNROLL + index) * width));
                    }
                    upcoming = upcoming.wrapping_add(UNROLL * upcoming_step);
                }
                for index in unrolled * UNROLL..length {
                    prefetch(upcoming);
                    step(&lhs, index * column_stride as usize, rhs.wrapping_add(index * self.rhs_stride));
                    upcoming = upcoming.wrapping_add(upcoming_step);
                }
                (done, segment) = (done + length, segment + 1);
            }
            for (index, column) in fixup_columns.iter().enumerate().filter(|_| INT8 && S::SATURATES && k > 0) {
                let along = (column.get() as usize).min(k - 1) * column_stride as usize;
                step(&whole, along, all_rhs.wrapping_add((k + index) * self.rhs_stride));
            }

            if const { !S::HAS_FMA && !INT8 } {
                let mut floats = [0.0; MAX_PANEL_WIDTH];
                let total = sums.as_flattened().iter().fold(simd.splat(0.0), |total, &sum| simd.add(total, sum));
                // SAFETY: a panel is at least one vector wide.
                unsafe { simd.store(total, floats.as_mut_ptr()) };
                for row in (0..R).filter(|_| !floats[..lanes].iter().all(|total| total.is_finite())) {
                    let mut fused = self.fused_sums(first + tile * R + row);
                    sums[row] = std::array::from_fn(|vector| load_columns(fused.as_mut_ptr(), vector));
                }
            }
            if let Some((addend, stride)) = addend.as_mut().filter(|_| !INT8) {
                for row in 0..R {
                    for vector in 0..V {
                        sums[row][vector] = simd.add(sums[row][vector], load_columns(*addend, vector));
                    }
                    *addend = addend.wrapping_offset(*stride);
                }
            }
            if let Some((low, high)) = self.clamp.filter(|_| !INT8) {
                for sum in sums.as_flattened_mut() {
                    *sum = simd.clamp(*sum, low, high);
                }
            }
            for row in 0..R {
                // SAFETY: `first_cell` checked these rows of the output, and cells may be written.
                unsafe {
                    for vector in 0..V - 1 {
                        simd.store(sums[row][vector], out.add(vector * lanes));
                    }
                    simd.store_partial(sums[row][V - 1], out.add(last), columns - last);
                }
                out = out.wrapping_offset(self.out.grid.row_stride);
            }
        }
    }

    /// A row of `bias + lhs * rhs`, in which no product overflows by itself. Without FMA one can, although its sum
    /// fits, as it does on every other instruction set.
    #[cold]
    fn fused_sums(&self, row: usize) -> [f32; MAX_PANEL_WIDTH] {
        let mut sums = [0.0; MAX_PANEL_WIDTH];
        let used = &mut sums[..self.out.grid.columns];
        used.iter_mut().zip(self.bias.unwrap_or_default()).for_each(|(sum, bias)| *sum = bias.get());
        for index in 0..self.lhs.k() {
            let lhs = f64::from(self.lhs.get(row, index));
            for (sum, rhs) in used.iter_mut().zip(&self.rhs[index * self.rhs_stride..]) {
                *sum = (f64::from(*sum) + lhs * f64::from(rhs.get())) as f32;
            }
        }
        sums
    }
}

impl Matrix<'_> {
    /// The address of the first element, once every element is known to be in bounds.
    #[inline(always)]
    fn first_cell(self) -> *mut f32 {
        let Grid { rows, columns, row_stride, column_stride } = self.grid;
        if rows > 0 && columns > 0 {
            let reach = |count: usize, stride: isize| (count - 1).checked_mul(usize::try_from(stride).ok()?);
            let last =
                || self.offset.checked_add(reach(rows, row_stride)?)?.checked_add(reach(columns, column_stride)?);
            assert!(last().is_some_and(|last| last < self.cells.len()));
        }
        self.cells.as_ptr().wrapping_add(self.offset).cast::<f32>().cast_mut()
    }
}
