//! Runs chains of launches in tiles, so that the tensors between them never exist whole.
//!
//! It works on a region's operations, whose sizes are known, so it serves every program and every device alike. A new
//! primitive joins in by getting an arm in [`cut`]. Each part imports only those above it.
//!
//! | Part | Job |
//! |---|---|
//! | [`pressure`] | The bytes that are live at each operation without tiles |
//! | [`cut`] | The axes along which one launch splits |
//! | [`band`] | The part of a storage that a tile needs |
//! | [`chain`] | The cuts of the launches that feed a launch |
//! | [`group`] | The rows, the memory and the cost of a chain's tiles |
//! | [`search`] | Which groups run in tiles, and how large those are |
//! | [`expand`] | The launches of the tiles |

mod band;
mod chain;
mod cut;
mod expand;
mod group;
mod pressure;
mod search;

use tenstow_core::index::IndexVec;

use self::chain::Chain;
use self::expand::Expansion;
use self::group::Group;
use self::pressure::Pressure;
use self::search::Choice;
use super::binding::{Storage, StorageId};
use super::operations::Operation;

/// The most bytes of tensors that are live in the arena at one of `operations`.
pub(super) fn peak_bytes(operations: &[Operation<'_>], storages: &IndexVec<StorageId, Storage>) -> usize {
    Pressure::new(operations, storages, &[]).live.into_iter().max().unwrap_or(0)
}

/// Rewrites `operations` so that no more than `target` bytes of tensors are live in the arena, or as few as can be.
/// `allocated` lists the storages that the region allocates. Returns the storages that the tiles need beside `storages`.
pub(super) fn rewrite(
    operations: &mut Vec<Operation<'_>>,
    storages: &IndexVec<StorageId, Storage>,
    allocated: &[StorageId],
    target: usize,
) -> Vec<Storage> {
    let (pressure, mut added) = (Pressure::new(operations, storages, allocated), Vec::new());
    let expand = |Choice { positions, cut, size, .. }| {
        let chain = Chain::new(&pressure, positions.start, positions.end, cut);
        let mut group = Group::new(&pressure, &chain, positions.start)?;
        // Fewer tiles are less varied.
        let sizes = std::iter::successors(Some(size), |size| Some(2 * size)).take_while(|&size| size < group.units);
        let tiled = sizes.collect::<Vec<_>>().into_iter().find_map(|size| {
            group.find_halos(size);
            Expansion::of(&group, size, &mut added)
        });
        Some((positions, tiled?))
    };
    let mut groups =
        search::choose(&pressure, target).into_iter().filter_map(expand).collect::<Vec<_>>().into_iter().peekable();
    let mut untiled = std::mem::take(operations).into_iter().enumerate();
    while let Some((position, operation)) = untiled.next() {
        match groups.next_if(|(positions, _)| positions.start == position) {
            Some((positions, tiled)) => {
                untiled.by_ref().take(positions.len() - 1).for_each(drop);
                operations.extend(tiled);
            }
            None => operations.push(operation),
        }
    }
    added
}
