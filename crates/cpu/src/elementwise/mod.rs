//! Vectorised routines over slices of cells, from which kernels and GEMM epilogues are built.

pub mod cast;
mod compute_type;
pub mod convert;
pub mod dense;
pub mod float32;
mod float64;
pub mod fold;
mod integer;
pub mod quantization;
pub mod rows;
pub mod subnormals;

pub use compute_type::ComputeType;
pub(crate) use compute_type::with_compute_type;
pub use float32::activate;
