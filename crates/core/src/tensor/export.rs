//! Copies of a tensor's data that the tensor does not keep.

use super::SharedTensor;
use super::guards::{expect_length, expect_type, invalid_byte};
use crate::device::routes;
use crate::device::transfer::{End, Urgency};
use crate::memory::MemoryRange;
use crate::{Element, Place, Result, byte_size, error, text};

impl SharedTensor {
    /// A new tensor with the same data, whose one copy is at `place`.
    pub fn copy_to(&self, place: Place<'_>) -> Result<Self> {
        let (source, block) = (self.nearest(Some(place))?, self.new_block(place)?);
        // SAFETY: the source is current, and the block is new and is the tensor's size or image. The copy covers it.
        let mut copy = unsafe {
            routes::copy(self.spec(), source.end(), End::Block(place, &block), Urgency::Later)?;
            Self::from_block(self.dtype, &self.shape, place, block)
        };
        copy.depend_on(&self.reports);
        Ok(copy)
    }

    /// Overwrites the memory that `target` has at `place`. It must have the same type and shape.
    pub fn copy_over(&self, target: &mut Self, place: Place<'_>) -> Result<()> {
        assert_eq!(self.spec(), target.spec());
        let (source, mut guard) = (self.nearest(Some(place))?, target.write_only(place)?);
        self.reports.check()?;
        // SAFETY: the source is current, and the guard has sole use of a block of its size, which the copy covers.
        unsafe {
            routes::copy(self.spec(), source.end(), End::Block(place, guard.block()), Urgency::Later)?;
            guard.assume_init();
        }
        Ok(())
    }

    /// Copies the bytes of the elements into `bytes`, in row-major order.
    pub fn copy_to_bytes(&self, bytes: &mut [u8]) -> Result<()> {
        expect_length(self.spec(), bytes.len())?;
        // SAFETY: the slice is the tensor's size, and is borrowed exclusively.
        unsafe { self.copy_out(bytes) }
    }

    /// The elements in row-major order.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        expect_type::<T>(self.dtype)?;
        self.nearest(None)?;
        let (bytes, mut values) = (byte_size(self.dtype, &self.shape)?, Vec::<T>::new());
        values
            .try_reserve_exact(bytes / size_of::<T>())
            .map_err(|_| error!(DeviceFull, "the host has no room for a vector of {}", text::exact_size(bytes)))?;
        let room = std::ptr::slice_from_raw_parts_mut(values.as_mut_ptr().cast::<u8>(), bytes);
        // SAFETY: the vector's spare room is the tensor's size. It becomes elements only once it is filled and checked.
        unsafe {
            self.copy_out(room)?;
            let checked = bytemuck::checked::try_cast_slice::<u8, T>(&*room).map_err(|_| invalid_byte(self.dtype))?;
            values.set_len(checked.len());
        }
        Ok(values)
    }

    /// Copies the data into the caller's memory, and waits for that.
    ///
    /// # Safety
    /// `to` is as large as the tensor, and nothing else uses it during the call.
    unsafe fn copy_out(&self, to: *mut [u8]) -> Result<()> {
        let source = self.nearest(None)?;
        self.reports.check()?;
        // SAFETY: the source is current, and a copy into borrowed memory has finished when it returns.
        unsafe { routes::copy(self.spec(), source.end(), End::Borrowed(MemoryRange::of_host(to)), Urgency::Now) }
    }
}
