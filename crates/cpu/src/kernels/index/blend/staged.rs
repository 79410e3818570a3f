//! Blends along an axis whose rows are short, from a copy in scratch in which a small vector holds a whole row.

use fearless_simd::f32x8;
use fearless_simd::prelude::*;

use super::taps::Taps;
use crate::cells::{Floats, load_as, store_as};

/// The columns in a vector.
pub const COLUMNS: usize = 8;

/// Blends the dense rows of `table` into `count` dense rows of `to`. Rows are as long as the stride of the taps' axis,
/// and both slices have [`COLUMNS`] to spare. The taps of the first result start at `starts`, and those of each other
/// `advance` further on.
#[inline(always)]
pub fn blend_staged<S: Simd>(
    simd: S,
    taps: Taps<'_>,
    [starts, advance]: [[usize; 2]; 2],
    table: Floats<'_>,
    count: usize,
    to: Floats<'_>,
) {
    let width = taps.axis.stride;
    macro_rules! with_taps {
        ($taps:expr, $vectors:expr) => {
            for row in 0..count {
                let starts = [starts[0] + row * advance[0], starts[1] + row * advance[1]];
                // What spills over the end of a row is overwritten by the next.
                for column in (0..$vectors).map(|vector| vector * COLUMNS) {
                    let mut sum = f32x8::splat(simd, 0.0);
                    for tap in 0..$taps {
                        if let Some(term) = taps.get(starts, tap) {
                            sum = load_as::<S, f32x8<S>>(simd, &table[term.at + column..]).mul_add(term.weight, sum);
                        }
                    }
                    store_as(sum, &to[row * width + column..]);
                }
            }
        };
    }
    match (taps.axis.taps, width.div_ceil(COLUMNS)) {
        (1, 1) => with_taps!(1, 1),
        (2, 1) => with_taps!(2, 1),
        (taps, vectors) => with_taps!(taps, vectors),
    }
}
