//! Four compute types, through which kernels that take one element at a time serve every element type.
//!
//! Half floats compute as `f32`, and booleans and narrow integers as `i64`. That keeps the number of compiled loops
//! small, while the types that carry real work pay nothing.

use std::cell::Cell;
use std::ops::{Add, Mul};

use bytemuck::Pod;
use half::{bf16, f16};
use tenstow_core::primitive::Binary;
use tenstow_core::{DType, Scalar};

use super::dense;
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

    /// Applies any binary function but a comparison.
    #[inline]
    fn binary(isa: Isa, op: Binary, left: &[Cell<Self>], right: &[Cell<Self>], to: &[Cell<Self>]) {
        dense::binary(isa, op, Self::DTYPE, [left, right].map(ByteCells::of_cells), ByteCells::of_cells(to));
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

impl ComputeType for f32 {
    conversions!(f32, F32, F16: f16, f16::to_f32, f16::from_f32; BF16: bf16, bf16::to_f32, bf16::from_f32;);
    sum_and_product!(Add::add, Mul::mul);
}

impl ComputeType for f64 {
    conversions!(f64, F64,);
    sum_and_product!(Add::add, Mul::mul);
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
    sum_and_product!(Self::wrapping_add, Self::wrapping_mul);
}

impl ComputeType for u64 {
    conversions!(u64, U64,);
    sum_and_product!(Self::wrapping_add, Self::wrapping_mul);
}
