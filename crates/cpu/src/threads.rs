//! A thread pool that spins briefly, then parks, and allocates nothing per job.

#![allow(unsafe_code)]

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, TryLockError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use tenstow_core::sys::Pages;

/// Address space for a thread's stacks, with plenty to spare.
const ROOM_FOR_A_THREAD: usize = 8 << 20;
/// How long a worker waits for the next job before it parks. It bridges the serial steps within a run.
const SPIN: Duration = Duration::from_micros(500);
/// The work, in rough cycles, below which a task costs more to hand over than to do.
const MIN_TASK_CYCLES: usize = 10_000;
/// Tasks for each thread, so that a thread that falls behind can be helped.
const TASKS_PER_THREAD: usize = 16;

/// The processors that this process may use, given its affinity and its cgroup's quota.
pub fn default_thread_count() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

type Job<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// One thread's run of tasks. Others take from it once their own is empty.
#[derive(Default)]
#[repr(align(128))]
struct Queue {
    next: AtomicUsize,
    end: AtomicUsize,
    parked: AtomicBool,
}

#[derive(Default)]
struct Board {
    /// The open job, or null. Workers count themselves in `inside` before they look.
    job: AtomicPtr<Job<'static>>,
    inside: AtomicUsize,
    jobs_posted: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
    queues: Vec<Queue>,
}

struct Crew {
    board: Arc<Board>,
    workers: Vec<Thread>,
    process: u32,
}

pub struct Threads {
    count: usize,
    crew: Mutex<Option<Crew>>,
}

impl Threads {
    pub fn new(count: usize) -> Self {
        Self { count: count.max(1), crew: Mutex::new(None) }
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

    /// Calls `work(range, thread)` on ranges that cover `0..items`, where each item takes about `cycles`.
    pub fn split(&self, items: usize, cycles: usize, work: impl Fn(Range<usize>, usize) + Sync) {
        let tasks = self.tasks_for(items.saturating_mul(cycles)).min(items);
        self.run(tasks, &|task, thread| work(even_part(items, task, tasks), thread));
    }

    /// Calls `job(task, thread)` once for each task, and returns when all are done. Calls that overlap in time have
    /// different values of `thread`, all below [`Threads::count`].
    pub fn run(&self, tasks: usize, job: Job<'_>) {
        let alone = || (0..tasks).for_each(|task| job(task, 0));
        if tasks < 2 || self.count < 2 {
            return alone();
        }
        let mut crew = match self.crew.try_lock() {
            Ok(crew) => crew,
            Err(TryLockError::Poisoned(crew)) => crew.into_inner(),
            // Another session has the workers. Waiting for them would leave this thread's processor idle.
            Err(TryLockError::WouldBlock) => return alone(),
        };
        // Threads do not survive a fork.
        crew.take_if(|crew| crew.process != std::process::id());
        crew.get_or_insert_with(|| Crew::start(self.count)).run(tasks, job);
    }
}

/// Part `index` of `0..items`, cut into `parts` whose lengths differ by at most one.
pub fn even_part(items: usize, index: usize, parts: usize) -> Range<usize> {
    let start = |index: usize| index * (items / parts) + index * (items % parts) / parts;
    start(index)..start(index + 1)
}

impl Crew {
    fn start(count: usize) -> Self {
        let board = Arc::new(Board { queues: (0..count).map(|_| Queue::default()).collect(), ..Board::default() });
        // If the system refuses a thread, the others take its tasks.
        let spawn = |index| {
            // A thread that starts but finds no room for its signal stack would abort the process.
            drop(Pages::map(ROOM_FOR_A_THREAD).ok()?);
            let board = Arc::clone(&board);
            let handle = thread::Builder::new().name(format!("tenstow-{index}")).spawn(move || board.serve(index));
            Some(handle.ok()?.thread().clone())
        };
        let workers = (1..count).map_while(spawn).collect();
        Self { board, workers, process: std::process::id() }
    }

