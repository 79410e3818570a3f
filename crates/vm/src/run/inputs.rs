//! Takes the caller's inputs: first their names and shapes, and then, under the run's lease, their data.

use tenstow_core::index::IndexVec;
use tenstow_core::memory::{Access, Block, MemoryRange};
use tenstow_core::{
    DType, Device, DeviceId, PerDevice, Place, Reports, Result, RunEnd, Scope, SharedTensor, WithContext,
};
use tenstow_core::{bail, byte_size, ensure, text};
use tenstow_ir::bytecode::InputId;

use crate::bind::{Location, TextureEdge};
use crate::exec::{Arguments, KvCaches};
use crate::module::Module;
use crate::plan::PlannedInput;

/// The data of one input.
#[derive(Clone, Copy)]
// With a narrower tag, each copy would be made of unaligned pieces, which stall the processor.
#[repr(usize)]
pub enum Input<'a> {
    /// A tensor, which is brought to the device if it isn't there.
    Tensor(&'a SharedTensor),
    /// A vector that is part of a tensor: the row-major position of its first element, and its length. Eager operations
    /// use it, so that one program serves a view at any offset.
    Part(&'a SharedTensor, usize, usize),
    /// The bytes of a slice of elements of the given type, and their shape.
    Host(DType, &'a [u8], &'a [usize]),
    /// A shape alone, which only a plan takes.
    Placeholder(&'a [usize]),
    /// The present data of the only output, which is then updated where it lies. The program must write that output in
    /// one elementwise launch, its last.
    Output,
}

impl<'a> Input<'a> {
    /// The shape of a model's input.
    pub fn shape(self) -> &'a [usize] {
        match self {
            Self::Tensor(tensor) => tensor.shape(),
            Self::Host(_, _, shape) | Self::Placeholder(shape) => shape,
            Self::Part(..) | Self::Output => unreachable!("only eager operations have these"),
        }
    }

    /// What a plan can know of a model's input without any transfer.
    pub fn planned(self, name: &'a str) -> PlannedInput<'a> {
        let data = match self {
            Self::Tensor(tensor) => {
                tensor.read_on_any_host().and_then(|guard| guard.as_bytes().ok()).map(|bytes| (tensor.dtype(), bytes))
            }
            Self::Host(dtype, bytes, _) => Some((dtype, bytes)),
            _ => None,
        };
        PlannedInput { name, shape: self.shape(), data }
    }
}

/// Checks a call's inputs against the program, and notes their sizes in `arguments` and their order in `order`.
///
/// `output` is the tensor that an [`Input::Output`] stands for.
pub(super) fn accept<'a>(
    module: &Module,
    kv_caches: &KvCaches,
    inputs: impl IntoIterator<Item = (&'a str, Input<'a>)>,
    output: Option<&SharedTensor>,
    arguments: &mut Arguments,
    order: &mut Vec<InputId>,
) -> Result<()> {
    let program = module.executable();
    arguments.clear();
    order.clear();
    for (input, shape) in kv_caches.inputs() {
        arguments.accept_at(program, input, None, &shape)?;
    }
    for (name, input) in inputs {
        let is_kv_cache = kv_caches.layouts.iter().any(|layout| program.inputs[layout.spec.input].name == name);
        ensure!(!is_kv_cache, InvalidInput, "input '{name}' must be left out, since the session keeps it");
        let (dtype, shape) = match input {
            Input::Tensor(tensor) => (tensor.dtype(), tensor.shape()),
            Input::Part(tensor, _, ref len) => (tensor.dtype(), std::slice::from_ref(len)),
            Input::Host(dtype, _, shape) => (dtype, shape),
            Input::Placeholder(_) => bail!(InvalidInput, "input '{name}' is a placeholder, but a run needs data"),
            Input::Output => output.map(|tensor| (tensor.dtype(), tensor.shape())).expect("there is an output"),
        };
        let id = arguments.accept(program, name, Some(dtype), shape)?;
        order.push(id);
        if let (Input::Tensor(tensor), 4, true) = (input, shape.len(), binds_textures(module, kv_caches)) {
            let edge = |&device| {
                let scope = texture_to_read(tensor, &module.devices()[device])?;
                Some(TextureEdge { location: Location::Input(id), device, scope })
            };
            arguments.texture_edges.extend(module.readers[id].iter().filter_map(edge));
        }
        if let Input::Host(_, bytes, _) = input {
            let [wanted, given] = [byte_size(dtype, shape)?, bytes.len()].map(|bytes| bytes / dtype.size());
            ensure!(
                wanted == given,
                InvalidInput,
                "input '{name}' of shape {} needs {wanted} elements, but has {given}",
                text::shape(shape)
            );
            assert!(bytes.is_empty() || bytes.as_ptr().addr().is_multiple_of(dtype.size()));
        }
    }
    arguments.expect_all(program, |_| true)
}

/// Whether the program's kernels may reach the caller's textures. If not, those are converted before and after the run.
pub(super) fn binds_textures(module: &Module, kv_caches: &KvCaches) -> bool {
    !module.has_regions && kv_caches.layouts.is_empty()
}

/// The scope of the texture in which `device` is to read `tensor`, unless it is to read a buffer.
fn texture_to_read(tensor: &SharedTensor, device: &Device) -> Option<Scope> {
    let scope =
        [Scope::TextureNhwc, Scope::Texture].into_iter().find(|&scope| tensor.is_current(Place { device, scope }));
    let is_better = device.textures().is_some() || !tensor.is_current(device.global());
    scope.filter(|_| is_better && !tensor.shape().contains(&0))
}

/// The place where `device` reads an input.
fn place_to_read<'a>(module: &'a Module, edges: &[TextureEdge], input: InputId, device: DeviceId) -> Place<'a> {
    let edge = edges.iter().find(|edge| (edge.location, edge.device) == (Location::Input(input), device));
    Place { device: &module.devices()[device], scope: edge.map_or(Scope::Global, |edge| edge.scope) }
}

