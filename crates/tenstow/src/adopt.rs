//! Tensors that take over memory which already holds their data.

#![allow(unsafe_code)]

use std::cell::Cell;

use tenstow_core::memory::{Allocation, Block};
use tenstow_core::{DType, Element, Result, byte_size, ensure, text};

use crate::{Buffer, Place, SharedTensor};

/// The size of a tensor of this shape in bytes, unless it does not have `len` elements.
pub(crate) fn size_as<T: Element>(len: usize, shape: &[usize]) -> Result<usize> {
    let bytes = byte_size(T::DTYPE, shape)?;
    ensure!(bytes == len * size_of::<T>(), InvalidInput, "{len} elements cannot take the shape {}", text::shape(shape));
    Ok(bytes)
}

impl SharedTensor {
    /// A tensor at `place` that holds `values`, in row-major order.
    ///
    /// On a CPU nothing is copied: the vector becomes the tensor's copy there, and is freed with it. Its whole capacity
    /// counts against the device's limit, so under one it is shrunk if it is less than half full or would not fit. At
    /// any other place it is copied and freed.
    ///
    /// ```
    /// # use tenstow::{Device, SharedTensor};
    /// let (cpu, values) = (Device::cpu(), vec![1.0f32; 6]);
    /// let address = values.as_ptr();
    /// let tensor = SharedTensor::from_vec(&cpu, values, &[2, 3])?;
    /// assert_eq!(tensor.read(&cpu)?.as_slice::<f32>()?.as_ptr(), address);
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if the shape has another number of elements, and those of an [allocation](crate::Pool) at
    /// `place`. The vector is then dropped; [`from_slice`](Self::from_slice) leaves it with you.
    pub fn from_vec<'p, T: Element>(place: impl Into<Place<'p>>, mut values: Vec<T>, shape: &[usize]) -> Result<Self> {
        let (place, bytes) = (place.into(), size_as::<T>(values.len(), shape)?);
        if !place.0.is_cpu() || bytes == 0 {
            return Self::from_slice(place, &values, shape);
        }
        if place.0.pool().budget().limit().is_some() && values.len() < values.capacity() / 2 {
            values.shrink_to_fit();
        }
        let (pool, capacity, values) = (place.0.pool(), values.capacity(), Cell::new(values));
        let take_over = || {
            let mut values = values.take();
            Ok(Allocation::new(values.as_mut_ptr().expose_provenance(), values.capacity() * size_of::<T>(), values))
        };
        // SAFETY: the vector owns that much host memory. It is aligned for `T`, and a tensor keeps it for no wider
        // type.
        let adopt = |capacity: usize| unsafe { pool.adopt(capacity * size_of::<T>(), &take_over) };
        // A refusal comes before the vector is taken.
        let block = adopt(capacity).or_else(|_| {
            let mut shrunk = values.take();
            shrunk.shrink_to_fit();
            let capacity = shrunk.capacity();
            values.set(shrunk);
            pool.wait_if_short(bytes, || adopt(capacity))
        })?;
        // SAFETY: the block is from that place's pool, and starts with the vector's elements.
        Ok(unsafe { Self::from_start_of(block, place.0, T::DTYPE, shape, bytes) })
    }

    /// A tensor whose one copy is the start of `buffer`, which is from the pool of `place`. Nothing is copied or waited
    /// for: whatever uses the tensor follows the work that is queued on the buffer.
    ///
    /// ```
    /// # use tenstow::{DType, Device, SharedTensor};
    /// let cpu = Device::cpu();
    /// let mut buffer = cpu.pool().reserve(4)?;
    /// // SAFETY: the closure writes all of the buffer, and nothing else.
    /// let tensor = unsafe {
    ///     buffer.with_raw(|raw| raw.memory.cast::<u8>().write_bytes(7, raw.bytes))?;
    ///     SharedTensor::from_buffer(&cpu, buffer, DType::U8, &[2, 2])?
    /// };
    /// assert_eq!(tensor.to_vec::<u8>()?, [7; 4]);
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if the buffer is smaller than the tensor or is from another pool, or if `place` is a texture. The
    /// buffer then returns to its pool.
    ///
    /// # Safety
    /// Each byte of the tensor has been written, or will be by work queued in [`Buffer::with_raw`].
    pub unsafe fn from_buffer<'p>(
        place: impl Into<Place<'p>>,
        Buffer(block): Buffer,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        let (place, bytes) = (place.into().0, byte_size(dtype, shape)?);
        ensure!(!place.scope.is_texture(), InvalidInput, "a buffer cannot be a tensor's copy in {place}");
        ensure!(
            std::sync::Arc::ptr_eq(block.pool(), place.pool()),
            InvalidInput,
            "the buffer is not from the pool of {place}"
        );
        ensure!(
            bytes <= block.range().bytes,
            InvalidInput,
            "{dtype} of shape {} takes {bytes} bytes, but the buffer has {}",
            text::shape(shape),
            block.range().bytes
        );
        // SAFETY: by the checks and the contract above.
        Ok(unsafe { Self::from_start_of(block, place, dtype, shape, bytes) })
    }

    /// A tensor whose one copy is the first `bytes` of `block`. The rest counts as padding.
    ///
    /// # Safety
    /// The block is a buffer from the pool of `place`. Those bytes are the tensor's size, and are initialised.
    pub(crate) unsafe fn from_start_of(
        mut block: Block,
        place: tenstow_core::Place<'_>,
        dtype: DType,
        shape: &[usize],
        bytes: usize,
    ) -> Self {
        block.truncate(bytes);
        // SAFETY: by the contract above.
        Self(unsafe { tenstow_core::SharedTensor::from_block(dtype, shape, place, block) })
    }
}
