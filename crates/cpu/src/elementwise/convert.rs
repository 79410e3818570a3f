//! Conversions between `f32` and the types whose every value it holds.

use std::cell::Cell;

use fearless_simd::prelude::*;
use tenstow_core::DType;

use super::ComputeType;
use crate::cells::{Floats, store};
use crate::simd::lanes::{clamp, map};
use crate::simd::math::ROUNDER;
use crate::simd::{Isa, Native, inlined, vectorized};
use crate::view::{Grid, Matrix, UntypedMatrix};

pub fn fits_in_float(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F16 | DType::BF16 | DType::U8 | DType::I8 | DType::Bool)
}

/// Reads a matrix of `dtype` into `to`, which has the same shape and adjacent columns.
pub fn widen(isa: Isa, dtype: DType, from: UntypedMatrix<'_>, to: Matrix<'_>) {
    match dtype {
        DType::F32 => from.of().copy_to(isa, to),
        DType::F16 => vectorized!(isa, |simd| widen_f16(simd, from.of(), to)),
        _ => vectorized!(isa, |_simd| match dtype {
            DType::BF16 => from.of().convert(to, |x: u16| f32::from_bits(u32::from(x) << 16)),
            DType::I8 => from.of::<i8>().convert(to, f32::from),
            DType::U8 => from.of::<u8>().convert(to, f32::from),
            _ => from.of().convert(to, |x: u8| f32::from(x.min(1))),
        }),
    }
}

#[inline(always)]
fn widen_f16<S: Native>(simd: S, from: Matrix<'_, u16>, to: Matrix<'_>) {
    let (lanes, Grid { rows, columns, column_stride, .. }) = (S::f32s::LEN, from.grid);
    if column_stride != 1 || columns < lanes {
        return from.convert(to, |bits| half::f16::from_bits(bits).to_f32());
    }
    for row in 0..rows {
        let (from, to): (&[Cell<u16>], _) = (from.row(row), to.row(row));
        for (from, to) in from.chunks_exact(lanes).zip(to.chunks_exact(lanes)) {
            store::<S>(simd.load_f16(from), to);
        }
        if !columns.is_multiple_of(lanes) {
            store::<S>(simd.load_f16(&from[columns - lanes..]), &to[columns - lanes..]);
        }
    }
}

/// Writes dense values, all of which `dtype` holds, to a matrix of that type.
pub fn narrow(isa: Isa, dtype: DType, from: Floats<'_>, to: UntypedMatrix<'_>) {
    let dense = to.grid.dense().over(from, 0);
    match dtype {
        DType::F32 => dense.copy_to(isa, to.of()),
        DType::F16 | DType::BF16 => f32::narrow(dtype, from, to),
        _ => {
            vectorized!(isa, |_simd| dense.convert(to.of(), |x| (x + ROUNDER).to_bits() as u8))
        }
    }
}

/// Sets `to` to the values of `from` as `dtype` would hold them.
pub fn cast(isa: Isa, dtype: DType, from: Floats<'_>, to: Floats<'_>) {
    if !dtype.is_float() {
        return vectorized!(isa, |simd| cast_to_byte(simd, dtype, from, to));
    }
    vectorized!(isa, |simd| round_to_float(simd, dtype, from, to))
}

#[inline(always)]
fn round_to_float<S: Simd>(simd: S, dtype: DType, from: Floats<'_>, to: Floats<'_>) {
    match dtype {
        DType::F16 => map(simd, [from], to, inlined!(|[x]: [S::f32s; 1]| round_to_f16(simd, x))),
        DType::BF16 => map(simd, [from], to, inlined!(|[x]: [S::f32s; 1]| round_to_bf16::<S>(x))),
        _ => crate::cells::copy(from, to),
    }
}

#[inline(always)]
fn round_to_f16<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    // Adding 2^13 times the value's power of two rounds away the 13 bits that `f16` lacks.
    let power = S::f32s::from_bits(x.to_bits() & f32::INFINITY.to_bits());
    let rounder = clamp(simd, power, 2f32.powi(-14), 2f32.powi(16)) * 2f32.powi(13);
    // Scaling up and back turns what is too large for `f16` into infinity.
    ((x.abs() + rounder - rounder) * 2f32.powi(112) * 2f32.powi(-112)).copysign(x)
}

#[inline(always)]
fn round_to_bf16<S: Simd>(x: S::f32s) -> S::f32s {
    let bits = x.to_bits();
    x.is_nan().select(x, S::f32s::from_bits((bits + ((bits >> 16) & 1) + 0x7FFF) & 0xFFFF_0000))
}

#[inline(always)]
fn cast_to_byte<S: Simd>(simd: S, dtype: DType, from: Floats<'_>, to: Floats<'_>) {
    macro_rules! each {
        (|$x:ident| $result:expr) => {
            map(simd, [from], to, inlined!(|[$x]: [S::f32s; 1]| $result))
        };
    }
    match dtype {
        DType::U8 => each!(|x| (x.to_int::<S::i32s>() & 0xFF).to_float()),
        DType::I8 => each!(|x| (x.to_int::<S::i32s>() << 24 >> 24).to_float()),
        _ => each!(|x| x.simd_eq(0.0).select(S::f32s::splat(simd, 0.0), S::f32s::splat(simd, 1.0))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cells::as_cells;

    #[test]
    fn vectors_round_to_half_floats_as_single_values_do() {
        // Each pattern of the high bits, with low bits at and around a tie of either type.
        let low_bits = [0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xEFFF, 0xF000];
        let values: Vec<f32> =
            (0..1 << 16).flat_map(|high| low_bits.map(|low| f32::from_bits(high << 16 | low))).collect();
        for (isa, dtype) in Isa::available().into_iter().flat_map(|isa| [(isa, DType::F16), (isa, DType::BF16)]) {
            let (mut got, mut want) = (values.clone(), values.clone());
            let cells = as_cells(&mut got);
            cast(isa, dtype, cells, cells);
            f32::round_to(dtype, as_cells(&mut want));
            for ((x, got), want) in values.iter().zip(got).zip(want) {
                assert!(
                    got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan(),
                    "{x:e} as {dtype} on {isa:?}"
                );
            }
        }
    }

    #[test]
    fn every_float16_widens_exactly() {
        let mut halves: Vec<u16> = (0..=u16::MAX).collect();
        let grid = Grid::rows(1, halves.len(), 0);
        for isa in Isa::available() {
            let mut floats = vec![0.0; halves.len()];
            let (from, to) = (grid.over(as_cells(&mut halves), 0), grid.over(as_cells(&mut floats), 0));
            vectorized!(isa, |simd| widen_f16(simd, from, to));
            for (&bits, got) in halves.iter().zip(floats) {
                let want = half::f16::from_bits(bits).to_f32();
                assert!(got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan(), "{bits:x} on {isa:?}");
            }
        }
    }
}
