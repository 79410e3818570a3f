//! A real run: its outputs, its timings and its errors.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tenstow_core::memory::{Access, Block, MemoryRange};
use tenstow_core::primitive::Primitive;
use tenstow_core::{BadIndex, DType, Error, ErrorKind, Launch, Layout, Memory, Operand, Result, SharedTensor};
use tenstow_core::{WithContext, byte_size, ensure, text};

use crate::Module;
use crate::arguments::{self, Arguments};
use crate::binding::{Binding, Work};
use crate::launcher::Launcher;
use crate::machine::{Effects, Readable, Ready};
use crate::workspace::Workspace;
use tenstow_ir::bytecode::Instruction;
use tenstow_ir::disassemble;

/// How long one launch took.
#[derive(Clone, Debug)]
pub struct Timing {
    /// The node of the model that it came from.
    pub node: Arc<str>,
    /// The primitive, with what was fused into it.
    pub operation: String,
    /// The shape that it wrote.
    pub shape: Vec<usize>,
    /// The time.
    pub duration: Duration,
}

/// What a run did on one device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// The number of kernels.
    pub launches: usize,
    /// The weights and intermediate tensors that were textures.
    pub texture_bytes: usize,
}

/// What a run keeps for one device.
#[derive(Clone, Default)]
pub(crate) struct Lane {
    /// The memory of each input that the device reads.
    pub inputs: Vec<MemoryRange>,
    pub usage: Usage,
    /// Whether its report of bad indices has been cleared for this run.
    pub reporting: bool,
}

/// One run. The regions of its inputs are live and unchanging for as long as it exists; so is that of its output if it is
/// `updating`, except by the run itself.
pub(crate) struct Execution<'a, T> {
    pub module: &'a Module,
    pub arguments: &'a Arguments,
    pub lanes: &'a mut [Lane],
    pub outputs: &'a mut [T],
    pub unwrap: fn(&mut T) -> &mut SharedTensor,
    pub output_regions: &'a mut [MemoryRange],
    /// Whether the only output is updated where it lies, and so is not among `outputs`.
    pub updating: bool,
    /// Whether it is one of many small runs, whose cached memory is worth more than a low peak.
    pub is_eager: bool,
    pub timings: Option<&'a mut Vec<Timing>>,
    pub cancelled: &'a AtomicBool,
}

