//! Holds a fork back until no other thread is inside Tenstow, since the child would inherit that thread's locks for ever.
//!
//! Only a thread that has the interpreter's lock takes a ticket or begins a fork, so the two cannot cross. There is no
//! mutex here, which a fork could catch while it is held.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use pyo3::prelude::*;

static INSIDE: AtomicUsize = AtomicUsize::new(0);
static FORKING: AtomicUsize = AtomicUsize::new(0);

fn pause(py: Python<'_>) {
    py.detach(|| std::thread::sleep(Duration::from_micros(500)));
}

pub struct Ticket(());

impl Ticket {
    pub fn take(py: Python<'_>) -> Self {
        while FORKING.load(SeqCst) > 0 {
            pause(py);
        }
        INSIDE.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        INSIDE.fetch_sub(1, SeqCst);
    }
}

#[pyfunction]
pub fn before_fork(py: Python<'_>) {
    FORKING.fetch_add(1, SeqCst);
    while INSIDE.load(SeqCst) > 0 {
        pause(py);
    }
}

#[pyfunction]
pub fn after_fork_in_parent() {
    // The hooks may have been registered while another thread was half way through a fork.
    let _ = FORKING.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
}

#[pyfunction]
pub fn after_fork_in_child() {
    FORKING.store(0, SeqCst);
}
