//! Turns a region's operations into steps. A temporary storage lives from the first step that uses it to the last, wherever
//! the program kills it.

use std::ops::Range;

use tenstow_core::index::IndexVec;
use tenstow_core::{Result, WithContext};

use super::arena::{Life, Temporary};
use super::binder::Binder;
use super::binding::{Location, Repeat, Storage, StorageId};
use super::launch::SizedLaunch;
use super::operations::{Operation, lives};
use super::tiles;

/// How far the making of steps has come.
struct Progress {
    lives: IndexVec<StorageId, Range<usize>>,
    position: usize,
}

impl<'a> Binder<'a> {
    /// The region's operations, in tiles if the run wants that.
    pub fn tiled_operations(&mut self) -> Vec<Operation<'a>> {
        let mut operations = std::mem::take(&mut self.operations);
        self.binding.untiled_bytes = tiles::peak_bytes(&operations, &self.binding.storages);
        self.binding.tensor_bytes = self.binding.untiled_bytes;
        if let Some(target) = self.env.squeeze.tile_target {
            let is_allocated = |&storage: &StorageId| matches!(self.lives[storage], Life::Unused(_));
            let allocated: Vec<_> = self.lives.indices().filter(is_allocated).collect();
            for storage in tiles::rewrite(&mut operations, &self.binding.storages, &allocated, target) {
                let id = self.add_storage(storage);
                if storage.location == Location::Arena {
                    self.lives[id] = Life::Unused(None);
                }
            }
            self.binding.tensor_bytes = tiles::peak_bytes(&operations, &self.binding.storages);
        }
        operations
    }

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

    /// Adds a temporary buffer, whose life starts at the next step.
    pub fn begin_life(&mut self, storage: Storage) -> StorageId {
        let storage = self.add_storage(storage);
        self.lives[storage] = Life::Unused(None);
        self.wake(storage);
        storage
    }

    /// Starts the life of a storage at the next step, if the region allocates it and no step has used it yet.
    fn wake(&mut self, storage: StorageId) {
        if let Life::Unused(image) = self.lives[storage] {
            let now = self.binding.steps.len();
            self.binding.allocated.push(storage);
            self.lives[storage] = Life::Live(Temporary { storage, first: now, last: now, image });
        }
    }

    /// Ends the life of a temporary storage with the latest step. Any other storage is left alone.
    pub fn end_life(&mut self, storage: StorageId) {
        if let Life::Live(life) = std::mem::replace(&mut self.lives[storage], Life::Elsewhere) {
            let last = life.first.max(self.binding.steps.len().saturating_sub(1));
            self.temporaries.push(Temporary { last, ..life });
        }
    }
}
