//! The microkernel for exact sums of products of bytes.

#![allow(unsafe_code)]

use std::cell::Cell;

use super::operands::{TileWriter, load_vectors, row_starts};
use super::{FloatMicrokernel, Microkernel, TILE_ROWS, TileIsa, TileShapes, VectorOps};
use crate::cells::Floats;
use crate::gemm::GemmOutput;
use crate::simd::{inlined, prefetch};
use crate::view::{Grid, Matrix};

/// Multiplies cells that hold quads, unsigned on the left and signed on the right, into the bits of `i32`s.
#[derive(Clone, Copy)]
pub struct Int8Microkernel<'a> {
    /// Its columns are adjacent.
    pub lhs: Matrix<'a>,
    /// A row for each column of the LHS, and then one for each of `fixup_columns`. They are as wide as the output.
    pub rhs: Floats<'a>,
    /// For each fix-up row, the column of the LHS that it multiplies.
    pub fixup_columns: &'a [Cell<u32>],
    /// It is whole vectors wide.
    pub out: Matrix<'a>,
    /// Memory that a later call needs, to be prefetched during this one.
    pub upcoming: &'a [Cell<u8>],
}

impl Microkernel for Int8Microkernel<'_> {
    const TILES: TileShapes = FloatMicrokernel::TILES;
    /// Each call is given a panel that was interleaved for it, with the fix-up rows that its instruction set needs.
    const INTERLEAVED: bool = false;
    const MULTIPLIES_BYTES: bool = true;

    fn output(&self) -> Grid {
        self.out.grid
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    fn tiles<I: TileIsa, const R: usize, const V: usize>(&self, isa: I, first: usize, count: usize) {
        let (simd, k, width) = (isa.vectors(), self.lhs.grid.columns, V * I::Vectors::LANES);
        let rows = first..first + count * R;
        assert!(self.lhs.grid.column_stride == 1 && self.out.grid.columns == width);
        let all_lhs = self.lhs.block(rows.clone(), 0..k).first_cell();
        let all_rhs = Grid::rows(k + self.fixup_columns.len(), width, width).over(self.rhs, 0).first_cell();
        let output = GemmOutput { bias: None, residual: None, activation: None, out: self.out };
        let mut writer = TileWriter::<_, V>::new(simd, output, rows);
        // The tiles share out the prefetching, so that weights arrive from memory while the arithmetic goes on.
        let steps = (self.out.grid.rows.div_ceil(TILE_ROWS) * k).max(1);
        let upcoming_step = self.upcoming.len().div_ceil(steps).min(64);
        let upcoming = if self.upcoming.is_empty() { all_rhs.cast_const().cast() } else { self.upcoming.as_ptr() };
        let mut upcoming = upcoming.cast::<u8>().wrapping_add(first.div_ceil(TILE_ROWS) * k * upcoming_step);

        for tile in 0..count {
            let lhs = row_starts::<R>(all_lhs, tile * R, self.lhs.grid.row_stride);
            let mut sums = [[simd.splat(0.0); V]; R];
            let mut step = inlined!(|along: usize, rhs: *mut f32| {
                // SAFETY: each step is of a row of the RHS, whose bounds were checked.
                let weights = unsafe { load_vectors::<_, V>(simd, rhs) };
                for row in 0..R {
                    // SAFETY: `along` is a column of this row of the LHS, whose bounds were checked.
                    let quad = simd.splat(unsafe { *lhs[row].add(along) });
                    for vector in 0..V {
                        sums[row][vector] = isa.dot(sums[row][vector], quad, weights[vector]);
                    }
                }
            });
            // Integer sums may be reordered, so if this were unrolled the compiler would keep products in memory.
            for index in 0..k {
                prefetch(upcoming);
                step(index, all_rhs.wrapping_add(index * width));
                upcoming = upcoming.wrapping_add(upcoming_step);
            }
            for (index, column) in self.fixup_columns.iter().enumerate().filter(|_| I::BYTES.saturate && k > 0) {
                step((column.get() as usize).min(k - 1), all_rhs.wrapping_add((k + index) * width));
            }
            writer.write(sums);
        }
    }
}
