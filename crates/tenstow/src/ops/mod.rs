//! Operations on tensors, one call at a time, through the same primitives that models run on.
//!
//! Each takes the device to run on, brings its operands there if it must, and writes its result into memory that is
//! never zeroed. An operand is a `&SharedTensor`, a strided [`View`] of one, or where it is an [`Operand`], a number.
//! Shapes broadcast by NumPy's rule, and types must match. Integer arithmetic wraps. On a GPU an operation
//! [queues its work](crate#queued-work) and returns.
//!
//! ```
//! use tenstow::{Device, SharedTensor, ops};
//!
//! let cpu = Device::cpu();
//! let x = SharedTensor::from_slice(&cpu, &[1.0f32, 2.0, 3.0, 4.0], &[2, 2])?;
//! let gram = ops::matmul(&cpu, x.view().transpose(&[1, 0])?, &x)?;
//! let halved = ops::mul(&cpu, &gram, 0.5)?;
//! assert_eq!(halved.read(&cpu)?.as_slice::<f32>()?, [5.0, 7.0, 7.0, 10.0]);
//! # Ok::<(), tenstow::Error>(())
//! ```
//!
//! An operation is compiled when it first meets a set of types, shapes, strides and settings, such as axes, but not for
//! a new offset of a view. The device keeps what it has compiled, so reuse a [`Device`](crate::Device) or its clones.
//! Threads may share it.
//!
//! # Results
//!
//! Each operation returns a new tensor, and has a form that ends in `_into` and writes to an [`Output`](crate::Output):
//! a `&mut SharedTensor`, a tensor at a place, or a slice. A tensor takes on the result's type and shape, and keeps its
//! memory if the size is the same. A slice must have them.
//!
//! # Errors
//!
//! | [Kind](crate::ErrorKind) | When | The destination of an `_into` form |
//! |---|---|---|
//! | `InvalidInput`, `Unsupported` | The types, shapes or settings are wrong, as each operation says, or do not suit the destination | Keeps its data |
//! | `Uninitialized` | An operand has no data | Keeps its data |
//! | `TooLarge`, `OverLimit`, `DeviceFull` | There is no room for an operand, the result or working memory | May have no data |
//! | `InvalidInput` | An index of [`gather()`] is out of range. On a GPU the error comes from a read of the result | May have no data |
//! | `Device` | The driver has failed | May have no data |

// Each of these modules imports only those before it.
mod cache;
mod number;
mod view;

mod call;

mod define;
mod operand;

// The operations.
pub mod blas;
mod elementwise;
mod normalization;
mod products;
mod reductions;
mod shapes;
mod windows;

pub(crate) use cache::Caches;
pub use elementwise::*;
pub use normalization::*;
pub use operand::Operand;
pub use products::*;
pub use reductions::*;
pub use shapes::*;
pub use view::View;
pub use windows::*;
