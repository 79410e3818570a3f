//! How a pool gets memory from its cap, its budget and its driver, and which cached pages it gives up on the way.

use tenstow_alloc::Class;

use super::cache::Page;
use super::{Pool, Sizing};
use crate::memory::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use crate::memory::sync::lock;
use crate::memory::{Allocation, Evict, Evictable, LimitedBudgets, LockedBudget};
use crate::{Error, ErrorKind, Result, error, text};

/// Keeps one of a pool's rules in force until it is dropped. A rule applies to every thread, and refuses nothing.
#[must_use]
pub struct RuleGuard<'a>(&'a AtomicUsize);

impl<'a> RuleGuard<'a> {
    fn new(holders: &'a AtomicUsize) -> Self {
        holders.fetch_add(1, Relaxed);
        Self(holders)
    }
}

impl Drop for RuleGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Pool {
    /// Has the pool hold what a dry run's would, whatever the timing. It then waits for the work on a cached page that
    /// is due to go, which it otherwise keeps unless a limit needs the room.
    pub fn follow_plan(&self) -> RuleGuard<'_> {
        RuleGuard::new(&self.planned_runs)
    }

    /// Has [`Pool::reserve`] add no page, and so no padding, for a run that has no room for any.
    pub fn use_exact_sizes(&self) -> RuleGuard<'_> {
        RuleGuard::new(&self.exact_runs)
    }

    pub(super) fn uses_exact_sizes(&self) -> bool {
        self.exact_runs.load(Relaxed) > 0
    }

    /// Whether the cap and the limit would allow `bytes` if nothing else were held.
    pub(crate) fn could_hold(&self, bytes: usize) -> bool {
        self.cap.into_iter().chain(self.budget.limit()).all(|most| bytes <= most)
    }

    /// Whether a block of `bytes` that is only nice to have is cached, or would leave as much again of the limit free.
    pub(crate) fn has_room_to_spare(&self, bytes: usize) -> bool {
        let state = lock(&self.state);
        let slabs = &state.cache.slabs;
        slabs.classes().first_fit(bytes).is_some_and(|class| {
            let wanted = self.budget.held().saturating_add(slabs.next_page(class, true).page_bytes().saturating_mul(2));
            slabs.has_free(class, true) || self.budget.limit().is_none_or(|limit| wanted <= limit)
        })
    }

    /// Calls `job`, which takes `bytes` from this pool for the caller, and [waits for runs](LimitedBudgets::retry) that
    /// are in its way. The thread must hold no lease.
    #[inline]
    pub fn wait_if_short<T>(&self, bytes: usize, job: impl Fn() -> Result<T>) -> Result<T> {
        job().or_else(|refusal| LimitedBudgets::new(self.could_hold(bytes).then_some(&self.budget)).retry(refusal, job))
    }

    /// Gives every cached page back to the driver, and has the driver give it back to the system.
    pub fn trim(&self) {
        let _budget = self.budget.lock();
        while self.evict() {}
        self.driver.finish_frees();
    }

    /// Releases cached pages rather than let a block of `bytes` raise the pool's high-water mark.
    pub fn make_room(&self, bytes: usize, sizing: Sizing) {
        let may_share = sizing == Sizing::Slot;
        let would_rise = || {
            let state = lock(&self.state);
            let slabs = &state.cache.slabs;
            let class = slabs.classes().first_fit(bytes).filter(|_| bytes > 0 && sizing != Sizing::Exact);
            let is_cached = class.is_some_and(|class| slabs.has_free(class, may_share));
            let growth = class.map_or(bytes, |class| slabs.next_page(class, may_share).page_bytes());
            !is_cached && state.stats.reserved_bytes.saturating_add(growth) > state.stats.peak_bytes
        };
        if would_rise() {
            let _budget = self.budget.lock();
            while would_rise() && self.shed() {}
        }
    }

    /// A new page of `class`, or `None` if the caller `can_do_without` and room is short.
    #[cold]
    pub(super) fn allocate_page(&self, class: Class, can_do_without: bool) -> Result<Option<Page>> {
        if can_do_without && self.uses_exact_sizes() {
            return Ok(None);
        }
        match self.allocate(class.page_bytes(), &|| self.driver.allocate(class.page_bytes())) {
            Err(error) if can_do_without && matches!(error.kind(), ErrorKind::OverLimit | ErrorKind::DeviceFull) => {
                Ok(None)
            }
            outcome => outcome.map(|allocation| Some(Page::new(allocation, class.slots as usize))),
        }
    }

    /// Takes `bytes` from the cap, the budget and the driver in turn, giving up cached pages where one is short.
    #[cold]
    pub(super) fn allocate(&self, bytes: usize, make: &dyn Fn() -> Result<Allocation>) -> Result<Allocation> {
        let budget = self.budget.lock();
        // Cached pages may fill the room that live blocks have needed before, but they don't push far past it.
        let stats = self.stats();
        let needed = stats.peak_in_use_bytes.max(stats.in_use_bytes.saturating_add(bytes));
        let would_pass = |most: usize| self.stats().reserved_bytes.saturating_add(bytes) > most;
        while (self.options.no_cache || would_pass(needed.saturating_add(needed / 8))) && self.shed() {}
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

    /// Frees a cached page although no limit demands it, and says whether it did.
    fn shed(&self) -> bool {
        if self.planned_runs.load(Relaxed) > 0 {
            return self.evict();
        }
        let page = lock(&self.state).cache.remove_finished();
        page.map(|page| self.free(page)).is_some()
    }

    /// Waits for the work on `page`, and gives it back to the driver.
    pub(super) fn free(&self, page: Page) {
        let bytes = page.range().bytes;
        drop(page);
        lock(&self.state).stats.reserved_bytes -= bytes;
        self.budget.give_back(bytes);
    }

    fn over_limit(&self, bytes: usize, held: usize, what: &str, limit: Option<usize>) -> Error {
        let figures = [bytes, held, limit.unwrap_or(usize::MAX), held.saturating_add(bytes)];
        let ([wanted, held, limit, enough], name) = (figures.map(text::exact_size), &self.name);
        error!(
            OverLimit,
            "{name} needs {wanted} more, but holds {held} of its {what} of {limit}; {enough} would have room"
        )
    }
}

impl Evict for Pool {
    /// Gives the oldest cached allocation back to the driver.
    fn evict(&self) -> bool {
        let page = lock(&self.state).cache.remove_oldest();
        page.map(|page| self.free(page)).is_some()
    }
}