impl<T> Effects for Execution<'_, T> {
    const IS_REAL: bool = true;

    fn proceeds(&mut self) -> Result<bool> {
        ensure!(!self.cancelled.load(Relaxed), Cancelled, "the run was cancelled");
        Ok(true)
    }

    fn read(&mut self, from: Readable, bytes: &mut [u8], workspace: &Workspace) -> Result<bool> {
        let host = self.module.devices().host();
        let (device, region) = match from {
            Readable::Input(input) => (host, self.lanes[host].inputs[input]),
            // A size that came from a bad index would give a misleading error.
            Readable::Memory(device, region) => self.check_reports(workspace).map(|()| (device, region))?,
        };
        assert_eq!(region.bytes, bytes.len());
        // SAFETY: the region is an input or a storage that earlier steps have written, and `bytes` is ours alone.
        unsafe {
            self.module.devices()[device].exchange(region, MemoryRange::of_host(std::ptr::from_mut(bytes)), false)
        }?;
        Ok(true)
    }

    fn copy(&mut self, device: usize, from: MemoryRange, to: MemoryRange) -> Result<()> {
        let device = &self.module.devices()[device];
        assert_eq!(from.bytes, to.bytes);
        if from.bytes == 0 {
            return Ok(());
        }
        if device.global().is_host() {
            // SAFETY: the two are parts of different blocks of the frame, and earlier steps have written the first.
            return unsafe { device.exchange(to, from, true) };
        }
        let whole = Operand::strided(DType::U8, Layout::dense(&[from.bytes]));
        let launch = Launch {
            primitive: &Primitive::Copy,
            inputs: std::slice::from_ref(&whole),
            outputs: std::slice::from_ref(&whole),
            dims: &[],
        };
        // SAFETY: as above; the frame keeps a block from being reused before the kernels that are queued on it end.
        unsafe { device.backend().prepare(launch)?.launch(Memory { operands: &[from, to], ..Memory::default() }) }
    }

    fn release_outputs(&mut self) {
        self.outputs
            .iter_mut()
            .map(self.unwrap)
            .for_each(|tensor| *tensor = SharedTensor::new(tensor.dtype(), tensor.shape()));
    }

    fn reset_outputs(&mut self, binding: &Binding) {
        let (tensors, specs) = (self.outputs.iter_mut().map(self.unwrap), &self.module.executable().outputs);
        for ((tensor, spec), output) in tensors.zip(specs).zip(&binding.outputs) {
            tensor.reset(spec.dtype, &output.shape);
        }
    }

    fn reserve_outputs(&mut self, binding: &Binding) -> Result<()> {
        let outputs = self.outputs.iter_mut().map(self.unwrap).zip(&binding.outputs).enumerate();
        for (index, (tensor, output)) in outputs.filter(|(_, (_, output))| output.is_fresh()) {
            let subject = || format!("no room for output '{}'", self.module.executable().outputs[index].name);
            let place = self.module.devices()[output.device].global();
            if !self.is_eager && !tensor.has_memory(place) {
                place.pool().make_room(byte_size(tensor.dtype(), &output.shape)?, false);
            }
            let guard = tensor.write_only(place).context(subject)?;
            guard.block().prepare_for_kernels(Access::Write)?;
            self.output_regions[index] = guard.block().range();
        }
        Ok(())
    }

    fn execute(&mut self, ready: Ready<'_>) -> Result<()> {
        let Ready { binding, workspace, .. } = ready;
        let kept = ready.frame.kept.iter().map(|kept| &kept.block);
        workspace.buffers().chain(kept).try_for_each(|block| block.prepare_for_kernels(Access::Write))?;
        for (device, share) in binding.shares.iter().enumerate() {
            let Lane { usage, reporting, .. } = &mut self.lanes[device];
            let has_textures = self.module.devices()[device].textures().is_some();
            let weight_textures =
                if has_textures { self.module.weights().bytes_on(device, binding.supply.counts[device])[1] } else { 0 };
            usage.launches += share.launches;
            usage.texture_bytes = usage.texture_bytes.max(share.texture_bytes + weight_textures);
            if share.needs_report && !std::mem::replace(reporting, true) {
                self.exchange_report(device, workspace, true)?;
            }
        }
        for step in &binding.steps {
            self.proceeds()?;
            let _span = tracing::trace_span!("launch", node = &**self.describe(step.instruction).0).entered();
            let start = self.timings.is_some().then(Instant::now);
            let launcher = Launcher {
                module: self.module,
                ready,
                lanes: self.lanes,
                outputs: self.output_regions,
                updating: self.updating,
            };
            // SAFETY: the steps go in order, and the machine waits for them before any of their memory goes.
            unsafe { launcher.launch(step) }.map_err(|error| self.explain(step.instruction, &error))?;
            if let Some(start) = start {
                self.module.devices()[step.device].finish()?;
                let (duration, (node, _, operation)) = (start.elapsed(), self.describe(step.instruction));
                let operation =
                    if matches!(step.work, Work::Load(_) | Work::Rows(_)) { "load".into() } else { operation };
                let timing = Timing { node: Arc::clone(node), operation, shape: step.output_shape.to_vec(), duration };
                self.timings.as_mut().expect("the step was timed").push(timing);
            }
        }
        Ok(())
    }

    fn finish(&mut self, binding: &Binding, workspace: &Workspace) -> Result<()> {
        self.check_reports(workspace)?;
        self.module.devices().all().iter().try_for_each(|device| device.finish())?;
        let outputs = self.outputs.iter_mut().map(self.unwrap).zip(&binding.outputs);
        for (tensor, output) in outputs.filter(|(_, output)| output.is_fresh()) {
            // SAFETY: the compiler gives each output a storage that its launches cover, and all of them have run.
            unsafe { tensor.write_only(self.module.devices()[output.device].global())?.assume_init() };
        }
        Ok(())
    }

    fn adopt(&mut self, binding: &Binding, position: usize, block: Block) {
        let (tensor, output) = ((self.unwrap)(&mut self.outputs[position]), &binding.outputs[position]);
        let place = self.module.devices()[output.device].global();
        // SAFETY: the block is from that device's pool and as large as the output, and an earlier region has filled it.
        *tensor = unsafe { SharedTensor::from_block(tensor.dtype(), &output.shape, place, block) };
    }

    fn abandon(&mut self) {
        self.module.devices().all().iter().for_each(|device| drop(device.finish()));
    }
}

impl<'a, T> Execution<'a, T> {
    /// Clears a device's report if `uploads`, and otherwise reads it.
    fn exchange_report(&self, device: usize, workspace: &Workspace, uploads: bool) -> Result<BadIndex> {
        let mut report = BadIndex::default();
        let host =
            MemoryRange::of_host(std::ptr::slice_from_raw_parts_mut((&raw mut report).cast(), size_of::<BadIndex>()));
        // SAFETY: the block is the workspace's, as large as a report, and cleared before any kernel runs.
        unsafe { self.module.devices()[device].exchange(workspace.report(device), host, uploads) }.map(|()| report)
    }

    fn check_reports(&self, workspace: &Workspace) -> Result<()> {
        for device in (0..self.lanes.len()).filter(|&device| self.lanes[device].reporting) {
            let report = self.exchange_report(device, workspace, false)?;
            if let Some(instruction) = (report.step as usize).checked_sub(1) {
                return Err(self.explain(instruction, &BadIndex::error(report.index, report.size as usize)));
            }
        }
        Ok(())
    }

    /// The node of a step's instruction, the inputs to blame for its data, and its operation.
    fn describe(&self, instruction: usize) -> (&'a Arc<str>, &'a [usize], String) {
        match &self.module.executable().code[instruction] {
            Instruction::Launch { node, blame, primitive, .. } => (node, blame, disassemble::summary(primitive)),
            Instruction::DeviceCopy { node, .. } => (node, &[], "device_copy".into()),
            _ => unreachable!("no other instruction makes a step"),
        }
    }

    /// Says which of the caller's inputs a failed launch got its data from.
    fn explain(&self, instruction: usize, error: &Error) -> Error {
        let (specs, (node, blame, _)) = (&self.module.executable().inputs, self.describe(instruction));
        let subject = match blame {
            _ if error.kind() == ErrorKind::Io => return error.clone(),
            [] => arguments::refusal(specs, &self.arguments.symbols),
            inputs => format!("input {}", text::list(inputs.iter().map(|&input| format!("'{}'", specs[input].name)))),
        };
        Error::new(error.kind(), format!("{subject}: {node}: {error}"))
    }
}
