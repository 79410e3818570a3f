//! The operations that a device has compiled, each with a session that is ready to run it.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError};

use tenstow_core::{DType, Layout};
use tenstow_vm::{Module, Session};

/// How many operations a [`Cache`] holds.
const CAPACITY: usize = 512;
/// How many inputs they may have between them. Each takes about 2 KiB, and a concatenation can have any number.
const MAX_INPUTS: usize = 8 * CAPACITY;

/// All that a compiled operation depends on.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub name: &'static str,
    /// The settings, and the type, shape and strides of each argument.
    words: Vec<u64>,
}

impl Key {
    /// Empties the key for a call of the operation `name`.
    #[inline]
    pub fn start(&mut self, name: &'static str) {
        self.name = name;
        self.words.clear();
    }

    #[inline]
    pub fn add_list(&mut self, words: impl ExactSizeIterator<Item = u64>) {
        self.words.push(words.len() as u64);
        self.words.extend(words);
    }

    /// Adds an input, and the shape and strides of any view of it.
    #[inline]
    pub fn add_tensor(&mut self, dtype: DType, shape: &[usize], view: Option<&Layout>) {
        self.words.push(2 * dtype as u64 + u64::from(view.is_some()));
        self.add_list(shape.iter().map(|&size| size as u64));
        if let Some(Layout { shape, strides, .. }) = view {
            self.add_list(shape.iter().map(|&size| size as u64));
            self.words.extend(strides.iter().map(|&stride| stride as u64));
        }
    }
}

/// A compiled operation. Between calls it holds no memory of the device.
pub(super) struct Entry {
    pub module: Arc<Module>,
    pub session: Session,
}

impl Entry {
    fn inputs(&self) -> usize {
        self.module.executable().inputs.len()
    }
}

/// Compiled operations, which one call at a time uses.
pub(super) struct Cache {
    /// The key of the present call. It is kept so that making one allocates nothing.
    pub key: Key,
    entries: HashMap<Key, Box<Entry>, foldhash::fast::FixedState>,
    /// The number of inputs of all the entries.
    inputs: usize,
    random: fastrand::Rng,
}

impl Default for Cache {
    fn default() -> Self {
        Self { key: Key::default(), entries: HashMap::default(), inputs: 0, random: fastrand::Rng::with_seed(0) }
    }
}

impl Cache {
    /// The entry for the present key.
    pub fn get(&mut self) -> Option<&mut Entry> {
        self.entries.get_mut(&self.key).map(|entry| &mut **entry)
    }

    /// Adds the entry for the present key.
    pub fn insert(&mut self, entry: Entry) -> &mut Entry {
        self.inputs += entry.inputs();
        while self.entries.len() >= CAPACITY || self.inputs > MAX_INPUTS && !self.entries.is_empty() {
            // Were the least recently used to go, a loop over a few more operations than fit would never find one.
            let victim = self.entries.keys().nth(self.random.usize(..self.entries.len())).cloned();
            self.inputs -= victim.and_then(|key| self.entries.remove(&key)).map_or(0, |entry| entry.inputs());
        }
        self.entries.entry(self.key.clone()).or_insert(Box::new(entry))
    }
}

/// A device's caches: a list of as many as calls have ever overlapped, so that no call waits for another.
#[derive(Default)]
pub(crate) struct Caches {
    first: Mutex<Cache>,
    rest: OnceLock<Box<Caches>>,
}

impl Caches {
    /// A cache that no other call is using.
    pub(super) fn take(&self) -> MutexGuard<'_, Cache> {
        thread_local! {
            /// The position of the cache that the thread used last, which is the likeliest to have its operations.
            static LAST: Cell<usize> = const { Cell::new(0) };
        }
        if let Some(cache) = self.all().nth(LAST.get()).and_then(Self::try_first) {
            return cache;
        }
        let (mut position, mut caches) = (0, self);
        loop {
            if let Some(cache) = caches.try_first() {
                LAST.set(position);
                return cache;
            }
            (position, caches) = (position + 1, caches.rest.get_or_init(Box::default));
        }
    }

    /// Empties the caches that are not in use.
    pub fn clear(&self) {
        self.all().filter_map(Self::try_first).for_each(|mut cache| *cache = Cache::default());
    }

    fn all(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |caches| caches.rest.get().map(|rest| &**rest))
    }

    fn try_first(&self) -> Option<MutexGuard<'_, Cache>> {
        match self.first.try_lock() {
            Ok(cache) => Some(cache),
            // A session cleans up after a run that panics.
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}
