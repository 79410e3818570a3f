//! Elementwise functions of dense elements of any type. Each fills its result, which may overwrite an argument.

use std::cell::Cell;

use tenstow_core::DType;
use tenstow_core::primitive::{Binary, Unary};

use super::cast::in_pieces;
use super::integer::{self, with_unsigned};
use super::{float32, float64};
use crate::cells::{self, ByteCells};
use crate::simd::Isa;
use crate::simd::chunks::{each_pair, each_triple};

/// Sets every element to the low bytes of `bits`.
#[allow(clippy::unnecessary_cast)]
pub fn fill(dtype: DType, bits: u64, to: ByteCells<'_>) {
    with_unsigned!(dtype.size(), |T| cells::fill(to.of(), bits as T));
}

#[inline]
pub fn unary(isa: Isa, op: Unary, dtype: DType, from: ByteCells<'_>, to: ByteCells<'_>) {
    match dtype {
        DType::F32 => float32::unary(isa, op, from.of(), to.of()),
        DType::F64 => float64::unary(isa, op, from.of(), to.of()),
        DType::F16 | DType::BF16 => in_pieces(isa, [(dtype, from)], DType::F32, (dtype, to), |[x]| {
            float32::unary(isa, op, x.of(), x.of());
        }),
        _ => integer::unary(isa, op, dtype, from, to),
    }
}

/// Applies a function to arguments of `dtype`. A comparison gives booleans.
#[inline]
pub fn binary(isa: Isa, op: Binary, dtype: DType, from @ [left, right]: [ByteCells<'_>; 2], to: ByteCells<'_>) {
    match (dtype, op.is_comparison()) {
        (DType::F32, false) => float32::binary(isa, op, [left.of(), right.of()], to.of()),
        (DType::F32, true) => compare::<f32>(isa, op, [left.of(), right.of()], to.of()),
        (DType::F64, false) => float64::binary(isa, op, [left.of(), right.of()], to.of()),
        (DType::F64, true) => compare::<f64>(isa, op, [left.of(), right.of()], to.of()),
        (DType::F16 | DType::BF16, _) => binary_of_halves(isa, op, dtype, from, to),
        _ => integer::binary(isa, op, dtype, from, to),
    }
}

fn binary_of_halves(isa: Isa, op: Binary, dtype: DType, from: [ByteCells<'_>; 2], to: ByteCells<'_>) {
    let target = if op.is_comparison() { DType::Bool } else { dtype };
    in_pieces(isa, from.map(|cells| (dtype, cells)), DType::F32, (target, to), |[a, b]| {
        float32::binary(isa, op, [a.of(), b.of()], a.of());
    });
}

#[inline(never)]
fn compare<T: Copy + PartialOrd>(isa: Isa, op: Binary, from: [&[Cell<T>]; 2], to: &[Cell<u8>]) {
    match op {
        Binary::Equal => each_pair(isa, from, to, |a, b| u8::from(a == b)),
        Binary::Less => each_pair(isa, from, to, |a, b| u8::from(a < b)),
        _ => each_pair(isa, from, to, |a, b| u8::from(a <= b)),
    }
}

/// Sets `to` to `a` where the booleans of `condition` hold, and to `b` elsewhere.
pub fn select(isa: Isa, dtype: DType, [condition, a, b]: [ByteCells<'_>; 3], to: ByteCells<'_>) {
    with_unsigned!(dtype.size(), |T| {
        // Masks, since a choice would become a load from a chosen address.
        let choose = |holds: u8, a: T, b: T| b ^ (a ^ b) & T::from(holds != 0).wrapping_neg();
        each_triple(isa, (condition.of(), a.of(), b.of()), to.of(), choose)
    });
}
