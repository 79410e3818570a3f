//! Moves between vectors and bytes, which `fearless_simd` has no operations for.

#![allow(unsafe_code)]

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::cell::Cell;

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use fearless_simd::Level;
use fearless_simd::prelude::*;

use super::{MAX_LANES, Native};
use crate::cells::{self, as_cells};

/// Loads up to a vector's count of bytes, one to a lane. The lanes that `from` doesn't reach are zero.
#[inline(always)]
pub fn load_some_bytes<S: Native>(simd: S, from: &[Cell<u8>]) -> S::i32s {
    if from.len() >= S::i32s::LEN {
        return simd.load_bytes(from);
    }
    let mut bytes = [0; MAX_LANES];
    match simd.level() {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the token proves the feature, the mask covers only `from`, and `bytes` holds the vector.
        Level::Avx512(_) => unsafe {
            _mm_storeu_si128(
                bytes.as_mut_ptr().cast(),
                _mm_maskz_loadu_epi8((1 << from.len()) - 1, from.as_ptr().cast()),
            );
        },
        _ => bytes.iter_mut().zip(from).for_each(|(byte, cell)| *byte = cell.get()),
    }
    simd.load_bytes(as_cells(&mut bytes))
}

/// Stores the lowest byte of as many lanes as `to` has room for.
#[inline(always)]
pub fn store_low_bytes<S: Simd>(vector: S::f32s, to: &[Cell<u8>]) {
    let (lanes, count, mut bytes) = (vector.as_slice(), S::f32s::LEN, [0u8; MAX_LANES]);
    match vector.token().level() {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the token proves the feature and the length of `lanes`. The mask covers only `to`, which is cells.
        Level::Avx512(_) => unsafe {
            let narrowed = _mm512_cvtepi32_epi8(_mm512_loadu_si512(lanes.as_ptr().cast()));
            if to.len() < count {
                return _mm_mask_storeu_epi8(to.as_ptr().cast_mut().cast(), (1 << to.len()) - 1, narrowed);
            }
            _mm_storeu_si128(bytes.as_mut_ptr().cast(), narrowed);
        },
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the token proves the feature and the length of `lanes`, and `bytes` holds half a vector.
        Level::Avx2(_) => unsafe {
            let quads = _mm256_shuffle_epi8(_mm256_loadu_si256(lanes.as_ptr().cast()), _mm256_set1_epi32(0x0C08_0400));
            let joined = _mm_unpacklo_epi32(_mm256_castsi256_si128(quads), _mm256_extracti128_si256::<1>(quads));
            _mm_storeu_si128(bytes.as_mut_ptr().cast(), joined);
        },
        #[cfg(target_arch = "aarch64")]
        // SAFETY: the token proves the feature and the length of `lanes`, and `bytes` holds a vector.
        Level::Neon(_) => unsafe {
            let lowest = vreinterpretq_u8_u32(vdupq_n_u32(0x0C08_0400));
            vst1q_u8(bytes.as_mut_ptr(), vqtbl1q_u8(vld1q_u8(lanes.as_ptr().cast()), lowest));
        },
        _ => bytes.iter_mut().zip(lanes).for_each(|(byte, lane)| *byte = lane.to_bits() as u8),
    }
    if to.len() >= count {
        cells::copy(&as_cells(&mut bytes)[..count], &to[..count]);
    } else {
        to.iter().zip(bytes).for_each(|(cell, byte)| cell.set(byte));
    }
}

/// The sum of unsigned bytes, each with the bits of `flip` flipped. It wraps.
#[inline(always)]
pub fn sum_bytes<S: Native>(simd: S, bytes: &[Cell<u8>], flip: u8) -> i32 {
    let (vectors, mut sums) = (bytes.chunks_exact(S::u8s::LEN), S::i32s::splat(simd, 0));
    let rest: i32 = vectors.remainder().iter().map(|byte| i32::from(byte.get() ^ flip)).sum();
    for vector in vectors {
        let vector = cells::load_as::<S, S::u8s>(simd, vector) ^ flip;
        sums = simd.dot(sums, vector.bitcast(), S::i32s::splat(simd, 0x0101_0101));
    }
    sums.reduce_sum().wrapping_add(rest)
}

