//! Device memory that the host reaches where it lies, by mapping it for a while.

#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::{Access, MemoryRange, Stream, Streams};
use crate::Result;

/// The streams of a device whose buffers are host memory. Mapping one copies nothing: it makes the two sides' caches agree.
pub trait Unified: Streams {
    /// Queues the mapping of `range`, and returns the host memory that it will be, aligned as the range is for any element.
    ///
    /// # Safety
    /// `range` is a part of a live buffer of this device, and is not empty. The host touches the result only once the
    /// mapping has finished, and only to do `access`. Until it has been unmapped, no other mapping overlaps it unless both
    /// are for reading, and the device does not write the buffer, nor read it if `access` is a write.
    unsafe fn map(&self, stream: Stream, range: MemoryRange, access: Access) -> Result<MemoryRange>;

    /// Queues the end of a mapping.
    ///
    /// # Safety
    /// Mapping `range` gave `on_host`, which the host has finished with. This follows that mapping, and is done once.
    unsafe fn unmap(&self, stream: Stream, range: MemoryRange, on_host: MemoryRange) -> Result<()>;
}

/// Waits for `stream`, and has `work` do `access` to `range` as host memory. The end of the mapping is then queued on that
/// stream, even if `work` fails or panics.
///
/// # Safety
/// As for [`Unified::map`], but the range may be empty. `work` keeps no pointer to the memory.
pub unsafe fn with_mapped<T>(
    unified: &dyn Unified,
    stream: Stream,
    (range, access): (MemoryRange, Access),
    work: impl FnOnce(MemoryRange) -> Result<T>,
) -> Result<T> {
    if range.bytes == 0 {
        return work(MemoryRange::default());
    }
    // SAFETY: by the contract above; the stream is drained before `work` starts.
    let on_host = unsafe { unified.map(stream, range, access) }?;
    let outcome = catch_unwind(AssertUnwindSafe(|| unified.finish(stream).and_then(|()| work(on_host))));
    // SAFETY: `work` has ended, and the stream is the mapping's.
    let unmapped = unsafe { unified.unmap(stream, range, on_host) };
    outcome.unwrap_or_else(|panic| resume_unwind(panic)).and_then(|result| unmapped.map(|()| result))
}
