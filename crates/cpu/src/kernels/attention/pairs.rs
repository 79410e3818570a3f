//! The factors of attention as pairs of `bfloat16`, for the processors that multiply those.

use fearless_simd::prelude::*;

use crate::cells::{ByteCells, Floats};
use crate::gemm::Bf16Microkernel;
use crate::simd::lanes::map;
use crate::simd::{Isa, inlined, vectorized};
use crate::view::{Grid, Matrix};

/// Rounds two vectors and joins them into one of pairs. Ties go away from zero, which takes half the work.
#[inline(always)]
fn pair<S: Simd>(first: S::f32s, second: S::f32s) -> S::f32s {
    // The sum would carry out of a NaN whose mantissa is all ones.
    let round = inlined!(|x: S::f32s| x.is_nan().select(x.to_bits() | 1 << 22, x.to_bits() + 0x8000));
    S::f32s::from_bits(round(first) >> 16 | round(second) & 0xFFFF_0000)
}

/// Pairs each even row of `from`, whose columns are adjacent, with the next or with zeros.
pub fn pair_rows<'a>(isa: Isa, from: Matrix<'_>, cells: Floats<'a>) -> Matrix<'a> {
    #[inline(always)]
    fn pair_on<S: Simd>(simd: S, from: Matrix<'_>, to: Matrix<'_>) {
        for row in 0..from.grid.rows / 2 {
            let both = [from.row(2 * row), from.row(2 * row + 1)];
            map(simd, both, to.row(row), inlined!(|[first, second]: [S::f32s; 2]| pair::<S>(first, second)));
        }
        if from.grid.rows % 2 == 1 {
            let (last, zeros) = (from.row(from.grid.rows - 1), S::f32s::splat(simd, 0.0));
            map(simd, [last], to.row(to.grid.rows - 1), inlined!(|[last]: [S::f32s; 1]| pair::<S>(last, zeros)));
        }
    }
    let to = Grid::rows(from.grid.rows.div_ceil(2), from.grid.columns, from.grid.columns).over(cells, 0);
    vectorized!(isa, |simd| pair_on(simd, from, to));
    to
}

/// Pairs each even column of `from` with the next, which exists.
pub fn pair_columns<'a>(isa: Isa, from: Matrix<'_>, bytes: ByteCells<'a>) -> Matrix<'a> {
    let Grid { rows, columns, .. } = from.grid;
    Bf16Microkernel::round(isa, from, from.grid.dense().over(bytes.of(), 0));
    Grid::rows(rows, columns / 2, columns / 2).over(bytes.of(), 0)
}
