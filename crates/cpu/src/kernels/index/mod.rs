//! Kernels that follow indices, or make them.

mod blend;
mod gather;
mod lookups;
mod scatter;
mod sort;

pub use blend::Blend;
pub use gather::Gather;
pub use scatter::Scatter;
pub use sort::{Ranked, Sort};
