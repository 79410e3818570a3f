//! A tensor with one copy for each place that has needed it.

#![allow(unsafe_code)]

mod guards;

use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Mutex, OnceLock};

pub use guards::{ReadGuard, ReadWriteGuard, WriteOnlyGuard};

use crate::device::transfer::{self, End};
use crate::memory::{Access, Block};
use crate::{DType, Device, Place, Result, Scope, Shape, byte_size, ensure, error, lock, text};

const MAX_PLACES: usize = u16::BITS as usize;

struct Replica {
    device: Device,
    scope: Scope,
    block: Block,
}

impl Replica {
    #[inline]
    fn place(&self) -> Place<'_> {
        Place { device: &self.device, scope: self.scope }
    }
}

/// A dense tensor that knows which of its copies are current.
pub struct SharedTensor {
    dtype: DType,
    shape: Shape,
    replicas: [OnceLock<Box<Replica>>; MAX_PLACES],
    /// One bit for each replica that holds the data, or will once its pending write has finished. Through `&self`, bits
    /// are only ever set.
    current: AtomicU16,
    /// Held while a replica is added or filled through `&self`.
    filling: Mutex<()>,
}

impl SharedTensor {
    /// A tensor with no data and no memory.
    pub fn new(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.into(), replicas: Default::default(), current: 0.into(), filling: Mutex::new(()) }
    }

    /// A tensor whose one copy is `block`.
    ///
    /// # Safety
    /// The block is from the pool of `place`, is exactly as large as the tensor, and is initialised.
    pub unsafe fn from_block(dtype: DType, shape: &[usize], place: Place<'_>, block: Block) -> Self {
        let mut tensor = Self::new(dtype, shape);
        tensor.replicas[0] = Box::new(Replica { device: place.device.clone(), scope: place.scope, block }).into();
        *tensor.current.get_mut() = 1;
        tensor
    }

    /// The type of the tensor's elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Whether a read at `place` would need no transfer.
    pub fn is_current(&self, place: Place<'_>) -> bool {
        self.serving(place).is_some()
    }

    /// Whether the tensor has memory at `place`, current or not.
    pub fn has_memory(&self, place: Place<'_>) -> bool {
        self.find(place).is_some()
    }

    /// Gives the same elements another shape.
    pub fn reshape(&mut self, shape: &[usize]) -> Result<()> {
        let same_size = byte_size(self.dtype, shape)? == byte_size(self.dtype, &self.shape)?;
        ensure!(same_size, InvalidInput, "cannot reshape {} to {}", text::shape(&self.shape), text::shape(shape));
        self.shape = shape.into();
        Ok(())
    }

    /// Gives the tensor a new type and shape and discards its data. Its memory stays if the size is the same.
    pub fn reset(&mut self, dtype: DType, shape: &[usize]) {
        self.invalidate();
        if byte_size(dtype, shape).ok() != byte_size(self.dtype, &self.shape).ok() {
            self.replicas = Default::default();
        }
        self.dtype = dtype;
        self.shape.clear();
        self.shape.extend_from_slice(shape);
    }

    /// Discards the data, and keeps the memory.
    pub fn invalidate(&mut self) {
        *self.current.get_mut() = 0;
    }

    /// Frees the copy at `place`, if there is one, unless it is the only one that holds the data.
    pub fn drop_device(&mut self, place: Place<'_>) -> Result<()> {
        let Some((index, _)) = self.find(place) else { return Ok(()) };
        let current = self.current.get_mut();
        let refusal = "holds the only current copy; read the tensor elsewhere or invalidate it first";
        ensure!(*current != 1 << index, InvalidInput, "{place} {refusal}");
        *current &= !(1 << index);
        self.replicas[index] = OnceLock::new();
        Ok(())
    }

    /// Starts to bring the data to `place`, if it is not current there.
    pub fn prefetch(&self, place: Place<'_>) -> Result<()> {
        self.make_current(place).map(drop)
    }

    /// The data at `place`, copied there first if that copy is stale.
    #[inline]
    pub fn read(&self, place: Place<'_>) -> Result<ReadGuard<'_>> {
        let (_, replica) = self.make_current(place)?;
        if replica.place().is_host() {
            replica.block.wait(Access::Read)?;
        }
        Ok(ReadGuard { dtype: self.dtype, replica })
    }

    /// The data in any host's memory where it is current, if there is one.
    pub fn read_on_any_host(&self) -> Option<ReadGuard<'_>> {
        let mut current = self.among(self.current.load(Ordering::Acquire)).map(|(_, replica)| replica.place());
        self.read(current.find(|place| place.is_host())?).ok()
    }

    /// The data at `place`, to be changed there. It is copied there first if need be, and every other copy becomes stale.
    pub fn read_write(&mut self, place: Place<'_>) -> Result<ReadWriteGuard<'_>> {
        let (index, replica) = self.make_current(place)?;
        if replica.place().is_host() {
            replica.block.wait(Access::Read)?;
            replica.block.wait(Access::Write)?;
        }
        *self.current.get_mut() = 1 << index;
        Ok(ReadWriteGuard {
            dtype: self.dtype,
            replica: self.replicas[index].get_mut().expect("the replica was just found"),
        })
    }

    /// Memory at `place` to be overwritten. Nothing is copied, and the tensor has no data until the write completes.
    pub fn write_only(&mut self, place: Place<'_>) -> Result<WriteOnlyGuard<'_>> {
        let (index, replica) = self.find_or_add(place)?;
        let ready = if place.is_host() { replica.block.wait(Access::Write) } else { Ok(()) };
        self.invalidate();
        ready.map(|()| WriteOnlyGuard { tensor: self, index })
    }

    /// The replicas whose bits are set in `mask`.
    #[inline]
    fn among(&self, mut mask: u16) -> impl Iterator<Item = (usize, &Replica)> {
        let indices = std::iter::from_fn(move || {
            let index = (mask != 0).then_some(mask.trailing_zeros() as usize)?;
            mask &= mask - 1;
            Some(index)
        });
        indices.filter_map(|index| Some((index, &**self.replicas[index].get()?)))
    }

    fn find(&self, place: Place<'_>) -> Option<(usize, &Replica)> {
        self.among(u16::MAX).find(|(_, replica)| replica.place() == place)
    }

    /// The current replica that serves `place`: its own or, for the CPU, any pinned one.
    #[inline]
    fn serving(&self, place: Place<'_>) -> Option<(usize, &Replica)> {
        let current = self.current.load(Ordering::Acquire);
        self.among(current).find(|(_, replica)| replica.place() == place).or_else(|| {
            let is_cpu = place.scope == Scope::Global && place.is_host();
            self.among(current).find(|(_, replica)| is_cpu && replica.scope == Scope::Pinned)
        })
    }

    #[inline]
    fn make_current(&self, place: Place<'_>) -> Result<(usize, &Replica)> {
        self.serving(place).map_or_else(|| self.fill(place), Ok)
    }

    #[cold]
    fn fill(&self, place: Place<'_>) -> Result<(usize, &Replica)> {
        let _filling = lock(&self.filling);
        if let Some(found) = self.serving(place) {
            return Ok(found);
        }
        // Host memory is nearer than a device, and a device's own pinned memory is nearest to it.
        let cost = |from: Place<'_>| (!from.is_host(), from.device != place.device, from.scope != Scope::Pinned);
        let source = self.among(self.current.load(Ordering::Acquire)).min_by_key(|(_, replica)| cost(replica.place()));
        let (_, source) = source.ok_or_else(|| error!(Uninitialized, "the tensor holds no data: write it first"))?;
        let (index, replica) = self.find_or_add(place)?;
        // SAFETY: the source is current, so it is initialised and only read while `self` is shared. The target is
        // stale, so no guard sees it, and the lock keeps other fillers out. Guards wait before they touch host memory.
        unsafe { transfer::copy(End::Block(source.place(), &source.block), End::Block(place, &replica.block)) }?;
        self.current.fetch_or(1 << index, Ordering::Release);
        Ok((index, replica))
    }

    /// The replica at `place`, which is allocated if there is none. The caller holds `filling` or `&mut self`.
    fn find_or_add(&self, place: Place<'_>) -> Result<(usize, &Replica)> {
        if let Some(found) = self.find(place) {
            return Ok(found);
        }
        let index = self.replicas.iter().position(|replica| replica.get().is_none());
        let index = index.ok_or_else(|| error!(InvalidInput, "a tensor can be in at most {MAX_PLACES} places"))?;
        let block = place.pool().reserve(byte_size(self.dtype, &self.shape)?)?;
        let replica = Box::new(Replica { device: place.device.clone(), scope: place.scope, block });
        Ok((index, self.replicas[index].get_or_init(|| replica)))
    }
}
