//! What a run carries from one region to the next: its symbols, and the storages that are blocks of their own.

use std::sync::Arc;

use tenstow_core::index::IndexVec;
use tenstow_core::memory::{Access, Block, MemoryRange, Pool, Sizing};
use tenstow_core::{Result, WithContext, error};
use tenstow_ir::bytecode::{DataSizeId, Executable, StorageRegister};
use tenstow_ir::expr::Evaluator;

use super::arguments::Arguments;
use super::kv_cache::KvCaches;
use crate::bind::{Binding, Env, Extent, SlotId, Squeeze};
use crate::pools::Pools;
use crate::weights::ResidencySnapshot;

/// A storage between regions. Its block may have room to spare.
struct Carried {
    extent: Extent,
    block: Block,
}

/// What a run has seen of a size that depends on data.
#[derive(Clone, Copy, Default)]
pub(crate) struct Seen {
    /// The largest value, if it got that far. A float is rounded up.
    pub value: Option<i64>,
    /// The largest bound that the model set.
    pub bound: Option<i64>,
}

pub(crate) struct Frame {
    pub sizes: Evaluator,
    pub seen: IndexVec<DataSizeId, Seen>,
    /// The session's KV caches, which also outlive the run.
    pub kv_caches: KvCaches,
    registers: IndexVec<StorageRegister, Option<Carried>>,
    /// The blocks of the region that is running, one for each of its [slots](Binding::slots).
    slots: IndexVec<SlotId, Option<Block>>,
}

/// Returns a block to its pool while kernels that use it may still be queued.
fn release(block: Option<Block>) -> Result<()> {
    block.map_or(Ok(()), |block| block.access(Access::Write, || Ok(())))
}

/// How much room a storage gets when it has to move in order to grow.
#[derive(Clone, Copy)]
pub(crate) enum Headroom {
    /// Room for so many parts like the first, and after that for twice as many as it has.
    Parts(usize),
    /// A power of two, so that smaller parts never lead to more room.
    PowerOfTwo,
    /// As `PowerOfTwo`, for a plan that must hold for smaller parts too. With those the storage may move later, so its
    /// block goes on counting the one of half the size that it would move from.
    WorstCase,
}

fn reserve(pool: &Arc<Pool>, bytes: usize) -> Result<Block> {
    // Cached blocks go first, so that the peak follows from the live ones alone.
    pool.make_room(bytes, Sizing::Page);
    let block = pool.reserve_page(bytes).context(|| "no room for a tensor that outlives its region")?;
    block.prepare_for_kernels(Access::Write).map(|()| block)
}

impl Frame {
    pub fn new(program: &Executable) -> Self {
        let (kv_caches, registers, slots) = Default::default();
        let (sizes, seen) =
            (Evaluator::new(program.symbols, &program.expressions), vec![Seen::default(); program.data_sizes.len()]);
        Self { sizes, seen: seen.into(), kv_caches, registers, slots }
    }

