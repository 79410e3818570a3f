//! A tensor with one copy for each place that has needed it. This file keeps the copies coherent, `guards` gives access
//! to one of them, `export` copies the data out, `mapping` shows one to the CPUs where it lies, and `slots` holds them.

#![allow(unsafe_code)]

mod export;
mod guards;
mod mapping;
mod slots;

use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};

pub use guards::{ReadGuard, ReadWriteGuard, WriteOnlyGuard};

use self::mapping::Mapping;
use self::slots::Slots;
use crate::device::routes::{self, Spec};
use crate::device::transfer::{End, Urgency};
use crate::memory::{Access, Block, LimitedBudgets};
use crate::{DType, Device, Place, Reports, Result, Scope, Shape, byte_size, ensure, error, lock, text};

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

    /// Whether the memory can hold another tensor of the same size. An adopted vector is aligned only for its own type.
    fn can_hold(&self, dtype: DType) -> bool {
        let is_aligned = || self.block.range().host_bytes().addr().is_multiple_of(dtype.size());
        !self.scope.is_texture() && (!self.place().is_host() || is_aligned())
    }

    fn end(&self) -> End<'_> {
        End::Block(self.place(), &self.block)
    }
}

/// A dense tensor that knows which of its copies are current.
pub struct SharedTensor {
    dtype: DType,
    shape: Shape,
    replicas: Slots<Replica>,
    /// One bit for each replica that holds the data, or will once its pending write has finished. Through `&self`, bits
    /// are only ever set.
    current: AtomicU16,
    /// A current replica in unified memory, as the CPUs read it.
    mapping: OnceLock<Box<Mapping>>,
    /// Whether others may write a replica unannounced, which they must not find mapped.
    is_exposed: bool,
    /// Held while a replica is added, filled or mapped through `&self`.
    filling: Mutex<()>,
    /// The CPU that another CPU's copy has last served. It counts as having a copy, so the data moves there if the
    /// last real one is dropped.
    borrower: Mutex<Option<Device>>,
    /// The reports that say whether the queued runs which made the data have failed.
    reports: Reports,
}

impl SharedTensor {
    /// A tensor with no data and no memory.
    #[inline]
    pub fn new(dtype: DType, shape: &[usize]) -> Self {
        Self {
            dtype,
            shape: Shape::from_slice(shape),
            replicas: Slots::default(),
            current: AtomicU16::new(0),
            mapping: OnceLock::new(),
            is_exposed: false,
            filling: Mutex::new(()),
            borrower: Mutex::new(None),
            reports: Reports::default(),
        }
    }

    /// A tensor whose one copy is `block`.
    ///
    /// # Safety
    /// The block is from the pool of `place`, is exactly as large as the tensor, and is initialised.
    pub unsafe fn from_block(dtype: DType, shape: &[usize], place: Place<'_>, block: Block) -> Self {
        let mut tensor = Self::new(dtype, shape);
        tensor.replicas.fill(0, Replica { device: place.device.clone(), scope: place.scope, block });
        *tensor.current.get_mut() = 1;
        tensor
    }

    /// The type of the tensor's elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The reports of the queued runs that the data depends on.
    #[inline]
    pub fn reports(&self) -> &Reports {
        &self.reports
    }

    /// Makes the data, which a queued run has just been given to write, depend on `reports`.
    #[inline]
    pub fn depend_on(&mut self, reports: &Reports) {
        self.reports = reports.clone();
    }

    /// Whether a read at `place` would need no transfer.
    pub fn is_current(&self, place: Place<'_>) -> bool {
        self.serving(place).is_some()
    }

    /// The tensor's memory at `place`, current or not, if it has any there.
    pub fn memory_at(&self, place: Place<'_>) -> Option<&Block> {
        self.find(place).map(|(_, replica)| &replica.block)
    }

    /// Gets the memory that bringing the data to `place` would need, and changes no data.
    pub fn reserve(&self, place: Place<'_>) -> Result<()> {
        let _filling = lock(&self.filling);
        self.target_for(place).map(drop)
    }

