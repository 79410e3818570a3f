//! The effects of a real run: its launches, its outputs, its timings and its errors.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use tenstow_core::index::IndexVec;
use tenstow_core::memory::{Access, Block, Cancellation, MemoryRange};
use tenstow_core::primitive::Primitive;
use tenstow_core::{BadIndex, DType, DeviceId, Error, ErrorKind, Launch, Layout, Memory, Operand, PerDevice};
use tenstow_core::{Result, SharedTensor, WithContext, byte_size, text};
use tenstow_ir::bytecode::{Instruction, InstructionId, OutputId};

use super::inputs::InputMemory;
use super::steps::Launcher;
use crate::bind::{Binding, Step};
use crate::exec::{ArenaPolicy, Arguments, Effects, LockedWorkspace, ReadSource, ReadyRegion};
use crate::module::Module;
use crate::plan::describe_step;

/// How long one step took.
#[derive(Clone, Debug)]
pub struct Timing {
    /// The node of the model that the step came from.
    pub node: Arc<str>,
    /// The step's primitive, with what was fused into it.
    pub operation: String,
    /// The shape that the step wrote.
    pub shape: Vec<usize>,
    /// The time from the step's launch until its device had finished it.
    pub duration: Duration,
}

/// What a run did on one device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// The number of kernels that the run launched.
    pub launches: usize,
    /// The size of the weights and intermediate tensors that were textures.
    pub texture_bytes: usize,
}

#[derive(Clone, Copy, Default)]
struct DeviceState {
    usage: Usage,
    /// Whether the device's report of bad indices has been cleared for this run, and so must be read.
    has_report: bool,
}

/// The tables that a run fills. The session keeps them, so that a run allocates nothing.
pub(super) struct RunState {
    pub inputs: InputMemory,
    outputs: IndexVec<OutputId, MemoryRange>,
    devices: PerDevice<DeviceState>,
}

impl RunState {
    pub fn new(module: &Module) -> Self {
        let outputs = vec![MemoryRange::default(); module.executable().outputs.len()].into();
        Self { inputs: InputMemory::new(module), outputs, devices: module.devices().map(|_| DeviceState::default()) }
    }

    /// Forgets what the last run did.
    pub fn reset(&mut self) {
        self.devices.iter_mut().for_each(|device| *device = DeviceState::default());
    }

    pub fn usage(&self, device: DeviceId) -> Usage {
        self.devices[device].usage
    }
}

/// The caller's tensors that a run gives new data.
pub(super) struct OutputTensors<'a, T> {
    tensors: &'a mut [T],
    unwrap: fn(&mut T) -> &mut SharedTensor,
    /// Whether the run has discarded their data.
    are_reset: bool,
}

impl<'a, T> OutputTensors<'a, T> {
    /// If the only output `is_updated` where it lies, it keeps its memory and its data, so it is left out.
    pub fn new(tensors: &'a mut [T], unwrap: fn(&mut T) -> &mut SharedTensor, is_updated: bool) -> Self {
        let tensors = if is_updated { &mut [] } else { tensors };
        Self { tensors, unwrap, are_reset: false }
    }

    fn iter_mut(&mut self) -> impl Iterator<Item = &mut SharedTensor> {
        self.tensors.iter_mut().map(self.unwrap)
    }
}

/// One real run. The ranges of its inputs are live and unchanging for as long as it exists, except that the run itself
/// may update its output in place.
pub(super) struct RealRun<'a, T> {
    pub module: &'a Module,
    pub arguments: &'a Arguments,
    pub state: &'a mut RunState,
    pub outputs: OutputTensors<'a, T>,
    pub timings: Option<&'a mut Vec<Timing>>,
    pub cancellation: &'a Cancellation,
}

