//! Attention that never builds the whole score matrix, in the manner of flash attention.
//!
//! A task takes a few panels of queries through the keys, a cache block at a time, with an online softmax. It works on
//! the transposes, `S' = K Q'` and `O' = V' P'`, so that the keys and values are LHS operands, which need no padding,
//! and so that each query has its own SIMD lane, which makes the softmax plain vertical arithmetic.

use std::ops::Range;

use fearless_simd::prelude::*;
use tenstow_core::primitive::AttentionViews;
use tenstow_core::{Launch, Result};

use crate::cells::{self, ByteCells, Floats, load, store};
use crate::context::{Context, Cpu, CpuKernel};
use crate::elementwise::rows;
use crate::gemm::{Microkernel, TILE_ROWS};
use crate::simd::lanes::{map, splat};
use crate::simd::math::exp_above;
use crate::simd::{Isa, MAX_LANES, inlined, vectorized};
use crate::threads::even_part;
use crate::view::{Grid, Matrices, Matrix};

/// The most keys in a cache block; their scores stay in the first-level cache.
const KEY_BLOCK: usize = 96;
/// The most queries in a task. They share the cost of bringing each block of keys and values into cache.
const QUERY_BLOCK: usize = 128;
/// A mask below this leaves a weight of zero, once the query has a score above half of it.
const MASKED: f32 = -1e30;
/// The smallest weight of a key that is not taken as zero. A smaller one times an ordinary value could be subnormal,
/// which is [slow](crate::elementwise::subnormals).
const MIN_WEIGHT: f32 = 1.8e-35;
/// The natural logarithm of [`MIN_WEIGHT`].
const LOG_MIN_WEIGHT: f32 = -80.0;
/// The fewest queries that go in a panel. With fewer, most lanes would be padding, so each query goes alone.
const MIN_PANEL_QUERIES: usize = 4;

pub struct Attention {
    queries: Matrices,
    keys: Matrices,
    values: Matrices,
    mask: Option<Matrices>,
    out: Matrices,
    scale: f32,
    zero_nan_rows: bool,
    /// The queries in a panel, or `None` if each goes alone.
    width: Option<usize>,
    /// The tasks for each head.
    parts: usize,
}

/// The matrices of one head.
struct Head<'a> {
    queries: Matrix<'a>,
    keys: Matrix<'a>,
    values: Matrix<'a>,
    mask: Option<Matrix<'a>>,
    out: Matrix<'a>,
}

impl Attention {
    pub fn new(cpu: &Cpu, scale: f32, zero_nan_rows: bool, launch: Launch<'_>) -> Result<Self> {
        let views = AttentionViews::new(launch)?;
        let [queries, keys, values, out] =
            [&views.queries, &views.keys, &views.values, &launch.output().layout].map(Matrices::new);
        let (mask, length) = (views.mask.as_ref().map(Matrices::new), out.grid.rows);
        let adjacent = [&queries, &keys, &values, &out].iter().all(|matrices| matrices.grid.column_stride == 1);
        let width = (length >= MIN_PANEL_QUERIES || !adjacent).then(|| cpu.isa.panel_width_for(length));
        let shared_out = (4 * cpu.threads.count()).div_ceil(out.count()).max(length.div_ceil(QUERY_BLOCK));
        let parts = width.map_or(length, |width| shared_out.min(length.div_ceil(width)));
        Ok(Self { queries, keys, values, mask, out, scale, zero_nan_rows, width, parts })
    }

