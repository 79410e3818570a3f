//! Runs the real budget, pool and leases under the `shuttle` model checker, which reports any deadlock.
//!
//! [`Session`] gets its memory in the order in which the VM's sessions do. Sizes are in units of [`UNIT`].

use std::sync::Arc;

use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::thread::{self, JoinHandle};
use shuttle::{Config, Runner};

use super::{Cancellation, Lease, LeaseRequest, LimitedBudgets};
use crate::memory::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use crate::memory::sync::{Mutex, lock};
use crate::memory::{Allocation, Block, Budget, Driver, Evict, Evictable, Limits, MemoryRange, Pool, PoolOptions};
use crate::{ErrorKind, Result, error};

const UNIT: usize = 1 << 20;
const LIMIT: usize = 10;
const SCHEDULES: usize = 500;

/// Tries seeded schedules of two kinds: random ones, and those that keep a thread back for long (PCT).
fn check(test: fn()) {
    Runner::new(RandomScheduler::new_from_seed(1, SCHEDULES), Config::default()).run(test);
    Runner::new(PctScheduler::new_from_seed(1, 3, SCHEDULES), Config::default()).run(test);
}

/// A driver that keeps its own count, and fails the test if that passes the limit.
#[derive(Default)]
struct CountingDriver(Arc<AtomicUsize>);

struct Counted(Arc<AtomicUsize>, usize);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, SeqCst);
    }
}

#[allow(unsafe_code)]
// SAFETY: its allocations have no memory, but these tests never reach into a block, and `fill` does nothing.
unsafe impl Driver for CountingDriver {
    fn limits(&self) -> Limits {
        Limits { total_bytes: 64 * UNIT, largest_allocation: 64 * UNIT, alignment: 64, shares_pages: true }
    }

    fn allocate(&self, bytes: usize) -> Result<Allocation> {
        assert!(self.0.fetch_add(bytes, SeqCst) + bytes <= LIMIT * UNIT, "the driver holds more than the limit");
        Ok(Allocation::new(0, bytes, Counted(Arc::clone(&self.0), bytes)))
    }

    unsafe fn fill(&self, _: MemoryRange, _: &[u8]) -> Result<()> {
        Ok(())
    }
}

fn pool() -> Arc<Pool> {
    let budget = Budget::new(Some(LIMIT * UNIT));
    Pool::new("test", Arc::new(CountingDriver::default()), &budget, None, PoolOptions::default())
}

/// An arena that stays between runs, when its budget may evict it.
#[derive(Default)]
struct Arena(Mutex<Option<Block>>);

impl Evict for Arena {
    fn evict(&self) -> bool {
        self.0.try_lock().is_ok_and(|mut block| block.take().is_some())
    }
}

/// What a run needs on each of its devices.
#[derive(Clone, Copy, Default)]
struct Needs {
    /// A block of the pool, like an uploaded input.
    input: usize,
    arena: usize,
    /// A block that is asked for after the start, like one whose size depends on data.
    later: usize,
}

struct Session {
    devices: Vec<(Arc<Pool>, Arc<Arena>)>,
    budgets: LimitedBudgets,
}

impl Session {
    fn new(pools: &[&Arc<Pool>]) -> Self {
        let device = |&pool: &&Arc<Pool>| {
            let arena = Arc::new(Arena::default());
            pool.budget().register(Evictable::Arenas, &arena);
            (Arc::clone(pool), arena)
        };
        let budgets = LimitedBudgets::new(pools.iter().map(|pool| pool.budget()));
        Self { devices: pools.iter().map(device).collect(), budgets }
    }

    /// Gets the memory, and calls `work` while it holds all of it.
    fn job(&self, needs: Needs, lease: &mut Lease<'_>, work: impl FnOnce()) -> Result<()> {
        let (mut blocks, mut arenas) = (Vec::new(), Vec::new());
        for (pool, arena) in &self.devices {
            blocks.push(pool.reserve(needs.input * UNIT)?);
            let mut arena = lock(&arena.0);
            if arena.is_none() {
                *arena = Some(pool.alloc(needs.arena * UNIT)?);
            }
            arenas.push(arena);
        }
        lease.start();
        for (pool, _) in &self.devices {
            blocks.push(pool.reserve(needs.later * UNIT)?);
        }
        work();
        Ok(())
    }

