//! A work-stealing pool that spins briefly, then parks, and allocates nothing per job.
//!
//! Callers post their jobs on [boards](super::board), so several can have the workers at once. Each board deals its seats
//! to the workers from another place in their ring, and a worker goes where its seat is lowest. That divides the workers
//! between the open jobs, and gives each the same tasks of one job after another.
//!
//! `tests/thread_pool` compiles this file and the board's against a model checker, so their synchronisation must all come
//! from `super::sync`.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, TryLockError};
use std::time::Duration;

use tenstow_core::sys::Pages;

use super::board::{Board, CLOSED, Job, Padded, Work, even_part};
use super::sync::thread::{self, Thread};
use super::sync::{AtomicBool, AtomicUsize, Instant, LAST_BOARD, Mutex, fence, spin_until};

/// Address space for a thread's stacks, with plenty to spare.
const ROOM_FOR_A_THREAD: usize = 8 << 20;
/// How long a worker waits for its next seat before it parks. It bridges the serial steps within a run.
const SPIN: Duration = Duration::from_micros(500);
/// How long a worker waits before it starts to offer its processor to other threads.
const SPIN_ALONE: Duration = Duration::from_micros(20);
/// The work, in rough cycles, below which a task costs more to hand over than to do.
const MIN_TASK_CYCLES: usize = 10_000;
/// The most tasks for each thread. Having several lets others help a thread that falls behind.
const TASKS_PER_THREAD: usize = 16;
/// The most jobs that have workers at one time. It is a power of two.
const MAX_BOARDS: usize = 16;

#[derive(Default)]
pub(super) struct Worker {
    /// Whoever takes this down unparks the thread.
    pub(super) is_parked: AtomicBool,
    thread: OnceLock<Thread>,
}

/// What callers share with the workers.
pub(super) struct Shared {
    /// A count that changes with each job and when the pool closes. Idle workers wait for it to change.
    jobs_posted: Padded<AtomicUsize>,
    is_closed: AtomicBool,
    /// Each board, with the worker that has its seat 1.
    boards: Vec<(Board, usize)>,
    pub(super) workers: Vec<Padded<Worker>>,
}

/// The threads of a pool, other than the callers'.
struct Workers {
    shared: Arc<Shared>,
    /// The process that started the threads.
    process: u32,
}

/// A fixed number of threads, the caller's included. The others start with the first job that needs them.
pub struct ThreadPool {
    count: usize,
    workers: Padded<Mutex<Option<Workers>>>,
}

impl ThreadPool {
    pub fn new(count: usize) -> Self {
        Self { count: count.max(1), workers: Padded(Mutex::new(None)) }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// How many tasks are worth making of work that takes about `cycles`.
    pub fn tasks_for(&self, cycles: usize) -> usize {
        let most = if self.count == 1 { 1 } else { self.count * TASKS_PER_THREAD };
        let tasks = (cycles / MIN_TASK_CYCLES).clamp(1, most);
        if tasks > self.count { tasks - tasks % self.count } else { tasks }
    }

    /// Calls `work(range, thread)` on ranges that cover `0..items`, where each item takes about `cycles`, as
    /// [`ThreadPool::run`] does.
    pub fn split(&self, items: usize, cycles: usize, threads: usize, work: impl Fn(Range<usize>, usize) + Sync) {
        let tasks = self.tasks_for(items.saturating_mul(cycles)).min(items);
        self.run(tasks, threads, &|task, thread| work(even_part(items, task, tasks), thread));
    }

    /// Calls `work(task, thread)` once for each task, and returns when all are done. Calls that overlap in time have
    /// different values of `thread`, all below `threads` and [`ThreadPool::count`].
    pub fn run(&self, tasks: usize, threads: usize, work: Work<'_>) {
        let seats = tasks.min(threads).min(self.count);
        // A caller that finds no board would leave its processor idle if it waited for one.
        if seats < 2 || !self.shared().is_some_and(|shared| shared.try_run(tasks, seats, work)) {
            (0..tasks).for_each(|task| work(task, 0));
        }
    }

    /// Starts the workers if they are not running. Gives nothing while another caller starts them.
    pub(super) fn shared(&self) -> Option<Arc<Shared>> {
        let (process, mut guard) = (std::process::id(), None);
        // After a fork the lock may be held for ever.
        spin_until(|| {
            guard = match self.workers.0.try_lock() {
                Ok(workers) => Some(workers),
                Err(TryLockError::Poisoned(workers)) => Some(workers.into_inner()),
                Err(TryLockError::WouldBlock) => None,
            };
            guard.is_some()
        });
        let mut workers = guard?;
        // Threads do not survive a fork.
        workers.take_if(|workers| workers.process != process);
        Some(Arc::clone(&workers.get_or_insert_with(|| Workers::start(self.count, process)).shared))
    }
}

impl Workers {
    fn start(count: usize, process: u32) -> Self {
        // The boards start at 0, 1/2, 1/4, 3/4 and so on of the ring, so that the first few are far apart.
        let first_worker =
            |board: usize| (board.reverse_bits() >> (usize::BITS - MAX_BOARDS.ilog2())) * (count - 1) / MAX_BOARDS;
        let shared = Arc::new(Shared {
            jobs_posted: Padded::default(),
            is_closed: AtomicBool::default(),
            boards: (0..count.min(MAX_BOARDS)).map(|board| (Board::new(count), first_worker(board))).collect(),
            workers: (1..count).map(|_| Padded::default()).collect(),
        });
        // If the system refuses a thread, the others take its tasks.
        shared.workers.iter().enumerate().try_for_each(|(index, Padded(worker))| {
            // A thread that starts but finds no room for its signal stack would abort the process.
            drop(Pages::map(ROOM_FOR_A_THREAD).ok()?);
            let shared = Arc::clone(&shared);
            let handle =
                thread::Builder::new().name(format!("tenstow-{}", index + 1)).spawn(move || shared.serve(index));
            worker.thread.set(handle.ok()?.thread().clone()).ok()
        });
        Self { shared, process }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, SeqCst);
        self.shared.jobs_posted.0.fetch_add(1, SeqCst);
        self.shared.workers.iter().for_each(|worker| worker.0.wake());
    }
}

