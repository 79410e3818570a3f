//! The effects of a real run: its launches, its outputs, its timings and its errors.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use tenstow_core::index::IndexVec;
use tenstow_core::memory::{Access, Block, Cancellation, MemoryRange, Stream};
use tenstow_core::primitive::Primitive;
use tenstow_core::{BadIndex, DType, DeviceId, Error, ErrorKind, Kernel, Launch, Layout, Memory, Operand, PerDevice};
use tenstow_core::{Result, RunEnd, lock, text};
use tenstow_ir::bytecode::{Instruction, InstructionId, OutputId};

use super::inputs::InputMemory;
use super::outputs::OutputTensors;
use super::steps::Launcher;
use crate::bind::{Binding, Fingerprint, Repeat, Replay, SHORTEST, Step, Stretch, Work, describe_step};
use crate::exec::{ArenaPolicy, Arguments, Effects, Frame, LockedWorkspace, ReadSource, ReadyRegion};
use crate::module::Module;
use crate::weights::PinnedWeights;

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
    /// The instructions whose kernels a queued run has launched, and that may report a bad index.
    reporters: Vec<InstructionId>,
}

impl RunState {
    pub fn new(module: &Module) -> Self {
        let outputs = vec![MemoryRange::default(); module.executable().outputs.len()].into();
        let devices = module.devices().map(|_| DeviceState::default());
        Self { inputs: InputMemory::new(module), outputs, devices, reporters: Vec::new() }
    }

    /// Forgets what the last run did.
    pub fn reset(&mut self) {
        self.devices.iter_mut().for_each(|device| *device = DeviceState::default());
        self.reporters.clear();
    }

    pub fn usage(&self, device: DeviceId) -> Usage {
        self.devices[device].usage
    }
}

/// One real run. The ranges of its inputs are live and unchanging for as long as it exists, except that the run itself
/// may update its output in place.
pub(super) struct RealRun<'a, 'target, T> {
    pub module: &'a Module,
    pub arguments: &'a Arguments,
    pub state: &'a mut RunState,
    pub outputs: OutputTensors<'a, 'target, T>,
    pub timings: Option<&'a mut Vec<Timing>>,
    pub cancellation: &'a Cancellation,
    /// Whether the run returns without waiting for its devices.
    pub is_queued: bool,
    /// The end of a queued run, once all its steps have been launched. It is pending on all the memory but the inputs'.
    pub end: Option<RunEnd>,
}

impl<T> Effects for RealRun<'_, '_, T> {
    fn proceeds(&mut self) -> Result<bool> {
        self.cancellation.check().map(|()| true)
    }

    fn is_queued(&self) -> bool {
        self.is_queued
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
        self.outputs.release();
    }

    fn reset_outputs(&mut self, binding: &Binding) -> Result<()> {
        self.outputs.reset(binding)
    }

    fn reserve_outputs(&mut self, binding: &Binding, policy: ArenaPolicy) -> Result<()> {
        self.outputs.reserve(binding, policy, |id, range| self.state.outputs[id] = range)
    }

    fn execute(&mut self, region: ReadyRegion<'_, '_>) -> Result<()> {
        let prepare = |block: &Block| block.prepare_for_kernels(Access::Write);
        region.workspace.visit_blocks(prepare)?;
        region.frame.kv_caches.blocks.iter().try_for_each(prepare)?;
        self.count_usage(region.binding);
        self.clear_reports(region)?;
        let (steps, host) = (&region.binding.steps, self.module.devices().host());
        if steps.len() < SHORTEST
            || self.module.devices().all().len() == 1
            || region.binding.devices[host].launches == steps.len()
        {
            return self.run_steps(region);
        }
        let mut replay = lock(&region.binding.replay);
        if replay.begin(steps.len()) {
            self.module.weights.loader().share_out(steps.len(), &|step| {
                if let Work::Kernel { kernel, .. } = &steps[step].work {
                    kernel.compile_ahead();
                }
            });
        }
        self.run_with_replay(region, &mut replay).inspect_err(|_| replay.forget())
    }

