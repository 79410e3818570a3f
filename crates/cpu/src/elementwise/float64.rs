//! Elementwise functions of `f64` slices. A result may overwrite an argument.

use std::cell::Cell;
use std::f64::consts::{FRAC_1_SQRT_2, PI};

use fearless_simd::prelude::*;
use tenstow_core::primitive::{Binary, Unary};

use crate::simd::any_width::map_as;
use crate::simd::chunks::{each, each_pair};
use crate::simd::{Isa, inlined, math64, vectorized};

type Doubles<'a> = &'a [Cell<f64>];

pub fn unary(isa: Isa, op: Unary, from: Doubles<'_>, to: Doubles<'_>) {
    let one_by_one = |function: fn(f64) -> f64| from.iter().zip(to).for_each(|(x, to)| to.set(function(x.get())));
    match op {
        Unary::Erf => one_by_one(libm::erf),
        Unary::Gelu => one_by_one(|x| 0.5 * x * libm::erfc(-x * FRAC_1_SQRT_2)),
        Unary::Sign => each(isa, from, to, |x| if x.abs() > 0.0 { 1f64.copysign(x) } else { x }),
        Unary::Sin | Unary::Cos | Unary::Tan if has_huge_angle(isa, &from[..to.len()]) => one_by_one(match op {
            Unary::Sin => f64::sin,
            Unary::Cos => f64::cos,
            _ => f64::tan,
        }),
        _ => vectorized!(isa, |simd| unary_on(simd, op, from, to)),
    }
}

fn has_huge_angle(isa: Isa, angles: Doubles<'_>) -> bool {
    vectorized!(isa, |_simd| {
        let mut count = 0u64;
        for angle in angles {
            count |= u64::from(angle.get().abs() > math64::LARGEST_ANGLE);
        }
        count > 0
    })
}

#[inline(always)]
fn unary_on<S: Simd>(simd: S, op: Unary, from: Doubles<'_>, to: Doubles<'_>) {
    macro_rules! each {
        (|$x:ident| $result:expr) => {
            map_as(simd, [from], to, inlined!(|[$x]: [S::f64s; 1]| $result))
        };
    }
    match op {
        Unary::Neg => each!(|x| -x),
        Unary::Abs => each!(|x| x.abs()),
        Unary::Floor => each!(|x| x.floor()),
        Unary::Ceil => each!(|x| x.ceil()),
        Unary::Round => each!(|x| x.round_ties_even()),
        Unary::Sqrt => each!(|x| x.sqrt()),
        Unary::Exp => each!(|x| math64::exp(simd, x)),
        Unary::Log => each!(|x| math64::log(simd, x)),
        Unary::Expm1 => each!(|x| math64::expm1(simd, x)),
        Unary::Log1p => each!(|x| math64::log1p(simd, x)),
        Unary::Sin | Unary::Cos => each!(|x| math64::sine(simd, x, u64::from(op == Unary::Cos))),
        Unary::Tan => each!(|x| math64::tan(simd, x)),
        Unary::Asin => each!(|x| math64::asin(simd, x)),
        Unary::Acos => each!(|x| math64::acos(simd, x)),
        Unary::Atan => each!(|x| math64::atan(simd, x)),
        Unary::Sinh => each!(|x| math64::sinh(simd, x)),
        Unary::Cosh => each!(|x| math64::cosh(simd, x)),
        Unary::Tanh => each!(|x| math64::tanh(simd, x)),
        Unary::Asinh => each!(|x| math64::asinh(simd, x)),
        Unary::Acosh => each!(|x| math64::acosh(simd, x)),
        Unary::Atanh => each!(|x| math64::atanh(simd, x)),
        Unary::Softplus => each!(|x| math64::softplus(simd, x)),
        Unary::Sigmoid => each!(|x| math64::scaled_sigmoid(simd, S::f64s::splat(simd, 1.0), x)),
        Unary::Silu => each!(|x| math64::scaled_sigmoid(simd, x, x)),
        Unary::GeluTanh => each!(|x| math64::scaled_sigmoid(simd, x, (x + x * 0.044_715 * x * x) * (8.0 / PI).sqrt())),
        Unary::HardSwish => each!(|x| x * math64::clamp(simd, x / 6.0 + 0.5, 0.0, 1.0)),
        Unary::Not | Unary::Sign | Unary::Erf | Unary::Gelu => unreachable!("{op:?} has no form for vectors of floats"),
    }
}

