//! Casts of dense elements between any two types. The result may overwrite an argument of its own size.
//!
//! Few pairs of types have a loop of their own. The others go through a third type, a short piece at a time.

use std::cell::Cell;

use fearless_simd::prelude::*;
use half::f16;
use tenstow_core::DType;

use super::integer::{with_integer, with_type, with_unsigned};
use crate::cells::{self, ByteCells, Floats, load, store};
use crate::simd::any_width::map_as;
use crate::simd::chunks::each;
use crate::simd::math64::ROUNDER;
use crate::simd::{Isa, Native, inlined, vectorized};

/// Fills `to`, which has elements of `target`, from those of `source` at the start of `from`.
#[allow(clippy::unnecessary_cast)]
pub fn cast(isa: Isa, (source, from): (DType, ByteCells<'_>), (target, to): (DType, ByteCells<'_>)) {
    use DType::*;
    let through = |middle| in_pieces(isa, [(source, from)], middle, (target, to), |_| {});
    match (source, target) {
        (Bool, Bool | U8 | I8) => each(isa, from.of(), to.of(), |x: u8| x.min(1)),
        (Bool, _) => through(U8),
        _ if keeps_bits(source, target) => cells::copy(&from.of::<u8>()[..to.len()], to.of()),
        (F16, F32) => vectorized!(isa, |simd| widen_f16(simd, from.of(), to.of())),
        (F32, F16) => vectorized!(isa, |simd| narrow_to_f16(simd, from.of(), to.of())),
        (BF16, F32) => each(isa, from.of(), to.of(), |x: u16| u32::from(x) << 16),
        (F32, BF16) => each(isa, from.of(), to.of(), narrow_to_bf16),
        (F16 | BF16, _) | (_, F16 | BF16) => through(F32),
        (F32, Bool) => each(isa, from.of(), to.of(), |x: f32| u8::from(x != 0.0)),
        (F64, Bool) => each(isa, from.of(), to.of(), |x: f64| u8::from(x != 0.0)),
        (_, Bool) => with_unsigned!(source.size(), |T| each(isa, from.of(), to.of(), |x: T| u8::from(x != 0))),
        (F32, F64) => each(isa, from.of(), to.of(), |x: f32| f64::from(x)),
        (F64, F32) => each(isa, from.of(), to.of(), |x: f64| x as f32),
        (F32, I32) | (F64, I64 | U64) => vectorized!(isa, |simd| truncate(simd, target, from, to)),
        (F64, I32 | U32) => each(isa, from.of(), to.of(), |x: f64| (x.trunc() + ROUNDER).to_bits() as u32),
        (F32, I64 | U32 | U64) => through(F64),
        (F32, _) => through(I32),
        (F64, _) => through(I64),
        (_, F32) => with_integer!(source, |T| each(isa, from.of(), to.of(), |x: T| x as f32)),
        (I32, F64) => each(isa, from.of(), to.of(), |x: i32| f64::from(x)),
        (I64 | U64, F64) => {
            with_type!(source, {I64 => i64, _ => u64}, |T| each(isa, from.of(), to.of(), |x: T| x as f64))
        }
        (_, F64) => through(if source == U32 { I64 } else { I32 }),
        _ => resize_integers(isa, (source, from), (target.size(), to)),
    }
}

/// Whether a cast leaves the bits of every element as they are.
pub fn keeps_bits(source: DType, target: DType) -> bool {
    source == target || source.is_integer() && target.is_integer() && source.size() == target.size()
}

fn resize_integers(isa: Isa, (source, from): (DType, ByteCells<'_>), (size, to): (usize, ByteCells<'_>)) {
    use DType::*;
    macro_rules! loops {
        ($($pattern:pat, $source:ty => $($target:ty),*;)*) => {$($(
            if matches!(source, $pattern) && size == size_of::<$target>() {
                return each(isa, from.of(), to.of(), |x: $source| x as $target);
            }
        )*)*};
    }
    loops! {
        U8, u8 => u16, u32, u64;
        I8, i8 => u16, u32, u64;
        U16, u16 => u32, u64;
        I16, i16 => u32, u64;
        U32, u32 => u64;
        I32, i32 => u64;
        U16 | I16, u16 => u8;
        U32 | I32, u32 => u8, u16;
        U64 | I64, u64 => u8, u16, u32;
    }
    unreachable!("{source} is not an integer of another size than {size}");
}

