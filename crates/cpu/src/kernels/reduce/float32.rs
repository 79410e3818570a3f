//! The reductions of `float32` that models spend time in: along rows or down columns, shared out however few results
//! there are.

use fearless_simd::prelude::*;
use tenstow_core::primitive::Reduction;
use tenstow_core::{DType, Launch, Layout, Result};

use crate::cells::{Floats, load, load_rows, store};
use crate::context::{Context, Cpu, CpuKernel};
use crate::elementwise::fold::{of_vectors, rows_of_floats};
use crate::simd::lanes::{load_some, max_or_nan, splat, store_some};
use crate::simd::{Isa, inlined, vectorized};
use crate::threads::even_part;
use crate::view::{Grid, Matrices, Matrix};

/// The most results in a band, which is what a task takes at a time.
const RESULTS: usize = 256;
/// The rows that are summed before they join the total, which keeps long sums accurate.
const SUMMED_ROWS: usize = 32;
/// The vectors of neighbouring results that are combined together.
const VECTORS: usize = 8;
/// A sum of squares below this may have lost some of them to underflow.
const SMALL_SUM: f32 = 1e-21;
/// The powers of two that bring into range the elements of such a sum, and those of a sum that overflowed.
const MAGNIFIER: f32 = (1u128 << 90) as f32;
const SHRINKER: f32 = 1.0 / (1u128 << 80) as f32;

pub struct FloatReduce {
    op: Reduction,
    /// The input, with a row for each result.
    input: Matrices,
    /// The output, as single columns.
    output: Matrices,
    /// The parts into which each row is cut. With more than one, their results go through the scratch.
    parts: usize,
}

impl FloatReduce {
    /// Prepares the kernel, unless the reduction is not of a form that it handles.
    pub fn new(cpu: &Cpu, op: Reduction, axes: usize, launch: Launch<'_>) -> Option<Self> {
        let input = &launch.inputs[0].layout;
        let known =
            matches!(op, Reduction::Sum | Reduction::Mean | Reduction::Max | Reduction::Min) || op.sums_magnitudes();
        if launch.inputs[0].dtype != DType::F32 || !known || input.is_empty() {
            return None;
        }
        let mut reduced = [input.select_axes(input.rank() - axes..input.rank())];
        let mut views = [input.select_axes(0..input.rank() - axes), launch.output().layout.clone()];
        for views in [&mut reduced[..], &mut views[..]] {
            Layout::sort_axes(views);
            Layout::merge_axes(views, 1);
        }
        let (&[length], &[stride]) = (&reduced[0].shape[..], &reduced[0].strides[..]) else { return None };
        for (view, last) in views.iter_mut().zip([(length, stride), (1, 1)]) {
            view.shape.push(last.0);
            view.strides.push(last.1);
        }
        let [input, output] = views.each_ref().map(Matrices::new);
        let Grid { rows, row_stride, .. } = input.grid;
        let all_bands = input.count() * rows.div_ceil(if stride == 1 { 1 } else { RESULTS });
        let parts = (cpu.threads.tasks_for(views[0].len() / 4) / all_bands).clamp(1, length);
        // Many short rows are quicker once they are transposed.
        (stride == 1 && (length >= 16 || input.count() * rows < 16) || row_stride == 1 && rows >= 4).then(|| Self {
            op,
            input,
            output,
            parts,
        })
    }

    fn results(&self) -> usize {
        self.input.count() * self.input.grid.rows
    }
}

/// Whether vectors lie along the rows of `from`, rather than across them.
fn is_along(from: Matrix<'_>) -> bool {
    from.grid.column_stride == 1 && (from.grid.columns >= 16 || from.grid.row_stride != 1)
}

/// Sets `to` to the results of the rows of `from`, times `factor`.
fn reduce(isa: Isa, op: Reduction, from: Matrix<'_>, to: Matrix<'_>, factor: f32) {
    let mut results = [0.0; RESULTS];
    let results = &crate::cells::as_cells(&mut results)[..from.grid.rows];
    match op {
        Reduction::L1Norm => vectorized!(isa, |simd| sum_terms(simd, from, results, inlined!(|x| magnitude(simd, x)))),
        Reduction::SumOfSquares => sum_squares(isa, from, 1.0, results),
        Reduction::L2Norm => l2_norms(isa, from, results),
        _ if is_along(from) => rows_of_floats(isa, op.combiner(DType::F32).0, from, results),
        _ => vectorized!(isa, |simd| reduce_across(simd, op, from, results)),
    }
    Grid::rows(1, results.len(), 0).over(results, 0).convert(to.transposed(), |result| result * factor);
}

#[inline(always)]
fn reduce_across<S: Simd>(simd: S, op: Reduction, from: Matrix<'_>, to: Floats<'_>) {
    macro_rules! fold {
        ($start:expr, |$a:ident, $b:ident| $result:expr) => {
            combine(simd, from, to, $start, inlined!(|x: S::f32s| x), inlined!(|$a: S::f32s, $b: S::f32s| $result))
        };
    }
    match op {
        Reduction::Max => fold!(f32::NEG_INFINITY, |a, b| max_or_nan::<S>(a, b)),
        Reduction::Min => fold!(f32::INFINITY, |a, b| (a.simd_lt(b) | a.is_nan()).select(a, b)),
        _ => fold!(0.0, |a, b| a + b),
    }
}

#[inline(always)]
fn magnitude<S: Simd>(_: S, x: S::f32s) -> S::f32s {
    x.abs()
}

#[inline(always)]
fn scaled_square<S: Simd>(simd: S, x: S::f32s, scale: f32) -> S::f32s {
    let scaled = x * splat(simd, scale);
    scaled * scaled
}

