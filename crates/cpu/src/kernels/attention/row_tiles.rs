//! The two products of attention for a few rows, in tiles of registers. Keys and values are widened as they are loaded,
//! and each load serves every row of a tile.

#![allow(unsafe_code, clippy::needless_range_loop)]

use std::cell::Cell;

use fearless_simd::prelude::*;
use tenstow_core::DType;

use super::kv_rows::{Element, KvRows};
use crate::cells::{load, store};
use crate::simd::lanes::splat;
use crate::simd::{Isa, MAX_LANES, Native, prefetch, vectorized};
use crate::threads::even_part;
use crate::view::{Grid, Matrix, UntypedMatrix};

/// The keys in a tile of scores, and the most vectors in a tile of totals.
const ACROSS: usize = 4;
const CACHE_LINE: usize = 64;

/// Rows that are needed next. They are asked for bit by bit, so that they arrive from memory during the arithmetic.
#[derive(Clone, Copy)]
struct Upcoming {
    next: *const u8,
    /// The bytes to ask for with each vector that is loaded.
    step: usize,
}

impl Upcoming {
    /// Shares out `rows` over `passes` passes through as many rows. Rows with wide gaps are left to the processor.
    fn new(isa: Isa, rows: KvRows<'_>, passes: usize) -> Self {
        let (UntypedMatrix { bytes, grid, offset }, size) = (rows.matrix, rows.dtype.size());
        let (first, stride) = (bytes.of::<u8>().as_ptr().cast::<u8>(), grid.row_stride as usize);
        if grid.rows == 0 || !(1..2 * grid.columns).contains(&stride) {
            return Self { next: first, step: 0 };
        }
        Self {
            next: first.wrapping_add(offset * size),
            step: (isa.lanes() * stride * size).div_ceil(grid.columns * passes),
        }
    }

    /// Asks for the share that goes with `vectors` vectors of `E`.
    #[inline(always)]
    fn advance<S: Simd, E>(&mut self, vectors: usize) {
        // The extra byte stands for the scales of `int8` rows.
        for line in 0..(vectors * S::f32s::LEN * size_of::<E>() + usize::from(size_of::<E>() == 1)).div_ceil(CACHE_LINE)
        {
            prefetch(self.next.wrapping_add(line * CACHE_LINE));
        }
        self.next = self.next.wrapping_add(vectors.wrapping_mul(self.step));
    }
}

/// The rows of a matrix whose bounds have been checked once, so that the loops need not.
#[derive(Clone, Copy)]
struct Lines<'a, T> {
    /// The cells from the first row's start to the last one's end.
    cells: &'a [Cell<T>],
    stride: usize,
}

impl<'a, T> Lines<'a, T> {
    /// The first `rows` rows, of which there is at least one, each `columns` adjacent cells long.
    #[inline(always)]
    fn new(matrix: Matrix<'a, T>, rows: usize, columns: usize) -> Self {
        let stride = matrix.grid.row_stride as usize;
        assert!(rows > 0);
        Self {
            cells: &matrix.cells[matrix.offset..][..(rows - 1).saturating_mul(stride).saturating_add(columns)],
            stride,
        }
    }

    /// The `count` cells from `column` on in a row.
    ///
    /// # Safety
    /// They are within the rows and the columns that were checked.
    #[inline(always)]
    unsafe fn at(self, row: usize, column: usize, count: usize) -> &'a [Cell<T>] {
        // SAFETY: by the contract.
        unsafe { std::slice::from_raw_parts(self.cells.as_ptr().add(row.wrapping_mul(self.stride)).add(column), count) }
    }
}

/// The tiles that `rows` rows are cut into. A tile leaves some of the registers for loads.
fn tile_count(isa: Isa, rows: usize) -> usize {
    let has_32_registers = isa.lanes() == MAX_LANES || cfg!(target_arch = "aarch64");
    rows.div_ceil(if has_32_registers { 4 } else { 3 })
}

/// Runs `$body` on `$isa`, with `$E` as the element of `$dtype` and `$R` as the constant `$rows`.
macro_rules! for_tile {
    ($isa:expr, $dtype:expr, $rows:expr, |$simd:ident, $E:ident, $R:ident| $body:expr) => {
        match $dtype {
            DType::F32 => for_tile!(@rows f32, $isa, $rows, $simd, $E, $R, $body, 1 2 3 4),
            DType::F16 => for_tile!(@rows u16, $isa, $rows, $simd, $E, $R, $body, 1 2 3 4),
            _ => for_tile!(@rows u8, $isa, $rows, $simd, $E, $R, $body, 1 2 3 4),
        }
    };
    (@rows $element:ty, $isa:expr, $rows:expr, $simd:ident, $E:ident, $R:ident, $body:expr, $($count:literal)*) => {
        match $rows {
            $($count => {
                type $E = $element;
                const $R: usize = $count;
                vectorized!($isa, |$simd| $body)
            })*
            _ => unreachable!("a tile has 1 to 4 rows"),
        }
    };
}

/// Sets `scores` to `queries * keys'`, without the keys' scales. Every row is whole vectors long, and the scores past the
/// last key mean nothing. It prefetches `upcoming`.
pub fn score(isa: Isa, queries: Matrix<'_>, keys: KvRows<'_>, scores: Matrix<'_>, upcoming: KvRows<'_>) {
    let tiles = tile_count(isa, queries.grid.rows);
    let upcoming = &mut Upcoming::new(isa, upcoming, tiles);
    for rows in (0..tiles).map(|tile| even_part(queries.grid.rows, tile, tiles)) {
        let [queries, scores] = [queries, scores].map(|all| all.block(rows.clone(), 0..all.grid.columns));
        for_tile!(isa, keys.dtype, rows.len(), |simd, E, R| {
            *upcoming = score_tile::<_, E, R>(simd, queries, keys.matrix.of(), scores, *upcoming)
        });
    }
}