/// Applies any binary function but a comparison.
pub fn binary(isa: Isa, op: Binary, from: [Doubles<'_>; 2], to: Doubles<'_>) {
    let one_by_one = |function: fn(f64, f64) -> f64| {
        from[0].iter().zip(from[1]).zip(to).for_each(|((a, b), to)| to.set(function(a.get(), b.get())));
    };
    match op {
        Binary::Add => each_pair(isa, from, to, |a, b| a + b),
        Binary::Sub => each_pair(isa, from, to, |a, b| a - b),
        Binary::Mul => each_pair(isa, from, to, |a, b| a * b),
        Binary::Div => each_pair(isa, from, to, |a, b| a / b),
        Binary::Min => each_pair(isa, from, to, |a, b| if (a < b) | a.is_nan() { a } else { b }),
        Binary::Max => each_pair(isa, from, to, |a, b| if (a > b) | a.is_nan() { a } else { b }),
        Binary::Pow => one_by_one(f64::powf),
        Binary::Rem => one_by_one(|a, b| a % b),
        Binary::Mod => one_by_one(|a, b| match a % b {
            0.0 => f64::copysign(0.0, b),
            rest if (rest < 0.0) != (b < 0.0) => rest + b,
            rest => rest,
        }),
        // Equal infinities have no difference.
        Binary::LogAddExp => one_by_one(|a, b| a.max(b) + if a == b { 0.0 } else { -(a - b).abs() }.exp().ln_1p()),
        op => unreachable!("{op:?} is not defined on floats"),
    }
}

/// Powers that are precise enough to be rounded to `f32`.
pub fn rough_pow(isa: Isa, from: [Doubles<'_>; 2], to: Doubles<'_>) {
    #[inline(always)]
    fn pow_on<S: Simd>(simd: S, from: [Doubles<'_>; 2], to: Doubles<'_>) {
        map_as(simd, from, to, inlined!(|[x, y]: [S::f64s; 2]| math64::rough_pow(simd, x, y)));
    }
    vectorized!(isa, |simd| pow_on(simd, from, to))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cells::as_cells;

    const SPECIAL: [f64; 12] = [0.0, 0.5, 1.0, 2.0, 3.0, 2.5, 709.7, 710.4, 745.0, f64::MAX, f64::INFINITY, f64::NAN];

    #[test]
    fn vector_maths_is_within_four_units_in_the_last_place() {
        type Exact = fn(f64) -> f64;
        let functions: [(Unary, Exact); 18] = [
            (Unary::Exp, f64::exp),
            (Unary::Log, f64::ln),
            (Unary::Expm1, f64::exp_m1),
            (Unary::Log1p, f64::ln_1p),
            (Unary::Sin, f64::sin),
            (Unary::Cos, f64::cos),
            (Unary::Tan, f64::tan),
            (Unary::Asin, f64::asin),
            (Unary::Acos, f64::acos),
            (Unary::Atan, f64::atan),
            (Unary::Sinh, f64::sinh),
            (Unary::Cosh, f64::cosh),
            (Unary::Tanh, f64::tanh),
            (Unary::Asinh, libm::asinh),
            (Unary::Acosh, |x| if x < 1.0 { f64::NAN } else { libm::acosh(x) }),
            (Unary::Atanh, libm::atanh),
            (Unary::Sigmoid, |x| 1.0 / (1.0 + (-x).exp())),
            (Unary::Softplus, |x| if x < 0.0 { 0.0 } else { x } + (-x.abs()).exp().ln_1p()),
        ];
        let everywhere = (0..1 << 63).step_by(0x0000_9E37_79B9_7F4B).map(f64::from_bits);
        let steps = (0..20_000).map(f64::from).flat_map(|step| [step / 9973.0, step / 26.0, step * PI / 2.0]);
        let mut sizes: Vec<f64> = everywhere.chain(steps).chain(SPECIAL).collect();
        sizes.sort_by(f64::total_cmp);
        let inputs: Vec<f64> = sizes.into_iter().flat_map(|size| [size, -size]).collect();
        for (isa, (op, exact)) in Isa::available().into_iter().flat_map(|isa| functions.map(|each| (isa, each))) {
            let mut got = inputs.clone();
            as_cells(&mut got).chunks(101).for_each(|cells| unary(isa, op, cells, cells));
            for (&x, got) in inputs.iter().zip(got) {
                let close = got.to_bits().abs_diff(exact(x).to_bits()) <= 4 || got.is_nan() && exact(x).is_nan();
                assert!(close, "{op:?}({x:e}) is {got:e} on {}, not {:e}", isa.name(), exact(x));
            }
        }
    }

    #[test]
    fn rough_powers_round_to_the_right_float32() {
        let sizes = SPECIAL.into_iter().chain((-40..40).map(|step| 1.37f64.powi(step))).map(|x| f64::from(x as f32));
        let values: Vec<f64> = sizes.flat_map(|size| [size, -size]).collect();
        for (isa, &base) in Isa::available().into_iter().flat_map(|isa| values.iter().map(move |base| (isa, base))) {
            let (mut bases, mut got) = (vec![base; values.len()], values.clone());
            let cells = as_cells(&mut got);
            rough_pow(isa, [as_cells(&mut bases), cells], cells);
            for (&exponent, got) in values.iter().zip(got) {
                let (got, want) = (got as f32, base.powf(exponent) as f32);
                assert!(got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan(), "{base}^{exponent} is {got}");
            }
        }
    }
}
