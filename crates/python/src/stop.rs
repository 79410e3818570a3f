//! The flag behind `RunOptions.terminate`, with which Ctrl-C also stops a decoder.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};

use pyo3::prelude::*;
use tenstow::{CancelHandle, Result};
use tenstow_core::{ensure, lock};

#[pyclass(frozen)]
#[derive(Default)]
pub struct Stop {
    is_set: AtomicBool,
    runs: Mutex<Vec<Weak<CancelHandle>>>,
}

impl Stop {
    /// Lets the flag cancel `handle` for as long as the result lives.
    pub fn watch(&self, handle: CancelHandle) -> Result<Arc<CancelHandle>> {
        let (handle, mut runs) = (Arc::new(handle), lock(&self.runs));
        ensure!(!self.is_set.load(SeqCst), Cancelled, "the run was cancelled");
        runs.retain(|run| run.strong_count() > 0);
        runs.push(Arc::downgrade(&handle));
        Ok(handle)
    }

    /// Ends the watch. No cancellation can then reach the session's next run.
    pub fn release(&self, handle: Arc<CancelHandle>) {
        let _runs = lock(&self.runs);
        drop(handle);
    }

    /// Cancels the runs that are being watched, and says whether there were any.
    fn cancel_runs(&self) -> bool {
        lock(&self.runs).iter().filter_map(Weak::upgrade).inspect(|run| run.cancel()).count() > 0
    }
}

#[pymethods]
impl Stop {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    pub fn get(&self) -> bool {
        self.is_set.load(SeqCst)
    }

    pub fn set(&self, py: Python<'_>, wanted: bool) {
        self.is_set.store(wanted, SeqCst);
        // A run that is only just starting does not see a cancellation yet.
        while self.get() && self.cancel_runs() {
            crate::fork::pause(py);
        }
    }
}
