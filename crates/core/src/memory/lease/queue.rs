//! The first-in, first-out queue in which runs wait for the memory of one budget.

use std::collections::VecDeque;
use std::sync::PoisonError;

use crate::memory::sync::{Condvar, Mutex, MutexGuard, lock};

/// A run's number in one [`Queue`].
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Ticket(u64);

#[derive(Default)]
pub(super) struct State {
    /// The runs that have not started. Only the first may get memory.
    pub waiting: VecDeque<Ticket>,
    /// How many runs have started and not yet ended. They never wait for memory, so each of them ends.
    pub running: usize,
    /// How many runs have ever ended.
    pub ended: u64,
    issued: u64,
}

#[derive(Default)]
pub(crate) struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

impl Queue {
    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Joins the back of the queue.
    pub(super) fn join(&self) -> Ticket {
        let mut state = self.state();
        state.issued += 1;
        let ticket = Ticket(state.issued);
        state.waiting.push_back(ticket);
        ticket
    }

    /// Changes the state, and wakes the waiting runs to look at it.
    pub(super) fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state();
        change(&mut state);
        // Notifying takes a system call even if nothing waits.
        if !state.waiting.is_empty() {
            self.changed.notify_all();
        }
    }

    /// Blocks until `is_ready` holds. The caller must be in the queue, or nothing would wake it.
    pub(super) fn wait_until(&self, is_ready: impl Fn(&State) -> bool) {
        drop(self.changed.wait_while(self.state(), |state| !is_ready(state)).unwrap_or_else(PoisonError::into_inner));
    }
}
