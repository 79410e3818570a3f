//! Stopping runs from another thread.

use std::fmt;
use std::sync::{Arc, Mutex};

use tenstow_core::memory::Cancellation;
use tenstow_core::{Result, ensure, lock};

/// Stops the runs of one [`Session`](crate::Session), or the feeds of one [`Decoder`](crate::Decoder).
#[derive(Clone)]
pub struct CancelHandle(pub(crate) Arc<Cancellation>);

impl fmt::Debug for CancelHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CancelHandle").field(&self.0.check().is_err()).finish()
    }
}

impl CancelHandle {
    /// Makes the run that is under way, if there is one, fail with [`Cancelled`](crate::ErrorKind::Cancelled) before its next
    /// kernel, or at once if it is waiting for memory. Later runs are not affected.
    pub fn cancel(&self) {
        self.0.cancel();
    }
}

/// Stops the runs of one request, in any number of sessions. Unlike a [`CancelHandle`] it stays set, so it cannot miss a run
/// that is only about to start.
///
/// ```
/// # use tenstow::{CancelFlag, Device, ErrorKind, Input, Model};
/// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).unwrap();
/// let mut session = Model::load("examples/digits/model.onnx", &Device::cpu())?.session()?;
/// let (inputs, flag) = ([("image", Input::from_slice(&[0f32; 64], &[1, 8, 8]))], CancelFlag::default());
/// let outcome = flag.watch(session.cancel_handle(), || {
///     flag.set(); // as another thread may at any moment
///     session.run(&inputs)
/// });
/// assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Cancelled);
/// assert!(session.run(&inputs).is_ok());
/// # Ok::<(), tenstow::Error>(())
/// ```
#[derive(Default)]
pub struct CancelFlag(Mutex<State>);

#[derive(Default)]
struct State {
    is_set: bool,
    /// The watches that the flag has not stopped yet. One that it has stopped is held until it ends.
    watched: Vec<Arc<CancelHandle>>,
}

impl CancelFlag {
    /// Calls `work`. Once the flag is set, the runs that `handle` stops fail with [`Cancelled`](crate::ErrorKind::Cancelled)
    /// until `work` returns. If it is set already, `work` is not called.
    pub fn watch<T>(&self, handle: CancelHandle, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (handle, mut state) = (Arc::new(handle), lock(&self.0));
        ensure!(!state.is_set, Cancelled, "the run was cancelled");
        state.watched.push(Arc::clone(&handle));
        drop(state);
        let _watch = Watch { flag: self, handle };
        work()
    }

    /// Sets the flag. It does not wait for the runs to end.
    pub fn set(&self) {
        let mut state = lock(&self.0);
        state.is_set = true;
        state.watched.drain(..).for_each(|handle| handle.0.hold());
    }

    /// Lets later calls of [`watch`](Self::watch) run again.
    pub fn clear(&self) {
        lock(&self.0).is_set = false;
    }

    /// Whether the flag is set.
    pub fn is_set(&self) -> bool {
        lock(&self.0).is_set
    }
}

impl fmt::Debug for CancelFlag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CancelFlag").field(&self.is_set()).finish()
    }
}

struct Watch<'a> {
    flag: &'a CancelFlag,
    handle: Arc<CancelHandle>,
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        let watched = &mut lock(&self.flag.0).watched;
        match watched.iter().position(|other| Arc::ptr_eq(other, &self.handle)) {
            Some(position) => drop(watched.swap_remove(position)),
            None => self.handle.0.release(),
        }
    }
}
