//! Blocks of device memory, kept for reuse.

use std::sync::Arc;

use tenstow_alloc::{SizeClasses, Slabs, Slot};

use super::Stream;
use super::sync::{Mutex, lock};
use super::{Access, Allocation, Block, Budget, Driver, Event, Evict, Evictable, Image, LockedBudget, MemoryRange};
use crate::{Error, ErrorKind, Result, error, text};

/// The byte that `TENSTOW_POISON=1` fills fresh memory with: NaN as any float, -1 as any signed integer.
pub const POISON: u8 = 0xFF;

/// A pool's switches for finding faults and for measuring.
#[derive(Clone, Copy, Debug, Default)]
pub struct PoolOptions {
    /// `TENSTOW_POISON`: fill memory with poison before each use.
    pub poison: bool,
    /// `TENSTOW_NO_POOL`: give each block an allocation of exactly its size, so that a checking driver sees overruns.
    pub no_pool: bool,
    /// Release every cached page before growing, so that the peak is the least that a limit could be.
    pub no_cache: bool,
}

impl PoolOptions {
    /// The switches that environment variables set.
    pub fn from_environment() -> Self {
        let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty() && value != "0");
        Self { poison: is_set("TENSTOW_POISON"), no_pool: is_set("TENSTOW_NO_POOL"), no_cache: false }
    }
}

/// A pool's counters at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// The bytes that live blocks asked for.
    pub in_use_bytes: usize,
    /// The bytes that rounding live blocks up to their size classes adds.
    pub padding_bytes: usize,
    /// The bytes that the pool holds from the driver: live blocks, their padding, and cached pages.
    pub reserved_bytes: usize,
    /// The most bytes that the pool has ever reserved.
    pub peak_bytes: usize,
    /// The most bytes that have ever been in use.
    pub peak_in_use_bytes: usize,
    /// The number of requests that the pool served from memory it already held.
    pub hits: u64,
    /// The number of allocations that the pool has asked of the driver.
    pub driver_calls: u64,
}

/// An allocation, with the work that is still running on its free slots.
struct Page {
    allocation: Allocation,
    pending: Vec<(Slot, Event)>,
}

impl Drop for Page {
    fn drop(&mut self) {
        self.pending.iter().for_each(|(_, event)| drop(event.fence.wait()));
    }
}

/// Where a block's memory goes back to.
pub(super) enum Backing {
    Nothing,
    /// A slot of this many bytes.
    Slot(Slot, usize),
    Own(Box<Allocation>),
    Image(Box<(Image, Allocation)>),
}

struct State {
    slabs: Slabs<Page>,
    /// The images that are cached, oldest first.
    images: Vec<(Image, Allocation)>,
    stats: PoolStats,
}

/// Hands out blocks of one kind of memory, within a budget that it may share with other pools.
pub struct Pool {
    name: String,
    driver: Arc<dyn Driver>,
    budget: Arc<Budget>,
    cap: Option<usize>,
    options: PoolOptions,
    state: Mutex<State>,
}

impl Pool {
    /// An empty pool that never reserves more than `cap`. `name` is for messages.
    pub fn new(
        name: &str,
        driver: Arc<dyn Driver>,
        budget: &Arc<Budget>,
        cap: Option<usize>,
        options: PoolOptions,
    ) -> Arc<Self> {
        let limits = driver.limits();
        let slabs = Slabs::new(SizeClasses::for_device(limits.alignment, limits.largest_allocation));
        let state = Mutex::new(State { slabs, images: Vec::new(), stats: PoolStats::default() });
        let pool = Arc::new(Self { name: name.into(), driver, budget: Arc::clone(budget), cap, options, state });
        budget.register(Evictable::PoolCache, &pool);
        pool
    }

    /// The driver behind the pool.
    pub fn driver(&self) -> &dyn Driver {
        &*self.driver
    }

    /// The budget that the pool draws on.
    pub fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    /// Whether memory is poisoned before each use.
    pub fn poisons(&self) -> bool {
        self.options.poison
    }