impl<T> Effects for RealRun<'_, T> {
    fn proceeds(&mut self) -> Result<bool> {
        self.cancellation.check().map(|()| true)
    }

    fn read(&mut self, from: ReadSource, bytes: &mut [u8], workspace: &LockedWorkspace<'_>) -> Result<bool> {
        let host = self.module.devices().host();
        let (device, range) = match from {
            ReadSource::Input(input) => (host, self.state.inputs.range(host, input)),
            // A size that came from a bad index would give a misleading error.
            ReadSource::Storage(device, range) => self.check_reports(workspace).map(|()| (device, range))?,
        };
        assert_eq!(range.bytes, bytes.len());
        // SAFETY: the range is an input or a storage that earlier steps have written, and `bytes` is ours alone.
        unsafe { self.module.devices()[device].copy_to_host(range, MemoryRange::of_host(std::ptr::from_mut(bytes))) }?;
        Ok(true)
    }

    fn copy(&mut self, device: DeviceId, from: MemoryRange, to: MemoryRange) -> Result<()> {
        let device = &self.module.devices()[device];
        assert_eq!(from.bytes, to.bytes);
        if from.bytes == 0 {
            return Ok(());
        }
        if device.global().is_host() {
            // SAFETY: the two are parts of different blocks of the frame, and earlier steps have written the first.
            return unsafe { device.copy_from_host(from, to) };
        }
        let whole = &[Operand::strided(DType::U8, Layout::dense(&[from.bytes]))];
        let kernel = device.backend().prepare(Launch {
            primitive: &Primitive::Copy,
            inputs: whole,
            outputs: whole,
            dims: &[],
        })?;
        // SAFETY: as above; the frame keeps a block from being reused before the kernels that are queued on it end.
        unsafe { kernel.launch(Memory { operands: &[from, to], ..Memory::default() }) }
    }

    fn release_outputs(&mut self) {
        self.outputs.iter_mut().for_each(|tensor| *tensor = SharedTensor::new(tensor.dtype(), tensor.shape()));
    }

    fn reset_outputs(&mut self, binding: &Binding) {
        self.outputs.are_reset = true;
        let specs = &self.module.executable().outputs;
        for ((tensor, spec), output) in self.outputs.iter_mut().zip(specs).zip(&binding.outputs) {
            tensor.reset(spec.dtype, &output.shape);
        }
    }

    fn reserve_outputs(&mut self, binding: &Binding, policy: ArenaPolicy) -> Result<()> {
        // Cached blocks go before an output raises the pool's peak, except for eager operations, which reuse them.
        let keeps_peak_low = policy != ArenaPolicy::PerRun;
        let outputs = self.outputs.iter_mut().zip(binding.outputs.iter_enumerated());
        for (tensor, (id, output)) in outputs.filter(|(_, (_, output))| output.is_fresh()) {
            let subject = || format!("no room for output '{}'", self.module.executable().outputs[id].name);
            let place = self.module.devices()[output.device].global();
            if keeps_peak_low && !tensor.has_memory(place) {
                place.pool().make_room(byte_size(tensor.dtype(), &output.shape)?, false);
            }
            let guard = tensor.write_only(place).context(subject)?;
            guard.block().prepare_for_kernels(Access::Write)?;
            self.state.outputs[id] = guard.block().range();
        }
        Ok(())
    }

    fn execute(&mut self, region: ReadyRegion<'_, '_>) -> Result<()> {
        let mut blocks = region.workspace.buffers().chain(&region.frame.kv_caches.blocks);
        blocks.try_for_each(|block| block.prepare_for_kernels(Access::Write))?;
        self.count_usage(region.binding);
        self.clear_reports(region)?;
        region.binding.steps.iter().try_for_each(|step| self.run_step(region, step))
    }

    fn finish(&mut self, binding: &Binding, workspace: &LockedWorkspace<'_>) -> Result<()> {
        self.check_reports(workspace)?;
        self.module.devices().finish()?;
        for (tensor, output) in self.outputs.iter_mut().zip(&binding.outputs).filter(|(_, output)| output.is_fresh()) {
            // SAFETY: the compiler gives each output a storage that its launches cover, and all of them have run.
            unsafe { tensor.write_only(self.module.devices()[output.device].global())?.assume_init() };
        }
        Ok(())
    }

    fn adopt(&mut self, binding: &Binding, id: OutputId, block: Block) {
        let (tensor, output) = ((self.outputs.unwrap)(&mut self.outputs.tensors[id.index()]), &binding.outputs[id]);
        let place = self.module.devices()[output.device].global();
        // SAFETY: the block is from that device's pool and as large as the output, and an earlier region has filled it.
        *tensor = unsafe { SharedTensor::from_block(tensor.dtype(), &output.shape, place, block) };
    }

    fn abandon(&mut self) {
        // The run has failed already, and its first error is the one to report.
        let _ = self.module.devices().finish();
        // Outputs without data must not keep memory from the runs that wait for this lease to end.
        if self.outputs.are_reset {
            self.release_outputs();
        }
    }
}

