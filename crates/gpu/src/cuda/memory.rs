//! CUDA's memory, streams and events. Every call is made with the device's context current.

use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use tenstow_core::memory::{Allocation, Driver, Fence, HostDriver, Limits, MemoryRange, Raw, Stream, Streams};
use tenstow_core::{ErrorKind, Result};

use super::device::CudaDevice;
use super::libraries::{call, fetch};

/// `CU_EVENT_DISABLE_TIMING`. An event with this flag alone is the cheapest to query and to wait for.
const DISABLE_TIMING: u32 = 2;

/// The device address at which `range` starts.
pub(super) fn address(range: MemoryRange) -> usize {
    range.handle + range.offset
}

/// The allocator of a card's memory, and its streams.
pub(super) struct DeviceMemory(pub Arc<CudaDevice>);

/// An allocation on a card, which is freed on drop.
struct OnDevice {
    address: usize,
    /// Whether it came from the stream-ordered allocator.
    is_ordered: bool,
    device: Arc<CudaDevice>,
}

impl Drop for OnDevice {
    fn drop(&mut self) {
        let (address, device) = (self.address, &self.device);
        // SAFETY: no work may use memory once its free is reached, and the pool has waited for all of it. Each kind of
        // allocation gets its kind of free, and a stream-ordered one follows its allocation on the same stream.
        let _ = device.enter(|cuda| unsafe {
            if self.is_ordered {
                call!(cuda, cuMemFreeAsync(address, device.stream(Stream::Direct))).map(|()| device.note_queued_free())
            } else {
                call!(cuda, cuMemFree_v2(address))
            }
        });
    }
}

impl DeviceMemory {
    fn allocate_once(&self, bytes: usize, is_ordered: bool) -> Result<Allocation> {
        // SAFETY: the size is not zero, which the driver would refuse. Other streams may use a stream-ordered
        // allocation only after an event that follows it, which it is given below.
        let address = self.0.enter(|cuda| unsafe {
            match is_ordered {
                true => fetch!(cuda, cuMemAllocAsync(bytes, self.0.stream(Stream::Direct))),
                false => fetch!(cuda, cuMemAlloc_v2(bytes)),
            }
        })?;
        let allocation = Allocation::new(address, bytes, OnDevice { address, is_ordered, device: Arc::clone(&self.0) });
        if is_ordered { allocation.after_direct_stream(self) } else { Ok(allocation) }
    }
}

// SAFETY: each allocation is new device memory, which it owns.
unsafe impl Driver for DeviceMemory {
    fn limits(&self) -> Limits {
        self.0.limits
    }

    fn allocate(&self, bytes: usize) -> Result<Allocation> {
        let is_ordered = self.0.has_stream_ordered_allocation;
        let is_full = |outcome: &Result<_>| outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::DeviceFull);
        let mut outcome = self.allocate_once(bytes, is_ordered);
        if is_full(&outcome) && self.0.finish_frees()? {
            outcome = self.allocate_once(bytes, is_ordered);
        }
        // On Jetson the stream-ordered allocator gives out long before the memory does.
        if is_full(&outcome) && is_ordered { self.allocate_once(bytes, false) } else { outcome }
    }

    fn finish_frees(&self) {
        // A card that has failed says so at its next use.
        let _ = self.0.finish_frees();
    }

    fn streams(&self) -> Option<&dyn Streams> {
        Some(self)
    }

    unsafe fn fill(&self, range: MemoryRange, pattern: &[u8]) -> Result<()> {
        let (start, count, stream) = (address(range), range.bytes / pattern.len(), self.0.stream(Stream::Compute));
        // SAFETY: each memset counts elements and stays within the range. Its start, and a pitch, must be aligned for
        // the element, as they are.
        self.0.enter(|cuda| unsafe {
            match *pattern {
                [a, b] => call!(cuda, cuMemsetD16Async(start, u16::from_ne_bytes([a, b]), count, stream)),
                [a, b, c, d] => call!(cuda, cuMemsetD32Async(start, u32::from_ne_bytes([a, b, c, d]), count, stream)),
                _ if pattern.iter().all(|&byte| byte == pattern[0]) => {
                    call!(cuda, cuMemsetD8Async(start, pattern[0], range.bytes, stream))
                }
                // There is no 64-bit memset, so each half is set as a column of rows that are eight bytes apart.
                _ => pattern.as_chunks().0.iter().zip([start, start + 4]).try_for_each(|(&half, start)| {
                    call!(cuda, cuMemsetD2D32Async(start, 8, u32::from_ne_bytes(half), 1, count, stream))
                }),
            }
        })
    }
}

impl Streams for DeviceMemory {
    fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    fn needs_pinned_staging(&self) -> bool {
        true
    }

