//! The microkernel's vector operations on Skylake and Cascade Lake.

#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::vector_ops::VectorOps;
use crate::simd::Avx512F;

impl VectorOps for Avx512F {
    type Vector = __m512;
    const LANES: usize = 16;
    const TILE_VECTORS: usize = 4;
    const SATURATES: bool = true;
    const HAS_FMA: bool = true;

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        // SAFETY: `self` proves the feature.
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> __m512 {
        // SAFETY: by the contract, and `self` proves the feature.
        unsafe { _mm512_loadu_ps(from) }
    }

    #[inline(always)]
    unsafe fn store(self, vector: __m512, to: *mut f32) {
        // SAFETY: by the contract, and `self` proves the feature.
        unsafe { _mm512_storeu_ps(to, vector) }
    }

    #[inline(always)]
    unsafe fn load_partial(self, from: *const f32, count: usize) -> __m512 {
        // SAFETY: by the contract, and `self` proves the feature.
        unsafe { _mm512_maskz_loadu_ps(((1u32 << count) - 1) as u16, from) }
    }

    #[inline(always)]
    unsafe fn store_partial(self, vector: __m512, to: *mut f32, count: usize) {
        // SAFETY: by the contract, and `self` proves the feature.
        unsafe { _mm512_mask_storeu_ps(to, ((1u32 << count) - 1) as u16, vector) }
    }

    #[inline(always)]
    fn add(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves the feature.
        unsafe { _mm512_add_ps(a, b) }
    }

    #[inline(always)]
    fn accumulate<const INT8: bool>(self, sum: __m512, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe {
            if !INT8 {
                return _mm512_fmadd_ps(a, b, sum);
            }
            let pairs = _mm512_maddubs_epi16(_mm512_castps_si512(a), _mm512_castps_si512(b));
            let quads = _mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
            _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(sum), quads))
        }
    }

    #[inline(always)]
    fn clamp(self, x: __m512, low: f32, high: f32) -> __m512 {
        // SAFETY: `self` proves the feature.
        unsafe { _mm512_min_ps(self.splat(high), _mm512_max_ps(self.splat(low), x)) }
    }
}
