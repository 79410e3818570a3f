//! Batched matmuls of floats, of block-quantised weights and of wide integers. The 8-bit ones are in `int8_gemm`.

mod block_quant;
mod float;
mod generic;
mod single_row;

pub use block_quant::BlockQuantMatMul;
pub use float::MatMul;
pub use generic::GenericMatMul;
pub use single_row::SingleRowMatMul;
