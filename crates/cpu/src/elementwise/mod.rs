//! Vectorised routines over slices of cells, from which kernels and GEMM epilogues are built.

mod compute_type;
pub mod convert;
pub mod float32;
pub mod rows;
pub mod subnormals;

pub(crate) use compute_type::with_compute_type;
pub use compute_type::{ComputeType, compare};
pub use float32::activate;