    fn head<'a>(&self, context: &Context<'a>, index: usize) -> Head<'a> {
        Head {
            queries: self.queries.get(context.floats(0), index),
            keys: self.keys.get(context.floats(1), index),
            values: self.values.get(context.floats(2), index),
            mask: self.mask.as_ref().map(|mask| mask.get(context.floats(3), index)),
            out: self.out.get(context.output().of(), index),
        }
    }

    /// The floats of scratch for the states of a task's panels, a block's scores, and dense keys and values.
    fn scratch_parts(&self, width: usize) -> [usize; 4] {
        let (head_size, features, keys) =
            (self.keys.grid.columns, self.out.grid.columns, self.keys.grid.rows.min(KEY_BLOCK));
        let panels = self.out.grid.rows.div_ceil(width).div_ceil(self.parts);
        let copied = if panels > 2 { keys } else { 0 };
        [panels * width * (head_size + features + 2), keys * width, copied * head_size, copied * features]
            .map(|floats| floats.next_multiple_of(MAX_LANES))
    }

    fn attend(&self, isa: Isa, head: &Head<'_>, queries: Range<usize>, width: usize, scratch: ByteCells<'_>) {
        let (head_size, features, key_count) = (head.keys.grid.columns, head.out.grid.columns, head.keys.grid.rows);
        let [states, scores, dense_keys, dense_values] =
            scratch.split(self.scratch_parts(width).map(|floats| floats * size_of::<f32>())).map(ByteCells::of::<f32>);
        let panels = queries.clone().step_by(width).zip(states.chunks(width * (head_size + features + 2)));
        let panels = panels.map(|(first, cells)| {
            let panel_queries = first..queries.end.min(first + width);
            (
                OnlineSoftmax::new(cells, panel_queries.len().next_multiple_of(isa.tile_lanes()), head_size, features),
                panel_queries,
            )
        });
        for (state, panel_queries) in panels.clone() {
            head.queries.block(panel_queries, 0..head_size).transposed().pack(isa, state.queries, state.max.len());
            vectorized!(isa, |simd| state.start(simd, self.scale));
        }
        let blocks = key_count.div_ceil(KEY_BLOCK);
        for tiles in (0..blocks).map(|block| even_part(key_count.div_ceil(TILE_ROWS), block, blocks)) {
            let range = tiles.start * TILE_ROWS..key_count.min(tiles.end * TILE_ROWS);
            let keys = made_dense(isa, head.keys.block(range.clone(), 0..head_size), dense_keys);
            let values = made_dense(isa, head.values.block(range.clone(), 0..features), dense_values).transposed();
            for (state, panel_queries) in panels.clone() {
                let block = Grid::rows(range.len(), state.max.len(), state.max.len()).over(scores, 0);
                let mask = head.mask.map(|mask| mask.block(panel_queries.clone(), range.clone()));
                // Most blocks of a mask for padding add nothing.
                let mask =
                    mask.filter(|&mask| mask.grid.row_stride != 0 || !holds_everywhere(mask, |bias| bias == 0.0));
                if let Some(mask) = mask {
                    if state.can_skip(mask) {
                        continue;
                    }
                    mask.transposed().pack(isa, scores, block.grid.columns);
                }
                multiply(isa, keys, state.queries, block, mask.is_some());
                vectorized!(isa, |simd| state.absorb(simd, block));
                multiply(isa, values, scores, state.totals, true);
            }
        }
        for (state, panel_queries) in panels {
            vectorized!(isa, |simd| state.finish(simd, self.zero_nan_rows || key_count == 0));
            state
                .totals
                .block(0..features, 0..panel_queries.len())
                .transposed()
                .copy_to(isa, head.out.block(panel_queries, 0..features));
        }
    }

    #[inline(always)]
    fn attend_one_query<S: Simd>(&self, simd: S, isa: Isa, head: &Head<'_>, query: usize, scratch: Floats<'_>) {
        let (scores, out) = (&scratch[..head.keys.grid.rows], head.out.row(query));
        for (key, score) in scores.iter().enumerate() {
            let bias = head.mask.map_or(0.0, |mask| mask.cells[mask.position(query, key)].get());
            score.set(rows::dot(simd, head.queries.row(query), head.keys.row(key)) * self.scale + bias);
        }
        rows::softmax(isa, scores, scores, false);
        cells::fill(out, 0.0);
        if self.zero_nan_rows && scores.first().is_some_and(|score| score.get().is_nan()) {
            return;
        }
        for (key, score) in scores.iter().enumerate() {
            let weight = if score.get() < MIN_WEIGHT { 0.0 } else { score.get() };
            map(
                simd,
                [head.values.row(key), out],
                out,
                inlined!(|[value, sum]: [S::f32s; 2]| value.mul_add(weight, sum)),
            );
        }
    }
}

/// Whether `test` holds for every element of a mask. It starts from the last query, from which a causal mask hides
/// least.
fn holds_everywhere(mask: Matrix<'_>, test: impl Fn(f32) -> bool) -> bool {
    let rows = if mask.grid.row_stride == 0 { 1 } else { mask.grid.rows };
    (0..rows).rev().all(|row| (0..mask.grid.columns).all(|key| test(mask.cells[mask.position(row, key)].get())))
}

/// A dense copy of `matrix` in `cells`, unless there are none.
fn made_dense<'a>(isa: Isa, matrix: Matrix<'a>, cells: Floats<'a>) -> Matrix<'a> {
    if cells.is_empty() {
        return matrix;
    }
    let dense = Grid::rows(matrix.grid.rows, matrix.grid.columns, matrix.grid.columns).over(cells, 0);
    matrix.copy_to(isa, dense);
    dense
}

/// Computes `out = lhs * panel`, or `out += lhs * panel`, where the panel is as wide as `out`.
fn multiply(isa: Isa, lhs: Matrix<'_>, panel: Floats<'_>, out: Matrix<'_>, accumulate: bool) {
    Microkernel { addend: accumulate.then_some(out), ..Microkernel::new(lhs, panel, out.grid.columns, out) }.run(isa);
}