impl Worker {
    fn wake(&self) {
        if self.is_parked.load(SeqCst) && self.is_parked.swap(false, SeqCst) {
            self.thread.get().inspect(|thread| thread.unpark());
        }
    }
}

impl Shared {
    /// Runs a job on a free board, and says whether there was one. A caller keeps to its board, and so to its workers.
    fn try_run(&self, tasks: usize, seats: usize, work: Work<'_>) -> bool {
        let (last, count) = (LAST_BOARD.with(std::cell::Cell::get), self.boards.len());
        let others = (0..count).filter(|&index| index != last);
        Some(last).filter(|&last| last < count).into_iter().chain(others).any(|index| {
            let (board, first_worker) = &self.boards[index];
            board.try_run(tasks, seats, work, |job| {
                self.jobs_posted.0.fetch_add(1, SeqCst);
                self.wake_children(job, *first_worker, 0);
                LAST_BOARD.with(|last| last.set(index));
            })
        })
    }

    /// Wakes the workers of the seats just below `seat`, each of which wakes those below its own.
    fn wake_children(&self, job: Job<'_>, first_worker: usize, seat: usize) {
        job.children(seat).for_each(|child| self.workers[(first_worker + child - 1) % self.workers.len()].0.wake());
    }

    /// The open job in which a worker has the lowest seat, with its board and that seat. `drained` has the ticket of the last
    /// job on each board that had nothing left for the worker.
    fn choose(&self, worker: usize, drained: &[u64]) -> Option<(usize, Job<'_>, usize)> {
        let seated = self.boards.iter().enumerate().filter_map(|(index, (board, first_worker))| {
            let job = board.job().filter(|job| job.ticket != drained[index])?;
            let seat = 1 + (worker + self.workers.len() - first_worker) % self.workers.len();
            // Those below it are needed even where the worker itself does not go.
            if !job.children(seat).is_empty() {
                // A child that has missed the job is then seen to be parked.
                fence(SeqCst);
                self.wake_children(job, *first_worker, seat);
            }
            (seat < job.seats).then_some((index, job, seat))
        });
        seated.min_by_key(|&(.., seat)| seat)
    }

    /// Runs a worker until the pool closes.
    fn serve(&self, worker: usize) {
        let (mut drained, mut idle_since) = ([CLOSED; MAX_BOARDS], Instant::now());
        loop {
            let seen = self.jobs_posted.0.load(SeqCst);
            let has_news = || self.jobs_posted.0.load(SeqCst) != seen;
            if self.is_closed.load(SeqCst) {
                return;
            }
            if let Some((board, job, seat)) = self.choose(worker, &drained) {
                if job.help(seat, has_news) {
                    drained[board] = job.ticket;
                }
                idle_since = Instant::now();
            } else if !await_news(&idle_since, has_news) {
                let is_parked = &self.workers[worker].0.is_parked;
                is_parked.store(true, SeqCst);
                // Whoever opens a job or closes the pool from here on is followed by someone who sees the flag.
                if self.is_closed.load(SeqCst) || self.choose(worker, &drained).is_some() {
                    is_parked.store(false, SeqCst);
                }
                while is_parked.load(SeqCst) {
                    thread::park();
                }
                idle_since = Instant::now();
            }
        }
    }
}

/// Spins until there is news, and says whether that came before the worker had been idle for too long.
fn await_news(idle_since: &Instant, has_news: impl Fn() -> bool) -> bool {
    loop {
        match idle_since.elapsed() {
            idle if idle > SPIN => return false,
            _ if spin_until(&has_news) => return true,
            idle if idle > SPIN_ALONE => thread::yield_now(),
            _ => {}
        }
    }
}
