//! What the kernels need from a driver: compiling a kernel's source, and launching the result.

#![allow(unsafe_code)]

use std::sync::Arc;

use tenstow_core::Result;
use tenstow_core::memory::{MemoryRange, Stream};

/// The number of work-items in a work-group, which is the same for every kernel.
pub const WORK_GROUP_SIZE: usize = 64;

/// One argument of a kernel, in the order of its signature.
pub enum Argument<'a> {
    /// A buffer, which fills two parameters: the allocation, and the offset in it as a `u64`.
    Buffer(MemoryRange),
    /// A texture.
    #[cfg_attr(not(feature = "opencl"), allow(dead_code))]
    Image(MemoryRange),
    /// A value, as its bytes.
    Plain(&'a [u8]),
}

/// A driver's compiler.
pub trait Compiler: Send + Sync {
    /// Whether the device computes in `float64`.
    fn has_doubles(&self) -> bool;

    /// Compiles `source` after the driver's preamble, and returns its kernel, whose name is `run`.
    fn compile(&self, source: &str) -> Result<Arc<dyn Compiled>>;
}

/// A compiled kernel.
pub trait Compiled: Send + Sync {
    /// Queues `groups` work-groups on `stream`.
    ///
    /// # Safety
    /// The arguments match the signature, and the kernel stays within their memory, which lasts until it has finished.
    unsafe fn launch(&self, arguments: &[Argument<'_>], groups: usize, stream: Stream) -> Result<()>;
}
