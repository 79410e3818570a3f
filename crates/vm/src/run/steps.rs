//! Carries out one step of a binding on its device. This is where storages become raw memory.

#![allow(unsafe_code)]

use std::sync::Arc;

use tenstow_core::index::IndexSlice;
use tenstow_core::memory::{Access, MemoryRange, POISON, Stream, with_mapped};
use tenstow_core::{DeviceId, Kernel, MAX_OPERANDS, Memory, Result, Weight};
use tenstow_ir::bytecode::OutputId;

use super::inputs::InputMemory;
use crate::bind::{Location, Selection, Step, Storage, StorageId, WeightRead, Work};
use crate::exec::ReadyRegion;
use crate::module::Module;

pub(super) struct Launcher<'a, 'lock> {
    pub module: &'a Module,
    pub region: ReadyRegion<'a, 'lock>,
    pub inputs: &'a InputMemory,
    pub outputs: &'a IndexSlice<OutputId, [MemoryRange]>,
    /// How many times the step has run already, if it is one of a repeat.
    pub repeat: usize,
    /// The last of the storages that have been mapped for the step.
    pub mapped: Option<&'a Mapped<'a>>,
}

/// A storage's mapping, and those that were made before it.
pub(super) struct Mapped<'a> {
    storage: StorageId,
    on_host: MemoryRange,
    earlier: Option<&'a Mapped<'a>>,
}

impl Launcher<'_, '_> {
    /// Does the step's work, or queues it on its device.
    ///
    /// # Safety
    /// All earlier steps have been launched, and the memory stays until this one has finished.
    pub unsafe fn launch(&self, step: &Step) -> Result<()> {
        let (binding, device) = (self.region.binding, &self.module.devices()[step.device]);
        if device.pool().poisons() {
            for &storage in &binding.allocated[step.allocated.clone()] {
                // SAFETY: the life of the storage starts here, so the binder gives its bytes to nothing else.
                unsafe { self.poison(storage) }?;
            }
        }
        // SAFETY: by the contract above.
        unsafe { if step.mapped.is_empty() { self.work(step) } else { self.work_with(&step.mapped, step) } }
    }

    /// Does the step's work while `mappings` are mapped.
    ///
    /// # Safety
    /// As for [`Self::launch`].
    #[cold]
    unsafe fn work_with(&self, mappings: &[(StorageId, Access)], step: &Step) -> Result<()> {
        // SAFETY: by the contract above.
        let [(storage, access), ref rest @ ..] = *mappings else { return unsafe { self.work(step) } };
        let storages = &self.region.binding.storages;
        let Location::Mapped(original) = storages[storage].location else { unreachable!("the storage is a mapping") };
        let unified = self.module.devices()[storages[original].device].global().unified().expect("it can be mapped");
        // SAFETY: the mapping follows the kernels so far, and its end precedes the later ones. The device does no work
        // for the step, and the binder lets no two of its mappings overlap unless it only reads them.
        unsafe {
            with_mapped(unified, Stream::Compute, (self.range(original), access), |on_host| {
                let mapped = Mapped { storage, on_host, earlier: self.mapped };
                Launcher { mapped: Some(&mapped), ..*self }.work_with(rest, step)
            })
        }
    }

    /// Does the step's work, once its mappings have been made.
    ///
    /// # Safety
    /// As for [`Self::launch`].
    #[inline(always)]
    unsafe fn work(&self, step: &Step) -> Result<()> {
        let (binding, device) = (self.region.binding, &self.module.devices()[step.device]);
        // SAFETY: the binder keeps live storages apart and refuses overlapping operands, the verifier lets no step write
        // an input or a weight, the compiler orders writes before reads, and the workspace is this run's alone.
        unsafe {
            match step.work {
                Work::Kernel { .. } => self.launch_kernel(step, Stream::Compute),
                Work::Transfer { .. } if binding.is_idle(&step.work) => Ok(()),
                Work::Transfer { from, to } if binding.storages[to].device == step.device => {
                    device.copy_from_host(self.range(from), self.range(to))
                }
                Work::Transfer { from, to } => device.copy_to_host(self.range(from), self.range(to)),
                Work::Read(ref read) => self.read_weight(read, step.device),
            }
        }
    }

    /// Calls `visit` with a step's kernel and its memory: the operands, the scratch and the report.
    #[inline(always)]
    pub fn with_kernel<T>(&self, step: &Step, visit: impl FnOnce(&Arc<dyn Kernel>, &[MemoryRange]) -> T) -> Option<T> {
        let Work::Kernel { kernel, operands, scratch, .. } = &step.work else { return None };
        let mut ranges = [MemoryRange::default(); MAX_OPERANDS + 2];
        ranges.iter_mut().zip(operands).for_each(|(range, &storage)| *range = self.range(storage));
        ranges[operands.len()] = self.range(*scratch);
        ranges[operands.len() + 1] = self.region.workspace[step.device].report();
        Some(visit(kernel, &ranges[..operands.len() + 2]))
    }

