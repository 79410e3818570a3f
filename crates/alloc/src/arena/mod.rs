//! The planner, which packs buffers with known lifetimes into one arena. The problem is known as dynamic storage
//! allocation, and is NP-hard, so both algorithms here are heuristics.

mod greedy;
mod linear_scan;
mod liveness;

pub use liveness::Lifetime;
use liveness::Pressure;

/// The greedy search is too slow when more pairs of buffers than this are live together, unless they are fewer than
/// [`MAX_PAIRS_PER_BUFFER`] for each buffer.
const MAX_PAIRS: usize = 1 << 19;
/// With up to this many pairs for each buffer, the greedy search takes linear time, and so suits any number of buffers.
const MAX_PAIRS_PER_BUFFER: usize = 64;

/// Where [`pack`] put each buffer.
#[derive(Clone, Debug, Default)]
pub struct Arena {
    /// The offset of each buffer, in the order of the lifetimes.
    pub offsets: Vec<usize>,
    /// The size of the arena.
    pub bytes: usize,
    /// The lower bound on the size of any arena for these buffers: the most bytes that are live at one step.
    pub floor: usize,
}

/// Gives each buffer an offset such that buffers live at the same step never overlap. Returns `None` if the sizes
/// add up to more than `usize` holds.
///
/// It searches greedily, at a cost that is linear in the number of pairs of buffers that are live together. Where
/// those are very many, it makes one linear scan instead.
pub fn pack(lifetimes: &[Lifetime]) -> Option<Arena> {
    lifetimes.iter().try_fold(0usize, |sum, lifetime| sum.checked_add(lifetime.bytes))?;
    let events = liveness::events(lifetimes);
    let Pressure { peak_bytes, pairs } = Pressure::measure(lifetimes, &events);
    let offsets = if pairs > MAX_PAIRS.max(MAX_PAIRS_PER_BUFFER * lifetimes.len()) {
        linear_scan::place(lifetimes, &events)
    } else {
        greedy::place(lifetimes, &events, peak_bytes)
    };
    let bytes = offsets.iter().zip(lifetimes).map(|(offset, lifetime)| offset + lifetime.bytes).max().unwrap_or(0);
    Some(Arena { offsets, bytes, floor: peak_bytes })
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
        fn live_buffers_never_overlap(lifetimes in prop::collection::vec(lifetime(), 0..80), scanned: bool) {
            let arena = pack(&lifetimes).unwrap();
            let offsets = if scanned { linear_scan::place(&lifetimes, &liveness::events(&lifetimes)) } else { arena.offsets };
            let placed: Vec<_> = lifetimes.iter().zip(&offsets).collect();
            prop_assert_eq!(placed.len(), lifetimes.len());
            for (index, &(a, &a_start)) in placed.iter().enumerate() {
                prop_assert!(a_start % 64 == 0 && (scanned || a_start + a.bytes <= arena.bytes));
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
