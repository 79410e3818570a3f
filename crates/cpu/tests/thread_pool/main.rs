//! Runs the thread pool's own source under the model checker `loom`, which tries every schedule up to a number of
//! preemptions, in a fixed order.
//!
//! Besides the assertions, `loom` fails a test if threads deadlock, or if two accesses to one of its cells, one of them
//! a write, are not ordered. Every test ends by dropping the pool, so a worker that then stayed parked would fail it
//! too. A failure tends to abort the process, so run the test with `--nocapture` to see why.

#[path = "../../src/threads/board.rs"]
mod board;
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
fn check(preemptions: usize, test: impl Fn() + Copy + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || sync::spawn(test).join().unwrap());
}

/// Checks `test` on a pool of so many threads, which is then dropped under just one schedule.
fn check_pool(preemptions: usize, threads: usize, test: fn(&Arc<ThreadPool>)) {
    check(preemptions, move || {
        let pool = Arc::new(ThreadPool::new(threads));
        test(&pool);
        loom::stop_exploring();
    });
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
    pool.run(tasks, pool.count(), &|task, thread| operands.work(task, thread));
    assert_eq!(operands.finish(), vec![1; tasks]);
}

/// Runs a job whose two tasks wait for each other, so that it ends only if a worker joins in.
fn run_job_on_two_threads(pool: &ThreadPool, then: impl Fn(usize, usize) + Sync) {
    let has_started = [Signal::default(), Signal::default()];
    pool.run(2, 2, &|task, thread| {
        has_started[task].raise();
        has_started[1 - task].wait();
        then(task, thread);
    });
}

#[test]
fn each_task_runs_once_and_only_until_its_caller_returns() {
    check_pool(2, 2, |pool| {
        run_job(pool, 3);
        run_job(pool, 2);
    });
}

#[test]
fn two_workers_share_a_job() {
    check_pool(1, 3, |pool| run_job(pool, 3));
}

#[test]
fn a_worker_wakes_for_every_job() {
    check_pool(2, 2, |pool| (0..2).for_each(|_| run_job_on_two_threads(pool, |_, _| {})));
}

#[test]
fn a_worker_wakes_the_one_below_it() {
    check_pool(1, 3, |pool| {
        let has_started = [Signal::default(), Signal::default()];
        pool.run(3, 3, &|task, _| match has_started.get(task) {
            Some(last_task) => last_task.wait(),
            None => has_started.iter().for_each(Signal::raise),
        });
    });
}

#[test]
fn a_job_keeps_to_its_threads() {
    check_pool(1, 3, |pool| pool.run(3, 2, &|_, thread| assert!(thread < 2)));
}

#[test]
fn a_second_job_gets_a_worker_while_the_first_is_open() {
    check_pool(2, 2, |pool| {
        pool.run(2, 2, &|task, thread| {
            if (task, thread) == (0, 0) {
                run_job_on_two_threads(pool, |_, _| {});
            }
        });
    });
}

#[test]
fn two_callers_each_get_their_own_job_done() {
    check_pool(1, 2, |pool| {
        let other_pool = Arc::clone(pool);
        let other = sync::spawn(move || run_job(&other_pool, 2));
        run_job(pool, 2);
        other.join().unwrap();
    });
}

/// Has the task on one thread panic, and checks that the caller gets the panic only after the other task has ended.
fn panic_on(pool: &ThreadPool, panicking_thread: usize) {
    let operands = Operands::new(pool, 2);
    let job = |task, thread| match thread == panicking_thread {
        // Unlike `panic!`, this prints nothing.
        true => resume_unwind(Box::new(())),
        false => operands.work(task, thread),
    };
    assert!(catch_unwind(AssertUnwindSafe(|| run_job_on_two_threads(pool, job))).is_err());
    assert_eq!(operands.finish().iter().sum::<usize>(), 1);
    run_job(pool, 2);
}

#[test]
fn a_panic_of_the_caller_waits_for_the_workers_and_the_pool_goes_on() {
    check_pool(2, 2, |pool| panic_on(pool, 0));
}

#[test]
fn a_panic_of_a_worker_reaches_the_caller_and_the_pool_goes_on() {
    check_pool(2, 2, |pool| panic_on(pool, 1));
}

#[test]
fn dropping_the_pool_ends_its_worker_whatever_that_is_doing() {
    check(3, || ThreadPool::new(2).run(2, 2, &|_, _| {}));
}
