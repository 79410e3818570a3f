//! The effects of a dry run, which makes a run's allocations, launches nothing, and notes what its memory holds.

use std::sync::Arc;

use tenstow_core::index::IndexVec;
use tenstow_core::memory::{Block, MemoryRange};
use tenstow_core::{DeviceId, PerDevice, Result, WithContext, byte_size};
use tenstow_ir::bytecode::{HostFallback, InputId, OutputId};

use super::report::{ArenaAllocation, Fallback, arena_allocations};
use crate::bind::{Binding, StorageId, Work};
use crate::exec::{ArenaPolicy, Effects, Frame, LockedWorkspace, ReadSource, ReadyRegion};
use crate::module::Module;
use crate::pools::Pools;
use crate::weights::PinnedWeights;

/// A dry run follows loops for this many jumps and regions, since one may never end.
const MAX_JUMPS: usize = 1 << 19;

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

pub(super) struct DryRun<'a> {
    module: &'a Module,
    pools: &'a Pools,
    data: &'a InputData<'a>,
    jumps: usize,
    pub outputs: Vec<TensorBlock>,
    pub observed: PerDevice<Observed>,
}

impl<'a> DryRun<'a> {
    pub fn new(module: &'a Module, pools: &'a Pools, data: &'a InputData<'a>) -> Self {
        let mut observed = module.devices().map(|_| Observed::default());
        // A node may have been lowered to several launches in a row.
        let mut fallbacks: Vec<_> = module.executable().fallbacks.iter().collect();
        fallbacks.dedup_by_key(|fallback| (fallback.device, &fallback.node));
        for HostFallback { node, device, reason } in fallbacks.into_iter().cloned() {
            observed[device].fallbacks.push(Fallback { node, reason, copied_bytes: 0 });
        }
        Self { module, pools, data, jumps: 0, outputs: Vec::new(), observed }
    }

    /// Charges each transfer to the node that needs its data on the host, or else to the one that wrote it there.
    fn charge_transfers(&mut self, binding: &Binding) {
        let mut writers: IndexVec<StorageId, Option<&Arc<str>>> = vec![None; binding.storages.len()].into();
        for step in &binding.steps {
            let node = self.module.executable().code[step.instruction].node();
            if let Work::Transfer { from, to } = step.work {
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

impl Effects for DryRun<'_> {
    fn proceeds(&mut self) -> Result<bool> {
        self.jumps += 1;
        Ok(self.jumps <= MAX_JUMPS)
    }

    fn read(&mut self, from: ReadSource, bytes: &mut [u8], _: &LockedWorkspace<'_>) -> Result<bool> {
        let ReadSource::Input(input) = from else { return Ok(false) };
        Ok(self.data[input].filter(|data| data.len() == bytes.len()).map(|data| bytes.copy_from_slice(data)).is_some())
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

    fn reserve_outputs(&mut self, binding: &Binding, _: ArenaPolicy) -> Result<()> {
        let outputs = self.module.executable().outputs.iter().zip(&binding.outputs);
        for (spec, output) in outputs.filter(|(_, output)| output.is_fresh()).skip(self.outputs.len()) {
            let (pool, bytes) = (&self.pools[output.device], byte_size(spec.dtype, &output.shape)?);
            pool.make_room(bytes, false);
            let block = pool.reserve(bytes).context(|| format!("no room for output '{}'", spec.name))?;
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

    fn abandon(&mut self) {}
}