    /// A block of the first size class that holds `bytes`, reused if possible. It returns to the pool on drop.
    #[inline]
    pub fn reserve(self: &Arc<Self>, bytes: usize) -> Result<Block> {
        if bytes == 0 {
            return self.lend(MemoryRange::default(), Backing::Nothing, Vec::new());
        }
        if self.options.no_pool {
            return self.alloc(bytes);
        }
        let mut state = lock(&self.state);
        let class = state.slabs.classes().first_fit(bytes).ok_or_else(|| self.too_large(bytes))?;
        let size = state.slabs.classes().all()[class];
        let slot = match state.slabs.take(class) {
            Some(slot) => {
                state.stats.hits += 1;
                slot
            }
            None => {
                drop(state);
                let allocation = self.allocate(size.page_bytes(), &|| self.driver.allocate(size.page_bytes()))?;
                state = lock(&self.state);
                state.slabs.add_page(class, Page { allocation, pending: Vec::new() })
            }
        };
        let (page, offset) = state.slabs.locate(slot);
        let (range, mut inherited) = (page.allocation.range().part(offset, bytes), Vec::new());
        if !page.pending.is_empty() {
            let pending = state.slabs.page_of(slot).pending.extract_if(.., |(of, _)| *of == slot);
            inherited.extend(pending.map(|(_, event)| (Access::Read, event)));
        }
        state.count_in_use(bytes, size.bytes - bytes);
        drop(state);
        self.lend(range, Backing::Slot(slot, size.bytes), inherited)
    }

    /// A fresh block of exactly `bytes`, which goes straight back to the driver on drop.
    pub fn alloc(self: &Arc<Self>, bytes: usize) -> Result<Block> {
        if bytes == 0 {
            return self.reserve(0);
        }
        if bytes > self.driver.limits().largest_allocation {
            return Err(self.too_large(bytes));
        }
        let allocation = self.allocate(bytes, &|| self.driver.allocate(bytes))?;
        lock(&self.state).count_in_use(bytes, 0);
        self.lend(allocation.range(), Backing::Own(Box::new(allocation)), Vec::new())
    }

    /// A block of the `bytes` that `make` maps from a file. They count against the budget as any others do.
    ///
    /// # Safety
    /// `make` returns `bytes` bytes of this pool's kind of memory, and nothing writes the block.
    #[allow(unsafe_code)]
    pub unsafe fn adopt(self: &Arc<Self>, bytes: usize, make: &dyn Fn() -> Result<Allocation>) -> Result<Block> {
        let allocation = self.allocate(bytes, make)?;
        lock(&self.state).count_in_use(bytes, 0);
        Ok(Block::new(Arc::clone(self), allocation.range(), Backing::Own(Box::new(allocation)), Vec::new()))
    }

    /// An image of exactly this size, reused if possible. It returns to the pool on drop, with nothing pending on it.
    pub fn reserve_image(self: &Arc<Self>, image: Image) -> Result<Block> {
        let mut state = lock(&self.state);
        let cached =
            state.images.iter().position(|(cached, _)| *cached == image).map(|index| state.images.remove(index).1);
        state.stats.hits += u64::from(cached.is_some());
        drop(state);
        let allocation =
            cached.map_or_else(|| self.allocate(image.bytes(), &|| self.driver.allocate_image(image)), Ok)?;
        lock(&self.state).count_in_use(image.bytes(), 0);
        Ok(Block::new(Arc::clone(self), allocation.range(), Backing::Image(Box::new((image, allocation))), Vec::new()))
    }

    /// The size of the first class that holds `bytes`. Growing by classes takes logarithmically many steps.
    pub fn round_up(&self, bytes: usize) -> usize {
        let state = lock(&self.state);
        let classes = state.slabs.classes();
        classes.first_fit(bytes).filter(|_| bytes > 0).map_or(bytes, |class| classes.all()[class].bytes)
    }

    /// Gives every cached page back to the driver.
    pub fn trim(&self) {
        let _budget = self.budget.lock();
        while self.evict() {}
    }

    /// Releases cached pages rather than let a block of `bytes` raise the pool's high-water mark. `fresh` says whether it will
    /// be [allocated](Pool::alloc) rather than reserved.
    pub fn make_room(&self, bytes: usize, fresh: bool) {
        let would_rise = || {
            let state = lock(&self.state);
            let class = state.slabs.classes().first_fit(bytes).filter(|_| bytes > 0 && !fresh);
            let is_cached = class.is_some_and(|class| state.slabs.has_free(class));
            let growth = class.map_or(bytes, |class| state.slabs.classes().all()[class].page_bytes());
            !is_cached && state.stats.reserved_bytes.saturating_add(growth) > state.stats.peak_bytes
        };
        if would_rise() {
            let _budget = self.budget.lock();
            while would_rise() && self.evict() {}
        }
    }

