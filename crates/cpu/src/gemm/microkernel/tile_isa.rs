//! The instruction sets for which microkernels are compiled, and how each multiplies bytes and `bfloat16`s.
//!
//! A lane of a factor holds a *quad*, which is four bytes, and their four products are added to that lane of the sums. A
//! *pair* is the same for two `bfloat16`s.

#![allow(unsafe_code)]

use std::cell::Cell;

use fearless_simd::prelude::*;

use super::vector_ops::VectorOps;
use crate::cells::Floats;
use crate::simd::{Isa, Native, Portable};

pub type Vector<I> = <<I as TileIsa>::Vectors as VectorOps>::Vector;

/// The vector registers of an instruction set, which decide the shapes of tiles.
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "no processor has them all")]
pub enum Registers {
    /// 32 of 16 lanes.
    Avx512,
    /// 32 of 4 lanes.
    Neon,
    /// 16 of any width.
    Sixteen,
}

/// What the code around a microkernel must know about an instruction set's products of bytes.
#[derive(Clone, Copy)]
pub struct ByteProducts {
    /// Whether neighbouring products are summed in 16 bits, where they can saturate.
    pub saturate: bool,
    /// Whether [`TileIsa::dot`] reads its LHS as signed.
    pub signed_lhs: bool,
    /// Whether [`TileIsa::dot_bytes`] reads its weights as signed.
    pub signed_weights: bool,
}

impl ByteProducts {
    const EXACT: Self = Self { saturate: false, signed_lhs: false, signed_weights: false };

    pub fn of(isa: Isa) -> Self {
        on_tile_isa!(isa, |isa| isa.byte_products())
    }
}

/// An instruction set that runs microkernels. Holding the value proves that the processor has it.
pub trait TileIsa: Copy {
    /// The instruction set without any extension for bytes.
    type Vectors: VectorOps + TileIsa;
    const REGISTERS: Registers;
    const BYTES: ByteProducts = ByteProducts::EXACT;

    fn vectors(self) -> Self::Vectors;

    /// Runs `work`, which must be inlined, compiled for this instruction set.
    fn run(self, work: impl FnOnce());

    /// Adds the products of the bytes of `lhs` and of signed ones to `i32` sums, as [`Native::dot`] does.
    fn dot(self, sums: Vector<Self>, lhs: Vector<Self>, signed: Vector<Self>) -> Vector<Self>;

    /// Adds the exact products of any weights and of values from -127 to 127 to `i32` sums.
    #[inline(always)]
    fn dot_bytes(self, sums: Vector<Self>, weights: Vector<Self>, values: Vector<Self>) -> Vector<Self> {
        self.dot(sums, weights, values)
    }

    /// Adds the exact products of weights below 16 and of values from -127 to 127 to sums that
    /// [`TileIsa::nibble_sums`] reads. Where products saturate, these hold no more than eight calls.
    #[inline(always)]
    fn dot_nibbles(self, sums: Vector<Self>, weights: Vector<Self>, values: Vector<Self>) -> Vector<Self> {
        self.dot_bytes(sums, weights, values)
    }

    /// The sums of [`TileIsa::dot_nibbles`] as `i32`s.
    #[inline(always)]
    fn nibble_sums(self, sums: Vector<Self>) -> Vector<Self> {
        sums
    }

    /// Adds the products of pairs to `f32` sums. This emulation stands in for an instruction.
    #[inline(always)]
    fn dot_pairs(self, sums: Vector<Self>, a: Vector<Self>, b: Vector<Self>) -> Vector<Self> {
        let simd = self.vectors();
        let first = |pairs| simd.integer_mul_add(pairs, simd.splat(f32::from_bits(1 << 16)), simd.splat(0.0));
        simd.mul_add(first(a), first(b), simd.mul_add(simd.and(a, 0xFFFF_0000), simd.and(b, 0xFFFF_0000), sums))
    }

    /// Rounds floats to the nearest `bfloat16`s. The slices have one length.
    #[inline(always)]
    fn round_to_bf16(self, from: Floats<'_>, to: &[Cell<u16>]) {
        for (from, to) in from.iter().zip(to) {
            let bits = from.get().to_bits();
            let rounded =
                if from.get().is_nan() { bits | 1 << 22 } else { bits.wrapping_add(0x7FFF + (bits >> 16 & 1)) };
            to.set((rounded >> 16) as u16);
        }
    }

    fn registers(self) -> Registers {
        Self::REGISTERS
    }

    fn byte_products(self) -> ByteProducts {
        Self::BYTES
    }
}

