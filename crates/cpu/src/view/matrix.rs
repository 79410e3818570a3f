//! Two-dimensional views, and copies between them.

use std::cell::Cell;
use std::ops::Range;

use bytemuck::Pod;
use fearless_simd::prelude::*;
use tenstow_core::Layout;

use crate::cells::{self, ByteCells, as_cells, load_every, store_every};
use crate::simd::lanes::{splat, transpose};
use crate::simd::{Isa, MAX_LANES, vectorized};

/// The elements that are transposed at a time along the long side of a very narrow matrix.
const INTERLEAVED: usize = 16;

/// The shape and strides of a matrix, without its memory.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub rows: usize,
    pub columns: usize,
    pub row_stride: isize,
    pub column_stride: isize,
}

impl Grid {
    /// A grid whose rows have adjacent elements and start `row_stride` apart.
    pub fn rows(rows: usize, columns: usize, row_stride: usize) -> Self {
        Self { rows, columns, row_stride: row_stride as isize, column_stride: 1 }
    }

    /// Splits a view of rank two or more into the layout of its matrices' first elements, and their grid.
    pub fn split(layout: &Layout) -> (Layout, Self) {
        let batch = layout.rank() - 2;
        let (rows, columns) = (layout.shape[batch], layout.shape[batch + 1]);
        let column_stride = if columns == 1 { 1 } else { layout.strides[batch + 1] };
        (layout.select_axes(0..batch), Self { rows, columns, row_stride: layout.strides[batch], column_stride })
    }

    /// A row-major grid of the same shape, without gaps.
    #[inline(always)]
    pub fn dense(self) -> Self {
        Self::rows(self.rows, self.columns, self.columns)
    }

    pub fn is_dense(self) -> bool {
        self.column_stride == 1 && (self.rows == 1 || self.row_stride == self.columns as isize)
    }

    #[inline(always)]
    pub fn over<T>(self, cells: &[Cell<T>], offset: usize) -> Matrix<'_, T> {
        Matrix { cells, offset, grid: self }
    }
}

/// Where a matrix lies in memory that is given later. The offset counts elements.
#[derive(Clone, Copy)]
pub struct Placement {
    pub grid: Grid,
    pub offset: usize,
}

impl Placement {
    /// The placement of the first matrix of a view of rank two or more.
    pub fn of(layout: &Layout) -> Self {
        Self { grid: Grid::split(layout).1, offset: layout.offset }
    }

    #[inline(always)]
    pub fn moved_by(self, elements: usize) -> Self {
        Self { offset: self.offset + elements, ..self }
    }

    #[inline(always)]
    pub fn within(self, bytes: ByteCells<'_>) -> UntypedMatrix<'_> {
        UntypedMatrix { bytes, grid: self.grid, offset: self.offset }
    }
}

/// A matrix whose element type is known only at run time. The offset counts elements.
#[derive(Clone, Copy)]
pub struct UntypedMatrix<'a> {
    pub bytes: ByteCells<'a>,
    pub grid: Grid,
    pub offset: usize,
}

impl<'a> UntypedMatrix<'a> {
    /// The matrix with elements of `T`.
    #[inline(always)]
    pub fn of<T: Pod>(self) -> Matrix<'a, T> {
        self.grid.over(self.bytes.of(), self.offset)
    }
}

/// A strided matrix of cells.
pub struct Matrix<'a, T = f32> {
    pub cells: &'a [Cell<T>],
    pub offset: usize,
    pub grid: Grid,
}

impl<T> Clone for Matrix<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Matrix<'_, T> {}

impl<'a, T: Copy> Matrix<'a, T> {
    #[inline(always)]
    pub fn position(self, row: usize, column: usize) -> usize {
        self.offset.wrapping_add_signed(row as isize * self.grid.row_stride + column as isize * self.grid.column_stride)
    }

