//! A stretch of a chain that runs tile by tile: the rows that each launch makes in each tile, where each tensor lies,
//! and what that costs.
//!
//! Each tile works back from its share of the results, so a halo is computed again by every tile that needs it.

use std::ops::Range;

use super::band::hull;
use super::chain::{Banded, Chain, Link, gcd};
use super::pressure::Pressure;
use crate::bind::binding::{Location, StorageId};
use crate::bind::launch::SizedLaunch;

/// The work of writing one element, in multiply-adds. All costs are counted in those.
const ELEMENT_COST: f64 = 16.0;
/// The cost of bringing one byte of weights into the cache again, or out of a file.
const WEIGHT_COST: f64 = 8.0;
const LAUNCH_COST: f64 = 2e5;

/// Where the launches of a group find an operand.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Home {
    /// In its own storage.
    Whole,
    /// In a storage that holds only the tile's band.
    Band,
    /// In a copy from before the first tile, since the tiles write over the original.
    Copy,
}

/// What a group does to one banded storage.
#[derive(Clone, Default)]
struct Usage {
    is_written: bool,
    is_born: bool,
    outlives: bool,
    /// The links that write over the storage, from the last launch to the first.
    overwriters: Range<usize>,
    /// Whether tiles reach into each other's bands, so that one must not write over what another reads.
    has_halo: bool,
}

/// The rows that each link makes in one tile, and the band of each storage that those reach.
pub(super) struct Tile {
    pub rows: Vec<Range<usize>>,
    /// The bands of the operands whose home is a band.
    pub bands: Vec<Range<usize>>,
    /// The bands of all the operands.
    reached: Vec<Range<usize>>,
}

/// What a group takes with tiles of some size.
#[derive(Clone, Copy)]
pub(super) struct Estimate {
    /// The most bytes of bands that are live together.
    pub band_bytes: usize,
    /// The work of all the tiles, over that of the launches made whole.
    pub redundancy: f64,
    /// The cost that the tiles add.
    pub overhead: f64,
}

pub(super) struct Group<'c, 't, 'a> {
    pub pressure: &'t Pressure<'t, 'a>,
    /// The group's positions among the region's operations.
    pub positions: Range<usize>,
    /// The links, the last launch first.
    pub links: &'c [Link<'t, 'a>],
    pub banded: &'c [Banded],
    usages: Vec<Usage>,
    /// For each link that makes a result, its rows in one unit. A tile is a whole number of units.
    shares: Vec<Option<usize>>,
    /// The number of units in all.
    pub units: usize,
}

impl<'c, 't, 'a> Group<'c, 't, 'a> {
    /// The links of `chain` from the position `start` on.
    pub fn new(pressure: &'t Pressure<'t, 'a>, chain: &'c Chain<'t, 'a>, start: usize) -> Option<Self> {
        let (links, banded) = (chain.links.get(..chain.end - start)?, &chain.banded[..]);
        let usage = |&Banded { storage, .. }: &Banded| Usage {
            is_born: pressure.is_born_from(storage, start),
            outlives: pressure.outlives(storage, chain.end),
            ..Usage::default()
        };
        let mut usages: Vec<_> = banded.iter().map(usage).collect();
        for (index, Link { launch, bands, .. }) in links.iter().enumerate() {
            if let Some(&Some((position, _))) = bands.last() {
                let (usage, (output, inputs)) = (&mut usages[position], launch.storages.split_last()?);
                usage.is_written = true;
                if inputs.contains(output) {
                    usage.overwriters = hull(&usage.overwriters, &(index..index + 1));
                }
            }
        }
        let lcm = |a: usize, b: usize| (a / gcd(a, b)).checked_mul(b);
        let unit = links.iter().map(|link| link.pace[1]).try_fold(1, lcm)?;
        let share = |Link { cut, bands, pace: [rows, per], .. }: &Link<'_, '_>| {
            let is_result = cut.is_some() && bands[bands.len() - 1].as_ref().is_none_or(|&(of, _)| usages[of].outlives);
            is_result.then(|| rows.saturating_mul(unit / per))
        };
        let shares: Vec<_> = links.iter().map(share).collect();
        let units_of =
            |(link, share): (&Link<'_, '_>, &Option<usize>)| Some(link.cut.as_ref()?.rows.div_ceil((*share)?));
        let units = links.iter().zip(&shares).filter_map(units_of).max().filter(|&units| units > 1)?;
        let mut group = Self { pressure, positions: start..chain.end, links, banded, usages, shares, units };
        group.find_halos(units.div_ceil(3));
        Some(group)
    }

