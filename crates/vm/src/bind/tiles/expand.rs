//! Writes a group out as operations. Tiles that differ only in where they lie are one stretch of launches that is
//! repeated, so a binding does not grow with their number.

use std::borrow::Cow;
use std::collections::HashMap;

use tenstow_core::primitive::{Binary, Op, Primitive, Program, Reduction, Step};
use tenstow_core::{Layout, Operand};

use super::band::in_band;
use super::chain::Link;
use super::cut::Cut;
use super::group::{Group, Home, Tile};
use crate::bind::binding::{Location, Storage, StorageId};
use crate::bind::launch::SizedLaunch;
use crate::bind::operations::Operation;

/// The most stretches of one group. The tiles near each end differ, as do those around each seam of a concatenation.
const MAX_STRETCHES: usize = 24;

/// Neighbouring tiles that are alike.
struct Stretch {
    first: Tile,
    count: usize,
    /// The numbers that the tiles have in common.
    form: Vec<usize>,
    /// For each operand of each link, its first row in the first tile, and how many rows each tile is further on.
    starts: Vec<isize>,
    advances: Vec<isize>,
}

pub(super) struct Expansion<'g, 'c, 't, 'a> {
    group: &'g Group<'c, 't, 'a>,
    /// The storages that the tiles add, which follow those of the region.
    added: &'g mut Vec<Storage>,
    /// For each storage that the tiles read from a copy, that copy.
    copies: HashMap<StorageId, StorageId>,
    operations: Vec<Operation<'a>>,
}

