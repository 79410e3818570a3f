//! A slab allocator: pages that are divided into equal slots.

use crate::SizeClasses;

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
    last_used: u64,
}

/// Tracks which slots of which pages are free. `P` is whatever the caller needs to know a page by.
pub struct Slabs<P> {
    classes: SizeClasses,
    pages: Vec<Option<Page<P>>>,
    vacant: Vec<u32>,
    /// For each class, the pages that have a free slot; the most recently opened is last.
    open: Vec<Vec<u32>>,
    clock: u64,
}

impl<P> Slabs<P> {
    /// An allocator for `classes` that has no pages yet.
    pub fn new(classes: SizeClasses) -> Self {
        let open = vec![Vec::new(); classes.all().len()];
        Self { classes, pages: Vec::new(), vacant: Vec::new(), open, clock: 0 }
    }

    /// The classes that `class` arguments index.
    pub fn classes(&self) -> &SizeClasses {
        &self.classes
    }

    /// Whether any page has a free slot of `class`.
    pub fn has_free(&self, class: usize) -> bool {
        !self.open[class].is_empty()
    }

    /// A free slot of `class`, if any page has one.
    pub fn take(&mut self, class: usize) -> Option<Slot> {
        let id = *self.open[class].last()?;
        let page = self.page_mut(id);
        let index = page.free.trailing_zeros();
        page.free &= page.free - 1;
        if page.free == 0 {
            self.open[class].pop();
        }
        Some(Slot { page: id, index })
    }

    /// Adds a page of `class` and takes its first slot.
    pub fn add_page(&mut self, class: usize, memory: P) -> Slot {
        let free = self.all_free(class) & !1;
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.pages.push(None);
            self.pages.len() as u32 - 1
        });
        self.pages[id as usize] = Some(Page { memory, class, free, last_used: self.clock });
        if free != 0 {
            self.open[class].push(id);
        }
        Slot { page: id, index: 0 }
    }

    /// The page that holds `slot`, and the slot's offset in it.
    pub fn locate(&self, slot: Slot) -> (&P, usize) {
        let page = self.pages[slot.page as usize].as_ref().expect("a page outlives its slots");
        (&page.memory, slot.index as usize * self.classes.all()[page.class].bytes)
    }

    /// The page that holds `slot`.
    pub fn page_of(&mut self, slot: Slot) -> &mut P {
        &mut self.page_mut(slot.page).memory
    }

    /// Makes `slot` free again. Its page stays, even when empty.
    pub fn give_back(&mut self, slot: Slot) {
        self.clock += 1;
        let now = self.clock;
        let page = self.page_mut(slot.page);
        assert_eq!(page.free >> slot.index & 1, 0, "a slot was given back twice");
        let (was_full, class) = (page.free == 0, page.class);
        page.free |= 1 << slot.index;
        page.last_used = now;
        if was_full {
            self.open[class].push(slot.page);
        }
    }

    /// Removes the empty page that has gone unused for longest.
    pub fn remove_idle_page(&mut self) -> Option<P> {
        let pages = self.pages.iter().enumerate().filter_map(|(id, page)| Some((id, page.as_ref()?)));
        let idle = pages.filter(|(_, page)| page.free == self.all_free(page.class));
        let (id, _) = idle.min_by_key(|(_, page)| page.last_used)?;
        let page = self.pages[id].take()?;
        self.open[page.class].retain(|&other| other as usize != id);
        self.vacant.push(id as u32);
        Some(page.memory)
    }

    fn page_mut(&mut self, id: u32) -> &mut Page<P> {
        self.pages[id as usize].as_mut().expect("a page outlives its slots")
    }

    fn all_free(&self, class: usize) -> u64 {
        u64::MAX >> (64 - self.classes.all()[class].slots)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn live_slots_never_overlap_and_every_page_comes_back(
            steps in prop::collection::vec((0..3u8, 0..17u32, any::<prop::sample::Index>()), 0..200),
        ) {
            let mut slabs = Slabs::new(SizeClasses::for_device(64, 1 << 20));
            let (mut live, mut added, mut removed) = (Vec::<(Slot, usize)>::new(), 0, 0);
            for (action, log_bytes, pick) in steps {
                if action == 0 && !live.is_empty() {
                    slabs.give_back(live.swap_remove(pick.index(live.len())).0);
                    removed += usize::from(log_bytes % 2 == 0 && slabs.remove_idle_page().is_some());
                    continue;
                }
                let bytes = (1 << log_bytes) + 1;
                let class = slabs.classes().first_fit(bytes).unwrap();
                let slot = slabs.take(class).unwrap_or_else(|| {
                    added += 1;
                    slabs.add_page(class, added)
                });
                let (page, offset) = slabs.locate(slot);
                prop_assert!(offset + bytes <= slabs.classes().all()[class].page_bytes());
                for &(other, other_bytes) in &live {
                    let (other_page, start) = slabs.locate(other);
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
