//! The thread pool. Its jobs must be `Sync`, so kernels reach it through `Context::parallel_for`.

mod board;
mod pool;
mod sync;

pub use board::even_part;
pub use pool::ThreadPool;

/// The processors that this process may use, given its affinity and its cgroup's quota.
pub fn default_thread_count() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::Barrier;
    use std::sync::atomic::Ordering::{Relaxed, SeqCst};
    use std::sync::atomic::{AtomicBool, AtomicUsize};
    use std::thread;

    use super::*;

    #[test]
    fn every_task_runs_once_even_when_callers_compete() {
        let threads = ThreadPool::new(11);
        let post_jobs = || {
            for tasks in 0..300 {
                let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                let busy: Vec<_> = (0..1 + tasks % 11).map(|_| AtomicBool::new(false)).collect();
                threads.run(tasks, busy.len(), &|task, thread| {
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
    fn parked_workers_wake_for_the_next_job() {
        let threads = ThreadPool::new(20);
        for _ in 0..2 {
            let all = Barrier::new(20);
            threads.run(20, 20, &|_, _| _ = all.wait());
            while !threads.shared().unwrap().workers.iter().all(|worker| worker.0.is_parked.load(SeqCst)) {
                thread::yield_now();
            }
        }
    }

    #[test]
    fn two_jobs_have_workers_at_the_same_time() {
        let (threads, all, has_started) = (ThreadPool::new(7), Barrier::new(8), Barrier::new(2));
        // The second job is posted while the first is open, and neither ends unless both have three workers.
        let first = |_, thread| {
            if thread == 0 {
                has_started.wait();
            }
            all.wait();
        };
        thread::scope(|scope| {
            scope.spawn(|| threads.run(4, 4, &first));
            has_started.wait();
            threads.run(4, 4, &|_, _| _ = all.wait());
        });
    }

    #[test]
    fn a_task_may_post_a_job() {
        let (threads, runs) = (ThreadPool::new(3), AtomicUsize::new(0));
        threads.run(9, 3, &|_, _| threads.run(5, 3, &|_, _| _ = runs.fetch_add(1, Relaxed)));
        assert_eq!(runs.into_inner(), 45);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_goes_on() {
        let threads = ThreadPool::new(2);
        assert!(catch_unwind(AssertUnwindSafe(|| threads.run(8, 2, &|task, _| assert_ne!(task, 6)))).is_err());
        let sum = AtomicUsize::new(0);
        threads.run(8, 2, &|task, _| _ = sum.fetch_add(task, Relaxed));
        assert_eq!(sum.into_inner(), 28);
    }
}
