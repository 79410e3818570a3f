//! Attention for many queries, on the GEMM microkernel.
//!
//! A task takes a few panels of a group's rows through the keys, a cache block at a time, with an online softmax. It
//! works on the transposes, `S' = K Q'` and `O' = V' P'`, so that the keys and values are LHS operands, which need no
//! padding, and so that each query has its own SIMD lane, which makes the softmax plain vertical arithmetic.

use std::cell::Cell;
use std::ops::Range;

use fearless_simd::prelude::*;
use tenstow_core::{DType, Result};

use super::groups::{Group, Groups, Masks};
use super::pairs::{pair_columns, pair_rows};
use super::scoring::{Scoring, is_outweighed, weights, within};
use crate::cells::{self, ByteCells, Floats, load, store};
use crate::context::{Context, Cpu, CpuKernel};
use crate::gemm::{Bf16Microkernel, FloatMicrokernel, Microkernel, TILE_ROWS};
use crate::simd::lanes::{fold, map, splat};
use crate::simd::{Isa, MAX_LANES, inlined, vectorized};
use crate::threads::even_part;
use crate::view::{Grid, Matrix};

/// The most keys in a cache block; their scores stay in the first-level cache.
const KEY_BLOCK: usize = 96;
/// The most rows in a task. They share the cost of bringing each block of keys and values into cache.
const QUERY_BLOCK: usize = 128;

pub struct PanelAttention {
    scoring: Scoring,
    groups: Groups,
    /// The rows in a panel.
    width: usize,
    /// The tasks for each group.
    parts: usize,
    /// Whether both products are of `bfloat16`.
    in_pairs: bool,
    /// The bytes in each part of a [`Task`]'s scratch.
    scratch_parts: [usize; 9],
}

impl PanelAttention {
    pub fn new(cpu: &Cpu, scoring: Scoring, groups: Groups, multiplies_bf16: bool) -> Self {
        let ([head_size, features], keys) = (groups.features(), groups.key_count().min(KEY_BLOCK));
        let in_pairs = multiplies_bf16 && head_size > 0 && head_size.is_multiple_of(2);
        let (threads, lanes, count, rows) = (cpu.thread_count, cpu.isa.tile_lanes(), groups.count(), groups.rows());
        let mut width = cpu.isa.panel_width_for(rows);
        // Narrower panels are slower, but less so than idle threads.
        while width > lanes && count * rows.div_ceil(width - lanes) <= threads {
            width -= lanes;
        }
        // Converting keys and values costs more than copying them, so more rows share it.
        let most_rows = if groups.dtypes == [DType::F32; 2] && !in_pairs { QUERY_BLOCK } else { 2 * QUERY_BLOCK };
        let panels = rows.div_ceil(width);
        let panels_per_task = panels.div_ceil((4 * threads).div_ceil(count)).min(most_rows / width);
        let fewest = panels.div_ceil(panels_per_task);
        let parts =
            (fewest..=panels.min(2 * fewest)).find(|parts| (count * parts).is_multiple_of(threads)).unwrap_or(fewest);

        // Rounding makes keys and values dense anyway.
        let is_copied = |dtype| dtype != DType::F32 || panels_per_task > 2 && !in_pairs;
        let copied = groups.dtypes.map(|dtype| if is_copied(dtype) { keys } else { 0 });
        let paired = |floats: usize| if in_pairs { floats } else { 0 };
        let block_if = |is_needed: bool| if is_needed { keys * width } else { 0 };
        let staged = if groups.heads > 1 { width * keys.max(head_size).max(features) } else { 0 };
        let scratch_parts = [
            panels_per_task * width * Panel::rows_of_state([head_size, features], in_pairs),
            keys * width,
            copied[0] * head_size,
            copied[1] * features,
            block_if(groups.has_bias() && scoring.is_capped()),
            block_if(scoring.masking.flags),
            staged.max(block_if(scoring.masking.flags)),
            paired(keys * head_size / 2),
            paired(keys.div_ceil(2) * features),
        ]
        .map(|floats| floats.next_multiple_of(MAX_LANES) * size_of::<f32>());
        Self { scoring, groups, width, parts, in_pairs, scratch_parts }
    }

