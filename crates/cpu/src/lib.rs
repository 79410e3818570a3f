//! The CPU back end: vectorised, threaded kernels, with the instruction set chosen at run time.
//!
//! This crate is internal to Tenstow and has no stable API; use the `tenstow` crate.
//!
//! Each module imports only those above it.
//!
//! | Module | Holds | Add here |
//! |---|---|---|
//! | `threads` | The thread pool | |
//! | `cells` | Memory as bounds-checked slices of cells | |
//! | `simd` | Instruction sets, and operations on vectors | An instruction set, or an instruction |
//! | `view` | Matrices and tiles over cells | |
//! | `elementwise` | Conversions, and functions of elements and of rows | The vector form of a function |
//! | `context` | What a kernel is given, and what it promises | |
//! | `gemm` | Cache blocking, weight formats, GEMV | A weight format; a microkernel, in `gemm/microkernel` |
//! | `kernels` | One kernel for each primitive, in folders by family | A kernel |
//! | `load` | The loader, which packs weights | |
//! | `backend` | The traits of `core`, where raw memory becomes cells | |

mod backend;
mod cells;
mod context;
mod elementwise;
mod gemm;
mod kernels;
mod load;
mod simd;
mod threads;
mod view;

pub use backend::CpuBackend;
pub use simd::Isa;
pub use threads::default_thread_count;
