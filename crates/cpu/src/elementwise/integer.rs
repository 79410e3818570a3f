//! Elementwise functions of dense integers and booleans, each in its own width. A result may overwrite an argument.
//!
//! Any byte but zero is true, and a result that is true is 1.

use tenstow_core::DType;
use tenstow_core::primitive::{Binary, Unary};

use crate::cells::ByteCells;
use crate::simd::Isa;
use crate::simd::chunks::{each, each_pair};
use crate::simd::math64::ROUNDER;

/// Runs `$body` with `$name` naming the type of the first pattern that `$value` matches.
macro_rules! with_type {
    ($value:expr, {$($pattern:pat => $type:ty),*}, |$name:ident| $body:expr) => {
        match $value {
            $($pattern => {
                type $name = $type;
                $body
            })*
        }
    };
}
pub(crate) use with_type;

/// Runs `$body` with `$name` naming the unsigned integer of `$size` bytes, for work to which signs make no difference.
macro_rules! with_unsigned {
    ($size:expr, |$name:ident| $body:expr) => {
        $crate::elementwise::integer::with_type!($size, {1 => u8, 2 => u16, 4 => u32, _ => u64}, |$name| $body)
    };
}
pub(crate) use with_unsigned;

/// Runs `$body` with `$name` naming the integer type `$dtype`.
macro_rules! with_integer {
    ($dtype:expr, |$name:ident| $body:expr) => {{
        use tenstow_core::DType::*;
        $crate::elementwise::integer::with_type!(
            $dtype,
            {I8 => i8, I16 => i16, I32 => i32, I64 => i64, U16 => u16, U32 => u32, U64 => u64, _ => u8},
            |$name| $body
        )
    }};
}
pub(crate) use with_integer;

pub fn unary(isa: Isa, op: Unary, dtype: DType, from: ByteCells<'_>, to: ByteCells<'_>) {
    match op {
        Unary::Not if dtype == DType::Bool => each(isa, from.of(), to.of(), |x: u8| u8::from(x == 0)),
        Unary::Not => each(isa, from.of(), to.of(), |x: u8| !x),
        Unary::Neg => with_unsigned!(dtype.size(), |T| each(isa, from.of(), to.of(), T::wrapping_neg)),
        Unary::Abs => with_integer!(dtype, |T| each(isa, from.of(), to.of(), |x: T| x.abs_diff(0))),
        Unary::Sign => {
            with_integer!(dtype, |T| each(isa, from.of(), to.of(), |x: T| x.clamp(T::saturating_sub(0, 1), 1)))
        }
        op => unreachable!("{op:?} is not defined on integers"),
    }
}

