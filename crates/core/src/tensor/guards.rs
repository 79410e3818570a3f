//! The ways to one copy of a tensor. No guard does anything on drop, so forgetting one is harmless.

use std::mem::MaybeUninit;

use super::{Replica, SharedTensor};
use crate::device::routes::{self, Spec};
use crate::device::transfer::{self, End, Urgency};
use crate::memory::{Access, Block, MemoryRange, Stream, enqueue, with_mapped};
use crate::{DType, Element, Error, Place, Reports, Result, byte_size, bytes_of, ensure, error, text};

/// The elements that the host computes for a device without unified memory are uploaded in pieces of this size.
const PIECE_BYTES: usize = 1 << 20;

#[inline]
pub(super) fn expect_type<T: Element>(dtype: DType) -> Result<()> {
    ensure!(T::DTYPE == dtype, InvalidInput, "the tensor holds {dtype}, not {}", T::DTYPE);
    Ok(())
}

/// Refuses `given` bytes unless the tensor has as many.
pub(super) fn expect_length(spec @ (dtype, shape): Spec<'_>, given: usize) -> Result<()> {
    let is_whole = given == byte_size(dtype, shape)?;
    if is_whole { Ok(()) } else { Err(wrong_length(spec, given as f64 / dtype.size() as f64)) }
}

fn wrong_length((_, shape): Spec<'_>, given: impl std::fmt::Display) -> Error {
    let wanted: usize = shape.iter().product();
    error!(InvalidInput, "a tensor of shape {} takes {wanted} elements, but {given} were given", text::shape(shape))
}

pub(super) fn invalid_byte(dtype: DType) -> Error {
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
    #[inline]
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

/// A copy of a tensor that is about to be overwritten. The methods that write a texture may wait for runs, so they are
/// not for the holder of a lease.
pub struct WriteOnlyGuard<'a> {
    pub(super) tensor: &'a mut SharedTensor,
    pub(super) index: usize,
    /// The replicas that still hold the old data, which a refused write makes current again.
    pub(super) intact: u16,
}

