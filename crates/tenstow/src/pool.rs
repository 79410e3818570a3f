//! Places, their pools, and raw buffers.

use std::fmt;

use tenstow_core::Result;
use tenstow_core::memory::{Access, Block, PoolStats, Raw};

use crate::Device;

/// Somewhere that data can be: a device's own memory, host memory that it has pinned, or one of its
/// [textures](Device::texture). Wherever a place is asked for, a `&Device` stands for its own memory.
#[derive(Clone, Copy, PartialEq)]
pub struct Place<'a>(pub(crate) tenstow_core::Place<'a>);

impl<'a> Place<'a> {
    /// The pool that this place's memory comes from.
    #[inline]
    pub fn pool(self) -> Pool<'a> {
        Pool(self.0.pool())
    }
}

impl<'a> From<&'a Device> for Place<'a> {
    #[inline]
    fn from(device: &'a Device) -> Self {
        Self(device.core.global())
    }
}

impl fmt::Debug for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Place({})", self.0)
    }
}

/// The memory of one [`Place`], in size classes that follow from the device's limits. Tensors and models draw on the
/// same pool.
///
/// A request fails with [`TooLarge`](crate::ErrorKind::TooLarge), [`OverLimit`](crate::ErrorKind::OverLimit) or
/// [`DeviceFull`](crate::ErrorKind::DeviceFull). Cached memory is released before the last two, and the pool works
/// afterwards. A request that could fit the device's limits waits for the runs and copies that hold its room.
///
/// ```
/// let cpu = tenstow::Device::cpu();
/// drop(cpu.pool().reserve(1 << 20)?);
/// let buffer = cpu.pool().reserve(1 << 20)?;
/// assert_eq!((buffer.len(), cpu.pool().stats().hits), (1 << 20, 1));
/// # Ok::<(), tenstow::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Pool<'a>(&'a std::sync::Arc<tenstow_core::memory::Pool>);

impl Pool<'_> {
    /// A buffer of the first size class that fits, reused if possible. It returns to the pool when it is dropped. If
    /// there is no room for that class, the buffer is as from [`alloc`](Self::alloc).
    #[inline]
    pub fn reserve(self, bytes: usize) -> Result<Buffer> {
        self.0.wait_if_short(bytes, || self.0.reserve(bytes)).map(Buffer)
    }

    /// A fresh allocation of exactly `bytes`. It returns to the driver when it is dropped.
    pub fn alloc(self, bytes: usize) -> Result<Buffer> {
        self.0.wait_if_short(bytes, || self.0.alloc(bytes)).map(Buffer)
    }

    /// Gives back the memory that is only cached, once the work on it has finished.
    pub fn trim(self) {
        self.0.trim();
    }

    /// A snapshot of the pool's counters.
    pub fn stats(self) -> PoolStats {
        self.0.stats()
    }
}

impl fmt::Debug for Pool<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.stats()).finish()
    }
}

/// Uninitialised memory from a [`Pool`], for your own kernels. It may be dropped while they are still running, or
/// [become a tensor](crate::SharedTensor::from_buffer).
pub struct Buffer(pub(crate) Block);

impl Buffer {
    /// The size of the buffer in bytes.
    pub fn len(&self) -> usize {
        self.0.range().bytes
    }

    /// Whether the buffer has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Calls `work` with the driver's handles, to read and write the memory.
    ///
    /// # Safety
    /// `work` follows the [rules for raw handles](crate#your-own-kernels).
    #[allow(unsafe_code)]
    pub unsafe fn with_raw<T>(&mut self, work: impl FnOnce(Raw) -> T) -> Result<T> {
        self.0.with_raw(Access::Write, work)
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len())
    }
}
