//! The effects of a dry run, which makes a run's allocations, launches nothing, and notes what its memory holds.

use std::collections::HashMap;
use std::sync::Arc;

use tenstow_core::index::IndexVec;
use tenstow_core::memory::{Block, MemoryRange, Pool, Sizing};
use tenstow_core::{DeviceId, PerDevice, Result, WithContext, byte_size};
use tenstow_ir::bytecode::{DataSizeId, HostFallback, InputId, OutputId};

use super::assumptions::Corner;
use super::loops::Watch;
use super::report::{ENDLESS, Fallback};
use crate::bind::{ArenaAllocation, Binding, StorageId, Work, arena_allocations};
use crate::exec::{ArenaPolicy, Effects, Frame, LockedWorkspace, Loop, Passage, ReadSource, ReadyRegion};
use crate::module::Module;
use crate::pools::Pools;
use crate::weights::PinnedWeights;

/// A dry run follows loops for this many jumps and regions, since one may never end.
const MAX_JUMPS: usize = 1 << 19;

/// An endless loop whose memory has not settled after this many iterations needs a bound from the user.
const MAX_UNSETTLED: i64 = 16;

/// The bytes of each input, where they are known.
pub(super) type InputData<'a> = IndexVec<InputId, Option<&'a [u8]>>;

/// A block that stands for an input or an output.
pub(super) struct TensorBlock {
    pub device: DeviceId,
    pub block: Block,
}

/// What a dry run has seen on one device.
#[derive(Default)]
pub(super) struct Observed {
    /// The size of the largest arena that any region needed.
    pub arena_bytes: usize,
    /// The lower bound on the size of that arena.
    pub arena_floor_bytes: usize,
    /// The contents of that arena.
    pub allocations: Vec<ArenaAllocation>,
    /// The most bytes of weights that were not resident for some region.
    pub streamed_bytes: usize,
    pub texture_bytes: usize,
    pub fallbacks: Vec<Fallback>,
}

pub(super) struct DryRun<'a, 'c> {
    module: &'a Module,
    pools: &'a Pools,
    data: &'a InputData<'a>,
    /// The values of the sizes that depend on data, if the run is to go on past them.
    corner: Option<&'a mut Corner<'c>>,
    /// How many times a size has been taken at its bound.
    pub assumed: usize,
    /// Each loop that has been entered, with the value of `assumed` before its first iteration.
    loops: HashMap<DataSizeId, (Watch, usize)>,
    /// How many more jumps and regions the run follows.
    pub jumps_left: usize,
    pub outputs: Vec<TensorBlock>,
    pub observed: PerDevice<Observed>,
}

impl<'a, 'c> DryRun<'a, 'c> {
    pub fn new(
        module: &'a Module,
        pools: &'a Pools,
        data: &'a InputData<'a>,
        corner: Option<&'a mut Corner<'c>>,
    ) -> Self {
        let mut observed = module.devices().map(|_| Observed::default());
        // A node may have been lowered to several launches in a row.
        let mut fallbacks: Vec<_> = module.executable().fallbacks.iter().collect();
        fallbacks.dedup_by_key(|fallback| (fallback.device, &fallback.node));
        for HostFallback { node, device, reason } in fallbacks.into_iter().cloned() {
            observed[device].fallbacks.push(Fallback { node, reason, copied_bytes: 0 });
        }
        Self {
            module,
            pools,
            data,
            corner,
            assumed: 0,
            loops: HashMap::new(),
            jumps_left: MAX_JUMPS,
            outputs: Vec::new(),
            observed,
        }
    }

    /// Charges each transfer to the node that needs its data on the host, or else to the one that wrote it there.
    fn charge_transfers(&mut self, binding: &Binding) {
        let mut writers: IndexVec<StorageId, Option<&Arc<str>>> = vec![None; binding.storages.len()].into();
        for step in &binding.steps {
            let node = self.module.executable().code[step.instruction].node();
            if let Work::Transfer { from, to } = step.work
                && !binding.is_idle(&step.work)
            {
                let is_download = binding.storages[to].device == self.module.devices().host();
                let cause = if is_download { node } else { writers[from] };
                let mut fallbacks = self.observed.iter_mut().flat_map(|observed| &mut observed.fallbacks);
                if let Some(fallback) = fallbacks.find(|fallback| Some(&fallback.node) == cause) {
                    fallback.copied_bytes += binding.storages[to].bytes;
                }
            }
            step.work.outputs().iter().for_each(|&output| writers[output] = node);
        }
    }
}

/// A block of `bytes` that takes as much of `pool` as any smaller one could.
fn reserve_worst_case(pool: &Arc<Pool>, bytes: usize) -> Result<Block> {
    pool.make_room(pool.largest_page(bytes), Sizing::Exact);
    let mut block = pool.alloc(pool.largest_page(bytes))?;
    block.truncate(bytes);
    Ok(block)
}