/// The memory of a run's inputs. It is reused from run to run, so that a run allocates nothing for it.
pub(super) struct InputMemory {
    /// The range of each input on each device that reads it.
    ranges: PerDevice<IndexVec<InputId, MemoryRange>>,
    /// The devices' copies of inputs that are borrowed slices.
    uploads: Vec<Block>,
    /// The memory of the only output, if the run has an [`Input::Output`].
    pub updated_output: Option<MemoryRange>,
    /// The reports of the queued runs that the inputs depend on.
    pub reports: Reports,
}

impl InputMemory {
    pub fn new(module: &Module) -> Self {
        let ranges = module.devices().map(|_| vec![MemoryRange::default(); module.executable().inputs.len()].into());
        Self { ranges, uploads: Vec::new(), updated_output: None, reports: Reports::default() }
    }

    pub fn range(&self, device: DeviceId, input: InputId) -> MemoryRange {
        self.ranges[device][input]
    }

    /// Brings [accepted](accept) inputs to the devices that read them. The ranges last as long as the inputs' borrows,
    /// and beyond once the run has been [made pending](Self::hold_until) on them.
    pub fn bring<'a>(
        &mut self,
        module: &Module,
        edges: &[TextureEdge],
        inputs: impl Iterator<Item = (InputId, Input<'a>)>,
        mut output: Option<&mut SharedTensor>,
        is_queued: bool,
    ) -> Result<()> {
        self.updated_output = None;
        for (id, input) in inputs {
            for &device in &module.readers[id] {
                let range =
                    self.bring_one(place_to_read(module, edges, id, device), input, output.as_deref_mut(), is_queued);
                self.ranges[device][id] =
                    range.context(|| format!("input '{}'", module.executable().inputs[id].name))?;
            }
        }
        Ok(())
    }

    /// Makes a queued run pending on the memory that it was [brought](Self::bring), which includes any `updated`
    /// output.
    pub fn hold_until<'a>(
        &self,
        end: &RunEnd,
        module: &Module,
        edges: &[TextureEdge],
        inputs: impl Iterator<Item = (InputId, Input<'a>)>,
        mut updated: Option<&mut SharedTensor>,
    ) {
        updated.iter_mut().for_each(|tensor| tensor.depend_on(&self.reports));
        self.uploads.iter().for_each(|block| end.add_to(block, Access::Read));
        for (id, input) in inputs {
            let (tensor, access) = match input {
                Input::Tensor(tensor) | Input::Part(tensor, ..) => (tensor, Access::Read),
                Input::Output => (updated.as_deref().expect("there is an output"), Access::Write),
                Input::Host(..) | Input::Placeholder(_) => continue,
            };
            let places = module.readers[id].iter().map(|&device| place_to_read(module, edges, id, device));
            places.filter_map(|place| tensor.memory_at(place)).for_each(|block| end.add_to(block, access));
        }
    }

    /// Frees the uploaded copies, which no budget could evict.
    pub fn release(&mut self) {
        self.uploads.clear();
        self.reports = Reports::default();
    }

    fn bring_one(
        &mut self,
        place: Place<'_>,
        input: Input<'_>,
        output: Option<&mut SharedTensor>,
        is_queued: bool,
    ) -> Result<MemoryRange> {
        let ready = |block: &Block, access| block.prepare_for_kernels(access).map(|()| block.range());
        match input {
            Input::Tensor(tensor) => {
                self.reports.include(tensor.reports());
                ready(tensor.read(place)?.block(), Access::Read)
            }
            Input::Part(tensor, start, len) => {
                let (whole, size) =
                    (self.bring_one(place, Input::Tensor(tensor), None, is_queued)?, tensor.dtype().size());
                Ok(whole.part(start * size, len * size))
            }
            Input::Host(_, bytes, _) if place.is_host() => Ok(MemoryRange::of_host(bytes)),
            Input::Host(_, bytes, _) => {
                // The host must wait for a copy from its memory, but a fill takes its pattern along.
                self.uploads.push(match bytes.len() {
                    1 | 2 | 4 | 8 if is_queued => {
                        place.pool().reserve(bytes.len()).and_then(|mut block| block.fill(bytes).map(|()| block))?
                    }
                    _ => place.device.upload(bytes)?,
                });
                ready(&self.uploads[self.uploads.len() - 1], Access::Read)
            }
            Input::Output => {
                let output = output.expect("there is an output");
                self.reports.include(output.reports());
                Ok(*self.updated_output.insert(ready(output.read_write(place)?.block(), Access::Write)?))
            }
            Input::Placeholder(_) => unreachable!("a placeholder has been refused"),
        }
    }
}
