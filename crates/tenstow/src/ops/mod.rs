//! Operations on tensors, one call at a time, through the same primitives that models run on.
//!
//! Each takes the device to run on, brings its operands there if it must, and writes its result into memory that is
//! never zeroed. An operand is a `&SharedTensor` or a strided [`View`] of one. Shapes broadcast by NumPy's rule, and
//! types must match. Integer arithmetic wraps. Each operation has finished when it returns.
//!
//! ```
//! use tenstow::{Device, SharedTensor, ops};
//!
//! let cpu = Device::cpu();
//! let x = SharedTensor::from_slice(&cpu, &[1.0f32, 2.0, 3.0, 4.0], &[2, 2])?;
//! let gram = ops::matmul(&cpu, x.view().transpose(&[1, 0])?, &x)?;
//! assert_eq!(gram.read(&cpu)?.as_slice::<f32>()?, [10.0, 14.0, 14.0, 20.0]);
//! # Ok::<(), tenstow::Error>(())
//! ```

pub mod blas;
mod call;
mod elementwise;
mod layers;
mod shapes;
mod view;

pub(crate) use call::Compiled;
pub use elementwise::*;
pub use layers::*;
pub use shapes::*;
pub use view::View;