    /// One row of a matrix whose columns are adjacent.
    #[inline(always)]
    pub fn row(self, row: usize) -> &'a [Cell<T>] {
        assert!(self.grid.column_stride == 1);
        &self.cells[self.position(row, 0)..][..self.grid.columns]
    }

    #[inline(always)]
    pub fn block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let grid = Grid { rows: rows.len(), columns: columns.len(), ..self.grid };
        grid.over(self.cells, self.position(rows.start, columns.start))
    }

    #[inline(always)]
    pub fn transposed(self) -> Self {
        let Grid { rows, columns, row_stride, column_stride } = self.grid;
        Grid { rows: columns, columns: rows, row_stride: column_stride, column_stride: row_stride }
            .over(self.cells, self.offset)
    }

    /// Sets each element of `to`, which has the same shape, to `function` of the matching element of `self`.
    #[inline(always)]
    pub fn convert<U: Copy>(self, to: Matrix<'_, U>, function: impl Fn(T) -> U) {
        for row in 0..self.grid.rows {
            match (self.grid.column_stride, to.grid.column_stride) {
                (1, 1) => {
                    // Plain loops are always inlined, and so vectorised for the caller's instruction set.
                    for (from, to) in self.row(row).iter().zip(to.row(row)) {
                        to.set(function(from.get()));
                    }
                }
                (0, 1) if self.grid.columns > 0 => {
                    cells::fill(to.row(row), function(self.cells[self.position(row, 0)].get()))
                }
                _ => (0..self.grid.columns).for_each(|column| {
                    to.cells[to.position(row, column)].set(function(self.cells[self.position(row, column)].get()));
                }),
            }
        }
    }

    /// Transposes `N` long columns into dense rows, as when a picture's colours go last.
    #[inline(always)]
    fn interleave<const N: usize>(self, to: Self)
    where
        T: Pod,
    {
        for row in (0..self.grid.rows).step_by(INTERLEAVED).map(|start| start.min(self.grid.rows - INTERLEAVED)) {
            let mut interleaved = [[T::zeroed(); N]; INTERLEAVED];
            for column in 0..N {
                let values: [T; INTERLEAVED] = cells::read(&self.cells[self.position(row, column)..]);
                for (row, value) in interleaved.iter_mut().zip(values) {
                    row[column] = value;
                }
            }
            cells::copy(as_cells(interleaved.as_flattened_mut()), &to.cells[to.position(row, 0)..][..N * INTERLEAVED]);
        }
    }

    /// Copies into `to`, which has the same shape, without choosing an instruction set.
    pub fn copy_scalar(self, to: Self) {
        if self.grid.columns < self.grid.rows.min(8) {
            self.transposed().convert(to.transposed(), |value| value);
        } else if (self.grid.column_stride, to.grid.column_stride) == (1, 1) {
            (0..self.grid.rows).for_each(|row| cells::copy(self.row(row), to.row(row)));
        } else {
            self.convert(to, |value| value);
        }
    }
}

impl Matrix<'_, u8> {
    /// Copies into `to`, which has the same shape.
    pub fn copy_bytes(self, isa: Isa, to: Self) {
        match self.grid {
            Grid { rows: INTERLEAVED.., columns: 4, row_stride: 1, .. } if to.grid.is_dense() => {
                vectorized!(isa, |_simd| self.interleave::<4>(to))
            }
            _ => self.copy_scalar(to),
        }
    }
}

