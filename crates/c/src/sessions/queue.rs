//! The jobs of `RunAsync`, which a few threads take in their order. The threads end when no job is left.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use ort_sys::OrtErrorCode;

use crate::status::{Result, Status};
use crate::values::lock;

/// One run has all the device's threads, so more at once would only take more arenas. These few let short runs pass a long one.
const WORKERS: usize = 4;

#[derive(Default)]
pub struct Queue(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    workers: usize,
}

impl Queue {
    /// Has another thread call `job`, unless this fails.
    pub fn push(&self, job: impl FnOnce() + Send + 'static) -> Result {
        let (shared, mut state) = (Arc::clone(&self.0), lock(&self.0));
        if state.workers < WORKERS {
            let started = std::thread::Builder::new().name("tenstow-run".into()).spawn(move || work(&shared));
            let refusal = |cause| Status::new(OrtErrorCode::ORT_FAIL, format_args!("cannot start a thread: {cause}"));
            started.map_err(refusal)?;
            state.workers += 1;
        }
        state.jobs.push_back(Box::new(job));
        Ok(())
    }
}

fn work(shared: &Mutex<State>) {
    loop {
        let mut state = lock(shared);
        let Some(job) = state.jobs.pop_front() else {
            state.workers -= 1;
            return;
        };
        drop(state);
        job();
    }
}