    /// The group and the part that an item of work is, if any. Each of `threads` starts with a run of `run` items.
    fn item(&self, item: usize, run: usize, threads: usize) -> Option<(usize, usize)> {
        let (count, parts) = (self.groups.count(), self.parts);
        if self.scoring.masking.after.is_none() {
            return (item < count * parts).then_some((item / parts, item % parts));
        }
        // Later queries see more keys. They are dealt out first, so that every thread ends with short tasks.
        let rank = item % run * threads + item / run;
        (rank < count * parts).then(|| (rank % count, parts - 1 - rank / count))
    }

    fn attend(&self, isa: Isa, group: Group<'_>, rows: Range<usize>, scratch: ByteCells<'_>) {
        let ([head_size, features], width, band) = (self.groups.features(), self.width, group.band);
        let [floats @ .., paired_keys, paired_values] = scratch.split(self.scratch_parts);
        let [states, scores, keys, values, bias, flags, staging] = floats.map(ByteCells::of::<f32>);
        let paired = self.in_pairs.then(|| (paired_keys, paired_values.of()));
        let states = states.chunks(width * Panel::rows_of_state([head_size, features], self.in_pairs));
        let panels = rows.clone().step_by(width).zip(states);
        let panels = panels
            .map(|(first, cells)| Panel::new(isa, cells, first..rows.end.min(first + width), head_size, features));
        let task = Task { isa, scoring: &self.scoring, group, scores, keys, values, bias, flags, staging, paired };
        for panel in panels.clone() {
            task.group.queries.pack(isa, &panel.rows, &(0..head_size), staging, panel.queries);
            vectorized!(isa, |simd| panel.start(simd, self.scoring.scale));
            if self.in_pairs {
                pair_rows(isa, panel.queries, panel.paired_queries);
            }
        }
        for range in blocks(band.keys_of(&rows)) {
            let block = task.block(range);
            panels.clone().for_each(|panel| task.visit(&panel, &block, band.keys_of(&panel.rows)));
        }
        for panel in panels {
            task.visit_outside(&panel);
            vectorized!(isa, |simd| panel.finish(simd, self.scoring.zero_nan_rows || band.length == 0));
            task.group.out.unpack(isa, &panel.rows, staging, panel.totals);
        }
    }
}

/// Cuts keys into cache blocks of nearly equal numbers of whole tiles.
fn blocks(keys: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let count = keys.len().div_ceil(KEY_BLOCK);
    (0..count).map(move |block| {
        let tiles = even_part(keys.len().div_ceil(TILE_ROWS), block, count);
        keys.start + tiles.start * TILE_ROWS..keys.end.min(keys.start + tiles.end * TILE_ROWS)
    })
}

/// A cache block of keys and values.
struct Block<'a> {
    range: Range<usize>,
    keys: Matrix<'a>,
    values: Matrix<'a>,
    /// The keys with their features in pairs, and the values with their rows in pairs, if the product can take those.
    paired_keys: Option<Matrix<'a>>,
    paired_values: Option<Matrix<'a>>,
}

/// A group, and the scratch through which its blocks pass.
struct Task<'a> {
    isa: Isa,
    scoring: &'a Scoring,
    group: Group<'a>,
    scores: Floats<'a>,
    keys: Floats<'a>,
    values: Floats<'a>,
    bias: Floats<'a>,
    flags: Floats<'a>,
    /// Rows on their way to or from a panel.
    staging: Floats<'a>,
    /// The scratch for keys and for values in pairs, if products are of `bfloat16`.
    paired: Option<(ByteCells<'a>, Floats<'a>)>,
}

