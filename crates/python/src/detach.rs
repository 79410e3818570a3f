//! Work that is done without the interpreter's lock.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use pyo3::prelude::*;
use tenstow::{CancelFlag, Result};

use crate::errors::{self, Error, OutOfMemory};
use crate::fork::Ticket;

const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// Does `work` without the interpreter's lock. A fork waits for it, and even a panic comes back as an ordinary exception.
pub fn detached<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    let ticket = Ticket::take(py);
    let outcome = py.detach(|| {
        let _ticket = ticket;
        catch_unwind(AssertUnwindSafe(work))
    });
    outcome.map_err(errors::from_panic)?.map_err(errors::raise)
}

/// Does `work` as [`detached`] does, but on a thread of its own, while this one runs Python's signal handlers. If one of
/// them raises, as that of Ctrl-C does, the flag that `work` is given is set, and the exception follows once it has ended.
pub fn interruptible<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce(&CancelFlag) -> Result<T> + Send + 'static,
) -> PyResult<T> {
    let (stop, ticket, (sender, mut receiver)) = (Arc::new(CancelFlag::default()), Ticket::take(py), mpsc::channel());
    let flag = Arc::clone(&stop);
    // The worker holds the ticket, since a handler on this thread may fork.
    let worker = move || {
        let _ticket = ticket;
        let _ = sender.send(catch_unwind(AssertUnwindSafe(|| work(&flag))));
    };
    let started = thread::Builder::new().name("tenstow-call".into()).spawn(worker);
    started.map_err(|cause| OutOfMemory::new_err(format!("cannot start a thread: {cause}")))?;

    let mut interruption = Ok(());
    loop {
        let receiver = &mut receiver;
        match py.detach(move || receiver.recv_timeout(SIGNAL_INTERVAL)) {
            Ok(outcome) => {
                return interruption.and_then(|()| outcome.map_err(errors::from_panic)?.map_err(errors::raise));
            }
            Err(RecvTimeoutError::Timeout) => {
                interruption = interruption.and_then(|()| py.check_signals().inspect_err(|_| stop.set()));
            }
            Err(RecvTimeoutError::Disconnected) => return Err(Error::new_err("a bug in Tenstow: a call was lost")),
        }
    }
}
