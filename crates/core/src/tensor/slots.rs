//! The numbered slots that hold a tensor's copies.

use std::sync::OnceLock;

/// A list of slots, each of which can be filled through a shared reference. Most tensors have one copy, so the first
/// slot lies in the list itself and the others are allocated as they are needed.
pub(super) struct Slots<T> {
    first: OnceLock<T>,
    rest: OnceLock<Box<Self>>,
}

impl<T> Default for Slots<T> {
    #[inline]
    fn default() -> Self {
        Self { first: OnceLock::new(), rest: OnceLock::new() }
    }
}

impl<T> Slots<T> {
    /// What the slot at `index` holds.
    #[inline]
    pub fn get(&self, index: usize) -> Option<&T> {
        (0..index).try_fold(self, |slots, _| slots.rest.get().map(|rest| &**rest))?.first.get()
    }

    /// What the slot at `index` holds.
    #[inline]
    pub fn get_mut(&mut self, index: usize) -> Option<&mut T> {
        (0..index).try_fold(self, |slots, _| slots.rest.get_mut().map(|rest| &mut **rest))?.first.get_mut()
    }

    /// What each full slot holds, with its index.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (usize, &T)> {
        let all = std::iter::successors(Some(self), |slots| slots.rest.get().map(|rest| &**rest));
        all.enumerate().filter_map(|(index, slots)| Some((index, slots.first.get()?)))
    }

    /// Fills the slot at `index`, which is empty.
    #[inline]
    pub fn fill(&self, index: usize, value: T) -> &T {
        let slot = &(0..index).fold(self, |slots, _| slots.rest.get_or_init(Box::default)).first;
        // `OnceLock` is optimised for size here, and would copy a closure that owned the value twice, byte by byte.
        let mut value = Some(value);
        slot.get_or_init(|| value.take().expect("a slot is filled once"))
    }

    /// Empties each slot for which `keeps` does not hold, given its index.
    #[inline]
    pub fn retain(&mut self, mut keeps: impl FnMut(usize, &T) -> bool) {
        let (mut index, mut next) = (0, Some(self));
        while let Some(Self { first, rest }) = next {
            if first.get().is_some_and(|value| !keeps(index, value)) {
                *first = OnceLock::new();
            }
            (index, next) = (index + 1, rest.get_mut().map(|rest| &mut **rest));
        }
    }
}
