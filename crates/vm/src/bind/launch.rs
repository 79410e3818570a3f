//! Checks the operands of a launch, has its back end prepare a kernel, and adds the step.

use std::borrow::Cow;
use std::sync::Arc;

use tenstow_core::primitive::Primitive;
use tenstow_core::{DType, Kernel, Launch, Layout, Operand, Result, byte_size, ensure, error};
use tenstow_ir::bytecode::{Instruction, InstructionId, TensorRegister};

use super::binder::Binder;
use super::binding::{Location, Storage, StorageId, Work};
use super::operations::Operation;
use super::textures::KeptLaunch;
use crate::module::Origin;

/// A launch whose sizes are known.
#[derive(Clone)]
pub(super) struct SizedLaunch<'a> {
    pub instruction: InstructionId,
    pub primitive: Cow<'a, Primitive>,
    /// The inputs and then the outputs.
    pub operands: Vec<Operand>,
    /// The storage of each operand.
    pub storages: Vec<StorageId>,
    pub input_count: usize,
    pub dims: Vec<i64>,
}

impl SizedLaunch<'_> {
    /// A launch that copies one view to another. Each is given with its storage.
    pub fn copy(instruction: InstructionId, from: (StorageId, Operand), to: (StorageId, Operand)) -> Self {
        let (storages, operands) = [from, to].into_iter().unzip();
        Self {
            instruction,
            primitive: Cow::Owned(Primitive::Copy),
            operands,
            storages,
            input_count: 1,
            dims: Vec::new(),
        }
    }

    /// The launch as a back end is given it.
    pub fn as_launch(&self) -> Launch<'_> {
        let (inputs, outputs) = self.operands.split_at(self.input_count);
        Launch { primitive: &self.primitive, inputs, outputs, dims: &self.dims }
    }
}

