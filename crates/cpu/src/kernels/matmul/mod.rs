//! Batched matmuls of floats, of block-quantised weights and of wide integers. The 8-bit ones are in `int8_gemm`.

mod float;
mod generic;

pub use float::MatMul;
pub use generic::GenericMatMul;
