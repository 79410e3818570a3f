//! Matrix-vector multiplication (GEMV): one row times a packed panel. Each weight is used once, so memory sets the
//! speed.

use std::cell::Cell;

use fearless_simd::prelude::*;
use tenstow_core::DType;

use crate::cells::{ByteCells, Floats, load, store};
use crate::simd::lanes::splat;
use crate::simd::{Isa, Native, inlined, prefetch, vectorized};

/// The number of parts of the panel that are read side by side: one sequential stream cannot keep the memory busy.
const STREAMS: usize = 4;
/// How far ahead of each stream to fetch, in bytes.
pub const PREFETCH_DISTANCE: usize = 2048;

/// Runs `$body` as `vectorized!` does, with `$count` as a constant that equals `$vectors`, the width of a panel.
macro_rules! by_vectors {
    ($isa:expr, $vectors:expr, |$simd:ident, $count:ident| $body:expr) => {
        by_vectors!(@each $isa, $vectors, $simd, $count, $body, 1 2 3 4 6 8)
    };
    (@each $isa:expr, $vectors:expr, $simd:ident, $count:ident, $body:expr, $($each:literal)*) => {
        match $vectors {
            $($each => {
                const $count: usize = $each;
                vectorized!($isa, |$simd| if $crate::gemm::gemv::fits($simd, $count) { $body })
            })*
            _ => unreachable!("a panel has 1 to 4, 6 or 8 vectors"),
        }
    };
}
pub(super) use by_vectors;

/// Lets the compiler drop the code for panels that an instruction set never has.
#[inline(always)]
pub fn fits<S: Native>(_: S, vectors: usize) -> bool {
    assert!(vectors <= S::MAX_VECTORS);
    true
}

/// How many of four rows of sums, each of `vectors`, can stay in registers.
#[inline(always)]
fn rows_of_sums<S: Native>(vectors: usize) -> usize {
    if vectors > S::PANEL_VECTORS { S::MAX_VECTORS / vectors } else { 4 }
}

/// Sets `sums`, which is as wide as the panel, to `row * panel`.
pub fn multiply(isa: Isa, row: Floats<'_>, dtype: DType, panel: ByteCells<'_>, sums: Floats<'_>) {
    by_vectors!(isa, sums.len() / isa.lanes(), |simd, V| match dtype {
        DType::F16 => multiply_on::<_, _, V>(simd, row, panel.of(), sums, inlined!(|from: &_| simd.load_f16(from))),
        DType::BF16 => multiply_on::<_, _, V>(simd, row, panel.of(), sums, inlined!(|from: &_| simd.load_bf16(from))),
        _ => multiply_on::<_, _, V>(simd, row, panel.of(), sums, inlined!(|from: &_| load(simd, from))),
    })
}

/// The same for a panel of pairs of `bfloat16`. The row is not rounded, since memory leaves time to widen them.
pub fn multiply_pairs(isa: Isa, row: Floats<'_>, panel: Floats<'_>, sums: Floats<'_>) {
    #[inline(always)]
    fn multiply_on<S: Native, const V: usize>(simd: S, row: Floats<'_>, panel: Floats<'_>, out: Floats<'_>) {
        let add = inlined!(|pair: usize, weights: Floats<'_>, sum: S::f32s| {
            let (bits, second) = (load(simd, weights).to_bits(), row.get(2 * pair + 1).map_or(0.0, Cell::get));
            let sum = S::f32s::from_bits(bits << 16).mul_add(row[2 * pair].get(), sum);
            S::f32s::from_bits(bits & 0xFFFF_0000).mul_add(second, sum)
        });
        sum_rows::<S, _, V>(simd, row.len().div_ceil(2), panel, out, add);
    }
    by_vectors!(isa, sums.len() / isa.lanes(), |simd, V| multiply_on::<_, V>(simd, row, panel, sums))
}

#[inline(always)]
fn multiply_on<S: Native, T, const V: usize>(
    simd: S,
    row: Floats<'_>,
    panel: &[Cell<T>],
    out: Floats<'_>,
    read: impl Fn(&[Cell<T>]) -> S::f32s,
) {
    let add = inlined!(|k: usize, weights: &[Cell<T>], sum: S::f32s| read(weights).mul_add(row[k].get(), sum));
    sum_rows::<S, T, V>(simd, row.len(), panel, out, add);
}

/// Sets `out` to sums over `count` rows of a panel. `add` adds to a sum the share of a vector in a given row.
#[inline(always)]
fn sum_rows<S: Native, T, const V: usize>(
    simd: S,
    count: usize,
    panel: &[Cell<T>],
    out: Floats<'_>,
    add: impl Fn(usize, &[Cell<T>], S::f32s) -> S::f32s,
) {
    let lanes = S::f32s::LEN;
    let accumulate = inlined!(|k: usize, sums: &mut [S::f32s; V]| {
        let weights = &panel[k * V * lanes..][..V * lanes];
        for line in (0..size_of_val(weights)).step_by(64) {
            prefetch(weights.as_ptr().cast::<u8>().wrapping_add(PREFETCH_DISTANCE + line));
        }
        for (vector, sum) in sums.iter_mut().enumerate() {
            *sum = add(k, &weights[vector * lanes..], *sum);
        }
    });
    let mut sums = [[splat(simd, 0.0); V]; STREAMS];
    let length = count / STREAMS;
    for step in 0..length {
        for stream in 0..STREAMS {
            accumulate(stream * length + step, &mut sums[stream % rows_of_sums::<S>(V)]);
        }
    }
    for k in STREAMS * length..count {
        accumulate(k, &mut sums[0]);
    }
    for vector in 0..V {
        let mut total = splat(simd, 0.0);
        for sums in &sums {
            total += sums[vector];
        }
        store::<S>(total, &out[vector * lanes..]);
    }
}
