//! The ways to one copy of a tensor. No guard does anything on drop, so forgetting one is harmless.

use super::{Replica, SharedTensor};
use crate::device::transfer::{self, End};
use crate::memory::{Block, MemoryRange};
use crate::{DType, Element, Error, Result, bytes_of, ensure, error, text};

#[inline]
fn expect_type<T: Element>(dtype: DType) -> Result<()> {
    ensure!(T::DTYPE == dtype, InvalidInput, "the tensor holds {dtype}, not {}", T::DTYPE);
    Ok(())
}

fn invalid_byte(dtype: DType) -> Error {
    error!(InvalidInput, "the tensor holds a byte that is not a valid {dtype}")
}

impl Replica {
    #[inline]
    fn host_bytes(&self) -> Result<*mut [u8]> {
        let place = self.place();
        ensure!(
            place.is_host(),
            InvalidInput,
            "this copy is on {place}, which the host cannot address; read it on the cpu"
        );
        Ok(self.block.range().host_bytes())
    }
}

/// A current copy of a tensor.
#[derive(Clone, Copy)]
pub struct ReadGuard<'a> {
    pub(super) dtype: DType,
    pub(super) replica: &'a Replica,
}

impl<'a> ReadGuard<'a> {
    /// The copy's memory.
    pub fn block(&self) -> &'a Block {
        &self.replica.block
    }

    /// The bytes of the elements, if the copy is in host memory.
    #[inline]
    pub fn as_bytes(&self) -> Result<&'a [u8]> {
        // SAFETY: the copy is current and its write has been waited for. Changing it takes `&mut` on the tensor.
        Ok(unsafe { &*self.replica.host_bytes()? })
    }

    /// The elements in row-major order, if the copy is in host memory.
    #[inline]
    pub fn as_slice<T: Element>(&self) -> Result<&'a [T]> {
        expect_type::<T>(self.dtype)?;
        bytemuck::checked::try_cast_slice(self.as_bytes()?).map_err(|_| invalid_byte(self.dtype))
    }
}

/// The only current copy of a tensor.
pub struct ReadWriteGuard<'a> {
    pub(super) dtype: DType,
    pub(super) replica: &'a mut Replica,
}

impl<'a> ReadWriteGuard<'a> {
    /// The copy's memory.
    pub fn block(&self) -> &Block {
        &self.replica.block
    }

    /// The elements in row-major order, if the copy is in host memory.
    pub fn into_slice<T: Element>(self) -> Result<&'a mut [T]> {
        expect_type::<T>(self.dtype)?;
        // SAFETY: the copy is current, nothing is pending on it, and the tensor is borrowed exclusively for `'a`.
        let bytes = unsafe { &mut *self.replica.host_bytes()? };
        bytemuck::checked::try_cast_slice_mut(bytes).map_err(|_| invalid_byte(self.dtype))
    }

    /// The elements in row-major order, if the copy is in host memory, for as long as the guard is borrowed.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        ReadWriteGuard { dtype: self.dtype, replica: &mut *self.replica }.into_slice()
    }
}

/// A copy of a tensor that is about to be overwritten.
pub struct WriteOnlyGuard<'a> {
    pub(super) tensor: &'a mut SharedTensor,
    pub(super) index: usize,
}

impl WriteOnlyGuard<'_> {
    fn replica(&self) -> &Replica {
        self.tensor.replicas[self.index].get().expect("a guard's replica exists")
    }

    /// The copy's memory.
    pub fn block(&self) -> &Block {
        &self.replica().block
    }

    /// Sets every element.
    pub fn fill<T: Element>(self, value: T) -> Result<()> {
        expect_type::<T>(self.tensor.dtype)?;
        self.tensor.replicas[self.index].get_mut().expect("a guard's replica exists").block.fill(bytes_of(&[value]))?;
        // SAFETY: the fill covers the whole block.
        unsafe { self.assume_init() };
        Ok(())
    }

    /// Writes all the elements, in row-major order.
    pub fn copy_from_slice<T: Element>(self, values: &[T]) -> Result<()> {
        expect_type::<T>(self.tensor.dtype)?;
        self.copy_from_bytes(bytes_of(values))
    }

    /// Writes the bytes of all the elements.
    pub fn copy_from_bytes(self, bytes: &[u8]) -> Result<()> {
        let (size, shape, wanted) = (self.tensor.dtype.size(), &self.tensor.shape, self.block().range().bytes);
        ensure!(
            bytes.len() == wanted,
            InvalidInput,
            "a tensor of shape {} takes {} elements, but {} were given",
            text::shape(shape),
            wanted / size,
            bytes.len() as f64 / size as f64
        );
        // SAFETY: the guard borrows the tensor exclusively, and the copy covers the whole block.
        unsafe {
            transfer::copy(
                End::Borrowed(MemoryRange::of_host(bytes)),
                End::Block(self.replica().place(), self.block()),
            )?;
            self.assume_init();
        }
        Ok(())
    }

    /// Declares the write complete, which makes this copy the only current one.
    ///
    /// # Safety
    /// Every byte of the block has been written, or will be by its pending write.
    pub unsafe fn assume_init(self) {
        *self.tensor.current.get_mut() = 1 << self.index;
    }
}