    fn run(&self, needs: Needs) -> Result<()> {
        self.budgets.request().run(|lease| self.job(needs, lease, thread::yield_now))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        for (pool, arena) in &self.devices {
            let _budget = pool.budget().lock();
            *lock(&arena.0) = None;
        }
    }
}

/// Runs a new session twice on another thread.
fn spawn_runs(pools: &[&Arc<Pool>], needs: Needs) -> JoinHandle<Result<()>> {
    let session = Session::new(pools);
    thread::spawn(move || session.run(needs).and_then(|()| session.run(needs)))
}

fn join_all(threads: impl IntoIterator<Item = JoinHandle<Result<()>>>) {
    threads.into_iter().for_each(|thread| thread.join().unwrap().unwrap());
}

fn arena(arena: usize) -> Needs {
    Needs { arena, ..Needs::default() }
}

fn wait_until_queued(pool: &Pool, count: usize) {
    while pool.budget().queue.state().waiting.len() < count {
        thread::yield_now();
    }
}

#[test]
fn runs_that_each_fit_alone_are_never_refused() {
    check(|| {
        let pool = pool();
        join_all([(2, 8), (4, 4), (1, 2)].map(|(input, arena)| spawn_runs(&[&pool], Needs { input, arena, later: 0 })));
        pool.trim();
        assert_eq!(pool.budget().held(), 0);
    });
}

#[test]
fn runs_that_grow_after_their_start_are_never_refused() {
    check(|| {
        let pool = pool();
        let needs = [(2, 2, 4), (1, 1, 8), (2, 8, 0)].map(|(input, arena, later)| Needs { input, arena, later });
        join_all(needs.map(|needs| spawn_runs(&[&pool], needs)));
    });
}

#[test]
fn a_run_that_cannot_fit_is_always_refused_and_harms_no_other() {
    check(|| {
        let pool = pool();
        let too_large = [Needs { input: 4, arena: 8, later: 0 }, Needs { input: 1, arena: 2, later: 8 }];
        let (refused, fitting) = (too_large.map(|needs| spawn_runs(&[&pool], needs)), spawn_runs(&[&pool], arena(10)));
        for thread in refused {
            assert_eq!(thread.join().unwrap().unwrap_err().kind(), ErrorKind::OverLimit);
        }
        join_all([fitting]);
    });
}

#[test]
fn runs_on_two_devices_in_either_order_all_end() {
    check(|| {
        let (a, b, needs) = (pool(), pool(), Needs { input: 2, arena: 2, later: 4 });
        join_all([spawn_runs(&[&a, &b], needs), spawn_runs(&[&b, &a], needs), spawn_runs(&[&b], arena(8))]);
    });
}

