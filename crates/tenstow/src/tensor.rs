//! [`SharedTensor`], which keeps its copies on several devices coherent.

use std::fmt;

use tenstow_core::{DType, Element, Result};

use crate::{Place, ReadGuard, ReadWriteGuard, WriteOnlyGuard};

/// A dense tensor that keeps a copy in each [`Place`] that has needed it, and knows which copies are current.
///
/// | Call | Transfers | Current afterwards |
/// |---|---|---|
/// | [`read`](Self::read), [`prefetch`](Self::prefetch) | if stale, from the nearest current copy | those before, and this |
/// | [`read_write`](Self::read_write) | if stale | this alone |
/// | [`write_only`](Self::write_only) | never | none until the write is complete, then this alone |
/// | [`drop_device`](Self::drop_device) | never | the others |
///
/// A current pinned copy serves the CPU's `read` and `read_write` with no transfer.
///
/// ```
/// use tenstow::{DType, Device, SharedTensor};
///
/// let cpu = Device::cpu();
/// let mut tensor = SharedTensor::new(DType::F32, &[2, 2]);
/// tensor.write_only(&cpu)?.copy_from_slice(&[1.0f32, 2.0, 3.0, 4.0])?;
/// tensor.read_write(&cpu)?.as_mut_slice::<f32>()?[2] += 0.5;
/// assert_eq!(tensor.read(&cpu)?.as_slice::<f32>()?[2], 3.5);
/// # Ok::<(), tenstow::Error>(())
/// ```
pub struct SharedTensor(pub(crate) tenstow_core::SharedTensor);

impl SharedTensor {
    /// A tensor that has no data yet. It allocates no device memory.
    pub fn new(dtype: DType, shape: &[usize]) -> Self {
        Self(tenstow_core::SharedTensor::new(dtype, shape))
    }

    /// A tensor at `place` that holds a copy of `values`, in row-major order.
    pub fn from_slice<'p, T: Element>(place: impl Into<Place<'p>>, values: &[T], shape: &[usize]) -> Result<Self> {
        let mut tensor = Self::new(T::DTYPE, shape);
        tensor.write_only(place)?.copy_from_slice(values)?;
        Ok(tensor)
    }

    /// The type of the tensor's elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype()
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// Whether a read at `place` would start no transfer.
    pub fn is_current<'p>(&self, place: impl Into<Place<'p>>) -> bool {
        self.0.is_current(place.into().0)
    }

    /// Gives read access to the data at `place`, and copies it there only if that copy is stale. It is an error if the
    /// tensor has no data.
    #[inline]
    pub fn read<'p>(&self, place: impl Into<Place<'p>>) -> Result<ReadGuard<'_>> {
        Ok(ReadGuard {
            copy: self.0.read(place.into().0)?,
            #[cfg(feature = "ndarray")]
            shape: self.0.shape(),
        })
    }

    /// Gives read and write access to the data at `place`, and copies it there only if that copy is stale. Every other
    /// copy becomes stale. It is an error if the tensor has no data.
    pub fn read_write<'p>(&mut self, place: impl Into<Place<'p>>) -> Result<ReadWriteGuard<'_>> {
        Ok(ReadWriteGuard {
            #[cfg(feature = "ndarray")]
            shape: self.0.shape().into(),
            copy: self.0.read_write(place.into().0)?,
        })
    }

    /// Gives memory at `place` to overwrite. Nothing is copied or zeroed, and the tensor has no data until the guard
    /// has been given some.
    pub fn write_only<'p>(&mut self, place: impl Into<Place<'p>>) -> Result<WriteOnlyGuard<'_>> {
        self.0.write_only(place.into().0).map(WriteOnlyGuard)
    }

    /// Starts the copy that a read at `place` would need, and returns without waiting for it.
    ///
    /// What goes through staging is waited for, all but its last pieces: that is a copy between two GPUs, or between
    /// CUDA and memory that it has not pinned.
    pub fn prefetch<'p>(&self, place: impl Into<Place<'p>>) -> Result<()> {
        self.0.prefetch(place.into().0)
    }

    /// Frees the copy at `place`, if there is one. It refuses to drop the only current copy.
    pub fn drop_device<'p>(&mut self, place: impl Into<Place<'p>>) -> Result<()> {
        self.0.drop_device(place.into().0)
    }

    /// Discards the data, and keeps the memory for the next write.
    pub fn invalidate(&mut self) {
        self.0.invalidate();
    }

    /// Gives the same elements another shape, which must hold as many.
    pub fn reshape(&mut self, shape: &[usize]) -> Result<()> {
        self.0.reshape(shape)
    }

    /// Gives the tensor any shape, and discards its data.
    pub fn resize(&mut self, shape: &[usize]) {
        self.0.reset(self.dtype(), shape);
    }
}

impl fmt::Debug for SharedTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedTensor({} {:?})", self.dtype(), self.shape())
    }
}
