//! Kernels that combine the elements along an axis: reductions, scans, softmax and normalisation.

mod cumulative;
mod float32;
mod generic;
mod rowwise;

pub use cumulative::Cumulative;
pub use float32::FloatReduce;
pub use generic::GenericReduce;
pub use rowwise::{Normalize, Softmax};
