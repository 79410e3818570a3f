//! What every other part agrees on: element types, layouts, primitives, the back-end traits and memory.
//!
//! This crate is internal to Tenstow and has no stable API; use the `tenstow` crate.

mod backend;
mod destination;
mod device;
mod devices;
mod dtype;
mod error;
mod layout;
pub mod memory;
mod metadata;
pub mod primitive;
mod source;
pub mod sys;
mod tensor;
pub mod text;

pub use backend::{Backend, BadIndex, Kernel, Launch, Loader, MAX_OPERANDS, Memory, Operand, Packing, Weight};
pub use destination::Destination;
pub use device::{Device, DeviceInfo, DeviceOptions, Hardware, Place, Scope, Traffic};
pub use devices::Devices;
pub use dtype::{DType, Element, Scalar, bytes_of};
pub use error::{Error, ErrorKind, Result, WithContext};
pub use layout::{Layout, Shape, Strides, byte_size};
pub use metadata::Metadata;
pub use source::{FileRange, Source};
pub use tensor::{ReadGuard, ReadWriteGuard, SharedTensor, WriteOnlyGuard};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// The target of the events that advance a long span. A span's `bytes` or `runs` is its total, and an event's is its part.
pub const PROGRESS: &str = "tenstow::progress";

/// Locks `mutex` even if a thread panicked while holding it: the state behind our locks is valid between any two
/// statements, and one failed run must not disable a device.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