impl WriteOnlyGuard<'_> {
    #[inline]
    pub(super) fn replica(&self) -> &Replica {
        self.tensor.replicas.get(self.index).expect("a guard's replica exists")
    }

    /// The copy's memory, which from now on may not hold the old data.
    #[inline]
    pub fn block(&mut self) -> &mut Block {
        self.intact &= !(1 << self.index);
        &mut self.tensor.replicas.get_mut(self.index).expect("a guard's replica exists").block
    }

    /// The number of elements to write.
    pub fn element_count(&self) -> usize {
        self.tensor.shape.iter().product()
    }

    /// Sets every element.
    pub fn fill<T: Element>(self, value: T) -> Result<()> {
        let is_valid = expect_type::<T>(self.tensor.dtype);
        // SAFETY: the fill covers the whole block.
        unsafe { self.write(is_valid, |_, _, block| block.fill(bytes_of(&[value]))) }
    }

    /// Writes all the elements, in row-major order.
    pub fn copy_from_slice<T: Element>(self, values: &[T]) -> Result<()> {
        let is_valid = expect_type::<T>(self.tensor.dtype);
        self.copy_if(is_valid, bytes_of(values))
    }

    /// Writes the bytes of all the elements.
    pub fn copy_from_bytes(self, bytes: &[u8]) -> Result<()> {
        self.copy_if(Ok(()), bytes)
    }

    fn copy_if(self, is_valid: Result<()>, bytes: &[u8]) -> Result<()> {
        let is_valid = is_valid.and_then(|()| expect_length(self.tensor.spec(), bytes.len()));
        // SAFETY: the guard borrows the tensor exclusively, and the copy covers the whole block.
        unsafe {
            self.write(is_valid, |_, place, block| {
                block.swap_for_idle();
                transfer::copy(End::Borrowed(MemoryRange::of_host(bytes)), End::Block(place, block), Urgency::Now)
            })
        }
    }

    /// Writes the elements that `values` gives, in row-major order. It must give just as many as the tensor has.
    pub fn fill_from<T: Element>(self, mut values: impl Iterator<Item = T>) -> Result<()> {
        let (spec, (fewest, most)) = (self.tensor.spec(), values.size_hint());
        let count = self.element_count();
        let is_valid = expect_type::<T>(spec.0).and_then(|()| match most {
            Some(most) if most == fewest && most != count => Err(wrong_length(spec, most)),
            Some(most) if most < count => Err(wrong_length(spec, format_args!("at most {most}"))),
            _ if fewest > count => Err(wrong_length(spec, "more")),
            _ => Ok(()),
        });
        let write = |spec: Spec<'_>, place: Place<'_>, block: &mut Block| {
            let mut in_place = |range: MemoryRange| {
                // SAFETY: the range is aligned host memory for `count` elements, with nothing pending and no other user.
                let room: &mut [MaybeUninit<T>] =
                    unsafe { std::slice::from_raw_parts_mut(range.host_bytes().cast(), count) };
                room.iter_mut().zip(&mut values).map(|(slot, value)| _ = slot.write(value)).count()
            };
            let mut written = 0;
            if place.is_host() {
                written = in_place(block.range());
            } else if let Some(unified) = place.unified() {
                block.swap_for_idle();
                block.wait(Access::Write)?;
                let (block, whole) = (&*block, (block.range(), Access::Write));
                // SAFETY: the block is a buffer with nothing pending and no other user, and `enqueue` makes the end of
                // the mapping pending on it.
                let mut fill = || unsafe { with_mapped(unified, Stream::Direct, whole, |range| Ok(in_place(range))) };
                enqueue(unified, Stream::Direct, [(block, Access::Write)], || fill().map(|count| written = count))?;
            } else {
                block.swap_for_idle();
                let mut piece = Vec::new();
                for start in (0..count).step_by(PIECE_BYTES / size_of::<T>()) {
                    piece.clear();
                    piece.extend(values.by_ref().take((count - start).min(PIECE_BYTES / size_of::<T>())));
                    let from = End::Borrowed(MemoryRange::of_host(bytes_of(&piece)));
                    // SAFETY: the piece is initialised, and fits in the block from that offset on.
                    unsafe { transfer::copy_at(from, End::Block(place, block), start * size_of::<T>(), Urgency::Now) }?;
                    written += piece.len();
                }
            }
            match written < count {
                true => Err(wrong_length(spec, written)),
                false => values.next().map_or(Ok(()), |_| Err(wrong_length(spec, "more"))),
            }
        };
        // SAFETY: `write` succeeds only if it has written `count` elements.
        unsafe { self.write(is_valid, write) }
    }

    /// Unless `is_valid` is an error, has `write` fill a buffer with the elements: the copy itself, or one that is then
    /// converted into its texture. After a failure, the copies that still hold the old data are current again.
    ///
    /// # Safety
    /// `write` succeeds only if it has written the whole block, or has queued that.
    unsafe fn write(
        mut self,
        is_valid: Result<()>,
        write: impl FnOnce(Spec<'_>, Place<'_>, &mut Block) -> Result<()>,
    ) -> Result<()> {
        let SharedTensor { dtype, shape, replicas, .. } = &mut *self.tensor;
        let Replica { device, scope, block } = replicas.get_mut(self.index).expect("a guard's replica exists");
        let (spec, place) = ((*dtype, &shape[..]), Place { device, scope: *scope });
        let outcome = is_valid.and_then(|()| {
            if !scope.is_texture() {
                self.intact &= !(1 << self.index);
                return write(spec, place, block);
            }
            let mut passage = place.pool().wait_if_short(byte_size(spec.0, spec.1)?, || place.reserve_passage(spec))?;
            write(spec, device.global(), &mut passage)?;
            self.intact &= !(1 << self.index);
            // SAFETY: by the contract above the passage is initialised, and the guard borrows the tensor exclusively.
            unsafe {
                routes::copy(spec, End::Block(device.global(), &passage), End::Block(place, block), Urgency::Later)
            }
        });
        match outcome {
            // SAFETY: by the contract above.
            Ok(()) => unsafe { self.assume_init() },
            Err(_) => *self.tensor.current.get_mut() = self.intact,
        }
        outcome
    }

    /// Declares the write complete, which makes this copy the only current one.
    ///
    /// # Safety
    /// Every byte of the block has been written, or will be by its pending write.
    #[inline]
    pub unsafe fn assume_init(self) {
        *self.tensor.current.get_mut() = 1 << self.index;
        (*self.tensor.borrower(), self.tensor.reports) = (None, Reports::default());
    }
}
