//! A slab allocator: pages that are divided into equal slots.

use crate::lists::Lists;
use crate::{Class, SizeClasses};

/// The only list of [`Slabs::idle`].
const IDLE: usize = 0;

/// The first so many pages of a class have one slot each. A few blocks then take their own sizes and no more, so that
/// smaller ones never take more room than larger ones.
pub const UNSHARED_PAGES: usize = 8;

/// One block of a page, on loan until it is [given back](Slabs::give_back).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot {
    page: u32,
    index: u32,
}

struct Page<P> {
    memory: P,
    class: usize,
    /// One bit for each free slot.
    free: u64,
    /// The value of `free` while no slot is on loan.
    all_free: u64,
}

/// The list of [`Slabs::open`] for the pages of `class` that have several slots, or else for those that have one.
fn open_list(class: usize, is_shared: bool) -> usize {
    2 * class + usize::from(is_shared)
}

/// Tracks which slots of which pages are free. `P` is whatever the caller needs to know a page by.
pub struct Slabs<P> {
    classes: SizeClasses,
    pages: Vec<Option<Page<P>>>,
    vacant: Vec<u32>,
    /// For each class, how many pages it has.
    counts: Vec<usize>,
    /// The pages that have a free slot, in [two lists](open_list) for each class; the most recently opened is last.
    open: Lists,
    /// The pages that have no slot on loan; the one that has been idle for longest is first.
    idle: Lists,
}

impl<P> Slabs<P> {
    /// An allocator for `classes` that has no pages yet.
    pub fn new(classes: SizeClasses) -> Self {
        let (open, counts) = (Lists::new(2 * classes.all().len()), vec![0; classes.all().len()]);
        Self { classes, pages: Vec::new(), vacant: Vec::new(), counts, open, idle: Lists::new(1) }
    }

    /// The classes that `class` arguments index.
    pub fn classes(&self) -> &SizeClasses {
        &self.classes
    }

    /// Whether there is a slot to [take](Slabs::take).
    pub fn has_free(&self, class: usize, may_share: bool) -> bool {
        self.open_page(class, may_share).is_some()
    }

    /// A free slot of `class`, if there is one. It is a whole page unless it `may_share` one.
    pub fn take(&mut self, class: usize, may_share: bool) -> Option<Slot> {
        let id = self.open_page(class, may_share)?;
        let page = self.page_mut(id);
        let (index, was_idle) = (page.free.trailing_zeros(), page.free == page.all_free);
        page.free &= page.free - 1;
        if page.free == 0 {
            self.open.remove(id);
        }
        if was_idle {
            self.idle.remove(id);
        }
        Some(Slot { page: id, index })
    }

    /// The form that the next page of `class` should have.
    pub fn next_page(&self, class: usize, may_share: bool) -> Class {
        let full = self.classes.all()[class];
        if may_share && self.counts[class] >= UNSHARED_PAGES { full } else { Class { slots: 1, ..full } }
    }

