//! The thread pool. Its jobs must be `Sync`, so kernels reach it through `Context::parallel_for`.

mod pool;
mod sync;

pub use pool::{ThreadPool, even_part};

/// The processors that this process may use, given its affinity and its cgroup's quota.
pub fn default_thread_count() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::atomic::Ordering::{Relaxed, SeqCst};
    use std::sync::atomic::{AtomicBool, AtomicUsize};
    use std::thread;

    use super::*;

    #[test]
    fn every_task_runs_once_even_when_callers_compete() {
        let threads = ThreadPool::new(3);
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
        let threads = ThreadPool::new(2);
        for _ in 0..2 {
            let both = std::sync::Barrier::new(2);
            threads.run(2, &|_, _| _ = both.wait());
            let workers = threads.workers.lock().unwrap();
            while !workers.as_ref().unwrap().state.queues[1].parked.load(SeqCst) {
                thread::yield_now();
            }
            assert_eq!(workers.as_ref().unwrap().state.inside.load(SeqCst), 0);
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_goes_on() {
        let threads = ThreadPool::new(2);
        assert!(catch_unwind(AssertUnwindSafe(|| threads.run(8, &|task, _| assert_ne!(task, 6)))).is_err());
        let sum = AtomicUsize::new(0);
        threads.run(8, &|task, _| _ = sum.fetch_add(task, Relaxed));
        assert_eq!(sum.into_inner(), 28);
    }
}
