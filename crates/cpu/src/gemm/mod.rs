//! General matrix multiplication (GEMM): an LHS of M × K times an RHS of K × N, with an epilogue.
//!
//! The LHS is read where it lies. The RHS is cut into *panels*, each a few vectors wide, with its rows adjacent.
//! From the outside in:
//!
//! | Module | Holds |
//! |---|---|
//! | `blocking` | The cut into tasks and cache blocks |
//! | `float`, `int8`, `block_gemm` | The loops of one task, for each kind of product |
//! | `lhs`, `quantized_lhs`, `rhs`, `epilogue` | The forms of the operands |
//! | `interleave` | Panels of narrow elements as panels of words |
//! | `block_quant` | One weight format. A new one goes beside it, as a variant of [`Rhs`] |
//! | `microkernel` | Several rows times one panel, in registers. Each [`Microkernel`] has its own tile and packing |
//! | `gemv` | A single row times one panel of floats |

mod block_gemm;
mod block_quant;
mod blocking;
mod epilogue;
mod float;
mod gemv;
mod int8;
mod interleave;
mod lhs;
mod microkernel;
mod quantized_lhs;
mod rhs;

pub use block_gemm::BlockMethod;
pub use block_quant::{BlockQuantRhs, Parameter};
pub use blocking::{Blocking, GemmShape, Task};
pub use epilogue::GemmOutput;
pub use float::Gemm;
pub use int8::{Int8Gemm, Int8Method, Int8Rhs};
pub use interleave::interleave;
pub use lhs::{IndirectLhs, Lhs};
pub use microkernel::{
    Bf16Microkernel, ByteResidual, FloatMicrokernel, Int8Microkernel, Int8Output, Microkernel, QUAD, TILE_ROWS,
};
pub use rhs::{Rhs, RhsForm};
