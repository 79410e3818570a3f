//! Tensors over device memory that has another owner. They are for the Python package, and are not part of the API.

#![allow(unsafe_code)]

use tenstow_core::memory::MemoryRange;
use tenstow_core::{DType, Result};

use crate::{Device, Place, SharedTensor};

#[doc(hidden)]
impl SharedTensor {
    /// A tensor whose one copy is `range`, which counts against no limit.
    ///
    /// # Safety
    /// The range is initialised memory of `device`, as large as the tensor and aligned for its type, with no work pending
    /// on it. It outlives the tensor and the work that is queued on that.
    pub unsafe fn __borrowing(device: &Device, range: MemoryRange, dtype: DType, shape: &[usize]) -> Self {
        let place = Place::from(device).0;
        // SAFETY: by the contract.
        let mut tensor =
            unsafe { tenstow_core::SharedTensor::from_block(dtype, shape, place, place.pool().borrow(range)) };
        tensor.expose();
        Self(tensor)
    }

    /// Has the CPUs read copies from now on, and not the device's own memory, which another library may write.
    pub fn __expose(&mut self) {
        self.0.expose();
    }

    /// The memory that the tensor has on `device`, if it has any.
    pub fn __range_on(&self, device: &Device) -> Option<MemoryRange> {
        self.0.memory_at(Place::from(device).0).map(|block| block.range())
    }

    /// Starts to overwrite the memory that `target` has on `device`. Panics if it has another type or shape.
    pub fn __copy_over(&self, target: &mut Self, device: &Device) -> Result<()> {
        self.0.copy_over(&mut target.0, Place::from(device).0)
    }
}
