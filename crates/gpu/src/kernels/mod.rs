//! The primitives as GPU kernels, in the C that OpenCL and CUDA share.
//!
//! A kernel's text depends on its primitive, types and scopes. Sizes, strides and offsets are arguments, so a new shape
//! compiles nothing unless it calls for another variant, such as another tile or a texture as a buffer.
//!
//! The bodies are in `source/`, and the modules for the primitives wrap each in a [`call::KernelCall`]. A new kernel
//! needs a body, a function that makes its call, and an arm of `calls` in `backend`.

mod attention;
mod backend;
mod cache;
mod call;
mod compiler;
mod elementwise;
mod expressions;
mod gemm;
mod geometry;
mod indexing;
mod kv_append;
mod prepared;
mod quantized;
mod recurrent;
mod reduce;
mod rows;
mod scatter;
mod sort;
mod target;
mod windows;

pub use backend::GpuBackend;
pub use compiler::{Argument, Compiled, Compiler, Grid};
#[cfg(feature = "cuda")]
pub use gemm::{MOST_GEMV_ROWS, Matrices};
#[cfg(feature = "opencl")]
pub use target::LARGEST_WORK_GROUP;
pub use target::Target;
