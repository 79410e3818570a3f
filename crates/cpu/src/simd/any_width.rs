//! Partial vectors and loops over slices, for elements of four or eight bytes.

use std::cell::Cell;

use bytemuck::Pod;
use fearless_simd::prelude::*;

use super::lanes::{load_some, splat, store_some};
use crate::cells::ByteCells;

/// [`load_some`] for any such elements, with zeros for padding.
#[inline(always)]
pub fn load_some_as<S: Simd, V: SimdBase<S, ByteVector = S::u8s, Element: Pod>>(
    simd: S,
    from: &[Cell<V::Element>],
) -> V {
    load_some(simd, ByteCells::of_cells(from).of(), 0.0).bitcast()
}

/// [`store_some`] for any such elements.
#[inline(always)]
pub fn store_some_as<S: Simd, V: SimdBase<S, ByteVector = S::u8s, Element: Pod>>(
    _: S,
    vector: V,
    to: &[Cell<V::Element>],
) {
    store_some::<S>(vector.bitcast(), ByteCells::of_cells(to).of());
}

/// [`map`](super::lanes::map) for any such elements. It has one copy of `function`, and so suits a long one.
#[inline(always)]
pub fn map_as<S: Simd, V: SimdBase<S, ByteVector = S::u8s, Element: Pod>, const N: usize>(
    simd: S,
    from: [&[Cell<V::Element>]; N],
    to: &[Cell<V::Element>],
    function: impl Fn([V; N]) -> V,
) {
    let (mut arguments, mut start, len) = ([splat(simd, 0.0).bitcast(); N], 0, to.len());
    while start < len {
        for index in 0..N {
            arguments[index] = load_some_as(simd, &from[index][..len][start..]);
        }
        store_some_as(simd, function(arguments), &to[start..]);
        start += V::LEN;
    }
}