/// Casts the arguments to `middle`, a piece at a time, has `work` overwrite the first, and casts that to the result.
pub fn in_pieces<const N: usize>(
    isa: Isa,
    from: [(DType, ByteCells<'_>); N],
    middle: DType,
    (target, to): (DType, ByteCells<'_>),
    work: impl Fn([ByteCells<'_>; N]),
) {
    const BYTES: usize = 2048;
    #[repr(align(64))]
    struct Piece([u8; BYTES]);

    let (len, step) = (to.len() / target.size(), BYTES / middle.size());
    let mut pieces = [const { Piece([0; BYTES]) }; N];
    let pieces = pieces.each_mut().map(|piece| ByteCells::of_cells(cells::as_cells(&mut piece.0)));
    for start in (0..len).step_by(step) {
        let count = step.min(len - start);
        let pieces = pieces.map(|piece| piece.part(0, count * middle.size()));
        for ((source, from), piece) in from.into_iter().zip(pieces) {
            cast(isa, (source, from.part(start * source.size(), count * source.size())), (middle, piece));
        }
        work(pieces);
        cast(isa, (middle, pieces[0]), (target, to.part(start * target.size(), count * target.size())));
    }
}

/// Casts floats to integers of their own size, saturating.
#[inline(always)]
fn truncate<S: Simd>(simd: S, target: DType, from: ByteCells<'_>, to: ByteCells<'_>) {
    macro_rules! each {
        ($float:ident => $integer:ident) => {
            map_as(
                simd,
                [from.of()],
                to.of(),
                inlined!(|[x]: [S::$float; 1]| x.to_int_precise::<S::$integer>().bitcast()),
            )
        };
    }
    match target {
        DType::I32 => each!(f32s => i32s),
        DType::I64 => each!(f64s => i64s),
        _ => each!(f64s => u64s),
    }
}

#[inline(always)]
pub fn widen_f16<S: Native>(simd: S, from: &[Cell<u16>], to: Floats<'_>) {
    let (lanes, len) = (S::f32s::LEN, to.len());
    if len < lanes {
        return from.iter().zip(to).for_each(|(from, to)| to.set(f16::from_bits(from.get()).to_f32()));
    }
    for (from, to) in from.chunks_exact(lanes).zip(to.chunks_exact(lanes)) {
        store::<S>(simd.load_f16(from), to);
    }
    if !len.is_multiple_of(lanes) {
        store::<S>(simd.load_f16(&from[len - lanes..]), &to[len - lanes..]);
    }
}

#[inline(always)]
fn narrow_to_f16<S: Native>(simd: S, from: Floats<'_>, to: &[Cell<u16>]) {
    let (lanes, len) = (S::f32s::LEN, to.len());
    if len < lanes {
        return from.iter().zip(to).for_each(|(from, to)| to.set(f16::from_f32(from.get()).to_bits()));
    }
    for (from, to) in from.chunks_exact(lanes).zip(to.chunks_exact(lanes)) {
        simd.store_f16(load(simd, from), to);
    }
    if !len.is_multiple_of(lanes) {
        simd.store_f16(load(simd, &from[len - lanes..]), &to[len - lanes..]);
    }
}

#[inline(always)]
fn narrow_to_bf16(x: f32) -> u16 {
    let bits = x.to_bits();
    // A NaN may have all its set bits in the half that goes, so it gets another.
    ((if x.is_nan() { bits | 0x40_0000 } else { bits.wrapping_add(0x7FFF + (bits >> 16 & 1)) }) >> 16) as u16
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;
    use crate::cells::as_cells;

    fn cast_all<A: bytemuck::Pod, B: bytemuck::Pod>(isa: Isa, source: DType, from: &[A], target: DType) -> Vec<B> {
        let (mut from, mut to) = (from.to_vec(), vec![B::zeroed(); from.len()]);
        cast(isa, (source, ByteCells::of_cells(as_cells(&mut from))), (target, ByteCells::of_cells(as_cells(&mut to))));
        to
    }

    #[test]
    fn vectors_round_to_half_floats_as_single_values_do() {
        // Each pattern of the high bits, with low bits at and around a tie of either type.
        let low_bits = [0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xEFFF, 0xF000];
        let values: Vec<f32> =
            (0..1 << 16).flat_map(|high| low_bits.map(|low| f32::from_bits(high << 16 | low))).collect();
        for isa in Isa::available() {
            let halves = cast_all::<_, f16>(isa, DType::F32, &values, DType::F16);
            let brains = cast_all::<_, bf16>(isa, DType::F32, &values, DType::BF16);
            for ((&x, half), brain) in values.iter().zip(halves).zip(brains) {
                let same =
                    (half.to_bits(), brain.to_bits()) == (f16::from_f32(x).to_bits(), bf16::from_f32(x).to_bits());
                assert!(same || x.is_nan() && half.is_nan() && brain.is_nan(), "{x:e} on {isa:?}");
            }
        }
    }

    #[test]
    fn every_float16_widens_exactly() {
        let halves: Vec<f16> = (0..=u16::MAX).map(f16::from_bits).collect();
        for isa in Isa::available() {
            for (half, got) in halves.iter().zip(cast_all::<_, f32>(isa, DType::F16, &halves, DType::F32)) {
                assert!(got.to_bits() == half.to_f32().to_bits() || got.is_nan() && half.is_nan(), "{half} on {isa:?}");
            }
        }
    }
}