    /// Blocks until the kernels that are queued on the pool's device have finished.
    pub fn drain(&self) -> Result<()> {
        self.driver.streams().map_or(Ok(()), |streams| streams.finish(Stream::Compute))
    }

    /// The counters now.
    pub fn stats(&self) -> PoolStats {
        lock(&self.state).stats
    }

    #[inline]
    fn lend(self: &Arc<Self>, range: MemoryRange, backing: Backing, inherited: Vec<(Access, Event)>) -> Result<Block> {
        let mut block = Block::new(Arc::clone(self), range, backing, inherited);
        if self.options.poison {
            block.fill(&[POISON])?;
        }
        Ok(block)
    }

    /// Counts part of a live block as padding.
    pub(super) fn count_unused(&self, bytes: usize) {
        let stats = &mut lock(&self.state).stats;
        (stats.in_use_bytes, stats.padding_bytes) = (stats.in_use_bytes - bytes, stats.padding_bytes + bytes);
    }

    /// Takes back the memory of a dropped block. A slot is free at once, and its next owner inherits what is
    /// `pending`.
    #[inline]
    pub(super) fn take_back(&self, backing: Backing, bytes: usize, pending: Vec<(Access, Event)>) {
        match backing {
            Backing::Nothing => {}
            Backing::Slot(slot, size) => {
                let mut state = lock(&self.state);
                if !pending.is_empty() {
                    state.slabs.page_of(slot).pending.extend(pending.into_iter().map(|(_, event)| (slot, event)));
                }
                state.slabs.give_back(slot);
                state.count_returned(bytes, size - bytes);
            }
            Backing::Image(image) => {
                let mut state = lock(&self.state);
                state.images.push(*image);
                state.count_returned(bytes, 0);
            }
            Backing::Own(allocation) => {
                pending.iter().for_each(|(_, event)| drop(event.fence.wait()));
                lock(&self.state).count_returned(bytes, allocation.range().bytes - bytes);
                self.free(Page { allocation: *allocation, pending: Vec::new() });
            }
        }
    }

    /// Takes `bytes` from the cap, the budget and the driver in turn, giving up cached pages where one is short.
    #[cold]
    fn allocate(&self, bytes: usize, make: &dyn Fn() -> Result<Allocation>) -> Result<Allocation> {
        let budget = self.budget.lock();
        // Cached pages may fill the room that live blocks have needed before, but they don't push far past it.
        let stats = self.stats();
        let needed = stats.peak_in_use_bytes.max(stats.in_use_bytes.saturating_add(bytes));
        let would_pass = |most: usize| self.stats().reserved_bytes.saturating_add(bytes) > most;
        while (self.options.no_cache || would_pass(needed.saturating_add(needed / 8))) && self.evict() {}
        while self.cap.is_some_and(would_pass) {
            if !self.evict() {
                return Err(self.over_limit(bytes, self.stats().reserved_bytes, "cap", self.cap));
            }
        }
        if !budget.take(bytes) {
            return Err(self.over_limit(bytes, self.budget.held(), "memory limit", self.budget.limit()));
        }
        let allocation = self.call_driver(&budget, bytes, make).inspect_err(|_| self.budget.give_back(bytes))?;
        budget.mark_peak();
        let stats = &mut lock(&self.state).stats;
        stats.reserved_bytes += bytes;
        stats.peak_bytes = stats.peak_bytes.max(stats.reserved_bytes);
        Ok(allocation)
    }

    /// Calls `make`, and evicts for as long as the device itself is full.
    fn call_driver(
        &self,
        budget: &LockedBudget<'_>,
        bytes: usize,
        make: &dyn Fn() -> Result<Allocation>,
    ) -> Result<Allocation> {
        loop {
            lock(&self.state).stats.driver_calls += 1;
            match make() {
                Ok(allocation) => return Ok(allocation),
                Err(cause) if cause.kind() == ErrorKind::DeviceFull && budget.evict(Evictable::Weights) => {
                    while budget.evict(Evictable::Arenas) {}
                }
                Err(cause) => {
                    let figures = [bytes, self.stats().reserved_bytes, self.driver.limits().total_bytes];
                    let [wanted, held, total] = figures.map(text::exact_size);
                    let message =
                        format!("{} cannot allocate {wanted} while it holds {held} of {total}: {cause}", self.name);
                    return Err(Error::new(cause.kind(), message));
                }
            }
        }
    }

