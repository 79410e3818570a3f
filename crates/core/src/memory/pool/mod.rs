//! Blocks of device memory, kept for reuse. `cache` holds what is kept, `growth` says when it goes, and `staging` lends
//! blocks to copies.

mod cache;
mod growth;
mod staging;

use std::sync::{Arc, RwLock};

use tenstow_alloc::{SizeClasses, Slot, UNSHARED_PAGES};

use self::cache::{Cache, Page};
pub use self::growth::RuleGuard;
pub(crate) use self::staging::StagingPair;
use super::Streams;
use super::sync::atomic::AtomicUsize;
use super::sync::{Mutex, lock};
use super::{Access, Allocation, Block, Budget, Driver, Event, Evictable, Image, MemoryRange, Stream};
use crate::{Error, Result, error, text};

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

/// Where a block's memory goes back to.
pub(super) enum Backing {
    Nothing,
    /// A slot of this many bytes.
    Slot(Slot, usize),
    Own(Box<Page>),
    /// Memory from elsewhere, which is freed at once or, if work is still running on it, as a cached page is.
    Adopted(Box<Page>),
    Image(Box<(Image, Page)>),
}

impl Backing {
    /// The image that the memory is, if it is one.
    pub fn image(&self) -> Option<Image> {
        if let Self::Image(image) = self { Some(image.0) } else { None }
    }
}

/// How a block gets its memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Sizing {
    /// By [`Pool::reserve`].
    Slot,
    /// By [`Pool::reserve_page`].
    Page,
    /// By [`Pool::alloc`].
    Exact,
}

struct State {
    cache: Cache,
    stats: PoolStats,
    live_blocks: usize,
}

