//! Loops over slices of any length, a vector at a time.

use fearless_simd::prelude::*;

use super::MAX_LANES;
pub use super::partial::{load_some, store_some};
use crate::cells::{Floats, load, store};

#[inline(always)]
pub fn splat<S: Simd>(simd: S, value: f32) -> S::f32s {
    S::f32s::splat(simd, value)
}

/// Sets `to` to a function of the same lanes of each of `from`, any of which may be `to` itself.
#[inline(always)]
pub fn map<S: Simd, const N: usize>(
    simd: S,
    from: [Floats<'_>; N],
    to: Floats<'_>,
    mut function: impl FnMut([S::f32s; N]) -> S::f32s,
) {
    let (lanes, len) = (S::f32s::LEN, to.len());
    assert!(from.iter().all(|from| from.len() >= len));
    let mut arguments = [splat(simd, 0.0); N];
    let mut start = 0;
    while start + lanes <= len {
        for index in 0..N {
            arguments[index] = load(simd, &from[index][..len][start..start + lanes]);
        }
        store::<S>(function(arguments), &to[start..start + lanes]);
        start += lanes;
    }
    let done = len - len % lanes;
    if done < len {
        for index in 0..N {
            arguments[index] = load_some(simd, &from[index][done..len], 0.0);
        }
        store_some::<S>(function(arguments), &to[done..]);
    }
}

/// Folds `values` into four vectors, so that the steps don't wait for each other. `padding` completes the last vector.
#[inline(always)]
pub fn fold<S: Simd>(
    simd: S,
    values: Floats<'_>,
    start: f32,
    padding: f32,
    step: impl Fn(S::f32s, S::f32s) -> S::f32s,
) -> [S::f32s; 4] {
    let lanes = S::f32s::LEN;
    let mut totals = [splat(simd, start); 4];
    let mut groups = values.chunks_exact(4 * lanes);
    for group in &mut groups {
        for (index, total) in totals.iter_mut().enumerate() {
            *total = step(*total, load(simd, &group[index * lanes..]));
        }
    }
    for rest in groups.remainder().chunks(lanes) {
        totals[0] = step(totals[0], load_some(simd, rest, padding));
    }
    totals
}

/// The sum of all the lanes of a [`fold`].
#[inline(always)]
pub fn total<S: Simd>([a, b, c, d]: [S::f32s; 4]) -> f32 {
    ((a + b) + (c + d)).reduce_sum()
}

/// The larger of each pair of lanes, or NaN if either is NaN.
#[inline(always)]
pub fn max_or_nan<S: Simd>(a: S::f32s, b: S::f32s) -> S::f32s {
    (a.simd_gt(b) | a.is_nan()).select(a, b)
}

/// Whether `max` and `min` pass on a NaN in their second argument. The instructions do, but the portable code drops it.
#[inline(always)]
fn passes_nan<S: Simd>(_simd: S) -> bool {
    #[cfg(target_arch = "aarch64")]
    return _simd.level().as_neon().is_some();
    #[cfg(not(target_arch = "aarch64"))]
    cfg!(target_arch = "x86_64")
}

/// `x` raised to `low`. NaN stays NaN.
#[inline(always)]
pub fn at_least<S: Simd>(simd: S, x: S::f32s, low: f32) -> S::f32s {
    let low = splat(simd, low);
    if passes_nan(simd) { low.max(x) } else { x.simd_lt(low).select(low, x) }
}

/// `x` lowered to `high`. NaN stays NaN.
#[inline(always)]
pub fn at_most<S: Simd>(simd: S, x: S::f32s, high: f32) -> S::f32s {
    let high = splat(simd, high);
    if passes_nan(simd) { high.min(x) } else { x.simd_gt(high).select(high, x) }
}

/// `x` raised to `low` and then lowered to `high`.
#[inline(always)]
pub fn clamp<S: Simd>(simd: S, x: S::f32s, low: f32, high: f32) -> S::f32s {
    at_most(simd, at_least(simd, x, low), high)
}

/// Interleaves the elements of `vectors`, whose number is a power of two. If they make a square, that transposes it.
#[inline(always)]
pub fn shuffle<S: Simd, V: SimdBase<S>>(vectors: &mut [V]) {
    let (half, mut before) = (vectors.len() / 2, [vectors[0]; MAX_LANES]);
    // Each round is a perfect shuffle, which rotates the bits of an element's index by one.
    for _ in 0..vectors.len().ilog2() {
        before[..vectors.len()].copy_from_slice(vectors);
        for pair in 0..half {
            (vectors[2 * pair], vectors[2 * pair + 1]) = before[pair].interleave(before[pair + half]);
        }
    }
}
