//! The count of bytes that an opened device holds, and the eviction that keeps it within its limit.

use std::sync::{Arc, Weak};

use super::lease::Queue;
use super::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use super::sync::{Mutex, MutexGuard, lock};

/// An owner of memory that its budget may take back.
pub trait Evict: Send + Sync {
    /// Frees some of the memory unless a run is using it, and says whether it freed any.
    ///
    /// The budget is [locked](Budget::lock) during the call, so it must neither allocate nor wait for a run.
    fn evict(&self) -> bool;
}

/// The kinds of memory that a budget can take back, in the order in which it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Evictable {
    /// The free pages that pools keep for reuse.
    PoolCache,
    /// The arenas of sessions that are not running.
    Arenas,
    /// Weights, which can be read again from their file.
    Weights,
}

type Owners = Vec<(Evictable, Weak<dyn Evict>)>;

/// Counts a device's bytes against its limit. Bytes are taken from the budget before the driver is asked for them.
pub struct Budget {
    limit: Option<usize>,
    held: AtomicUsize,
    peak: AtomicUsize,
    /// The owners of evictable memory, in the order of their kinds.
    owners: Mutex<Owners>,
    /// The runs that hold a lease on this budget or wait for one.
    pub(super) queue: Queue,
}

impl Budget {
    /// A budget that holds nothing yet.
    pub fn new(limit: Option<usize>) -> Arc<Self> {
        let (held, peak, owners, queue) = Default::default();
        Arc::new(Self { limit, held, peak, owners, queue })
    }

    /// Waits for the sole right to take bytes and to free evictable memory.
    ///
    /// Whatever frees evictable memory outside a run, in a trim or a drop too, holds this lock until the bytes have been
    /// given back. So an allocation never sees that memory half way out, and is never refused because of it.
    pub fn lock(&self) -> LockedBudget<'_> {
        LockedBudget { budget: self, owners: lock(&self.owners) }
    }

    /// Lets the budget evict the memory of `owner`, for as long as the owner lives.
    pub fn register(&self, kind: Evictable, owner: &Arc<impl Evict + 'static>) {
        let mut owners = lock(&self.owners);
        owners.retain(|(_, owner)| owner.strong_count() > 0);
        let position = owners.partition_point(|(earlier, _)| *earlier <= kind);
        owners.insert(position, (kind, Arc::downgrade(owner) as Weak<dyn Evict>));
    }

    /// Returns bytes that were taken.
    pub(super) fn give_back(&self, bytes: usize) {
        self.held.fetch_sub(bytes, Relaxed);
    }

    /// The most bytes that may be held.
    pub fn limit(&self) -> Option<usize> {
        self.limit
    }

    /// The bytes held now.
    pub fn held(&self) -> usize {
        self.held.load(Relaxed)
    }

    /// The most bytes ever held.
    pub fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }
}

/// A [`Budget`] while it is [locked](Budget::lock).
pub struct LockedBudget<'a> {
    budget: &'a Budget,
    owners: MutexGuard<'a, Owners>,
}

impl LockedBudget<'_> {
    /// Frees some memory of the first kind that has any, going no further than `last`. Says whether it freed any.
    pub fn evict(&self, last: Evictable) -> bool {
        let owners = self.owners.iter().take_while(|(kind, _)| *kind <= last);
        owners.filter_map(|(_, owner)| owner.upgrade()).any(|owner| owner.evict())
    }

    /// Takes `bytes`, evicting what is in the way, and says whether the limit allowed it.
    pub(crate) fn take(&self, bytes: usize) -> bool {
        let limit = self.budget.limit.unwrap_or(usize::MAX);
        // What could never fit evicts nothing.
        let Some(most_held) = limit.checked_sub(bytes) else { return false };
        while self.budget.held() > most_held {
            if !self.evict(Evictable::Weights) {
                return false;
            }
        }
        self.budget.held.fetch_add(bytes, Relaxed);
        true
    }

    /// Raises the high-water mark to what is held now. It is separate from taking, so that an allocation which the
    /// driver refuses leaves no mark.
    pub(super) fn mark_peak(&self) {
        self.budget.peak.fetch_max(self.budget.held(), Relaxed);
    }
}
