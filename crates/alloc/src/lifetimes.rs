//! The planner: packs buffers with known lifetimes into one arena.

use std::cmp::Reverse;

use crate::sweep;

/// How often each starting order is repaired before the next is tried.
const REPAIRS: usize = 12;

/// With more pairs of buffers live together than this, and than 64 for each buffer, only a sweep is fast enough.
const MAX_PAIRS: usize = 1 << 19;

/// A buffer that is needed from step `first` to step `last`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lifetime {
    /// Its size. Offsets are sums of sizes, so aligned sizes give aligned offsets.
    pub bytes: usize,
    /// The step that first touches it.
    pub first: usize,
    /// The step that last touches it.
    pub last: usize,
}

/// Where [`pack`] put each buffer.
#[derive(Clone, Debug, Default)]
pub struct Arena {
    /// One offset for each lifetime, in their order.
    pub offsets: Vec<usize>,
    /// The size of the arena.
    pub bytes: usize,
    /// The most bytes live at one step, which no packing can beat.
    pub floor: usize,
}

/// Gives each buffer an offset such that buffers live at the same step never overlap. Returns `None` if the sizes
/// add up to more than `usize` holds.
///
/// The best packing is NP-hard to find. This places buffers one by one in the lowest gap that fits, tries a few
/// orders, and stops as soon as the arena is within 1% of its floor. Its cost is linear in the number of pairs of
/// buffers that are live together; where those are very many, it makes one sweep instead.
pub fn pack(lifetimes: &[Lifetime]) -> Option<Arena> {
    lifetimes.iter().try_fold(0usize, |sum, lifetime| sum.checked_add(lifetime.bytes))?;
    let events = sweep::events(lifetimes);
    let (mut live, mut live_bytes, mut pairs, mut floor) = (0, 0, 0, 0);
    for &(starts, buffer) in &events {
        if starts {
            (pairs, live, live_bytes) = (pairs + live, live + 1, live_bytes + lifetimes[buffer].bytes);
            floor = floor.max(live_bytes);
        } else {
            (live, live_bytes) = (live - 1, live_bytes - lifetimes[buffer].bytes);
        }
    }
    if pairs > MAX_PAIRS.max(64 * lifetimes.len()) {
        let offsets = sweep::place(lifetimes, &events);
        let bytes = offsets.iter().zip(lifetimes).map(|(offset, own)| offset + own.bytes).max()?;
        return Some(Arena { offsets, bytes, floor });
    }
    let conflicts = Conflicts::find(lifetimes.len(), &events);
    let orders: [fn(&Lifetime) -> u128; 3] = [
        |buffer| buffer.bytes as u128,
        |buffer| buffer.bytes as u128 * (buffer.last - buffer.first + 1) as u128,
        |buffer| ((buffer.last - buffer.first) as u128) << 64 | buffer.bytes as u128,
    ];
    let good_enough = floor.saturating_add(floor / 100);
    let mut best = Arena { offsets: Vec::new(), bytes: usize::MAX, floor };
    for priority in orders {
        let mut order: Vec<usize> = (0..lifetimes.len()).collect();
        order.sort_by_key(|&buffer| Reverse(priority(&lifetimes[buffer])));
        for _ in 0..REPAIRS {
            let offsets = conflicts.place(lifetimes, &order);
            let end = |buffer: usize| offsets[buffer] + lifetimes[buffer].bytes;
            let bytes = (0..lifetimes.len()).map(end).max().unwrap_or(0);
            // The buffers that stick out choose first next time.
            order.sort_by_key(|&buffer| end(buffer) <= good_enough);
            if bytes <= best.bytes {
                (best.offsets, best.bytes) = (offsets, bytes);
            }
            if bytes <= good_enough {
                return Some(best);
            }
        }
    }
    Some(best)
}

/// For each buffer, the others that are live with it.
struct Conflicts {
    neighbours: Vec<u32>,
    starts: Vec<usize>,
}

