//! The token for the AVX-512 of Skylake and Cascade Lake, which lacks some of what `fearless_simd` asks for.

#![allow(unsafe_code)]

/// A token which proves that the processor has AVX-512F and AVX-512BW.
#[derive(Clone, Copy, Debug)]
pub struct Avx512F(());

impl Avx512F {
    /// Returns the token if this processor has both extensions.
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw")).then_some(Self(()))
    }

    /// Runs `work`, which must be inlined, compiled for AVX-512F and AVX-512BW.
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
