//! Tokens for the extensions that only microkernels use, which `fearless_simd` has no level for.
//!
//! Holding one proves that the processor has its extensions, and its `enable` runs inlined code compiled for them.

#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
pub use x86::{Avx512Bf16, Avx512F, Avx512Vnni, AvxVnni};

#[cfg(target_arch = "x86_64")]
mod x86 {
    use fearless_simd::{Avx2, Avx512};

    macro_rules! enable {
        ($features:literal) => {
            #[inline(always)]
            pub fn enable(self, work: impl FnOnce()) {
                #[target_feature(enable = $features)]
                fn enabled(work: impl FnOnce()) {
                    work();
                }
                // SAFETY: `self` proves the features.
                unsafe { enabled(work) }
            }
        };
    }

    /// AVX-512F and AVX-512BW, as on Skylake.
    #[derive(Clone, Copy, Debug)]
    pub struct Avx512F(());

    impl Avx512F {
        pub fn detect() -> Option<Self> {
            (is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw")).then_some(Self(()))
        }

        enable!("avx512f,avx512bw");
    }

    /// Those and the dot products of AVX-512 VNNI, as from Cascade Lake on.
    #[derive(Clone, Copy, Debug)]
    pub struct Avx512Vnni(Avx512F);

    impl Avx512Vnni {
        pub fn detect() -> Option<Self> {
            Avx512F::detect().filter(|_| is_x86_feature_detected!("avx512vnni")).map(Self)
        }

        /// The token of a level that includes these extensions.
        pub fn within(_: Avx512) -> Self {
            Self(Avx512F(()))
        }

        #[inline(always)]
        pub fn base(self) -> Avx512F {
            self.0
        }

        enable!("avx512f,avx512bw,avx512vnni");
    }

    /// AVX-512 and its products of `bfloat16`, as from Zen 4 and Sapphire Rapids on.
    #[derive(Clone, Copy, Debug)]
    pub struct Avx512Bf16(Avx512F);

    impl Avx512Bf16 {
        pub fn detect() -> Option<Self> {
            Avx512F::detect().filter(|_| is_x86_feature_detected!("avx512bf16")).map(Self)
        }

        #[inline(always)]
        pub fn base(self) -> Avx512F {
            self.0
        }

        enable!("avx512f,avx512bw,avx512bf16");
    }

    /// AVX2 and the dot products of VNNI on its registers, as from Alder Lake on.
    #[derive(Clone, Copy, Debug)]
    pub struct AvxVnni(Avx2);

    impl AvxVnni {
        pub fn detect(base: Avx2) -> Option<Self> {
            is_x86_feature_detected!("avxvnni").then_some(Self(base))
        }

        #[inline(always)]
        pub fn base(self) -> Avx2 {
            self.0
        }

        // The operations of `Avx2` are inlined only where all that it proves is enabled.
        enable!("avxvnni,avx2,bmi1,bmi2,cmpxchg16b,f16c,fma,fxsr,lzcnt,movbe,popcnt,xsave");
    }
}

/// NEON and its dot products, as from the Cortex-A55 and A75 on.
#[cfg(target_arch = "aarch64")]
#[derive(Clone, Copy, Debug)]
pub struct NeonDot(fearless_simd::Neon);

#[cfg(target_arch = "aarch64")]
impl NeonDot {
    pub fn detect(base: fearless_simd::Neon) -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("dotprod").then_some(Self(base))
    }

    #[inline(always)]
    pub fn base(self) -> fearless_simd::Neon {
        self.0
    }

    /// The dot product is written in assembly, which asks for its extension itself.
    #[inline(always)]
    pub fn enable(self, work: impl FnOnce()) {
        fearless_simd::Simd::vectorize(self.0, work);
    }
}

/// Those and NEON's products of `bfloat16`, as from the Cortex-A510 and A710 on.
#[cfg(target_arch = "aarch64")]
#[derive(Clone, Copy, Debug)]
pub struct NeonBf16(NeonDot);

#[cfg(target_arch = "aarch64")]
impl NeonBf16 {
    pub fn detect(base: fearless_simd::Neon) -> Option<Self> {
        NeonDot::detect(base).filter(|_| std::arch::is_aarch64_feature_detected!("bf16")).map(Self)
    }

    #[inline(always)]
    pub fn base(self) -> fearless_simd::Neon {
        self.0.base()
    }

    #[inline(always)]
    pub fn dot_products(self) -> NeonDot {
        self.0
    }

    #[inline(always)]
    pub fn enable(self, work: impl FnOnce()) {
        self.0.enable(work);
    }
}