impl<'a> Task<'a> {
    fn block(&self, range: Range<usize>) -> Block<'a> {
        let keys = self.group.keys.block(&range).floats(self.isa, self.keys);
        let values = self.group.values.block(&range).floats(self.isa, self.values);
        let paired_keys = self.paired.map(|(bytes, _)| pair_columns(self.isa, keys, bytes));
        let has_rows = values.grid.column_stride == 1;
        let paired_values = self.paired.filter(|_| has_rows).map(|(_, cells)| pair_rows(self.isa, values, cells));
        Block { range, keys, values, paired_keys, paired_values }
    }

    /// Takes a panel through those of a block's keys that are among `wanted`.
    fn visit(&self, panel: &Panel<'_>, block: &Block<'a>, wanted: Range<usize>) {
        let (Self { isa, scoring, group, .. }, rows, width) = (self, &panel.rows, panel.max.len());
        let (isa, part) = (*isa, within(wanted, &block.range));
        let keys = &(block.range.start + part.start..block.range.start + part.end);
        if keys.is_empty() {
            return;
        }
        let Some(Masks { bias, flags, hides }) = group.masks(scoring, rows, keys, || panel.least_max()) else { return };
        let transposed = |cells| Grid::rows(keys.len(), width, width).over(cells, 0);
        let (scores, adds_later) = (transposed(self.scores), bias.is_some() && scoring.is_capped());
        if let Some(bias) = bias {
            bias.pack(isa, rows, keys, self.staging, if adds_later { transposed(self.bias) } else { scores });
        }
        if let Some(flags) = flags {
            let staged = Grid::rows(rows.len(), keys.len(), keys.len()).over(self.staging, 0);
            flags.read(isa, rows, keys, staged);
            staged.transposed().pack(isa, self.flags, width);
        }
        let (some, has_bias) =
            (|all: Matrix<'a>, rows| all.block(rows, 0..all.grid.columns), bias.is_some() && !adds_later);
        match block.paired_keys {
            Some(all) => {
                Bf16Microkernel(product(some(all, part.clone()), panel.paired_queries, scores, has_bias)).run(isa)
            }
            None => product(some(block.keys, part.clone()), panel.queries.cells, scores, has_bias).run(isa),
        }
        if hides || scoring.is_capped() {
            vectorized!(isa, |simd| for (line, key) in keys.clone().enumerate() {
                let bias = adds_later.then(|| transposed(self.bias).row(line));
                let flags = flags.map(|_| transposed(self.flags).row(line));
                scoring.adjust(simd, scores.row(line), bias, flags, within(group.band.rows_of(key), rows));
            });
        }
        vectorized!(isa, |simd| panel.absorb(simd, scores));
        // A window may start in the middle of a pair.
        match block.paired_values.filter(|_| part.start.is_multiple_of(2)) {
            Some(all) => {
                let (values, weights) =
                    (some(all, part.start / 2..part.end.div_ceil(2)), pair_rows(isa, scores, self.scores));
                Bf16Microkernel(product(values.transposed(), weights.cells, panel.totals, true)).run(isa);
            }
            None => product(some(block.values, part).transposed(), self.scores, panel.totals, true).run(isa),
        }
    }

    /// Takes a panel through the keys outside its band, where a finite fill leaves them any weight.
    fn visit_outside(&self, panel: &Panel<'_>) {
        let Self { isa, scoring, group, .. } = self;
        let outside = group.band.outside(&panel.rows);
        if outside.iter().all(Range::is_empty) || scoring.ignores_hidden(panel.least_max()) {
            return;
        }
        let reach = vectorized!(*isa, |simd| panel.reach(simd));
        for range in outside.into_iter().flat_map(blocks) {
            // A mild fill, such as -10,000, hides a key only if its score is not huge. Bounding that is cheap.
            let keys = group.keys.block(&range).floats(*isa, self.keys);
            let ceiling = reach * vectorized!(*isa, |simd| largest_size(simd, keys)) + scoring.masking.fill;
            let max = panel.least_max();
            let is_light = |bias: f32| is_outweighed(ceiling + bias, max);
            let is_light = || group.bias.map_or(is_light(0.0), |bias| bias.all(&panel.rows, &range, is_light));
            if scoring.masking.replaces || !is_light() {
                self.visit(panel, &self.block(range.clone()), range);
            }
        }
    }
}

/// The largest absolute value in a matrix.
#[inline(always)]
fn largest_size<S: Simd>(simd: S, matrix: Matrix<'_>) -> f32 {
    let Grid { rows, columns, column_stride, .. } = matrix.grid;
    if column_stride != 1 || columns == 0 {
        let cells =
            (0..rows).flat_map(|row| (0..columns).map(move |column| &matrix.cells[matrix.position(row, column)]));
        return cells.fold(0.0, |most, cell| cell.get().abs().max(most));
    }
    let mut most = splat(simd, 0.0);
    for row in 0..rows {
        let [a, b, c, d] =
            fold(simd, matrix.row(row), 0.0, 0.0, inlined!(|most: S::f32s, x: S::f32s| most.max(x.abs())));
        most = most.max(a.max(b).max(c.max(d)));
    }
    most.reduce_max()
}

