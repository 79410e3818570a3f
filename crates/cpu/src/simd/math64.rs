//! Transcendental functions of `f64` vectors, each within four units in the last place, with or without FMA. The
//! polynomials are power series, economised on the ranges stated beside them. All of the functions propagate NaN.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_PI_2, FRAC_PI_4, LN_2, LOG2_E, PI, SQRT_2};

use fearless_simd::prelude::*;

/// A number that rounds what is added to it to an integer, and leaves that integer in the low bits of the sum.
pub const ROUNDER: f64 = 6_755_399_441_055_744.0;
/// ln 2 in two parts; the first is short enough that its product with an exponent is exact.
const LN_2_PARTS: [f64; 2] = [2_977_044_471.0 / 4_294_967_296.0, 1.908_214_929_270_587_7e-10];
/// What `FRAC_PI_2` lacks.
const REST_OF_HALF_PI: f64 = 6.123_233_995_736_766e-17;
/// The largest argument of [`sine`] and [`tan`].
pub const LARGEST_ANGLE: f64 = 1e6;

#[inline(always)]
fn splat<S: Simd>(simd: S, value: f64) -> S::f64s {
    S::f64s::splat(simd, value)
}

/// `x` kept within the bounds. NaN stays NaN.
#[inline(always)]
pub fn clamp<S: Simd>(simd: S, x: S::f64s, low: f64, high: f64) -> S::f64s {
    x.simd_lt(low).select(splat(simd, low), x.simd_gt(high).select(splat(simd, high), x))
}

/// A polynomial with an even number of coefficients, whose odd and even powers are summed side by side.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(simd: S, x: S::f64s, highest_first: [f64; N]) -> S::f64s {
    let (mut odd, mut even, square) = (splat(simd, highest_first[0]), splat(simd, highest_first[1]), x * x);
    for pair in 1..N / 2 {
        (odd, even) = (odd.mul_add(square, highest_first[2 * pair]), even.mul_add(square, highest_first[2 * pair + 1]));
    }
    odd.mul_add(x, even)
}

/// `e^x` as `(1 + excess) * 2^power`.
struct Exponential<S: Simd> {
    excess: S::f64s,
    power: S::f64s,
}

impl<S: Simd> Exponential<S> {
    #[inline(always)]
    fn of(simd: S, x: S::f64s) -> Self {
        const SERIES: [f64; 12] = {
            let (mut series, mut factorial, mut degree) = ([0.0; 12], 1.0, 2);
            while degree <= 13 {
                factorial *= degree as f64;
                series[13 - degree] = 1.0 / factorial;
                degree += 1;
            }
            series
        };
        let x = clamp(simd, x, -746.0, 711.0);
        let power = x.mul_add(LOG2_E, ROUNDER) - ROUNDER;
        let rest = power.mul_add(-LN_2_PARTS[1], power.mul_add(-LN_2_PARTS[0], x));
        Self { excess: polynomial(simd, rest, SERIES).mul_add(rest * rest, rest), power }
    }

    /// `2^power`, for the exponent of a normal number.
    #[inline(always)]
    fn two_to(power: S::f64s) -> S::f64s {
        S::f64s::from_bits((power + (ROUNDER + 1023.0)).to_bits() << 52)
    }

    /// `e^x * 2^shift`. Two halves of the power reach the subnormal numbers and infinity.
    #[inline(always)]
    fn scaled(&self, shift: f64) -> S::f64s {
        let half = self.power.mul_add(0.5, ROUNDER) - ROUNDER;
        (self.excess + 1.0) * Self::two_to(half) * Self::two_to(self.power - half + shift)
    }

    /// `e^x - 1`, for `|x| <= 700`.
    #[inline(always)]
    fn less_one(&self) -> S::f64s {
        let scale = Self::two_to(self.power);
        self.excess.mul_add(scale, scale - 1.0)
    }
}

#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: S::f64s) -> S::f64s {
    Exponential::of(simd, x).scaled(0.0)
}

#[inline(always)]
pub fn expm1<S: Simd>(simd: S, x: S::f64s) -> S::f64s {
    let parts = Exponential::of(simd, x);
    x.abs().simd_lt(40.0).select(parts.less_one(), parts.scaled(0.0) - 1.0).copysign(x)
}