/// Sums the `term` of each element of each row. That of 0 is 0.
#[inline(always)]
fn sum_terms<S: Simd>(simd: S, from: Matrix<'_>, to: Floats<'_>, term: impl Fn(S::f32s) -> S::f32s) {
    if is_along(from) {
        of_vectors(simd, from, to, 0.0, term, inlined!(|a: S::f32s, b: S::f32s| a + b));
    } else {
        combine(simd, from, to, 0.0, term, inlined!(|a: S::f32s, b: S::f32s| a + b));
    }
}

fn sum_squares(isa: Isa, from: Matrix<'_>, scale: f32, to: Floats<'_>) {
    vectorized!(isa, |simd| sum_terms(simd, from, to, inlined!(|x| scaled_square(simd, x, scale))))
}

/// Reads the elements once, unless some squares prove to be out of range.
fn l2_norms(isa: Isa, from: Matrix<'_>, to: Floats<'_>) {
    let (mut sums, mut rescaled) = ([0.0; RESULTS], [0.0; RESULTS]);
    let [sums, rescaled] = [&mut sums, &mut rescaled].map(|floats| &crate::cells::as_cells(floats)[..to.len()]);
    sum_squares(isa, from, 1.0, sums);
    to.iter().zip(sums).for_each(|(to, sum)| to.set(sum.get().sqrt()));
    for (scale, range) in [(MAGNIFIER, 0.0..=SMALL_SUM), (SHRINKER, f32::INFINITY..=f32::INFINITY)] {
        let mut rows = (0..to.len()).filter(|&row| range.contains(&sums[row].get())).peekable();
        if rows.peek().is_some() {
            sum_squares(isa, from, scale, rescaled);
            rows.for_each(|row| to[row].set(rescaled[row].get().sqrt() / scale));
        }
    }
}

/// Combines the `term` of each column of `from`, whose rows are adjacent.
#[inline(always)]
fn combine<S: Simd>(
    simd: S,
    from: Matrix<'_>,
    to: Floats<'_>,
    start: f32,
    term: impl Fn(S::f32s) -> S::f32s,
    step: impl Fn(S::f32s, S::f32s) -> S::f32s + Copy,
) {
    let lanes = S::f32s::LEN;
    let from = from.transposed();
    crate::cells::fill(to, start);
    for first in (0..from.grid.rows).step_by(SUMMED_ROWS) {
        let rows = first..from.grid.rows.min(first + SUMMED_ROWS);
        // Several vectors of a row at a time, so that the reads follow the memory.
        let wide = to.len() - to.len() % (VECTORS * lanes);
        for lane in (0..wide).step_by(VECTORS * lanes) {
            let mut totals = [splat(simd, start); VECTORS];
            for row in rows.clone() {
                let [values] = load_rows::<S, 1, VECTORS>(simd, &from.cells[from.position(row, lane)..], 0);
                for (total, value) in totals.iter_mut().zip(values) {
                    *total = step(*total, term(value));
                }
            }
            for (total, to) in totals.into_iter().zip(to[lane..].chunks_exact(lanes)) {
                store::<S>(step(load(simd, to), total), to);
            }
        }
        for lane in (wide..to.len()).step_by(lanes) {
            let (mut totals, width) = ([splat(simd, start); 2], lanes.min(to.len() - lane));
            for row in rows.clone() {
                let values = &from.cells[from.position(row, lane)..][..width];
                totals = [totals[1], step(totals[0], term(load_some(simd, values, start)))];
            }
            store_some::<S>(step(load_some(simd, &to[lane..], start), step(totals[0], totals[1])), &to[lane..]);
        }
    }
}

// SAFETY: a task writes the results of its own band and part, in the output or else in the scratch. Partial results are
// combined only after all the tasks have ended.
#[allow(unsafe_code)]
unsafe impl CpuKernel for FloatReduce {
    fn shared_scratch(&self) -> usize {
        if self.parts > 1 { self.parts * self.results() * size_of::<f32>() } else { 0 }
    }

    fn run<'a>(&self, context: &Context<'a>) -> Result<()> {
        let (Grid { rows, columns: length, column_stride, .. }, parts) = (self.input.grid, self.parts);
        let factor = if self.op == Reduction::Mean { 1.0 / length as f32 } else { 1.0 };
        let band = if column_stride == 1 { (8192 / length).next_power_of_two().min(RESULTS) } else { RESULTS };
        let bands = rows.div_ceil(band);
        let locate = |index: usize| (index / bands, index % bands * band..rows.min((index % bands + 1) * band));
        let partial = |context: &Context<'a>, matrix: usize| {
            Grid::rows(parts, rows, self.results()).over(context.shared_scratch.of(), matrix * rows).transposed()
        };
        let output = |context: &Context<'a>, matrix: usize| self.output.get(context.output().of(), matrix);
        let all_bands = self.input.count() * bands;
        context.parallel_for(all_bands * parts, band.min(rows) * length / parts / 4 + 50, |context, items, _| {
            for (index, part) in items.map(|item| (item / parts, item % parts)) {
                let (matrix, rows) = locate(index);
                let from =
                    self.input.get(context.floats(0), matrix).block(rows.clone(), even_part(length, part, parts));
                let (to, factor) =
                    if parts > 1 { (partial(context, matrix), 1.0) } else { (output(context, matrix), factor) };
                reduce(context.isa, self.op, from, to.block(rows, part..part + 1), factor);
            }
        });
        let of_parts = if self.op == Reduction::SumOfSquares { Reduction::Sum } else { self.op };
        for (matrix, rows) in (0..all_bands).filter(|_| parts > 1).map(locate) {
            reduce(
                context.isa,
                of_parts,
                partial(context, matrix).block(rows.clone(), 0..parts),
                output(context, matrix).block(rows, 0..1),
                factor,
            );
        }
        Ok(())
    }
}
