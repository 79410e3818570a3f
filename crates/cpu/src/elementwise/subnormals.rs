//! Flushes subnormal weights to zero. Weight decay leaves many in real models, and Intel's processors take a hundred
//! times as long over a product that reads or makes one.
//!
//! The processor's flush-to-zero (FTZ) and denormals-are-zero (DAZ) modes would do this for nothing, but it is
//! [undefined behaviour](https://doc.rust-lang.org/core/arch/x86_64/fn._mm_setcsr.html) to run Rust code in them. So
//! all arithmetic stays in the default mode, and values are zeroed where they come in:
//!
//! - packed weights, once, by the loader;
//! - biases, the scales of block-quantised weights, and depthwise weights, which are not packed, as they are read.
//!
//! Attention has a cut-off of its own. Any other subnormal number, such as one in an activation, keeps its value and is
//! slow.

use std::cell::Cell;

use fearless_simd::prelude::*;
use tenstow_core::DType;

use crate::cells::{ByteCells, Floats};
use crate::simd::lanes::{map, splat};
use crate::simd::{Isa, inlined, vectorized};

/// The smallest magnitude of a weight that is kept, which is that of a normal number.
pub const MIN_WEIGHT: f32 = f32::MIN_POSITIVE;
/// The smallest magnitude of a bias that is kept. A channel whose weights have decayed gives its bias at every pixel,
/// and GELU and its kin halve a small number, so half of this must still be normal for the next layer.
pub const MIN_BIAS: f32 = 2.0 * f32::MIN_POSITIVE;

/// Whether kernels flush on this instruction set, which they do with AVX2 or AVX-512.
pub fn are_flushed(isa: Isa) -> bool {
    cfg!(target_arch = "x86_64") && !matches!(isa, Isa::Portable(_) | Isa::EmulatedBf16(_))
}

/// Returns `x` with zero in each lane whose magnitude is below `min`.
#[inline(always)]
pub fn flush_vector<S: Simd>(simd: S, x: S::f32s, min: f32) -> S::f32s {
    x.abs().simd_lt(min).select(splat(simd, 0.0), x)
}

/// Copies `from` to `to`, which may be the same cells, with zero for each element whose magnitude is below `min`.
pub fn flush(isa: Isa, min: f32, from: Floats<'_>, to: Floats<'_>) {
    #[inline(always)]
    fn flush_on<S: Simd>(simd: S, min: f32, from: Floats<'_>, to: Floats<'_>) {
        map(simd, [from], to, inlined!(|[x]: [S::f32s; 1]| flush_vector(simd, x, min)));
    }
    vectorized!(isa, |simd| flush_on(simd, min, from, to))
}

/// Whether any element is not zero, but has a magnitude below `min`.
pub fn any_below(isa: Isa, min: f32, values: Floats<'_>) -> bool {
    any_bits_below(isa, min, values, f32::to_bits)
}

/// Whether any element is not zero but below `min`, where `bits` gives an element as the bits of an `f32`.
fn any_bits_below<T: Copy>(isa: Isa, min: f32, values: &[Cell<T>], bits: impl Fn(T) -> u32) -> bool {
    // The shift drops the sign, and the subtraction sends zero to the top.
    let rank = |bits: u32| (bits << 1).wrapping_sub(1);
    vectorized!(isa, |_simd| {
        let mut lowest = u32::MAX;
        for value in values {
            lowest = lowest.min(rank(bits(value.get())));
        }
        lowest < rank(min.to_bits())
    })
}

/// Zeroes the subnormal elements of weights of `dtype`. Those of `float16` are normal once widened, and so they stay.
pub fn flush_weights(isa: Isa, dtype: DType, weights: ByteCells<'_>) {
    let widen = |bits: u16| u32::from(bits) << 16;
    match dtype {
        DType::F32 if any_below(isa, MIN_WEIGHT, weights.of()) => flush(isa, MIN_WEIGHT, weights.of(), weights.of()),
        DType::BF16 if any_bits_below(isa, MIN_WEIGHT, weights.of(), widen) => {
            let subnormal = weights.of().iter().filter(|bits| f32::from_bits(widen(bits.get())).is_subnormal());
            subnormal.for_each(|bits| bits.set(0));
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cells::as_cells;

    #[test]
    fn only_what_is_below_the_limit_is_found_and_flushed() {
        let kept = [0.0, MIN_WEIGHT, -MIN_WEIGHT, 1.0, f32::NEG_INFINITY, f32::NAN];
        let flushed = [f32::from_bits(1), -1e-40, MIN_WEIGHT.next_down()];
        for isa in Isa::available() {
            for (value, at) in kept.into_iter().chain(flushed).flat_map(|value| [0, 17, 36].map(|at| (value, at))) {
                let (mut got, mut want) = ([0.5; 37], [0.5; 37]);
                (got[at], want[at]) = (value, if value.is_subnormal() { 0.0 } else { value });
                let cells = as_cells(&mut got);
                assert_eq!(any_below(isa, MIN_WEIGHT, cells), value.is_subnormal(), "{value:e} on {isa:?}");
                flush(isa, MIN_WEIGHT, cells, cells);
                assert_eq!(got.map(f32::to_bits), want.map(f32::to_bits), "{value:e} on {isa:?}");
            }
        }
    }
}
