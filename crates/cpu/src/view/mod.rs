//! Strided views of cells: a matrix, a batch of matrices, and a view of any rank as a sequence of small matrices.

mod batch;
mod matrix;
mod tiles;

pub use batch::Matrices;
pub use matrix::{Grid, Matrix, Placement, UntypedMatrix};
pub use tiles::{Tile, Tiles};
