//! Two-dimensional views.

use std::cell::Cell;
use std::ops::Range;

use bytemuck::Pod;
use tenstow_core::Layout;

use crate::cells::{self, ByteCells};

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
}
