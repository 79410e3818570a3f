//! A region as a list of operations on storages, and the steps that those become.
//!
//! A temporary storage lives from the first operation that uses it to the last, wherever the program kills it.

use std::ops::Range;

use tenstow_core::index::IndexVec;
use tenstow_core::{Result, WithContext};
use tenstow_ir::bytecode::InstructionId;

use super::binder::Binder;
use super::binding::{Location, Repeat, Storage, StorageId};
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
    /// Makes the launches `count` times, with their [parts](Location::Part) further on each time.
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

/// How far the making of steps has come.
struct Progress {
    lives: IndexVec<StorageId, Range<usize>>,
    position: usize,
}

impl Binder<'_> {
    /// Adds the steps of `operations`, and notes the lives of the temporary storages.
    pub fn add_steps(&mut self, operations: Vec<Operation<'_>>) -> Result<()> {
        let progress = &mut Progress { lives: lives(&operations, &self.binding.storages), position: 0 };
        for operation in operations {
            match operation {
                Operation::Launch(launch) => self.add_launch(progress, launch, Self::launch_on_device)?,
                Operation::HostLaunch(launch) => self.add_launch(progress, launch, Self::launch_on_host)?,
                Operation::Transfer { instruction, ends } => {
                    self.using(progress, &ends, |binder| binder.add_transfer(instruction, ends[0], ends[1]))
                }
                Operation::Hold(storages) => self.using(progress, &storages, |_| {}),
                Operation::Repeat { count, launches } => {
                    let first = self.binding.steps.len();
                    launches
                        .into_iter()
                        .try_for_each(|launch| self.add_launch(progress, launch, Self::launch_on_device))?;
                    let steps = first..self.binding.steps.len();
                    self.binding.repeats.extend((count > 1).then_some(Repeat { steps, count }));
                }
            }
        }
        Ok(())
    }

    fn add_launch<'l>(
        &mut self,
        progress: &mut Progress,
        launch: SizedLaunch<'l>,
        add: fn(&mut Self, SizedLaunch<'l>) -> Result<()>,
    ) -> Result<()> {
        let (instruction, storages, first_step) =
            (launch.instruction, launch.storages.clone(), self.binding.steps.len());
        let code = &self.module.executable().code[instruction];
        self.using(progress, &storages, |binder| add(binder, launch))
            .context(|| code.node().map_or("", |node| node))?;
        self.note_launch(instruction, storages, first_step);
        Ok(())
    }

    /// Calls `add` for the next operation, between the starts and the ends of the lives that it bounds.
    fn using<T>(&mut self, progress: &mut Progress, storages: &[StorageId], add: impl FnOnce(&mut Self) -> T) -> T {
        storages.iter().for_each(|&storage| self.wake(storage));
        let outcome = add(self);
        progress.position += 1;
        for &storage in storages.iter().filter(|&&storage| progress.lives[storage].end == progress.position) {
            if self.binding.storages[storage].location == Location::Arena {
                self.end_life(storage);
            }
        }
        outcome
    }
}