impl<'g, 'c, 't, 'a> Expansion<'g, 'c, 't, 'a> {
    /// The operations of `group` in tiles of `size` units, unless those are too varied.
    pub fn of(group: &'g Group<'c, 't, 'a>, size: usize, added: &'g mut Vec<Storage>) -> Option<Vec<Operation<'a>>> {
        let stretches = stretches(group, size)?;
        let mut expansion = Self { group, added, copies: HashMap::new(), operations: Vec::new() };
        let hoisted = group.links.iter().rev().filter(|link| link.cut.is_none());
        expansion.operations.extend(hoisted.map(|link| Operation::Launch(link.launch.clone())));
        expansion.add_copies();
        let mut held = group.storages_at(Home::Whole);
        held.extend(expansion.copies.values());
        held.sort_unstable();
        expansion.operations.push(Operation::Hold(held.clone()));
        for (index, stretch) in stretches.iter().enumerate() {
            expansion.add_stretch(stretch, index == 0)?;
        }
        expansion.operations.push(Operation::Hold(held));
        group.links.iter().for_each(|link| expansion.finish_mean(link));
        Some(expansion.operations)
    }

    fn add_storage(&mut self, storage: Storage) -> StorageId {
        self.added.push(storage);
        self.group.pressure.storages.next_idx() + (self.added.len() - 1)
    }

    fn storage(&self, id: StorageId) -> Storage {
        let known = self.group.pressure.storages;
        known.get(id).copied().unwrap_or_else(|| self.added[id.index() - known.len()])
    }

    fn add_temporary(&mut self, like: StorageId, bytes: usize) -> StorageId {
        let Storage { device, dtype, .. } = self.storage(like);
        self.add_storage(Storage::in_arena(device, dtype, bytes))
    }

    /// Copies what the tiles write over while others still need it, and the streamed weights of which each takes a part.
    fn add_copies(&mut self) {
        let group = self.group;
        for (index, Link { launch, cut, .. }) in group.links.iter().enumerate() {
            let Some(cut) = cut else { continue };
            for (operand, &storage) in launch.storages.iter().enumerate() {
                if self.is_copied(index, cut, operand) && !self.copies.contains_key(&storage) {
                    let copy = self.add_temporary(storage, self.storage(storage).bytes);
                    let all =
                        Operand::strided(self.storage(storage).dtype, Layout::dense(&[group.pressure.len(storage)]));
                    let launch = SizedLaunch::copy(launch.instruction, (storage, all.clone()), (copy, all));
                    self.operations.push(Operation::Launch(launch));
                    self.copies.insert(storage, copy);
                }
            }
        }
    }

    fn is_copied(&self, index: usize, cut: &Cut, operand: usize) -> bool {
        let launch = self.group.links[index].launch;
        let is_streamed = matches!(self.storage(launch.storages[operand]).location, Location::Streamed(_));
        self.group.home(index, operand) == Home::Copy || is_streamed && cut.stride(launch, operand) != 0
    }

    fn add_stretch(&mut self, Stretch { first: tile, count, advances, .. }: &Stretch, is_first: bool) -> Option<()> {
        let (group, mut launches) = (self.group, Vec::new());
        let (mut bands, mut advances) = (vec![None; tile.bands.len()], &advances[..]);
        for (index, link) in group.links.iter().enumerate().rev() {
            let (Some(cut), rows @ std::ops::Range { start, end }) = (&link.cut, &tile.rows[index]) else { continue };
            if start >= end {
                continue;
            }
            let mut launch = cut.narrow(link.launch, rows);
            // How many elements further on each operand lies in the next tile.
            let mut moves = vec![0; launch.operands.len()];
            for (operand, &advance) in advances.split_off(..moves.len())?.iter().enumerate() {
                let (storage, view) = (launch.storages[operand], &mut launch.operands[operand].layout);
                match link.bands[operand].as_ref().filter(|_| group.home(index, operand) == Home::Band) {
                    Some(&(position, _)) => {
                        let band = &tile.bands[position];
                        *view = in_band(view, group.banded[position].period, band);
                        let add = || self.add_temporary(storage, group.band_bytes(position, band));
                        launch.storages[operand] = *bands[position].get_or_insert_with(add);
                    }
                    None => {
                        moves[operand] = advance * cut.stride(link.launch, operand);
                        if self.is_copied(index, cut, operand) {
                            launch.storages[operand] = self.copies[&storage];
                        }
                    }
                }
            }
            let combination = cut.is_reduced().then(|| self.reduce_partly(&mut launch, is_first)).flatten();
            for mut piece in without_gaps(launch, 0)? {
                (0..moves.len()).for_each(|operand| self.keep_moving(&mut piece, operand, moves[operand]));
                launches.push(piece);
            }
            launches.extend(combination);
        }
        self.operations.push(Operation::Repeat { count: *count, launches });
        Some(())
    }

    /// Has an operand be a part of its storage that moves on by `elements` with each repeat.
    fn keep_moving(&mut self, launch: &mut SizedLaunch<'_>, operand: usize, elements: isize) {
        let (whole, view) = (launch.storages[operand], &mut launch.operands[operand].layout);
        if let Some(span) = view.span().filter(|_| elements != 0) {
            let storage @ Storage { dtype, .. } = self.storage(whole);
            let location = Location::Part { whole, advance: elements * dtype.size() as isize };
            let [offset, bytes] = [span.start, span.len()].map(|elements| elements * dtype.size());
            view.offset -= span.start;
            launch.storages[operand] = self.add_storage(Storage { location, offset, bytes, ..storage });
        }
    }

    /// Has a reduction give a partial result. After the first tile that goes to a storage of its own, and this returns the
    /// launch that combines it with the others.
    fn reduce_partly(&mut self, launch: &mut SizedLaunch<'a>, is_first: bool) -> Option<SizedLaunch<'a>> {
        let Primitive::Reduce { op, axes } = *launch.primitive else {
            unreachable!("only a reduction combines its rows")
        };
        launch.primitive =
            Cow::Owned(Primitive::Reduce { op: if op == Reduction::Mean { Reduction::Sum } else { op }, axes });
        if is_first {
            return None;
        }
        let total = (launch.storages[1], launch.operands[1].clone());
        launch.operands[1].layout = Layout::dense(&total.1.layout.shape);
        launch.storages[1] = self.add_temporary(total.0, total.1.layout.len() * total.1.dtype.size());
        let partial = (launch.storages[1], launch.operands[1].clone());
        Some(update(launch, op.combiner(total.1.dtype).0, Op::Input(1), vec![total.clone(), partial, total]))
    }

    /// Divides the total of a mean whose rows were added up tile by tile.
    fn finish_mean(&mut self, Link { launch, cut, .. }: &Link<'_, 'a>) {
        if let Primitive::Reduce { op: Reduction::Mean, .. } = *launch.primitive
            && cut.as_ref().is_some_and(Cut::is_reduced)
        {
            let count = (launch.operands[0].layout.len() / launch.operands[1].layout.len()) as f64;
            let operands = vec![(launch.storages[1], launch.operands[1].clone()); 2];
            self.operations.push(Operation::Launch(update(launch, Binary::Div, Op::Constant(count.into()), operands)));
        }
    }
}

/// The tiles of a group, with those that are alike taken together. The first stands alone, since it starts the lives of
/// the results.
fn stretches(group: &Group<'_, '_, '_>, size: usize) -> Option<Vec<Stretch>> {
    let mut stretches: Vec<Stretch> = Vec::new();
    for index in 0..group.units.div_ceil(size) {
        let tile = group.tile(size, index);
        let (form, starts) = describe(group, &tile);
        if let [_, .., last] = &mut stretches[..]
            && last.form == form
        {
            let moved = starts.iter().zip(&last.starts).map(|(now, first)| now - first);
            if last.count == 1 {
                last.advances = moved.clone().collect();
            }
            if moved.eq(last.advances.iter().map(|advance| advance * last.count as isize)) {
                last.count += 1;
                continue;
            }
        }
        (stretches.len() < MAX_STRETCHES).then_some(())?;
        stretches.push(Stretch { first: tile, count: 1, form, advances: vec![0; starts.len()], starts });
    }
    Some(stretches)
}

/// All that the kernels of a tile depend on, and the first row of each operand.
fn describe(group: &Group<'_, '_, '_>, tile: &Tile) -> (Vec<usize>, Vec<isize>) {
    let (mut form, mut starts) = (tile.bands.iter().map(|band| band.len()).collect::<Vec<_>>(), Vec::new());
    for (index, (link, rows)) in group.links.iter().zip(&tile.rows).enumerate().rev() {
        form.push(rows.len());
        let Some(cut) = link.cut.as_ref().filter(|_| !rows.is_empty()) else { continue };
        form.extend(cut.padding(rows));
        for (operand, bands) in link.bands.iter().enumerate() {
            let reached = cut.reached(operand, rows);
            form.push(reached.len());
            starts.push(reached.start as isize);
            if let Some((position, _)) = bands.as_ref().filter(|_| group.home(index, operand) == Home::Band) {
                let moved = reached.start as isize * cut.stride(link.launch, operand);
                form.push(moved.wrapping_sub_unsigned(tile.bands[*position].start) as usize);
            }
        }
    }
    (form, starts)
}

/// `launch`, or if its output has gaps that its primitive does not allow, one launch for each index from `axis` on that
/// closes them.
fn without_gaps(launch: SizedLaunch<'_>, axis: usize) -> Option<Vec<SizedLaunch<'_>>> {
    if launch.as_launch().check().is_ok() {
        return Some(vec![launch]);
    }
    let cut = (axis < launch.operands[launch.input_count].layout.rank()).then(|| Cut::along(&launch, axis))??;
    let pieces = (0..cut.rows).map(|row| without_gaps(cut.narrow(&launch, &(row..row + 1)), axis + 1));
    Some(pieces.collect::<Option<Vec<_>>>()?.concat())
}

/// The launch that combines its first operand with `other` in place, on behalf of `reduction`.
fn update<'a>(
    reduction: &SizedLaunch<'_>,
    op: Binary,
    other: Op,
    operands: Vec<(StorageId, Operand)>,
) -> SizedLaunch<'a> {
    let steps = [Op::Input(0), other, Op::Binary(op, 0, 1)].map(|op| Step { op, dtype: operands[0].1.dtype }).into();
    let (input_count, (storages, operands)) = (operands.len() - 1, operands.into_iter().unzip());
    let primitive = Cow::Owned(Primitive::Map(Program { steps }));
    SizedLaunch { instruction: reduction.instruction, primitive, operands, storages, input_count, dims: Vec::new() }
}
