//! A region as a list of operations on storages, which tiles can rewrite before they become steps.

use std::ops::Range;

use tenstow_core::index::IndexVec;
use tenstow_ir::bytecode::InstructionId;

use super::binding::{Storage, StorageId};
use super::launch::SizedLaunch;

/// Work whose sizes are known.
pub(super) enum Operation<'a> {
    Launch(SizedLaunch<'a>),
    /// A launch that runs on the host because its device does not support it.
    HostLaunch(SizedLaunch<'a>),
    /// Copies a whole storage between the host and another device.
    Transfer {
        instruction: InstructionId,
        ends: [StorageId; 2],
    },
    /// Makes the launches `count` times, with their [parts](super::Location::Part) further on each time.
    Repeat {
        count: usize,
        launches: Vec<SizedLaunch<'a>>,
    },
    /// Does nothing, but counts as a use of the storages, which so live through the repeats between two of these.
    Hold(Vec<StorageId>),
}

impl Operation<'_> {
    /// The storages that the operation uses, in one list for each of its launches.
    pub fn uses(&self) -> impl Iterator<Item = &[StorageId]> {
        let (own, repeated): (Option<&[StorageId]>, &[SizedLaunch<'_>]) = match self {
            Self::Launch(launch) | Self::HostLaunch(launch) => (Some(&launch.storages), &[]),
            Self::Transfer { ends, .. } => (Some(ends), &[]),
            Self::Repeat { launches, .. } => (None, launches),
            Self::Hold(storages) => (Some(storages), &[]),
        };
        own.into_iter().chain(repeated.iter().map(|launch| &launch.storages[..]))
    }
}

/// For each storage, the operations from the first that uses it to the last. Each launch of a repeat counts as one.
pub(super) fn lives(
    operations: &[Operation<'_>],
    storages: &IndexVec<StorageId, Storage>,
) -> IndexVec<StorageId, Range<usize>> {
    let mut lives: IndexVec<StorageId, _> = vec![0..0; storages.len()].into();
    for (position, used) in operations.iter().flat_map(Operation::uses).enumerate() {
        for &storage in used {
            let first = if lives[storage].is_empty() { position } else { lives[storage].start };
            lives[storage] = first..position + 1;
        }
    }
    lives
}
