//! Elementwise functions of `f32` slices. A result may overwrite an argument.

use fearless_simd::prelude::*;
use tenstow_core::DType;
use tenstow_core::primitive::{Activation, Binary, Unary};

use super::cast::in_pieces;
use super::float64;
use crate::cells::{ByteCells, Floats};
use crate::simd::lanes::{clamp, fold, map, max_or_nan, splat, total};
use crate::simd::{Isa, inlined, math, vectorized};
use crate::view::{Grid, Matrix};

#[inline]
pub fn unary(isa: Isa, op: Unary, from: Floats<'_>, to: Floats<'_>) {
    let row = Grid::rows(1, to.len(), 0);
    if !unary_of_rows(isa, Activation::Unary(op), row.over(from, 0), row.over(to, 0)) {
        unary_in_doubles(isa, op, from, to);
    }
}

/// The rarer functions have only a form for `f64`, whose results are rounded.
fn unary_in_doubles(isa: Isa, op: Unary, from: Floats<'_>, to: Floats<'_>) {
    in_pieces(isa, [typed(from)], DType::F64, typed(to), |[x]| float64::unary(isa, op, x.of(), x.of()));
}

fn typed(cells: Floats<'_>) -> (DType, ByteCells<'_>) {
    (DType::F32, ByteCells::of_cells(cells))
}

pub fn clamp_between(isa: Isa, (low, high): (f32, f32), from: Floats<'_>, to: Floats<'_>) {
    let row = Grid::rows(1, to.len(), 0);
    unary_of_rows(isa, Activation::Clamp(low, high), row.over(from, 0), row.over(to, 0));
}

/// Applies a function if it has a form for `f32` vectors, and says whether it has.
#[inline(never)]
fn unary_of_rows(isa: Isa, function: Activation, from: Matrix<'_>, to: Matrix<'_>) -> bool {
    vectorized!(isa, |simd| unary_on(simd, function, from, to))
}

#[inline(always)]
fn unary_on<S: Simd>(simd: S, function: Activation, from: Matrix<'_>, to: Matrix<'_>) -> bool {
    macro_rules! each {
        (|$x:ident| $result:expr) => {
            for row in 0..to.grid.rows {
                map(simd, [from.row(row)], to.row(row), inlined!(|[$x]: [S::f32s; 1]| $result))
            }
        };
    }
    let op = match function {
        Activation::Unary(op) => op,
        Activation::Clamp(low, high) => {
            each!(|x| clamp(simd, x, low, high));
            return true;
        }
    };
    match op {
        Unary::Neg => each!(|x| -x),
        Unary::Abs => each!(|x| x.abs()),
        Unary::Sign => each!(|x| x.abs().simd_gt(0.0).select(splat(simd, 1.0).copysign(x), x)),
        Unary::Floor => each!(|x| x.floor()),
        Unary::Ceil => each!(|x| x.ceil()),
        Unary::Round => each!(|x| x.round_ties_even()),
        Unary::Sqrt => each!(|x| x.sqrt()),
        Unary::Exp => each!(|x| math::exp(simd, x)),
        Unary::Log => each!(|x| math::log(simd, x)),
        Unary::Softplus => each!(|x| math::softplus(simd, x)),
        Unary::Sin | Unary::Cos if are_moderate_angles(simd, from) => {
            let shift = if op == Unary::Cos { 0.5 } else { 0.0 };
            each!(|x| math::sine(simd, x, shift))
        }
        Unary::Tanh => each!(|x| math::tanh(simd, x)),
        Unary::Erf => each!(|x| math::erf(simd, x)),
        Unary::Sigmoid => each!(|x| math::scaled_sigmoid(simd, splat(simd, 1.0), x)),
        Unary::Gelu => each!(|x| math::gelu(simd, x)),
        Unary::GeluTanh => each!(|x| math::gelu_tanh(simd, x)),
        Unary::Silu => each!(|x| math::scaled_sigmoid(simd, x, x)),
        Unary::HardSwish => each!(|x| x * clamp(simd, x.mul_add(1.0 / 6.0, 0.5), 0.0, 1.0)),
        _ => return false,
    }
    true
}

#[inline(always)]
fn are_moderate_angles<S: Simd>(simd: S, angles: Matrix<'_>) -> bool {
    let mut too_large = 0.0;
    for row in 0..angles.grid.rows {
        let count = inlined!(|count: S::f32s, x: S::f32s| count + truth(simd, x.abs().simd_gt(math::LARGEST_ANGLE)));
        too_large += total::<S>(fold(simd, angles.row(row), 0.0, 0.0, count));
    }
    too_large == 0.0
}

/// Turns a mask into ones and zeros.
#[inline(always)]
fn truth<S: Simd>(simd: S, mask: S::mask32s) -> S::f32s {
    mask.select(splat(simd, 1.0), splat(simd, 0.0))
}

