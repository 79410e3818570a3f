//! Instruction sets, and the operations on vectors that are written once for all of them.
//!
//! [`vectorized`] compiles a body for each instruction set and runs the one that an [`Isa`] holds. An instruction that
//! `fearless_simd` lacks becomes a method of [`Native`].

pub mod any_width;
pub mod bytes;
pub mod chunks;
mod extensions;
mod isa;
pub mod lanes;
pub mod math;
pub mod math64;
mod native;
mod partial;
mod prefetch;

#[cfg(target_arch = "x86_64")]
pub use extensions::{Avx512Bf16, Avx512F, Avx512Vnni, AvxVnni};
#[cfg(target_arch = "aarch64")]
pub use extensions::{NeonBf16, NeonDot};
pub use isa::{Isa, MAX_LANES, MAX_PANEL_WIDTH, Portable};
pub use native::Native;
pub use prefetch::prefetch;

/// Compiles `$body` for each instruction set, with `$simd` as its token, and runs the one that `$isa` holds.
/// Whatever the body calls must be `#[inline(always)]` to get the same instructions.
macro_rules! vectorized {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx512Bf16($simd, _) | $crate::simd::Isa::Avx512($simd) => {
                $crate::simd::vectorized!(@on $simd, $body)
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx512Vnni($simd, _)
            | $crate::simd::Isa::Avx512F($simd, _)
            | $crate::simd::Isa::AvxVnni($simd, _)
            | $crate::simd::Isa::Avx2($simd) => $crate::simd::vectorized!(@on $simd, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Isa::NeonBf16($simd, _)
            | $crate::simd::Isa::NeonDot($simd, _)
            | $crate::simd::Isa::Neon($simd) => $crate::simd::vectorized!(@on $simd, $body),
            $crate::simd::Isa::Portable($simd) | $crate::simd::Isa::EmulatedBf16($simd) => {
                $crate::simd::vectorized!(@on $simd, $body)
            }
        }
    };
    (@on $simd:ident, $body:expr) => {
        fearless_simd::Simd::vectorize($simd, #[inline(always)] || $body)
    };
}
pub(crate) use vectorized;

/// A closure that is always inlined, and so shares the instruction set of its caller.
macro_rules! inlined {
    ($closure:expr) => {
        std::convert::identity(
            #[inline(always)]
            $closure,
        )
    };
}
pub(crate) use inlined;
