//! Strided views of cells: a matrix, a batch of matrices, and a view of any rank as a sequence of small matrices.

mod batch;
mod copy;
mod matrix;
mod tiles;
mod walk;

pub use batch::Matrices;
pub use copy::copy_runs;
pub use matrix::{Grid, Matrix, Placement, UntypedMatrix};
pub use tiles::{Tile, Tiles};
pub use walk::Walk;
