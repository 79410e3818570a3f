//! What every other crate agrees on. Each of these parts builds only on those above it:
//!
//! | Part | Holds |
//! |---|---|
//! | `dtype`, `layout`, `error`, `precision`, `source`, `sys` | Element types, strided views, errors, sources of weights, system calls |
//! | [`memory`] | Drivers, budgets, leases, pools and blocks |
//! | [`primitive`] | The operations that reach a back end, and the checks of their operands |
//! | `backend` | The traits that a back end implements |
//! | `device` | Opened devices, the runs that are queued on them, and the copies between them |
//! | `tensor` | [`SharedTensor`] |
//!
//! This crate is internal to Tenstow and has no stable API; use the `tenstow` crate.

mod backend;
mod destination;
mod device;
mod dtype;
mod encoding;
mod error;
pub mod index;
mod layout;
pub mod memory;
mod metadata;
mod precision;
pub mod primitive;
mod source;
pub mod sys;
mod tensor;
pub mod text;

pub use backend::{Backend, BadIndex, Kernel, Loader, Memory, Recorder, Recording, Weight};
pub use destination::Destination;
pub use device::{Device, DeviceId, DeviceInfo, DeviceOptions, Devices, Hardware, PerDevice, Place, Traffic};
pub use device::{Report, Reports, RunEnd, TextureForm};
pub use dtype::{DType, Element, Scalar, bytes_of};
pub use encoding::Encoding;
pub use error::{Error, ErrorKind, Result, WithContext};
pub use layout::{Layout, Shape, Strides, byte_size};
pub use memory::Scope;
pub use metadata::Metadata;
pub use precision::Precision;
pub use primitive::{Launch, MAX_OPERANDS, Operand, Packing};
pub use source::{Converted, FileRange, Identity, Source};
pub use tensor::{ReadGuard, ReadWriteGuard, SharedTensor, WriteOnlyGuard};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// The target of the events that advance a long span. A span's `bytes` or `runs` is its total, and an event's is its part.
pub const PROGRESS: &str = "tenstow::progress";

/// Locks `mutex` even if a thread panicked while holding it: the state behind our locks is valid between any two
/// statements, and one failed run must not disable a device.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
