//! The items of `src/threads/sync.rs`, over `loom`.

use std::cell::{Cell, RefCell};
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};
use std::sync::{TryLockError, TryLockResult};
use std::time::Duration;

use loom::sync::atomic;
pub use loom::sync::atomic::fence;

/// Three threads then make a tree of three levels.
pub const FAN_OUT: usize = 1;

loom::thread_local! {
    pub static LAST_BOARD: Cell<usize> = Cell::new(0);
}

/// Does a write and, if it is `SeqCst`, a fence, as x86 does.
///
/// `loom` takes `SeqCst` accesses for acquire and release, under which the pool is wrong, but it knows `SeqCst` fences.
/// So the tests notice a write that is too weak, but not a `SeqCst` load that has become `Acquire`.
fn fenced<T>(ordering: Ordering, write: impl FnOnce() -> T) -> T {
    let result = write();
    if ordering == SeqCst {
        fence(SeqCst);
    }
    result
}

/// Defines an atomic type with the given writes, each of which is [`fenced`].
macro_rules! fenced_atomic {
    ($name:ident $(<$generic:ident>)?, $value:ty, $($write:ident -> $result:ty),*) => {
        pub struct $name$(<$generic>)?(atomic::$name$(<$generic>)?);

        impl$(<$generic>)? Default for $name$(<$generic>)? {
            fn default() -> Self {
                Self(Default::default())
            }
        }

        impl$(<$generic>)? $name$(<$generic>)? {
            pub fn load(&self, ordering: Ordering) -> $value {
                self.0.load(ordering)
            }

            $(pub fn $write(&self, value: $value, ordering: Ordering) -> $result {
                fenced(ordering, || self.0.$write(value, ordering))
            })*
        }
    };
}

fenced_atomic!(AtomicBool, bool, store -> (), swap -> bool);
fenced_atomic!(AtomicUsize, usize, store -> (), fetch_add -> usize);
fenced_atomic!(AtomicU64, u64, store -> ());
fenced_atomic!(AtomicPtr<T>, *mut T, store -> ());

impl AtomicU64 {
    pub fn compare_exchange(&self, old: u64, new: u64, success: Ordering, failure: Ordering) -> Result<u64, u64> {
        fenced(success, || self.0.compare_exchange(old, new, success, failure))
    }
}

/// A mutex that can be poisoned, which `loom`'s cannot.
pub struct Mutex<T> {
    is_locked: atomic::AtomicBool,
    value: std::sync::Mutex<T>,
}

pub struct MutexGuard<'a, T> {
    value: std::sync::MutexGuard<'a, T>,
    // Declared last, so that the model sees the release after the real one.
    _unlock: Unlock<'a>,
}

struct Unlock<'a>(&'a atomic::AtomicBool);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self { is_locked: atomic::AtomicBool::new(false), value: std::sync::Mutex::new(value) }
    }

    pub fn try_lock(&self) -> TryLockResult<MutexGuard<'_, T>> {
        self.is_locked.compare_exchange(false, true, Acquire, Relaxed).map_err(|_| TryLockError::WouldBlock)?;
        let guard = |value| MutexGuard { value, _unlock: Unlock(&self.is_locked) };
        self.value.lock().map(guard).map_err(|error| std::sync::PoisonError::new(guard(error.into_inner())).into())
    }
}

impl Drop for Unlock<'_> {
    fn drop(&mut self) {
        self.0.swap(false, Release);
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

/// A clock by which every spin has already lasted too long, so that workers park as early as they can.
pub struct Instant;

impl Instant {
    pub fn now() -> Self {
        Self
    }

    pub fn elapsed(&self) -> Duration {
        Duration::MAX
    }
}

/// Looks once. Further looks would add states to explore, but no behaviour.
pub fn spin_until(mut done: impl FnMut() -> bool) -> bool {
    done()
}

/// A flag that one thread waits for and then takes down.
#[derive(Default)]
pub struct Signal {
    is_raised: loom::sync::Mutex<bool>,
    raised: loom::sync::Condvar,
}

impl Signal {
    pub fn raise(&self) {
        *self.is_raised.lock().unwrap() = true;
        self.raised.notify_one();
    }

    pub fn wait(&self) {
        let mut is_raised = self.is_raised.lock().unwrap();
        while !std::mem::take(&mut *is_raised) {
            is_raised = self.raised.wait(is_raised).unwrap();
        }
    }
}

/// Threads that park on a [`Signal`]. `loom`'s own `unpark` also wakes a thread that is blocked on something else.
pub mod thread {
    use std::sync::Arc;

    pub use loom::thread::yield_now;

    use super::{RefCell, Signal};

    loom::thread_local! {
        static CURRENT: RefCell<Option<Thread>> = RefCell::new(None);
    }

    #[derive(Clone, Default)]
    pub struct Thread(Arc<Signal>);

    impl Thread {
        pub fn unpark(&self) {
            self.0.raise();
        }
    }

    pub fn park() {
        CURRENT.with(|current| current.borrow().clone()).expect("only workers park").0.wait();
    }

    pub struct Builder;

    pub struct JoinHandle(Thread);

    impl Builder {
        pub fn new() -> Self {
            Self
        }

        pub fn name(self, _: String) -> Self {
            self
        }

        pub fn spawn(self, work: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle> {
            let thread = Thread::default();
            let handle = JoinHandle(thread.clone());
            super::spawn(move || {
                CURRENT.with(|current| current.replace(Some(thread)));
                work();
            });
            Ok(handle)
        }
    }

    impl JoinHandle {
        pub fn thread(&self) -> &Thread {
            &self.0
        }
    }
}

/// Starts a thread of the model, with enough stack to unwind a panic.
pub fn spawn(work: impl FnOnce() + Send + 'static) -> loom::thread::JoinHandle<()> {
    loom::thread::Builder::new().stack_size(1 << 14).spawn(work).unwrap()
}