/// Evaluates `$body` with `$token` as the [`TileIsa`] of `$isa`.
macro_rules! on_tile_isa {
    ($isa:expr, |$token:ident| $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Bf16(simd, _) | Isa::Avx512(simd) => {
                let $token = $crate::simd::Avx512Vnni::within(simd);
                $body
            }
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Vnni(_, $token) => $body,
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512F(_, $token) => $body,
            #[cfg(target_arch = "x86_64")]
            Isa::AvxVnni(_, $token) => $body,
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2($token) => $body,
            #[cfg(target_arch = "aarch64")]
            Isa::NeonBf16(_, token) => {
                let $token = token.dot_products();
                $body
            }
            #[cfg(target_arch = "aarch64")]
            Isa::NeonDot(_, $token) => $body,
            #[cfg(target_arch = "aarch64")]
            Isa::Neon($token) => $body,
            Isa::Portable($token) | Isa::EmulatedBf16($token) => $body,
        }
    };
}
pub(super) use on_tile_isa;

/// Evaluates `$body` with `$token` as the [`TileIsa`] with which `$isa` [multiplies pairs](Isa::multiplies_bf16).
macro_rules! on_bf16_isa {
    ($isa:expr, |$token:ident| $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Bf16(_, $token) => $body,
            #[cfg(target_arch = "aarch64")]
            Isa::NeonBf16(_, $token) => $body,
            Isa::EmulatedBf16($token) => $body,
            other => unreachable!("{} has no product of bfloat16", other.name()),
        }
    };
}
pub(super) use on_bf16_isa;

/// The items of [`TileIsa`] for an instruction set of `fearless_simd`.
macro_rules! native_items {
    () => {
        type Vectors = Self;

        #[inline(always)]
        fn vectors(self) -> Self {
            self
        }

        #[inline(always)]
        fn run(self, work: impl FnOnce()) {
            self.vectorize(work);
        }

        #[inline(always)]
        fn dot(self, sums: Vector<Self>, unsigned: Vector<Self>, signed: Vector<Self>) -> Vector<Self> {
            Native::dot(self, sums.bitcast(), unsigned.bitcast(), signed.bitcast()).bitcast()
        }
    };
}

/// The items of [`TileIsa`] for an extension of `$vectors`, whose token has the same methods.
macro_rules! extension_items {
    ($vectors:ty) => {
        type Vectors = $vectors;
        const REGISTERS: Registers = <$vectors>::REGISTERS;

        #[inline(always)]
        fn vectors(self) -> $vectors {
            self.base()
        }

        #[inline(always)]
        fn run(self, work: impl FnOnce()) {
            self.enable(work);
        }
    };
}

impl TileIsa for Portable {
    const REGISTERS: Registers = Registers::Sixteen;
    native_items!();
}

#[cfg(target_arch = "aarch64")]
mod aarch64 {
    use std::arch::aarch64::{float32x4_t, int32x4_t};

    use fearless_simd::{Neon, i32x4};

    use super::*;
    use crate::simd::{NeonBf16, NeonDot};

    impl TileIsa for Neon {
        const REGISTERS: Registers = Registers::Neon;
        native_items!();
    }

    impl TileIsa for NeonDot {
        const BYTES: ByteProducts = ByteProducts { saturate: false, signed_lhs: true, signed_weights: true };
        extension_items!(Neon);