#[allow(clippy::unnecessary_cast)]
pub fn binary(isa: Isa, op: Binary, dtype: DType, [left, right]: [ByteCells<'_>; 2], to: ByteCells<'_>) {
    macro_rules! pairs {
        (bytes, $function:expr) => {
            each_pair::<u8, u8>(isa, [left.of(), right.of()], to.of(), $function)
        };
        (unsigned $name:ident, $function:expr) => {
            with_unsigned!(dtype.size(), |$name| each_pair::<$name, _>(
                isa,
                [left.of(), right.of()],
                to.of(),
                $function
            ))
        };
        ($name:ident, $function:expr) => {
            with_integer!(dtype, |$name| each_pair::<$name, _>(isa, [left.of(), right.of()], to.of(), $function))
        };
    }
    match op {
        _ if dtype == DType::Bool => match op {
            Binary::And | Binary::Min => pairs!(bytes, |a, b| a.min(b).min(1)),
            Binary::Or | Binary::Max => pairs!(bytes, |a, b| (a | b).min(1)),
            Binary::Xor => pairs!(bytes, |a, b| a.min(1) ^ b.min(1)),
            Binary::Equal => pairs!(bytes, |a, b| a.min(1) ^ b.min(1) ^ 1),
            Binary::Less => pairs!(bytes, |a, b| b.min(1).saturating_sub(a)),
            Binary::LessOrEqual => pairs!(bytes, |a, b| a.min(1).saturating_sub(b) ^ 1),
            op => unreachable!("{op:?} is not defined on booleans"),
        },
        Binary::And => pairs!(bytes, |a, b| a & b),
        Binary::Or => pairs!(bytes, |a, b| a | b),
        Binary::Xor => pairs!(bytes, |a, b| a ^ b),
        Binary::Add => pairs!(unsigned T, T::wrapping_add),
        Binary::Sub => pairs!(unsigned T, T::wrapping_sub),
        Binary::Mul => pairs!(unsigned T, T::wrapping_mul),
        Binary::Equal => pairs!(unsigned T, |a, b| u8::from(a == b)),
        Binary::ShiftLeft => pairs!(unsigned T, |a, b| if b < T::BITS as T { a.wrapping_shl(b as u32) } else { 0 }),
        Binary::ShiftRight => pairs!(T, T::shifted_right),
        Binary::Min => pairs!(T, Ord::min),
        Binary::Max => pairs!(T, Ord::max),
        Binary::Less => pairs!(T, |a, b| u8::from(a < b)),
        Binary::LessOrEqual => pairs!(T, |a, b| u8::from(a <= b)),
        Binary::Div => pairs!(T, T::quotient),
        Binary::Rem | Binary::Mod => pairs!(T, move |a, b| a.remainder(b, op == Binary::Mod)),
        Binary::Pow => with_integer!(dtype, |T| {
            let pairs = left.of::<T>().iter().zip(right.of::<T>());
            pairs.zip(to.of::<T>()).for_each(|((a, b), to)| to.set(a.get().power(b.get())));
        }),
        Binary::LogAddExp => unreachable!("{op:?} is not defined on integers"),
    }
}

/// The functions that are defined for every pair of integers, where Rust's own would panic.
trait Total {
    fn shifted_right(self, bits: Self) -> Self;
    fn quotient(self, divisor: Self) -> Self;
    /// The remainder with the sign of the divisor if `floored`, or else of the dividend.
    fn remainder(self, divisor: Self, floored: bool) -> Self;
    fn power(self, exponent: Self) -> Self;
}

macro_rules! total {
    ($($type:ty: $unsigned:ty),*) => {$(
        #[allow(unused_comparisons, clippy::absurd_extreme_comparisons)]
        impl Total for $type {
            #[inline(always)]
            fn shifted_right(self, bits: Self) -> Self {
                let most = Self::BITS as $unsigned - 1;
                let shifted = self.wrapping_shr((bits as $unsigned).min(most) as u32);
                if bits as $unsigned > most { shifted >> 1 } else { shifted }
            }

            #[inline(always)]
            fn quotient(self, divisor: Self) -> Self {
                let quotient = if Self::BITS <= 32 {
                    // Vectors divide only floats, whose quotient is close enough to give the right integer.
                    ((self as f64 / divisor as f64).trunc() + ROUNDER).to_bits() as Self
                } else {
                    // Small operands take a quicker instruction, and mixed signs would make that choice unpredictable.
                    let size = (self.abs_diff(0) / divisor.abs_diff(0).max(1)) as Self;
                    if self ^ divisor < 0 { size.wrapping_neg() } else { size }
                };
                if divisor == 0 { 0 } else { quotient }
            }

            #[inline(always)]
            fn remainder(self, divisor: Self, floored: bool) -> Self {
                let rest = self.wrapping_sub(self.quotient(divisor).wrapping_mul(divisor));
                let is_moved = floored & (rest != 0) & (rest ^ divisor < 0);
                if divisor == 0 { 0 } else { rest.wrapping_add(if is_moved { divisor } else { 0 }) }
            }

            fn power(self, exponent: Self) -> Self {
                match u32::try_from(i128::from(exponent)) {
                    Ok(exponent) => self.wrapping_pow(exponent),
                    Err(_) if self.abs_diff(0) == 1 => self.wrapping_pow((exponent & 1) as u32),
                    Err(_) => 0,
                }
            }
        }
    )*};
}
total!(i8: u8, i16: u16, i32: u32, i64: u64, u8: u8, u16: u16, u32: u32, u64: u64);
