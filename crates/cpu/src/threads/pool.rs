//! A work-stealing pool that spins briefly, then parks, and allocates nothing per job.
//!
//! `tests/thread_pool.rs` compiles this file against a model checker, so its synchronisation must all come from
//! `super::sync`.

#![allow(unsafe_code)]

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, TryLockError};
use std::time::Duration;

use tenstow_core::sys::Pages;

use super::sync::thread::{self, Thread};
use super::sync::{AtomicBool, AtomicPtr, AtomicUsize, Instant, Mutex, spin_until};

/// Address space for a thread's stacks, with plenty to spare.
const ROOM_FOR_A_THREAD: usize = 8 << 20;
/// How long a worker waits for the next job before it parks. It bridges the serial steps within a run.
const SPIN: Duration = Duration::from_micros(500);
/// The work, in rough cycles, below which a task costs more to hand over than to do.
const MIN_TASK_CYCLES: usize = 10_000;
/// The most tasks for each thread. Having several lets others help a thread that falls behind.
const TASKS_PER_THREAD: usize = 16;

/// The function of a job, which takes the number of a task and that of the thread.
type Job<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// The range of tasks that one thread starts with. Other threads steal from it once theirs are done.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Queue {
    next: AtomicUsize,
    end: AtomicUsize,
    pub(super) parked: AtomicBool,
}

/// What the thread that posts a job shares with the workers.
#[derive(Default)]
pub(super) struct JobState {
    /// The open job, or null.
    job: AtomicPtr<Job<'static>>,
    /// The workers that may be using `job`. Each counts itself in before it reads the pointer.
    pub(super) inside: AtomicUsize,
    /// A count that changes with each job and when the pool closes. Idle workers wait for it to change.
    jobs_posted: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
    pub(super) queues: Vec<Queue>,
}

/// The threads of a pool, other than the caller's.
pub(super) struct Workers {
    pub(super) state: Arc<JobState>,
    threads: Vec<Thread>,
    /// The process that started the threads.
    process: u32,
}

/// A fixed number of threads, the caller's included. The others start with the first job that needs them.
pub struct ThreadPool {
    count: usize,
    pub(super) workers: Mutex<Option<Workers>>,
}

impl ThreadPool {
    pub fn new(count: usize) -> Self {
        Self { count: count.max(1), workers: Mutex::new(None) }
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
    /// different values of `thread`, all below [`ThreadPool::count`].
    pub fn run(&self, tasks: usize, job: Job<'_>) {
        let alone = || (0..tasks).for_each(|task| job(task, 0));
        if tasks < 2 || self.count < 2 {
            return alone();
        }
        let mut workers = match self.workers.try_lock() {
            Ok(workers) => workers,
            Err(TryLockError::Poisoned(workers)) => workers.into_inner(),
            // Another session has the workers. Waiting for them would leave this thread's processor idle.
            Err(TryLockError::WouldBlock) => return alone(),
        };
        // Threads do not survive a fork.
        workers.take_if(|workers| workers.process != std::process::id());
        workers.get_or_insert_with(|| Workers::start(self.count)).run(tasks, job);
    }
}

/// Part `index` of `0..items`, cut into `parts` whose lengths differ by at most one.
pub fn even_part(items: usize, index: usize, parts: usize) -> Range<usize> {
    // A small kernel has one part, and would spend longer on the divisions than on its work.
    if parts == 1 {
        return 0..items;
    }
    let start = |index: usize| index * (items / parts) + index * (items % parts) / parts;
    start(index)..start(index + 1)
}

impl Workers {
    fn start(count: usize) -> Self {
        let state =
            Arc::new(JobState { queues: (0..count).map(|_| Queue::default()).collect(), ..JobState::default() });
        // If the system refuses a thread, the others take its tasks.
        let spawn = |index| {
            // A thread that starts but finds no room for its signal stack would abort the process.
            drop(Pages::map(ROOM_FOR_A_THREAD).ok()?);
            let state = Arc::clone(&state);
            let handle = thread::Builder::new().name(format!("tenstow-{index}")).spawn(move || state.serve(index));
            Some(handle.ok()?.thread().clone())
        };
        let threads = (1..count).map_while(spawn).collect();
        Self { state, threads, process: std::process::id() }
    }

    fn run(&self, tasks: usize, job: Job<'_>) {
        let state = &*self.state;
        for (index, queue) in state.queues.iter().enumerate() {
            let part = even_part(tasks, index, state.queues.len());
            queue.next.store(part.start, Relaxed);
            queue.end.store(part.end, Relaxed);
        }
        state.job.store(std::ptr::from_ref(&job).cast_mut().cast(), SeqCst);
        state.jobs_posted.fetch_add(1, SeqCst);
        for (worker, queue) in self.threads.iter().zip(&state.queues[1..]).take(tasks) {
            if queue.parked.load(SeqCst) {
                worker.unpark();
            }
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| state.drain(job, 0)));

        // Only workers that joined are waited for, so one that has lost its processor holds nothing up.
        state.job.store(std::ptr::null_mut(), SeqCst);
        while !spin_until(|| state.inside.load(SeqCst) == 0) {
            thread::yield_now();
        }
        let worker_panicked = state.panicked.swap(false, Relaxed);
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
        assert!(!worker_panicked, "a kernel panicked on a worker thread");
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.state.closed.store(true, SeqCst);
        self.state.jobs_posted.fetch_add(1, SeqCst);
        self.threads.iter().for_each(Thread::unpark);
    }
}

impl JobState {
    /// Runs a worker until the pool closes.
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

    /// Takes part in the open job, if there is one.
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

    /// Spins, and then parks, until `jobs_posted` differs from `seen`.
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

    /// Runs tasks until none is left, starting with the thread's own queue.
    fn drain(&self, job: Job<'_>, thread: usize) {
        let (before, from_this_thread) = self.queues.split_at(thread);
        for queue in from_this_thread.iter().chain(before) {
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
