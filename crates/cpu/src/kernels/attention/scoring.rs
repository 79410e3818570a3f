//! Which keys a query sees, and what happens to a score between the product and the softmax.

use std::ops::Range;

use fearless_simd::prelude::*;
use tenstow_core::primitive::Masking;

use crate::cells::{Floats, load, store};
use crate::simd::lanes::splat;
use crate::simd::math::{exp_above, tanh};

/// The natural logarithm of the smallest weight of a key that is not taken as zero. A smaller one times an ordinary
/// value could be subnormal, which is [slow](crate::elementwise::subnormals).
const LOG_MIN_WEIGHT: f32 = -80.0;

/// The settings of [`Primitive::Attention`](tenstow_core::primitive::Primitive::Attention).
#[derive(Clone, Copy)]
pub struct Scoring {
    pub scale: f32,
    pub zero_nan_rows: bool,
    pub softcap: f32,
    pub masking: Masking,
}

impl Scoring {
    pub(super) fn is_capped(&self) -> bool {
        self.softcap > 0.0
    }

    /// Whether no hidden key has weight beside a score of `max`, whatever its own score.
    pub(super) fn ignores_hidden(&self, max: f32) -> bool {
        self.masking.ceiling().is_some_and(|ceiling| is_outweighed(ceiling, max))
    }

    /// Caps a line of scores, adds its bias, and hides those that are outside `visible` or have a flag of zero. The line
    /// may run along the keys or along the queries, and is whole vectors long.
    #[inline(always)]
    pub(super) fn adjust<S: Simd>(
        &self,
        simd: S,
        scores: Floats<'_>,
        bias: Option<Floats<'_>>,
        flags: Option<Floats<'_>>,
        visible: Range<usize>,
    ) {
        let (lanes, fill) = (S::f32s::LEN, splat(simd, self.masking.fill));
        let mut places = S::f32s::from_fn(simd, |lane| lane as f32);
        for (index, cells) in scores.chunks_exact(lanes).enumerate() {
            let mut score = load(simd, cells);
            if self.is_capped() {
                score = tanh(simd, score / self.softcap) * self.softcap;
            }
            if let Some(bias) = bias {
                score += load(simd, &bias[index * lanes..]);
            }
            let mut is_seen = places.simd_ge(visible.start as u32 as f32) & places.simd_lt(visible.end as u32 as f32);
            if let Some(flags) = flags {
                is_seen &= load(simd, &flags[index * lanes..]).simd_gt(0.0);
            }
            store::<S>(is_seen.select(score, if self.masking.replaces { fill } else { score + fill }), cells);
            places += lanes as f32;
        }
    }
}

/// Whether scores up to `ceiling` have no weight beside one of `max`.
pub fn is_outweighed(ceiling: f32, max: f32) -> bool {
    ceiling == f32::NEG_INFINITY || ceiling - max < LOG_MIN_WEIGHT
}

/// The weights of scores, relative to the largest ones.
#[inline(always)]
pub fn weights<S: Simd>(simd: S, scores: S::f32s, max: S::f32s) -> S::f32s {
    // While every key is masked, subtracting the largest score would give NaN.
    let base = max.simd_eq(f32::NEG_INFINITY).select(splat(simd, 0.0), max);
    exp_above(simd, scores - base, LOG_MIN_WEIGHT)
}

/// The keys that each row of a group sees. Row `r` belongs to query `r / heads`.
#[derive(Clone, Copy)]
pub struct Band {
    /// Query `i` sees the keys from `i + start` to just before `i + end`.
    start: isize,
    end: isize,
    heads: usize,
    /// The number of keys that exist.
    pub length: usize,
}

impl Band {
    /// The band of `queries` queries, of which the first is at position `offset` among `length` keys.
    pub fn new(masking: &Masking, offset: i64, queries: usize, heads: usize, length: usize) -> Self {
        let (lowest, highest, offset) = (-(queries as i128), length as i128, i128::from(offset));
        let start = masking.before.map_or(lowest, |before| offset - before as i128);
        let end = masking.after.map_or(highest, |after| offset + after as i128 + 1);
        let [start, end] = [start, end].map(|bound| bound.clamp(lowest, highest) as isize);
        Self { start, end, heads, length }
    }

    #[inline]
    fn key(&self, row: usize, distance: isize) -> usize {
        (row / self.heads).saturating_add_signed(distance).min(self.length)
    }

    /// The keys that any of these rows sees. There is at least one row.
    #[inline]
    pub fn keys_of(&self, rows: &Range<usize>) -> Range<usize> {
        self.key(rows.start, self.start)..self.key(rows.end - 1, self.end)
    }

    /// The keys that none of these rows sees.
    pub fn outside(&self, rows: &Range<usize>) -> [Range<usize>; 2] {
        let seen = self.keys_of(rows);
        [0..seen.start, seen.end..self.length]
    }

    /// Whether each of these rows sees each of these keys.
    pub fn covers(&self, rows: &Range<usize>, keys: &Range<usize>) -> bool {
        self.key(rows.end - 1, self.start) <= keys.start && keys.end <= self.key(rows.start, self.end)
    }

    /// The rows that see a key.
    #[inline(always)]
    pub fn rows_of(&self, key: usize) -> Range<usize> {
        let row = |distance: isize| (key + 1).saturating_add_signed(-distance).saturating_mul(self.heads);
        row(self.end)..row(self.start)
    }
}

/// The part of `range` that lies in `frame`, counted from the start of `frame`.
#[inline(always)]
pub fn within(range: Range<usize>, frame: &Range<usize>) -> Range<usize> {
    let place = |index: usize| index.min(frame.end).saturating_sub(frame.start);
    place(range.start)..place(range.end)
}
