//! Runs a module on the caller's tensors.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tenstow_core::memory::{Access, Block, MemoryRange};
use tenstow_core::{DType, Result, SharedTensor, WithContext, bail, byte_size, ensure, text};

use crate::arguments::Arguments;
use crate::cache::Kept;
use crate::execution::{Execution, Lane, Timing, Usage};
use crate::machine::Machine;
use crate::{Given, Module};

/// The data of one input.
#[derive(Clone, Copy)]
pub enum Input<'a> {
    /// A tensor, which is brought to the device if it isn't there.
    Tensor(&'a SharedTensor),
    /// The bytes of a slice of elements of the given type, and their shape.
    Host(DType, &'a [u8], &'a [usize]),
    /// A shape alone, which only a plan takes.
    Placeholder(&'a [usize]),
    /// The present data of the only output, which is then updated where it lies. The program must write that output in
    /// one elementwise launch, its last.
    Output,
}

impl<'a> Input<'a> {
    /// What a plan can know of it without any transfer.
    pub fn given(self, name: &'a str) -> Given<'a> {
        match self {
            Self::Tensor(tensor) => {
                let bytes = tensor.read_on_any_host().and_then(|guard| guard.as_bytes().ok());
                Given { name, shape: tensor.shape(), data: bytes.map(|bytes| (tensor.dtype(), bytes)) }
            }
            Self::Host(dtype, bytes, shape) => Given { name, shape, data: Some((dtype, bytes)) },
            Self::Placeholder(shape) => Given::shaped(name, shape),
            Self::Output => unreachable!("only eager operations update their output, and they make no plan"),
        }
    }
}

/// The state that one thread needs to run a module: its arenas, and the bindings of recent shapes.
pub struct Interpreter {
    module: Arc<Module>,
    machine: Machine,
    arguments: Arguments,
    /// One for each device.
    lanes: Vec<Lane>,
    /// The devices' copies of inputs that are borrowed slices.
    uploads: Vec<Block>,
    outputs: Vec<MemoryRange>,
    /// Whether this run has an [`Input::Output`].
    updating: bool,
    is_eager: bool,
    /// The sizes for which a program of several regions was last seen to fit the limits.
    admitted: Option<Vec<i64>>,
    cancelled: Arc<AtomicBool>,
}

impl Interpreter {
    /// Reads the module's weights, unless that has been done or they don't all fit.
    pub fn new(module: &Arc<Module>) -> Result<Self> {
        let interpreter = Self::without_arenas(module)?;
        interpreter.machine.offer_arenas();
        Ok(interpreter)
    }

    /// The same for one run, whose arenas are cached blocks of the pools.
    pub fn for_one_run(module: &Arc<Module>) -> Result<Self> {
        let interpreter = Self { is_eager: true, ..Self::without_arenas(module)? };
        interpreter.machine.workspace().borrows_arenas = true;
        Ok(interpreter)
    }

    fn without_arenas(module: &Arc<Module>) -> Result<Self> {
        // Loading counts as a run, so that one which falls short meanwhile waits until it can evict these weights.
        let mut turn = module.residence().turn();
        turn.start();
        module.residence().fill(module, false)?;
        let (executable, devices) = (module.executable(), module.devices().all());
        let lane = Lane { inputs: vec![MemoryRange::default(); executable.inputs.len()], ..Lane::default() };
        Ok(Self {
            machine: Machine::new(module, module.residence()),
            arguments: Arguments::new(&executable.inputs),
            lanes: vec![lane; devices.len()],
            uploads: Vec::new(),
            outputs: vec![MemoryRange::default(); executable.outputs.len()],
            updating: false,
            is_eager: false,
            admitted: None,
            cancelled: Arc::default(),
            module: Arc::clone(module),
        })
    }

    /// Gets the memory for a run on such inputs, and keeps the arenas from then on. Says whether that covers the whole run.
    pub fn reserve<'a>(&mut self, inputs: impl IntoIterator<Item = Given<'a>>) -> Result<bool> {
        self.module.reserve(&mut self.machine, inputs)
    }

    /// Gives back the arenas, reserved or not, and what the devices' pools have cached.
    pub fn trim(&mut self) -> Result<()> {
        self.module.devices().all().iter().try_for_each(|device| device.finish())?;
        self.machine.trim();
        self.module.devices().all().iter().for_each(|device| device.pool().trim());
        Ok(())
    }

    /// Keeps the program's [caches](tenstow_ir::bytecode::Cache) from now on, empty at first.
    pub fn keep_caches(&mut self, batch: usize, capacity: usize) -> Result<()> {
        self.machine.keep(|| self.module.residence().turn().retry(|| Kept::all(&self.module, batch, capacity)))
    }

    /// How many positions the longest cache holds.
    pub fn cache_length(&self) -> usize {
        self.machine.kept().iter().map(|kept| kept.length).max().unwrap_or(0)
    }

    /// Forgets the positions from `length` on.
    pub fn truncate_caches(&mut self, length: usize) {
        self.machine.truncate_kept(length);
    }

    /// The flag that stops a run before its next launch. Each run starts by clearing it.
    pub fn cancellation(&self) -> &Arc<AtomicBool> {
        &self.cancelled
    }

    /// What the last run did on the device at this position.
    pub fn usage(&self, device: usize) -> Usage {
        self.lanes[device].usage
    }

    /// Runs the program into `outputs`, one for each of its own, and reuses their memory where the size allows. It waits
    /// once, at the end, and at each copy between devices and each size that depends on data.
    ///
    /// After a failure the outputs are untouched or hold no data. `unwrap` finds the tensor in the caller's own type.
    pub fn run<'a, T>(
        &mut self,
        inputs: impl IntoIterator<Item = (&'a str, Input<'a>)> + Clone,
        outputs: &mut [T],
        unwrap: fn(&mut T) -> &mut SharedTensor,
        timings: Option<&mut Vec<Timing>>,
    ) -> Result<()> {
        assert_eq!(outputs.len(), self.outputs.len());
        self.cancelled.store(false, Relaxed);
        self.lanes.iter_mut().for_each(|lane| (lane.usage, lane.reporting) = Default::default());
        let module = Arc::clone(&self.module);
        let mut turn = module.residence().turn();
        let accepted = turn.retry(|| {
            self.uploads.clear();
            self.accept(inputs.clone(), outputs.first_mut().map(unwrap))
        });
        let outcome = accepted.and_then(|()| {
            if turn.is_limited() && module.has_regions() && self.admitted.as_ref() != Some(&self.arguments.symbols) {
                // Its first region could fit, and run, before a later one is refused.
                module.require_room(&self.arguments)?;
                self.admitted = Some(self.arguments.symbols.clone());
            }
            // `accept` has just set the regions of the inputs from borrows that last for this call.
            let mut execution = Execution {
                module: &self.module,
                arguments: &self.arguments,
                lanes: &mut self.lanes,
                outputs: if self.updating { &mut [] } else { outputs },
                unwrap,
                output_regions: &mut self.outputs,
                updating: self.updating,
                is_eager: self.is_eager,
                timings,
                cancelled: &self.cancelled,
            };
            self.machine.run(&self.module, &self.arguments, &mut turn, &mut execution).map(drop)
        });
        // Whoever waits for this turn must find free all that no budget can take back.
        self.uploads.clear();
        if self.is_eager {
            self.machine.workspace().clear();
        }
        outcome
    }

    fn accept<'a>(
        &mut self,
        inputs: impl IntoIterator<Item = (&'a str, Input<'a>)>,
        mut output: Option<&mut SharedTensor>,
    ) -> Result<()> {
        let (specs, devices) = (&self.module.executable().inputs, self.module.devices());
        self.arguments.clear();
        self.updating = false;
        for kept in self.machine.kept() {
            self.arguments.accept(self.module.executable(), &specs[kept.cache.input].name, None, &kept.shape())?;
        }
        for (name, input) in inputs {
            let is_kept = self.machine.kept().iter().any(|kept| specs[kept.cache.input].name == name);
            ensure!(!is_kept, InvalidInput, "input '{name}' must be left out, since the session keeps it");
            let (dtype, shape) = match input {
                Input::Tensor(tensor) => (tensor.dtype(), tensor.shape()),
                Input::Host(dtype, _, shape) => (dtype, shape),
                Input::Placeholder(_) => bail!(InvalidInput, "input '{name}' is a placeholder, but a run needs data"),
                Input::Output => {
                    output.as_ref().map(|tensor| (tensor.dtype(), tensor.shape())).expect("there is an output")
                }
            };
            let index = self.arguments.accept(self.module.executable(), name, Some(dtype), shape)?;
            if let Input::Host(_, bytes, shape) = input {
                let [wanted, given] = [byte_size(dtype, shape)?, bytes.len()].map(|bytes| bytes / dtype.size());
                let shape = || text::shape(shape);
                ensure!(
                    wanted == given,
                    InvalidInput,
                    "input '{name}' of shape {} needs {wanted} elements, but has {given}",
                    shape()
                );
                assert!(bytes.is_empty() || bytes.as_ptr().addr().is_multiple_of(dtype.size()));
            }
            for &position in self.module.readers(index) {
                let (device, ready) = (&devices[position], |block: &Block, access| {
                    block.prepare_for_kernels(access).map(|()| block.range())
                });
                let region = match input {
                    Input::Tensor(tensor) => {
                        tensor.read(device.global()).and_then(|guard| ready(guard.block(), Access::Read))
                    }
                    Input::Output => {
                        let guard = output.as_mut().expect("there is an output").read_write(device.global());
                        guard.and_then(|guard| ready(guard.block(), Access::Write))
                    }
                    Input::Host(_, bytes, _) if device.global().is_host() => Ok(MemoryRange::of_host(bytes)),
                    Input::Host(_, bytes, _) => device.upload(bytes).and_then(|block| {
                        let region = ready(&block, Access::Read);
                        self.uploads.push(block);
                        region
                    }),
                    Input::Placeholder(_) => unreachable!("it has been refused"),
                };
                self.lanes[position].inputs[index] = region.context(|| format!("input '{name}'"))?;
                if matches!(input, Input::Output) {
                    (self.outputs[0], self.updating) = (self.lanes[position].inputs[index], true);
                }
            }
        }
        self.arguments.expect_all(specs, |_| true)
    }
}