    /// Finds the storages that are written over while tiles of `size` units share some of them.
    pub fn find_halos(&mut self, size: usize) {
        if self.usages.iter().all(|usage| usage.overwriters.is_empty() || usage.is_born && !usage.outlives) {
            return;
        }
        let mut ends = vec![0; self.usages.len()];
        for index in 0..self.units.div_ceil(size) {
            for ((band, end), usage) in self.tile(size, index).reached.iter().zip(&mut ends).zip(&mut self.usages) {
                usage.has_halo |= !band.is_empty() && band.start < *end;
                *end = band.end.max(*end);
            }
        }
    }

    /// Where the link at `index` finds an operand.
    pub fn home(&self, index: usize, operand: usize) -> Home {
        let Link { launch, bands, .. } = &self.links[index];
        let Some(Some((position, _))) = bands.get(operand) else { return Home::Whole };
        let Usage { is_written, is_born, outlives, ref overwriters, has_halo } = self.usages[*position];
        // Links run from the last to the first, and each reads before it writes.
        let writes_after = index + usize::from(operand < launch.input_count);
        match (is_born, outlives) {
            _ if !is_written => Home::Whole,
            (true, false) => Home::Band,
            _ if overwriters.is_empty() || !has_halo => Home::Whole,
            (_, true) if writes_after <= overwriters.start => Home::Whole,
            (false, true) if writes_after >= overwriters.end => Home::Copy,
            (false, false) if writes_after >= overwriters.end => Home::Whole,
            _ => Home::Band,
        }
    }

    /// The storages that some link finds at `home`, in order.
    pub fn storages_at(&self, home: Home) -> Vec<StorageId> {
        let of_link = |index: usize| {
            let storages = self.links[index].launch.storages.iter().enumerate();
            storages.filter(move |&(operand, _)| self.home(index, operand) == home).map(|(_, &storage)| storage)
        };
        let mut storages: Vec<_> = (0..self.links.len()).flat_map(of_link).collect();
        storages.sort_unstable();
        storages.dedup();
        storages
    }

    /// The bytes of the arena that stay live through all the tiles.
    pub fn held_bytes(&self) -> usize {
        let Pressure { storages, handed_on, .. } = self.pressure;
        let is_new = |&storage: &StorageId| {
            storages[storage].location == Location::Arena && self.pressure.is_born_from(storage, self.positions.start)
        };
        let new = self.storages_at(Home::Whole).into_iter().filter(is_new).chain(self.storages_at(Home::Copy));
        new.map(|storage| storages[storage].bytes).fold(handed_on[self.positions.start], usize::saturating_add)
    }

    /// The bytes of the weights that every tile reads.
    pub fn weight_bytes(&self) -> usize {
        let tiled = self.links.iter().filter(|link| link.cut.is_some());
        let storages = tiled.flat_map(|link| &link.launch.storages).map(|&storage| &self.pressure.storages[storage]);
        let weights = storages.filter(|storage| matches!(storage.location, Location::Chunk(_) | Location::Streamed(_)));
        weights.map(|weight| weight.bytes).fold(0, usize::saturating_add)
    }

