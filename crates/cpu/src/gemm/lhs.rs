//! The forms in which the LHS of a GEMM is read. Neither is packed.

use std::cell::Cell;

use crate::view::Matrix;

/// The left-hand side of a GEMM.
#[derive(Clone, Copy)]
pub enum Lhs<'a, T = f32> {
    Strided(Matrix<'a, T>),
    Indirect(IndirectLhs<'a, T>),
}

/// An LHS that is read through an indirection buffer. Its rows are all cut at the same places into segments, each of
/// which may lie anywhere, as the taps of a convolution do.
#[derive(Clone, Copy)]
pub struct IndirectLhs<'a, T> {
    pub rows: usize,
    pub k: usize,
    /// The length of the first segment, which is not zero.
    pub first_length: usize,
    /// The length of each other segment, which is not zero. The end of K cuts the last one short.
    pub length: usize,
    /// The indirection buffer: for each segment, where it starts in each row. Positions past the end of `cells` go on
    /// in `spare`.
    pub starts: &'a [Cell<usize>],
    pub cells: &'a [Cell<T>],
    pub spare: &'a [Cell<T>],
}

impl<'a> From<Matrix<'a>> for Lhs<'a> {
    fn from(matrix: Matrix<'a>) -> Self {
        Self::Strided(matrix)
    }
}

impl<'a, T: Copy> Lhs<'a, T> {
    #[inline(always)]
    pub fn k(&self) -> usize {
        match self {
            Self::Strided(matrix) => matrix.grid.columns,
            Self::Indirect(indirect) => indirect.k,
        }
    }

    /// The segments of a row whose columns are adjacent. That of a strided LHS is one.
    #[inline(always)]
    pub fn segments(self, row: usize) -> impl Iterator<Item = &'a [Cell<T>]> {
        let (mut left, mut index) = (self.k(), 0);
        std::iter::from_fn(move || {
            let segment = match self {
                _ if left == 0 => return None,
                Self::Strided(matrix) => matrix.row(row),
                Self::Indirect(indirect) => {
                    &indirect.cells_from(indirect.starts_of(index)[row].get())[..indirect.length_of(index).min(left)]
                }
            };
            (left, index) = (left - segment.len(), index + 1);
            Some(segment)
        })
    }

    /// Reads one element, slowly.
    pub fn get(&self, row: usize, column: usize) -> T {
        match self {
            Self::Strided(matrix) => matrix.cells[matrix.position(row, column)].get(),
            Self::Indirect(indirect) => {
                let (first, other) = (indirect.first_length, indirect.length);
                let (segment, index) =
                    column.checked_sub(first).map_or((0, column), |rest| (1 + rest / other, rest % other));
                indirect.cells_from(indirect.starts_of(segment)[row].get())[index].get()
            }
        }
    }
}

impl<'a, T> IndirectLhs<'a, T> {
    #[inline(always)]
    pub fn length_of(&self, segment: usize) -> usize {
        if segment == 0 { self.first_length } else { self.length }
    }

    #[inline(always)]
    pub fn starts_of(&self, segment: usize) -> &'a [Cell<usize>] {
        &self.starts[segment * self.rows..][..self.rows]
    }

    #[inline(always)]
    pub fn cells_from(&self, start: usize) -> &'a [Cell<T>] {
        match start.checked_sub(self.cells.len()) {
            None => &self.cells[start..],
            Some(start) => &self.spare[start..],
        }
    }
}
