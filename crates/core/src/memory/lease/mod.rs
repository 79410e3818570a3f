//! Leases: the one way in which a run gets memory that it shares with other runs.
//!
//! A run hands its whole job to [`LeaseRequest::run`], which queues it on each budget that has a limit.
//!
//! 1. At the front of the queues, the job gets its memory. If runs that have started hold too much, the job frees what
//!    it got and is called again when one of them ends. It keeps its place, so small runs cannot starve a large one.
//! 2. The job calls [`Lease::start`], which lets the next run get its memory, and does its work.
//! 3. The lease ends when the job returns. By then all its memory is free, evictable or the caller's.
//!
//! A job that has started never waits for memory, which rules out deadlock. If it needs more, as for a size that depends
//! on data, and there is none, it is called again from the beginning under an exclusive lease. So a job is refused only
//! if it has failed alone, or if its request shows that it would. Timing does not decide that.
//!
//! The caller's own tensors are allocated at once, and queue as such a job only if that
//! [is refused](LimitedBudgets::retry).

#[cfg(test)]
mod model_check;
mod queue;

use std::sync::Arc;

use smallvec::SmallVec;

pub(super) use self::queue::Queue;
use self::queue::{State, Ticket};
use super::Budget;
use super::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use crate::{Error, ErrorKind, Result, ensure};

/// The budgets on which a program's runs queue: those of its devices that have a limit.
#[derive(Clone)]
pub struct LimitedBudgets(Vec<Arc<Budget>>);

impl LimitedBudgets {
    /// Keeps each of `budgets` that has a limit, once.
    pub fn new<'a>(budgets: impl IntoIterator<Item = &'a Arc<Budget>>) -> Self {
        let mut limited: Vec<_> = budgets.into_iter().filter(|budget| budget.limit().is_some()).cloned().collect();
        // All runs join queues in the order of their addresses, so no two can each be ahead of the other.
        limited.sort_by_key(Arc::as_ptr);
        limited.dedup_by_key(|budget| Arc::as_ptr(budget));
        Self(limited)
    }

    /// Whether no budget has a limit, so that no run ever waits.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A request for an ordinary lease on these budgets, which cannot be cancelled.
    pub fn request(&self) -> LeaseRequest<'_> {
        LeaseRequest { budgets: self, cancellation: None, is_exclusive: false, before_waiting: None }
    }

    /// Repeats a `job` that has met with `refusal` outside a lease, for as long as runs hold the memory that it lacks.
    ///
    /// The thread must hold no lease, and no lock that a run may need.
    #[cold]
    pub fn retry<T>(&self, refusal: Error, mut job: impl FnMut() -> Result<T>) -> Result<T> {
        let may_help = refusal.kind() == ErrorKind::OverLimit && !self.is_empty();
        if may_help { self.request().run(|_| job()) } else { Err(refusal) }
    }
}

const ONE_RUN: usize = 1;
const HOLD: usize = 2;

/// The flag that stops a run, whether it is working or is waiting for memory.
pub struct Cancellation {
    /// [`ONE_RUN`], and [`HOLD`] for each hold.
    state: AtomicUsize,
    budgets: LimitedBudgets,
}

impl Cancellation {
    /// A clear flag for runs that queue on `budgets`.
    pub fn new(budgets: &LimitedBudgets) -> Self {
        Self { state: AtomicUsize::new(0), budgets: budgets.clone() }
    }

    /// Sets the flag, and wakes the run if it is waiting.
    pub fn cancel(&self) {
        self.state.fetch_or(ONE_RUN, Relaxed);
        self.wake();
    }

    /// Sets the flag for later runs too, until it is [released](Self::release).
    pub fn hold(&self) {
        self.state.fetch_add(HOLD, Relaxed);
        self.wake();
    }

    /// Ends one [hold](Self::hold).
    pub fn release(&self) {
        self.state.fetch_sub(HOLD, Relaxed);
    }

    fn wake(&self) {
        self.budgets.0.iter().for_each(|budget| budget.queue.update(|_| {}));
    }

    /// Clears the flag for a new run, unless it is held.
    pub fn clear(&self) {
        self.state.fetch_and(!ONE_RUN, Relaxed);
    }

    /// Fails with `Cancelled` if the flag is set.
    #[inline]
    pub fn check(&self) -> Result<()> {
        ensure!(self.state.load(Relaxed) == 0, Cancelled, "the run was cancelled");
        Ok(())
    }
}