    /// The tile at `index`, if each has `size` units.
    pub fn tile(&self, size: usize, index: usize) -> Tile {
        let nothing = vec![0..0; self.banded.len()];
        let (mut needed, mut tile) =
            (nothing.clone(), Tile { rows: Vec::new(), bands: nothing.clone(), reached: nothing });
        for (link, (Link { cut, bands, launch, .. }, share)) in self.links.iter().zip(&self.shares).enumerate() {
            let Some(cut) = cut else {
                tile.rows.push(0..0);
                continue;
            };
            let row = |index: usize| share.map_or(0, |share| (index * size).saturating_mul(share).min(cut.rows));
            let mut rows = row(index)..row(index + 1);
            if let Some((position, bands)) = &bands[launch.input_count] {
                rows = hull(&rows, &bands.rows_in(&needed[*position], cut.rows));
            }
            for (operand, bands) in bands.iter().enumerate().filter(|_| !rows.is_empty()) {
                let &Some((position, ref bands)) = bands else { continue };
                let band = bands.of_rows(&cut.reached(operand, &rows));
                tile.reached[position] = hull(&tile.reached[position], &band);
                if operand < launch.input_count {
                    needed[position] = hull(&needed[position], &band);
                }
                if self.home(link, operand) == Home::Band {
                    tile.bands[position] = hull(&tile.bands[position], &band);
                }
            }
            tile.rows.push(rows);
        }
        tile
    }

    /// The bytes of a band of a banded storage.
    pub fn band_bytes(&self, position: usize, band: &Range<usize>) -> usize {
        let Banded { storage, period } = self.banded[position];
        self.pressure.storages[storage].bytes / period * band.len()
    }

    /// What tiles of `size` units take, judging by one in the middle.
    pub fn estimate(&self, size: usize) -> Estimate {
        let count = self.units.div_ceil(size);
        let tile = self.tile(size, (count - 1) / 2);
        let mut lives = vec![0..0; self.banded.len()];
        let (mut whole, mut tiled) = (0.0, 0.0);
        for (index, (link, rows)) in self.links.iter().zip(&tile.rows).enumerate() {
            let Some(cut) = &link.cut else { continue };
            whole += cost(link.launch);
            tiled += cost(link.launch) * rows.len() as f64 / cut.rows as f64 * self.units as f64 / size as f64;
            for (operand, bands) in link.bands.iter().enumerate() {
                if let Some((position, _)) = bands.as_ref().filter(|_| self.home(index, operand) == Home::Band) {
                    lives[*position] = hull(&lives[*position], &(index..index + 1));
                }
            }
        }
        let mut changes = vec![0i128; self.links.len() + 1];
        for (position, life) in lives.iter().enumerate() {
            let bytes = self.band_bytes(position, &tile.bands[position]) as i128;
            changes[life.start] += bytes;
            changes[life.end] -= bytes;
        }
        let live = changes.iter().scan(0, |live, change| Some(*live + change).inspect(|&sum| *live = sum));
        let again = self.weight_bytes() as f64 * WEIGHT_COST + self.links.len() as f64 * LAUNCH_COST;
        Estimate {
            band_bytes: live.max().unwrap_or(0).min(isize::MAX as i128) as usize,
            redundancy: tiled / whole,
            overhead: (tiled - whole).max(0.0) + (count - 1) as f64 * again,
        }
    }
}

/// About how many multiply-adds a launch takes.
pub(super) fn cost(launch: &SizedLaunch<'_>) -> f64 {
    let output = &launch.operands[launch.input_count].layout;
    let depth = match (launch.primitive.epilogue(), output.shape.last()) {
        (Some(_), Some(&columns)) => launch.operands[1].layout.len() / columns.max(1),
        _ => 0,
    };
    let elements = launch.operands.first().map_or(0, |first| first.layout.len()).max(output.len());
    elements as f64 * ELEMENT_COST + output.len() as f64 * depth as f64
}
