//! Transcendental functions of `f32` vectors. The polynomials are minimax fits or series on the ranges stated beside
//! them, and the tests of `elementwise::float32` hold each function to its stated error. All of them propagate NaN.

use std::f32::consts::{FRAC_1_PI, FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E};

use fearless_simd::prelude::*;

use super::lanes::{at_least, at_most, clamp, splat};

/// A number that rounds what is added to it to an integer, and leaves that integer in the low bits of the sum.
pub const ROUNDER: f32 = 12_582_912.0;

#[inline(always)]
fn polynomial<S: Simd, const N: usize>(simd: S, x: S::f32s, highest_first: [f32; N]) -> S::f32s {
    let mut sum = splat(simd, highest_first[0]);
    for &coefficient in &highest_first[1..] {
        sum = sum.mul_add(x, coefficient);
    }
    sum
}

/// Splits `e^x` into a factor near 1 and a power of two; the power comes with `ROUNDER` added.
#[inline(always)]
fn reduce_exp<S: Simd>(simd: S, x: S::f32s) -> (S::f32s, S::f32s) {
    let shifted = x.mul_add(LOG2_E, ROUNDER);
    let power = shifted - ROUNDER;
    // ln 2 in two parts; the first is short enough that its product is exact.
    let rest = power.mul_add(2.121_944_4e-4, power.mul_add(-0.693_359_4, x));
    // e^r for |r| <= ln 2 / 2.
    (polynomial(simd, rest, [0.001_395_050_8, 0.008_368_902, 0.041_666_206, 0.166_665_18, 0.5, 1.0, 1.0]), shifted)
}

/// `2^n` for `n + ROUNDER`, with `n` from -127, which gives zero, to 128, which gives infinity.
#[inline(always)]
fn two_to<S: Simd>(shifted: S::f32s) -> S::f32s {
    S::f32s::from_bits((shifted.to_bits() + 127) << 23)
}

/// `e^x`, within 2e-7 of its value.
#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    if x.abs().simd_lt(87.0).all_true() {
        let (factor, shifted) = reduce_exp(simd, x);
        return factor * two_to::<S>(shifted);
    }
    let (factor, shifted) = reduce_exp(simd, clamp(simd, x, -104.0, 89.0));
    // Two halves of the power reach the subnormal numbers and infinity.
    let power = shifted - ROUNDER;
    let half = power.mul_add(0.5, ROUNDER);
    factor * two_to::<S>(half) * two_to::<S>(shifted - (half - ROUNDER))
}

/// `e^x` for `x <= 0`, with zero for results below about 1e-38.
#[inline(always)]
pub fn exp_of_negative<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let (factor, shifted) = reduce_exp(simd, at_least(simd, x, -88.0));
    factor * two_to::<S>(shifted)
}

/// `e^x` for `x <= 0`, with zero where `x` is below `cut_off`, which is -87 or more.
#[inline(always)]
pub fn exp_above<S: Simd>(simd: S, x: S::f32s, cut_off: f32) -> S::f32s {
    let (factor, shifted) = reduce_exp(simd, x.simd_lt(cut_off).select(splat(simd, -88.0), x));
    factor * two_to::<S>(shifted)
}

/// `2^x` for `x` from -126 to 0.
#[inline(always)]
fn exp2_of_negative<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let shifted = x + ROUNDER;
    let rest = x - (shifted - ROUNDER);
    // 2^r for |r| <= 1/2.
    let coefficients = [0.000_154_718_9, 0.001_339_046_9, 0.009_618_023, 0.055_503_614, 0.240_226_5, 0.693_147_24, 1.0];
    polynomial(simd, rest, coefficients) * two_to::<S>(shifted)
}

/// `scale / (1 + e^-x)`, within 3e-7 of its value, or zero where the divisor passes 2e38.
#[inline(always)]
pub fn scaled_sigmoid<S: Simd>(simd: S, scale: S::f32s, x: S::f32s) -> S::f32s {
    let (factor, shifted) = reduce_exp(simd, -clamp(simd, x, -89.0, 88.0));
    scale / factor.mul_add(two_to::<S>(shifted), 1.0)
}

/// `tanh(x)`, within 3e-7 of its value.
#[inline(always)]
pub fn tanh<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let square = x * x;
    // (tanh(x) / x - 1) / x^2 in x^2, for |x| <= 0.625.
    let series =
        polynomial(simd, square, [-0.005_721_637_5, 0.020_655_226, -0.053_745_147, 0.133_315_15, -0.333_332_84]);
    let decay = exp_of_negative(simd, x.abs() * -2.0);
    let far = ((splat(simd, 1.0) - decay) / (decay + 1.0)).copysign(x);
    x.abs().simd_lt(0.625).select((series * square).mul_add(x, x), far)
}

