//! Moves strided matrices of any type to and from dense ones.

use fearless_simd::prelude::*;
use tenstow_core::DType;

use super::cast::widen_f16;
use super::integer::with_unsigned;
use crate::cells::{ByteCells, store_as};
use crate::simd::{Isa, MAX_LANES, Native, vectorized};
use crate::view::{Grid, Matrix, UntypedMatrix};

/// The bytes after its result that [`load`] may overwrite.
pub const SLACK: usize = MAX_LANES * size_of::<f32>();

/// Reads a matrix of `dtype`, all of whose values `f32` holds, into `to`, which has the same shape and adjacent columns.
pub fn widen(isa: Isa, dtype: DType, from: UntypedMatrix<'_>, to: Matrix<'_>) {
    match dtype {
        DType::F32 => from.of().copy_to(isa, to),
        DType::F16 => vectorized!(isa, |simd| widen_f16_rows(simd, from.of(), to)),
        _ => vectorized!(isa, |_simd| match dtype {
            DType::BF16 => from.of().convert(to, |x: u16| f32::from_bits(u32::from(x) << 16)),
            DType::I8 => from.of::<i8>().convert(to, f32::from),
            DType::U8 => from.of::<u8>().convert(to, f32::from),
            _ => from.of().convert(to, |x: u8| f32::from(x.min(1))),
        }),
    }
}

#[inline(always)]
fn widen_f16_rows<S: Native>(simd: S, from: Matrix<'_, u16>, to: Matrix<'_>) {
    if from.grid.column_stride != 1 {
        return from.convert(to, |bits| half::f16::from_bits(bits).to_f32());
    }
    for row in 0..from.grid.rows {
        widen_f16(simd, from.row(row), to.row(row));
    }
}

/// Copies a matrix whose elements have `size` bytes to the start of `to`, densely. `to` has [`SLACK`] to spare.
pub fn load(isa: Isa, size: usize, from: UntypedMatrix<'_>, to: ByteCells<'_>) {
    if from.grid.column_stride == 0 {
        return with_unsigned!(size, |T| vectorized!(isa, |simd| repeat::<_, T>(simd, from.of(), to)));
    }
    copy(isa, size, from, UntypedMatrix { bytes: to, grid: from.grid.dense(), offset: 0 });
}

/// Copies dense elements of `size` bytes to a matrix.
pub fn store(isa: Isa, size: usize, from: ByteCells<'_>, to: UntypedMatrix<'_>) {
    copy(isa, size, UntypedMatrix { bytes: from, grid: to.grid.dense(), offset: 0 }, to);
}

fn copy(isa: Isa, size: usize, from: UntypedMatrix<'_>, to: UntypedMatrix<'_>) {
    from.copy_batch(isa, size, to, &mut std::iter::once([to.offset, from.offset]));
}

/// Fills each row with its first element, in whole vectors, of which the last spills into the next row.
#[inline(always)]
fn repeat<S: Simd, T: Copy + Into<u64>>(simd: S, from: Matrix<'_, T>, to: ByteCells<'_>) {
    let (Grid { rows, columns, .. }, to) = (from.grid, to.of::<u8>());
    let (row_bytes, ones) = (columns * size_of::<T>(), u64::MAX / (u64::MAX >> (64 - 8 * size_of::<T>())));
    for row in 0..rows {
        let vector = S::u64s::splat(simd, from.cells[from.position(row, 0)].get().into() * ones).to_bytes();
        let mut at = row * row_bytes;
        while at < (row + 1) * row_bytes {
            store_as(vector, &to[at..]);
            at += S::u8s::LEN;
        }
    }
}