/// Adds `weights * values` to `totals`, without the values' scales. Rows of values are whole vectors long. It
/// prefetches `upcoming`.
pub fn weigh(isa: Isa, weights: Matrix<'_>, values: KvRows<'_>, totals: Matrix<'_>, upcoming: KvRows<'_>) {
    let tiles = tile_count(isa, totals.grid.rows);
    let upcoming = &mut Upcoming::new(isa, upcoming, tiles);
    for rows in (0..tiles).map(|tile| even_part(totals.grid.rows, tile, tiles)) {
        let [weights, totals] = [weights, totals].map(|all| all.block(rows.clone(), 0..all.grid.columns));
        for_tile!(isa, values.dtype, rows.len(), |simd, E, R| {
            *upcoming = weigh_tiles::<_, E, R>(simd, weights, values.matrix.of(), totals, *upcoming)
        });
    }
}

/// The sums of neighbouring lanes, of `a` and then of `b`.
#[inline(always)]
fn pair_sums<S: Simd>(a: S::f32s, b: S::f32s) -> S::f32s {
    let (even, odd) = a.deinterleave(b);
    even + odd
}

#[inline(always)]
fn score_tile<S: Native, E: Element, const R: usize>(
    simd: S,
    queries: Matrix<'_>,
    keys: Matrix<'_, E>,
    scores: Matrix<'_>,
    mut upcoming: Upcoming,
) -> Upcoming {
    let (lanes, zero, Grid { rows: count, columns, .. }) = (S::f32s::LEN, splat(simd, 0.0), keys.grid);
    let (queries, keys) = (Lines::new(queries, R, columns), Lines::new(keys, count, columns));
    for first in (0..count).step_by(lanes) {
        // Adding neighbouring lanes, again and again, leaves one lane for each key, in order.
        let mut folded = [[zero; MAX_LANES / ACROSS]; R];
        for part in 0..lanes / ACROSS {
            let (mut sums, first) = ([[zero; ACROSS]; R], first.wrapping_add(part * ACROSS));
            for column in (0..columns / lanes).map(|vector| vector.wrapping_mul(lanes)) {
                upcoming.advance::<S, E>(ACROSS);
                for key in 0..ACROSS {
                    // SAFETY: the row is one of the keys, and the vector is one of its whole ones.
                    let features =
                        E::load(simd, unsafe { keys.at(first.wrapping_add(key).min(count - 1), column, lanes) });
                    for row in 0..R {
                        // SAFETY: the queries were checked for `R` rows that are as long as the keys.
                        let query = load(simd, unsafe { queries.at(row, column, lanes) });
                        sums[row][key] = features.mul_add(query, sums[row][key]);
                    }
                }
            }
            for row in 0..R {
                let [a, b, c, d] = sums[row];
                folded[row][part] = pair_sums::<S>(pair_sums::<S>(a, b), pair_sums::<S>(c, d));
            }
        }
        for row in 0..R {
            let [a, b, c, d] = folded[row];
            let whole = match lanes / ACROSS {
                1 => a,
                2 => pair_sums::<S>(a, b),
                _ => pair_sums::<S>(pair_sums::<S>(a, b), pair_sums::<S>(c, d)),
            };
            store::<S>(whole, &scores.row(row)[first..]);
        }
    }
    upcoming
}

#[inline(always)]
fn weigh_tiles<S: Native, E: Element, const R: usize>(
    simd: S,
    weights: Matrix<'_>,
    values: Matrix<'_, E>,
    totals: Matrix<'_>,
    mut upcoming: Upcoming,
) -> Upcoming {
    let (lanes, mut first) = (S::f32s::LEN, 0);
    while first < totals.grid.columns {
        let [values_at, totals_at] = [values.offset + first, totals.offset + first];
        let (values, totals) = (Matrix { offset: values_at, ..values }, Matrix { offset: totals_at, ..totals });
        first += match (totals.grid.columns - first) / lanes {
            1 => weigh_tile::<S, E, R, 1>(simd, weights, values, totals, &mut upcoming),
            2 | 3 => weigh_tile::<S, E, R, 2>(simd, weights, values, totals, &mut upcoming),
            _ => weigh_tile::<S, E, R, ACROSS>(simd, weights, values, totals, &mut upcoming),
        };
    }
    upcoming
}

/// Computes the first `V` vectors of each row of the totals, and returns how many columns that is.
#[inline(always)]
fn weigh_tile<S: Native, E: Element, const R: usize, const V: usize>(
    simd: S,
    weights: Matrix<'_>,
    values: Matrix<'_, E>,
    totals: Matrix<'_>,
    upcoming: &mut Upcoming,
) -> usize {
    let (lanes, count) = (S::f32s::LEN, values.grid.rows);
    let (weights, values) = (Lines::new(weights, R, count), Lines::new(values, count, V * lanes));
    let mut sums = [[splat(simd, 0.0); V]; R];
    for key in 0..count {
        upcoming.advance::<S, E>(V);
        for vector in 0..V {
            // SAFETY: the values were checked for `count` rows of `V` vectors.
            let features = E::load(simd, unsafe { values.at(key, vector * lanes, lanes) });
            for row in 0..R {
                // SAFETY: the weights were checked for `R` rows of `count`.
                let weight = unsafe { weights.at(row, key, 1) }[0].get();
                sums[row][vector] = features.mul_add(weight, sums[row][vector]);
            }
        }
    }
    for row in 0..R {
        for (vector, total) in totals.cells[totals.position(row, 0)..][..V * lanes].chunks_exact(lanes).enumerate() {
            store::<S>(load(simd, total) + sums[row][vector], total);
        }
    }
    V * lanes
}
