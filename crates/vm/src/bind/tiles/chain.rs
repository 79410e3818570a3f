//! Follows a cut backwards from the last launch of a chain, to find the cut of each launch that feeds it.

use std::collections::{HashMap, HashSet};

use smallvec::SmallVec;

use super::band::{self, RowBands};
use super::cut::Cut;
use super::pressure::Pressure;
use crate::bind::binding::StorageId;
use crate::bind::launch::SizedLaunch;
use crate::bind::operations::Operation;

/// A launch that has no fitting cut ends a chain, unless its output is this many times smaller than the memory at stake.
const HOISTED_SHARE: usize = 16;
/// A pace whose denominator is larger than this is rounded.
const FINEST_PACE: usize = 1 << 16;
/// A second result of a chain is compared with so many launches after it, whose rows may be this many times more or fewer.
const NEIGHBOURS: usize = 16;
const MAX_RATIO: usize = 16;

/// A storage that a tiled launch writes.
pub(super) struct Banded {
    pub storage: StorageId,
    pub period: usize,
}

/// One launch of a chain.
pub(super) struct Link<'t, 'a> {
    pub launch: &'t SizedLaunch<'a>,
    /// The launch's cut. Without one it is hoisted: made whole, before the first tile.
    pub cut: Option<Cut>,
    /// How many of its rows go by for each row of the chain's last launch, as a fraction. Tiles that keep to these paces
    /// are alike, and so share their kernels; any others would be just as right.
    pub pace: [usize; 2],
    /// For each operand in a banded storage, the position of that among [`Chain::banded`], and the bands of its rows.
    pub bands: SmallVec<[Option<(usize, RowBands)>; 6]>,
}

/// Launches that can run in tiles, the last one first. So can any number of its first links.
pub(super) struct Chain<'t, 'a> {
    pressure: &'t Pressure<'t, 'a>,
    /// The position after the last launch.
    pub end: usize,
    pub links: Vec<Link<'t, 'a>>,
    pub banded: Vec<Banded>,
    positions: HashMap<StorageId, usize>,
    /// For each storage that is not banded yet, the links and operands that read it in tiles.
    readers: HashMap<StorageId, Vec<(usize, usize)>>,
    /// The storages that are read whole before the first tile, so that no earlier launch can write them in tiles.
    read_ahead: HashSet<StorageId>,
    /// The storages that are written before the first tile or after the last, so that no earlier tiled launch can use them.
    written_apart: HashSet<StorageId>,
}

impl<'t, 'a> Chain<'t, 'a> {
    /// The chain that ends with `cut` of the launch before `end`, and goes back as far as it can towards `start`.
    pub fn new(pressure: &'t Pressure<'t, 'a>, start: usize, end: usize, cut: Cut) -> Self {
        let (links, banded, positions, readers, read_ahead, written_apart) = Default::default();
        let mut chain = Self { pressure, end, links, banded, positions, readers, read_ahead, written_apart };
        let mut last_cut = Some(cut);
        for position in (start..end).rev() {
            let Operation::Launch(launch) = &pressure.operations[position] else { break };
            let is_added = match last_cut.take() {
                Some(cut) => chain.add_tiled(launch, Some((cut, [1, 1]))),
                None => chain.add_tiled(launch, None).or_else(|| chain.add_hoisted(launch, position)),
            };
            if is_added.is_none() {
                break;
            }
        }
        chain
    }

    /// Adds a launch with the cut and the pace that are `given`, or else with those that its readers imply.
    fn add_tiled(&mut self, launch: &'t SizedLaunch<'a>, given: Option<(Cut, [usize; 2])>) -> Option<()> {
        let (output, view) = (launch.storages[launch.input_count], &launch.operands[launch.input_count].layout);
        let is_apart = launch.storages.iter().any(|storage| self.written_apart.contains(storage));
        if is_apart || self.read_ahead.contains(&output) || !self.pressure.can_be_banded(launch) {
            return None;
        }
        let (len, readers) = (self.pressure.len(output), self.readers.get(&output).map_or(&[][..], Vec::as_slice));
        let (period, cut, pace) = if let Some(&position) = self.positions.get(&output) {
            let period = self.banded[position].period;
            let (cut, pace) = self.cut_within(launch, period, self.guide_of(position)?)?;
            (period, cut, pace)
        } else if readers.is_empty() {
            let (cut, pace) = given.or_else(|| self.cut_like_another(launch))?;
            let reach = cut.stride(launch, launch.input_count).unsigned_abs() * (cut.rows - 1) + 1;
            (band::period(len, reach, [view].into_iter()), cut, pace)
        } else {
            let guide = readers.iter().copied().max_by_key(|&reader| self.reach(reader))?;
            let views = readers.iter().map(|&(link, operand)| &self.links[link].launch.operands[operand].layout);
            let period = band::period(len, self.reach(guide), views.chain([view]));
            let (cut, pace) = self.cut_within(launch, period, guide)?;
            (period, cut, pace)
        };

        // A reader that takes much the same part in every tile would have that part computed for each.
        let bands_of = |launch: &SizedLaunch<'_>, cut: &Cut, operand: usize, period: usize| {
            let bands = RowBands::of(&launch.operands[operand].layout, cut.axes[operand], period)?;
            bands.shared_len().is_none_or(|len| len <= period / 2).then_some(bands)
        };
        let of_reader = |&(link, operand): &(usize, usize)| {
            let Link { launch, cut, .. } = &self.links[link];
            bands_of(launch, cut.as_ref()?, operand, period)
        };
        let readers_bands = readers.iter().map(of_reader).collect::<Option<Vec<_>>>()?;
        let new = (!self.positions.contains_key(&output) && !cut.is_reduced()).then_some(self.banded.len());
        let mut bands = SmallVec::<[_; 6]>::new();
        for (operand, storage) in launch.storages.iter().enumerate() {
            let known = self.positions.get(storage).map(|&position| (position, self.banded[position].period));
            bands.push(match known.or(new.filter(|_| *storage == output).map(|position| (position, period))) {
                Some((position, period)) => Some((position, bands_of(launch, &cut, operand, period)?)),
                None => None,
            });
        }

