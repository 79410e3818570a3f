//! A growable array in pinned memory.

#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};

use tenstow_core::memory::{Access, Block};
use tenstow_core::{Element, Result, byte_size};

use crate::adopt::size_as;
use crate::{Device, SharedTensor};

/// A vector in host memory that a device has pinned. It dereferences to a slice; what can allocate returns a `Result`,
/// since pinning can be refused. For other collections and element types there is [`PinnedAllocator`](super::PinnedAllocator).
///
/// ```
/// use tenstow::{Device, ops, pinned_vec};
///
/// let cpu = Device::cpu();
/// let mut values = pinned_vec![in &cpu; 1.0f32; 6]?;
/// values[0] = 4.0;
/// let tensor = values.into_tensor(&[2, 3])?; // no copy
/// let sums = ops::sum(&cpu, &tensor, &[1])?; // reads it where it is
/// assert_eq!(sums.read(&cpu)?.as_slice::<f32>()?, [6.0, 3.0]);
/// # Ok::<(), tenstow::Error>(())
/// ```
pub struct PinnedVec<T> {
    device: tenstow_core::Device,
    /// The vector's memory. No work is pending on it, and its first `len` elements are initialised.
    block: Block,
    len: usize,
    elements: PhantomData<T>,
}

/// Memory for `capacity` elements, for which runs that are in the way are waited for.
fn pinned_block<T: Element>(device: &tenstow_core::Device, capacity: usize) -> Result<Block> {
    let bytes = byte_size(T::DTYPE, &[capacity])?;
    device.pinned().pool().wait_if_short(bytes, || pinned_block_at_once::<T>(device, capacity))
}

fn pinned_block_at_once<T: Element>(device: &tenstow_core::Device, capacity: usize) -> Result<Block> {
    let (pool, bytes) = (device.pinned().pool(), byte_size(T::DTYPE, &[capacity])?);
    // Nobody can trim the default device, so it caches nothing: locked pages count against the whole process.
    let block = if *device == super::locking_device().core { pool.alloc(bytes) } else { pool.reserve(bytes) }?;
    // A copy that the block's last owner started may still be running.
    block.wait(Access::Write)?;
    Ok(block)
}

impl<T: Element> PinnedVec<T> {
    /// An empty vector with room for `capacity` elements.
    pub fn with_capacity(device: &Device, capacity: usize) -> Result<Self> {
        Ok(Self {
            device: device.core.clone(),
            block: pinned_block::<T>(&device.core, capacity)?,
            len: 0,
            elements: PhantomData,
        })
    }

    /// A vector of `count` copies of `value`, pinned by `device`.
    pub fn from_elem(device: &Device, value: T, count: usize) -> Result<Self> {
        let mut vector = Self::with_capacity(device, count)?;
        vector.resize(count, value).map(|()| vector)
    }

    /// A vector that holds a copy of `values`, pinned by `device`.
    pub fn from_slice(device: &Device, values: &[T]) -> Result<Self> {
        let mut vector = Self::with_capacity(device, values.len())?;
        vector.extend_from_slice(values).map(|()| vector)
    }

    /// The number of elements that the vector can hold without moving.
    pub fn capacity(&self) -> usize {
        self.block.range().bytes / size_of::<T>()
    }

    /// Makes room for `additional` more elements. After an error the vector is as it was.
    pub fn reserve(&mut self, additional: usize) -> Result<()> {
        let (needed, len) = (self.len.saturating_add(additional), self.len);
        if needed > self.capacity() {
            let roomy = pinned_block_at_once::<T>(&self.device, needed.max(2 * self.capacity()));
            let block = roomy.or_else(|_| pinned_block::<T>(&self.device, needed))?;
            let mut grown = Self { device: self.device.clone(), block, len: 0, elements: PhantomData };
            grown.spare()[..len].write_copy_of_slice(self);
            self.block = grown.block;
        }
        Ok(())
    }

    /// Appends one element.
    pub fn push(&mut self, value: T) -> Result<()> {
        self.extend_from_slice(&[value])
    }

    /// Appends a copy of `values`.
    pub fn extend_from_slice(&mut self, values: &[T]) -> Result<()> {
        self.reserve(values.len())?;
        self.spare()[..values.len()].write_copy_of_slice(values);
        self.len += values.len();
        Ok(())
    }

    /// Cuts the vector to `len` elements, or extends it with `value`.
    pub fn resize(&mut self, len: usize, value: T) -> Result<()> {
        let added = len.saturating_sub(self.len);
        self.reserve(added)?;
        self.spare()[..added].fill(MaybeUninit::new(value));
        self.len = len;
        Ok(())
    }

    /// Keeps at most the first `len` elements, and all the capacity.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Turns the vector into a tensor of the given shape, with no copy. The tensor's current copy is the device's
    /// pinned one.
    pub fn into_tensor(self, shape: &[usize]) -> Result<SharedTensor> {
        let bytes = size_as::<T>(self.len, shape)?;
        // SAFETY: the block is from that place's pool, and starts with the initialised elements.
        Ok(unsafe { SharedTensor::from_start_of(self.block, self.device.pinned(), T::DTYPE, shape, bytes) })
    }

    fn start(&self) -> *mut T {
        self.block.range().host_bytes().cast()
    }

    fn spare(&mut self) -> &mut [MaybeUninit<T>] {
        // SAFETY: the range lies in the block, which is aligned host memory that `self` owns.
        unsafe { std::slice::from_raw_parts_mut(self.start().add(self.len).cast(), self.capacity() - self.len) }
    }
}

impl<T: Element> Deref for PinnedVec<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the first `len` elements are initialised, and nothing is pending on them.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl<T: Element> DerefMut for PinnedVec<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the first `len` elements are initialised, nothing is pending on them, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl<T: Element + fmt::Debug> fmt::Debug for PinnedVec<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}
