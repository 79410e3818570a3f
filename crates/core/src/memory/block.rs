//! Device memory with one owner, and the work that is still pending on it.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use super::pool::Backing;
use super::{Event, MemoryRange, Pool, Stream, Streams, enqueue};
use crate::{Result, lock};

/// With more pending reads than this, finished ones are looked for.
const MANY_READS: usize = 16;
/// The search for a block that no kernel holds up passes over at most this many, and after the first, this many bytes.
const MAX_BUSY_BLOCKS: usize = 16;
const MAX_BUSY_BYTES: usize = 64 << 20;

/// What some work does to a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// A read, which must follow the last write.
    Read,
    /// A write, which must follow the last write and every read.
    Write,
}

/// A driver's own names for some memory, to pass to your own kernels.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Raw {
    /// A `cl_mem` on OpenCL, a `CUdeviceptr` on CUDA, and the address for host and pinned memory.
    pub memory: *mut c_void,
    /// Where the data starts in `memory`, in bytes. Every back end gives zero.
    pub offset: usize,
    /// The length of the data in bytes.
    pub bytes: usize,
    /// The `cl_command_queue` or `CUstream` on which to queue the work; null for host and pinned memory.
    pub stream: *mut c_void,
    /// The `cl_context` or `CUcontext`; null for host and pinned memory.
    pub context: *mut c_void,
    /// For a texture, the width and the height in texels of the `image2d_t` that `memory` is. It is `None` for a
    /// buffer, and for an empty tensor, which has no memory.
    pub extent: Option<[usize; 2]>,
}

impl MemoryRange {
    /// The range as a driver with this stream and context shows it to users.
    pub fn raw(self, stream: *mut c_void, context: *mut c_void) -> Raw {
        let memory = std::ptr::with_exposed_provenance_mut(self.handle);
        Raw { memory, offset: self.offset, bytes: self.bytes, stream, context, extent: None }
    }
}

/// Memory with arbitrary contents. What is pending on it outlives it, so dropping it early is always safe.
pub struct Block {
    pool: Arc<Pool>,
    range: MemoryRange,
    backing: Backing,
    pending: Mutex<Vec<(Access, Event)>>,
    /// Whether `pending` may hold a write. It keeps the lock off the path of an ordinary read.
    written: AtomicBool,
    /// Whether `pending` may hold anything. It does the same for an ordinary write.
    used: AtomicBool,
}

impl Block {
    /// Wraps memory of `pool`. `inherited` is the work that earlier owners left running.
    #[inline]
    pub(super) fn new(pool: Arc<Pool>, range: MemoryRange, backing: Backing, inherited: Vec<(Access, Event)>) -> Self {
        let used = AtomicBool::new(!inherited.is_empty());
        Self { pool, range, backing, pending: Mutex::new(inherited), written: AtomicBool::new(false), used }
    }

    /// Where the memory is. It stays there for as long as the block lives.
    #[inline]
    pub fn range(&self) -> MemoryRange {
        self.range
    }

    /// The pool that the block is from.
    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    /// The streams through which the block is reached, or `None` if it is host memory.
    #[inline]
    pub fn streams(&self) -> Option<&dyn Streams> {
        self.pool.streams()
    }

    /// Keeps only the first `bytes` in use.
    pub fn truncate(&mut self, bytes: usize) {
        self.pool.count_unused(self.range.bytes - bytes);
        self.range = self.range.part(0, bytes);
    }

    /// Blocks until the host may do `access`. A write that failed goes on failing reads until the next write.
    #[inline]
    pub fn wait(&self, access: Access) -> Result<()> {
        let may_conflict = if access == Access::Read { &self.written } else { &self.used };
        if may_conflict.load(Ordering::Acquire) { self.wait_slowly(access) } else { Ok(()) }
    }

    fn wait_slowly(&self, access: Access) -> Result<()> {
        if access == Access::Write {
            let pending = {
                let mut pending = lock(&self.pending);
                self.used.store(false, Ordering::Release);
                std::mem::take(&mut *pending)
            };
            self.written.store(false, Ordering::Release);
            return pending.iter().map(|(_, event)| event.wait()).fold(Ok(()), Result::and);
        }
        // The lock is not held during the wait, so that other readers can queue their work meanwhile.
        let is_write = |(earlier, _): &(Access, Event)| *earlier == Access::Write;
        let write = lock(&self.pending).iter().find(|entry| is_write(entry)).cloned();
        write.map_or(Ok(()), |(_, event)| event.wait())?;
        lock(&self.pending).retain(|entry| !is_write(entry));
        self.written.store(false, Ordering::Release);
        Ok(())
    }

