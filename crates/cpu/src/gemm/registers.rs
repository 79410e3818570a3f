//! What the tiles of a strip ask of a vector. The first processors with AVX-512 have only this at their full width.

#![allow(unsafe_code)]

use fearless_simd::prelude::*;

use crate::simd::{Native, lanes};

/// An instruction set that can hold a tile.
pub trait Registers: Copy {
    type Vector: Copy;
    const LANES: usize;
    /// As [`Native::PANEL_VECTORS`].
    const ACROSS: usize;
    /// As [`Native::PAIRS_SATURATE`].
    const SATURATES: bool;
    /// As [`Native::HAS_FMA`].
    const HAS_FMA: bool;

    fn spread(self, value: f32) -> Self::Vector;
    /// # Safety
    /// A vector's floats can be read there.
    unsafe fn read(self, from: *const f32) -> Self::Vector;
    /// # Safety
    /// A vector's floats can be written there.
    unsafe fn write(self, vector: Self::Vector, to: *mut f32);
    /// The other lanes are zero.
    /// # Safety
    /// `count` floats, which are at most a vector's, can be read there.
    unsafe fn read_some(self, from: *const f32, count: usize) -> Self::Vector;
    /// # Safety
    /// `count` floats, which are at most a vector's, can be written there.
    unsafe fn write_some(self, vector: Self::Vector, to: *mut f32, count: usize);
    fn plus(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `sum + a * b`, or with `WORDS` the same as [`Native::dot`].
    fn accumulate<const WORDS: bool>(self, sum: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// A NaN stays one.
    fn within(self, x: Self::Vector, low: f32, high: f32) -> Self::Vector;
}

impl<S: Native> Registers for S {
    type Vector = S::f32s;
    const LANES: usize = S::f32s::LEN;
    const ACROSS: usize = S::PANEL_VECTORS;
    const SATURATES: bool = S::PAIRS_SATURATE;
    const HAS_FMA: bool = <S as Native>::HAS_FMA;

    #[inline(always)]
    fn spread(self, value: f32) -> S::f32s {
        lanes::splat(self, value)
    }

    #[inline(always)]
    unsafe fn read(self, from: *const f32) -> S::f32s {
        // SAFETY: by the contract.
        unsafe {
            std::hint::assert_unchecked(!from.is_null());
            S::f32s::from_slice(self, std::slice::from_raw_parts(from, Self::LANES))
        }
    }

    #[inline(always)]
    unsafe fn write(self, vector: S::f32s, to: *mut f32) {
        // SAFETY: by the contract; nothing else reaches the floats while the slice lives.
        vector.store_slice(unsafe { std::slice::from_raw_parts_mut(to, Self::LANES) });
    }

    #[inline(always)]
    unsafe fn read_some(self, from: *const f32, count: usize) -> S::f32s {
        // SAFETY: by the contract, and a cell has the layout of its value.
        lanes::load_some(self, unsafe { std::slice::from_raw_parts(from.cast(), count) }, 0.0)
    }

    #[inline(always)]
    unsafe fn write_some(self, vector: S::f32s, to: *mut f32, count: usize) {
        // SAFETY: as above.
        lanes::store_some::<S>(vector, unsafe { std::slice::from_raw_parts(to.cast_const().cast(), count) });
    }

    #[inline(always)]
    fn plus(self, a: S::f32s, b: S::f32s) -> S::f32s {
        a + b
    }

    #[inline(always)]
    fn accumulate<const WORDS: bool>(self, sum: S::f32s, a: S::f32s, b: S::f32s) -> S::f32s {
        if WORDS { self.dot(sum.bitcast(), a.bitcast(), b.bitcast()).bitcast() } else { a.mul_add(b, sum) }
    }

    #[inline(always)]
    fn within(self, x: S::f32s, low: f32, high: f32) -> S::f32s {
        lanes::clamp(self, x, low, high)
    }
}

#[cfg(target_arch = "x86_64")]
pub use x86::Avx512Tiles;

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::Registers;

    /// Proves that the processor has AVX-512F and AVX-512BW.
    #[derive(Clone, Copy, Debug)]
    pub struct Avx512Tiles(());

    impl Avx512Tiles {
        /// One, if this processor has them.
        pub fn detect() -> Option<Self> {
            (is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw")).then_some(Self(()))
        }

        /// Compiles `work`, which must be inlined, with those instructions.
        #[inline(always)]
        pub fn run(self, work: impl FnOnce()) {
            #[target_feature(enable = "avx512f,avx512bw")]
            fn enabled(work: impl FnOnce()) {
                work();
            }
            // SAFETY: `self` proves the features.
            unsafe { enabled(work) }
        }
    }

    impl Registers for Avx512Tiles {
        type Vector = __m512;
        const LANES: usize = 16;
        const ACROSS: usize = 4;
        const SATURATES: bool = true;
        const HAS_FMA: bool = true;

        #[inline(always)]
        fn spread(self, value: f32) -> __m512 {
            // SAFETY: `self` proves the feature.
            unsafe { _mm512_set1_ps(value) }
        }

        #[inline(always)]
        unsafe fn read(self, from: *const f32) -> __m512 {
            // SAFETY: by the contract, and `self` proves the feature.
            unsafe { _mm512_loadu_ps(from) }
        }

        #[inline(always)]
        unsafe fn write(self, vector: __m512, to: *mut f32) {
            // SAFETY: by the contract, and `self` proves the feature.
            unsafe { _mm512_storeu_ps(to, vector) }
        }

        #[inline(always)]
        unsafe fn read_some(self, from: *const f32, count: usize) -> __m512 {
            // SAFETY: by the contract, and `self` proves the feature.
            unsafe { _mm512_maskz_loadu_ps(((1u32 << count) - 1) as u16, from) }
        }

        #[inline(always)]
        unsafe fn write_some(self, vector: __m512, to: *mut f32, count: usize) {
            // SAFETY: by the contract, and `self` proves the feature.
            unsafe { _mm512_mask_storeu_ps(to, ((1u32 << count) - 1) as u16, vector) }
        }

        #[inline(always)]
        fn plus(self, a: __m512, b: __m512) -> __m512 {
            // SAFETY: `self` proves the feature.
            unsafe { _mm512_add_ps(a, b) }
        }

        #[inline(always)]
        fn accumulate<const WORDS: bool>(self, sum: __m512, a: __m512, b: __m512) -> __m512 {
            // SAFETY: `self` proves the features.
            unsafe {
                if !WORDS {
                    return _mm512_fmadd_ps(a, b, sum);
                }
                let pairs = _mm512_maddubs_epi16(_mm512_castps_si512(a), _mm512_castps_si512(b));
                let words = _mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
                _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(sum), words))
            }
        }

        #[inline(always)]
        fn within(self, x: __m512, low: f32, high: f32) -> __m512 {
            // SAFETY: `self` proves the feature.
            unsafe { _mm512_min_ps(self.spread(high), _mm512_max_ps(self.spread(low), x)) }
        }
    }
}
