//! OpenCL's buffers, queues and events.

#![allow(unsafe_code)]

use std::ptr::{null, null_mut};
use std::sync::Arc;

use opencl_sys::{
    CL_BLOCKING, CL_MAP_READ, CL_MAP_WRITE, CL_MEM_ALLOC_HOST_PTR, CL_MEM_READ_WRITE, CL_NON_BLOCKING, cl_mem_flags,
};
use tenstow_core::Result;
use tenstow_core::memory::{Access, Allocation, Driver, Fence, HostDriver, Images, Limits, MemoryRange, Raw};
use tenstow_core::memory::{Stream, Streams, Unified};

use super::api::{Event, Memory, call, create, handle};
use super::device::{ClDevice, FORK_GUARD};
use super::images::Rgba;

impl ClDevice {
    fn buffer(&self, flags: cl_mem_flags, bytes: usize) -> Result<Memory> {
        FORK_GUARD.check()?;
        // SAFETY: no flag asks for a host pointer, and none is given.
        unsafe {
            Ok(Memory::own(create!(clCreateBuffer(self.context.get(), CL_MEM_READ_WRITE | flags, bytes, null_mut()))?))
        }
    }
}

/// The allocator of a device's memory, and its queues.
pub(super) struct Buffers {
    pub device: Arc<ClDevice>,
    /// The allocator of images, if the device has any.
    pub images: Option<Rgba>,
}

// SAFETY: each allocation is a new buffer or image, which it owns.
unsafe impl Driver for Buffers {
    fn limits(&self) -> Limits {
        self.device.limits
    }

    fn allocate(&self, bytes: usize) -> Result<Allocation> {
        // Mali and Adreno map a buffer without a copy only if it has this flag.
        let flags = if self.device.quirks.has_unified_memory { CL_MEM_ALLOC_HOST_PTR } else { 0 };
        let buffer = self.device.buffer(flags, bytes)?;
        // Drivers allocate on first use. Using the buffer now brings a full card's failure here, where the pool can
        // make room. The host's memory is overcommitted, so that would prove nothing there, and on a CPU the read would
        // wait for a thread that kernels are using.
        if !self.device.shares_host_memory {
            let (queue, mut byte) = (self.device.direct.get(), 0u8);
            let to = (&raw mut byte).cast();
            // SAFETY: the read blocks, its one byte lies within the buffer, and nothing looks at it.
            unsafe { call!(clEnqueueReadBuffer(queue, buffer.get(), CL_BLOCKING, 0, 1, to, 0, null(), null_mut())) }?;
        }
        Ok(Allocation::new(buffer.get().expose_provenance(), bytes, buffer))
    }

    fn streams(&self) -> Option<&dyn Streams> {
        Some(self)
    }

    fn images(&self) -> Option<&dyn Images> {
        self.images.as_ref().map(|images| images as _)
    }

    unsafe fn fill(&self, range: MemoryRange, pattern: &[u8]) -> Result<()> {
        let (queue, MemoryRange { handle: buffer, offset, bytes }) = (self.device.queue(Stream::Compute)?.get(), range);
        let (pattern, length) = (pattern.as_ptr().cast(), pattern.len());
        // SAFETY: the range is a live buffer's and is aligned for the pattern, which the driver copies before returning.
        unsafe {
            call!(clEnqueueFillBuffer(queue, handle(buffer), pattern, length, offset, bytes, 0, null(), null_mut()))
        }
    }
}

impl Streams for Buffers {
    fn identity(&self) -> usize {
        Arc::as_ptr(&self.device).addr()
    }

    fn needs_pinned_staging(&self) -> bool {
        false
    }

    fn unified(&self) -> Option<&dyn Unified> {
        self.device.quirks.has_unified_memory.then_some(self)
    }

    unsafe fn upload(&self, stream: Stream, from: *const u8, to: MemoryRange) -> Result<()> {
        let queue = self.device.queue(stream)?.get();
        // SAFETY: a non-blocking write borrows the host memory until it completes, for which the caller keeps it.
        unsafe {
            call!(clEnqueueWriteBuffer(
                queue,
                handle(to.handle),
                CL_NON_BLOCKING,
                to.offset,
                to.bytes,
                from.cast(),
                0,
                null(),
                null_mut()
            ))
        }
    }

    unsafe fn download(&self, stream: Stream, from: MemoryRange, to: *mut u8) -> Result<()> {
        let queue = self.device.queue(stream)?.get();
        // SAFETY: a non-blocking read borrows the host memory until it completes, for which the caller keeps it.
        unsafe {
            call!(clEnqueueReadBuffer(
                queue,
                handle(from.handle),
                CL_NON_BLOCKING,
                from.offset,
                from.bytes,
                to.cast(),
                0,
                null(),
                null_mut()
            ))
        }
    }

