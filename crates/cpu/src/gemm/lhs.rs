//! The forms in which the LHS of a float GEMM is read. Neither is packed.

use std::cell::Cell;

use crate::cells::Floats;
use crate::view::Matrix;

/// The left-hand side of a GEMM.
#[derive(Clone, Copy)]
pub enum Lhs<'a> {
    Strided(Matrix<'a>),
    Indirect(IndirectLhs<'a>),
}

/// An LHS that is read through an indirection buffer. Its rows are all cut at the same places into segments, each of
/// which may lie anywhere, as the taps of a convolution do.
#[derive(Clone, Copy)]
pub struct IndirectLhs<'a> {
    pub rows: usize,
    pub k: usize,
    /// The length of the first segment, which is not zero.
    pub first_length: usize,
    /// The length of each other segment, which is not zero. The end of K cuts the last one short.
    pub length: usize,
    /// The indirection buffer: for each segment, where it starts in each row. Positions past the end of `cells` go on
    /// in `spare`.
    pub starts: &'a [Cell<usize>],
    pub cells: Floats<'a>,
    pub spare: Floats<'a>,
}

impl<'a> From<Matrix<'a>> for Lhs<'a> {
    fn from(matrix: Matrix<'a>) -> Self {
        Self::Strided(matrix)
    }
}

impl Lhs<'_> {
    #[inline(always)]
    pub fn k(&self) -> usize {
        match self {
            Self::Strided(matrix) => matrix.grid.columns,
            Self::Indirect(indirect) => indirect.k,
        }
    }

    /// Reads one element, slowly.
    pub fn get(&self, row: usize, column: usize) -> f32 {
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

impl<'a> IndirectLhs<'a> {
    #[inline(always)]
    pub fn length_of(&self, segment: usize) -> usize {
        if segment == 0 { self.first_length } else { self.length }
    }

    #[inline(always)]
    pub fn starts_of(&self, segment: usize) -> &'a [Cell<usize>] {
        &self.starts[segment * self.rows..][..self.rows]
    }

    #[inline(always)]
    pub fn cells_from(&self, start: usize) -> Floats<'a> {
        match start.checked_sub(self.cells.len()) {
            None => &self.cells[start..],
            Some(start) => &self.spare[start..],
        }
    }
}
