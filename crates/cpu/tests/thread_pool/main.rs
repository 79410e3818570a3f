//! Runs the thread pool's own source under the model checker `loom`, which tries every schedule up to a number of
//! preemptions, in a fixed order.
//!
//! Besides the assertions, `loom` fails a test if threads deadlock, or if two accesses to one of its cells, one of them
//! a write, are not ordered. Every test ends by dropping the pool, so a worker that then stayed parked would fail it
//! too. A failure tends to abort the process, so run the test with `--nocapture` to see why.

#[allow(dead_code)]
#[path = "../../src/threads/pool.rs"]
mod pool;
mod sync;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use loom::cell::Cell;
use pool::ThreadPool;
use sync::Signal;

/// Runs `test` under every schedule with at most so many preemptions.
fn check(preemptions: usize, test: fn()) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || sync::spawn(test).join().unwrap());
}

/// Memory that the caller and the tasks of a job use without synchronising, as kernels do.
struct Operands {
    is_live: Cell<bool>,
    runs_of_task: Vec<Cell<usize>>,
    scratch_of_thread: Vec<Cell<usize>>,
}

#[allow(unsafe_code)]
// SAFETY: the model's threads never run at the same time, and it reports each access that could have raced.
unsafe impl Sync for Operands {}

impl Operands {
    fn new(pool: &ThreadPool, tasks: usize) -> Self {
        let zeros = |count| (0..count).map(|_| Cell::new(0)).collect();
        Self { is_live: Cell::new(true), runs_of_task: zeros(tasks), scratch_of_thread: zeros(pool.count()) }
    }

    fn work(&self, task: usize, thread: usize) {
        assert!(self.is_live.get(), "a task ran after its caller had returned");
        self.scratch_of_thread[thread].set(task);
        self.runs_of_task[task].set(self.runs_of_task[task].get() + 1);
    }

    /// Takes the memory back, as a caller does once its job has returned, and gives the number of runs of each task.
    fn finish(&self) -> Vec<usize> {
        self.is_live.set(false);
        self.runs_of_task.iter().map(Cell::get).collect()
    }
}

/// Runs a job, and checks that each task ran once.
fn run_job(pool: &ThreadPool, tasks: usize) {
    let operands = Operands::new(pool, tasks);
    pool.run(tasks, &|task, thread| operands.work(task, thread));
    assert_eq!(operands.finish(), vec![1; tasks]);
}

/// Runs a job whose two tasks wait for each other, so that it ends only if a worker joins in.
fn run_job_on_two_threads(pool: &ThreadPool, then: impl Fn(usize, usize) + Sync) {
    let has_started = [Signal::default(), Signal::default()];
    pool.run(2, &|task, thread| {
        has_started[task].raise();
        has_started[1 - task].wait();
        then(task, thread);
    });
}

#[test]
fn each_task_runs_once_and_only_until_its_caller_returns() {
    check(2, || {
        let pool = ThreadPool::new(2);
        run_job(&pool, 3);
        run_job(&pool, 2);
    });
}

#[test]
fn two_workers_share_a_job() {
    check(1, || run_job(&ThreadPool::new(3), 3));
}

#[test]
fn a_worker_wakes_for_every_job() {
    check(2, || {
        let pool = ThreadPool::new(2);
        (0..2).for_each(|_| run_job_on_two_threads(&pool, |_, _| {}));
    });
}

#[test]
fn two_callers_each_get_their_own_job_done() {
    check(2, || {
        let pool = Arc::new(ThreadPool::new(2));
        let other_pool = Arc::clone(&pool);
        let other = sync::spawn(move || run_job(&other_pool, 2));
        run_job(&pool, 2);
        other.join().unwrap();
    });
}

/// Has the task on one thread panic, and checks that the caller gets the panic only after the other task has ended.
fn panic_on(panicking_thread: usize) {
    let pool = ThreadPool::new(2);
    let operands = Operands::new(&pool, 2);
    let job = |task, thread| match thread == panicking_thread {
        // Unlike `panic!`, this prints nothing.
        true => resume_unwind(Box::new(())),
        false => operands.work(task, thread),
    };
    assert!(catch_unwind(AssertUnwindSafe(|| run_job_on_two_threads(&pool, job))).is_err());
    assert_eq!(operands.finish().iter().sum::<usize>(), 1);
    run_job(&pool, 2);
}

#[test]
fn a_panic_of_the_caller_waits_for_the_workers_and_the_pool_goes_on() {
    check(2, || panic_on(0));
}

#[test]
fn a_panic_of_a_worker_reaches_the_caller_and_the_pool_goes_on() {
    check(2, || panic_on(1));
}

#[test]
fn dropping_the_pool_ends_its_worker_whatever_that_is_doing() {
    check(3, || ThreadPool::new(2).run(2, &|_, _| {}));
}
