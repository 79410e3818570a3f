//! The microkernel for `f32`: tiles of sums that stay in registers over the whole of K.

#![allow(unsafe_code)]

use std::cell::Cell;

use tenstow_core::primitive::Activation;

use super::operands::{TileWriter, load_vectors, row_starts};
use super::{Microkernel, Tile, TileIsa, TileShapes, VectorOps};
use crate::cells::{Floats, as_cells};
use crate::gemm::{GemmOutput, Lhs};
use crate::simd::{MAX_PANEL_WIDTH, inlined, prefetch};
use crate::view::{Grid, Matrix};

/// The most rows in a tile of floats.
pub const TILE_ROWS: usize = 6;
/// The steps along K between prefetches.
const UNROLL: usize = 4;

/// Computes `out = clamp(bias + addend + lhs * rhs)`.
#[derive(Clone, Copy)]
pub struct FloatMicrokernel<'a> {
    pub lhs: Lhs<'a>,
    /// The K rows of the RHS, each readable up to a whole number of vectors.
    pub rhs: Floats<'a>,
    pub rhs_stride: usize,
    pub bias: Option<Floats<'a>>,
    /// A matrix to add, which may be `out` itself.
    pub addend: Option<Matrix<'a>>,
    /// The lower and upper bounds of the results.
    pub clamp: Option<(f32, f32)>,
    pub out: Matrix<'a>,
    /// Memory that a later call needs, to be prefetched during this one.
    pub upcoming: &'a [Cell<u8>],
}

impl<'a> FloatMicrokernel<'a> {
    /// Describes `out = lhs * rhs`, with no epilogue.
    pub fn new(lhs: impl Into<Lhs<'a>>, rhs: Floats<'a>, rhs_stride: usize, out: Matrix<'a>) -> Self {
        Self { lhs: lhs.into(), rhs, rhs_stride, bias: None, addend: None, clamp: None, out, upcoming: &[] }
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

impl Microkernel for FloatMicrokernel<'_> {
    /// They are as wide as [`Isa::panel_width`](crate::simd::Isa::panel_width).
    const TILES: TileShapes = TileShapes {
        avx512: Tile { rows: TILE_ROWS, vectors: 4 },
        neon: Tile { rows: TILE_ROWS, vectors: 4 },
        sixteen: Tile { rows: TILE_ROWS, vectors: 2 },
    };
    const INTERLEAVED: bool = false;
    const MULTIPLIES_BYTES: bool = false;

    fn output(&self) -> Grid {
        self.out.grid
    }

    #[inline(always)]
    fn tiles<I: TileIsa, const R: usize, const V: usize>(&self, isa: I, first: usize, count: usize) {
        self.tiles_of::<I, R, V, false>(isa, first, count);
    }
}

impl FloatMicrokernel<'_> {
    /// Computes [tiles](Microkernel::tiles) whose factors are floats, or with `PAIRS`, pairs of `bfloat16`.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    pub(super) fn tiles_of<I: TileIsa, const R: usize, const V: usize, const PAIRS: bool>(
        &self,
        isa: I,
        first: usize,
        count: usize,
    ) {
        let (simd, lanes, k) = (isa.vectors(), I::Vectors::LANES, self.lhs.k());
        let (width, rows) = (V * lanes, first..first + count * R);
        let (all_lhs, row_stride, column_stride) = match self.lhs {
            Lhs::Strided(matrix) => {
                (matrix.block(rows.clone(), 0..k).first_cell(), matrix.grid.row_stride, matrix.grid.column_stride)
            }
            Lhs::Indirect(_) => (std::ptr::null_mut(), 0, 1),
        };
        let all_rhs = Grid::rows(k, width, self.rhs_stride).over(self.rhs, 0).first_cell();
        let activation = self.clamp.map(|(low, high)| Activation::Clamp(low, high));
        let output = GemmOutput { bias: self.bias, residual: self.addend, activation, out: self.out };
        let mut writer = TileWriter::<_, V>::new(simd, output, rows);
        let start = writer.bias();
        // The tiles share out the prefetching, so that weights arrive from memory while the arithmetic goes on.
        let steps = (self.out.grid.rows.div_ceil(TILE_ROWS) * k).max(1);
        let upcoming_step = self.upcoming.len().div_ceil(steps).min(64);
        let upcoming = if self.upcoming.is_empty() { all_rhs.cast_const().cast() } else { self.upcoming.as_ptr() };
        let mut upcoming = upcoming.cast::<u8>().wrapping_add(first.div_ceil(TILE_ROWS) * k * upcoming_step);
        // With few tiles, every step has to prefetch.
        let can_unroll = R > 2 && upcoming_step <= 16 * V.div_ceil(2);
        let can_unroll = can_unroll && (column_stride, self.rhs_stride) == (1, width);

        for tile in 0..count {
            let mut sums = [start; R];
            let mut step = inlined!(|lhs: &[*mut f32; R], along: usize, rhs: *mut f32| {
                // SAFETY: each step is of a row of the RHS, whose bounds were checked.
                let factors = unsafe { load_vectors::<_, V>(simd, rhs) };
                for row in 0..R {
                    // SAFETY: `along` is a column of this row of the LHS, whose bounds were checked.
                    let scalar = simd.splat(unsafe { *lhs[row].add(along) });
                    for vector in 0..V {
                        sums[row][vector] = match PAIRS {
                            true => isa.dot_pairs(sums[row][vector], scalar, factors[vector]),
                            false => simd.mul_add(scalar, factors[vector], sums[row][vector]),
                        };
                    }
                }
            });
            let whole = row_starts::<R>(all_lhs, tile * R, row_stride);
            let (mut done, mut segment) = (0, 0);
            while done < k {
                let (mut lhs, mut length) = (whole, k);
                if let Lhs::Indirect(indirect) = self.lhs {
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

            if const { !I::Vectors::HAS_FMA && !PAIRS } {
                let mut floats = [0.0; MAX_PANEL_WIDTH];
                let total = sums.as_flattened().iter().fold(simd.splat(0.0), |total, &sum| simd.add(total, sum));
                // SAFETY: a panel is at least one vector wide.
                unsafe { simd.store(total, floats.as_mut_ptr()) };
                for row in (0..R).filter(|_| !floats[..lanes].iter().all(|total| total.is_finite())) {
                    sums[row] = writer.load_row(as_cells(&mut self.fused_sums(first + tile * R + row)));
                }
            }
            writer.write(sums);
        }
    }
}
