//! Greedy first-fit over the interference graph: buffers are placed one by one, each in the lowest gap that fits.
//!
//! The order decides how good the result is. The first that is tried is greedy by size. An order that falls short is
//! repaired by moving the buffers that did worst to its front, as in squeaky-wheel optimisation.

use std::cmp::Reverse;

use super::liveness::{Event, Lifetime};

/// How often each starting order is repaired before the next is tried.
const REPAIRS: usize = 12;

/// The priorities of the starting orders: by size, by size times duration, and by duration. The highest is placed first.
const PRIORITIES: [fn(&Lifetime) -> u128; 3] = [
    |buffer| buffer.bytes as u128,
    |buffer| buffer.bytes as u128 * (buffer.last - buffer.first + 1) as u128,
    |buffer| ((buffer.last - buffer.first) as u128) << 64 | buffer.bytes as u128,
];

/// The offset of each buffer in the smallest arena that was found. The search stops within 1% of `lower_bound`.
pub(super) fn place(lifetimes: &[Lifetime], events: &[Event], lower_bound: usize) -> Vec<usize> {
    let graph = InterferenceGraph::new(lifetimes.len(), events);
    let good_enough = lower_bound.saturating_add(lower_bound / 100);
    let (mut best_offsets, mut best_bytes) = (Vec::new(), usize::MAX);
    for priority in PRIORITIES {
        let mut order: Vec<usize> = (0..lifetimes.len()).collect();
        order.sort_by_key(|&buffer| Reverse(priority(&lifetimes[buffer])));
        for _ in 0..REPAIRS {
            let offsets = graph.first_fit(lifetimes, &order);
            let end = |buffer: usize| offsets[buffer] + lifetimes[buffer].bytes;
            let bytes = (0..lifetimes.len()).map(end).max().unwrap_or(0);
            // The buffers that stick out choose first next time.
            order.sort_by_key(|&buffer| end(buffer) <= good_enough);
            if bytes <= best_bytes {
                (best_offsets, best_bytes) = (offsets, bytes);
            }
            if bytes <= good_enough {
                return best_offsets;
            }
        }
    }
    best_offsets
}

/// The graph that joins buffers that are live together, in compressed sparse row form.
struct InterferenceGraph {
    /// The neighbours of every buffer, one list after another.
    neighbours: Vec<u32>,
    /// Where each buffer's list starts in `neighbours`, and lastly their total length.
    starts: Vec<usize>,
}

impl InterferenceGraph {
    fn new(count: usize, events: &[Event]) -> Self {
        let (mut live, mut pairs) = (Vec::<u32>::new(), Vec::new());
        for &event in events {
            match event {
                Event::Start(buffer) => {
                    let buffer = buffer as u32;
                    pairs.extend(live.iter().flat_map(|&other| [(buffer, other), (other, buffer)]));
                    live.push(buffer);
                }
                Event::End(buffer) => live.retain(|&other| other != buffer as u32),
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

    /// Places the buffers in `order`, each at the lowest offset that is clear of its placed neighbours.
    fn first_fit(&self, lifetimes: &[Lifetime], order: &[usize]) -> Vec<usize> {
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
