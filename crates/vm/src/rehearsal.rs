//! Goes through a run without doing its work, and notes what its memory holds.

use std::sync::Arc;

use tenstow_core::memory::{Block, MemoryRange, Pool};
use tenstow_core::{Result, WithContext, byte_size};

use crate::Module;
use crate::binding::{Binding, Share, Work};
use crate::machine::{Effects, Readable, Ready};
use crate::tenants::{Tenant, tenants};
use crate::workspace::Workspace;
use tenstow_ir::bytecode::{Declined, Instruction};

/// A rehearsal follows loops for this many jumps and regions, since one may never end.
const MAX_STAGES: usize = 1 << 19;

/// A node that runs on the host, and what that costs.
#[derive(Clone, Debug)]
pub struct Fallback {
    /// What the model calls it.
    pub node: Arc<str>,
    /// Why its device cannot run it.
    pub reason: String,
    /// The bytes that are copied to the host for it and back from it.
    pub copied_bytes: usize,
}

/// Stands in for a run.
pub(crate) struct Rehearsal<'a> {
    module: &'a Module,
    pools: &'a [Arc<Pool>],
    /// The bytes of each input, where they are known.
    data: &'a [Option<&'a [u8]>],
    stages: usize,
    pub outputs: Vec<(usize, Block)>,
    /// For each device, its share of the region with the largest arena.
    pub fullest: Vec<(Share, Vec<Tenant>)>,
    /// For each device, the fewest bytes of weights that were resident for any region.
    pub resident_bytes: Vec<usize>,
    pub texture_bytes: Vec<usize>,
    /// Each with the device that declined it.
    pub fallbacks: Vec<(usize, Fallback)>,
}

impl<'a> Rehearsal<'a> {
    pub fn new(module: &'a Module, pools: &'a [Arc<Pool>], data: &'a [Option<&'a [u8]>]) -> Self {
        let mut declined: Vec<_> = module.executable().declined.iter().collect();
        declined.dedup_by_key(|declined| (declined.device, &declined.node));
        let fallback = |Declined { node, device, reason }: &Declined| {
            (*device, Fallback { node: Arc::clone(node), reason: reason.clone(), copied_bytes: 0 })
        };
        Self {
            module,
            pools,
            data,
            stages: 0,
            outputs: Vec::new(),
            fullest: vec![Default::default(); pools.len()],
            resident_bytes: vec![usize::MAX; pools.len()],
            texture_bytes: vec![0; pools.len()],
            fallbacks: declined.into_iter().map(fallback).collect(),
        }
    }

    /// Charges each copy to the node that needs it on the host, or else to the one that wrote it there.
    fn charge_copies(&mut self, binding: &Binding) {
        let (code, mut writers) = (&self.module.executable().code, vec![None; binding.storages.len()]);
        for step in &binding.steps {
            let operands = &binding.operands[step.operands.clone()];
            let (Instruction::Launch { node, .. } | Instruction::DeviceCopy { node, .. }) = &code[step.instruction]
            else {
                continue;
            };
            let (from, to) = (operands[0], operands[operands.len() - 1]);
            let is_download = binding.storages[to].device == self.module.devices().host();
            let cause =
                if is_download { Some(node) } else { writers[from] }.filter(|_| matches!(step.work, Work::Exchange));
            if let Some((_, fallback)) = self.fallbacks.iter_mut().find(|(_, fallback)| Some(&fallback.node) == cause) {
                fallback.copied_bytes += binding.storages[to].bytes;
            }
            writers[to] = Some(node);
        }
    }
}

impl Effects for Rehearsal<'_> {
    const IS_REAL: bool = false;

    fn proceeds(&mut self) -> Result<bool> {
        self.stages += 1;
        Ok(self.stages <= MAX_STAGES)
    }

    fn read(&mut self, from: Readable, bytes: &mut [u8], _: &Workspace) -> Result<bool> {
        let Readable::Input(input) = from else { return Ok(false) };
        Ok(self.data[input].filter(|data| data.len() == bytes.len()).map(|data| bytes.copy_from_slice(data)).is_some())
    }

    fn copy(&mut self, _: usize, _: MemoryRange, _: MemoryRange) -> Result<()> {
        Ok(())
    }

    fn release_outputs(&mut self) {
        self.outputs.clear();
    }

    fn reset_outputs(&mut self, _: &Binding) {
        self.release_outputs();
    }

    fn reserve_outputs(&mut self, binding: &Binding) -> Result<()> {
        let outputs = self.module.executable().outputs.iter().zip(&binding.outputs);
        for (spec, output) in outputs.filter(|(_, output)| output.is_fresh()) {
            let (pool, bytes) = (&self.pools[output.device], byte_size(spec.dtype, &output.shape)?);
            pool.make_room(bytes, false);
            let block = pool.reserve(bytes).context(|| format!("no room for output '{}'", spec.name))?;
            self.outputs.push((output.device, block));
        }
        Ok(())
    }

    fn execute(&mut self, Ready { binding, .. }: Ready<'_>) -> Result<()> {
        for (device, share) in binding.shares.iter().enumerate() {
            let [resident, textures] = self.module.weights().bytes_on(device, binding.supply.counts[device]);
            self.resident_bytes[device] = self.resident_bytes[device].min(resident);
            self.texture_bytes[device] = self.texture_bytes[device].max(textures + share.texture_bytes);
            if share.arena_bytes > self.fullest[device].0.arena_bytes {
                self.fullest[device] = (share.clone(), tenants(&self.module.executable().code, binding, device));
            }
        }
        if !self.fallbacks.is_empty() {
            self.charge_copies(binding);
        }
        Ok(())
    }

    fn finish(&mut self, _: &Binding, _: &Workspace) -> Result<()> {
        Ok(())
    }

    fn adopt(&mut self, binding: &Binding, output: usize, block: Block) {
        self.outputs.push((binding.outputs[output].device, block));
    }

    fn abandon(&mut self) {}
}