/// Hands out blocks of one kind of memory, within a budget that it may share with other pools.
pub struct Pool {
    name: String,
    driver: Arc<dyn Driver>,
    /// Whether the driver has streams. It saves a call to the driver at each use of a block of host memory.
    has_streams: bool,
    budget: Arc<Budget>,
    cap: Option<usize>,
    options: PoolOptions,
    state: Mutex<State>,
    /// How many runs have the pool [follow their plan](Pool::follow_plan).
    planned_runs: AtomicUsize,
    /// How many runs have it [use exact sizes](Pool::use_exact_sizes).
    exact_runs: AtomicUsize,
    /// Each [`StagingPair`] holds this for reading, and a request that needs their room takes it for writing.
    staging: RwLock<()>,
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
        let classes = SizeClasses::for_device(limits.alignment, limits.largest_allocation, limits.shares_pages);
        let pool = Arc::new(Self {
            name: name.into(),
            has_streams: driver.streams().is_some(),
            driver,
            budget: Arc::clone(budget),
            cap,
            options,
            state: Mutex::new(State { cache: Cache::new(classes), stats: PoolStats::default(), live_blocks: 0 }),
            planned_runs: AtomicUsize::new(0),
            exact_runs: AtomicUsize::new(0),
            staging: RwLock::new(()),
        });
        budget.register(Evictable::PoolCache, &pool);
        pool
    }

    /// The driver behind the pool.
    pub fn driver(&self) -> &dyn Driver {
        &*self.driver
    }

    /// The streams through which the pool's memory is reached, or `None` if it is host memory.
    #[inline]
    pub fn streams(&self) -> Option<&dyn Streams> {
        if self.has_streams { self.driver.streams() } else { None }
    }

    /// The budget that the pool draws on.
    pub fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    /// Whether memory is poisoned before each use.
    #[inline]
    pub fn poisons(&self) -> bool {
        self.options.poison
    }

    /// A block of the first size class that holds `bytes`, reused if possible, which returns to the pool on drop. If
    /// there is no room for a page of that class, the block is [allocated](Pool::alloc) at its exact size.
    #[inline]
    pub fn reserve(self: &Arc<Self>, bytes: usize) -> Result<Block> {
        let request = || self.reserve_sized(bytes, Sizing::Slot);
        request().or_else(|refusal| self.retry_without_staging(bytes, refusal, request))
    }

    /// As [`Pool::reserve`], but never at the exact size or in a shared page. What a run carries between its regions is
    /// reserved in this way: it cannot be got anew when a later region is short, so it must take the same room under
    /// every limit, whichever pages are cached.
    pub fn reserve_page(self: &Arc<Self>, bytes: usize) -> Result<Block> {
        self.reserve_sized(bytes, Sizing::Page)
    }

    #[inline]
    fn reserve_sized(self: &Arc<Self>, bytes: usize, sizing: Sizing) -> Result<Block> {
        if bytes == 0 {
            return self.lend(MemoryRange::default(), Backing::Nothing, Vec::new());
        }
        if self.options.no_pool {
            return self.alloc_now(bytes);
        }
        let mut state = lock(&self.state);
        let class = state.cache.slabs.classes().first_fit(bytes).ok_or_else(|| self.too_large(bytes))?;
        let (size, is_slot) = (state.cache.slabs.classes().all()[class], sizing == Sizing::Slot);
        let slot = match state.cache.slabs.take(class, is_slot) {
            Some(slot) => {
                state.stats.hits += 1;
                slot
            }
            None => {
                let form = state.cache.slabs.next_page(class, is_slot);
                drop(state);
                let Some(page) = self.allocate_page(form, is_slot && bytes < form.page_bytes())? else {
                    return self.alloc_now(bytes);
                };
                state = lock(&self.state);
                state.cache.slabs.add_page(class, form.slots, page)
            }
        };
        let (page, offset) = state.cache.slabs.locate(slot);
        let (range, inherited) = (page.range().part(offset, bytes), page.inherit(offset));
        state.count_in_use(bytes, size.bytes - bytes);
        drop(state);
        self.lend(range, Backing::Slot(slot, size.bytes), inherited)
    }

    /// A fresh block of exactly `bytes`, which goes straight back to the driver on drop.
    pub fn alloc(self: &Arc<Self>, bytes: usize) -> Result<Block> {
        self.alloc_now(bytes).or_else(|refusal| self.retry_without_staging(bytes, refusal, || self.alloc_now(bytes)))
    }

    fn alloc_now(self: &Arc<Self>, bytes: usize) -> Result<Block> {
        if bytes == 0 {
            return self.reserve(0);
        }
        if bytes > self.driver.limits().largest_allocation {
            return Err(self.too_large(bytes));
        }
        let mut page = Page::new(self.allocate(bytes, &|| self.driver.allocate(bytes))?, 1);
        let (range, inherited) = (page.range(), page.inherit(0));
        lock(&self.state).count_in_use(bytes, 0);
        self.lend(range, Backing::Own(Box::new(page)), inherited)
    }

    /// A block of the `bytes` that `make` has from elsewhere, such as a mapped file. They count against the budget as
    /// any others do, and `make` is called only once that has room.
    ///
    /// # Safety
    /// `make` returns `bytes` bytes, never zero, of this pool's kind of memory. The block is used only as they allow:
    /// it may be read-only, or less aligned than the driver's.
    #[allow(unsafe_code)]
    pub unsafe fn adopt(self: &Arc<Self>, bytes: usize, make: &dyn Fn() -> Result<Allocation>) -> Result<Block> {
        let page = Page::new(self.allocate(bytes, make)?, 1);
        lock(&self.state).count_in_use(bytes, 0);
        Ok(Block::new(Arc::clone(self), page.range(), Backing::Adopted(Box::new(page)), Vec::new()))
    }

    /// A block over memory that has another owner. The pool neither counts nor frees it.
    ///
    /// # Safety
    /// `range` is this pool's kind of memory, and outlives the block and the work that is queued on it.
    #[allow(unsafe_code)]
    pub unsafe fn borrow(self: &Arc<Self>, range: MemoryRange) -> Block {
        Block::new(Arc::clone(self), range, Backing::Nothing, Vec::new())
    }

    /// An image of exactly this size, reused if possible. It returns to the pool on drop.
    #[allow(unsafe_code)]
    pub fn reserve_image(self: &Arc<Self>, image: Image) -> Result<Block> {
        let mut state = lock(&self.state);
        let cached = state.cache.take_image(image);
        state.stats.hits += u64::from(cached.is_some());
        drop(state);
        let mut page = match cached {
            Some(page) => page,
            None => Page::new(self.allocate(image.bytes(), &|| self.driver.allocate_image(image))?, 1),
        };
        let (range, inherited) = (page.range(), page.inherit(0));
        lock(&self.state).count_in_use(image.bytes(), 0);
        let block = Block::new(Arc::clone(self), range, Backing::Image(Box::new((image, page))), inherited);
        if let Some(images) = self.driver.images().filter(|_| self.options.poison) {
            // SAFETY: the block is that image and has no other user yet, and `access` orders the fill.
            block.access(Access::Write, || unsafe { images.poison(range, image) })?;
        }
        Ok(block)
    }

    /// The size of the first class that holds `bytes`, unless [exact sizes](Pool::use_exact_sizes) are in use. Growing
    /// by classes takes logarithmically many steps.
    pub fn round_up(&self, bytes: usize) -> usize {
        let state = lock(&self.state);
        let classes = state.cache.slabs.classes();
        classes
            .first_fit(bytes)
            .filter(|_| bytes > 0 && !self.uses_exact_sizes())
            .map_or(bytes, |class| classes.all()[class].bytes)
    }

    /// The most that a block of `bytes` or fewer can add to what the pool holds. Among many, a small one may take a whole page.
    pub fn largest_page(&self, bytes: usize) -> usize {
        let state = lock(&self.state);
        let classes = state.cache.slabs.classes();
        let slots = |slots: u32| if state.live_blocks < UNSHARED_PAGES { 1 } else { slots as usize };
        let pages = |last: usize| classes.all()[..=last].iter().map(|class| class.bytes * slots(class.slots)).max();
        classes.first_fit(bytes).filter(|_| bytes > 0).and_then(pages).unwrap_or(bytes)
    }

    /// Blocks until the kernels that are queued on the pool's device have finished.
    #[inline]
    pub fn drain(&self) -> Result<()> {
        self.streams().map_or(Ok(()), |streams| streams.finish(Stream::Compute))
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

    /// Takes back the memory of a dropped block. A slot or an image is free at once, and its next owner inherits what
    /// is `pending`.
    #[inline]
    pub(super) fn take_back(&self, backing: Backing, bytes: usize, pending: Vec<(Access, Event)>) {
        match backing {
            Backing::Nothing => {}
            Backing::Slot(slot, size) => {
                let mut state = lock(&self.state);
                let (page, offset) = state.cache.slabs.locate(slot);
                page.bequeath(offset, pending);
                state.cache.slabs.give_back(slot);
                state.count_returned(bytes, size - bytes);
            }
            Backing::Image(mut image) => {
                image.1.bequeath(0, pending);
                let mut state = lock(&self.state);
                state.cache.whole.push_back((Some(image.0), image.1));
                state.count_returned(bytes, 0);
            }
            Backing::Adopted(mut page) if pending.iter().any(|(_, event)| !event.fence.is_done()) => {
                page.bequeath(0, pending);
                let mut state = lock(&self.state);
                state.count_returned(bytes, page.range().bytes - bytes);
                state.cache.whole.push_back((None, *page));
            }
            Backing::Own(mut page) | Backing::Adopted(mut page) => {
                page.bequeath(0, pending);
                lock(&self.state).count_returned(bytes, page.range().bytes - bytes);
                self.free(*page);
            }
        }
    }

    fn too_large(&self, bytes: usize) -> Error {
        let [wanted, largest] = [bytes, self.driver.limits().largest_allocation].map(text::exact_size);
        error!(TooLarge, "{} cannot allocate {wanted}: its largest allocation is {largest}", self.name)
    }
}

