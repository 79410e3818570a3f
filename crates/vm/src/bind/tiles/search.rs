//! Chooses the groups that run in tiles, and the size of their tiles.
//!
//! It takes the fullest operation first, and tries the chains through it that start and end where less is handed on than
//! anywhere nearer. Of those that meet the target it keeps the cheapest, and otherwise the one that needs least.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use super::chain::Chain;
use super::cut::Cut;
use super::group::{Group, cost};
use super::pressure::Pressure;
use crate::bind::binding::SMALLEST_TILE;
use crate::bind::operations::Operation;
use crate::weights::MIN_SLICE_BYTES;

/// How many operations a search may look at, for each that the region has and in any case. That keeps it linear.
const EFFORT: [usize; 2] = [64, 1 << 14];
/// How far a group reaches to either side once that effort has been spent.
const NEARBY: usize = 24;
/// The most starts, and the most ends, that are tried for one operation.
const MAX_BOUNDARIES: usize = 12;
const MAX_TILES: usize = 1 << 16;
/// Tiles are no smaller than those whose halos make the work this many times as much.
const MAX_REDUNDANCY: f64 = 3.0;
/// A group that meets the target and adds only this much to its work is not compared with far longer ones.
const CHEAP: f64 = 0.25;

/// A group, with the size of its tiles.
pub(super) struct Choice {
    pub positions: Range<usize>,
    /// The cut of the last launch.
    pub cut: Cut,
    /// The units in a tile.
    pub size: usize,
    /// The most bytes that are live in the group.
    peak: usize,
    /// The cost that the tiles add, over that of the launches which needed them.
    overhead: f64,
}

/// The groups, in order, that bring the bytes that are live down to `target`, or as near to it as they can.
pub(super) fn choose(pressure: &Pressure<'_, '_>, target: usize) -> Vec<Choice> {
    let mut search = Search {
        pressure,
        target,
        chosen: BTreeMap::new(),
        effort: (EFFORT[0] * pressure.live.len() + EFFORT[1]).into(),
    };
    let mut fullest: Vec<_> = (0..pressure.live.len()).collect();
    fullest.sort_by_key(|&position| Reverse(pressure.live[position]));
    for position in fullest {
        if pressure.live[position] <= search.target.max(*SMALLEST_TILE) {
            break;
        }
        if search.group_at(position).is_none() {
            let Some(choice) = search.best_through(position) else { break };
            // There is no gain in bringing the others lower than this one.
            search.target = search.target.max(choice.peak);
            search.chosen.retain(|start, _| !choice.positions.contains(start));
            search.chosen.insert(choice.positions.start, choice);
        }
    }
    search.chosen.into_values().collect()
}

struct Search<'t, 'a> {
    pressure: &'t Pressure<'t, 'a>,
    target: usize,
    /// The groups so far, by their starts. A later group may take in whole ones.
    chosen: BTreeMap<usize, Choice>,
    /// How many more operations it may look at.
    effort: Cell<usize>,
}

impl Search<'_, '_> {
    fn group_at(&self, position: usize) -> Option<&Choice> {
        let (_, before) = self.chosen.range(..=position).next_back()?;
        before.positions.contains(&position).then_some(before)
    }

    /// Those of `positions` before which less is handed on than before any earlier one, and that split no group.
    fn boundaries(&self, positions: impl Iterator<Item = usize>) -> Vec<usize> {
        let mut least = usize::MAX;
        let is_lower = |&position: &usize| {
            let bytes = self.pressure.handed_on[position];
            let is_lower = bytes < least - least / 32
                && self.group_at(position).is_none_or(|group| group.positions.start == position);
            least = if is_lower { bytes } else { least };
            is_lower
        };
        let reach = if self.effort.get() > 0 { usize::MAX } else { NEARBY };
        let mut boundaries: Vec<_> = positions.take(reach).inspect(|_| self.spend(1)).filter(is_lower).collect();
        // The one that saves least over the boundary before it is missed least.
        while boundaries.len() > MAX_BOUNDARIES {
            let bytes = |index: usize| self.pressure.handed_on[boundaries[index]] as f64;
            let least =
                (1..boundaries.len()).max_by(|&a, &b| (bytes(a) / bytes(a - 1)).total_cmp(&(bytes(b) / bytes(b - 1))));
            boundaries.remove(least.expect("there are several"));
        }
        boundaries
    }