/// `scale / (1 + e^-x)`.
#[inline(always)]
pub fn scaled_sigmoid<S: Simd>(simd: S, scale: S::f64s, x: S::f64s) -> S::f64s {
    scale / (exp(simd, -x) + 1.0)
}

#[inline(always)]
pub fn sinh<S: Simd>(simd: S, x: S::f64s) -> S::f64s {
    let parts = Exponential::of(simd, x.abs());
    let grown = parts.less_one();
    x.abs().simd_lt(20.0).select((grown + grown / (grown + 1.0)) * 0.5, parts.scaled(-1.0)).copysign(x)
}

#[inline(always)]
pub fn cosh<S: Simd>(simd: S, x: S::f64s) -> S::f64s {
    let half = Exponential::of(simd, x.abs()).scaled(-1.0);
    half + splat(simd, 0.25) / half
}

#[inline(always)]
pub fn tanh<S: Simd>(simd: S, x: S::f64s) -> S::f64s {
    let grown = Exponential::of(simd, clamp(simd, x.abs() * 2.0, 0.0, 40.0)).less_one();
    (grown / (grown + 2.0)).copysign(x)
}

/// `log(x) + correction`, for a correction that is less than a unit in the last place of 1.
#[inline(always)]
fn corrected_log<S: Simd>(simd: S, x: S::f64s, correction: S::f64s) -> S::f64s {
    // (log((1 + s) / (1 - s)) - 2s) / s^3 in s^2, for |s| <= 0.1717.
    const SERIES: [f64; 8] = [
        0.0,
        0.146_199_899_214_101_6,
        0.153_314_300_557_419_51,
        0.181_828_980_798_405_07,
        0.222_222_110_088_343_1,
        0.285_714_286_267_703_7,
        0.399_999_999_998_976_84,
        0.666_666_666_666_667,
    ];
    let is_subnormal = x.simd_lt(f64::MIN_POSITIVE);
    // The offset makes the exponent step up where the fraction reaches the root of 2.
    let bits = is_subnormal.select(x * (1u64 << 52) as f64, x).to_bits() + (1f64.to_bits() - FRAC_1_SQRT_2.to_bits());
    let excess = S::f64s::from_bits((bits & ((1 << 52) - 1)) + FRAC_1_SQRT_2.to_bits()) - 1.0;
    let exponent = S::f64s::from_bits((bits >> 52) + ROUNDER.to_bits()) - (ROUNDER + 1023.0);
    let exponent = is_subnormal.select(exponent - 52.0, exponent);
    let s = excess / (excess + 2.0);
    // 2s is `excess * (1 - s)`, so the rounding of s reaches only the smaller terms.
    let small = polynomial(simd, s * s, SERIES).mul_sub(s * s, excess);
    let finite =
        exponent.mul_add(LN_2_PARTS[0], excess + small.mul_add(s, exponent.mul_add(LN_2_PARTS[1], correction)));
    let otherwise = x.simd_eq(0.0).select(splat(simd, f64::NEG_INFINITY), splat(simd, f64::NAN));
    x.simd_gt(0.0).select(x.simd_eq(f64::INFINITY).select(x, finite), otherwise)
}

#[inline(always)]
pub fn log<S: Simd>(simd: S, x: S::f64s) -> S::f64s {
    corrected_log(simd, x, splat(simd, 0.0))
}

#[inline(always)]
pub fn log1p<S: Simd>(simd: S, x: S::f64s) -> S::f64s {
    let sum = x + 1.0;
    corrected_log(simd, sum, (x - (sum - 1.0)) / sum).copysign(x)
}

#[inline(always)]
pub fn softplus<S: Simd>(simd: S, x: S::f64s) -> S::f64s {
    x.simd_lt(0.0).select(splat(simd, 0.0), x) + log1p(simd, exp(simd, -x.abs()))
}