/// Sets each of `to` to the entry of `table` that the same byte of `from` names. The two may be the same cells.
#[inline(always)]
pub fn look_up<S: Simd>(simd: S, table: &[u8; 256], from: &[Cell<u8>], to: &[Cell<u8>]) {
    assert_eq!(from.len(), to.len());
    let done = match simd.level() {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the token proves the features, each quarter of the table is a vector, and the masks cover only the
        // chunks, which are cells.
        Level::Avx512(_) => unsafe {
            let at = table.as_ptr().cast::<__m512i>();
            let (a, b) = (at.read_unaligned(), at.add(1).read_unaligned());
            let (c, d) = (at.add(2).read_unaligned(), at.add(3).read_unaligned());
            for (from, to) in from.chunks(64).zip(to.chunks(64)) {
                let mask = u64::MAX >> (64 - from.len());
                let indices = _mm512_maskz_loadu_epi8(mask, from.as_ptr().cast());
                let (low, high) = (_mm512_permutex2var_epi8(a, indices, b), _mm512_permutex2var_epi8(c, indices, d));
                let entries = _mm512_mask_blend_epi8(_mm512_movepi8_mask(indices), low, high);
                _mm512_mask_storeu_epi8(to.as_ptr().cast_mut().cast(), mask, entries);
            }
            to.len()
        },
        #[cfg(target_arch = "aarch64")]
        // SAFETY: the token proves the feature, each quarter of the table is four vectors, and each chunk is a vector
        // of cells.
        Level::Neon(_) => unsafe {
            let quarters = [0, 64, 128, 192].map(|first| (first as u8, vld1q_u8_x4(table.as_ptr().add(first))));
            for (from, to) in from.chunks_exact(16).zip(to.chunks_exact(16)) {
                let (indices, mut entries) = (vld1q_u8(from.as_ptr().cast()), vdupq_n_u8(0));
                for (first, quarter) in quarters {
                    entries = vqtbx4q_u8(entries, quarter, vsubq_u8(indices, vdupq_n_u8(first)));
                }
                vst1q_u8(to.as_ptr().cast_mut().cast(), entries);
            }
            to.len() / 16 * 16
        },
        _ => 0,
    };
    for (from, to) in from[done..].iter().zip(&to[done..]) {
        to.set(table[usize::from(from.get())]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::{Isa, vectorized};

    #[inline(always)]
    fn copy_some<S: Native>(simd: S, from: &[Cell<u8>], to: &[Cell<u8>]) {
        store_low_bytes::<S>((load_some_bytes(simd, from) + 0x1234_5600).bitcast(), to);
    }

    #[test]
    fn only_the_given_bytes_are_read_and_written() {
        for isa in Isa::available() {
            for (read, written) in (0..=isa.lanes()).flat_map(|read| (0..=isa.lanes()).map(move |each| (read, each))) {
                let (mut from, mut to): ([u8; 20], _) = (std::array::from_fn(|index| 200 + index as u8), [99; 20]);
                vectorized!(isa, |simd| copy_some(simd, &as_cells(&mut from)[..read], &as_cells(&mut to)[..written]));
                let loaded = |index: usize| if index < read { from[index] } else { 0 };
                assert_eq!(to, std::array::from_fn(|index| if index < written { loaded(index) } else { 99 }));
            }
        }
    }

    #[test]
    fn every_entry_of_a_table_is_found() {
        let table = std::array::from_fn(|index| (index as u8).wrapping_mul(37) ^ 5);
        for isa in Isa::available() {
            let mut bytes: [u8; 300] = std::array::from_fn(|index| index as u8);
            let cells = &as_cells(&mut bytes)[..299];
            vectorized!(isa, |simd| look_up(simd, &table, cells, cells));
            assert_eq!(bytes, std::array::from_fn(|index| if index < 299 { table[index % 256] } else { index as u8 }));
        }
    }
}