    fn run(&self, tasks: usize, job: Job<'_>) {
        let board = &*self.board;
        for (index, queue) in board.queues.iter().enumerate() {
            let part = even_part(tasks, index, board.queues.len());
            queue.next.store(part.start, Relaxed);
            queue.end.store(part.end, Relaxed);
        }
        board.job.store(std::ptr::from_ref(&job).cast_mut().cast(), SeqCst);
        board.jobs_posted.fetch_add(1, SeqCst);
        for (worker, queue) in self.workers.iter().zip(&board.queues[1..]).take(tasks) {
            if queue.parked.load(SeqCst) {
                worker.unpark();
            }
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| board.drain(job, 0)));

        // Only workers that joined are waited for, so one that has lost its processor holds nothing up.
        board.job.store(std::ptr::null_mut(), SeqCst);
        while !spin_until(|| board.inside.load(SeqCst) == 0) {
            thread::yield_now();
        }
        let worker_panicked = board.panicked.swap(false, Relaxed);
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
        assert!(!worker_panicked, "a kernel panicked on a worker thread");
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.board.closed.store(true, SeqCst);
        self.board.jobs_posted.fetch_add(1, SeqCst);
        self.workers.iter().for_each(Thread::unpark);
    }
}

impl Board {
    fn serve(&self, thread: usize) {
        loop {
            let seen = self.jobs_posted.load(SeqCst);
            if self.closed.load(SeqCst) {
                return;
            }
            self.help(thread);
            self.await_job(seen, thread);
        }
    }

    fn help(&self, thread: usize) {
        self.inside.fetch_add(1, SeqCst);
        // SAFETY: the poster withdraws the pointer and then waits for `inside` to reach zero. All four operations are
        // sequentially consistent, so a worker that sees the pointer is waited for, and the job outlives this use.
        if let Some(job) = unsafe { self.job.load(SeqCst).as_ref() }
            && catch_unwind(AssertUnwindSafe(|| self.drain(*job, thread))).is_err()
        {
            self.panicked.store(true, Relaxed);
        }
        self.inside.fetch_sub(1, SeqCst);
    }

    fn await_job(&self, seen: usize, thread: usize) {
        let posted = || self.jobs_posted.load(SeqCst) != seen;
        let start = Instant::now();
        while !spin_until(posted) {
            if start.elapsed() > SPIN {
                self.queues[thread].parked.store(true, SeqCst);
                while !posted() {
                    thread::park();
                }
                self.queues[thread].parked.store(false, SeqCst);
            }
        }
    }

    fn drain(&self, job: Job<'_>, thread: usize) {
        let (before, from_own) = self.queues.split_at(thread);
        for queue in from_own.iter().chain(before) {
            let end = queue.end.load(Relaxed);
            while queue.next.load(Relaxed) < end {
                let task = queue.next.fetch_add(1, Relaxed);
                if task < end {
                    job(task, thread);
                }
            }
        }
    }
}

/// Spins for a few microseconds at most, and says whether `done` came true.
fn spin_until(done: impl Fn() -> bool) -> bool {
    (0..200).any(|_| {
        std::hint::spin_loop();
        done()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_even_when_callers_compete() {
        let threads = Threads::new(3);
        let post_jobs = || {
            for tasks in 0..300 {
                let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                let busy: [AtomicBool; 3] = Default::default();
                threads.run(tasks, &|task, thread| {
                    assert!(!busy[thread].swap(true, SeqCst));
                    runs[task].fetch_add(1, Relaxed);
                    busy[thread].store(false, SeqCst);
                });
                assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
            }
        };
        thread::scope(|scope| {
            scope.spawn(post_jobs);
            post_jobs();
        });
    }

    #[test]
    fn a_parked_worker_wakes_for_the_next_job() {
        let threads = Threads::new(2);
        for _ in 0..2 {
            let both = std::sync::Barrier::new(2);
            threads.run(2, &|_, _| _ = both.wait());
            let crew = threads.crew.lock().unwrap();
            while !crew.as_ref().unwrap().board.queues[1].parked.load(SeqCst) {
                thread::yield_now();
            }
            assert_eq!(crew.as_ref().unwrap().board.inside.load(SeqCst), 0);
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_goes_on() {
        let threads = Threads::new(2);
        assert!(catch_unwind(AssertUnwindSafe(|| threads.run(8, &|task, _| assert_ne!(task, 6)))).is_err());
        let sum = AtomicUsize::new(0);
        threads.run(8, &|task, _| _ = sum.fetch_add(task, Relaxed));
        assert_eq!(sum.into_inner(), 28);
    }
}