    fn free(&self, page: Page) {
        let bytes = page.allocation.range().bytes;
        drop(page);
        lock(&self.state).stats.reserved_bytes -= bytes;
        self.budget.give_back(bytes);
    }

    fn over_limit(&self, bytes: usize, held: usize, what: &str, limit: Option<usize>) -> Error {
        let [wanted, held, limit] = [bytes, held, limit.unwrap_or(usize::MAX)].map(text::exact_size);
        error!(OverLimit, "{} needs {wanted} more, but holds {held} of its {what} of {limit}", self.name)
    }

    fn too_large(&self, bytes: usize) -> Error {
        let [wanted, largest] = [bytes, self.driver.limits().largest_allocation].map(text::exact_size);
        error!(TooLarge, "{} cannot allocate {wanted}: its largest allocation is {largest}", self.name)
    }
}

impl Evict for Pool {
    /// Gives the oldest cached image, or else an idle page, back to the driver.
    fn evict(&self) -> bool {
        let mut state = lock(&self.state);
        let page = match state.images.is_empty() {
            true => state.slabs.remove_idle_page(),
            false => Some(Page { allocation: state.images.remove(0).1, pending: Vec::new() }),
        };
        drop(state);
        page.map(|page| self.free(page)).is_some()
    }
}

impl State {
    #[inline]
    fn count_in_use(&mut self, bytes: usize, padding: usize) {
        self.stats.in_use_bytes += bytes;
        self.stats.padding_bytes += padding;
        self.stats.peak_in_use_bytes = self.stats.peak_in_use_bytes.max(self.stats.in_use_bytes);
    }

    #[inline]
    fn count_returned(&mut self, bytes: usize, padding: usize) {
        self.stats.in_use_bytes -= bytes;
        self.stats.padding_bytes -= padding;
    }
}

#[cfg(test)]
mod tests {
    use super::super::{DryDriver, Limits};
    use super::*;

    const MIB: usize = 1 << 20;

    /// The locks of a unit test work only inside the model checker.
    fn in_model_checker(test: fn()) {
        shuttle::check_dfs(test, None);
    }

    fn pool(limit: Option<usize>) -> Arc<Pool> {
        let limits = Limits { total_bytes: 256 * MIB, largest_allocation: 64 * MIB, alignment: 64 };
        Pool::new("test", Arc::new(DryDriver(limits)), &Budget::new(limit), None, PoolOptions::default())
    }

    #[test]
    fn a_freed_block_is_reused_without_the_driver() {
        in_model_checker(|| {
            let pool = pool(None);
            drop(pool.reserve(MIB).unwrap());
            drop(pool.reserve(MIB - 100).unwrap());
            assert_eq!((pool.stats().reserved_bytes, pool.stats().hits, pool.stats().driver_calls), (MIB, 1, 1));
            pool.trim();
            assert_eq!(pool.stats().reserved_bytes, 0);
        });
    }

    #[test]
    fn the_limit_holds_to_the_byte_and_cached_pages_make_way() {
        in_model_checker(|| {
            let pool = pool(Some(4 * MIB));
            drop(pool.reserve(MIB).unwrap());
            let block = pool.alloc(4 * MIB).unwrap();
            assert_eq!(pool.alloc(1).err().unwrap().kind(), ErrorKind::OverLimit);
            drop(block);
            assert!(pool.alloc(1).is_ok());
            assert_eq!(pool.stats().peak_bytes, 4 * MIB);
        });
    }

    #[test]
    fn impossible_sizes_are_errors_and_zero_is_free() {
        in_model_checker(|| {
            let pool = pool(None);
            for bytes in [64 * MIB + 1, usize::MAX] {
                assert_eq!(pool.reserve(bytes).err().unwrap().kind(), ErrorKind::TooLarge);
                assert_eq!(pool.alloc(bytes).err().unwrap().kind(), ErrorKind::TooLarge);
            }
            assert_eq!(pool.reserve(0).unwrap().range().bytes, 0);
            assert_eq!(pool.stats().driver_calls, 0);
            assert!(pool.reserve(64 * MIB).is_ok());
        });
    }
}
