//! Batches of matrices.

use std::cell::Cell;

use tenstow_core::Layout;

use super::{Grid, Matrix};

/// A batch of matrices in one operand.
pub struct Matrices {
    /// The position of each matrix's first element.
    pub starts: Layout,
    pub grid: Grid,
}

impl Matrices {
    pub fn new(layout: &Layout) -> Self {
        let (starts, grid) = Grid::split(layout);
        Self { starts, grid }
    }

    pub fn count(&self) -> usize {
        self.starts.len()
    }

    pub fn get<'a, T>(&self, cells: &'a [Cell<T>], index: usize) -> Matrix<'a, T> {
        self.grid.over(cells, self.starts.position(index))
    }
}