#[test]
fn an_allocation_is_not_refused_while_evictable_memory_is_on_its_way_out() {
    check(|| {
        let pool = pool();
        let session = Session::new(&[&pool]);
        session.run(Needs { input: 4, arena: 6, later: 0 }).unwrap();
        let (trimmed, other) = (Arc::clone(&pool), Arc::clone(&pool));
        let threads = [
            thread::spawn(move || drop(session)),
            thread::spawn(move || trimmed.trim()),
            thread::spawn(move || drop(other.alloc(UNIT).unwrap())),
        ];
        let _block = pool.alloc(9 * UNIT).unwrap();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_block_of_the_callers_waits_for_runs_and_is_refused_only_if_it_cannot_fit() {
    check(|| {
        let pool = pool();
        // Each run fits beside the caller's block, but two of them do not.
        let runs = [(1, 4, 0), (2, 1, 2), (0, 5, 0)].map(|(input, arena, later)| Needs { input, arena, later });
        let runs = runs.map(|needs| spawn_runs(&[&pool], needs));
        let get = |units: usize| pool.wait_if_short(units * UNIT, || pool.reserve(units * UNIT));
        let _held = get(4).unwrap();
        assert_eq!(get(7).err().unwrap().kind(), ErrorKind::OverLimit);
        join_all(runs);
    });
}

#[test]
fn large_runs_get_their_memory_in_order_and_small_ones_do_not_overtake_them() {
    check(|| {
        let (pool, order) = (pool(), Arc::new(Mutex::new(Vec::new())));
        let spawn = |size: usize| {
            let (session, order) = (Session::new(&[&pool]), Arc::clone(&order));
            let note = move || lock(&order).push(size);
            thread::spawn(move || session.budgets.request().run(|lease| session.job(arena(size), lease, &note)))
        };
        let (first, mut threads) = (Session::new(&[&pool]), Vec::new());
        let mut queue_others = || {
            for size in [10, 9, 8] {
                threads.push(spawn(size));
                wait_until_queued(&pool, threads.len());
            }
            threads.extend([spawn(3), spawn(4)]);
            thread::yield_now();
        };
        first.budgets.request().run(|lease| first.job(arena(4), lease, &mut queue_others)).unwrap();
        join_all(threads);
        assert_eq!(lock(&order)[..3], [10, 9, 8]);
    });
}

#[test]
fn cancelled_runs_leave_the_queue_and_let_those_behind_them_in() {
    check(|| {
        let pool = pool();
        let first = Session::new(&[&pool]);
        // All of this happens while the first run holds its memory, so the large runs can never get theirs.
        let cancel_others = || {
            let waiting = [1, 2].map(|count| {
                let session = Session::new(&[&pool]);
                let cancellation = Arc::new(Cancellation::new(&session.budgets));
                let flag = Arc::clone(&cancellation);
                let thread = thread::spawn(move || {
                    let request = LeaseRequest { cancellation: Some(&flag), ..session.budgets.request() };
                    request.run(|lease| session.job(arena(8), lease, || ()))
                });
                wait_until_queued(&pool, count);
                (cancellation, thread)
            });
            let small = spawn_runs(&[&pool], arena(2));
            for (cancellation, thread) in waiting.into_iter().rev() {
                cancellation.cancel();
                assert_eq!(thread.join().unwrap().unwrap_err().kind(), ErrorKind::Cancelled);
            }
            join_all([small]);
        };
        first.budgets.request().run(|lease| first.job(arena(4), lease, cancel_others)).unwrap();
    });
}

#[test]
fn a_run_that_could_not_fit_alone_is_refused_without_waiting() {
    check(|| {
        let pool = pool();
        let (first, second) = (Session::new(&[&pool]), Session::new(&[&pool]));
        let refuse = || Err(error!(OverLimit, "it can never fit"));
        let ask = || {
            let request = LeaseRequest { before_waiting: Some(&refuse), ..second.budgets.request() };
            let outcome = request.run(|lease| second.job(arena(8), lease, || ()));
            assert_eq!(outcome.unwrap_err().to_string(), "it can never fit");
        };
        let other = spawn_runs(&[&pool], arena(1));
        first.budgets.request().run(|lease| first.job(arena(4), lease, ask)).unwrap();
        join_all([other]);
    });
}

#[test]
fn an_exclusive_job_is_called_once_and_overlaps_no_other() {
    check(|| {
        let (pool, needs) = (pool(), Needs { input: 1, arena: 1, later: 8 });
        let others = [spawn_runs(&[&pool], arena(4)), spawn_runs(&[&pool], needs)];
        let (session, mut calls) = (Session::new(&[&pool]), 0);
        let job = |lease: &mut Lease<'_>| {
            calls += 1;
            session.job(needs, lease, || assert_eq!(pool.budget().queue.state().running, 0))
        };
        LeaseRequest { is_exclusive: true, ..session.budgets.request() }.run(job).unwrap();
        assert_eq!(calls, 1);
        join_all(others);
    });
}
