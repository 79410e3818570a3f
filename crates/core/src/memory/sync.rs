//! The locks and atomics of budgets, leases and pools. In this crate's unit tests they are those of the `shuttle` model
//! checker, which then decides how the threads interleave.

use std::sync::PoisonError;
#[cfg(not(test))]
pub(super) use std::sync::{Condvar, Mutex, MutexGuard, atomic};

#[cfg(test)]
pub(super) use shuttle::sync::{Condvar, Mutex, MutexGuard, atomic};

/// Locks `mutex` even if a thread panicked while holding it, as [`crate::lock`] does.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