    /// Launches the kernel of a step on `stream`.
    ///
    /// # Safety
    /// As for [`Self::launch`], whenever the kernel runs.
    #[inline(always)]
    pub unsafe fn launch_kernel(&self, step: &Step, stream: Stream) -> Result<()> {
        let launch = |kernel: &Arc<dyn Kernel>, ranges: &[MemoryRange]| {
            let (operands, &[scratch, report]) = ranges.split_last_chunk().expect("two ranges follow the operands");
            // SAFETY: by the contract above.
            unsafe {
                kernel.launch(Memory { operands, scratch, report, step: step.instruction.index() as u32, stream })
            }
        };
        self.with_kernel(step, launch).expect("the step has a kernel")
    }

    /// Streams a weight, or some of its rows, into the arena of `device`.
    ///
    /// # Safety
    /// Nothing else is using the step's storages.
    unsafe fn read_weight(&self, read: &WeightRead, device: DeviceId) -> Result<()> {
        let (is_host, device) = (device == self.module.devices().host(), &self.module.devices()[device]);
        let is_copied = !is_host && device.global().unified().is_none();
        let on_host = |storage, mirror| self.range(if is_host { storage } else { mirror });
        let (filled, staging) = (on_host(read.target, read.host_target), self.range(read.staging));
        // SAFETY: the targets are disjoint parts of host memory that is the step's own, as is the staging.
        let load = |weights: &[Weight], targets: &[MemoryRange]| unsafe {
            self.module.weights.loader().load(weights, targets, staging)
        };
        match read.selection {
            Selection::Slice(ref slice) => load(std::slice::from_ref(slice), &[filled])?,
            Selection::Rows { ref rows, indices, host_indices } => {
                if is_copied {
                    // SAFETY: the mirror is as long as the indices' storage, and is the step's own.
                    unsafe { device.copy_to_host(self.range(indices), self.range(host_indices)) }?;
                }
                // SAFETY: this is host memory that nothing writes meanwhile, and earlier steps have written all of it.
                rows.read(unsafe { &*on_host(indices, host_indices).host_bytes() }, filled, load)?
            }
        }
        // SAFETY: the mirror has just been filled, and the copy follows the kernels that used the target's bytes before.
        if is_copied { unsafe { device.copy_from_host(filled, self.range(read.target)) } } else { Ok(()) }
    }

    #[inline(always)]
    fn range(&self, id: StorageId) -> MemoryRange {
        let ReadyRegion { binding, frame, workspace, weights } = self.region;
        let storage = &binding.storages[id];
        let location = match storage.location {
            Location::Input(input) => self.inputs.range(storage.device, input),
            Location::Output(output) => self.inputs.updated_output.unwrap_or(self.outputs[output]),
            Location::Chunk(chunk) => weights.chunk(storage.device, chunk),
            Location::Streamed(_) | Location::Unwanted => unreachable!("no step's operand is without memory"),
            Location::Part { whole, advance } => return self.part(whole, storage, advance),
            Location::Mapped(_) => return self.mapping(id),
            Location::Slot(slot) => frame.slot(slot),
            Location::KvCache(kv_cache) => frame.kv_caches.blocks[kv_cache].range(),
            Location::Arena => workspace[storage.device].arena(),
            Location::Image(image) => return workspace[storage.device].image(image),
        };
        location.part(storage.offset, storage.bytes)
    }

    /// The host memory that a storage has been mapped to for this step.
    #[cold]
    fn mapping(&self, storage: StorageId) -> MemoryRange {
        let mut all = std::iter::successors(self.mapped, |mapped| mapped.earlier);
        all.find(|mapped| mapped.storage == storage).expect("a step lists its mappings").on_host
    }

    /// The memory that a moving `part` of `whole` has in this repeat.
    fn part(&self, whole: StorageId, part: &Storage, advance: isize) -> MemoryRange {
        self.range(whole).part(part.offset.wrapping_add_signed(self.repeat as isize * advance), part.bytes)
    }

    /// Fills a storage whose life starts with poison, so that a kernel which reads it too early is noticed.
    ///
    /// # Safety
    /// Nothing else is using the storage's memory.
    unsafe fn poison(&self, id: StorageId) -> Result<()> {
        let (binding, storage) = (self.region.binding, &self.region.binding.storages[id]);
        if matches!(storage.location, Location::Mapped(_)) {
            return Ok(());
        }
        let range = self.range(id);
        let driver = self.module.devices()[storage.device].pool().driver();
        // SAFETY: by the contract above.
        unsafe {
            match (storage.location, driver.images()) {
                (Location::Image(image), Some(images)) => {
                    images.poison(range, binding.devices[storage.device].images[image].image)
                }
                (Location::Output(_), _) if self.inputs.updated_output.is_some() => Ok(()),
                _ if range.bytes == 0 => Ok(()),
                _ => driver.fill(range, &[POISON]),
            }
        }
    }
}