impl State {
    #[inline]
    fn count_in_use(&mut self, bytes: usize, padding: usize) {
        self.live_blocks += 1;
        self.stats.in_use_bytes += bytes;
        self.stats.padding_bytes += padding;
        self.stats.peak_in_use_bytes = self.stats.peak_in_use_bytes.max(self.stats.in_use_bytes);
    }

    #[inline]
    fn count_returned(&mut self, bytes: usize, padding: usize) {
        self.live_blocks -= 1;
        self.stats.in_use_bytes -= bytes;
        self.stats.padding_bytes -= padding;
    }
}

#[cfg(test)]
mod tests {
    use super::super::{DryDriver, Limits};
    use super::*;
    use crate::ErrorKind;

    const MIB: usize = 1 << 20;

    /// The locks of a unit test work only inside the model checker.
    fn in_model_checker(test: fn()) {
        shuttle::check_dfs(test, None);
    }

    fn pool(limit: Option<usize>) -> Arc<Pool> {
        let limits = Limits { total_bytes: 256 * MIB, largest_allocation: 64 * MIB, alignment: 64, shares_pages: true };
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
    fn a_block_is_exact_where_its_page_does_not_fit_or_a_run_asks_for_that() {
        in_model_checker(|| {
            let pool = pool(Some(70_000));
            assert_eq!(pool.reserve_page(69_999).err().unwrap().kind(), ErrorKind::OverLimit);
            assert_eq!(pool.reserve(69_999).map(|_block| pool.stats().reserved_bytes).unwrap(), 69_999);
            let exact = pool.use_exact_sizes();
            let _first = pool.reserve(1000).unwrap();
            assert_eq!((pool.stats().reserved_bytes, pool.round_up(1000)), (1000, 1000));
            drop(exact);
            let _second = pool.reserve(1000).unwrap();
            assert_eq!((pool.stats().reserved_bytes, pool.round_up(1000)), (1000 + 1024, 1024));
        });
    }

    #[test]
    fn a_reserved_page_takes_the_same_room_whatever_is_cached() {
        in_model_checker(|| {
            let pool = pool(None);
            drop((0..=UNSHARED_PAGES).map(|_| pool.reserve(64).unwrap()).collect::<Vec<_>>());
            let pages: Vec<_> = (0..2 * UNSHARED_PAGES).map(|_| pool.reserve_page(64).unwrap()).collect();
            pool.trim();
            assert_eq!(pool.stats().reserved_bytes, 64 * pages.len());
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