        #[inline(always)]
        fn dot(self, sums: Vector<Self>, lhs: Vector<Self>, signed: Vector<Self>) -> Vector<Self> {
            let raw = |vector: Vector<Self>| int32x4_t::from(vector.bitcast::<i32x4<Neon>>());
            let mut sums = raw(sums);
            // SAFETY: `self` proves the feature, and the instruction touches only these registers.
            unsafe {
                std::arch::asm!(
                    ".arch_extension dotprod",
                    "sdot {:v}.4s, {:v}.16b, {:v}.16b",
                    inout(vreg) sums, in(vreg) raw(lhs), in(vreg) raw(signed),
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            i32x4::simd_from(self.base(), sums).bitcast()
        }
    }

    impl TileIsa for NeonBf16 {
        const BYTES: ByteProducts = NeonDot::BYTES;
        extension_items!(Neon);

        #[inline(always)]
        fn dot(self, sums: Vector<Self>, lhs: Vector<Self>, signed: Vector<Self>) -> Vector<Self> {
            self.dot_products().dot(sums, lhs, signed)
        }

        #[inline(always)]
        fn dot_pairs(self, sums: Vector<Self>, a: Vector<Self>, b: Vector<Self>) -> Vector<Self> {
            let mut sums = float32x4_t::from(sums);
            // SAFETY: `self` proves the feature, and the instruction touches only these registers.
            unsafe {
                std::arch::asm!(
                    ".arch_extension bf16",
                    "bfdot {:v}.4s, {:v}.8h, {:v}.8h",
                    inout(vreg) sums, in(vreg) float32x4_t::from(a), in(vreg) float32x4_t::from(b),
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            sums.simd_into(self.base())
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use fearless_simd::Avx2;

    use super::*;
    use crate::simd::{Avx512Bf16, Avx512F, Avx512Vnni, AvxVnni};

    /// A pair of products of `maddubs` cannot saturate if the weights' magnitudes are its unsigned factor.
    const MADDUBS: ByteProducts = ByteProducts { saturate: true, signed_lhs: false, signed_weights: true };

    /// Defines methods of [`TileIsa`] by intrinsics on `$integers`.
    macro_rules! intrinsics {
        ($integers:ty: $(fn $name:ident($($parameter:ident),*) $body:block)*) => {$(
            #[inline(always)]
            fn $name(self, $($parameter: Vector<Self>),*) -> Vector<Self> {
                // SAFETY: `self` proves the features, and any bits are a valid vector of the same size.
                unsafe {
                    $(let $parameter = transmute::<Vector<Self>, $integers>($parameter);)*
                    transmute::<$integers, Vector<Self>>($body)
                }
            }
        )*};
    }

    impl TileIsa for Avx2 {
        const REGISTERS: Registers = Registers::Sixteen;
        const BYTES: ByteProducts = MADDUBS;
        native_items!();
        intrinsics! { __m256i:
            fn dot_bytes(sums, weights, values) {
                let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(values, weights));
                _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
            }
            fn dot_nibbles(sums, weights, values) { _mm256_add_epi16(sums, _mm256_maddubs_epi16(weights, values)) }
            fn nibble_sums(sums) { _mm256_madd_epi16(sums, _mm256_set1_epi16(1)) }
        }
    }

    impl TileIsa for AvxVnni {
        extension_items!(Avx2);
        intrinsics! { __m256i: fn dot(sums, unsigned, signed) { _mm256_dpbusd_avx_epi32(sums, unsigned, signed) } }
    }

    impl TileIsa for Avx512F {
        type Vectors = Self;
        const REGISTERS: Registers = Registers::Avx512;
        const BYTES: ByteProducts = MADDUBS;

        #[inline(always)]
        fn vectors(self) -> Self {
            self
        }

        #[inline(always)]
        fn run(self, work: impl FnOnce()) {
            self.enable(work);
        }

        intrinsics! { __m512i:
            fn dot(sums, unsigned, signed) {
                _mm512_add_epi32(sums, _mm512_madd_epi16(_mm512_maddubs_epi16(unsigned, signed), _mm512_set1_epi16(1)))
            }
            fn dot_bytes(sums, weights, values) {
                let values = _mm512_mask_sub_epi8(values, _mm512_movepi8_mask(weights), _mm512_setzero_si512(), values);
                let pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(weights), values);
                _mm512_add_epi32(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)))
            }
            fn dot_nibbles(sums, weights, values) { _mm512_add_epi16(sums, _mm512_maddubs_epi16(weights, values)) }
            fn nibble_sums(sums) { _mm512_madd_epi16(sums, _mm512_set1_epi16(1)) }
        }
    }

    impl TileIsa for Avx512Vnni {
        extension_items!(Avx512F);
        intrinsics! { __m512i: fn dot(sums, unsigned, signed) { _mm512_dpbusd_epi32(sums, unsigned, signed) } }
    }

    impl TileIsa for Avx512Bf16 {
        const BYTES: ByteProducts = Avx512F::BYTES;
        extension_items!(Avx512F);

        #[inline(always)]
        fn dot(self, sums: __m512, lhs: __m512, signed: __m512) -> __m512 {
            self.base().dot(sums, lhs, signed)
        }

        #[inline(always)]
        fn dot_pairs(self, sums: __m512, a: __m512, b: __m512) -> __m512 {
            // SAFETY: `self` proves the feature, and any bits are a valid vector of the same size.
            unsafe { _mm512_dpbf16_ps(sums, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b)) }
        }

        #[inline(always)]
        fn round_to_bf16(self, from: Floats<'_>, to: &[Cell<u16>]) {
            assert_eq!(from.len(), to.len());
            let (whole, rest) = (to.len() - to.len() % 32, (1u32 << (to.len() % 32)) - 1);
            let (from, to) = (from.as_ptr().cast::<f32>(), to.as_ptr().cast::<i16>().cast_mut());
            // SAFETY: `self` proves the features. Whole vectors and the mask reach only the slices, which are cells.
            unsafe {
                for at in (0..whole).step_by(32) {
                    let halves = _mm512_cvtne2ps_pbh(_mm512_loadu_ps(from.add(at + 16)), _mm512_loadu_ps(from.add(at)));
                    to.add(at).cast::<__m512bh>().write_unaligned(halves);
                }
                if rest != 0 {
                    let low = _mm512_maskz_loadu_ps(rest as u16, from.add(whole));
                    let high = _mm512_maskz_loadu_ps((rest >> 16) as u16, from.wrapping_add(whole + 16));
                    let halves = transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(high, low));
                    _mm512_mask_storeu_epi16(to.add(whole), rest, halves);
                }
            }
        }
    }
}