    /// The budgets on which it can help to [wait](LimitedBudgets::retry) when a copy of the tensor, at `place` or in
    /// the caller's memory, is refused. Staging and the conversion of textures take memory on the devices that have the
    /// data.
    #[cold]
    pub fn budgets_for(&self, place: Option<Place<'_>>) -> LimitedBudgets {
        let bytes = byte_size(self.dtype, &self.shape).unwrap_or(usize::MAX);
        let could_fit = place.is_none_or(|place| place.pool().could_hold(bytes));
        let sources = self.current_replicas().map(|(_, replica)| replica.place()).filter(|source| !source.is_host());
        let budgets = sources.map(|source| source.pool().budget()).chain(place.map(|place| place.pool().budget()));
        LimitedBudgets::new(budgets.filter(|_| could_fit))
    }

    /// Gives the same elements another shape. An image depends on the shape, so textures are dropped, after moving to a
    /// buffer of their device if nothing else holds the data.
    pub fn reshape(&mut self, shape: &[usize]) -> Result<()> {
        let same_size = byte_size(self.dtype, shape)? == byte_size(self.dtype, &self.shape)?;
        ensure!(same_size, InvalidInput, "cannot reshape {} to {}", text::shape(&self.shape), text::shape(shape));
        if self.shape[..] != *shape {
            if self.current_replicas().all(|(_, replica)| replica.scope.is_texture())
                && let Some((_, texture)) = self.current_replicas().next()
            {
                self.prefetch(texture.device.global())?;
            }
            self.drop_replicas(|replica, _| replica.scope.is_texture());
            self.shape = shape.into();
        }
        Ok(())
    }

    /// Gives the tensor a new type and shape and discards its data. Its buffers stay if the size is the same.
    #[inline]
    pub fn reset(&mut self, dtype: DType, shape: &[usize]) {
        self.invalidate();
        if (dtype, shape) != self.spec() {
            if self.replicas.iter().next().is_some() {
                let same_size = byte_size(dtype, shape).ok() == byte_size(self.dtype, &self.shape).ok();
                self.drop_replicas(|replica, _| !same_size || !replica.can_hold(dtype));
            }
            (self.dtype, self.shape) = (dtype, Shape::from_slice(shape));
        }
    }

    /// Discards the data, and keeps the memory.
    #[inline]
    pub fn invalidate(&mut self) {
        self.unmap();
        *self.current.get_mut() = 0;
    }

    /// The CPU to which the data moves if its last copy, or a mapped one, is dropped, if there is one.
    pub fn heir(&self) -> Option<Device> {
        self.mapping.get().map(|mapping| mapping.on_host.device.clone()).or_else(|| lock(&self.borrower).clone())
    }

    /// Frees the copy at `place`, if there is one, unless it alone holds the data and there is no [heir](Self::heir).
    pub fn drop_device(&mut self, place: Place<'_>) -> Result<()> {
        self.borrower().take_if(|borrower| borrower.global() == place);
        if self.mapping.get().is_some_and(|mapping| mapping.on_host.place() == place) {
            self.unmap();
        }
        let Some((index, _)) = self.find(place) else { return Ok(()) };
        let is_mapped = self.mapping.get().is_some_and(|mapping| mapping.source == index);
        if *self.current.get_mut() == 1 << index || is_mapped {
            let refusal = "holds the only current copy; read the tensor elsewhere or invalidate it first";
            let heir = self.heir().ok_or_else(|| error!(InvalidInput, "{place} {refusal}"))?;
            self.copy_into(self.find_or_add(heir.global())?, Urgency::Now)?;
            self.unmap();
        }
        self.drop_replicas(|replica, _| replica.place() == place);
        Ok(())
    }

    /// Starts to bring the data to `place`, if it is not current there.
    pub fn prefetch(&self, place: Place<'_>) -> Result<()> {
        self.make_current(place, Urgency::Later).map(drop)
    }

    /// The data at `place`, copied there first if that copy is stale.
    #[inline]
    pub fn read(&self, place: Place<'_>) -> Result<ReadGuard<'_>> {
        let (_, replica) = self.make_readable(place)?;
        Ok(ReadGuard { dtype: self.dtype, replica })
    }

    /// The data in any host's memory where it is current, if there is one.
    pub fn read_on_any_host(&self) -> Option<ReadGuard<'_>> {
        let mut current = self.current_replicas().chain(self.mapped()).map(|(_, replica)| replica.place());
        // An error of queued work is left for a read that can pass it on.
        self.read(current.find(|place| place.is_host()).filter(|_| self.reports.are_clear())?).ok()
    }