        if let Some(position) = new {
            self.banded.push(Banded { storage: output, period });
            self.positions.insert(output, position);
            for ((link, operand), bands) in self.readers.remove(&output).into_iter().flatten().zip(readers_bands) {
                self.links[link].bands[operand] = Some((position, bands));
            }
        }
        self.written_apart.extend(cut.is_reduced().then_some(output));
        for operand in (0..launch.input_count).filter(|&operand| bands[operand].is_none()) {
            self.readers.entry(launch.storages[operand]).or_default().push((self.links.len(), operand));
        }
        self.links.push(Link { launch, cut: Some(cut), pace, bands });
        Some(())
    }

    fn add_hoisted(&mut self, launch: &'t SizedLaunch<'a>, position: usize) -> Option<()> {
        let (inputs, outputs) = launch.storages.split_at(launch.input_count);
        let is_small =
            |&output: &StorageId| self.pressure.storages[output].bytes <= self.pressure.live[position] / HOISTED_SHARE;
        outputs.iter().all(|output| is_small(output) && !self.positions.contains_key(output)).then_some(())?;
        self.read_ahead.extend(inputs);
        self.written_apart.extend(outputs);
        self.links.push(Link { launch, cut: None, pace: [1, 1], bands: SmallVec::new() });
        Some(())
    }

    /// The elements from the first row of a link's operand to its last.
    fn reach(&self, (link, operand): (usize, usize)) -> usize {
        let Link { launch, cut: Some(cut), .. } = &self.links[link] else { return 0 };
        let rows = cut.axes[operand].map_or(1, |axis| launch.operands[operand].layout.shape[axis]);
        cut.stride(launch, operand).unsigned_abs() * (rows - 1) + 1
    }

    /// The link and the operand that reach furthest through a banded storage, among those just after its writers.
    fn guide_of(&self, position: usize) -> Option<(usize, usize)> {
        let users = self.links.iter().enumerate().rev().flat_map(|(link, Link { bands, .. })| {
            let is_user = move |operand: &usize| bands[*operand].as_ref().is_some_and(|(of, _)| *of == position);
            (0..bands.len()).filter(is_user).map(move |operand| (link, operand))
        });
        users.take(8).max_by_key(|&user| self.reach(user))
    }

    /// The cut of `launch` whose rows follow one another within a period of its output, at the pace of those of `guide`.
    fn cut_within(&self, launch: &SizedLaunch<'_>, period: usize, guide: (usize, usize)) -> Option<(Cut, [usize; 2])> {
        let view = &launch.operands[launch.input_count].layout;
        let cut = match band::outermost_within(view, period) {
            Some(axis) => Cut::along(launch, axis).filter(|_| view.strides[axis] > 0)?,
            None => (0..view.rank()).filter(|&axis| view.shape[axis] == 1).find_map(|axis| Cut::along(launch, axis))?,
        };
        let Link { launch: other, cut: Some(other_cut), pace: [rows, per], .. } = &self.links[guide.0] else {
            return None;
        };
        let elements = other_cut.stride(other, guide.1).unsigned_abs().checked_mul(other_cut.step(guide.1))?;
        let stride = cut.stride(launch, launch.input_count).max(1) as usize;
        let [rows, per] = [rows.checked_mul(elements.max(1))?, per.checked_mul(stride)?];
        let divisor = gcd(rows, per);
        let is_fine = per / divisor > FINEST_PACE;
        Some((cut, if is_fine { [rows.div_ceil(per), 1] } else { [rows / divisor, per / divisor] }))
    }

    /// For a launch that nothing in the chain reads, the cut whose rows are nearest to a multiple or a fraction of
    /// another's, and the pace that follows from that one's.
    fn cut_like_another(&self, launch: &SizedLaunch<'_>) -> Option<(Cut, [usize; 2])> {
        let cuts = Cut::all(launch);
        let pairs = cuts.iter().flat_map(|cut| self.links.iter().rev().take(NEIGHBOURS).map(move |link| (cut, link)));
        let compare = |(cut, link): (&'_ Cut, &Link<'_, '_>)| {
            let (own, other, [rows, per]) = (cut.rows, link.cut.as_ref()?.rows, link.pace);
            let exact = own.max(other) as f64 / own.min(other) as f64;
            let (ratio, error) = (exact.round() as usize, (exact / exact.round() - 1.0).abs());
            let pace = if own > other { [rows.checked_mul(ratio)?, per] } else { [rows, per.checked_mul(ratio)?] };
            (ratio <= MAX_RATIO).then(|| (error + exact / 1000.0, cut.clone(), pace))
        };
        pairs.filter_map(compare).min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, cut, pace)| (cut, pace))
    }
}

pub(super) fn gcd(a: usize, b: usize) -> usize {
    if a == 0 { b } else { gcd(b % a, a) }
}