    fn finish(
        &mut self,
        binding: &Binding,
        frame: &Frame,
        weights: &PinnedWeights<'_>,
        workspace: &mut LockedWorkspace<'_>,
    ) -> Result<()> {
        if self.is_queued {
            let end = self.end.insert(self.module.devices().mark_run_end()?);
            let mut hold = |block: &Block| {
                end.add_to(block, Access::Write);
                Ok(())
            };
            workspace.visit_blocks(&mut hold).and_then(|()| frame.blocks().try_for_each(hold))?;
            weights.blocks().for_each(|block| end.add_to(block, Access::Read));
            self.hand_over_reports(workspace);
        } else {
            self.check_reports(workspace)?;
            self.module.devices().finish()?;
        }
        // SAFETY: this is the last region, all of whose steps have been launched.
        unsafe { self.outputs.complete(binding, self.end.as_ref()) }
    }

    fn adopt(&mut self, binding: &Binding, id: OutputId, block: Block) {
        // SAFETY: the block is from that device's pool and as large as the output, and an earlier region has filled it.
        unsafe { self.outputs.adopt(binding, id, block) };
    }

    fn deliver(&mut self, binding: &Binding) -> Result<()> {
        self.outputs.deliver(binding, &self.state.inputs.reports)
    }

    fn abandon(&mut self) {
        // The run has failed already, and its first error is the one to report.
        let _ = self.module.devices().finish();
        // Outputs without data must not keep memory from the runs that wait for this lease to end.
        self.outputs.abandon();
    }
}

impl<T> RealRun<'_, '_, T> {
    fn launcher<'a, 'lock>(&'a self, region: ReadyRegion<'a, 'lock>) -> Launcher<'a, 'lock> {
        let RunState { inputs, outputs, .. } = &*self.state;
        Launcher { module: self.module, region, inputs, outputs, repeat: 0, mapped: None }
    }

    /// Runs the steps one by one, each as often as it is repeated.
    fn run_steps(&mut self, region: ReadyRegion<'_, '_>) -> Result<()> {
        let (all, mut next) = (&region.binding.steps, 0);
        for Repeat { steps, count } in &region.binding.repeats {
            all[next..steps.start].iter().try_for_each(|step| self.run_step(region, step, 0))?;
            for repeat in 0..*count {
                all[steps.clone()].iter().try_for_each(|step| self.run_step(region, step, repeat))?;
            }
            next = steps.end;
        }
        all[next..].iter().try_for_each(|step| self.run_step(region, step, 0))
    }

    /// Runs the steps, and replays those that earlier runs have launched in the same way.
    fn run_with_replay(&mut self, region: ReadyRegion<'_, '_>, replay: &mut Replay) -> Result<()> {
        let (steps, devices) = (&region.binding.steps, self.module.devices());
        // Timing, tracing and poison each add to every step.
        let is_watched = self.timings.is_some() || tracing::enabled!(tracing::Level::TRACE);
        let recorder =
            |device: DeviceId| devices[device].backend().recorder().filter(|_| !devices[device].pool().poisons());
        let has_tiles = !region.binding.repeats.is_empty();
        if is_watched || has_tiles || region.binding.devices.indices().all(|device| recorder(device).is_none()) {
            return self.run_steps(region);
        }
        for (index, step @ &Step { device, .. }) in steps.iter().enumerate() {
            let note = |kernel: &Arc<dyn Kernel>, ranges: &[MemoryRange]| {
                replay.note(index, kernel.can_be_recorded().then_some(Fingerprint { device, kernel, ranges }));
            };
            let noted = recorder(device).and_then(|_| self.launcher(region).with_kernel(step, note));
            noted.unwrap_or_else(|| replay.note(index, None));
        }
        let mut first = 0;
        while let Some(step) = steps.get(first) {
            match replay.next(first) {
                Stretch::Launch => self.run_step(region, step, 0).map(|()| first += 1)?,
                Stretch::Record(end) => {
                    let launcher = self.launcher(region);
                    // SAFETY: nothing runs now, and the recording is replayed only in the place of these steps.
                    let launch = |step| unsafe { launcher.launch_kernel(step, Stream::Recording) };
                    let mut launches = || steps[first..end].iter().try_for_each(launch);
                    // If that fails the steps are launched one by one, which names the culprit if the failure lasts.
                    replay.keep(
                        first..end,
                        recorder(step.device).and_then(|recorder| recorder.record(&mut launches).ok()),
                    );
                }
                Stretch::Replay(end, recording) => {
                    self.cancellation.check()?;
                    // SAFETY: each step has the kernel and the memory that were recorded, and it is their turn.
                    unsafe { recording.replay() }.map_err(|error| self.explain(step.instruction, &error))?;
                    steps[first..end].iter().for_each(|step| self.note_reporter(step));
                    first = end;
                }
            }
        }
        Ok(())
    }

