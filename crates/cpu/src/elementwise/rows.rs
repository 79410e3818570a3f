//! Functions of one whole row. The result may overwrite the row.

use fearless_simd::prelude::*;
use tenstow_core::primitive::Normalization;

use crate::cells::{Floats, as_cells, load, store};
use crate::simd::lanes::{fold, map, splat, total};
use crate::simd::math::{exp_of_negative, log1p};
use crate::simd::{Isa, inlined, vectorized};
use crate::view::{Grid, Matrix};

/// The longest rows that [`softmax_of_short_rows`] takes, and how many of them.
pub const SHORT: usize = 24;
pub const SHORT_ROWS: usize = 64;

pub fn softmax(isa: Isa, row: Floats<'_>, to: Floats<'_>, log: bool) {
    vectorized!(isa, |simd| softmax_on(simd, row, to, log))
}

#[inline(always)]
fn softmax_on<S: Simd>(simd: S, row: Floats<'_>, to: Floats<'_>, log: bool) {
    const LOWEST: f32 = f32::NEG_INFINITY;
    let [a, b, c, d] = fold(simd, row, LOWEST, LOWEST, inlined!(|most: S::f32s, x: S::f32s| most.max(x)));
    let most = a.max(b).max(c.max(d)).reduce_max();
    if log {
        // The largest weights are 1. Counting them apart keeps a small rest from being rounded away.
        let add_smaller =
            inlined!(|sum: S::f32s, x: S::f32s| x.simd_eq(most).select(sum, sum + exp_of_negative(simd, x - most)));
        let add_largest = inlined!(|count: S::f32s, x: S::f32s| x.simd_eq(most).select(count + 1.0, count));
        let largest = total::<S>(fold(simd, row, 0.0, LOWEST, add_largest));
        let log_sum = (largest - 1.0 + total::<S>(fold(simd, row, 0.0, LOWEST, add_smaller))).ln_1p();
        // An infinite largest element leaves every weight undefined.
        let log_sum = if most.is_finite() { log_sum } else { f32::NAN };
        return map(simd, [row], to, inlined!(|[x]: [S::f32s; 1]| x - most - log_sum));
    }
    map(simd, [row], to, inlined!(|[x]: [S::f32s; 1]| exp_of_negative(simd, x - most)));
    let factor = 1.0 / sum(simd, to);
    map(simd, [to], to, inlined!(|[x]: [S::f32s; 1]| x * factor));
}

/// Softmax of rows that would leave most of a vector empty. They are transposed, so that each has a lane.
pub fn softmax_of_short_rows(isa: Isa, from: Matrix<'_>, to: Matrix<'_>, log: bool) {
    let mut buffer = [0.0; SHORT * SHORT_ROWS];
    let (buffer, Grid { rows, columns, .. }) = (as_cells(&mut buffer), from.grid);
    let transposed = Grid::rows(columns, rows, SHORT_ROWS).over(buffer, 0);
    from.transposed().copy_to(isa, transposed);
    vectorized!(isa, |simd| softmax_of_columns(simd, &buffer[..columns * SHORT_ROWS], rows, log));
    transposed.transposed().copy_to(isa, to);
}

#[inline(always)]
fn softmax_of_columns<S: Simd>(simd: S, buffer: Floats<'_>, columns: usize, log: bool) {
    for column in (0..columns).step_by(S::f32s::LEN) {
        let rows = || buffer.chunks_exact(SHORT_ROWS).map(|row| &row[column..]);
        let (mut most, mut sum, mut largest) = (splat(simd, f32::NEG_INFINITY), splat(simd, 0.0), splat(simd, 0.0));
        for row in rows() {
            most = most.max(load(simd, row));
        }
        for row in rows() {
            let shifted = load(simd, row) - most;
            let (weight, is_largest) = (exp_of_negative(simd, shifted), shifted.simd_eq(0.0));
            (sum, largest) = (is_largest.select(sum, sum + weight), is_largest.select(largest + 1.0, largest));
            store::<S>(if log { shifted } else { weight }, row);
        }
        let (log_sum, factor) = (log1p(simd, largest - 1.0 + sum), splat(simd, 1.0) / (largest + sum));
        for row in rows() {
            store::<S>(if log { load(simd, row) - log_sum } else { load(simd, row) * factor }, row);
        }
    }
}

#[inline(always)]
fn sum<S: Simd>(simd: S, row: Floats<'_>) -> f32 {
    total::<S>(fold(simd, row, 0.0, 0.0, inlined!(|sum: S::f32s, x: S::f32s| sum + x)))
}

/// Normalises a row. `vectors` holds the scale and then the shift, leaving out whichever `settings` lacks.
pub fn normalize(isa: Isa, settings: Normalization, row: Floats<'_>, vectors: [Floats<'_>; 2], to: Floats<'_>) {
    vectorized!(isa, |simd| normalize_on(simd, settings, row, vectors, to))
}

#[inline(always)]
fn normalize_on<S: Simd>(simd: S, settings: Normalization, row: Floats<'_>, vectors: [Floats<'_>; 2], to: Floats<'_>) {
    let mean = if settings.center { sum(simd, row) / row.len() as f32 } else { 0.0 };
    // The row is read again, since the mean of squares less the squared mean cancels badly.
    let squares = fold(simd, row, 0.0, mean, inlined!(|sum: S::f32s, x: S::f32s| (x - mean).mul_add(x - mean, sum)));
    let factor = 1.0 / (total::<S>(squares) / row.len() as f32 + settings.epsilon).sqrt();
    let unit = inlined!(|x: S::f32s| (x - mean) * factor);
    let [first, second] = vectors;
    match (settings.scale, settings.shift) {
        (true, true) => map(simd, [row, first, second], to, inlined!(|[x, a, b]: [S::f32s; 3]| unit(x).mul_add(a, b))),
        (true, false) => map(simd, [row, first], to, inlined!(|[x, a]: [S::f32s; 2]| unit(x) * a)),
        (false, true) => map(simd, [row, first], to, inlined!(|[x, b]: [S::f32s; 2]| unit(x) + b)),
        (false, false) => map(simd, [row], to, inlined!(|[x]: [S::f32s; 1]| unit(x))),
    }
}