/// `log(1 + excess)`, or `log(2x)` where the square of `x`, from which `excess` comes, may have overflowed.
#[inline(always)]
fn area<S: Simd>(simd: S, x: S::f64s, excess: S::f64s) -> S::f64s {
    let is_huge = x.simd_gt(1e100);
    log1p(simd, is_huge.select(x, excess)) + is_huge.select(splat(simd, LN_2), splat(simd, 0.0))
}

#[inline(always)]
pub fn asinh<S: Simd>(simd: S, x: S::f64s) -> S::f64s {
    area(simd, x.abs(), x.abs() + x * x / (x.mul_add(x, 1.0).sqrt() + 1.0)).copysign(x)
}

#[inline(always)]
pub fn acosh<S: Simd>(simd: S, x: S::f64s) -> S::f64s {
    x.simd_lt(1.0).select(splat(simd, f64::NAN), area(simd, x, x - 1.0 + ((x - 1.0) * (x + 1.0)).sqrt()))
}

#[inline(always)]
pub fn atanh<S: Simd>(simd: S, x: S::f64s) -> S::f64s {
    let size = log1p(simd, x.abs() * 2.0 / (-x.abs() + 1.0)) * 0.5;
    x.abs().simd_gt(1.0).select(splat(simd, f64::NAN), size.copysign(x))
}

#[inline(always)]
pub fn atan<S: Simd>(simd: S, x: S::f64s) -> S::f64s {
    // (atan(t) - t) / t^3 in t^2, for |t| <= tan(pi / 8).
    const SERIES: [f64; 12] = [
        0.0,
        -0.019_200_190_093_082_433,
        0.039_251_789_809_503_355,
        -0.050_861_890_290_968_97,
        0.058_582_992_548_110_675,
        -0.066_645_299_282_672_22,
        0.076_921_845_973_405_89,
        -0.090_909_046_433_188_88,
        0.111_111_110_169_930_42,
        -0.142_857_142_846_900_54,
        0.199_999_999_999_956_43,
        -0.333_333_333_333_333_3,
    ];
    // The angle is measured from the nearest multiple of pi / 4.
    let (size, one) = (x.abs(), splat(simd, 1.0));
    let (is_flat, is_steep) = (size.simd_lt(SQRT_2 - 1.0), size.simd_gt(SQRT_2 + 1.0));
    let eighths = is_flat.select(splat(simd, 0.0), is_steep.select(splat(simd, 2.0), one));
    let t = is_flat.select(size, is_steep.select(-one, size - 1.0))
        / is_flat.select(one, is_steep.select(size, size + 1.0));
    let small = (polynomial(simd, t * t, SERIES) * (t * t)).mul_add(t, eighths * (REST_OF_HALF_PI / 2.0));
    eighths.mul_add(FRAC_PI_4, t + small).copysign(x)
}

/// `asin(|x|)` up to a half, and beyond it `acos(|x|) / 2`.
#[inline(always)]
fn small_arc<S: Simd>(simd: S, x: S::f64s) -> S::f64s {
    // (asin(r) - r) / r^3 in r^2, for |r| <= 1/2.
    const SERIES: [f64; 12] = [
        0.028_285_381_520_428_275,
        -0.010_908_304_349_000_404,
        0.016_129_764_409_156_828,
        0.007_771_439_764_541_445_6,
        0.011_882_032_645_784_928,
        0.013_928_781_847_841_392,
        0.017_355_334_434_132_383,
        0.022_372_043_664_706_378,
        0.030_381_947_490_254_527,
        0.044_642_857_101_464_97,
        0.075_000_000_000_219_78,
        0.166_666_666_666_666_46,
    ];
    let is_small = x.abs().simd_le(0.5);
    let square = is_small.select(x * x, x.abs().mul_add(-0.5, 0.5));
    let r = is_small.select(x.abs(), square.sqrt());
    (polynomial(simd, square, SERIES) * square).mul_add(r, r)
}

#[inline(always)]
pub fn asin<S: Simd>(simd: S, x: S::f64s) -> S::f64s {
    let arc = small_arc(simd, x);
    x.abs().simd_le(0.5).select(arc, arc.mul_add(-2.0, REST_OF_HALF_PI) + FRAC_PI_2).copysign(x)
}