    fn spend(&self, effort: usize) {
        self.effort.set(self.effort.get().saturating_sub(effort));
    }

    fn best_through(&self, position: usize) -> Option<Choice> {
        let Pressure { operations, live, handed_on, .. } = self.pressure;
        let starts = self.boundaries((0..=position).rev());
        let mut best: Option<Choice> = None;
        let rank = |choice: &Choice| (choice.peak.max(self.target), choice.overhead);
        for end in self.boundaries(position + 1..=operations.len()) {
            let may_win = |best: &Option<Choice>, start: usize| {
                let is_settled =
                    |best: &Choice| rank(best) <= (self.target, CHEAP) && end - start > 8 * best.positions.len();
                let to_beat = best.as_ref().map_or(live[position], |best| rank(best).0);
                handed_on[start].max(handed_on[end]) < to_beat && !best.as_ref().is_some_and(is_settled)
            };
            let Operation::Launch(last) = &operations[end - 1] else { continue };
            for cut in Cut::all(last) {
                let Some(&furthest) = starts.iter().rfind(|&&start| may_win(&best, start)) else { break };
                let chain = Chain::new(self.pressure, furthest, end, cut.clone());
                self.spend(chain.links.len());
                for &start in &starts {
                    let group = may_win(&best, start).then(|| Group::new(self.pressure, &chain, start)).flatten();
                    let Some(choice) = group.map(|group| self.sized(&group, &cut)) else { continue };
                    if choice.peak < live[position] && best.as_ref().is_none_or(|best| rank(&choice) < rank(best)) {
                        best = Some(choice);
                    }
                }
            }
        }
        best
    }

    /// The group with the largest tiles that meet the target, or else with the smallest that are worthwhile.
    fn sized(&self, group: &Group<'_, '_, '_>, cut: &Cut) -> Choice {
        self.spend(group.links.len());
        let (held, sizes) = (group.held_bytes(), group.units.div_ceil(MAX_TILES)..group.units);
        // Every tile reads the weights, which take a slice of the arena as it is.
        let smallest = group.weight_bytes().min(MIN_SLICE_BYTES.min(8 * *SMALLEST_TILE)).max(*SMALLEST_TILE);
        let room = self.target.saturating_sub(held).max(smallest);
        let mut size = last_that(sizes.clone(), |size| group.estimate(size).band_bytes <= room);
        if room > smallest {
            size = group.units.div_ceil(group.units.div_ceil(size));
        }
        if group.estimate(size).redundancy > MAX_REDUNDANCY {
            size = last_that(size..sizes.end, |size| group.estimate(size).redundancy > MAX_REDUNDANCY);
        }
        let (estimate, Pressure { operations, live, .. }) = (group.estimate(size), self.pressure);
        let needy = group.positions.clone().filter(|&position| live[position] > self.target);
        let costs = needy
            .map(|position| if let Operation::Launch(launch) = &operations[position] { cost(launch) } else { 0.0 });
        let (peak, overhead) = (held.saturating_add(estimate.band_bytes), estimate.overhead / costs.sum::<f64>());
        Choice { positions: group.positions.clone(), cut: cut.clone(), size, peak, overhead }
    }
}

/// The last of `sizes` that `holds`, by bisection, or else the first.
fn last_that(sizes: Range<usize>, holds: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (sizes.start, sizes.end - 1);
    while low < high {
        let middle = high - (high - low) / 2;
        (low, high) = if holds(middle) { (middle, high) } else { (low, middle - 1) };
    }
    low
}
