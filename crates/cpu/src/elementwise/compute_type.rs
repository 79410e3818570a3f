//! Arithmetic on every element type, through four compute types.
//!
//! Half floats compute as `f32`, and booleans and narrow integers as `i64`. That keeps the number of compiled loops
//! small, while the types that carry real work pay nothing.

use std::cell::Cell;
use std::ops::{Add, Mul};

use bytemuck::Pod;
use half::{bf16, f16};
use tenstow_core::primitive::{Binary, Unary};
use tenstow_core::{DType, Scalar};

use super::float32;
use crate::cells::ByteCells;
use crate::simd::Isa;
use crate::view::UntypedMatrix;

/// Runs `$body` with `$compute` naming the type in which `$dtype` computes.
macro_rules! with_compute_type {
    ($dtype:expr, |$compute:ident| $body:expr) => {
        match $dtype {
            tenstow_core::DType::F32 | tenstow_core::DType::F16 | tenstow_core::DType::BF16 => {
                type $compute = f32;
                $body
            }
            tenstow_core::DType::F64 => {
                type $compute = f64;
                $body
            }
            tenstow_core::DType::U64 => {
                type $compute = u64;
                $body
            }
            _ => {
                type $compute = i64;
                $body
            }
        }
    };
}
pub(crate) use with_compute_type;

/// A type in which arithmetic is done: `f32`, `f64`, `i64` or `u64`.
pub trait ComputeType: Pod + PartialOrd + Send {
    const DTYPE: DType;

