//! Attention for a few queries, as when a token is decoded. Its time goes into reading the keys and values.
//!
//! A task takes all the rows of a group through some of its keys, a block at a time, with an online softmax and one lane
//! for each key. Where whole groups would not keep the threads evenly busy, their keys are split and the results merged,
//! as in flash-decoding.

use std::ops::Range;

use fearless_simd::prelude::*;
use tenstow_core::{DType, Result};

use super::groups::{Group, Groups, Masks};
use super::kv_rows::{KvRows, scale_of};
use super::row_tiles;
use super::scoring::{Band, Scoring, weights, within};
use crate::cells::{self, ByteCells, Floats, load, store};
use crate::context::{Context, Cpu, CpuKernel};
use crate::simd::lanes::{map, splat};
use crate::simd::{Isa, MAX_LANES, inlined, vectorized};
use crate::threads::even_part;
use crate::view::{Grid, Matrix, UntypedMatrix};

/// The most keys in a block, and the fewest in a part of a group.
const KEY_BLOCK: usize = 64;
/// With this many tasks for each thread, one more or less does not matter.
const PLENTY_OF_TASKS: usize = 8;

pub struct DecodingAttention {
    scoring: Scoring,
    groups: Groups,
    /// The features of a key and of a value, rounded up to whole vectors.
    padded: [usize; 2],
    /// The most parts into which the keys of a group are split.
    most_parts: usize,
    /// The bytes in each part of a [`Task`]'s scratch.
    scratch_parts: [usize; 7],
    /// How many [`Softmax`]es each thread's scratch has room for after that.
    slots: usize,
}

impl DecodingAttention {
    pub fn new(cpu: &Cpu, scoring: Scoring, groups: Groups) -> Self {
        let (threads, count, rows) = (cpu.thread_count, groups.count(), groups.rows());
        let is_even =
            |parts: &usize| (count * parts).is_multiple_of(threads) || count * parts >= PLENTY_OF_TASKS * threads;
        let most_parts = (1..threads).find(is_even).unwrap_or(threads);
        let (features, adjacent) = (groups.features(), groups.have_adjacent_features());
        let padded = features.map(|features| features.max(1).next_multiple_of(cpu.isa.lanes()));
        let [keys, values] = [0, 1].map(|of| if adjacent[of] && padded[of] == features[of] { 0 } else { padded[of] });
        let [bias, flags] = [groups.has_bias(), scoring.masking.flags].map(|is_there| if is_there { rows } else { 0 });
        let [scores, keys, values, bias, flags, scales] = [rows, keys, values, bias, flags, 2].map(|n| n * KEY_BLOCK);
        let scratch_parts = [rows * padded[0], scores, keys, values, bias, flags, scales].map(aligned_bytes);
        let slots = if most_parts > 1 { (count * most_parts).div_ceil(threads) } else { 1 };
        Self { scoring, groups, padded, most_parts, scratch_parts, slots }
    }

    /// The keys through which all of a group's rows go. A mild fill hides a key only if its score turns out small.
    fn keys_of(&self, band: &Band) -> Range<usize> {
        if self.scoring.masking.ceiling().is_some() { band.keys_of(&(0..self.groups.rows())) } else { 0..band.length }
    }

    fn slot_bytes(&self) -> usize {
        aligned_bytes(self.groups.rows() * (self.padded[1] + Softmax::EXTRA_COLUMNS))
    }

