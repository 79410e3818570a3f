//! The forms in which a left factor is read. Neither is packed.

use crate::matrix::Matrix;
use crate::shared::{Floats, Shared};

#[derive(Clone, Copy)]
pub enum Left<'a> {
    Whole(Matrix<'a>),
    Pieces(Pieces<'a>),
}

/// Rows that are cut at the same places, into pieces that each lie anywhere, as the taps of a convolution do.
#[derive(Clone, Copy)]
pub struct Pieces<'a> {
    pub rows: usize,
    pub depth: usize,
    /// The lengths of the first piece and of each other, neither zero. The depth cuts the last one short.
    pub lengths: [usize; 2],
    /// For each piece, where each row's starts. Positions past the end of `cells` go on in `spare`.
    pub starts: &'a [Shared<usize>],
    pub cells: Floats<'a>,
    pub spare: Floats<'a>,
}

impl<'a> From<Matrix<'a>> for Left<'a> {
    fn from(matrix: Matrix<'a>) -> Self {
        Self::Whole(matrix)
    }
}

impl Left<'_> {
    #[inline(always)]
    pub fn depth(&self) -> usize {
        match self {
            Self::Whole(matrix) => matrix.grid.columns,
            Self::Pieces(pieces) => pieces.depth,
        }
    }

    /// One element, slowly.
    pub fn get(&self, row: usize, column: usize) -> f32 {
        match self {
            Self::Whole(matrix) => matrix.cells[matrix.position(row, column)].get(),
            Self::Pieces(pieces) => {
                let [first, other] = pieces.lengths;
                let (piece, index) =
                    column.checked_sub(first).map_or((0, column), |rest| (1 + rest / other, rest % other));
                pieces.cells_from(pieces.starts_of(piece)[row].get())[index].get()
            }
        }
    }
}

impl<'a> Pieces<'a> {
    #[inline(always)]
    pub fn length_of(&self, piece: usize) -> usize {
        if piece == 0 { self.lengths[0] } else { self.lengths[1] }
    }

    #[inline(always)]
    pub fn starts_of(&self, piece: usize) -> &'a [Shared<usize>] {
        &self.starts[piece * self.rows..][..self.rows]
    }

    #[inline(always)]
    pub fn cells_from(&self, start: usize) -> Floats<'a> {
        match start.checked_sub(self.cells.len()) {
            None => &self.cells[start..],
            Some(start) => &self.spare[start..],
        }
    }
}