    unsafe fn upload(&self, stream: Stream, from: *const u8, to: MemoryRange) -> Result<()> {
        let stream = self.0.stream(stream);
        // SAFETY: the copy may read the host memory until the stream passes it, for which the caller keeps it.
        self.0.enter(|cuda| unsafe { call!(cuda, cuMemcpyHtoDAsync_v2(address(to), from.cast(), to.bytes, stream)) })
    }

    unsafe fn download(&self, stream: Stream, from: MemoryRange, to: *mut u8) -> Result<()> {
        let stream = self.0.stream(stream);
        // SAFETY: the copy may write the host memory until the stream passes it, for which the caller keeps it.
        self.0.enter(|cuda| unsafe { call!(cuda, cuMemcpyDtoHAsync_v2(to.cast(), address(from), from.bytes, stream)) })
    }

    fn record(&self, stream: Stream) -> Result<Arc<dyn Fence>> {
        // SAFETY: the event and the stream are of the same context, as recording requires. An event that was never
        // recorded counts as complete, so none is handed out unless recording succeeded.
        self.0.enter(|cuda| unsafe {
            let marker =
                EventFence { event: fetch!(cuda, cuEventCreate(DISABLE_TIMING))?, device: Arc::clone(&self.0) };
            call!(cuda, cuEventRecord(marker.event, self.0.stream(stream)))?;
            Ok(Arc::new(marker) as Arc<dyn Fence>)
        })
    }

    unsafe fn wait_for(&self, stream: Stream, event: usize) -> Result<()> {
        // SAFETY: the event is live now. The stream waits for the work that it has captured, even if it is destroyed.
        self.0.enter(|cuda| unsafe { call!(cuda, cuStreamWaitEvent(self.0.stream(stream), event, 0)) })
    }

    fn finish(&self, stream: Stream) -> Result<()> {
        // SAFETY: the stream is live. This is also where the driver reports a kernel that has failed.
        self.0.enter(|cuda| unsafe { call!(cuda, cuStreamSynchronize(self.0.stream(stream))) })
    }

    fn with_raw(&self, range: MemoryRange, work: &mut dyn FnMut(Raw)) -> Result<()> {
        let range = MemoryRange { handle: address(range), offset: 0, ..range };
        let [stream, context] = [self.0.stream(Stream::Compute), self.0.context].map(with_exposed_provenance_mut);
        self.0.enter(|_| {
            work(range.raw(stream, context));
            Ok(())
        })
    }
}

struct EventFence {
    event: usize,
    device: Arc<CudaDevice>,
}

impl Fence for EventFence {
    fn is_done(&self) -> bool {
        // SAFETY: the event is live. Success means the same as having waited for it.
        self.device
            .enter(|cuda| Ok(unsafe { (cuda.functions.cuEventQuery)(self.event) }))
            .is_ok_and(|status| status == 0)
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: the event is live, and has been recorded.
        self.device.enter(|cuda| unsafe { call!(cuda, cuEventSynchronize(self.event)) })
    }

    fn handle(&self) -> usize {
        self.event
    }
}

impl Drop for EventFence {
    fn drop(&mut self) {
        // SAFETY: the event is live, and the driver lets one be destroyed before it has completed.
        let _ = self.device.enter(|cuda| unsafe { call!(cuda, cuEventDestroy_v2(self.event)) });
    }
}

/// The allocator of page-locked host memory that the driver knows, which `mlock` alone does not give.
pub(super) struct PinnedMemory(pub Arc<CudaDevice>);

/// An allocation of pinned memory, which is freed on drop.
struct OnHost {
    address: usize,
    device: Arc<CudaDevice>,
}

impl Drop for OnHost {
    fn drop(&mut self) {
        let start = with_exposed_provenance_mut(self.address);
        // SAFETY: the address came from `cuMemHostAlloc`, and the pool has waited for every copy that used it.
        let _ = self.device.enter(|cuda| unsafe { call!(cuda, cuMemFreeHost(start)) });
    }
}

// SAFETY: each allocation is new host memory, which it owns, and its handle is the address.
unsafe impl Driver for PinnedMemory {
    fn limits(&self) -> Limits {
        HostDriver.limits()
    }

    fn allocate(&self, bytes: usize) -> Result<Allocation> {
        // SAFETY: the size is not zero. Flags of 0 give ordinary cached pages, which the host reads at full speed.
        let address = self.0.enter(|cuda| unsafe { fetch!(cuda, cuMemHostAlloc(bytes, 0)) })?.expose_provenance();
        Ok(Allocation::new(address, bytes, OnHost { address, device: Arc::clone(&self.0) }))
    }
}
