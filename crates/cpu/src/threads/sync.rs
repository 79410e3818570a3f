//! The synchronisation that the pool is built on. `tests/thread_pool/sync.rs` has a model checker's version of each item.

pub use std::sync::Mutex;
pub use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
pub use std::thread;
pub use std::time::Instant;

/// Spins for a few microseconds at most, and says whether `done` came true.
pub fn spin_until(done: impl Fn() -> bool) -> bool {
    (0..200).any(|_| {
        std::hint::spin_loop();
        done()
    })
}
