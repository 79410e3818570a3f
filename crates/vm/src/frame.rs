//! What a run carries from one region to the next: its symbols, and the storages that are blocks of their own.

use std::sync::Arc;

use tenstow_core::memory::{Access, Block, MemoryRange, Pool};
use tenstow_core::{Result, WithContext, error};

use crate::binding::{Binding, Extent};
use crate::cache::Kept;
use tenstow_ir::Sizes;
use tenstow_ir::bytecode::Executable;

/// A storage between regions. Its block may have room to spare.
struct Held {
    extent: Extent,
    block: Block,
}

pub(crate) struct Frame {
    pub sizes: Sizes,
    /// What the session keeps from run to run.
    pub kept: Vec<Kept>,
    registers: Vec<Option<Held>>,
    /// The blocks of the region that is running, one for each of its [slots](Binding::slots).
    slots: Vec<Option<Block>>,
}

/// Returns a block to its pool while kernels that use it may still be queued.
fn release(block: Option<Block>) -> Result<()> {
    block.map_or(Ok(()), |block| block.access(Access::Write, || Ok(())))
}

fn reserve(pools: &[Arc<Pool>], device: usize, bytes: usize) -> Result<Block> {
    let block = pools[device].reserve(bytes).context(|| "no room for a tensor that outlives its region")?;
    block.prepare_for_kernels(Access::Write).map(|()| block)
}

impl Frame {
    pub fn new(executable: &Executable) -> Self {
        let sizes = Sizes::new(executable.symbols, &executable.expressions);
        Self { sizes, kept: Vec::new(), registers: Vec::new(), slots: Vec::new() }
    }

    pub fn extent(&self, register: usize) -> Option<Extent> {
        Some(self.registers.get(register)?.as_ref()?.extent)
    }

    /// The memory of the storage in a register.
    pub fn storage(&self, register: usize) -> Result<(Extent, MemoryRange)> {
        let held = self.registers.get(register).and_then(Option::as_ref);
        let Held { extent, block } = held.ok_or_else(|| error!(InvalidModel, "storage {register} is not alive"))?;
        Ok((*extent, block.range().part(0, extent.bytes)))
    }

    pub fn kill(&mut self, register: usize) -> Result<()> {
        release(self.take(register).map(|held| held.block))
    }

    pub fn transfer(&mut self, from: usize, to: usize) -> Result<()> {
        self.take(from).map_or(Ok(()), |held| self.put(to, held))
    }

    /// Lengthens a storage by `bytes`, and returns the new part. If it must move, it gets room for `expected` such parts,
    /// or else doubles, and `copy` brings its contents along.
    pub fn lengthen(
        &mut self,
        register: usize,
        [bytes, expected]: [usize; 2],
        pools: &[Arc<Pool>],
        copy: impl FnOnce(MemoryRange, MemoryRange) -> Result<()>,
    ) -> Result<MemoryRange> {
        let (extent, old) = self.storage(register)?;
        let held = self.registers[register].as_mut().expect("the storage is alive");
        let needed = extent.bytes + bytes;
        if needed > held.block.range().bytes {
            let room = if old.bytes == 0 { bytes.saturating_mul(expected) } else { 2 * old.bytes };
            let block = reserve(pools, extent.device, room.max(needed))?;
            let copied = copy(old, block.range().part(0, old.bytes));
            release(Some(std::mem::replace(&mut held.block, block))).and(copied)?;
        }
        held.extent.bytes = needed;
        Ok(held.block.range().part(extent.bytes, bytes))
    }

    /// Reserves the blocks that a region allocates. It changes nothing else, so it may be tried again.
    pub fn reserve_for(&mut self, binding: &Binding, pools: &[Arc<Pool>]) -> Result<()> {
        self.slots.clear();
        for slot in &binding.slots {
            let fresh = slot.from.is_none().then(|| reserve(pools, slot.extent.device, slot.extent.bytes));
            let block = fresh.transpose().inspect_err(|_| self.slots.clear())?;
            self.slots.push(block);
        }
        Ok(())
    }

    /// Lends a region the storages that it inherits.
    pub fn enter(&mut self, binding: &Binding) {
        for (index, slot) in binding.slots.iter().enumerate() {
            if let Some(register) = slot.from {
                self.slots[index] = self.take(register).map(|held| held.block);
            }
        }
    }

    pub fn slot(&self, index: usize) -> MemoryRange {
        self.slots[index].as_ref().expect("the region has been entered").range()
    }

    pub fn take_slot(&mut self, index: usize) -> Block {
        self.slots[index].take().expect("a storage is returned once")
    }

    /// Takes on what a region that has run leaves for the next.
    pub fn leave(&mut self, binding: &Binding) -> Result<()> {
        binding.sets.iter().for_each(|&(symbol, value)| self.sizes.set(symbol, value));
        for (index, slot) in binding.slots.iter().enumerate() {
            match (self.slots[index].take(), slot.to) {
                (Some(block), Some(register)) => self.put(register, Held { extent: slot.extent, block }),
                (block, _) => release(block),
            }?;
        }
        Ok(())
    }

    /// Frees all that belongs to one run. No kernel may be using it.
    pub fn clear(&mut self) {
        self.registers.clear();
        self.slots.clear();
    }

    fn take(&mut self, register: usize) -> Option<Held> {
        self.registers.get_mut(register)?.take()
    }

    fn put(&mut self, register: usize, held: Held) -> Result<()> {
        if self.registers.len() <= register {
            self.registers.resize_with(register + 1, || None);
        }
        release(self.registers[register].replace(held).map(|old| old.block))
    }
}
