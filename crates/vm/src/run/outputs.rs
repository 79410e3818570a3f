//! The caller's tensors and slices that a run writes: their memory, and the way of each result to where it is wanted.

#![allow(unsafe_code)]

use tenstow_core::memory::{Access, Block, MemoryRange, Sizing};
use tenstow_core::{DType, Place, Reports, Result, RunEnd, Scope, SharedTensor, WithContext};
use tenstow_core::{byte_size, bytes_of, ensure, text};
use tenstow_ir::bytecode::OutputId;

use crate::bind::{Binding, Location, TextureEdge};
use crate::exec::{ArenaPolicy, KvCaches};
use crate::module::Module;

/// Where the caller wants an output.
#[derive(Default)]
pub enum Target<'a> {
    /// In its tensor, in the memory of the device that computes it.
    #[default]
    Device,
    /// Nowhere. The run computes nothing for its sake, and leaves its tensor without data.
    Unwanted,
    /// In its tensor, at this place.
    Place(Place<'a>),
    /// In the bytes of a slice of elements of this type, which has this shape. Its tensor only serves on the way.
    /// Booleans are checked before they are written there.
    Host(DType, &'a mut [u8], &'a [usize]),
}

impl Target<'_> {
    /// The same target, for a shorter time.
    pub fn reborrow(&mut self) -> Target<'_> {
        match self {
            Self::Device => Target::Device,
            Self::Unwanted => Target::Unwanted,
            Self::Place(place) => Target::Place(*place),
            Self::Host(dtype, bytes, shape) => Target::Host(*dtype, bytes, shape),
        }
    }
}

/// Checks what can be known of the targets before any size is, and notes in `edges` those that kernels can write as
/// textures.
pub(super) fn accept(
    module: &Module,
    kv_caches: &KvCaches,
    targets: &[Target<'_>],
    mut edges: Option<&mut Vec<TextureEdge>>,
) -> Result<()> {
    for ((id, spec), target) in module.executable().outputs.iter_enumerated().zip(targets) {
        let (name, is_kept) = (&spec.name, kv_caches.layouts.iter().any(|layout| layout.spec.output == id));
        ensure!(
            !is_kept || matches!(target, Target::Device | Target::Unwanted),
            InvalidInput,
            "output '{name}' must be left out, since the session keeps it"
        );
        match *target {
            Target::Host(dtype, ref bytes, shape) => {
                ensure!(
                    dtype == spec.dtype,
                    InvalidInput,
                    "output '{name}' is {}, but its memory is {dtype}",
                    spec.dtype
                );
                let [wanted, given] = [byte_size(dtype, shape)?, bytes.len()].map(|bytes| bytes / dtype.size());
                ensure!(
                    wanted == given,
                    InvalidInput,
                    "output '{name}' of shape {} needs {wanted} elements, but its memory has {given}",
                    text::shape(shape)
                );
            }
            Target::Place(Place { device, scope: scope @ (Scope::Texture | Scope::TextureNhwc) }) => {
                let device = module.devices().all().position(|named| named == device);
                let edge = device.map(|device| TextureEdge { location: Location::Output(id), device, scope });
                edges.iter_mut().for_each(|edges| edges.extend(edge));
            }
            _ => {}
        }
    }
    Ok(())
}

/// The caller's tensors that a run gives new data, and their targets.
pub(super) struct OutputTensors<'a, 'target, T> {
    module: &'a Module,
    tensors: &'a mut [T],
    unwrap: fn(&mut T) -> &mut SharedTensor,
    /// One target for each tensor, or none at all.
    targets: &'a mut [Target<'target>],
    /// Whether the run has discarded their data.
    are_reset: bool,
}