    /// The data at `place`, to be changed there. It is copied there first if need be, and every other copy becomes stale.
    pub fn read_write(&mut self, place: Place<'_>) -> Result<ReadWriteGuard<'_>> {
        // A mapping cannot be written, so a CPU needs a copy of its own.
        if place.is_cpu() && self.holding(place).is_none() {
            self.nearest(None)?;
            self.copy_into(self.target_for(place)?, Urgency::Now)?;
        }
        let (index, replica) = self.make_readable(place)?;
        if place.is_host() {
            replica.block.wait(Access::Write)?;
        }
        self.unmap();
        self.borrower().take_if(|borrower| borrower.global() != place);
        *self.current.get_mut() = 1 << index;
        Ok(ReadWriteGuard {
            dtype: self.dtype,
            replica: self.replicas.get_mut(index).expect("the replica was just found"),
        })
    }

    /// Gets the memory that a write at `place` needs, and returns the index of its replica. No data changes.
    #[inline]
    pub fn reserve_for_write(&mut self, place: Place<'_>) -> Result<usize> {
        if let Some((index, _)) = self.find(place) {
            return Ok(index);
        }
        // Otherwise a CPU that is opened anew for each write would leave one more copy each time.
        self.drop_replicas(|replica, is_current| place.is_cpu() && replica.place().is_cpu() && !is_current);
        self.find_or_add(place).map(|(index, _)| index)
    }

    /// Memory at `place` to be overwritten. Nothing is copied, and the tensor has no data until the write completes.
    #[inline]
    pub fn write_only(&mut self, place: Place<'_>) -> Result<WriteOnlyGuard<'_>> {
        let index = self.reserve_for_write(place)?;
        self.unmap();
        let guard = WriteOnlyGuard { intact: std::mem::take(self.current.get_mut()), tensor: self, index };
        if place.is_host() {
            guard.replica().block.wait(Access::Write)?;
        }
        Ok(guard)
    }

    #[inline]
    fn spec(&self) -> Spec<'_> {
        (self.dtype, &self.shape)
    }

    fn borrower(&mut self) -> &mut Option<Device> {
        self.borrower.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    /// Frees each replica for which `is_unwanted` holds, given whether it is current.
    #[inline]
    fn drop_replicas(&mut self, is_unwanted: impl Fn(&Replica, bool) -> bool) {
        let current = self.current.get_mut();
        self.replicas.retain(|index, replica| {
            let goes = is_unwanted(replica, *current >> index & 1 == 1);
            *current &= !(u16::from(goes) << index);
            !goes
        });
    }

    #[inline]
    fn current_replicas(&self) -> impl Iterator<Item = (usize, &Replica)> {
        let current = self.current.load(Ordering::Acquire);
        self.replicas.iter().filter(move |(index, _)| current >> index & 1 == 1)
    }

    #[inline]
    fn find(&self, place: Place<'_>) -> Option<(usize, &Replica)> {
        self.replicas.iter().find(|(_, replica)| replica.place() == place)
    }

    /// The mapping as a replica, with the index of the one that it shows.
    fn mapped(&self) -> Option<(usize, &Replica)> {
        self.mapping.get().map(|mapping| (mapping.source, &mapping.on_host))
    }

    /// What serves a read at `place`: a replica that [holds](Self::holding) the data for it or, for a CPU, the mapping.
    #[inline]
    fn serving(&self, place: Place<'_>) -> Option<(usize, &Replica)> {
        self.holding(place).or_else(|| self.mapped().filter(|_| place.is_cpu()))
    }

    /// The current replica that holds the data for `place`: its own or, for a CPU, any in host memory.
    #[inline]
    fn holding(&self, place: Place<'_>) -> Option<(usize, &Replica)> {
        self.current_replicas().find(|(_, replica)| replica.place() == place).or_else(|| {
            let on_host = self.current_replicas().filter(|(_, replica)| place.is_cpu() && replica.place().is_host());
            on_host.min_by_key(|(_, replica)| replica.block.is_being_written())
        })
    }

    /// Makes `place` current and, if it is host memory, waits until the data is there and is known to be right.
    #[inline]
    fn make_readable(&self, place: Place<'_>) -> Result<(usize, &Replica)> {
        if !place.is_host() {
            return self.make_current(place, Urgency::Later);
        }
        let (index, replica) = self.make_current(place, Urgency::Now)?;
        replica.block.wait(Access::Read)?;
        self.reports.check().map(|()| (index, replica))
    }

    #[inline]
    fn make_current(&self, place: Place<'_>, urgency: Urgency) -> Result<(usize, &Replica)> {
        let (index, replica) = self.serving(place).map_or_else(|| self.fill(place, urgency), Ok)?;
        if replica.device != *place.device && replica.scope == Scope::Global {
            *lock(&self.borrower) = Some(place.device.clone());
        }
        Ok((index, replica))
    }

    #[cold]
    fn fill(&self, place: Place<'_>, urgency: Urgency) -> Result<(usize, &Replica)> {
        // Other threads may queue copies to other places while this one waits.
        let source = self.nearest(Some(place))?;
        if urgency == Urgency::Now {
            source.block.wait(Access::Read)?;
        }
        let _filling = lock(&self.filling);
        if let Some(serving) = self.serving(place) {
            return Ok(serving);
        }
        let mapped = if place.is_cpu() { self.map_for(place.device, urgency)? } else { None };
        mapped.map_or_else(|| self.copy_into(self.target_for(place)?, urgency), Ok)
    }

    /// Makes a stale replica current. The caller holds `filling` or `&mut self`.
    fn copy_into<'a>(
        &'a self,
        (index, target): (usize, &'a Replica),
        urgency: Urgency,
    ) -> Result<(usize, &'a Replica)> {
        // SAFETY: the source is current, so it is initialised and only read while `self` is shared. The target is
        // stale, so no guard sees it, and other fillers are kept out. Guards wait before they touch host memory.
        unsafe { routes::copy(self.spec(), self.nearest(Some(target.place()))?.end(), target.end(), urgency) }?;
        self.current.fetch_or(1 << index, Ordering::Release);
        Ok((index, target))
    }

    /// The current replica from which `place`, or else the caller's own memory, is quickest to reach.
    fn nearest(&self, place: Option<Place<'_>>) -> Result<&Replica> {
        let cost = |from: Place<'_>| {
            let is_same_device = place.is_some_and(|place| place.device == from.device);
            let stays_on_device = is_same_device && !from.is_host() && place.is_some_and(|place| !place.is_host());
            // Host memory is nearer than another device, and a device's own pinned memory is nearest to it.
            (!stays_on_device, !from.is_host(), from.scope.is_texture(), !is_same_device, from.scope != Scope::Pinned)
        };
        let nearest = self.current_replicas().map(|(_, replica)| replica).min_by_key(|replica| cost(replica.place()));
        nearest.ok_or_else(|| error!(Uninitialized, "the tensor holds no data: write it first"))
    }

    /// The replica to fill for a read at `place`. A CPU that has none uses another CPU's before it allocates one.
    fn target_for(&self, place: Place<'_>) -> Result<(usize, &Replica)> {
        let of_any_cpu = || self.replicas.iter().find(|(_, replica)| place.is_cpu() && replica.place().is_cpu());
        self.find(place).or_else(of_any_cpu).map_or_else(|| self.find_or_add(place), Ok)
    }

    /// The replica at `place`, which is allocated if there is none. The caller holds `filling` or `&mut self`.
    #[inline]
    fn find_or_add(&self, place: Place<'_>) -> Result<(usize, &Replica)> {
        if let Some(found) = self.find(place) {
            return Ok(found);
        }
        let index = (0..MAX_PLACES).find(|&index| self.replicas.get(index).is_none());
        let index = index.ok_or_else(|| error!(InvalidInput, "a tensor can be in at most {MAX_PLACES} places"))?;
        let block = self.new_block(place)?;
        Ok((index, self.replicas.fill(index, Replica { device: place.device.clone(), scope: place.scope, block })))
    }

    /// Memory for a copy of the tensor at `place`.
    #[inline]
    fn new_block(&self, place: Place<'_>) -> Result<Block> {
        let mut block = place.reserve(self.spec())?;
        let is_uploaded = || self.current_replicas().any(|(_, source)| source.place().is_host());
        // A kernel may follow those of the block's last owner at no cost, but the host and its copies would wait.
        if place.is_host() || place.scope == Scope::Global && is_uploaded() {
            block.swap_for_idle();
        }
        Ok(block)
    }
}
