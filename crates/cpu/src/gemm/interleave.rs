//! Interleaves the rows of a panel, so that neighbours along K share a word of 32 bits.

use std::cell::Cell;

use fearless_simd::prelude::*;

use super::gemv::by_vectors;
use crate::cells::{ByteCells, Floats, store};
use crate::simd::{Isa, Native, inlined, vectorized};
use crate::view::{Grid, Matrix};

/// Interleaves rows of `width` elements of `size` bytes in place. There are enough of them to fill whole words.
pub fn interleave(isa: Isa, size: usize, width: usize, rows: ByteCells<'_>) {
    #[inline(always)]
    fn halves<S: Native, const V: usize>(simd: S, from: Matrix<'_, u16>, to: Floats<'_>) {
        join::<S, _, V, 2>(from, to, inlined!(|from: &_| simd.load_bf16(from).to_bits() >> 16));
    }
    let grid = Grid::rows(rows.len() / (size * width), width, width);
    match size {
        1 => interleave_bytes(isa, grid.over(rows.of(), 0), rows.of()),
        _ => by_vectors!(isa, width / isa.lanes(), |simd, V| halves::<_, V>(simd, grid.over(rows.of(), 0), rows.of())),
    }
}

/// Interleaves the rows of `from`, which are as wide as a panel and fill whole words. It may be `to` itself.
pub fn interleave_bytes(isa: Isa, from: Matrix<'_, u8>, to: Floats<'_>) {
    #[inline(always)]
    fn bytes<S: Native, const V: usize>(simd: S, from: Matrix<'_, u8>, to: Floats<'_>) {
        join::<S, _, V, 4>(from, to, inlined!(|from: &_| simd.load_bytes(from).bitcast()));
    }
    by_vectors!(isa, from.grid.columns / isa.lanes(), |simd, V| bytes::<_, V>(simd, from, to));
}

/// Joins each `PER_WORD` rows of `V` vectors into one. `load` puts an element in the lowest bits of each lane.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn join<S: Simd, T: Copy, const V: usize, const PER_WORD: usize>(
    from: Matrix<'_, T>,
    to: Floats<'_>,
    load: impl Fn(&[Cell<T>]) -> S::u32s,
) {
    let lanes = S::u32s::LEN;
    for (group, to) in to.chunks_exact(V * lanes).enumerate() {
        let mut words = [load(from.row(group * PER_WORD)); V];
        for row in 0..PER_WORD {
            let cells = &from.row(group * PER_WORD + row)[..V * lanes];
            for vector in 0..V {
                let part = load(&cells[vector * lanes..]) << (32 / PER_WORD * row) as u32;
                words[vector] = if row == 0 { part } else { words[vector] | part };
            }
        }
        for vector in 0..V {
            store::<S>(S::f32s::from_bits(words[vector]), &to[vector * lanes..]);
        }
    }
}
