//! Reductions of each row of a matrix, and searches for the position of what they found.

use std::cell::Cell;

use bytemuck::Pod;
use fearless_simd::prelude::*;
use tenstow_core::DType;
use tenstow_core::primitive::Binary;

use super::integer::{with_integer, with_unsigned};
use crate::cells::{ByteCells, load_as};
use crate::simd::any_width::{load_some_as, store_some_as};
use crate::simd::chunks::each_triple;
use crate::simd::{Isa, MAX_LANES, inlined, vectorized};
use crate::view::{Matrix, UntypedMatrix};

/// The vectors that are summed before they join the total, which keeps long sums accurate.
const SUMMED_VECTORS: usize = 128;

/// Whether [`rows`] takes this function.
pub fn is_foldable(op: Binary) -> bool {
    matches!(op, Binary::Add | Binary::Mul | Binary::Min | Binary::Max)
}

/// Combines the elements of each row into one element of `to`. Columns are adjacent, and the elements are integers,
/// `float32` or `float64`.
pub fn rows(isa: Isa, op: Binary, dtype: DType, from: UntypedMatrix<'_>, to: ByteCells<'_>) {
    macro_rules! integers {
        ($start:expr, $step:expr) => {
            of_integers(isa, from.of(), to.of(), $start, $step)
        };
    }
    match (dtype, op) {
        (DType::F32, _) => rows_of_floats(isa, op, from.of(), to.of()),
        (DType::F64, _) => vectorized!(isa, |simd| of_doubles(simd, op, from.of(), to.of())),
        (_, Binary::Add) => with_unsigned!(dtype.size(), |T| integers!(0, T::wrapping_add)),
        (_, Binary::Mul) => with_unsigned!(dtype.size(), |T| integers!(1, T::wrapping_mul)),
        (_, Binary::Min) => with_integer!(dtype, |T| integers!(T::MAX, T::min)),
        _ => with_integer!(dtype, |T| integers!(T::MIN, T::max)),
    }
}

/// [`rows`] for `float32`.
pub fn rows_of_floats(isa: Isa, op: Binary, from: Matrix<'_>, to: &[Cell<f32>]) {
    vectorized!(isa, |simd| of_floats(simd, op, from, to))
}

#[inline(always)]
fn of_integers<T: Copy>(isa: Isa, from: Matrix<'_, T>, to: &[Cell<T>], start: T, step: impl Fn(T, T) -> T) {
    vectorized!(isa, |_simd| for (row, to) in to.iter().enumerate() {
        let mut total = start;
        for value in from.row(row) {
            total = step(total, value.get());
        }
        to.set(total);
    })
}

macro_rules! float_folds {
    ($($name:ident: $float:ident, $vector:ident;)*) => {$(
        #[inline(always)]
        fn $name<S: Simd>(simd: S, op: Binary, from: Matrix<'_, $float>, to: &[Cell<$float>]) {
            macro_rules! fold {
                ($start:expr, |$a:ident, $b:ident| $result:expr) => {
                    of_vectors(simd, from, to, $start, inlined!(|x: S::$vector| x), inlined!(|$a: S::$vector, $b: S::$vector| $result))
                };
            }
            match op {
                Binary::Add => fold!(0.0, |a, b| a + b),
                Binary::Mul => fold!(1.0, |a, b| a * b),
                Binary::Min => fold!($float::INFINITY, |a, b| (a.simd_lt(b) | a.is_nan()).select(a, b)),
                _ => fold!($float::NEG_INFINITY, |a, b| (a.simd_gt(b) | a.is_nan()).select(a, b)),
            }
        }
    )*};
}
float_folds! {
    of_floats: f32, f32s;
    of_doubles: f64, f64s;
}

