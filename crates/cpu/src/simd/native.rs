//! The few operations that an instruction set has but `fearless_simd` does not offer.

use std::cell::Cell;

use fearless_simd::prelude::*;

/// What kernels need of an instruction set beyond [`Simd`].
pub trait Native: Simd {
    /// The vectors across a GEMM tile: as many as leave each of its rows an accumulator in a register.
    const PANEL_VECTORS: usize;
    /// The most vectors across a panel. It exceeds `PANEL_VECTORS` where a wider instruction set may run the
    /// microkernel.
    const MAX_VECTORS: usize = Self::PANEL_VECTORS;
    /// Whether `mul_add` is one operation, so that its product cannot overflow by itself.
    const HAS_FMA: bool = true;

    /// Adds to each lane the four products of its unsigned bytes and its signed bytes, as VNNI's `vpdpbusd` does.
    /// On AVX2 it can saturate unless each pair of adjacent signed bytes sums to at most 128 either way.
    #[inline(always)]
    fn dot(self, sums: Self::i32s, unsigned: Self::i32s, signed: Self::i32s) -> Self::i32s {
        let (unsigned, signed) = (unsigned.bitcast::<Self::u16s>(), signed.bitcast::<Self::i16s>());
        let even = (signed << 8 >> 8).pairwise_dot_product((unsigned & 0xFF).cast_signed());
        sums + even + (signed >> 8).pairwise_dot_product((unsigned >> 8).cast_signed())
    }

    /// Loads the first bytes of `from`, one to a lane.
    #[inline(always)]
    fn load_bytes(self, from: &[Cell<u8>]) -> Self::i32s {
        let from = &from[..Self::i32s::LEN];
        Self::i32s::from_fn(self, |lane| from[lane].get().into())
    }

    /// Loads and widens the first elements of `from`, which are `bfloat16`.
    #[inline(always)]
    fn load_bf16(self, from: &[Cell<u16>]) -> Self::f32s {
        let from = &from[..Self::u32s::LEN];
        Self::f32s::from_bits(Self::u32s::from_fn(self, |lane| from[lane].get().into()) << 16)
    }

    /// Loads and widens the first elements of `from`, which are `float16`.
    #[inline(always)]
    fn load_f16(self, from: &[Cell<u16>]) -> Self::f32s {
        let bits = self.load_bf16(from).to_bits();
        let moved = (bits & 0x7FFF_0000) >> 3;
        // The product mends the exponent's bias, and normalises subnormal numbers.
        let finite = Self::f32s::from_bits(moved) * f32::from_bits((127 + 112) << 23);
        let size = moved.simd_ge(0x0F80_0000).select(moved | 0x7F80_0000, finite.to_bits());
        Self::f32s::from_bits(size | (bits & 0x8000_0000))
    }

    /// Rounds a vector to `float16`, and overwrites the first elements of `to` with it.
    #[inline(always)]
    fn store_f16(self, x: Self::f32s, to: &[Cell<u16>]) {
        let (size, bits) = (x.abs(), x.abs().to_bits());
        let normal = (bits + ((bits >> 13) & 1) + 0xFFF - (112 << 23)) >> 13;
        // Adding a half rounds to the spacing of the subnormal numbers.
        let finite = size.simd_lt(2f32.powi(-14)).select((size + 0.5).to_bits() - 0.5f32.to_bits(), normal);
        let halves = x.is_nan().select(Self::u32s::splat(self, 0x7E00), finite.min(0x7C00)) | (x.to_bits() >> 31 << 15);
        for (to, &half) in to[..Self::f32s::LEN].iter().zip(halves.as_slice()) {
            to.set(half as u16);
        }
    }
}

impl Native for super::isa::Portable {
    const HAS_FMA: bool = false;
    const PANEL_VECTORS: usize = 2;
}

#[cfg(target_arch = "aarch64")]
impl Native for fearless_simd::Neon {
    const PANEL_VECTORS: usize = 4;