    /// The softmax in one of the slots, which are dealt out to the threads' scratch in turn.
    fn softmax<'a>(&self, context: &Context<'a>, slot: usize) -> Softmax<'a> {
        let (threads, start) = (context.thread_count(), self.scratch_parts.iter().sum::<usize>());
        let bytes =
            context.thread_scratch(slot % threads).part(start + slot / threads * self.slot_bytes(), self.slot_bytes());
        Softmax::new(bytes.of(), self.groups.rows(), self.padded[1])
    }

    /// Starts a task in a thread's scratch.
    fn task<'a>(&'a self, context: &Context<'a>, group: &'a Group<'a>, thread: usize) -> Task<'a> {
        let (isa, rows, [head_size, _]) = (context.isa, self.groups.rows(), self.groups.features());
        let parts = context.thread_scratch(thread).split(self.scratch_parts);
        let ([queries, scores, _, _, bias, flags, scales], widened) = (parts.map(ByteCells::of), [parts[2], parts[3]]);
        // The features that only fill up a vector are zeros, on both sides of each product.
        [queries, widened[0].of(), widened[1].of()].into_iter().for_each(|cells| cells::fill(cells, 0.0));
        let queries = Grid::rows(rows, self.padded[0], self.padded[0]).over(queries, 0);
        group.queries.read(isa, &(0..rows), &(0..head_size), queries.block(0..rows, 0..head_size));
        vectorized!(isa, |simd| multiply(simd, queries.cells, self.scoring.scale));
        Task { isa, kernel: self, group, queries, scores, widened, bias, flags, scales }
    }

    /// Writes a group's output from its softmax over [`Self::keys_of`].
    fn finish(&self, context: &Context<'_>, group: &Group<'_>, softmax: &Softmax<'_>, thread: usize) {
        let (rows, [_, features]) = (0..self.groups.rows(), self.groups.features());
        if self.keys_of(&group.band).len() < group.band.length && !self.scoring.ignores_hidden(softmax.least_max()) {
            let task = self.task(context, group, thread);
            group.band.outside(&rows).into_iter().for_each(|keys| task.attend(softmax, keys));
        }
        vectorized!(context.isa, |simd| softmax.finish(simd, self.scoring.zero_nan_rows || group.band.length == 0));
        group.out.write(context.isa, &rows, softmax.totals.block(rows.clone(), 0..features));
    }
}

/// The bytes of so many floats, in whole cache lines.
fn aligned_bytes(floats: usize) -> usize {
    floats.next_multiple_of(MAX_LANES) * size_of::<f32>()
}

#[inline(always)]
fn multiply<S: Simd>(simd: S, cells: Floats<'_>, factor: f32) {
    map(simd, [cells], cells, inlined!(|[x]: [S::f32s; 1]| x * factor));
}

/// A group, and the scratch through which its blocks pass.
struct Task<'a> {
    isa: Isa,
    kernel: &'a DecodingAttention,
    group: &'a Group<'a>,
    /// The queries, times the scale.
    queries: Matrix<'a>,
    scores: Floats<'a>,
    /// Room for a block of keys and one of values, or none if their rows are whole vectors of adjacent features.
    widened: [ByteCells<'a>; 2],
    bias: Floats<'a>,
    flags: Floats<'a>,
    /// The scales of a block of `int8` keys, and then of values.
    scales: Floats<'a>,
}

impl<'a> Task<'a> {
    /// Takes the group's rows through some keys.
    fn attend(&self, softmax: &Softmax<'_>, range: Range<usize>) {
        let (Self { isa, group, kernel, .. }, rows) = (self, &(0..self.queries.grid.rows));
        let block_at = |first: usize| first.min(range.end)..range.end.min(first + KEY_BLOCK);
        for keys in range.clone().step_by(KEY_BLOCK).map(block_at) {
            let Some(masks) = group.masks(&kernel.scoring, rows, &keys, || softmax.least_max()) else { continue };
            let (block_keys, values) = (self.readable(group.keys.block(&keys), 0), group.values.block(&keys));
            let scores = self.lines(self.scores, keys.len().next_multiple_of(isa.lanes()));
            row_tiles::score(*isa, self.queries, block_keys, scores, values);
            let values = self.readable(values, 1);
            let scales = [self.scales_of(block_keys, 0), self.scales_of(values, 1)];
            masks.bias.inspect(|bias| bias.read(*isa, rows, &keys, self.lines(self.bias, keys.len())));
            masks.flags.inspect(|flags| flags.read(*isa, rows, &keys, self.lines(self.flags, keys.len())));
            vectorized!(*isa, |simd| self.make_factors(simd, softmax, scores, &keys, &masks, scales));
            row_tiles::weigh(*isa, scores, values, softmax.totals, group.keys.block(&block_at(keys.end)));
        }
    }