    fn from_scalar(value: Scalar) -> Self;
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// Reads a matrix of `dtype` into the start of `to`, densely.
    fn widen(dtype: DType, from: UntypedMatrix<'_>, to: &[Cell<Self>]);
    /// Writes dense values from the start of `from` to a matrix of `dtype`.
    fn narrow(dtype: DType, from: &[Cell<Self>], to: UntypedMatrix<'_>);
    /// Rounds or wraps values to those that `dtype` can hold.
    fn round_to(dtype: DType, values: &[Cell<Self>]);
    /// Converts values to `dtype`, and writes them in the compute type of `dtype`.
    fn cast(from: &[Cell<Self>], dtype: DType, to: ByteCells<'_>);
    fn unary(isa: Isa, op: Unary, from: &[Cell<Self>], to: &[Cell<Self>]);
    /// Applies any binary function but a comparison.
    fn binary(isa: Isa, op: Binary, left: &[Cell<Self>], right: &[Cell<Self>], to: &[Cell<Self>]);
}

#[inline(always)]
fn each<A: Copy, R: Copy>(from: &[Cell<A>], to: &[Cell<R>], function: impl Fn(A) -> R) {
    from.iter().zip(to).for_each(|(from, to)| to.set(function(from.get())));
}

#[inline(always)]
fn each_pair<A: Copy, R: Copy>(left: &[Cell<A>], right: &[Cell<A>], to: &[Cell<R>], function: impl Fn(A, A) -> R) {
    left.iter().zip(right).zip(to).for_each(|((a, b), to)| to.set(function(a.get(), b.get())));
}

/// Applies a comparison, whose results are ones and zeros.
pub fn compare<C: ComputeType>(op: Binary, left: &[Cell<C>], right: &[Cell<C>], to: &[Cell<i64>]) {
    match op {
        Binary::Equal => each_pair(left, right, to, |a, b| i64::from(a == b)),
        Binary::Less => each_pair(left, right, to, |a, b| i64::from(a < b)),
        _ => each_pair(left, right, to, |a, b| i64::from(a <= b)),
    }
}

/// Implements the conversions of one compute type. Each narrow type comes with the functions that widen and narrow it.
macro_rules! conversions {
    ($compute:ty, $compute_dtype:ident, $($dtype:ident: $narrow:ty, $up:expr, $down:expr;)*) => {
        const DTYPE: DType = DType::$compute_dtype;

        fn from_scalar(value: Scalar) -> Self {
            match value {
                Scalar::Float(value) => value as Self,
                Scalar::Int(value) => value as Self,
            }
        }

        fn widen(dtype: DType, from: UntypedMatrix<'_>, to: &[Cell<Self>]) {
            let to = from.grid.dense().over(to, 0);
            match dtype {
                $(DType::$dtype => from.of::<$narrow>().convert(to, $up),)*
                _ => from.of().copy_scalar(to),
            }
        }

        fn narrow(dtype: DType, from: &[Cell<Self>], to: UntypedMatrix<'_>) {
            let from = to.grid.dense().over(from, 0);
            match dtype {
                $(DType::$dtype => from.convert(to.of::<$narrow>(), $down),)*
                _ => from.copy_scalar(to.of()),
            }
        }

        #[allow(unused_variables)]
        fn round_to(dtype: DType, values: &[Cell<Self>]) {
            $(if dtype == DType::$dtype {
                let (up, down): (fn($narrow) -> Self, fn(Self) -> $narrow) = ($up, $down);
                values.iter().for_each(|value| value.set(up(down(value.get()))));
            })*
        }

        fn cast(from: &[Cell<Self>], dtype: DType, to: ByteCells<'_>) {
            if dtype == DType::Bool {
                return each(from, to.of(), |value| i64::from(value != 0 as $compute));
            }
            with_compute_type!(dtype, |To| {
                each(from, to.of(), |value| value as To);
                To::round_to(dtype, &to.of()[..from.len()]);
            })
        }
    };
}

macro_rules! sum_and_product {
    ($sum:expr, $product:expr) => {
        #[inline(always)]
        fn plus(self, other: Self) -> Self {
            $sum(self, other)
        }

        #[inline(always)]
        fn times(self, other: Self) -> Self {
            $product(self, other)
        }
    };
}

fn float_unary(op: Unary) -> fn(f64) -> f64 {
    fn sigmoid(x: f64) -> f64 {
        1.0 / (1.0 + (-x).exp())
    }
    match op {
        Unary::Neg => |x| -x,
        Unary::Abs => f64::abs,
        Unary::Sign => |x| if x == 0.0 { x } else { x.signum() },
        Unary::Not => |x| f64::from(x == 0.0),
        Unary::Floor => f64::floor,
        Unary::Ceil => f64::ceil,
        Unary::Round => f64::round_ties_even,
        Unary::Sqrt => f64::sqrt,
        Unary::Exp => f64::exp,
        Unary::Log => f64::ln,
        Unary::Expm1 => f64::exp_m1,
        Unary::Log1p => f64::ln_1p,
        Unary::Sin => f64::sin,
        Unary::Cos => f64::cos,
        Unary::Tan => f64::tan,
        Unary::Asin => f64::asin,
        Unary::Acos => f64::acos,
        Unary::Atan => f64::atan,
        Unary::Sinh => f64::sinh,
        Unary::Cosh => f64::cosh,
        Unary::Tanh => f64::tanh,
        Unary::Asinh => libm::asinh,
        Unary::Acosh => |x| if x < 1.0 { f64::NAN } else { libm::acosh(x) },
        Unary::Atanh => libm::atanh,
        Unary::Erf => libm::erf,
        Unary::Sigmoid => sigmoid,
        Unary::Softplus => |x| x.max(0.0) + (-x.abs()).exp().ln_1p(),
        Unary::Gelu => |x| 0.5 * x * libm::erfc(-x * std::f64::consts::FRAC_1_SQRT_2),
        Unary::GeluTanh => |x| x * sigmoid((8.0 / std::f64::consts::PI).sqrt() * (x + 0.044_715 * x * x * x)),
        Unary::Silu => |x| x * sigmoid(x),
        Unary::HardSwish => |x| x * (x / 6.0 + 0.5).clamp(0.0, 1.0),
    }
}

macro_rules! float_binary {
    ($op:expr, $left:expr, $right:expr, $to:expr) => {
        match $op {
            Binary::Add => each_pair($left, $right, $to, |a, b| a + b),
            Binary::Sub => each_pair($left, $right, $to, |a, b| a - b),
            Binary::Mul => each_pair($left, $right, $to, |a, b| a * b),
            Binary::Div => each_pair($left, $right, $to, |a, b| a / b),
            Binary::Rem => each_pair($left, $right, $to, |a, b| a % b),
            Binary::Mod => each_pair($left, $right, $to, |a, b| match a % b {
                0.0 => Self::copysign(0.0, b),
                rest if (rest < 0.0) != (b < 0.0) => rest + b,
                rest => rest,
            }),
            Binary::Pow => each_pair($left, $right, $to, Self::powf),
            Binary::Min => each_pair($left, $right, $to, |a, b| if a < b || a.is_nan() { a } else { b }),
            Binary::Max => each_pair($left, $right, $to, |a, b| if a > b || a.is_nan() { a } else { b }),
            // Equal infinities have no difference.
            Binary::LogAddExp => {
                each_pair($left, $right, $to, |a, b| a.max(b) + if a == b { 0.0 } else { -(a - b).abs() }.exp().ln_1p())
            }
            op => unreachable!("{op:?} is not defined on floats"),
        }
    };
}

impl ComputeType for f32 {
    conversions!(f32, F32, F16: f16, f16::to_f32, f16::from_f32; BF16: bf16, bf16::to_f32, bf16::from_f32;);
    sum_and_product!(Add::add, Mul::mul);

    fn unary(isa: Isa, op: Unary, from: &[Cell<Self>], to: &[Cell<Self>]) {
        if !float32::unary(isa, op, from, to) {
            let function = float_unary(op);
            each(from, to, |x| function(x.into()) as f32);
        }
    }

    fn binary(isa: Isa, op: Binary, left: &[Cell<Self>], right: &[Cell<Self>], to: &[Cell<Self>]) {
        if !float32::binary(isa, op, left, right, to) {
            float_binary!(op, left, right, to);
        }
    }
}

impl ComputeType for f64 {
    conversions!(f64, F64,);
    sum_and_product!(Add::add, Mul::mul);

    fn unary(_: Isa, op: Unary, from: &[Cell<Self>], to: &[Cell<Self>]) {
        each(from, to, float_unary(op));
    }

    fn binary(_: Isa, op: Binary, left: &[Cell<Self>], right: &[Cell<Self>], to: &[Cell<Self>]) {
        float_binary!(op, left, right, to);
    }
}

macro_rules! integer_arithmetic {
    () => {
        sum_and_product!(Self::wrapping_add, Self::wrapping_mul);

        fn unary(_: Isa, op: Unary, from: &[Cell<Self>], to: &[Cell<Self>]) {
            match op {
                Unary::Neg => each(from, to, Self::wrapping_neg),
                Unary::Abs => each(from, to, |x| i128::from(x).unsigned_abs() as Self),
                Unary::Sign => each(from, to, |x| i128::from(x).signum() as Self),
                Unary::Not => each(from, to, |x| !x),
                op => unreachable!("{op:?} is not defined on integers"),
            }
        }

        fn binary(_: Isa, op: Binary, left: &[Cell<Self>], right: &[Cell<Self>], to: &[Cell<Self>]) {
            let negative = |x: Self| i128::from(x) < 0;
            let shift = |bits: Self| u32::try_from(bits).unwrap_or(u32::MAX);
            match op {
                Binary::Add => each_pair(left, right, to, Self::wrapping_add),
                Binary::Sub => each_pair(left, right, to, Self::wrapping_sub),
                Binary::Mul => each_pair(left, right, to, Self::wrapping_mul),
                Binary::Div => each_pair(left, right, to, |a, b| if b == 0 { 0 } else { a.wrapping_div(b) }),
                Binary::Rem => each_pair(left, right, to, |a, b| a.checked_rem(b).unwrap_or(0)),
                Binary::Mod => each_pair(left, right, to, |a, b| match a.checked_rem(b).unwrap_or(0) {
                    rest if rest != 0 && negative(rest) != negative(b) => rest + b,
                    rest => rest,
                }),
                Binary::Pow => each_pair(left, right, to, |a, b| match u32::try_from(b) {
                    Ok(power) => a.wrapping_pow(power),
                    Err(_) if i128::from(a).abs() == 1 => a.wrapping_pow((b & 1) as u32),
                    Err(_) => 0,
                }),
                Binary::Min => each_pair(left, right, to, Ord::min),
                Binary::Max => each_pair(left, right, to, Ord::max),
                Binary::And => each_pair(left, right, to, |a, b| a & b),
                Binary::Or => each_pair(left, right, to, |a, b| a | b),
                Binary::Xor => each_pair(left, right, to, |a, b| a ^ b),
                Binary::ShiftLeft => each_pair(left, right, to, |a, b| a.unbounded_shl(shift(b))),
                Binary::ShiftRight => each_pair(left, right, to, |a, b| a.unbounded_shr(shift(b))),
                op => unreachable!("{op:?} is a comparison"),
            }
        }
    };
}

impl ComputeType for i64 {
    conversions!(i64, I64,
        I8: i8, i64::from, |x| x as i8;
        I16: i16, i64::from, |x| x as i16;
        I32: i32, i64::from, |x| x as i32;
        U8: u8, i64::from, |x| x as u8;
        U16: u16, i64::from, |x| x as u16;
        U32: u32, i64::from, |x| x as u32;
        Bool: u8, |x| i64::from(x != 0), |x| x as u8 & 1;
    );
    integer_arithmetic!();
}

impl ComputeType for u64 {
    conversions!(u64, U64,);
    integer_arithmetic!();
}
