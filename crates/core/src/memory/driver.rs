//! Raw device memory.

#![allow(unsafe_code)]

use std::any::Any;

use super::{Event, Image, Images, Stream, Streams};
use crate::Result;

/// What a device can really do.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The size of all the device's memory.
    pub total_bytes: usize,
    /// The size of the largest single allocation.
    pub largest_allocation: usize,
    /// What the offset of a tensor in an allocation must be a multiple of; a power of two.
    pub alignment: usize,
    /// Whether small blocks may share an allocation, which takes streams that can change its parts at the same time.
    pub shares_pages: bool,
}

/// A range of an allocation. It owns nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryRange {
    /// The driver's name for the allocation; on the CPU, its address.
    pub handle: usize,
    /// Where the range starts in the allocation.
    pub offset: usize,
    /// The length of the range.
    pub bytes: usize,
}

impl MemoryRange {
    /// Host memory as a range of the CPU.
    #[inline]
    pub fn of_host(bytes: *const [u8]) -> Self {
        Self { handle: bytes.cast::<u8>().expose_provenance(), offset: 0, bytes: bytes.len() }
    }

    /// A part of the range. Panics if it does not lie within.
    #[inline]
    pub fn part(self, offset: usize, bytes: usize) -> Self {
        assert!(offset <= self.bytes && bytes <= self.bytes - offset, "a part lies outside its range");
        Self { handle: self.handle, offset: self.offset + offset, bytes }
    }

    /// The bytes of a range of the CPU. An empty range gives a dangling pointer that is aligned for any element.
    #[inline]
    pub fn host_bytes(self) -> *mut [u8] {
        let address = if self.bytes == 0 { align_of::<u64>() } else { self.handle + self.offset };
        std::ptr::slice_from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(address), self.bytes)
    }
}

/// Memory from a driver, which is freed on drop.
pub struct Allocation {
    range: MemoryRange,
    ready: Option<Event>,
    _owner: Box<dyn Any + Send + Sync>,
}

impl Allocation {
    /// The allocation `handle` of `bytes` bytes, which dropping `owner` frees.
    pub fn new(handle: usize, bytes: usize, owner: impl Any + Send + Sync) -> Self {
        Self { range: MemoryRange { handle, offset: 0, bytes }, ready: None, _owner: Box::new(owner) }
    }

    /// The same allocation, which may be used only after what is on the [direct stream](Stream::Direct) now. It
    /// may be dropped before that, so its owner must free it on that stream too.
    pub fn after_direct_stream(self, streams: &dyn Streams) -> Result<Self> {
        Ok(Self { ready: Some(Event::record(streams, Stream::Direct)?), ..self })
    }

    /// The event that any use of the memory must follow.
    pub(super) fn ready(&self) -> Option<&Event> {
        self.ready.as_ref()
    }

    /// The whole allocation as a range.
    pub fn range(&self) -> MemoryRange {
        self.range
    }
}

/// One kind of memory of one device.
///
/// # Safety
/// Safe code writes to whatever a driver hands out. So each [`Allocation`] that it returns must be memory of at least the
/// size asked for, aligned as its limits say, which nothing else uses until the allocation is dropped. If
/// [`Driver::streams`] is `None`, the handle is the address of that memory. Its [`Streams`] and [`Images`] must do what
/// they say, and touch no other memory.
pub unsafe trait Driver: Send + Sync {
    /// The device's limits.
    fn limits(&self) -> Limits;

    /// Allocates `bytes` bytes, never zero, with arbitrary contents. Fails with `DeviceFull` when there is no room.
    fn allocate(&self, bytes: usize) -> Result<Allocation>;

    /// Blocks until the system has the memory of the allocations that have been dropped. It waits for no kernel.
    fn finish_frees(&self) {}

    /// The streams through which the memory is reached, or `None` if the host reads and writes it directly.
    fn streams(&self) -> Option<&dyn Streams> {
        None
    }

    /// The device's images, if it has any.
    fn images(&self) -> Option<&dyn Images> {
        None
    }

    /// Allocates an image, which the limits of [`Driver::images`] allow.
    fn allocate_image(&self, image: Image) -> Result<Allocation> {
        self.images().map_or_else(|| self.allocate(image.bytes()), |images| images.allocate(image))
    }

    /// Repeats `pattern`, of 1, 2, 4 or 8 bytes, over `range`: at once on the host, else on the compute stream.
    ///
    /// # Safety
    /// The range is live memory of this driver, aligned for the pattern and not empty, that nothing else uses until
    /// the fill has finished.
    unsafe fn fill(&self, range: MemoryRange, pattern: &[u8]) -> Result<()> {
        // SAFETY: drivers with streams override this, so the range is host memory, of which the caller has sole use.
        let bytes = unsafe { &mut *(range.host_bytes() as *mut [std::mem::MaybeUninit<u8>]) };
        let mut filled = bytes[..pattern.len()].write_copy_of_slice(pattern).len();
        while filled < bytes.len() {
            let count = filled.min(bytes.len() - filled).min(16 << 10);
            bytes.copy_within(..count, filled);
            filled += count;
        }
        Ok(())
    }
}

/// A driver with limits but no memory, on which a dry run makes its allocations.
pub(crate) struct DryDriver(pub Limits);

// SAFETY: its allocations have no memory, but nothing reaches them: `fill` does nothing, and the type is private to this
// crate, which never puts it behind a `Device`, where tensors would read it.
unsafe impl Driver for DryDriver {
    fn limits(&self) -> Limits {
        self.0
    }

    fn allocate(&self, bytes: usize) -> Result<Allocation> {
        Ok(Allocation::new(0, bytes, ()))
    }

    unsafe fn fill(&self, _: MemoryRange, _: &[u8]) -> Result<()> {
        Ok(())
    }
}