    /// Scratch with a line for each row and a column for each key of a block.
    #[inline(always)]
    fn lines(&self, cells: Floats<'a>, columns: usize) -> Matrix<'a> {
        Grid::rows(self.queries.grid.rows, columns, KEY_BLOCK).over(cells, 0)
    }

    /// A block of keys (0) or of values (1) whose rows are whole vectors of adjacent features.
    fn readable(&self, rows: KvRows<'a>, side: usize) -> KvRows<'a> {
        let (bytes, Grid { rows: count, columns, .. }) = (self.widened[side], rows.matrix.grid);
        if bytes.len() == 0 {
            return rows;
        }
        let grid = Grid::rows(count, self.kernel.padded[side], self.kernel.padded[side]);
        rows.widen(self.isa, Grid { columns, ..grid }.over(bytes.of(), 0));
        KvRows { dtype: DType::F32, matrix: UntypedMatrix { bytes, grid, offset: 0 } }
    }

    /// The scales of a block of keys (0) or of values (1), if it has any.
    fn scales_of(&self, rows: KvRows<'_>, side: usize) -> Option<Floats<'a>> {
        (rows.dtype == DType::I8).then(|| {
            let (scales, rows) = (&self.scales[side * KEY_BLOCK..][..rows.matrix.grid.rows], rows.matrix.of());
            scales.iter().enumerate().for_each(|(row, scale)| scale.set(scale_of(rows, row)));
            scales
        })
    }

    /// Turns the products of a block into the factors of its values.
    #[inline(always)]
    fn make_factors<S: Simd>(
        &self,
        simd: S,
        softmax: &Softmax<'_>,
        scores: Matrix<'_>,
        keys: &Range<usize>,
        masks: &Masks<'_>,
        [key_scales, value_scales]: [Option<Floats<'_>>; 2],
    ) {
        let scoring = &self.kernel.scoring;
        let scale = inlined!(|line: Floats<'_>, scales: Option<Floats<'_>>| if let Some(scales) = scales {
            map(simd, [line, scales], &line[..keys.len()], inlined!(|[x, scale]: [S::f32s; 2]| x * scale));
        });
        for row in 0..scores.grid.rows {
            let line = scores.row(row);
            scale(line, key_scales);
            if masks.hides || masks.bias.is_some() || scoring.is_capped() {
                let bias = masks.bias.map(|_| self.lines(self.bias, line.len()).row(row));
                let flags = masks.flags.map(|_| self.lines(self.flags, line.len()).row(row));
                scoring.adjust(simd, line, bias, flags, within(self.group.band.keys_of(&(row..row + 1)), keys));
            }
            cells::fill(&line[keys.len()..], f32::NEG_INFINITY);
            softmax.absorb(simd, row, line);
            scale(line, value_scales);
        }
    }
}

/// The online softmax of a group's rows over the keys so far.
struct Softmax<'a> {
    /// The weighted sums of the values, relative to the largest score.
    totals: Matrix<'a>,
    /// For each row, a vector whose lanes add up to the sum of the weights, relative to the largest score.
    sums: Matrix<'a>,
    /// The largest score of each row.
    max: Floats<'a>,
}

impl<'a> Softmax<'a> {
    /// The floats that a row has besides its totals.
    const EXTRA_COLUMNS: usize = MAX_LANES + 1;

    fn new(cells: Floats<'a>, rows: usize, features: usize) -> Self {
        let (totals, cells) = cells.split_at(rows * features);
        let (sums, cells) = cells.split_at(rows * MAX_LANES);
        let dense = |cells, columns| Grid::rows(rows, columns, columns).over(cells, 0);
        Self { totals: dense(totals, features), sums: dense(sums, MAX_LANES), max: &cells[..rows] }
    }

    fn start(&self) {
        cells::fill(self.totals.cells, 0.0);
        cells::fill(self.sums.cells, 0.0);
        cells::fill(self.max, f32::NEG_INFINITY);
    }

    fn least_max(&self) -> f32 {
        self.max.iter().fold(f32::INFINITY, |least, max| least.min(max.get()))
    }

    /// Rescales a row if `score` is its largest so far, and returns the largest.
    #[inline(always)]
    fn raise<S: Simd>(&self, simd: S, row: usize, score: f32) -> S::f32s {
        let before = self.max[row].get();
        if score > before {
            let correction = weights(simd, splat(simd, before), splat(simd, score)).as_slice()[0];
            multiply(simd, self.totals.row(row), correction);
            multiply(simd, self.sums.row(row), correction);
            self.max[row].set(score);
        }
        splat(simd, self.max[row].get())
    }

    /// Turns a row's scores, which are whole vectors, into weights.
    #[inline(always)]
    fn absorb<S: Simd>(&self, simd: S, row: usize, scores: Floats<'_>) {
        let mut max = splat(simd, f32::NEG_INFINITY);
        for vector in scores.chunks_exact(S::f32s::LEN) {
            max = max.max(load(simd, vector));
        }
        let max = self.raise(simd, row, max.reduce_max());
        let mut sum = load(simd, self.sums.row(row));
        for vector in scores.chunks_exact(S::f32s::LEN) {
            let weight = weights(simd, load(simd, vector), max);
            store::<S>(weight, vector);
            sum += weight;
        }
        store::<S>(sum, self.sums.row(row));
    }

    /// Adds the softmax over some other keys.
    #[inline(always)]
    fn merge<S: Simd>(&self, simd: S, other: &Self) {
        for (row, max) in other.max.iter().enumerate() {
            let factor = weights(simd, splat(simd, max.get()), self.raise(simd, row, max.get()));
            for (to, from) in [(self.totals, other.totals), (self.sums, other.sums)] {
                map(
                    simd,
                    [from.row(row), to.row(row)],
                    to.row(row),
                    inlined!(|[x, sum]: [S::f32s; 2]| x.mul_add(factor, sum)),
                );
            }
        }
    }

    /// Turns the totals into the output.
    #[inline(always)]
    fn finish<S: Simd>(&self, simd: S, zero_nan_rows: bool) {
        for row in 0..self.max.len() {
            match load(simd, self.sums.row(row)).reduce_sum() {
                sum if sum > 0.0 => multiply(simd, self.totals.row(row), 1.0 / sum),
                _ => cells::fill(self.totals.row(row), if zero_nan_rows { 0.0 } else { f32::NAN }),
            }
        }
    }
}

// SAFETY: a task writes its thread's part of the scratch, and one slot: that of its thread, or with split keys that of its
// part. A group's slots are merged after those tasks, and its output written, by a single task.
#[allow(unsafe_code)]
unsafe impl CpuKernel for DecodingAttention {
    fn scratch_per_thread(&self) -> usize {
        self.scratch_parts.iter().sum::<usize>() + self.slots * self.slot_bytes()
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        let (count, rows) = (self.groups.count(), self.groups.rows());
        let longest = (0..count).map(|index| self.keys_of(&self.groups.band(context, index)).len()).max().unwrap_or(0);
        let parts = self.most_parts.min(longest / KEY_BLOCK).max(1);
        let cycles_per_key = (rows + 4) * (self.padded[0] + self.padded[1]) / context.isa.lanes();
        context.parallel_for(
            count * parts,
            cycles_per_key.saturating_mul(longest / parts + 8),
            |context, items, thread| {
                for item in items {
                    let group = &self.groups.get(context, item / parts);
                    let (keys, softmax) =
                        (self.keys_of(&group.band), self.softmax(context, if parts > 1 { item } else { thread }));
                    let part = even_part(keys.len(), item % parts, parts);
                    softmax.start();
                    self.task(context, group, thread).attend(&softmax, keys.start + part.start..keys.start + part.end);
                    if parts == 1 {
                        self.finish(context, group, &softmax, thread);
                    }
                }
            },
        );
        context.parallel_for(
            if parts > 1 { count } else { 0 },
            parts * rows * self.padded[1],
            |context, groups, thread| {
                for index in groups {
                    let softmax = self.softmax(context, index * parts);
                    for other in (1..parts).map(|part| self.softmax(context, index * parts + part)) {
                        vectorized!(context.isa, |simd| softmax.merge(simd, &other));
                    }
                    self.finish(context, &self.groups.get(context, index), &softmax, thread);
                }
            },
        );
        Ok(())
    }
}
