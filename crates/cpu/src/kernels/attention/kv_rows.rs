//! Keys and values, in each of the types that a KV cache holds.

use std::cell::Cell;
use std::ops::Range;

use bytemuck::Pod;
use fearless_simd::prelude::*;
use tenstow_core::DType;

use crate::cells::{self, Floats, load, store};
use crate::elementwise::convert;
use crate::simd::{Isa, Native, vectorized};
use crate::view::{Grid, Matrix, UntypedMatrix};

/// The bits of an element of a row: `f32`, `u16` for `float16`, or `u8` for `int8`.
pub trait Element: Pod {
    /// Loads and widens the first vector of `from`, without any scale.
    fn load<S: Native>(simd: S, from: &[Cell<Self>]) -> S::f32s;
}

impl Element for f32 {
    #[inline(always)]
    fn load<S: Native>(simd: S, from: &[Cell<Self>]) -> S::f32s {
        load(simd, from)
    }
}

impl Element for u16 {
    #[inline(always)]
    fn load<S: Native>(simd: S, from: &[Cell<Self>]) -> S::f32s {
        simd.load_f16(from)
    }
}

impl Element for u8 {
    #[inline(always)]
    fn load<S: Native>(simd: S, from: &[Cell<Self>]) -> S::f32s {
        (simd.load_bytes(from) << 24 >> 24).to_float()
    }
}

/// Some keys or some values, with a row for each. The scale of an `int8` row lies past its last column.
#[derive(Clone, Copy)]
pub struct KvRows<'a> {
    pub dtype: DType,
    pub matrix: UntypedMatrix<'a>,
}

impl<'a> KvRows<'a> {
    #[inline(always)]
    pub fn block(self, rows: &Range<usize>) -> Self {
        let UntypedMatrix { bytes, grid, offset } = self.matrix;
        let offset = offset.wrapping_add_signed(rows.start as isize * grid.row_stride);
        Self { matrix: UntypedMatrix { bytes, grid: Grid { rows: rows.len(), ..grid }, offset }, ..self }
    }

    /// The rows as `f32`s. They are made dense in `cells`, unless they are `f32`s already and there are no cells.
    pub fn floats(self, isa: Isa, cells: Floats<'a>) -> Matrix<'a> {
        if self.dtype == DType::F32 && cells.is_empty() {
            return self.matrix.of();
        }
        let dense = self.matrix.grid.dense().over(cells, 0);
        self.widen(isa, dense);
        dense
    }

    /// Writes the rows to `to`, which has the same shape and adjacent columns.
    pub fn widen(self, isa: Isa, to: Matrix<'_>) {
        match self.dtype {
            _ if to.grid.columns == 0 => {}
            DType::I8 => vectorized!(isa, |simd| dequantize(simd, self.matrix.of(), to)),
            dtype => convert::widen(isa, dtype, self.matrix, to),
        }
    }
}

/// The scale of an `int8` row.
#[inline(always)]
pub fn scale_of(rows: Matrix<'_, u8>, row: usize) -> f32 {
    let position = |byte: usize| rows.position(row, rows.grid.columns + byte);
    f32::from_le_bytes(match rows.grid.column_stride {
        1 => cells::read(&rows.cells[position(0)..]),
        _ => std::array::from_fn(|byte| rows.cells[position(byte)].get()),
    })
}

#[inline(always)]
fn dequantize<S: Native>(simd: S, from: Matrix<'_, u8>, to: Matrix<'_>) {
    let (lanes, columns) = (S::f32s::LEN, from.grid.columns);
    let whole = if from.grid.column_stride == 1 { columns - columns % lanes } else { 0 };
    for row in 0..from.grid.rows {
        let (scale, to) = (scale_of(from, row), to.row(row));
        for (from, to) in from.cells[from.position(row, 0)..][..whole].chunks_exact(lanes).zip(to.chunks_exact(lanes)) {
            store::<S>(u8::load(simd, from) * scale, to);
        }
        for (column, to) in to.iter().enumerate().skip(whole) {
            to.set(f32::from(from.cells[from.position(row, column)].get().cast_signed()) * scale);
        }
    }
}
