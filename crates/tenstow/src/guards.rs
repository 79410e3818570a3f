//! The guards through which one copy of a tensor is read or written. No guard does anything when it is dropped.

#![allow(unsafe_code)]

use tenstow_core::memory::{Access, Raw};
use tenstow_core::{Element, Result};

/// Read access to a current copy of a [`SharedTensor`](crate::SharedTensor).
pub struct ReadGuard<'a> {
    pub(crate) copy: tenstow_core::ReadGuard<'a>,
    #[cfg(feature = "ndarray")]
    pub(crate) shape: &'a [usize],
}

impl<'a> ReadGuard<'a> {
    /// The elements in row-major order. It is an error if `T` is not their type, or if the copy is on a GPU.
    #[inline]
    pub fn as_slice<T: Element>(&self) -> Result<&'a [T]> {
        self.copy.as_slice()
    }

    /// The bytes of the elements, whatever their type.
    pub fn as_bytes(&self) -> Result<&'a [u8]> {
        self.copy.as_bytes()
    }

    /// Calls `work` with the driver's handles, to read the copy.
    ///
    /// # Safety
    /// `work` follows the [rules for raw handles](crate#your-own-kernels), and does not write the memory.
    pub unsafe fn with_raw<T>(&self, work: impl FnOnce(Raw) -> T) -> Result<T> {
        self.copy.block().with_raw(Access::Read, work)
    }
}

/// Read and write access to the only current copy of a [`SharedTensor`](crate::SharedTensor).
pub struct ReadWriteGuard<'a> {
    pub(crate) copy: tenstow_core::ReadWriteGuard<'a>,
    /// The tensor's shape. It is a clone, because `copy` borrows the whole tensor.
    #[cfg(feature = "ndarray")]
    pub(crate) shape: tenstow_core::Shape,
}

impl<'a> ReadWriteGuard<'a> {
    /// The elements in row-major order. It is an error if `T` is not their type, or if the copy is on a GPU.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.copy.as_mut_slice()
    }

    /// The elements in row-major order, for as long as the tensor is borrowed. It is an error if `T` is not their type,
    /// or if the copy is on a GPU.
    pub fn into_slice<T: Element>(self) -> Result<&'a mut [T]> {
        self.copy.into_slice()
    }

    /// Calls `work` with the driver's handles, to read and write the copy.
    ///
    /// # Safety
    /// `work` follows the [rules for raw handles](crate#your-own-kernels).
    pub unsafe fn with_raw<T>(&mut self, work: impl FnOnce(Raw) -> T) -> Result<T> {
        self.copy.block().with_raw(Access::Write, work)
    }
}

/// A copy of a [`SharedTensor`](crate::SharedTensor) that is about to be overwritten. Until one of the methods that
/// consume it has succeeded, the tensor has no data. If one of them fails, the copies that it has not touched hold the
/// old data again, so a wrong type or length loses nothing.
///
/// ```
/// # use tenstow::{DType, Device, SharedTensor};
/// let (cpu, mut tensor) = (Device::cpu(), SharedTensor::new(DType::I32, &[3]));
/// tensor.write_only(&cpu)?.fill(7)?;
/// assert_eq!(tensor.read(&cpu)?.as_slice::<i32>()?, [7, 7, 7]);
///
/// drop(tensor.write_only(&cpu)?);
/// assert!(tensor.read(&cpu).is_err());
/// # Ok::<(), tenstow::Error>(())
/// ```
#[must_use = "the tensor has no data until the guard is written"]
pub struct WriteOnlyGuard<'a>(pub(crate) tenstow_core::WriteOnlyGuard<'a>);

impl WriteOnlyGuard<'_> {
    /// Sets every element to `value`.
    pub fn fill<T: Element>(self, value: T) -> Result<()> {
        self.0.fill(value)
    }

    /// Sets each element to `value(index)`, where the index counts in row-major order. Host memory and a GPU's unified
    /// memory are written in place, and any other in pieces of 1 MiB.
    ///
    /// ```
    /// # use tenstow::{DType, Device, SharedTensor};
    /// let mut identity = SharedTensor::new(DType::I32, &[2, 2]);
    /// identity.write_only(&Device::cpu())?.fill_with(|index| i32::from(index / 2 == index % 2))?;
    /// assert_eq!(identity.to_vec::<i32>()?, [1, 0, 0, 1]);
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if `T` is not the tensor's type.
    pub fn fill_with<T: Element>(self, value: impl FnMut(usize) -> T) -> Result<()> {
        let count = self.0.element_count();
        self.0.fill_from((0..count).map(value))
    }

    /// Writes the elements that `values` gives, in row-major order and as [`fill_with`](Self::fill_with) does.
    ///
    /// ```
    /// # use tenstow::{DType, Device, SharedTensor};
    /// let mut picture = SharedTensor::new(DType::F32, &[3]);
    /// picture.write_only(&Device::cpu())?.fill_from([0u8, 51, 255].iter().map(|&byte| f32::from(byte) / 255.0))?;
    /// assert_eq!(picture.to_vec::<f32>()?, [0.0, 0.2, 1.0]);
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if `T` is not the tensor's type, or if there are more or fewer values than elements. Unless the
    /// iterator's `size_hint` shows that, it is found only once this copy has been overwritten.
    pub fn fill_from<T: Element>(self, values: impl IntoIterator<Item = T>) -> Result<()> {
        self.0.fill_from(values.into_iter())
    }

    /// Writes all the elements, in row-major order.
    pub fn copy_from_slice<T: Element>(self, values: &[T]) -> Result<()> {
        self.0.copy_from_slice(values)
    }

    /// Writes the bytes of all the elements.
    pub fn copy_from_bytes(self, bytes: &[u8]) -> Result<()> {
        self.0.copy_from_bytes(bytes)
    }

    /// Calls `work` with the driver's handles, to write the copy. Follow it with [`assume_init`](Self::assume_init).
    ///
    /// # Safety
    /// `work` follows the [rules for raw handles](crate#your-own-kernels), and reads only what it has written.
    pub unsafe fn with_raw<T>(&mut self, work: impl FnOnce(Raw) -> T) -> Result<T> {
        self.0.block().with_raw(Access::Write, work)
    }

    /// Declares the write complete, which makes this copy the only current one.
    ///
    /// # Safety
    /// Every byte has been written, or will be by work queued in [`with_raw`](Self::with_raw).
    pub unsafe fn assume_init(self) {
        // SAFETY: the contract is the same.
        unsafe { self.0.assume_init() }
    }
}