    #[inline(always)]
    fn load_f16(self, from: &[Cell<u16>]) -> Self::f32s {
        use std::arch::aarch64::*;
        fearless_simd::kernel!(
            #[inline(always)]
            #[allow(unsafe_code)]
            fn widen(_token: Neon, halves: u64) -> float32x4_t {
                // SAFETY: any bits are four half floats. Rust 1.94's intrinsic for this asks for half arithmetic.
                vcvt_f32_f16(unsafe { std::mem::transmute::<u64, float16x4_t>(halves) })
            }
        );
        widen(self, bytemuck::cast(crate::cells::read::<u16, 4>(from))).simd_into(self)
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::cell::Cell;

    use fearless_simd::prelude::*;
    use fearless_simd::{Avx2, Avx512, kernel, u8x16, u16x8, u16x16};

    use super::Native;
    use crate::cells::{load_as, store_as};

    /// Calls one intrinsic of the given instruction set, from vectors to a vector.
    macro_rules! intrinsic {
        ($simd:ident: $level:ident, $name:ident($($argument:expr => $parameter:ident: $raw:ty),*) -> $result:ty) => {{
            kernel!(
                #[inline(always)]
                fn call(_token: $level $(, $parameter: $raw)*) -> $result {
                    $name($($parameter),*)
                }
            );
            call($simd $(, $argument.into())*).simd_into($simd)
        }};
    }

    impl Native for Avx2 {
        const PANEL_VECTORS: usize = 2;
        const MAX_VECTORS: usize = 8;

        #[inline(always)]
        fn dot(self, sums: Self::i32s, unsigned: Self::i32s, signed: Self::i32s) -> Self::i32s {
            let pairs: Self::i16s =
                intrinsic!(self: Avx2, _mm256_maddubs_epi16(unsigned => a: __m256i, signed => b: __m256i) -> __m256i);
            sums + pairs.pairwise_dot_product(1)
        }

        #[inline(always)]
        fn load_bytes(self, from: &[Cell<u8>]) -> Self::i32s {
            let word = i64::from_le_bytes(crate::cells::read(from));
            let bytes = fearless_simd::i64x2::load_array(self, [word, 0]);
            intrinsic!(self: Avx2, _mm256_cvtepu8_epi32(bytes => a: __m128i) -> __m256i)
        }

        #[inline(always)]
        fn load_f16(self, from: &[Cell<u16>]) -> Self::f32s {
            let halves: u16x8<Self> = load_as(self, from);
            intrinsic!(self: Avx2, _mm256_cvtph_ps(halves => a: __m128i) -> __m256)
        }

        #[inline(always)]
        fn store_f16(self, x: Self::f32s, to: &[Cell<u16>]) {
            kernel!(
                #[inline(always)]
                fn narrow(_token: Avx2, x: __m256) -> __m128i {
                    _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x)
                }
            );
            store_as::<Self, u16x8<Self>>(narrow(self, x.into()).simd_into(self), to);
        }
    }

    impl Native for Avx512 {
        const PANEL_VECTORS: usize = 4;

        #[inline(always)]
        fn dot(self, sums: Self::i32s, unsigned: Self::i32s, signed: Self::i32s) -> Self::i32s {
            intrinsic!(self: Avx512,
                _mm512_dpbusd_epi32(sums => a: __m512i, unsigned => b: __m512i, signed => c: __m512i) -> __m512i)
        }

        #[inline(always)]
        fn load_bytes(self, from: &[Cell<u8>]) -> Self::i32s {
            let bytes: u8x16<Self> = load_as(self, from);
            intrinsic!(self: Avx512, _mm512_cvtepu8_epi32(bytes => a: __m128i) -> __m512i)
        }

        #[inline(always)]
        fn load_f16(self, from: &[Cell<u16>]) -> Self::f32s {
            let halves: u16x16<Self> = load_as(self, from);
            intrinsic!(self: Avx512, _mm512_cvtph_ps(halves => a: __m256i) -> __m512)
        }

        #[inline(always)]
        fn store_f16(self, x: Self::f32s, to: &[Cell<u16>]) {
            kernel!(
                #[inline(always)]
                fn narrow(_token: Avx512, x: __m512) -> __m256i {
                    _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x)
                }
            );
            store_as::<Self, u16x16<Self>>(narrow(self, x.into()).simd_into(self), to);
        }
    }
}
