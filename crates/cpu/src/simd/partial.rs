//! Loads and stores of less than a vector, with masks where the instruction set has them.

#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

#[cfg(target_arch = "x86_64")]
use fearless_simd::Level;
use fearless_simd::prelude::*;

use super::MAX_LANES;
use crate::cells::{Floats, as_cells, load, store};

/// Loads up to one vector from the start of `from`, with `padding` in the lanes that it doesn't reach.
#[inline(always)]
pub fn load_some<S: Simd>(simd: S, from: Floats<'_>, padding: f32) -> S::f32s {
    if from.len() >= S::f32s::LEN {
        return load(simd, from);
    }
    let mut lanes = [padding; MAX_LANES];
    match simd.level() {
        // A masked load from no page at all is slow.
        _ if from.is_empty() => {}
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the token proves the feature, the mask covers only `from`, and `lanes` holds any vector.
        Level::Avx512(_) => unsafe {
            let vector = _mm512_mask_loadu_ps(_mm512_set1_ps(padding), (1 << from.len()) - 1, from.as_ptr().cast());
            _mm512_storeu_ps(lanes.as_mut_ptr(), vector);
        },
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the token proves the feature, the mask covers only `from`, and `lanes` holds any vector.
        Level::Avx2(simd) => unsafe {
            let mask = first_lanes(simd, from.len());
            let vector = _mm256_maskload_ps(from.as_ptr().cast(), mask);
            let vector = _mm256_blendv_ps(_mm256_set1_ps(padding), vector, _mm256_castsi256_ps(mask));
            _mm256_storeu_ps(lanes.as_mut_ptr(), vector);
        },
        _ => {
            for (index, lane) in lanes[..S::f32s::LEN].iter_mut().enumerate() {
                *lane = from.get(index).map_or(padding, |cell| cell.get());
            }
        }
    }
    load(simd, as_cells(&mut lanes))
}

/// Stores as many lanes as `to` has room for.
#[inline(always)]
pub fn store_some<S: Simd>(vector: S::f32s, to: Floats<'_>) {
    if to.len() >= S::f32s::LEN {
        return store::<S>(vector, to);
    }
    let lanes = vector.as_slice();
    match vector.token().level() {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the token proves the feature and the length of `lanes`. The mask covers only `to`, which is cells.
        Level::Avx512(_) => unsafe {
            _mm512_mask_storeu_ps(to.as_ptr().cast_mut().cast(), (1 << to.len()) - 1, _mm512_loadu_ps(lanes.as_ptr()));
        },
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the token proves the feature and the length of `lanes`. The mask covers only `to`, which is cells.
        Level::Avx2(simd) => unsafe {
            let mask = first_lanes(simd, to.len());
            _mm256_maskstore_ps(to.as_ptr().cast_mut().cast(), mask, _mm256_loadu_ps(lanes.as_ptr()));
        },
        _ => {
            for (index, &lane) in lanes.iter().enumerate() {
                to.get(index).inspect(|cell| cell.set(lane));
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn first_lanes(_: fearless_simd::Avx2, count: usize) -> __m256i {
    // SAFETY: the token proves the feature.
    unsafe { _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::{Isa, vectorized};

    #[inline(always)]
    fn copy_some<S: Simd>(simd: S, from: Floats<'_>, to: Floats<'_>) {
        store_some::<S>(load_some(simd, from, -1.0), to);
    }

    #[test]
    fn only_the_given_cells_are_read_and_written() {
        for isa in Isa::available() {
            for (read, written) in (0..=isa.lanes()).flat_map(|read| (0..=isa.lanes()).map(move |each| (read, each))) {
                let (mut from, mut to): ([f32; 20], _) = (std::array::from_fn(|index| index as f32), [99.0; 20]);
                vectorized!(isa, |simd| copy_some(simd, &as_cells(&mut from)[..read], &as_cells(&mut to)[..written]));
                let loaded = |index: usize| if index < read { index as f32 } else { -1.0 };
                assert_eq!(to, std::array::from_fn(|index| if index < written { loaded(index) } else { 99.0 }));
            }
        }
    }
}
