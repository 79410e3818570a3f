//! Work that a device does after the call that asked for it has returned.

#![allow(unsafe_code)]

use std::sync::Arc;

use super::{Access, Block, MemoryRange, Raw, Unified};
use crate::Result;

/// One of a device's in-order queues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stream {
    /// Kernels and fills.
    #[default]
    Compute,
    /// Copies that the host does not wait for, and that wait for no kernel. They overlap with kernels.
    Copy,
    /// Copies that wait for a kernel, and would hold up others behind them.
    Deferred,
    /// Allocations, and copies that the host waits for. It depends on no other stream, so it never waits for a kernel.
    Direct,
    /// Kernels that do not run, but go into the [`Recording`](crate::Recording) that their back end is making.
    Recording,
}

/// A driver's own event.
pub trait Fence: Send + Sync {
    /// Whether the work before it has finished successfully.
    fn is_done(&self) -> bool;

    /// Blocks until the work before it has finished, or has failed.
    fn wait(&self) -> Result<()>;

    /// The driver's handle of the event.
    fn handle(&self) -> usize;
}

/// A point in a stream.
#[derive(Clone)]
pub struct Event {
    pub(super) fence: Arc<dyn Fence>,
    /// The [`Streams::identity`] of its device, which the fence keeps alive.
    device: usize,
    pub(super) stream: Stream,
}

impl Event {
    /// Marks the end of what has been queued on `stream` so far.
    pub fn record(streams: &dyn Streams, stream: Stream) -> Result<Self> {
        Ok(Self { fence: streams.record(stream)?, device: streams.identity(), stream })
    }

    /// Blocks until the point has been passed.
    pub(crate) fn wait(&self) -> Result<()> {
        self.fence.wait()
    }

    /// Whether the point is in one of these streams.
    pub(crate) fn is_on(&self, streams: &dyn Streams) -> bool {
        self.device == streams.identity()
    }

    /// Holds later work on `stream` back until this point has been passed.
    pub(super) fn order_before(&self, streams: &dyn Streams, stream: Stream) -> Result<()> {
        match (self.is_on(streams), self.stream == stream) {
            (true, true) => Ok(()),
            // SAFETY: the fence is this device's own, and is alive.
            (true, false) => unsafe { streams.wait_for(stream, self.fence.handle()) },
            // Drivers cannot wait for each other's events.
            (false, _) => self.fence.wait(),
        }
    }
}

/// The streams of a device whose memory the host cannot simply touch.
pub trait Streams: Send + Sync {
    /// A number that no other device has while this one or any of its fences lives.
    fn identity(&self) -> usize;

    /// Whether copies from and to pageable memory are slow or blocking, and so should go through pinned memory.
    fn needs_pinned_staging(&self) -> bool;

    /// The same streams, if the device's buffers are host memory that can be mapped.
    fn unified(&self) -> Option<&dyn Unified> {
        None
    }

    /// Queues a copy from the host.
    ///
    /// # Safety
    /// `to` is live memory of this device and not empty, and `from` has as many bytes. Until the copy has finished,
    /// both stay allocated, nothing writes `from`, and nothing else uses `to`.
    unsafe fn upload(&self, stream: Stream, from: *const u8, to: MemoryRange) -> Result<()>;

    /// Queues a copy to the host.
    ///
    /// # Safety
    /// `from` is live memory of this device and not empty, and `to` has as many bytes. Until the copy has finished,
    /// both stay allocated, nothing writes `from`, and nothing else uses `to`.
    unsafe fn download(&self, stream: Stream, from: MemoryRange, to: *mut u8) -> Result<()>;

    /// Marks the end of what has been queued so far, and makes sure that the device starts on it.
    fn record(&self, stream: Stream) -> Result<Arc<dyn Fence>>;

    /// Holds later work on `stream` back until an event has been passed.
    ///
    /// # Safety
    /// `event` is the handle of a live fence of this device.
    unsafe fn wait_for(&self, stream: Stream, event: usize) -> Result<()>;

    /// Blocks until `stream` is empty.
    fn finish(&self, stream: Stream) -> Result<()>;

    /// Calls `work` once with the driver's own handles for `range` and for the compute stream, on a thread that is set
    /// up to use them.
    fn with_raw(&self, range: MemoryRange, work: &mut dyn FnMut(Raw)) -> Result<()>;
}

/// Has `work` queue commands on `stream` that touch `blocks`. They are ordered after the work that is pending on those
/// blocks, and then become pending on them, even if `work` fails or panics halfway. Returns their end.
pub fn enqueue<'a>(
    streams: &dyn Streams,
    stream: Stream,
    blocks: impl IntoIterator<Item = (&'a Block, Access)> + Clone,
    work: impl FnOnce() -> Result<()>,
) -> Result<Event> {
    blocks.clone().into_iter().try_for_each(|(block, access)| block.order(streams, stream, access))?;
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    let recorded = Event::record(streams, stream);
    match &recorded {
        Ok(event) => blocks.into_iter().for_each(|(block, access)| block.add_pending(access, event.clone())),
        // Without an event to wait for later, the wait has to be now.
        Err(_) => drop(streams.finish(stream)),
    }
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(recorded)
}
