//! The allocations that a pool keeps for reuse, with the work that earlier owners left running on them.

use std::collections::VecDeque;
use std::sync::Arc;

use tenstow_alloc::{SizeClasses, Slabs};

use crate::memory::{Access, Allocation, Event, Image, MemoryRange};

/// An allocation, with the work that is still running on its free blocks. Dropping it waits for that work.
pub(in crate::memory) struct Page {
    allocation: Allocation,
    /// Each event, with the offset of its block.
    pending: Vec<(usize, Event)>,
}

impl Page {
    /// A page of `blocks` equal blocks, each of which is usable once the allocation is.
    pub(super) fn new(allocation: Allocation, blocks: usize) -> Self {
        let offsets = (0..blocks).map(|index| allocation.range().bytes / blocks * index);
        let pending = offsets.filter_map(|offset| Some((offset, allocation.ready()?.clone()))).collect();
        Self { allocation, pending }
    }

    #[inline]
    pub(super) fn range(&self) -> MemoryRange {
        self.allocation.range()
    }

    /// Takes out the work that the next owner of the block at `offset` must let finish before it writes.
    #[inline]
    pub(super) fn inherit(&mut self, offset: usize) -> Vec<(Access, Event)> {
        if self.pending.is_empty() {
            return Vec::new();
        }
        self.pending.extract_if(.., |(of, _)| *of == offset).map(|(_, event)| (Access::Read, event)).collect()
    }

    /// Keeps the work that the owner of the block at `offset` leaves running.
    #[inline]
    pub(super) fn bequeath(&mut self, offset: usize, pending: Vec<(Access, Event)>) {
        if !pending.is_empty() {
            self.pending.extend(pending.into_iter().map(|(_, event)| (offset, event)));
        }
    }

    /// The work that must end before the page is freed. The driver itself orders a free after its allocation.
    fn work(&self) -> impl Iterator<Item = &Event> {
        let is_allocation =
            |event: &Event| self.allocation.ready().is_some_and(|ready| Arc::ptr_eq(&ready.fence, &event.fence));
        self.pending.iter().map(|(_, event)| event).filter(move |event| !is_allocation(event))
    }

    fn is_busy(&self) -> bool {
        self.work().any(|event| !event.fence.is_done())
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        self.work().for_each(|event| drop(event.fence.wait()));
    }
}

/// A search for a page without work gives up after this many with some, so that growing takes constant time.
const MOST_BUSY_PAGES: usize = 8;

pub(super) struct Cache {
    pub slabs: Slabs<Page>,
    /// The allocations that belong to no size class, oldest first: images, and adopted memory that only waits to be
    /// freed.
    pub whole: VecDeque<(Option<Image>, Page)>,
}

impl Cache {
    pub fn new(classes: SizeClasses) -> Self {
        Self { slabs: Slabs::new(classes), whole: VecDeque::new() }
    }

    /// Takes out a cached image of exactly this size.
    pub fn take_image(&mut self, image: Image) -> Option<Page> {
        let index = self.whole.iter().position(|(cached, _)| *cached == Some(image))?;
        self.whole.remove(index).map(|(_, page)| page)
    }

    /// Takes out the oldest whole allocation, or else the page that has been idle for longest.
    pub fn remove_oldest(&mut self) -> Option<Page> {
        self.whole.pop_front().map(|(_, page)| page).or_else(|| self.slabs.remove_idle_page())
    }

    /// Takes out an old whole allocation or idle page whose work has finished. Busy ones go to the back, so that the
    /// next search looks at others.
    pub fn remove_finished(&mut self) -> Option<Page> {
        for _ in 0..self.whole.len().min(MOST_BUSY_PAGES) {
            if !self.whole[0].1.is_busy() {
                return self.remove_oldest();
            }
            self.whole.rotate_left(1);
        }
        for _ in 0..MOST_BUSY_PAGES {
            if !self.slabs.oldest_idle_page()?.is_busy() {
                return self.slabs.remove_idle_page();
            }
            self.slabs.spare_oldest_idle_page();
        }
        None
    }
}
