//! How much of the arena a region's tensors take at each of its operations, when nothing runs in tiles.

use std::ops::Range;

use tenstow_core::Layout;
use tenstow_core::index::IndexVec;

use crate::bind::binding::{Location, Storage, StorageId};
use crate::bind::launch::SizedLaunch;
use crate::bind::operations::{Operation, lives};

pub(super) struct Pressure<'t, 'a> {
    pub operations: &'t [Operation<'a>],
    pub storages: &'t IndexVec<StorageId, Storage>,
    /// For each storage, the operations from the first that uses it to the last.
    lives: IndexVec<StorageId, Range<usize>>,
    /// The storages that the region allocates, in order.
    allocated: &'t [StorageId],
    /// The bytes that are live at each operation.
    pub live: Vec<usize>,
    /// The bytes that are handed on before each operation, and after the last.
    pub handed_on: Vec<usize>,
}

impl<'t, 'a> Pressure<'t, 'a> {
    pub fn new(
        operations: &'t [Operation<'a>],
        storages: &'t IndexVec<StorageId, Storage>,
        allocated: &'t [StorageId],
    ) -> Self {
        let lives = lives(operations, storages);
        let count = operations.iter().flat_map(Operation::uses).count();
        let (mut born, mut dying) = (vec![0u128; count], vec![0u128; count]);
        for (life, storage) in lives.iter().zip(storages).filter(|(life, _)| !life.is_empty()) {
            let bytes = if storage.location == Location::Arena { storage.bytes as u128 } else { 0 };
            born[life.start] += bytes;
            dying[life.end - 1] += bytes;
        }
        let (mut live, mut handed_on, mut bytes) = (Vec::new(), vec![0], 0);
        let clamped = |bytes: u128| bytes.min(isize::MAX as u128) as usize;
        for (born, dying) in born.into_iter().zip(dying) {
            live.push(clamped(bytes + born));
            bytes = bytes + born - dying;
            handed_on.push(clamped(bytes));
        }
        Self { operations, storages, lives, allocated, live, handed_on }
    }

    /// The number of a storage's elements.
    pub fn len(&self, storage: StorageId) -> usize {
        self.storages[storage].bytes / self.storages[storage].dtype.size()
    }

    /// Whether a storage holds nothing before the operation at `start`.
    pub fn is_born_from(&self, storage: StorageId, start: usize) -> bool {
        self.lives[storage].start >= start && self.allocated.binary_search(&storage).is_ok()
    }

    /// Whether a storage is needed from the operation at `end` on.
    pub fn outlives(&self, storage: StorageId, end: usize) -> bool {
        self.lives[storage].end > end || self.storages[storage].location != Location::Arena
    }

    /// Whether a launch either leaves what it reads alone, or replaces the whole of it element by element.
    pub fn can_be_banded(&self, launch: &SizedLaunch<'_>) -> bool {
        let (output, view) = (launch.storages[launch.input_count], &launch.operands[launch.input_count].layout);
        let is_replaced = |input: &Layout| input.same_elements(view) && view.len() == self.len(output);
        let mut inputs = launch.storages.iter().zip(&launch.operands).take(launch.input_count);
        inputs.all(|(&storage, input)| storage != output || is_replaced(&input.layout))
    }
}