/// What a run says when it asks for a [`Lease`].
pub struct LeaseRequest<'a> {
    /// The budgets that the job allocates from.
    pub budgets: &'a LimitedBudgets,
    /// The flag that takes the run out of the queues.
    pub cancellation: Option<&'a Cancellation>,
    /// Whether no other run may overlap this one. A job that allocates after it has started needs that if it has
    /// effects which it cannot undo, because an exclusive job is called only once.
    pub is_exclusive: bool,
    /// Is called once, before the job first waits for memory. It refuses a job that could not fit even alone, which
    /// would hold up all later runs in vain.
    pub before_waiting: Option<&'a dyn Fn() -> Result<()>>,
}

impl LeaseRequest<'_> {
    /// Calls `job` under a lease, and again if only other runs kept it from its memory.
    ///
    /// A call that fails with `OverLimit` must leave nothing behind: no effect, and no memory that cannot be evicted.
    pub fn run<T>(mut self, mut job: impl FnMut(&mut Lease<'_>) -> Result<T>) -> Result<T> {
        let mut lease = Lease::at_front(&self)?;
        loop {
            let awaited = lease.running_now();
            lease.began_alone = awaited.is_none();
            let error = match job(&mut lease) {
                Err(error) if error.kind() == ErrorKind::OverLimit => error,
                outcome => return outcome,
            };
            if lease.has_started() {
                drop(lease);
                self.is_exclusive = true;
                lease = Lease::at_front(&self)?;
            } else if let Some((queue, ended)) = awaited {
                self.before_waiting.take().map_or(Ok(()), |check| check())?;
                self.wait(queue, |state| state.ended != ended)?;
            } else {
                return Err(error);
            }
        }
    }

    fn wait(&self, queue: &Queue, is_ready: impl Fn(&State) -> bool) -> Result<()> {
        let check = || self.cancellation.map_or(Ok(()), Cancellation::check);
        queue.wait_until(|state| is_ready(state) || check().is_err());
        check()
    }
}

/// A run's right to get memory from its budgets and to hold it. See [`LeaseRequest::run`].
pub struct Lease<'a> {
    /// Each queue, with the run's ticket in it until the run starts.
    places: SmallVec<[(&'a Queue, Option<Ticket>); 2]>,
    is_exclusive: bool,
    /// Whether no other run held memory when the job was last called.
    began_alone: bool,
}

impl<'a> Lease<'a> {
    /// Waits until the run is first in each queue, and for an exclusive lease, until no other is running.
    #[inline]
    fn at_front(request: &LeaseRequest<'a>) -> Result<Self> {
        let mut lease = Self { places: SmallVec::new(), is_exclusive: request.is_exclusive, began_alone: false };
        for Budget { queue, .. } in request.budgets.0.iter().map(Arc::as_ref) {
            let ticket = queue.join();
            lease.places.push((queue, Some(ticket)));
            request.wait(queue, |state| state.waiting[0] == ticket && (state.running == 0 || !lease.is_exclusive))?;
        }
        Ok(lease)
    }

    /// Says that the job has its memory, and lets the next run in unless the lease is exclusive. Later calls do nothing.
    #[inline]
    pub fn start(&mut self) {
        for (queue, ticket) in self.places.iter_mut().filter(|_| !self.is_exclusive) {
            if ticket.take().is_some() {
                queue.update(|state| {
                    state.waiting.pop_front();
                    state.running += 1;
                });
            }
        }
    }

    /// Whether a job that falls short now is refused, rather than called again once other runs have made room.
    pub fn is_last_chance(&self) -> bool {
        self.began_alone && !self.has_started()
    }

    /// Whether the run has left the queues, so that others may be waiting for it to end.
    fn has_started(&self) -> bool {
        self.places.iter().any(|(_, ticket)| ticket.is_none())
    }

    /// A queue in which other runs hold memory, if there is one, and how many have ended there so far.
    #[inline]
    fn running_now(&self) -> Option<(&'a Queue, u64)> {
        self.places.iter().find_map(|&(queue, _)| {
            let state = queue.state();
            (state.running > 0).then_some((queue, state.ended))
        })
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        for &(queue, ticket) in &self.places {
            queue.update(|state| match ticket {
                Some(ticket) => state.waiting.retain(|&other| other != ticket),
                None => (state.running, state.ended) = (state.running - 1, state.ended + 1),
            });
        }
    }
}
