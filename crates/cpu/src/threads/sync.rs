//! The synchronisation that the pool is built on. `tests/thread_pool/sync.rs` has a model checker's version of each item.

use std::cell::Cell;
pub use std::sync::Mutex;
pub use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, fence};
pub use std::thread;
pub use std::time::Instant;

/// The seats just below each seat of a job. The model checker has too few threads for so wide a tree.
pub const FAN_OUT: usize = 8;

thread_local! {
    /// The board on which this thread last posted a job.
    pub static LAST_BOARD: Cell<usize> = const { Cell::new(0) };
}

/// Spins for a few microseconds at most, and says whether `done` came true.
pub fn spin_until(mut done: impl FnMut() -> bool) -> bool {
    done()
        || (0..200).any(|_| {
            std::hint::spin_loop();
            done()
        })
}