impl Conflicts {
    fn find(count: usize, events: &[(bool, usize)]) -> Self {
        let (mut live, mut pairs) = (Vec::<u32>::new(), Vec::new());
        for &(starts, buffer) in events {
            let buffer = buffer as u32;
            if starts {
                pairs.extend(live.iter().flat_map(|&other| [(buffer, other), (other, buffer)]));
                live.push(buffer);
            } else {
                live.retain(|&other| other != buffer);
            }
        }

        let mut starts = vec![0; count + 1];
        pairs.iter().for_each(|&(buffer, _)| starts[buffer as usize] += 1);
        (1..starts.len()).for_each(|index| starts[index] += starts[index - 1]);
        let mut neighbours = vec![0; pairs.len()];
        for (buffer, other) in pairs {
            starts[buffer as usize] -= 1;
            neighbours[starts[buffer as usize]] = other;
        }
        Self { neighbours, starts }
    }

    fn place(&self, lifetimes: &[Lifetime], order: &[usize]) -> Vec<usize> {
        const UNPLACED: usize = usize::MAX;
        let mut offsets = vec![UNPLACED; lifetimes.len()];
        let mut taken = Vec::new();
        for &buffer in order {
            let neighbours = self.neighbours[self.starts[buffer]..self.starts[buffer + 1]].iter();
            let placed = neighbours.map(|&other| other as usize).filter(|&other| offsets[other] != UNPLACED);
            taken.clear();
            taken.extend(placed.map(|other| (offsets[other], offsets[other] + lifetimes[other].bytes)));
            taken.sort_unstable();
            let mut offset = 0;
            for &(start, end) in &taken {
                if offset + lifetimes[buffer].bytes <= start {
                    break;
                }
                offset = offset.max(end);
            }
            offsets[buffer] = offset;
        }
        offsets
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn lifetime() -> impl Strategy<Value = Lifetime> {
        let bytes = prop_oneof![0..4usize, 0..5000usize].prop_map(|units| units * 64);
        (bytes, 0..60usize, 0..12usize).prop_map(|(bytes, first, length)| Lifetime {
            bytes,
            first,
            last: first + length,
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn live_buffers_never_overlap(lifetimes in prop::collection::vec(lifetime(), 0..80), swept: bool) {
            let arena = pack(&lifetimes).unwrap();
            let offsets = if swept { sweep::place(&lifetimes, &sweep::events(&lifetimes)) } else { arena.offsets };
            let placed: Vec<_> = lifetimes.iter().zip(&offsets).collect();
            prop_assert_eq!(placed.len(), lifetimes.len());
            for (index, &(a, &a_start)) in placed.iter().enumerate() {
                prop_assert!(a_start % 64 == 0 && (swept || a_start + a.bytes <= arena.bytes));
                for &(b, &b_start) in &placed[..index] {
                    let together = a.first <= b.last && b.first <= a.last;
                    let apart = a.bytes.min(b.bytes) == 0 || a_start + a.bytes <= b_start || b_start + b.bytes <= a_start;
                    prop_assert!(!together || apart, "{a:?} at {a_start} overlaps {b:?} at {b_start}");
                }
            }
            let live_at = |step| lifetimes.iter().filter(move |buffer| (buffer.first..=buffer.last).contains(&step));
            let floor = (0..80).map(|step| live_at(step).map(|buffer| buffer.bytes).sum::<usize>()).max();
            prop_assert_eq!(Some(arena.floor), floor);
        }
    }

    #[test]
    fn a_chain_on_which_largest_first_fails_reaches_its_floor() {
        let sizes = [5, 3, 3, 5];
        let chain: Vec<_> = (0..4).map(|step| Lifetime { bytes: sizes[step], first: step, last: step + 1 }).collect();
        let arena = pack(&chain).unwrap();
        assert_eq!((arena.bytes, arena.floor), (8, 8));
    }

    #[test]
    fn a_hundred_thousand_buffers_that_are_live_together_reach_their_floor() {
        let kept = (0..100_000).map(|step| Lifetime { bytes: 64, first: step, last: 100_000 });
        let brief = (0..100_000).map(|step| Lifetime { bytes: 64, first: step, last: step });
        let arena = pack(&kept.chain(brief).collect::<Vec<_>>()).unwrap();
        assert_eq!((arena.bytes, arena.floor), (64 * 100_001, 64 * 100_001));
    }

    #[test]
    fn sizes_that_overflow_are_refused() {
        assert!(pack(&[Lifetime { bytes: usize::MAX / 2 + 1, first: 0, last: 0 }; 2]).is_none());
    }
}