/// Folds the `term` of each element of each row into a vector, and then the lanes of several rows' vectors at once.
#[inline(always)]
pub fn of_vectors<S: Simd, V: SimdFloat<S, ByteVector = S::u8s, Element: Pod>>(
    simd: S,
    from: Matrix<'_, V::Element>,
    to: &[Cell<V::Element>],
    start: V::Element,
    term: impl Fn(V) -> V,
    step: impl Fn(V, V) -> V,
) {
    let (lanes, start, length) = (V::LEN, V::splat(simd, start), from.grid.columns);
    let (fours, whole) = (length - length % (4 * lanes), length - length % lanes);
    let is_in_tail = V::Mask::from_bitmask(simd, (1 << (length - whole)) - 1);
    let mut totals = [start; MAX_LANES];
    for first in (0..to.len()).step_by(lanes) {
        let count = lanes.min(to.len() - first);
        for (index, total) in totals[..count].iter_mut().enumerate() {
            let row = from.row(first + index);
            let mut all = is_in_tail.select(term(load_some_as(simd, &row[whole..])), start);
            let mut done = 0;
            while done < fours {
                let (mut parts, end) = ([start; 4], fours.min(done + SUMMED_VECTORS * lanes));
                for group in row[done..end].chunks_exact(4 * lanes) {
                    for (index, part) in parts.iter_mut().enumerate() {
                        *part = step(*part, term(load_as(simd, &group[index * lanes..])));
                    }
                }
                (all, done) = (step(all, step(step(parts[0], parts[1]), step(parts[2], parts[3]))), end);
            }
            for vector in row[fours..whole].chunks_exact(lanes) {
                all = step(all, term(load_as(simd, vector)));
            }
            *total = all;
        }
        // Each round halves the lanes of every row, and so the number of vectors.
        let mut live = count;
        for _ in 0..lanes.ilog2() {
            live = live.div_ceil(2);
            for pair in 0..live {
                let (even, odd) = totals[2 * pair].deinterleave(totals[2 * pair + 1]);
                totals[pair] = step(even, odd);
            }
        }
        store_some_as(simd, totals[0], &to[first..first + count]);
    }
}

/// Runs `$body` with `$name` naming a type whose equality is that of `$dtype`, which is no half float.
macro_rules! with_equality {
    ($dtype:expr, |$name:ident| $body:expr) => {
        match $dtype {
            DType::F32 | DType::F64 => super::integer::with_type!($dtype, {DType::F32 => f32, _ => f64}, |$name| $body),
            dtype => with_unsigned!(dtype.size(), |$name| $body),
        }
    };
}

/// Whether an element is the extreme that a fold found. If any is NaN, that is the extreme, as in NumPy.
#[inline(always)]
#[allow(clippy::eq_op)]
fn is_extreme<T: PartialEq>(element: T, extreme: T) -> bool {
    (element == extreme) | (element != element)
}

/// For each row that holds its element of `extremes`, lowers its element of `found` to `first` plus the first such
/// column. Columns are adjacent.
pub fn find_in_rows(
    isa: Isa,
    dtype: DType,
    from: UntypedMatrix<'_>,
    extremes: ByteCells<'_>,
    first: i64,
    found: &[Cell<i64>],
) {
    const CHUNK: usize = 64;
    with_equality!(dtype, |T| vectorized!(isa, |_simd| {
        for (index, (extreme, found)) in extremes.of::<T>().iter().zip(found).enumerate() {
            let (row, extreme, mut passed) = (from.of::<T>().row(index), extreme.get(), 0);
            if found.get() < first {
                continue;
            }
            for chunk in row.chunks_exact(CHUNK) {
                let mut holds = false;
                for element in chunk {
                    holds |= is_extreme(element.get(), extreme);
                }
                if holds {
                    break;
                }
                passed += CHUNK;
            }
            if let Some(column) = row[passed..].iter().position(|element| is_extreme(element.get(), extreme)) {
                found.set(first + (passed + column) as i64);
            }
        }
    }))
}

/// Lowers to `position` each element of `found` whose element of `values` is that of `extremes`.
pub fn find_across(isa: Isa, dtype: DType, [values, extremes]: [ByteCells<'_>; 2], position: i64, found: &[Cell<i64>]) {
    with_equality!(dtype, |T| each_triple(
        isa,
        (values.of::<T>(), extremes.of::<T>(), found),
        found,
        move |x, extreme, at| { at.min(if is_extreme(x, extreme) { position } else { i64::MAX }) }
    ))
}
