//! Pinned memory for any collection.

#![allow(unsafe_code)]

use std::alloc::Layout;
use std::collections::HashMap;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use allocator_api2::alloc::{AllocError, Allocator};
use tenstow_core::memory::{Access, Block};
use tenstow_core::{Element, Error, lock};

use crate::adopt::size_as;
use crate::{Device, SharedTensor};

/// An `allocator-api2` allocator over a device's pinned pool. Clones are the same allocator.
///
/// ```
/// use allocator_api2::vec::Vec;
/// use tenstow::{Device, pinned::PinnedAllocator};
///
/// let mut points = Vec::new_in(PinnedAllocator::new(&Device::cpu()));
/// points.push((1.0, 2.0));
/// ```
#[derive(Clone)]
pub struct PinnedAllocator(Arc<Shared>);

struct Shared {
    device: tenstow_core::Device,
    /// The live blocks, by the address that was handed out.
    blocks: Mutex<HashMap<usize, Block>>,
    last_error: Mutex<Option<Error>>,
}

impl PinnedAllocator {
    /// An allocator of the memory that `device` pins.
    pub fn new(device: &Device) -> Self {
        Self(Arc::new(Shared { device: device.core.clone(), blocks: Mutex::default(), last_error: Mutex::default() }))
    }

    /// The cause of the last failed allocation, which the `Allocator` trait's error cannot carry.
    pub fn last_error(&self) -> Option<Error> {
        lock(&self.0.last_error).clone()
    }
}

impl SharedTensor {
    /// Turns a vector of a [`PinnedAllocator`] into a tensor of the given shape, with no copy. The tensor's current
    /// copy is the pinned one of the allocator's device.
    ///
    /// ```
    /// use tenstow::{Device, SharedTensor, pinned::PinnedAllocator};
    ///
    /// let cpu = Device::cpu();
    /// let values = allocator_api2::vec![in PinnedAllocator::new(&cpu); 1.0f32; 6];
    /// assert!(SharedTensor::from_pinned_vec(values, &[2, 3])?.is_current(cpu.pinned()));
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if the shape has another number of elements. The vector is then dropped.
    pub fn from_pinned_vec<T: Element>(
        values: allocator_api2::vec::Vec<T, PinnedAllocator>,
        shape: &[usize],
    ) -> tenstow_core::Result<Self> {
        let bytes = size_as::<T>(values.len(), shape)?;
        let (start, _, capacity, PinnedAllocator(shared)) = values.into_raw_parts_with_alloc();
        let block = (capacity > 0).then(|| lock(&shared.blocks).remove(&start.addr())).flatten();
        let block = block.map_or_else(|| shared.device.pinned().pool().reserve(0), Ok)?;
        // SAFETY: the block is from that place's pool. An element needs no slack, so it starts with the vector's
        // elements.
        Ok(unsafe { Self::from_start_of(block, shared.device.pinned(), T::DTYPE, shape, bytes) })
    }
}

// SAFETY: each block is live, aligned and as large as asked for. It stays in the map, which all clones share, until it
// is deallocated, its vector becomes a tensor, or the last clone is dropped.
unsafe impl Allocator for PinnedAllocator {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        // Every driver aligns for any element, so only a larger alignment needs slack. Each block has an address of its own.
        let slack = layout.align().saturating_sub(align_of::<u64>());
        let (pool, bytes) = (self.0.device.pinned().pool(), layout.size().max(1).saturating_add(slack));
        let block = pool.wait_if_short(bytes, || pool.reserve(bytes));
        let block = block.and_then(|block| block.wait(Access::Write).map(|()| block)).map_err(|error| {
            *lock(&self.0.last_error) = Some(error);
            AllocError
        })?;
        let start =
            block.range().host_bytes().cast::<u8>().map_addr(|address| address.next_multiple_of(layout.align()));
        lock(&self.0.blocks).insert(start.addr(), block);
        NonNull::new(std::ptr::slice_from_raw_parts_mut(start, layout.size())).ok_or(AllocError)
    }

    unsafe fn deallocate(&self, start: NonNull<u8>, _: Layout) {
        lock(&self.0.blocks).remove(&start.addr().get());
    }
}