    fn record(&self, stream: Stream) -> Result<Arc<dyn Fence>> {
        let queue = self.device.queue(stream)?;
        // SAFETY: the wait list is empty, so the marker waits for all that is before it.
        let event = unsafe { Event::of(|event| call!(clEnqueueMarkerWithWaitList(queue.get(), 0, null(), event))) }?;
        // Another queue may wait for the event only once this one has been flushed.
        queue.flush()?;
        Ok(Arc::new(EventFence { event, _device: Arc::clone(&self.device) }))
    }

    unsafe fn wait_for(&self, stream: Stream, event: usize) -> Result<()> {
        let queue = self.device.queue(stream)?.get();
        // SAFETY: the event is live and of this context.
        unsafe { call!(clEnqueueBarrierWithWaitList(queue, 1, &handle(event), null_mut())) }
    }

    fn finish(&self, stream: Stream) -> Result<()> {
        // On rusticl, `clFinish` can return early if another thread has flushed the queue. An event is always waited for.
        self.record(stream).map_or_else(|_| self.device.queue(stream)?.finish(), |marker| marker.wait())
    }

    fn with_raw(&self, range: MemoryRange, work: &mut dyn FnMut(Raw)) -> Result<()> {
        work(range.raw(self.device.queue(Stream::Compute)?.get(), self.device.context.get()));
        Ok(())
    }
}

impl Unified for Buffers {
    unsafe fn map(&self, stream: Stream, range: MemoryRange, access: Access) -> Result<MemoryRange> {
        let (queue, MemoryRange { handle: buffer, offset, bytes }) = (self.device.queue(stream)?.get(), range);
        // A write may leave some bytes as they are.
        let (buffer, flags) = (handle(buffer), CL_MAP_READ | if access == Access::Write { CL_MAP_WRITE } else { 0 });
        // SAFETY: the range is a live buffer's. Its address is known at once, and the caller waits before using it.
        let start = unsafe {
            create!(clEnqueueMapBuffer(queue, buffer, CL_NON_BLOCKING, flags, offset, bytes, 0, null(), null_mut()))
        }?;
        Ok(MemoryRange { handle: start.expose_provenance(), offset: 0, bytes })
    }

    unsafe fn unmap(&self, stream: Stream, range: MemoryRange, on_host: MemoryRange) -> Result<()> {
        let (queue, buffer, start) = (self.device.queue(stream)?.get(), handle(range.handle), handle(on_host.handle));
        // SAFETY: this is the pointer that mapping the buffer gave.
        unsafe { call!(clEnqueueUnmapMemObject(queue, buffer, start, 0, null(), null_mut())) }
    }
}

struct EventFence {
    event: Event,
    _device: Arc<ClDevice>,
}

impl Fence for EventFence {
    fn is_done(&self) -> bool {
        self.event.is_complete()
    }

    fn wait(&self) -> Result<()> {
        FORK_GUARD.check()?;
        self.event.wait()
    }

    fn handle(&self) -> usize {
        self.event.get().expose_provenance()
    }
}

/// Pinned memory: buffers that the driver allocates on the host, mapped for their whole life. They are only ever the
/// host's side of a copy, so no kernel sees one while it is mapped.
pub(super) struct HostBuffers(pub Arc<Buffers>);

/// A buffer of pinned memory, which is unmapped on drop.
struct Mapped {
    buffer: Memory,
    address: usize,
    device: Arc<ClDevice>,
}

// SAFETY: each allocation owns a new buffer that stays mapped, and its handle is the address of the mapping.
unsafe impl Driver for HostBuffers {
    fn limits(&self) -> Limits {
        Limits { largest_allocation: self.0.device.limits.largest_allocation, ..HostDriver.limits() }
    }

    fn allocate(&self, bytes: usize) -> Result<Allocation> {
        let device = &self.0.device;
        let buffer = device.buffer(CL_MEM_ALLOC_HOST_PTR, bytes)?;
        // As for the device's own buffers, only a card has a failure that is worth waiting for.
        let blocking = if device.shares_host_memory { CL_NON_BLOCKING } else { CL_BLOCKING };
        let (queue, access) = (device.direct.get(), CL_MAP_READ | CL_MAP_WRITE);
        // SAFETY: the map covers exactly the buffer. Its address is known at once, and is used only after the event.
        let start = unsafe {
            create!(clEnqueueMapBuffer(queue, buffer.get(), blocking, access, 0, bytes, 0, null(), null_mut()))
        }?;
        let address = start.expose_provenance();
        let mapped = Mapped { buffer, address, device: Arc::clone(device) };
        Allocation::new(address, bytes, mapped).after_direct_stream(&*self.0)
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        if FORK_GUARD.check().is_err() {
            return;
        }
        let (queue, buffer, start) = (self.device.direct.get(), self.buffer.get(), handle(self.address));
        // SAFETY: this is the pointer that mapping the buffer gave, and the pool has waited for every copy that used it.
        let unmapped =
            unsafe { Event::of(|event| call!(clEnqueueUnmapMemObject(queue, buffer, start, 0, null(), event))) };
        let _ = unmapped.and_then(|event| event.wait());
    }
}