/// Applies a binary function. A comparison gives ones and zeros.
#[inline]
pub fn binary(isa: Isa, op: Binary, from: [Floats<'_>; 2], to: Floats<'_>) {
    if !vectorized!(isa, |simd| binary_on(simd, op, from, to)) {
        binary_in_doubles(isa, op, from, to);
    }
}

fn binary_in_doubles(isa: Isa, op: Binary, from: [Floats<'_>; 2], to: Floats<'_>) {
    in_pieces(isa, from.map(typed), DType::F64, typed(to), |[a, b]| match op {
        Binary::Pow => float64::rough_pow(isa, [a.of(), b.of()], a.of()),
        _ => float64::binary(isa, op, [a.of(), b.of()], a.of()),
    });
}

/// Applies `op` if it has a form for `f32` vectors, and says whether it has.
#[inline(always)]
fn binary_on<S: Simd>(simd: S, op: Binary, from: [Floats<'_>; 2], to: Floats<'_>) -> bool {
    macro_rules! each {
        (|$a:ident, $b:ident| $result:expr) => {
            map(simd, from, to, inlined!(|[$a, $b]: [S::f32s; 2]| $result))
        };
    }
    match op {
        Binary::Add => each!(|a, b| a + b),
        Binary::Sub => each!(|a, b| a - b),
        Binary::Mul => each!(|a, b| a * b),
        Binary::Div => each!(|a, b| a / b),
        Binary::Max => each!(|a, b| max_or_nan::<S>(a, b)),
        Binary::Min => each!(|a, b| -max_or_nan::<S>(-a, -b)),
        Binary::Equal => each!(|a, b| truth(simd, a.simd_eq(b))),
        Binary::Less => each!(|a, b| truth(simd, a.simd_lt(b))),
        Binary::LessOrEqual => each!(|a, b| truth(simd, a.simd_le(b))),
        _ => return false,
    }
    true
}

/// Applies an epilogue's activation in place.
#[inline]
pub fn activate(isa: Isa, activation: Option<Activation>, values: Matrix<'_>) {
    let Some(activation) = activation else { return };
    let Grid { rows, columns, .. } = values.grid;
    let values = if values.grid.is_dense() {
        Grid::rows(1, rows * columns, 0).over(values.cells, values.offset)
    } else {
        values
    };
    if let (false, Activation::Unary(op)) = (unary_of_rows(isa, activation, values, values), activation) {
        (0..values.grid.rows).for_each(|row| unary_in_doubles(isa, op, values.row(row), values.row(row)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cells::as_cells;

    #[test]
    fn vector_maths_keeps_to_its_stated_error() {
        let bounds = [
            (Unary::Exp, 2e-7, 2e-45),
            (Unary::Log, 3e-7, 0.0),
            (Unary::Softplus, 4e-7, 2e-38),
            (Unary::Sin, 0.0, 2e-7),
            (Unary::Cos, 0.0, 2e-7),
            (Unary::Sigmoid, 3e-7, 2e-38),
            (Unary::Tanh, 3e-7, 0.0),
            (Unary::Erf, 3e-7, 2e-45),
            (Unary::Gelu, 2e-7, 2e-7),
            (Unary::GeluTanh, 3e-7, 2e-7),
            (Unary::Silu, 4e-7, 2e-36),
        ];
        let sweep = (0..=u32::MAX).step_by(19_997).map(f32::from_bits);
        let inputs: Vec<f32> = sweep.chain((-110_000..100_000).map(|step| step as f32 / 1000.0)).collect();
        for isa in Isa::available() {
            for (op, relative, absolute) in bounds {
                let mut inputs = inputs.clone();
                if matches!(op, Unary::Sin | Unary::Cos) {
                    let mut huge = [0.0, -2.0 * math::LARGEST_ANGLE];
                    let huge = Grid::rows(1, 2, 0).over(as_cells(&mut huge), 0);
                    assert!(!unary_of_rows(isa, Activation::Unary(op), huge, huge));
                    inputs.retain(|x| x.abs() <= math::LARGEST_ANGLE || x.is_nan());
                }
                let (mut got, mut exact) = (inputs.clone(), inputs.iter().map(|&x| f64::from(x)).collect::<Vec<_>>());
                let (narrow, wide) = (as_cells(&mut got), as_cells(&mut exact));
                unary(isa, op, narrow, narrow);
                float64::unary(isa, op, wide, wide);
                for ((x, got), want) in inputs.iter().zip(got).zip(exact) {
                    let close = (f64::from(got) - want).abs() <= absolute + relative * want.abs();
                    let same = got == want as f32 || got.is_nan() && want.is_nan();
                    assert!(close || same, "{op:?}({x:e}) is {got:e} on {}, not {want:e}", isa.name());
                }
            }
        }
    }
}