    /// Whether a write may still be pending on the block.
    pub(crate) fn is_being_written(&self) -> bool {
        self.written.load(Ordering::Acquire)
    }

    /// Whether `access` would have to wait for a kernel, or for a copy that does.
    #[inline]
    pub(crate) fn is_held_up(&self, access: Access) -> bool {
        let holds_up = |(earlier, event): &(Access, Event)| {
            let conflicts = access == Access::Write || *earlier == Access::Write;
            conflicts && matches!(event.stream, Stream::Compute | Stream::Deferred) && !event.fence.is_done()
        };
        self.used.load(Ordering::Acquire) && lock(&self.pending).iter().rev().any(holds_up)
    }

    /// Exchanges a buffer whose contents don't matter for one that no kernel holds up, if there is room to spare.
    #[inline]
    pub(crate) fn swap_for_idle(&mut self) {
        let (bytes, mut busy) = (self.range.bytes, Vec::new());
        // A new block's poison is a kernel too.
        while self.is_held_up(Access::Write)
            && !self.pool.poisons()
            && busy.len() < (MAX_BUSY_BYTES / bytes.max(1)).clamp(1, MAX_BUSY_BLOCKS)
            && self.pool.has_room_to_spare(bytes)
            && let Ok(other) = self.pool.reserve(bytes)
        {
            busy.push(std::mem::replace(self, other));
        }
    }

    /// Holds later work on `stream` back until it may do `access`.
    pub(super) fn order(&self, streams: &dyn Streams, stream: Stream, access: Access) -> Result<()> {
        let pending = lock(&self.pending);
        let mut conflicts = pending.iter().filter(|(earlier, _)| access == Access::Write || *earlier == Access::Write);
        conflicts.try_for_each(|(_, event)| event.order_before(streams, stream))
    }

    /// Makes `access` safe for kernels that are launched from now on, and that finish or are made pending
    /// before the block's next use.
    #[inline]
    pub fn prepare_for_kernels(&self, access: Access) -> Result<()> {
        self.streams().map_or_else(|| self.wait(access), |streams| self.order(streams, Stream::Compute, access))
    }

    /// Notes work that has been [ordered](Block::order).
    pub(crate) fn add_pending(&self, access: Access, event: Event) {
        let mut pending = lock(&self.pending);
        if access == Access::Write {
            pending.clear();
            self.written.store(true, Ordering::Release);
        } else if pending.len() >= MANY_READS && pending.len().is_power_of_two() {
            pending.retain(|(_, event)| !event.fence.is_done());
        }
        self.used.store(true, Ordering::Release);
        pending.push((access, event));
    }

    /// Has `work` do `access`: on the host once that is safe, and otherwise by queueing on the compute stream.
    pub fn access(&self, access: Access, work: impl FnOnce() -> Result<()>) -> Result<()> {
        match self.streams() {
            Some(streams) => enqueue(streams, Stream::Compute, [(self, access)], work).map(drop),
            None => self.wait(access).and_then(|()| work()),
        }
    }

    /// Repeats `pattern`, which is one element, over the block.
    pub fn fill(&mut self, pattern: &[u8]) -> Result<()> {
        if self.range.bytes == 0 {
            return Ok(());
        }
        // SAFETY: the block owns the range and is borrowed exclusively, and `access` orders the fill.
        self.access(Access::Write, || unsafe { self.pool.driver().fill(self.range, pattern) })
    }

    /// Calls `work` with the driver's handles, and treats what it queues on their stream as doing `access`.
    pub fn with_raw<T>(&self, access: Access, work: impl FnOnce(Raw) -> T) -> Result<T> {
        let (mut work, mut result) = (Some(work), None);
        let extent = self.backing.image().map(|image| [image.width, image.height]);
        let mut once = |raw| result = work.take().map(|work| work(Raw { extent, ..raw }));
        self.access(access, || match self.streams() {
            Some(streams) => streams.with_raw(self.range, &mut once),
            None => {
                once(MemoryRange::of_host(self.range.host_bytes()).raw(std::ptr::null_mut(), std::ptr::null_mut()));
                Ok(())
            }
        })?;
        Ok(result.expect("a driver calls the closure unless it fails"))
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        let pending = std::mem::take(self.pending.get_mut().unwrap_or_else(PoisonError::into_inner));
        self.pool.take_back(std::mem::replace(&mut self.backing, Backing::Nothing), self.range.bytes, pending);
    }
}