    /// Notes a step of a queued run whose kernel may report a bad index.
    fn note_reporter(&mut self, step: &Step) {
        if self.is_queued
            && matches!(&step.work, Work::Kernel { kernel, .. } if kernel.reports_later())
            && let Err(position) = self.state.reporters.binary_search(&step.instruction)
        {
            self.state.reporters.insert(position, step.instruction);
        }
    }

    fn run_step(&mut self, region: ReadyRegion<'_, '_>, step: &Step, repeat: usize) -> Result<()> {
        self.cancellation.check()?;
        let module = self.module;
        let node = module.executable().code[step.instruction].node();
        let _span = tracing::trace_span!("launch", node = node.map(|node| &**node)).entered();
        let start = self.timings.is_some().then(Instant::now);
        // SAFETY: the steps go in order, and their memory goes only once they have finished or are pending on it.
        unsafe { Launcher { repeat, ..self.launcher(region) }.launch(step) }
            .map_err(|error| self.explain(step.instruction, &error))?;
        self.note_reporter(step);
        if let Some((timings, start)) = self.timings.as_mut().zip(start) {
            module.devices()[step.device].finish()?;
            let (duration, (node, operation)) = (start.elapsed(), describe_step(module.executable(), step));
            timings.push(Timing { node: Arc::clone(node), operation, shape: step.output_shape.to_vec(), duration });
        }
        Ok(())
    }

    fn count_usage(&mut self, binding: &Binding) {
        for Repeat { steps, count } in &binding.repeats {
            let launches = binding.steps[steps.clone()].iter().filter(|step| matches!(step.work, Work::Kernel { .. }));
            launches.for_each(|step| self.state.devices[step.device].usage.launches += count - 1);
        }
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
                let (device, report) = (&self.module.devices()[device], workspace[device].report());
                // SAFETY: the block is the workspace's and as large as a report, and no kernel of this run has used it.
                unsafe {
                    match self.is_queued {
                        true => device.pool().driver().fill(report, &[0]),
                        // This waits, but a checking driver such as Oclgrind's loses track of memory that is filled.
                        false => device.copy_from_host(MemoryRange::of_host(&[0; size_of::<BadIndex>()][..]), report),
                    }
                }?;
            }
        }
        Ok(())
    }

    /// Waits for the devices whose kernels can report a bad index, and fails if one has, in this run or in a queued one
    /// that made its inputs.
    fn check_reports(&self, workspace: &LockedWorkspace<'_>) -> Result<()> {
        self.state.inputs.reports.check()?;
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

    /// Leaves the reports of a queued run to their devices, and adds them to those that its outputs depend on.
    fn hand_over_reports(&mut self, workspace: &mut LockedWorkspace<'_>) {
        for device in self.state.devices.indices() {
            let Some(block) = workspace[device].report_block().take_if(|_| self.state.devices[device].has_report)
            else {
                continue;
            };
            // The report may outlive the program, so its words are prepared now.
            let culprits: Vec<_> = self.state.reporters.iter().map(|&id| (id.index() + 1, self.culprit(id))).collect();
            let explain = move |report: BadIndex| {
                let (error, culprit) =
                    (report.to_error(), culprits.iter().find(|(step, _)| *step == report.step as usize));
                culprit.map_or(error.clone(), |(_, culprit)| Error::new(error.kind(), format!("{culprit}: {error}")))
            };
            self.state.inputs.reports.push(self.module.devices()[device].add_report(block, explain));
        }
    }

    /// Puts the culprit before the error of a step, unless a file is at fault.
    fn explain(&self, instruction: InstructionId, error: &Error) -> Error {
        match error.kind() {
            ErrorKind::Io => error.clone(),
            kind => Error::new(kind, format!("{}: {error}", self.culprit(instruction))),
        }
    }

    /// Says which node an instruction is, and which of the caller's inputs it gets its data from.
    fn culprit(&self, instruction: InstructionId) -> String {
        let (program, instruction) = (self.module.executable(), &self.module.executable().code[instruction]);
        let subject = match instruction {
            Instruction::Launch { blame, .. } if !blame.is_empty() => {
                format!("input {}", text::list(blame.iter().map(|&input| format!("'{}'", program.inputs[input].name))))
            }
            _ => self.arguments.refusal(program),
        };
        format!("{subject}: {}", instruction.node().expect("a step comes from a launch or a copy"))
    }
}