/// Describes `out = lhs * panel`, or `out += lhs * panel`, where the panel is as wide as `out`.
fn product<'a>(lhs: Matrix<'a>, panel: Floats<'a>, out: Matrix<'a>, accumulate: bool) -> FloatMicrokernel<'a> {
    FloatMicrokernel { addend: accumulate.then_some(out), ..FloatMicrokernel::new(lhs, panel, out.grid.columns, out) }
}

/// The online softmax of some rows of a group over the keys so far, with one lane for each row.
struct Panel<'a> {
    rows: Range<usize>,
    /// The transposed queries, times the scale.
    queries: Matrix<'a>,
    /// Room for those in pairs, if products are of `bfloat16`.
    paired_queries: Floats<'a>,
    /// The largest score.
    max: Floats<'a>,
    /// The sum of the weights, relative to the largest score.
    sums: Floats<'a>,
    /// The weighted sum of the values, relative to the largest score, with a row for each feature.
    totals: Matrix<'a>,
}

impl<'a> Panel<'a> {
    /// The cells of a panel for each of its lanes.
    fn rows_of_state([head_size, features]: [usize; 2], in_pairs: bool) -> usize {
        head_size + features + 2 + if in_pairs { head_size / 2 } else { 0 }
    }

    fn new(isa: Isa, cells: Floats<'a>, rows: Range<usize>, head_size: usize, features: usize) -> Self {
        let width = rows.len().next_multiple_of(isa.tile_lanes());
        let (queries, cells) = cells.split_at(head_size * width);
        let (totals, cells) = cells.split_at(features * width);
        let [queries, totals] = [(queries, head_size), (totals, features)]
            .map(|(cells, rows)| Grid::rows(rows, width, width).over(cells, 0));
        let (max, sums, paired_queries) = (&cells[..width], &cells[width..2 * width], &cells[2 * width..]);
        Self { rows, queries, paired_queries, max, sums, totals }
    }

    #[inline(always)]
    fn start<S: Simd>(&self, simd: S, scale: f32) {
        map(simd, [self.queries.cells], self.queries.cells, inlined!(|[x]: [S::f32s; 1]| x * scale));
        cells::fill(self.max, f32::NEG_INFINITY);
        cells::fill(self.sums, 0.0);
        cells::fill(self.totals.cells, 0.0);
    }

    /// The least of the rows' largest scores.
    fn least_max(&self) -> f32 {
        self.max[..self.rows.len()].iter().map(Cell::get).fold(f32::INFINITY, f32::min)
    }

    /// The most that a row can score against a key with no feature beyond 1 either way.
    #[inline(always)]
    fn reach<S: Simd>(&self, simd: S) -> f32 {
        let mut most = splat(simd, 0.0);
        for lane in (0..self.max.len()).step_by(S::f32s::LEN) {
            let mut sum = splat(simd, 0.0);
            for row in self.queries.cells.chunks_exact(self.max.len()) {
                sum += load(simd, &row[lane..]).abs();
            }
            most = most.max(sum);
        }
        most.reduce_max()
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
            let correction = weights(simd, before, max);
            let mut sum = load(simd, &self.sums[lane..]) * correction;
            for row in block.chunks_exact(width) {
                let weight = weights(simd, load(simd, &row[lane..]), max);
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
unsafe impl CpuKernel for PanelAttention {
    fn max_threads(&self) -> usize {
        self.groups.count() * self.parts
    }

    fn scratch_per_thread(&self) -> usize {
        self.scratch_parts.iter().sum()
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        let (Self { groups, width, parts, .. }, rows, isa) = (self, self.groups.rows(), context.isa);
        let vectors = rows.div_ceil(*parts).div_ceil(isa.lanes());
        let cycles = (vectors * groups.features().iter().sum::<usize>()).saturating_mul(groups.key_count()) / 2;
        let (threads, run) = (context.thread_count(), (groups.count() * parts).div_ceil(context.thread_count()));
        context.parallel_for(threads * run, cycles, |context, items, thread| {
            for (group, part) in items.filter_map(|item| self.item(item, run, threads)) {
                let panels = even_part(rows.div_ceil(*width), part, *parts);
                let rows = panels.start * width..rows.min(panels.end * width);
                self.attend(isa, groups.get(context, group), rows, context.thread_scratch(thread));
            }
        });
        Ok(())
    }
}