impl<'a> Binder<'a> {
    /// Takes the tensors in `registers`, as their storages and their views.
    pub fn take_tensors<'r>(
        &mut self,
        instruction: InstructionId,
        registers: impl Iterator<Item = &'r TensorRegister>,
    ) -> Result<(Vec<StorageId>, Vec<Layout>)> {
        let tensors = registers.map(|register| self.tensors[register.index()].take());
        tensors.collect::<Option<_>>().ok_or_else(|| error!(InvalidModel, "instruction {instruction} lacks an operand"))
    }

    /// The launch of an instruction on these views of these storages, unless it writes nothing.
    pub fn size_launch(
        &mut self,
        instruction: InstructionId,
        storages: Vec<StorageId>,
        layouts: Vec<Layout>,
    ) -> Result<Option<SizedLaunch<'a>>> {
        let Instruction::Launch { primitive, inputs, dims, .. } = &self.module.executable().code[instruction] else {
            unreachable!("the instruction is a launch")
        };
        // Nothing is read for an empty result, so its inputs may be views of empty storages.
        if layouts[inputs.len()..].iter().all(Layout::is_empty) {
            return Ok(None);
        }
        let operands = storages.iter().zip(layouts).map(|(&storage, layout)| self.operand(storage, layout));
        let operands = operands.collect::<Result<_>>()?;
        let dims = dims.iter().map(|&dim| self.value(dim)).collect();
        let (primitive, input_count) = (Cow::Borrowed(primitive), inputs.len());
        Ok(Some(SizedLaunch { instruction, primitive, operands, storages, input_count, dims }))
    }

    /// The operation of a launch of the program.
    pub fn launch_operation(&self, launch: SizedLaunch<'a>) -> Result<Operation<'a>> {
        if self.module.host_launches().binary_search(&launch.instruction).is_ok() {
            return Ok(Operation::HostLaunch(launch));
        }
        self.check_signature(&launch)?;
        // The operands of tiles are storages of their own, in which an overlap would go unnoticed.
        if self.env.squeeze.tile_target.is_some() {
            launch.as_launch().check_overlap(|a, b| self.share_memory(launch.storages[a], launch.storages[b]))?;
        }
        Ok(Operation::Launch(launch))
    }

    /// The operation of a `DeviceCopy`.
    pub fn copy_operation(&self, instruction: InstructionId, from: StorageId, to: StorageId) -> Result<Operation<'a>> {
        let (source, target) = (self.binding.storages[from], self.binding.storages[to]);
        let are_alike = (source.dtype, source.bytes) == (target.dtype, target.bytes);
        ensure!(are_alike, InvalidModel, "it copies between unlike storages");
        if source.device != target.device {
            let has_host = [source.device, target.device].contains(&self.module.devices().host());
            let has_route = has_host && source.texture.or(target.texture).is_none();
            ensure!(has_route, InvalidModel, "it copies where there is no route");
            return Ok(Operation::Transfer { instruction, ends: [from, to] });
        }
        let whole = |storage| {
            self.operand(storage, Layout::dense(&[source.bytes / source.dtype.size()])).map(|view| (storage, view))
        };
        Ok(Operation::Launch(SizedLaunch::copy(instruction, whole(from)?, whole(to)?)))
    }

    /// Adds a step that copies a storage to one of its size. One of the two is on the host.
    pub fn add_transfer(&mut self, instruction: InstructionId, from: StorageId, to: StorageId) {
        let (source, target) = (self.binding.storages[from], self.binding.storages[to]);
        let device = if source.device == self.module.devices().host() { target.device } else { source.device };
        if source.bytes > 0 {
            let shape = [source.bytes / source.dtype.size()].into_iter().collect();
            self.add_step(instruction, Work::Transfer { from, to }, device, shape);
        }
    }

    /// Adds the steps of a launch that runs on the device of its operands.
    pub fn launch_on_device(&mut self, launch: SizedLaunch<'_>) -> Result<()> {
        let streams = launch.storages.iter().any(|&storage| self.streamed(storage).is_some());
        if streams { self.launch_streaming(launch) } else { self.add_kernel(launch) }
    }

    /// Holds a launch of a file to its primitive's contract. Debug builds hold the compiler to the same.
    pub fn check_signature(&self, launch: &SizedLaunch<'_>) -> Result<()> {
        if cfg!(debug_assertions) || matches!(self.module.origin, Origin::File { .. }) {
            let device = |storage: &StorageId| self.binding.storages[*storage].device;
            let is_on_one = launch.storages.iter().all(|storage| device(storage) == device(&launch.storages[0]));
            ensure!(is_on_one, InvalidModel, "its operands are on several devices");
            launch.as_launch().check()?;
        }
        Ok(())
    }

    /// Whether two storages are the same memory, as the input and the output of a KV cache are.
    pub fn share_memory(&self, a: StorageId, b: StorageId) -> bool {
        let [first, second] = [a, b].map(|storage| self.binding.storages[storage].location);
        a == b || matches!(first, Location::KvCache(_)) && first == second
    }

    /// The kernel of a launch whose operands are all in memory, unless it has nothing to do.
    pub fn prepare_kernel(&mut self, sized: &SizedLaunch<'_>) -> Result<Option<Arc<dyn Kernel>>> {
        let launch = sized.as_launch();
        let share_memory = |a: usize, b: usize| self.share_memory(sized.storages[a], sized.storages[b]);
        // The past positions of a KV cache already are where the program would copy them.
        let is_there = *launch.primitive == Primitive::Copy
            && self.binding.storages[sized.storages[0]].pitched.is_some()
            && share_memory(0, 1)
            && launch.inputs[0].layout.same_elements(&launch.output().layout);
        if is_there || launch.outputs.iter().all(|output| output.layout.is_empty()) {
            return Ok(None);
        }
        launch.check_overlap(share_memory)?;
        let device = self.binding.storages[sized.storages[sized.input_count]].device;
        let (backend, scratch_bytes) = (self.module.devices()[device].backend(), self.env.squeeze.scratch_bytes);
        let prepare =
            || scratch_bytes.map_or_else(|| backend.prepare(launch), |bytes| backend.prepare_within(launch, bytes));
        self.kernels.get_or_prepare(device, launch, prepare).map(Some)
    }

    /// Adds the step of a launch whose operands are all in memory.
    pub fn add_kernel(&mut self, sized: SizedLaunch<'_>) -> Result<()> {
        let Some(kernel) = self.prepare_kernel(&sized)? else { return Ok(()) };
        let device = self.binding.storages[sized.storages[sized.input_count]].device;
        let shape = sized.as_launch().output().layout.shape.clone();
        self.binding.devices[device].launches += 1;
        self.binding.scratch_bytes = self.binding.scratch_bytes.max(kernel.scratch_bytes());
        self.binding.devices[device].needs_report |= kernel.reports_later();
        let scratch = self.begin_life(Storage::in_arena(device, DType::U8, kernel.scratch_bytes()));
        if !self.env.texture_edges.is_empty() {
            self.launches.resize(self.binding.steps.len(), None);
            let (primitive, operands, dims) = (sized.primitive.into_owned(), sized.operands, sized.dims);
            self.launches.push(Some(KeptLaunch { primitive, operands, dims }));
        }
        let work = Work::Kernel { kernel, operands: sized.storages, input_count: sized.input_count, scratch };
        self.add_step(sized.instruction, work, device, shape);
        self.end_life(scratch);
        Ok(())
    }

    /// A view of a storage as a kernel sees it, if it lies inside the storage.
    fn operand(&self, storage: StorageId, mut layout: Layout) -> Result<Operand> {
        let Storage { dtype, packing, bytes, texture, pitched, .. } = self.binding.storages[storage];
        if byte_size(dtype, &layout.shape)? == 0 {
            layout.offset = 0;
        }
        if let Some(pitched) = pitched {
            layout = pitched
                .apply(&layout)
                .ok_or_else(|| error!(Unsupported, "the model reads its cache as if it had no gaps"))?;
        }
        let is_inside = layout.span().is_some_and(|span| span.end <= bytes / dtype.size());
        ensure!(is_inside, InvalidModel, "a view lies outside storage {storage}");
        // Only a stride that reaches no element can be this long, but kernels would overflow what they compute from it.
        layout.strides.iter_mut().filter(|stride| stride.unsigned_abs() >= 1 << 42).for_each(|stride| *stride = 0);
        Ok(Operand { dtype, layout, packing, texture })
    }
}
