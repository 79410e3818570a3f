//! The microkernels' vector operations on every kind of AVX-512.

#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::vector_ops::VectorOps;
use crate::simd::Avx512F;

impl VectorOps for Avx512F {
    type Vector = __m512;
    const LANES: usize = 16;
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
    unsafe fn load_bytes(self, from: *const u8, count: usize) -> __m512 {
        // SAFETY: by the contract, and `self` proves the features.
        unsafe {
            let bytes = match count {
                16 => _mm_loadu_si128(from.cast()),
                _ => _mm512_castsi512_si128(_mm512_maskz_loadu_epi8((1 << count) - 1, from.cast())),
            };
            _mm512_castsi512_ps(_mm512_cvtepu8_epi32(bytes))
        }
    }

    #[inline(always)]
    unsafe fn store_bytes(self, vector: __m512, to: *mut u8, count: usize) {
        // SAFETY: by the contract, and `self` proves the feature.
        unsafe {
            match count {
                16 => _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(_mm512_castps_si512(vector))),
                _ => _mm512_mask_cvtepi32_storeu_epi8(to.cast(), (1 << count) - 1, _mm512_castps_si512(vector)),
            }
        }
    }

    #[inline(always)]
    fn add(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves the feature.
        unsafe { _mm512_add_ps(a, b) }
    }

    #[inline(always)]
    fn sub(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves the feature.
        unsafe { _mm512_sub_ps(a, b) }
    }

    #[inline(always)]
    fn mul(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves the feature.
        unsafe { _mm512_mul_ps(a, b) }
    }

    #[inline(always)]
    fn mul_add(self, a: __m512, b: __m512, sum: __m512) -> __m512 {
        // SAFETY: `self` proves the feature.
        unsafe { _mm512_fmadd_ps(a, b, sum) }
    }

    #[inline(always)]
    fn integer_mul_add(self, a: __m512, b: __m512, sum: __m512) -> __m512 {
        // SAFETY: `self` proves the feature.
        unsafe {
            let product = _mm512_mullo_epi32(_mm512_castps_si512(a), _mm512_castps_si512(b));
            _mm512_castsi512_ps(_mm512_add_epi32(product, _mm512_castps_si512(sum)))
        }
    }

    #[inline(always)]
    fn and(self, x: __m512, bits: u32) -> __m512 {
        // SAFETY: `self` proves the feature.
        unsafe { _mm512_castsi512_ps(_mm512_and_si512(_mm512_castps_si512(x), _mm512_set1_epi32(bits as i32))) }
    }

    #[inline(always)]
    fn xor(self, x: __m512, bits: u32) -> __m512 {
        // SAFETY: `self` proves the feature.
        unsafe { _mm512_castsi512_ps(_mm512_xor_si512(_mm512_castps_si512(x), _mm512_set1_epi32(bits as i32))) }
    }

    #[inline(always)]
    fn shift_right(self, x: __m512, count: u32) -> __m512 {
        // SAFETY: `self` proves the feature.
        unsafe { _mm512_castsi512_ps(_mm512_srl_epi32(_mm512_castps_si512(x), _mm_cvtsi32_si128(count as i32))) }
    }

    #[inline(always)]
    fn to_float(self, x: __m512) -> __m512 {
        // SAFETY: `self` proves the feature.
        unsafe { _mm512_cvtepi32_ps(_mm512_castps_si512(x)) }
    }

    #[inline(always)]
    fn clamp(self, x: __m512, low: f32, high: f32) -> __m512 {
        // SAFETY: `self` proves the feature.
        unsafe { _mm512_min_ps(self.splat(high), _mm512_max_ps(self.splat(low), x)) }
    }
}
