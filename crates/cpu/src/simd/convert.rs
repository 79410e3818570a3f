//! The types whose every value an `f32` holds, to `f32` and back.

use fearless_simd::prelude::*;
use tenstow_core::DType;

use super::lanes::{clamp, map};
use super::math::ROUNDER;
use super::{Isa, Native, inlined, vectorized};
use crate::matrix::{Grid, Matrix};
use crate::shared::{Floats, Shared, store};
use crate::wide::{Patch, Wide};

pub fn fits_in_float(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F16 | DType::BF16 | DType::U8 | DType::I8 | DType::Bool)
}

/// Reads a patch of `dtype` into `to`, which has the same shape and adjacent columns.
pub fn widen(isa: Isa, dtype: DType, (storage, (grid, offset)): Patch<'_>, to: Matrix<'_>) {
    match dtype {
        DType::F32 => grid.over(storage.of(), offset).copy_to(isa, to),
        DType::F16 => vectorized!(isa, |simd| widen_f16(simd, grid.over(storage.of(), offset), to)),
        _ => vectorized!(isa, |_simd| match dtype {
            DType::BF16 => grid.over(storage.of(), offset).convert(to, |x: u16| f32::from_bits(u32::from(x) << 16)),
            DType::I8 => grid.over(storage.of::<i8>(), offset).convert(to, f32::from),
            DType::U8 => grid.over(storage.of::<u8>(), offset).convert(to, f32::from),
            _ => grid.over(storage.of(), offset).convert(to, |x: u8| f32::from(x.min(1))),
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
        let (from, to): (&[Shared<u16>], _) = (from.row(row), to.row(row));
        for (from, to) in from.chunks_exact(lanes).zip(to.chunks_exact(lanes)) {
            store::<S>(simd.load_f16(from), to);
        }
        if !columns.is_multiple_of(lanes) {
            store::<S>(simd.load_f16(&from[columns - lanes..]), &to[columns - lanes..]);
        }
    }
}

/// Writes dense values, all of which `dtype` holds, to a patch of it.
pub fn narrow(isa: Isa, dtype: DType, from: Floats<'_>, to: Patch<'_>) {
    let (storage, (grid, offset)) = to;
    let dense = Grid::rows(grid.rows, grid.columns, grid.columns).over(from, 0);
    match dtype {
        DType::F32 => dense.copy_to(isa, grid.over(storage.of(), offset)),
        DType::F16 | DType::BF16 => f32::narrow(dtype, from, to),
        _ => {
            vectorized!(isa, |_simd| dense.convert(grid.over(storage.of(), offset), |x| (x + ROUNDER).to_bits() as u8))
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
        _ => crate::shared::copy(from, to),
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
    use crate::shared::share;

    #[test]
    fn vectors_round_to_half_floats_as_single_values_do() {
        // Each pattern of the high bits, with low bits at and around a tie of either type.
        let low_bits = [0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xEFFF, 0xF000];
        let values: Vec<f32> =
            (0..1 << 16).flat_map(|high| low_bits.map(|low| f32::from_bits(high << 16 | low))).collect();
        for (isa, dtype) in Isa::available().into_iter().flat_map(|isa| [(isa, DType::F16), (isa, DType::BF16)]) {
            let (mut got, mut want) = (values.clone(), values.clone());
            let cells = share(&mut got);
            cast(isa, dtype, cells, cells);
            f32::confine(dtype, share(&mut want));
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
            let (from, to) = (grid.over(share(&mut halves), 0), grid.over(share(&mut floats), 0));
            vectorized!(isa, |simd| widen_f16(simd, from, to));
            for (&bits, got) in halves.iter().zip(floats) {
                let want = half::f16::from_bits(bits).to_f32();
                assert!(got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan(), "{bits:x} on {isa:?}");
            }
        }
    }
}