#[inline(always)]
pub fn acos<S: Simd>(simd: S, x: S::f64s) -> S::f64s {
    let arc = small_arc(simd, x);
    let far = x.simd_gt(0.0).select(arc + arc, arc.mul_add(-2.0, 2.0 * REST_OF_HALF_PI) + PI);
    x.abs().simd_le(0.5).select(-arc.copysign(x) + REST_OF_HALF_PI + FRAC_PI_2, far)
}

/// An angle as whole quarter turns, which are in the low bits, and the sine and cosine of the rest.
#[inline(always)]
fn quarter_turns<S: Simd>(simd: S, x: S::f64s) -> (S::u64s, S::f64s, S::f64s) {
    // Half pi in three parts; the first two are short enough that their products are exact.
    const PARTS: [f64; 3] = [6_746_518_852.0 / 4_294_967_296.0, 6.077_100_506_303_966e-11, 2.022_266_248_795_950_6e-21];
    // (sin(r) - r) / r^3 and (cos(r) - 1 + r^2 / 2) / r^4 in r^2, for |r| <= pi / 4.
    const SINE: [f64; 6] = [
        1.591_810_187_791_061_3e-10,
        -2.505_113_147_466_398_8e-8,
        2.755_731_610_083_680_3e-6,
        -0.000_198_412_698_367_554_19,
        0.008_333_333_333_330_946,
        -0.166_666_666_666_666_66,
    ];
    const COSINE: [f64; 6] = [
        -1.138_261_481_125_389_5e-11,
        2.087_614_602_959_001_5e-9,
        -2.755_731_727_061_801e-7,
        2.480_158_729_876_363e-5,
        -0.001_388_888_888_888_739_5,
        0.041_666_666_666_666_664,
    ];
    let rounded = x.mul_add(FRAC_2_PI, ROUNDER);
    let turns = rounded - ROUNDER;
    let (rough, second) = (turns.mul_add(-PARTS[0], x), turns * PARTS[1]);
    let closer = rough - second;
    let third = turns.mul_add(-PARTS[2], rough - closer - second);
    let r = closer + third;
    let (lost, square) = (closer - r + third, r * r);
    let sine = r + (polynomial(simd, square, SINE) * square).mul_add(r, lost);
    let cosine = polynomial(simd, square, COSINE).mul_sub(square, 0.5).mul_sub(square, r * lost) + 1.0;
    // The sums above lose the sign of a zero.
    (rounded.to_bits(), x.simd_eq(0.0).select(x, sine), cosine)
}

/// `sin(x + shift * pi / 2)`.
#[inline(always)]
pub fn sine<S: Simd>(simd: S, x: S::f64s, shift: u64) -> S::f64s {
    let (turns, sine, cosine) = quarter_turns(simd, x);
    let size = ((turns + shift) & 1).simd_eq(0).select(sine, cosine);
    S::f64s::from_bits(size.to_bits() ^ ((turns + shift) >> 1 << 63))
}

#[inline(always)]
pub fn tan<S: Simd>(simd: S, x: S::f64s) -> S::f64s {
    let (turns, sine, cosine) = quarter_turns(simd, x);
    let is_even = (turns & 1).simd_eq(0);
    is_even.select(sine, -cosine) / is_even.select(cosine, sine)
}

/// `x^y` with C's special cases, within 1e-13 of its value where `f32` holds that: enough to round to `f32`.
#[inline(always)]
pub fn rough_pow<S: Simd>(simd: S, x: S::f64s, y: S::f64s) -> S::f64s {
    let (one, is_whole) = (splat(simd, 1.0), y.floor().simd_eq(y));
    let is_one = y.simd_eq(0.0) | x.simd_eq(1.0) | x.simd_eq(-1.0) & is_whole;
    let size = is_one.select(one, exp(simd, y * log(simd, x.abs())));
    let is_odd = is_whole & (y * 0.5).floor().simd_lt(y * 0.5);
    let is_complex = x.simd_lt(0.0) & x.simd_gt(f64::NEG_INFINITY) & !is_whole;
    is_complex.select(splat(simd, f64::NAN), is_odd.select(size.copysign(x), size))
}