    /// Adds a page of `class` that has so many `slots`, and takes the first.
    pub fn add_page(&mut self, class: usize, slots: u32, memory: P) -> Slot {
        let all_free = u64::MAX >> (64 - slots);
        self.counts[class] += 1;
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.pages.push(None);
            self.open.add_member();
            self.idle.add_member();
            self.pages.len() as u32 - 1
        });
        self.pages[id as usize] = Some(Page { memory, class, free: all_free & !1, all_free });
        if all_free != 1 {
            self.open.push(open_list(class, true), id);
        }
        Slot { page: id, index: 0 }
    }

    /// The page that holds `slot`, and the slot's offset in it.
    pub fn locate(&mut self, slot: Slot) -> (&mut P, usize) {
        let page = self.pages[slot.page as usize].as_mut().expect("a page outlives its slots");
        (&mut page.memory, slot.index as usize * self.classes.all()[page.class].bytes)
    }

    /// Makes `slot` free again. Its page stays, even when empty.
    pub fn give_back(&mut self, slot: Slot) {
        let page = self.page_mut(slot.page);
        assert_eq!(page.free >> slot.index & 1, 0, "a slot was given back twice");
        let (was_full, list) = (page.free == 0, open_list(page.class, page.all_free != 1));
        page.free |= 1 << slot.index;
        if page.free == page.all_free {
            self.idle.push(IDLE, slot.page);
        }
        if was_full {
            self.open.push(list, slot.page);
        }
    }

    /// The empty page that has gone unused for longest.
    pub fn oldest_idle_page(&self) -> Option<&P> {
        self.pages[self.idle.first(IDLE)? as usize].as_ref().map(|page| &page.memory)
    }

    /// Counts the [oldest idle page](Slabs::oldest_idle_page) as just used.
    pub fn spare_oldest_idle_page(&mut self) {
        if let Some(id) = self.idle.first(IDLE) {
            self.idle.remove(id);
            self.idle.push(IDLE, id);
        }
    }

    /// Removes the [oldest idle page](Slabs::oldest_idle_page).
    pub fn remove_idle_page(&mut self) -> Option<P> {
        let id = self.idle.first(IDLE)?;
        self.idle.remove(id);
        self.open.remove(id);
        self.vacant.push(id);
        let page = self.pages[id as usize].take()?;
        self.counts[page.class] -= 1;
        Some(page.memory)
    }

    fn open_page(&self, class: usize, may_share: bool) -> Option<u32> {
        let last = |is_shared| self.open.last(open_list(class, is_shared));
        last(false).or_else(|| last(true).filter(|_| may_share))
    }

    fn page_mut(&mut self, id: u32) -> &mut Page<P> {
        self.pages[id as usize].as_mut().expect("a page outlives its slots")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn pages_go_in_the_order_in_which_they_became_idle_unless_they_are_spared() {
        let mut slabs = Slabs::new(SizeClasses::for_device(64, 1 << 20, false));
        let slots = [(0, 'a'), (1, 'b'), (0, 'c'), (2, 'd')].map(|(class, name)| slabs.add_page(class, 1, name));
        [2, 1, 3, 0].into_iter().for_each(|index| slabs.give_back(slots[index]));
        assert_eq!((slabs.take(1, true), slabs.oldest_idle_page()), (Some(slots[1]), Some(&'c')));
        slabs.spare_oldest_idle_page();
        assert_eq!(std::iter::from_fn(|| slabs.remove_idle_page()).collect::<String>(), "dac");
        assert!(!slabs.has_free(0, true));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn live_slots_never_overlap_and_every_page_comes_back(
            steps in prop::collection::vec((0..3u8, 0..17u32, any::<prop::sample::Index>()), 0..200),
            shares_pages in any::<bool>(),
        ) {
            let mut slabs = Slabs::new(SizeClasses::for_device(64, 1 << 20, shares_pages));
            let (mut live, mut added, mut removed) = (Vec::<(Slot, usize)>::new(), 0, 0);
            for (action, log_bytes, pick) in steps {
                if action == 0 && !live.is_empty() {
                    slabs.give_back(live.swap_remove(pick.index(live.len())).0);
                    removed += usize::from(log_bytes % 2 == 0 && slabs.remove_idle_page().is_some());
                    continue;
                }
                let bytes = (1 << log_bytes) + 1;
                let (class, may_share) = (slabs.classes().first_fit(bytes).unwrap(), action == 1);
                let slot = slabs.take(class, may_share).unwrap_or_else(|| {
                    added += 1;
                    slabs.add_page(class, slabs.next_page(class, may_share).slots, added)
                });
                let (&mut page, offset) = slabs.locate(slot);
                prop_assert!(shares_pages && may_share || offset == 0);
                prop_assert!(offset + bytes <= slabs.classes().all()[class].page_bytes());
                for &(other, other_bytes) in &live {
                    let (&mut other_page, start) = slabs.locate(other);
                    prop_assert!(page != other_page || offset + bytes <= start || start + other_bytes <= offset);
                }
                live.push((slot, bytes));
            }
            live.into_iter().for_each(|(slot, _)| slabs.give_back(slot));
            removed += std::iter::from_fn(|| slabs.remove_idle_page()).count();
            prop_assert_eq!(added, removed);
        }
    }
}
