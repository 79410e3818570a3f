//! The GEMM microkernel: some rows of the LHS times one panel, a tile of registers at a time.
//!
//! This file picks the shapes of the tiles and the instruction set, and `tile` has the loops, which are written once
//! over `vector_ops`. Registers that `fearless_simd` does not offer need only implement that trait, as `avx512f` does.
//! A microkernel with other loops goes in a file beside `tile`, and is chosen here.

#[cfg(target_arch = "x86_64")]
mod avx512f;
mod tile;
mod vector_ops;

use std::cell::Cell;

use super::Lhs;
use crate::cells::Floats;
use crate::simd::{Isa, vectorized};
use crate::view::Matrix;

/// The most rows in a tile.
pub const TILE_ROWS: usize = 6;

/// One call of the microkernel: `out = clamp(bias + addend + lhs * rhs)`, where `out` is at most one panel wide.
#[derive(Clone, Copy)]
pub struct Microkernel<'a> {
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

impl<'a> Microkernel<'a> {
    /// Describes `out = lhs * rhs`, with no epilogue.
    pub fn new(lhs: impl Into<Lhs<'a>>, rhs: Floats<'a>, rhs_stride: usize, out: Matrix<'a>) -> Self {
        Self { lhs: lhs.into(), rhs, rhs_stride, bias: None, addend: None, clamp: None, out, upcoming: &[] }
    }

    pub fn run(&self, isa: Isa) {
        self.run_tiles::<false>(isa, &[]);
    }

    /// Multiplies cells that hold quads, as [`Native::dot`](crate::simd::Native::dot) does, into the bits of `i32`s.
    /// The output must be whole vectors wide. After its K rows, the RHS has a fix-up row for each of `fixup_columns`.
    pub fn run_int8(&self, isa: Isa, fixup_columns: &[Cell<u32>]) {
        self.run_tiles::<true>(isa, fixup_columns);
    }

    fn run_tiles<const INT8: bool>(&self, isa: Isa, fixup_columns: &[Cell<u32>]) {
        let rows = self.out.grid.rows;
        let (whole, rest) = (rows / TILE_ROWS, rows % TILE_ROWS);
        // A short tile waits on its own sums, so it shares the rows of the tile before it.
        let runs = match rest {
            1..=3 if whole > 0 => {
                [(TILE_ROWS, whole - 1), ((TILE_ROWS + rest).div_ceil(2), 1), ((TILE_ROWS + rest) / 2, 1)]
            }
            _ => [(TILE_ROWS, whole), (rest, 1), (0, 0)],
        };
        let (vectors, mut first) = ((self.out.grid.columns + isa.tile_lanes() - 1) >> isa.tile_lanes().ilog2(), 0);
        for (height, count) in runs.into_iter().filter(|&(height, count)| height * count > 0) {
            macro_rules! by_shape {
                ($($rows:literal)*; $vectors:tt) => {
                    match height {
                        $($rows => by_shape!(@vectors $rows $vectors),)*
                        _ => unreachable!("a tile has 1 to {TILE_ROWS} rows"),
                    }
                };
                (@vectors $rows:literal [$($vectors:literal)*]) => {
                    match vectors {
                        $($vectors => match isa {
                            #[cfg(target_arch = "x86_64")]
                            Isa::Avx512F(_, token) => token.run(#[inline(always)] || {
                                self.tiles::<_, $rows, $vectors, INT8>(token, first, count, fixup_columns)
                            }),
                            _ => vectorized!(isa, |simd| {
                                self.tiles::<_, $rows, $vectors, INT8>(simd, first, count, fixup_columns)
                            }),
                        },)*
                        _ => unreachable!("a tile is at most one panel wide"),
                    }
                };
            }
            by_shape!(1 2 3 4 5 6; [1 2 3 4]);
            first += height * count;
        }
    }
}
