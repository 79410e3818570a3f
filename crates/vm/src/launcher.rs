//! Launches the steps of a region on their devices.

#![allow(unsafe_code)]

use tenstow_core::memory::{MemoryRange, POISON};
use tenstow_core::{MAX_OPERANDS, Memory, Result, Weight};

use crate::Module;
use crate::binding::{Home, Step, Work};
use crate::execution::Lane;
use crate::machine::Ready;

pub(crate) struct Launcher<'a> {
    pub module: &'a Module,
    pub ready: Ready<'a>,
    pub lanes: &'a [Lane],
    pub outputs: &'a [MemoryRange],
    /// Whether the output holds data that the run updates.
    pub updating: bool,
}

impl Launcher<'_> {
    /// # Safety
    /// All earlier steps have been launched, and the memory stays until this one has finished.
    pub unsafe fn launch(&self, step: &Step) -> Result<()> {
        let (binding, device) = (self.ready.binding, &self.module.devices()[step.device]);
        if device.pool().poisons() {
            // SAFETY: the lives of these storages start here, so the plan gives their bytes to nothing else.
            binding.fresh[step.fresh.clone()].iter().try_for_each(|&storage| unsafe { self.poison(storage) })?;
        }
        let (storages, mut regions) =
            (&binding.operands[step.operands.clone()], [MemoryRange::default(); MAX_OPERANDS]);
        regions.iter_mut().zip(storages).for_each(|(region, &storage)| *region = self.region(storage));
        let regions = &regions[..storages.len()];
        // SAFETY: the plan keeps live storages apart, the compiler orders writes before reads and writes only to the
        // storages that the program allocates, and the workspace is this run's alone.
        unsafe {
            match &step.work {
                Work::Kernel(kernel) => {
                    let scratch = self.region(binding.fresh[step.fresh.end - 1]);
                    let report = self.ready.workspace.report(step.device);
                    kernel.launch(Memory { operands: regions, scratch, report, step: step.instruction as u32 })
                }
                Work::Exchange => {
                    let uploads = binding.storages[storages[1]].device == step.device;
                    device.exchange(regions[usize::from(uploads)], regions[usize::from(!uploads)], uploads)
                }
                Work::Load(_) | Work::Rows(_) => self.read_source(step, regions),
            }
        }
    }

    /// # Safety
    /// The regions are the step's operands, which nothing else is using.
    unsafe fn read_source(&self, step: &Step, regions: &[MemoryRange]) -> Result<()> {
        let (device, is_host) = (&self.module.devices()[step.device], step.device == self.module.devices().host());
        let (staging, target) = (regions[1], regions[regions.len() - 1]);
        let on_host = if is_host { target } else { regions[0] };
        // SAFETY: the targets are disjoint parts of host memory that is the step's own, as is the staging.
        let load = |weights: &[Weight], targets: &[MemoryRange]| unsafe {
            self.module.loader().load(weights, targets, staging)
        };
        match &step.work {
            Work::Load(weight) => load(std::slice::from_ref(weight), &[on_host])?,
            Work::Rows(rows) => {
                if !is_host {
                    // SAFETY: the twin is as long as the indices' storage, and is the step's own.
                    unsafe { device.exchange(regions[2], regions[3], false) }?;
                }
                // SAFETY: this is host memory that nothing writes meanwhile, and earlier steps have written all of it.
                rows.read(unsafe { &*regions[3 - usize::from(is_host)].host_bytes() }, on_host, load)?
            }
            Work::Kernel(_) | Work::Exchange => unreachable!("they read no source"),
        }
        // SAFETY: the twin has just been filled, and the copy follows the kernels that used the target's bytes before.
        if is_host { Ok(()) } else { unsafe { device.exchange(target, on_host, true) } }
    }

    fn region(&self, storage: usize) -> MemoryRange {
        let Ready { binding, frame, workspace, weights } = self.ready;
        let storage = &binding.storages[storage];
        let home = match storage.home {
            Home::Input(index) => self.lanes[storage.device].inputs[index],
            Home::Output(index) => self.outputs[index],
            Home::Weights(chunk) => weights[storage.device].regions[chunk],
            Home::Source(_) => unreachable!("a weight that is not resident is no step's operand"),
            Home::Block(slot) => frame.slot(slot),
            Home::Kept(index) => frame.kept[index].block.range(),
            Home::Arena => workspace.arena(storage.device),
            Home::Image(index) => return workspace.image(index),
        };
        home.part(storage.offset, storage.bytes)
    }

    /// # Safety
    /// Nothing else is using the storage's memory.
    unsafe fn poison(&self, index: usize) -> Result<()> {
        let (binding, region) = (self.ready.binding, self.region(index));
        let storage = &binding.storages[index];
        let driver = self.module.devices()[storage.device].pool().driver();
        // SAFETY: by the contract above.
        unsafe {
            match (storage.home, driver.images()) {
                (Home::Image(image), Some(images)) => images.poison(region, binding.images[image].image),
                (Home::Output(_), _) if self.updating => Ok(()),
                _ if region.bytes == 0 => Ok(()),
                _ => driver.fill(region, &[POISON]),
            }
        }
    }
}