/// The softmax of a panel of queries over the keys so far, with one lane for each query.
struct OnlineSoftmax<'a> {
    /// The transposed queries, times the scale.
    queries: Floats<'a>,
    /// The largest score.
    max: Floats<'a>,
    /// The sum of the weights, relative to the largest score.
    sums: Floats<'a>,
    /// The weighted sum of the values, relative to the largest score, with a row for each feature.
    totals: Matrix<'a>,
}

impl<'a> OnlineSoftmax<'a> {
    fn new(cells: Floats<'a>, width: usize, head_size: usize, features: usize) -> Self {
        let (queries, cells) = cells.split_at(head_size * width);
        let (totals, cells) = cells.split_at(features * width);
        let totals = Grid::rows(features, width, width).over(totals, 0);
        Self { queries, max: &cells[..width], sums: &cells[width..2 * width], totals }
    }

    #[inline(always)]
    fn start<S: Simd>(&self, simd: S, scale: f32) {
        map(simd, [self.queries], self.queries, inlined!(|[x]: [S::f32s; 1]| x * scale));
        cells::fill(self.max, f32::NEG_INFINITY);
        cells::fill(self.sums, 0.0);
        cells::fill(self.totals.cells, 0.0);
    }

    /// Whether a block's mask, with a row for each query, leaves all its keys without weight, as a causal one often
    /// does.
    fn can_skip(&self, mask: Matrix<'_>) -> bool {
        holds_everywhere(mask, |bias| bias < MASKED)
            && self.max[..mask.grid.rows].iter().all(|max| max.get() > MASKED / 2.0)
    }

    /// Turns a block of scores into weights, and rescales what came before to the new largest score.
    #[inline(always)]
    fn absorb<S: Simd>(&self, simd: S, scores: Matrix<'_>) {
        let width = self.max.len();
        let block = &scores.cells[..scores.grid.rows * width];
        for lane in (0..width).step_by(S::f32s::LEN) {
            let before = load(simd, &self.max[lane..]);
            let (mut max, mut other) = (before, before);
            for row in block.chunks_exact(width) {
                (max, other) = (other, max.max(load(simd, &row[lane..])));
            }
            let max = max.max(other);
            store::<S>(max, &self.max[lane..]);
            // While every key is masked, subtracting the largest score would give NaN.
            let base = max.simd_eq(f32::NEG_INFINITY).select(splat(simd, 0.0), max);
            let correction = exp_above(simd, before - base, LOG_MIN_WEIGHT);
            let mut sum = load(simd, &self.sums[lane..]) * correction;
            for row in block.chunks_exact(width) {
                let weight = exp_above(simd, load(simd, &row[lane..]) - base, LOG_MIN_WEIGHT);
                store::<S>(weight, &row[lane..]);
                sum += weight;
            }
            store::<S>(sum, &self.sums[lane..]);
            for row in self.totals.cells.chunks_exact(width) {
                store::<S>(load(simd, &row[lane..]) * correction, &row[lane..]);
            }
        }
    }

    #[inline(always)]
    fn finish<S: Simd>(&self, simd: S, zero_nan_rows: bool) {
        for lane in (0..self.sums.len()).step_by(S::f32s::LEN) {
            let sum = load(simd, &self.sums[lane..]);
            let (factor, valid) = (splat(simd, 1.0) / sum, sum.simd_gt(0.0));
            let otherwise = splat(simd, if zero_nan_rows { 0.0 } else { f32::NAN });
            for row in self.totals.cells.chunks_exact(self.sums.len()) {
                store::<S>(valid.select(load(simd, &row[lane..]) * factor, otherwise), &row[lane..]);
            }
        }
    }
}

// SAFETY: a task writes the output rows of its own queries, and its thread's scratch.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Attention {
    fn scratch_per_thread(&self) -> usize {
        size_of::<f32>() * self.width.map_or(self.keys.grid.rows, |width| self.scratch_parts(width).iter().sum())
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        let (length, isa) = (self.out.grid.rows, context.isa);
        let vectors = length.div_ceil(self.parts).div_ceil(isa.lanes());
        let cycles = vectors * self.keys.grid.rows * (self.keys.grid.columns + self.out.grid.columns) / 2;
        context.parallel_for(self.out.count() * self.parts, cycles, |context, items, thread| {
            for item in items {
                let (head, part, scratch) =
                    (self.head(context, item / self.parts), item % self.parts, context.thread_scratch(thread));
                match self.width {
                    Some(width) => {
                        let panels = even_part(length.div_ceil(width), part, self.parts);
                        self.attend(isa, &head, panels.start * width..length.min(panels.end * width), width, scratch);
                    }
                    None => vectorized!(isa, |simd| self.attend_one_query(simd, isa, &head, part, scratch.of())),
                }
            }
        });
        Ok(())
    }
}
