//! Linear scan with a best-fit free list: buffers are placed in the order in which they start. It leaves more gaps than
//! the greedy search does, but its cost does not depend on how many buffers are live together.

use std::collections::{BTreeMap, BTreeSet};

use super::liveness::{Event, Lifetime};

/// The offset of each buffer, in the order of the lifetimes.
pub(super) fn place(lifetimes: &[Lifetime], events: &[Event]) -> Vec<usize> {
    let (mut free, mut offsets) = (FreeList::default(), vec![0; lifetimes.len()]);
    for &event in events {
        match event {
            Event::Start(buffer) => offsets[buffer] = free.take(lifetimes[buffer].bytes),
            Event::End(buffer) => free.give_back(offsets[buffer], lifetimes[buffer].bytes),
        }
    }
    offsets
}

/// The gaps between the live buffers.
#[derive(Default)]
struct FreeList {
    /// The size of each gap, by its start.
    by_start: BTreeMap<usize, usize>,
    /// The size and the start of each gap, smallest first.
    by_size: BTreeSet<(usize, usize)>,
    /// The end of the highest live buffer.
    end: usize,
}

impl FreeList {
    /// Allocates from the smallest gap that fits, or else at the end, and returns the offset.
    fn take(&mut self, bytes: usize) -> usize {
        let Some(&(size, start)) = self.by_size.range((bytes, 0)..).next() else {
            self.end += bytes;
            return self.end - bytes;
        };
        self.remove(start);
        self.insert(start + bytes, size - bytes);
        start
    }

    /// Frees a range, and coalesces it with the gaps on either side.
    fn give_back(&mut self, mut start: usize, bytes: usize) {
        let end = start + bytes + self.remove(start + bytes);
        if let Some((&before, _)) = self.by_start.range(..start).next_back().filter(|&(gap, size)| gap + size == start)
        {
            start -= self.remove(before);
        }
        if end == self.end { self.end = start } else { self.insert(start, end - start) }
    }

    fn insert(&mut self, start: usize, size: usize) {
        if size > 0 {
            self.by_start.insert(start, size);
            self.by_size.insert((size, start));
        }
    }

    /// Removes the gap at `start`, if there is one, and returns its size.
    fn remove(&mut self, start: usize) -> usize {
        self.by_start.remove(&start).inspect(|&size| _ = self.by_size.remove(&(size, start))).unwrap_or(0)
    }
}