impl Effects for DryRun<'_, '_> {
    fn proceeds(&mut self) -> Result<bool> {
        self.jumps_left = self.jumps_left.saturating_sub(1);
        Ok(self.jumps_left > 0)
    }

    fn read(&mut self, from: ReadSource, bytes: &mut [u8], _: &LockedWorkspace<'_>) -> Result<bool> {
        let ReadSource::Input(input) = from else { return Ok(false) };
        Ok(self.data[input].filter(|data| data.len() == bytes.len()).map(|data| bytes.copy_from_slice(data)).is_some())
    }

    fn assume(&mut self, size: DataSizeId, bound: Option<i64>) -> Option<i64> {
        self.assumed += 1;
        self.corner.as_mut()?.take(size, bound)
    }

    fn has_assumed(&self) -> bool {
        self.assumed > 0
    }

    fn enter(&mut self, Loop { counter, trips, body }: Loop, frame: &mut Frame) -> Passage {
        let (program, symbol) = (self.module.executable(), self.module.executable().data_sizes[counter].symbol);
        let (watch, assumed_before) =
            self.loops.entry(counter).or_insert_with(|| (Watch::new(program, body, symbol), 0));
        let count = frame.sizes.get(symbol);
        if count == 0 {
            *assumed_before = self.assumed;
        }
        let end = self.corner.as_ref().and_then(|corner| corner.highest(counter, Some(trips))).unwrap_or(trips);
        if count >= end {
            self.assumed += 1;
            return Passage::Leave;
        }
        // The copies of a host fallback are added up over the iterations.
        let may_skip = program.fallbacks.is_empty() || self.assumed > 0;
        let is_endless = end >= ENDLESS && self.assumed > *assumed_before;
        match may_skip && watch.skip(frame, self.pools, if is_endless { count } else { end }) {
            true if is_endless => Passage::Leave,
            false if is_endless && count > MAX_UNSETTLED => Passage::Unknown,
            _ => Passage::Iterate,
        }
    }

    fn copy(&mut self, _: DeviceId, _: MemoryRange, _: MemoryRange) -> Result<()> {
        Ok(())
    }

    fn release_outputs(&mut self) {
        self.outputs.clear();
    }

    /// A real run keeps the outputs that an earlier attempt at its last region got, and there are no others.
    fn reset_outputs(&mut self, _: &Binding) -> Result<()> {
        Ok(())
    }

    fn reserve_outputs(&mut self, binding: &Binding, policy: ArenaPolicy) -> Result<()> {
        let outputs = self.module.executable().outputs.iter().zip(&binding.outputs);
        for (spec, output) in outputs.filter(|(_, output)| output.is_fresh()).skip(self.outputs.len()) {
            let (pool, bytes) = (&self.pools[output.device], byte_size(spec.dtype, &output.shape)?);
            pool.make_room(bytes, Sizing::Slot);
            // Outputs do without padding where a limit has no room for it.
            let padded =
                (self.assumed > 0 && policy != ArenaPolicy::PerRegion).then(|| reserve_worst_case(pool, bytes).ok());
            let block = padded
                .flatten()
                .map_or_else(|| pool.reserve(bytes), Ok)
                .context(|| format!("no room for output '{}'", spec.name))?;
            self.outputs.push(TensorBlock { device: output.device, block });
        }
        Ok(())
    }

    fn execute(&mut self, ReadyRegion { binding, .. }: ReadyRegion<'_, '_>) -> Result<()> {
        let (program, weights) = (self.module.executable(), &self.module.weights);
        for ((device, part), observed) in binding.devices.iter_enumerated().zip(&mut self.observed) {
            let resident = weights.bytes_on(device, binding.residency.resident_chunks(device));
            let streamed = weights.bytes_on(device, usize::MAX).total - resident.total;
            observed.streamed_bytes = observed.streamed_bytes.max(streamed);
            observed.texture_bytes = observed.texture_bytes.max(resident.textures + part.texture_bytes);
            if part.arena_bytes > observed.arena_bytes {
                (observed.arena_bytes, observed.arena_floor_bytes) = (part.arena_bytes, part.arena_floor_bytes);
                observed.allocations = arena_allocations(program, binding, device);
            }
        }
        if !program.fallbacks.is_empty() {
            self.charge_transfers(binding);
        }
        Ok(())
    }

    fn finish(&mut self, _: &Binding, _: &Frame, _: &PinnedWeights<'_>, _: &mut LockedWorkspace<'_>) -> Result<()> {
        Ok(())
    }

    fn adopt(&mut self, binding: &Binding, output: OutputId, block: Block) {
        self.outputs.push(TensorBlock { device: binding.outputs[output].device, block });
    }

    fn deliver(&mut self, _: &Binding) -> Result<()> {
        Ok(())
    }

    fn note_end(&mut self, frame: &Frame) {
        if let Some(corner) = &mut self.corner {
            corner.sizes = Some(frame.sizes.clone());
            corner.has_changing_loop = self.loops.values().any(|(watch, _)| watch.has_changed);
        }
    }

    fn abandon(&mut self) {}
}