impl<T> RealRun<'_, T> {
    fn run_step(&mut self, region: ReadyRegion<'_, '_>, step: &Step) -> Result<()> {
        self.cancellation.check()?;
        let (module, RunState { inputs, outputs, .. }) = (self.module, &*self.state);
        let node = module.executable().code[step.instruction].node();
        let _span = tracing::trace_span!("launch", node = node.map(|node| &**node)).entered();
        let start = self.timings.is_some().then(Instant::now);
        // SAFETY: the steps go in order, and the interpreter waits for them before any of their memory goes.
        unsafe { Launcher { module, region, inputs, outputs }.launch(step) }
            .map_err(|error| self.explain(step.instruction, &error))?;
        if let Some((timings, start)) = self.timings.as_mut().zip(start) {
            module.devices()[step.device].finish()?;
            let (duration, (node, operation)) = (start.elapsed(), describe_step(module.executable(), step));
            timings.push(Timing { node: Arc::clone(node), operation, shape: step.output_shape.to_vec(), duration });
        }
        Ok(())
    }

    fn count_usage(&mut self, binding: &Binding) {
        for ((device, part), DeviceState { usage, .. }) in
            binding.devices.iter_enumerated().zip(&mut self.state.devices)
        {
            usage.launches += part.launches;
            if self.module.devices()[device].textures().is_some() {
                let weights = self.module.weights.bytes_on(device, binding.residency.resident_chunks(device));
                usage.texture_bytes = usage.texture_bytes.max(part.texture_bytes + weights.textures);
            }
        }
    }

    /// Clears each report of bad indices that the region is the first of this run to need.
    fn clear_reports(&mut self, ReadyRegion { binding, workspace, .. }: ReadyRegion<'_, '_>) -> Result<()> {
        for ((device, part), state) in binding.devices.iter_enumerated().zip(&mut self.state.devices) {
            if part.needs_report && !std::mem::replace(&mut state.has_report, true) {
                let zeros = MemoryRange::of_host(&[0; size_of::<BadIndex>()][..]);
                // SAFETY: the block is the workspace's and as large as a report, and no kernel of this run has used it.
                unsafe { self.module.devices()[device].copy_from_host(zeros, workspace[device].report()) }?;
            }
        }
        Ok(())
    }

    /// Waits for the devices whose kernels can report a bad index, and fails if one has.
    fn check_reports(&self, workspace: &LockedWorkspace<'_>) -> Result<()> {
        for (device, _) in self.state.devices.iter_enumerated().filter(|(_, state)| state.has_report) {
            let mut report = BadIndex::default();
            let bytes = std::ptr::slice_from_raw_parts_mut((&raw mut report).cast(), size_of::<BadIndex>());
            // SAFETY: the block is the workspace's, as large as a report, and has been cleared.
            unsafe {
                self.module.devices()[device].copy_to_host(workspace[device].report(), MemoryRange::of_host(bytes))
            }?;
            if let Some(instruction) = (report.step as usize).checked_sub(1) {
                return Err(self.explain(instruction.into(), &report.to_error()));
            }
        }
        Ok(())
    }

    /// Says which node failed, and which of the caller's inputs it got its data from.
    fn explain(&self, instruction: InstructionId, error: &Error) -> Error {
        let (program, instruction) = (self.module.executable(), &self.module.executable().code[instruction]);
        let subject = match instruction {
            _ if error.kind() == ErrorKind::Io => return error.clone(),
            Instruction::Launch { blame, .. } if !blame.is_empty() => {
                format!("input {}", text::list(blame.iter().map(|&input| format!("'{}'", program.inputs[input].name))))
            }
            _ => self.arguments.refusal(program),
        };
        let node = instruction.node().expect("a step comes from a launch or a copy");
        Error::new(error.kind(), format!("{subject}: {node}: {error}"))
    }
}
