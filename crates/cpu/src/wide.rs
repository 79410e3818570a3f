//! Arithmetic on every element type, through four wide ones.
//!
//! Half floats compute as `f32`, and booleans and narrow integers as `i64`. That keeps the number of compiled loops
//! small, while the types that carry real work pay nothing.

use std::ops::{Add, Mul};

use bytemuck::Pod;
use half::{bf16, f16};
use tenstow_core::primitive::{Binary, Unary};
use tenstow_core::{DType, Scalar};

use crate::matrix::Grid;
use crate::shared::{Shared, Storage};
use crate::simd::{Isa, elementwise};

/// Runs `$body` with `$wide` naming the type in which `$dtype` computes.
macro_rules! with_wide {
    ($dtype:expr, |$wide:ident| $body:expr) => {
        match $dtype {
            tenstow_core::DType::F32 | tenstow_core::DType::F16 | tenstow_core::DType::BF16 => {
                type $wide = f32;
                $body
            }
            tenstow_core::DType::F64 => {
                type $wide = f64;
                $body
            }
            tenstow_core::DType::U64 => {
                type $wide = u64;
                $body
            }
            _ => {
                type $wide = i64;
                $body
            }
        }
    };
}
pub(crate) use with_wide;

/// Part of a tensor: its storage, and a grid with its offset there.
pub type Patch<'a> = (Storage<'a>, (Grid, usize));

pub trait Wide: Pod + PartialOrd + Send {
    const DTYPE: DType;

    fn from_scalar(value: Scalar) -> Self;
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// Reads a patch of `dtype` into the start of `to`, densely.
    fn widen(dtype: DType, from: Patch<'_>, to: &[Shared<Self>]);
    /// The reverse of `widen`.
    fn narrow(dtype: DType, from: &[Shared<Self>], to: Patch<'_>);
    /// Rounds or wraps values to those that `dtype` can hold.
    fn confine(dtype: DType, values: &[Shared<Self>]);
    /// Converts values to `dtype`, held in its wide type.
    fn cast(from: &[Shared<Self>], dtype: DType, to: Storage<'_>);
    fn unary(isa: Isa, op: Unary, from: &[Shared<Self>], to: &[Shared<Self>]);
    /// Any binary function but a comparison.
    fn binary(isa: Isa, op: Binary, left: &[Shared<Self>], right: &[Shared<Self>], to: &[Shared<Self>]);
}

#[inline(always)]
fn each<A: Copy, R: Copy>(from: &[Shared<A>], to: &[Shared<R>], function: impl Fn(A) -> R) {
    from.iter().zip(to).for_each(|(from, to)| to.set(function(from.get())));
}

#[inline(always)]
fn each_pair<A: Copy, R: Copy>(
    left: &[Shared<A>],
    right: &[Shared<A>],
    to: &[Shared<R>],
    function: impl Fn(A, A) -> R,
) {
    left.iter().zip(right).zip(to).for_each(|((a, b), to)| to.set(function(a.get(), b.get())));
}

pub fn compare<W: Wide>(op: Binary, left: &[Shared<W>], right: &[Shared<W>], to: &[Shared<i64>]) {
    match op {
        Binary::Equal => each_pair(left, right, to, |a, b| i64::from(a == b)),
        Binary::Less => each_pair(left, right, to, |a, b| i64::from(a < b)),
        _ => each_pair(left, right, to, |a, b| i64::from(a <= b)),
    }
}

/// The conversions of one wide type. Each narrow type comes with the functions to the wide type and back.
macro_rules! conversions {
    ($wide:ty, $own:ident, $($dtype:ident: $narrow:ty, $up:expr, $down:expr;)*) => {
        const DTYPE: DType = DType::$own;

        fn from_scalar(value: Scalar) -> Self {
            match value {
                Scalar::Float(value) => value as Self,
                Scalar::Int(value) => value as Self,
            }
        }

        fn widen(dtype: DType, (storage, (grid, offset)): Patch<'_>, to: &[Shared<Self>]) {
            let to = Grid::rows(grid.rows, grid.columns, grid.columns).over(to, 0);
            match dtype {
                $(DType::$dtype => grid.over(storage.of::<$narrow>(), offset).convert(to, $up),)*
                _ => grid.over(storage.of(), offset).copy_plainly(to),
            }
        }

        fn narrow(dtype: DType, from: &[Shared<Self>], (storage, (grid, offset)): Patch<'_>) {
            let from = Grid::rows(grid.rows, grid.columns, grid.columns).over(from, 0);
            match dtype {
                $(DType::$dtype => from.convert(grid.over(storage.of::<$narrow>(), offset), $down),)*
                _ => from.copy_plainly(grid.over(storage.of(), offset)),
            }
        }

        #[allow(unused_variables)]
        fn confine(dtype: DType, values: &[Shared<Self>]) {
            $(if dtype == DType::$dtype {
                let (up, down): (fn($narrow) -> Self, fn(Self) -> $narrow) = ($up, $down);
                values.iter().for_each(|value| value.set(up(down(value.get()))));
            })*
        }

        fn cast(from: &[Shared<Self>], dtype: DType, to: Storage<'_>) {
            if dtype == DType::Bool {
                return each(from, to.of(), |value| i64::from(value != 0 as $wide));
            }
            with_wide!(dtype, |To| {
                each(from, to.of(), |value| value as To);
                To::confine(dtype, &to.of()[..from.len()]);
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

impl Wide for f32 {
    conversions!(f32, F32, F16: f16, f16::to_f32, f16::from_f32; BF16: bf16, bf16::to_f32, bf16::from_f32;);
    sum_and_product!(Add::add, Mul::mul);

    fn unary(isa: Isa, op: Unary, from: &[Shared<Self>], to: &[Shared<Self>]) {
        if !elementwise::unary(isa, op, from, to) {
            let function = float_unary(op);
            each(from, to, |x| function(x.into()) as f32);
        }
    }

    fn binary(isa: Isa, op: Binary, left: &[Shared<Self>], right: &[Shared<Self>], to: &[Shared<Self>]) {
        if !elementwise::binary(isa, op, left, right, to) {
            float_binary!(op, left, right, to);
        }
    }
}

impl Wide for f64 {
    conversions!(f64, F64,);
    sum_and_product!(Add::add, Mul::mul);

    fn unary(_: Isa, op: Unary, from: &[Shared<Self>], to: &[Shared<Self>]) {
        each(from, to, float_unary(op));
    }

    fn binary(_: Isa, op: Binary, left: &[Shared<Self>], right: &[Shared<Self>], to: &[Shared<Self>]) {
        float_binary!(op, left, right, to);
    }
}

macro_rules! integer_arithmetic {
    () => {
        sum_and_product!(Self::wrapping_add, Self::wrapping_mul);

        fn unary(_: Isa, op: Unary, from: &[Shared<Self>], to: &[Shared<Self>]) {
            match op {
                Unary::Neg => each(from, to, Self::wrapping_neg),
                Unary::Abs => each(from, to, |x| i128::from(x).unsigned_abs() as Self),
                Unary::Sign => each(from, to, |x| i128::from(x).signum() as Self),
                Unary::Not => each(from, to, |x| !x),
                op => unreachable!("{op:?} is not defined on integers"),
            }
        }

        fn binary(_: Isa, op: Binary, left: &[Shared<Self>], right: &[Shared<Self>], to: &[Shared<Self>]) {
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

impl Wide for i64 {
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

impl Wide for u64 {
    conversions!(u64, U64,);
    integer_arithmetic!();
}
