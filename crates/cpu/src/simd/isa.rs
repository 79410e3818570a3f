//! The instruction sets, their detection, and the shape of a GEMM tile on each.

use fearless_simd::Level;
use tenstow_core::{Result, error, text};

use super::Native;

/// The widest vector of any instruction set, in `f32` lanes.
pub const MAX_LANES: usize = 16;
/// The widest panel of any instruction set.
pub const MAX_PANEL_WIDTH: usize = 64;

/// An instruction set. Holding the value proves that the processor has it.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(fearless_simd::Avx512, super::Avx512Bf16),
    #[cfg(target_arch = "x86_64")]
    Avx512(fearless_simd::Avx512),
    /// The AVX-512 of Cascade Lake, which `fearless_simd` passes over. Microkernels use it, and all else uses AVX2.
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(fearless_simd::Avx2, super::Avx512Vnni),
    /// The same without dot products of bytes, as on Skylake.
    #[cfg(target_arch = "x86_64")]
    Avx512F(fearless_simd::Avx2, super::Avx512F),
    /// AVX2 with dot products of bytes.
    #[cfg(target_arch = "x86_64")]
    AvxVnni(fearless_simd::Avx2, super::AvxVnni),
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::Avx2),
    #[cfg(target_arch = "aarch64")]
    NeonBf16(fearless_simd::Neon, super::NeonBf16),
    #[cfg(target_arch = "aarch64")]
    NeonDot(fearless_simd::Neon, super::NeonDot),
    #[cfg(target_arch = "aarch64")]
    Neon(fearless_simd::Neon),
    Portable(Portable),
    /// The portable code, with an emulation of the product of `bfloat16`s. It lets any machine test those kernels.
    EmulatedBf16(Portable),
}

#[cfg(target_arch = "x86_64")]
pub type Portable = fearless_simd::Sse2;
#[cfg(not(target_arch = "x86_64"))]
pub type Portable = fearless_simd::Fallback;

/// The constants of one instruction set, for code that is not generic over it.
struct Facts {
    name: &'static str,
    lanes: usize,
    tile_lanes: usize,
    panel_vectors: usize,
}

impl Isa {
    /// The instruction sets that this processor has, best first.
    pub fn available() -> Vec<Self> {
        let level = Level::new();
        #[cfg(target_arch = "x86_64")]
        let found = [
            level.as_avx512().zip(super::Avx512Bf16::detect()).map(|(rest, tiles)| Self::Avx512Bf16(rest, tiles)),
            level.as_avx512().map(Self::Avx512),
            level.as_avx2().zip(super::Avx512Vnni::detect()).map(|(rest, tiles)| Self::Avx512Vnni(rest, tiles)),
            level.as_avx2().zip(super::Avx512F::detect()).map(|(rest, tiles)| Self::Avx512F(rest, tiles)),
            level.as_avx2().and_then(super::AvxVnni::detect).map(|tiles| Self::AvxVnni(tiles.base(), tiles)),
            level.as_avx2().map(Self::Avx2),
            level.as_sse2().map(Self::Portable),
            level.as_sse2().map(Self::EmulatedBf16),
        ];
        #[cfg(target_arch = "aarch64")]
        let found = [
            level.as_neon().and_then(super::NeonBf16::detect).map(|tiles| Self::NeonBf16(tiles.base(), tiles)),
            level.as_neon().and_then(super::NeonDot::detect).map(|tiles| Self::NeonDot(tiles.base(), tiles)),
            level.as_neon().map(Self::Neon),
            Some(Self::Portable(Portable::new())),
            Some(Self::EmulatedBf16(Portable::new())),
        ];
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let found = [Self::Portable, Self::EmulatedBf16].map(|isa| Some(level).map(|_| isa(Portable::new())));
        found.into_iter().flatten().collect()
    }

    /// The instruction set that `TENSTOW_ISA` names, or else the best one.
    pub fn detect() -> Result<Self> {
        let available = Self::available();
        let Some(name) = std::env::var("TENSTOW_ISA").ok().filter(|name| !name.is_empty()) else {
            return Ok(available[0]);
        };
        available.iter().copied().find(|isa| isa.name() == name).ok_or_else(|| {
            let names = text::list(available.iter().map(|isa| isa.name()));
            error!(Device, "TENSTOW_ISA is '{name}', but this processor has: {names}")
        })
    }

    /// The name that `TENSTOW_ISA` takes.
    pub fn name(self) -> &'static str {
        self.facts().name
    }

    /// Whether microkernels multiply `bfloat16` without widening it.
    pub(crate) fn multiplies_bf16(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16(..) => true,
            #[cfg(target_arch = "aarch64")]
            Self::NeonBf16(..) => true,
            other => matches!(other, Self::EmulatedBf16(_)),
        }
    }

    /// The `f32` lanes of a vector outside the microkernel.
    pub(crate) fn lanes(self) -> usize {
        self.facts().lanes
    }

    /// The lanes of the vectors in a GEMM tile, of which every panel has a whole number.
    pub(crate) fn tile_lanes(self) -> usize {
        self.facts().tile_lanes
    }

    /// The columns of a GEMM tile.
    pub(crate) fn panel_width(self) -> usize {
        self.tile_lanes() * self.facts().panel_vectors
    }

    /// The panel width for a matrix of `columns` columns.
    pub(crate) fn panel_width_for(self, columns: usize) -> usize {
        self.panel_width().min(columns.next_multiple_of(self.tile_lanes()))
    }

    #[inline]
    fn facts(self) -> Facts {
        fn of<S: Native>(name: &'static str, _: S) -> Facts {
            let lanes = <S::f32s as fearless_simd::SimdBase<S>>::LEN;
            Facts { name, lanes, tile_lanes: lanes, panel_vectors: S::PANEL_VECTORS }
        }
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16(simd, _) => of("avx512bf16", simd),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(simd) => of("avx512", simd),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni(..) => Facts { name: "avx512vnni", lanes: 8, tile_lanes: 16, panel_vectors: 4 },
            #[cfg(target_arch = "x86_64")]
            Self::Avx512F(..) => Facts { name: "avx512f", lanes: 8, tile_lanes: 16, panel_vectors: 4 },
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni(simd, _) => of("avxvnni", simd),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(simd) => of("avx2", simd),
            #[cfg(target_arch = "aarch64")]
            Self::NeonBf16(simd, _) => of("neonbf16", simd),
            #[cfg(target_arch = "aarch64")]
            Self::NeonDot(simd, _) => of("neondot", simd),
            #[cfg(target_arch = "aarch64")]
            Self::Neon(simd) => of("neon", simd),
            Self::Portable(simd) => of("portable", simd),
            Self::EmulatedBf16(simd) => of("emulatedbf16", simd),
        }
    }
}
