//! What the kernels need from a driver: compiling a kernel's source, and launching the result.

#![allow(unsafe_code)]

use std::sync::Arc;

use tenstow_core::Result;
use tenstow_core::memory::{MemoryRange, Stream};

/// One argument of a kernel, in the order of its signature.
pub enum Argument<'a> {
    /// A buffer, which fills two parameters: the allocation, and the offset in it as the preamble's `Offset`.
    Buffer(MemoryRange),
    /// A texture.
    #[cfg_attr(not(feature = "opencl"), allow(dead_code))]
    Image(MemoryRange),
    /// A value, as its bytes.
    Plain(&'a [u8]),
}

/// The work-items of one launch, which has one dimension.
#[derive(Clone, Copy)]
pub struct Grid {
    pub work_groups: usize,
    pub work_group_size: usize,
}

/// A driver's compiler. Several threads may use it at once.
pub trait Compiler: Send + Sync {
    /// Compiles `source` after the driver's preamble, and returns its kernel, whose name is `run`.
    fn compile(&self, source: &str) -> Result<Arc<dyn Compiled>>;

    /// Whether kernels are worth compiling on several threads. OpenCL's drivers take turns at it, or crash.
    fn gains_from_threads(&self) -> bool;

    /// A number that is aligned as the start of `range` is on the device.
    fn address(&self, range: MemoryRange) -> usize;
}

/// A compiled kernel.
pub trait Compiled: Send + Sync {
    /// The most work-items that a work-group of this kernel can have, which depends on the registers that it takes.
    fn largest_work_group(&self) -> usize;

    /// Queues the kernel on `stream`.
    ///
    /// # Safety
    /// The arguments match the signature, and the kernel stays within their memory, which lasts until it has finished.
    unsafe fn launch(&self, arguments: &[Argument<'_>], grid: Grid, stream: Stream) -> Result<()>;
}