impl<'a, 'target: 'a, T> OutputTensors<'a, 'target, T> {
    /// If the only output `is_updated` where it lies, it keeps its memory and its data, so it is left out.
    pub fn new(
        module: &'a Module,
        tensors: &'a mut [T],
        unwrap: fn(&mut T) -> &mut SharedTensor,
        targets: &'a mut [Target<'target>],
        is_updated: bool,
    ) -> Self {
        Self { module, tensors: if is_updated { &mut [] } else { tensors }, unwrap, targets, are_reset: false }
    }

    /// Frees all the memory that the tensors have.
    pub fn release(&mut self) {
        for tensor in self.tensors.iter_mut().map(self.unwrap) {
            *tensor = SharedTensor::new(tensor.dtype(), tensor.shape());
        }
    }

    /// Frees the tensors' memory if the run has discarded their data.
    pub fn abandon(&mut self) {
        if self.are_reset {
            self.release();
        }
    }

    /// Gives the tensors the types and shapes of the binding's outputs, and discards their data. If an output does not
    /// suit its target, all stay as they are.
    pub fn reset(&mut self, binding: &Binding) -> Result<()> {
        let outputs = self.module.executable().outputs.iter().zip(&binding.outputs);
        for ((spec, output), target) in outputs.clone().zip(&*self.targets) {
            match *target {
                Target::Host(_, _, shape) => ensure!(
                    output.shape[..] == *shape,
                    InvalidInput,
                    "output '{}' has shape {}, but its memory has {}",
                    spec.name,
                    text::shape(&output.shape),
                    text::shape(shape)
                ),
                Target::Place(place) if place.scope.is_texture() => {
                    place.texture_form(spec.dtype, &output.shape).context(|| format!("output '{}'", spec.name))?;
                }
                _ => {}
            }
        }
        self.are_reset = true;
        for (tensor, (spec, output)) in self.tensors.iter_mut().map(self.unwrap).zip(outputs) {
            tensor.reset(spec.dtype, &output.shape);
        }
        Ok(())
    }

    /// Gets the memory that the binding's kernels write and that their results then go to. `written` is given each
    /// range of the first kind.
    pub fn reserve(
        &mut self,
        binding: &Binding,
        policy: ArenaPolicy,
        mut written: impl FnMut(OutputId, MemoryRange),
    ) -> Result<()> {
        for (id, output) in binding.outputs.iter_enumerated().take(self.tensors.len()) {
            let (name, place) = (&self.module.executable().outputs[id].name, self.written_place(binding, id));
            let (tensor, subject) =
                ((self.unwrap)(&mut self.tensors[id.index()]), || format!("no room for output '{name}'"));
            match self.targets.get_mut(id.index()) {
                Some(Target::Host(_, bytes, _)) => written(id, MemoryRange::of_host(std::ptr::from_mut(*bytes))),
                // A CPU reads unified memory where it lies.
                Some(Target::Place(target)) if target.is_cpu() && place.and_then(Place::unified).is_some() => {}
                Some(&mut Target::Place(target)) if place != Some(target) => {
                    tensor.reserve(target).context(|| format!("output '{name}'"))?
                }
                _ => {}
            }
            let Some(place) = place else { continue };
            // Cached blocks go before an output raises the pool's peak, except for eager operations, which reuse them.
            if policy != ArenaPolicy::PerRun && tensor.memory_at(place).is_none() {
                let sizing = if place.scope.is_texture() { Sizing::Exact } else { Sizing::Slot };
                place.pool().make_room(byte_size(tensor.dtype(), &output.shape)?, sizing);
            }
            let mut guard = tensor.write_only(place).context(subject)?;
            guard.block().prepare_for_kernels(Access::Write)?;
            written(id, guard.block().range());
        }
        Ok(())
    }

    /// Declares that the binding's kernels have written the outputs, or will have by the `end` of a queued run.
    ///
    /// # Safety
    /// The outputs have been [reserved](Self::reserve) for this binding, and all its steps have been launched.
    pub unsafe fn complete(&mut self, binding: &Binding, end: Option<&RunEnd>) -> Result<()> {
        for id in binding.outputs.indices().take(self.tensors.len()) {
            if let Some(place) = self.written_place(binding, id) {
                let mut guard = (self.unwrap)(&mut self.tensors[id.index()]).write_only(place)?;
                end.iter().for_each(|end| end.add_to(guard.block(), Access::Write));
                // SAFETY: the compiler gives each output a storage that its launches cover.
                unsafe { guard.assume_init() };
            }
        }
        Ok(())
    }

    /// Makes a block that an earlier region wrote the memory of an output.
    ///
    /// # Safety
    /// The block is from the pool of the output's device and as large as the output, and is initialised.
    pub unsafe fn adopt(&mut self, binding: &Binding, id: OutputId, block: Block) {
        let (tensor, output) = ((self.unwrap)(&mut self.tensors[id.index()]), &binding.outputs[id]);
        let place = self.module.devices()[output.device].global();
        // SAFETY: by the contract above.
        *tensor = unsafe { SharedTensor::from_block(tensor.dtype(), &output.shape, place, block) };
    }

    /// Sends each result that the kernels could not write at its target there. All depend on `reports`.
    pub fn deliver(&mut self, binding: &Binding, reports: &Reports) -> Result<()> {
        for id in binding.outputs.indices().take(self.tensors.len()) {
            let is_in_slice = binding.outputs[id].is_fresh() && self.written_place(binding, id).is_none();
            let tensor = (self.unwrap)(&mut self.tensors[id.index()]);
            tensor.depend_on(reports);
            let delivered = match self.targets.get_mut(id.index()) {
                None | Some(Target::Device | Target::Unwanted) => Ok(()),
                Some(Target::Place(place)) => tensor.prefetch(*place),
                Some(Target::Host(..)) if is_in_slice => reports.check(),
                Some(Target::Host(DType::Bool, bytes, _)) => {
                    tensor.to_vec::<bool>().map(|flags| bytes.copy_from_slice(bytes_of(&flags)))
                }
                Some(Target::Host(_, bytes, _)) => tensor.copy_to_bytes(bytes),
            };
            delivered.context(|| format!("output '{}'", self.module.executable().outputs[id].name))?;
        }
        Ok(())
    }

    /// The place in its tensor where the binding's kernels write an output. There is none if they write the caller's
    /// slice, or a KV cache, or if an earlier region wrote it.
    fn written_place(&self, binding: &Binding, id: OutputId) -> Option<Place<'a>> {
        let output = Some(&binding.outputs[id]).filter(|output| output.is_fresh())?;
        let global = self.module.devices()[output.device].global();
        match self.targets.get(id.index()) {
            Some(&Target::Place(place)) if binding.storages[output.storage].texture.is_some() => Some(place),
            Some(&Target::Place(place)) if global.is_host() && place.is_host() => Some(place),
            Some(&Target::Host(dtype, ..)) if global.is_host() && dtype != DType::Bool => None,
            _ => Some(global),
        }
    }
}