/// `erf(x)`, within 3e-7 of its value.
#[inline(always)]
pub fn erf<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    // erf(x) / x in x^2, for |x| <= 1.
    let near =
        [7.889_123e-5, -0.000_802_084_2, 0.005_189_535_7, -0.026_854_444, 0.112_836, -0.376_126_26, FRAC_2_SQRT_PI];
    // log2(1 - erf(x)) for x from 1 to 4.
    let far =
        [2.225_135_2e-4, -0.003_807_320_7, 0.029_764_235, -0.145_196_99, -0.924_646_14, -1.623_694_7, -0.001_058_362_2];
    let tail = exp2_of_negative(simd, polynomial(simd, at_most(simd, x.abs(), 4.0), far));
    x.abs().simd_lt(1.0).select(polynomial(simd, x * x, near) * x, (splat(simd, 1.0) - tail).copysign(x))
}

/// GELU, within 2e-7 plus 2e-7 of its value.
#[inline(always)]
pub fn gelu<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    // GELU is ReLU less |x| times the normal distribution's tail beyond |x|. This is log2 of that tail, up to 6.
    let log_tail = [
        -1.733_530_6e-6,
        2.672_706_3e-5,
        -1.287_189_1e-4,
        -2.691_783_6e-4,
        0.007_227_514,
        -0.052_603_964,
        -0.459_174_13,
        -1.151_109_3,
        -0.999_999_94,
    ];
    let distance = at_most(simd, x.abs(), 6.0);
    (-distance).mul_add(exp2_of_negative(simd, polynomial(simd, distance, log_tail)), at_least(simd, x, 0.0))
}

/// GELU's approximation by `tanh`, within 2e-7 plus 3e-7 of its value.
#[inline(always)]
pub fn gelu_tanh<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    scaled_sigmoid(simd, x, (x * x).mul_add(0.071_354_816, 1.595_769_2) * x)
}

/// `log((1 + s) / (1 - s))` for `|s| <= 1/3`, by its power series.
#[inline(always)]
fn log_of_ratio<S: Simd>(simd: S, s: S::f32s) -> S::f32s {
    let series = [13.0, 11.0, 9.0, 7.0, 5.0, 3.0].map(|odd| 2.0 / odd);
    (polynomial(simd, s * s, series) * s * s).mul_add(s, s + s)
}

/// The natural logarithm, within 3e-7 of its value.
#[inline(always)]
pub fn log<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let is_subnormal = x.simd_lt(f32::MIN_POSITIVE);
    // The offset makes the exponent step up where the fraction reaches the root of 2.
    let bits = is_subnormal.select(x * (1 << 23) as f32, x).to_bits() + (1f32.to_bits() - FRAC_1_SQRT_2.to_bits());
    let fraction = S::f32s::from_bits((bits & 0x7F_FFFF) + FRAC_1_SQRT_2.to_bits());
    let exponent = S::f32s::from_bits((bits >> 23) + ROUNDER.to_bits()) - (ROUNDER + 127.0);
    let exponent = is_subnormal.select(exponent - 23.0, exponent);
    let finite = exponent.mul_add(LN_2, log_of_ratio(simd, (fraction - 1.0) / (fraction + 1.0)));
    let otherwise = x.simd_eq(0.0).select(splat(simd, f32::NEG_INFINITY), splat(simd, f32::NAN));
    x.simd_gt(0.0).select(x.simd_eq(f32::INFINITY).select(x, finite), otherwise)
}

/// `log(1 + x)` for `x >= 0`, within 4e-7 of its value.
#[inline(always)]
pub fn log1p<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    x.simd_lt(1.0).select(log_of_ratio(simd, x / (x + 2.0)), log(simd, x + 1.0))
}

/// `log(1 + e^x)`, within 4e-7 of its value.
#[inline(always)]
pub fn softplus<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let small = exp_of_negative(simd, -x.abs());
    at_least(simd, x, 0.0) + log_of_ratio(simd, small / (small + 2.0))
}

/// The largest argument of [`sine`].
pub const LARGEST_ANGLE: f32 = 1e5;

/// `sin(x + pi * shift)`, for a shift of 0 or 1/2, within 2e-7.
#[inline(always)]
pub fn sine<S: Simd>(simd: S, x: S::f32s, shift: f32) -> S::f32s {
    let rounded = x.mul_add(FRAC_1_PI, shift) + ROUNDER;
    let half_periods = rounded - ROUNDER - shift;
    // Pi in four parts; the first three are short enough that their products are exact.
    let mut rest = x;
    for part in [201.0 / 64.0, 253.0 / 262_144.0, 170.0 / 67_108_864.0, 1.984_187_3e-9] {
        rest = half_periods.mul_add(-part, rest);
    }
    // The power series, for |r| <= pi / 2.
    let series = [6_227_020_800.0, -39_916_800.0, 362_880.0, -5040.0, 120.0, -6.0].map(|factorial| 1.0 / factorial);
    let size = (polynomial(simd, rest * rest, series) * rest * rest).mul_add(rest, rest);
    S::f32s::from_bits(size.to_bits() ^ (rounded.to_bits() << 31))
}
