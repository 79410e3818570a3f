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
/// | [`drop_device`](Self::drop_device) | only to a CPU that has read that copy | the others |
///
/// Any current copy in host memory, pinned or of another opened CPU, serves a CPU's `read` and `read_write` with no
/// transfer. So does the memory of a GPU that shares the host's, for `read` alone: it is mapped, and is copied only if a
/// CPU is to change it, or if it is dropped from that GPU.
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
    #[inline]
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
    #[inline]
    pub fn dtype(&self) -> DType {
        self.0.dtype()
    }

    /// The size of each axis.
    #[inline]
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
        let place = place.into().0;
        Ok(ReadGuard {
            copy: self.wait_if_short(Some(place), |tensor| tensor.read(place))?,
            #[cfg(feature = "ndarray")]
            shape: self.0.shape(),
        })
    }

    /// Gives read and write access to the data at `place`, and copies it there only if that copy is stale. Every other
    /// copy becomes stale. It is an error if the tensor has no data.
    pub fn read_write<'p>(&mut self, place: impl Into<Place<'p>>) -> Result<ReadWriteGuard<'_>> {
        let place = place.into();
        // Even a CPU where the tensor is current needs memory, if it has only read a mapping.
        if place.0.pool().budget().limit().is_some() || !self.is_current(place) {
            self.change_or_wait(Some(place.0), |tensor| tensor.read_write(place.0).map(drop))?;
        }
        Ok(ReadWriteGuard {
            #[cfg(feature = "ndarray")]
            shape: self.0.shape().into(),
            copy: self.0.read_write(place.0)?,
        })
    }

    /// Gives memory at `place` to overwrite. Nothing is copied or zeroed, and the tensor has no data until the guard
    /// has been given some.
    pub fn write_only<'p>(&mut self, place: impl Into<Place<'p>>) -> Result<WriteOnlyGuard<'_>> {
        let place = place.into().0;
        if place.pool().budget().limit().is_some() {
            self.change_or_wait(Some(place), |tensor| tensor.reserve_for_write(place).map(drop))?;
        }
        self.0.write_only(place).map(WriteOnlyGuard)
    }

    /// The elements in row-major order, from the nearest current copy. The tensor gains no copy by it.
    ///
    /// ```
    /// # use tenstow::{Device, SharedTensor};
    /// let tensor = SharedTensor::from_slice(&Device::cpu(), &[1, 2, 3, 4], &[2, 2])?;
    /// assert_eq!(tensor.to_vec::<i32>()?, [1, 2, 3, 4]);
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if `T` is not the tensor's type, `Uninitialized` if it has no data, and any error of the
    /// [queued work](crate#queued-work) that made it.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.wait_if_short(None, |tensor| tensor.to_vec())
    }

    /// A new tensor with the same data, at `place` alone. The copy is started as a [prefetch](Self::prefetch) is.
    ///
    /// ```
    /// # use tenstow::{Device, SharedTensor};
    /// let cpu = Device::cpu();
    /// let mut tensor = SharedTensor::from_slice(&cpu, &[1, 2], &[2])?;
    /// let before = tensor.copy_to(&cpu)?;
    /// tensor.write_only(&cpu)?.fill(0)?;
    /// assert_eq!(before.to_vec::<i32>()?, [1, 2]);
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    ///
    /// # Errors
    /// `Uninitialized` if the tensor has no data, and those of an [allocation](crate::Pool) at `place`.
    pub fn copy_to<'p>(&self, place: impl Into<Place<'p>>) -> Result<Self> {
        let place = place.into().0;
        self.wait_if_short(Some(place), |tensor| tensor.copy_to(place)).map(Self)
    }

    /// Starts the copy that a read at `place` would need, and returns without waiting for it.
    ///
    /// What goes through staging is waited for, all but its last pieces: that is a copy between two GPUs, or between
    /// CUDA and memory that it has not pinned.
    pub fn prefetch<'p>(&self, place: impl Into<Place<'p>>) -> Result<()> {
        let place = place.into().0;
        self.wait_if_short(Some(place), |tensor| tensor.prefetch(place))
    }

    /// Frees the copy at `place`, if there is one. It refuses to drop the only current copy, unless an opened CPU has read
    /// it where it lies: the data then moves to that CPU's own memory.
    pub fn drop_device<'p>(&mut self, place: impl Into<Place<'p>>) -> Result<()> {
        let (place, heir) = (place.into().0, self.0.heir());
        self.change_or_wait(heir.as_ref().map(tenstow_core::Device::global), |tensor| tensor.drop_device(place))
    }

    /// Discards the data, and keeps the memory for the next write.
    pub fn invalidate(&mut self) {
        self.0.invalidate();
    }

    /// Gives the same elements another shape, which must hold as many. An image depends on the shape, so copies in
    /// textures go; if only they held the data, it moves to their device's own memory first.
    pub fn reshape(&mut self, shape: &[usize]) -> Result<()> {
        self.change_or_wait(None, |tensor| tensor.reshape(shape))
    }

    /// Gives the tensor any shape, and discards its data.
    pub fn resize(&mut self, shape: &[usize]) {
        self.0.reset(self.dtype(), shape);
    }

    /// Calls `job`, which may copy the tensor to `place`, and again as runs give back memory that it lacks.
    #[inline]
    fn wait_if_short<'a, T>(
        &'a self,
        place: Option<tenstow_core::Place<'_>>,
        job: impl Fn(&'a tenstow_core::SharedTensor) -> Result<T>,
    ) -> Result<T> {
        job(&self.0).or_else(|refusal| self.0.budgets_for(place).retry(refusal, || job(&self.0)))
    }

    /// As [`Self::wait_if_short`], for a job that changes the tensor.
    #[inline]
    fn change_or_wait(
        &mut self,
        place: Option<tenstow_core::Place<'_>>,
        job: impl Fn(&mut tenstow_core::SharedTensor) -> Result<()>,
    ) -> Result<()> {
        job(&mut self.0).or_else(|refusal| self.0.budgets_for(place).retry(refusal, || job(&mut self.0)))
    }
}

impl fmt::Debug for SharedTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedTensor({} {:?})", self.dtype(), self.shape())
    }
}