impl Matrix<'_> {
    /// Copies into `to`, which has the same shape. It only moves bits, so it serves any four-byte type.
    pub fn copy_to(self, isa: Isa, to: Self) {
        match (self.grid, to.grid) {
            (Grid { column_stride: 1 | 0, .. }, Grid { column_stride: 1, .. }) => {
                vectorized!(isa, |_simd| self.copy_rows(to))
            }
            (Grid { row_stride: 1, .. }, Grid { column_stride: 1, .. }) => {
                vectorized!(isa, |simd| self.copy_transposing(simd, to))
            }
            _ => self.copy_scalar(to),
        }
    }

    /// Copies into `panel` as rows of `width`, with zeros after the last column.
    pub fn pack(self, isa: Isa, panel: &[Cell<f32>], width: usize) {
        let Grid { rows, columns, .. } = self.grid;
        if columns < width {
            cells::fill(&panel[..rows * width], 0.0);
        }
        self.copy_to(isa, Grid::rows(rows, columns, width).over(panel, 0));
    }

    #[inline(always)]
    fn copy_rows(self, to: Self) {
        if self.grid.column_stride == 0 {
            return self.convert(to, |value| value);
        } else if self.grid.columns < 8 {
            return self.copy_scalar(to);
        }
        for row in 0..self.grid.rows {
            cells::copy_short(self.row(row), to.row(row));
        }
    }

    /// Copies a column-major matrix to a row-major one, in squares that overlap at the edges.
    #[inline(always)]
    fn copy_transposing<S: Simd>(self, simd: S, to: Self) {
        let (lanes, Grid { rows, columns, .. }) = (S::f32s::LEN, self.grid);
        let can_interleave = to.grid.row_stride == columns as isize && rows >= INTERLEAVED;
        let can_deinterleave = self.grid.column_stride == rows as isize && columns >= INTERLEAVED;
        match (rows, columns) {
            (_, 2) if can_interleave => return self.interleave::<2>(to),
            (_, 3) if can_interleave => return self.interleave::<3>(to),
            (_, 4) if can_interleave => return self.interleave::<4>(to),
            (2, _) if can_deinterleave => return self.deinterleave::<2>(to),
            (3, _) if can_deinterleave => return self.deinterleave::<3>(to),
            (4, _) if can_deinterleave => return self.deinterleave::<4>(to),
            _ if rows.min(columns) < lanes || self.grid.column_stride.min(to.grid.row_stride) < 0 => {
                return self.copy_scalar(to);
            }
            _ => {}
        }
        match lanes {
            16 => self.transpose_squares::<S, 16>(simd, to),
            8 => self.transpose_squares::<S, 8>(simd, to),
            _ => self.transpose_squares::<S, 4>(simd, to),
        }
    }

    /// Transposes in squares of `N`, which is the length of a vector.
    #[inline(always)]
    fn transpose_squares<S: Simd, const N: usize>(self, simd: S, to: Self) {
        let Grid { rows, columns, column_stride, .. } = self.grid;
        for column in (0..columns).step_by(N).map(|start| start.min(columns - N)) {
            for row in (0..rows).step_by(N).map(|start| start.min(rows - N)) {
                let (from, mut square) = (&self.cells[self.position(row, column)..], [splat(simd, 0.0); MAX_LANES]);
                square[..N].copy_from_slice(&load_every::<S, N>(simd, from, column_stride as usize));
                transpose::<S>(&mut square);
                let vectors = std::array::from_fn(|index| square[index]);
                store_every::<S, N>(vectors, &to.cells[to.position(row, column)..], to.grid.row_stride as usize);
            }
        }
    }

    /// Transposes dense columns of `N` elements into `N` long rows, as when a picture's colours go first.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    fn deinterleave<const N: usize>(self, to: Self) {
        for column in
            (0..self.grid.columns).step_by(INTERLEAVED).map(|start| start.min(self.grid.columns - INTERLEAVED))
        {
            let mut interleaved = [[0.0; N]; INTERLEAVED];
            cells::copy(
                &self.cells[self.position(0, column)..][..N * INTERLEAVED],
                as_cells(interleaved.as_flattened_mut()),
            );
            for row in 0..N {
                let mut values: [f32; INTERLEAVED] = std::array::from_fn(|column| interleaved[column][row]);
                cells::copy(as_cells(&mut values), &to.cells[to.position(row, column)..][..INTERLEAVED]);
            }
        }
    }
}