    /// Calls `bind` with what the binder needs to know of the frame.
    pub fn with_env<T>(
        &mut self,
        residency: &ResidencySnapshot,
        Arguments { texture_edges, demand, .. }: &Arguments,
        squeeze: Squeeze,
        bind: impl FnOnce(Env<'_>) -> T,
    ) -> T {
        let inherited = &|register: StorageRegister| Some(self.registers.get(register)?.as_ref()?.extent);
        let (sizes, kv_caches, demand) = (&mut self.sizes, &self.kv_caches.layouts, demand.as_ref());
        bind(Env { sizes, inherited, kv_caches, residency, texture_edges, demand, squeeze })
    }

    /// The storage in a register, and its memory.
    pub fn storage(&self, register: StorageRegister) -> Result<(Extent, MemoryRange)> {
        let carried = self.registers.get(register).and_then(Option::as_ref);
        let Carried { extent, block } =
            carried.ok_or_else(|| error!(InvalidModel, "storage {register} is not alive"))?;
        Ok((*extent, block.range().part(0, extent.bytes)))
    }

    pub fn kill(&mut self, register: StorageRegister) -> Result<()> {
        release(self.take(register).map(|carried| carried.block))
    }

    pub fn move_storage(&mut self, from: StorageRegister, to: StorageRegister) -> Result<()> {
        self.take(from).map_or(Ok(()), |carried| self.put(to, carried))
    }

    /// Lengthens a storage by `bytes`, and returns the new part. If it must move, it gets `headroom`, and
    /// `copy` brings its contents along.
    pub fn lengthen(
        &mut self,
        register: StorageRegister,
        bytes: usize,
        headroom: Headroom,
        pools: &Pools,
        copy: impl FnOnce(MemoryRange, MemoryRange) -> Result<()>,
    ) -> Result<MemoryRange> {
        let (extent, old) = self.storage(register)?;
        let carried = self.registers[register].as_mut().expect("the storage is alive");
        let needed = extent.bytes + bytes;
        if needed > carried.block.range().bytes {
            let (pool, power) = (&pools[extent.device], needed.checked_next_power_of_two().unwrap_or(needed));
            let (room, margin) = match headroom {
                Headroom::Parts(count) if old.bytes == 0 => (bytes.saturating_mul(count).max(needed), 0),
                Headroom::Parts(_) => ((2 * old.bytes).max(needed), 0),
                Headroom::PowerOfTwo => (power, 0),
                Headroom::WorstCase => (power, pool.largest_page(power / 2)),
            };
            let mut block = reserve(pool, room.saturating_add(margin))?;
            block.truncate(room);
            let copied = copy(old, block.range().part(0, old.bytes));
            release(Some(std::mem::replace(&mut carried.block, block))).and(copied)?;
        }
        carried.extent.bytes = needed;
        Ok(carried.block.range().part(extent.bytes, bytes))
    }

    /// By how many bytes a storage can be lengthened without moving.
    pub fn spare_bytes(&self, register: StorageRegister) -> usize {
        self.registers[register].as_ref().map_or(0, |carried| carried.block.range().bytes - carried.extent.bytes)
    }

    /// Lengthens a storage of a dry run by some of its [spare bytes](Frame::spare_bytes).
    pub fn use_spare_bytes(&mut self, register: StorageRegister, bytes: usize) {
        self.registers[register].iter_mut().for_each(|carried| carried.extent.bytes += bytes);
    }

    /// Reserves the blocks that a region allocates for its slots. It changes nothing else, so it may be tried again.
    pub fn reserve_slots(&mut self, binding: &Binding, pools: &Pools) -> Result<()> {
        self.slots.clear();
        for slot in &binding.slots {
            let fresh = slot.from.is_none().then(|| reserve(&pools[slot.extent.device], slot.extent.bytes));
            let block = fresh.transpose().inspect_err(|_| self.slots.clear())?;
            self.slots.push(block);
        }
        Ok(())
    }

    /// Lends a region the storages that it inherits.
    pub fn enter(&mut self, binding: &Binding) {
        for (id, slot) in binding.slots.iter_enumerated() {
            if let Some(register) = slot.from {
                self.slots[id] = self.take(register).map(|carried| carried.block);
            }
        }
    }

    /// The memory of a slot of the region that is running.
    pub fn slot(&self, id: SlotId) -> MemoryRange {
        self.slots[id].as_ref().expect("the region has been entered").range()
    }

    /// Takes the block of a slot that the program returns.
    pub fn take_slot(&mut self, id: SlotId) -> Block {
        self.slots[id].take().expect("a storage is returned once")
    }

    /// Takes on the symbols and storages that a region which has run leaves for the next.
    pub fn leave(&mut self, binding: &Binding) -> Result<()> {
        binding.sets.iter().for_each(|&(symbol, value)| self.sizes.set(symbol, value));
        for (id, slot) in binding.slots.iter_enumerated() {
            match (self.slots[id].take(), slot.to) {
                (Some(block), Some(register)) => self.put(register, Carried { extent: slot.extent, block }),
                (block, _) => release(block),
            }?;
        }
        Ok(())
    }

    /// The storages that the registers hold between regions.
    pub fn extents(&self) -> impl Iterator<Item = Extent> {
        self.registers.iter().flatten().map(|carried| carried.extent)
    }

    /// The blocks that belong to one run.
    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.registers.iter().flatten().map(|carried| &carried.block).chain(self.slots.iter().flatten())
    }

    /// Frees all that belongs to one run, whose kernels have finished or are pending on those blocks.
    pub fn clear(&mut self) {
        self.registers.clear();
        self.slots.clear();
    }

    fn take(&mut self, register: StorageRegister) -> Option<Carried> {
        self.registers.get_mut(register)?.take()
    }

    fn put(&mut self, register: StorageRegister, carried: Carried) -> Result<()> {
        if self.registers.len() <= register {
            self.registers.resize_with(register.index() + 1, || None);
        }
        release(self.registers[register].replace(carried).map(|old| old.block))
    }
}
