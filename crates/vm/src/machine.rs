//! Takes a program from region to region, and gets each its memory. A run and a plan both do that here, which is why they
//! agree.

use std::sync::{Arc, MutexGuard};

use smallvec::SmallVec;
use tenstow_core::memory::{Block, MemoryRange, Spare, Turn};
use tenstow_core::{Error, ErrorKind, Result, Scalar, WithContext, byte_size, ensure, text};

use crate::Module;
use crate::arguments::{self, Arguments};
use crate::binding::{Binding, Home, Storage};
use crate::bindings::Bindings;
use crate::cache::Kept;
use crate::frame::Frame;
use crate::module::Loaded;
use crate::residence::{Pin, Residence};
use crate::workspace::{Shared, Workspace};
use tenstow_ir::Expr;
use tenstow_ir::bytecode::{Instruction, StorageRegister};
use tenstow_ir::dim::Symbol;

use tenstow_ir::MAX_READ;

/// What a `ReadDims` reads.
pub(crate) enum Readable {
    Input(usize),
    /// Memory of the device at this position.
    Memory(usize, MemoryRange),
}

/// A region that has all its memory.
#[derive(Clone, Copy)]
pub(crate) struct Ready<'a> {
    pub binding: &'a Binding,
    pub frame: &'a Frame,
    pub workspace: &'a Workspace,
    pub weights: &'a [Pin<'a>],
}

/// What a run really does, and a plan only rehearses.
pub(crate) trait Effects {
    /// Whether it writes any data.
    const IS_REAL: bool;

    /// Whether to go on. It is asked before each jump and each region.
    fn proceeds(&mut self) -> Result<bool>;

    /// Fills `bytes`, once the work so far has finished, unless they cannot be known.
    fn read(&mut self, from: Readable, bytes: &mut [u8], workspace: &Workspace) -> Result<bool>;

    /// Queues a copy within a device.
    fn copy(&mut self, device: usize, from: MemoryRange, to: MemoryRange) -> Result<()>;

    /// Frees the memory that the outputs have from an earlier run, which would be in the way of the first regions.
    fn release_outputs(&mut self);

    /// Frees the outputs' memory that is of no use to the last region.
    fn reset_outputs(&mut self, binding: &Binding);

    /// Gets memory for the outputs that the last region writes. It may be tried again.
    fn reserve_outputs(&mut self, binding: &Binding) -> Result<()>;

    /// Queues the steps of a region.
    fn execute(&mut self, ready: Ready<'_>) -> Result<()>;

    /// Waits for all the work, after which the outputs that the last region wrote hold data.
    fn finish(&mut self, binding: &Binding, workspace: &Workspace) -> Result<()>;

    /// Makes a block that an earlier region wrote the memory of an output.
    fn adopt(&mut self, binding: &Binding, output: usize, block: Block);

    /// Waits for the work of a run that ends early.
    fn abandon(&mut self);
}

pub(crate) struct Machine {
    residence: Arc<Residence>,
    workspace: Arc<Shared>,
    frame: Frame,
    bindings: Bindings,
    /// Whether each region gets just the arena that it needs, as when a limit leaves no choice.
    pub is_frugal: bool,
    /// Whether a run has had no room to stream weights in large parts.
    is_lean: bool,
}

/// One run. It cleans up however it ends, since its kernels use memory that is only borrowed.
struct Run<'a, 't, E: Effects> {
    module: &'a Module,
    arguments: &'a Arguments,
    effects: &'a mut E,
    residence: &'a Residence,
    workspace: MutexGuard<'a, Workspace>,
    frame: &'a mut Frame,
    bindings: &'a mut Bindings,
    turn: &'a mut Turn<'t>,
    is_frugal: bool,
    is_lean: &'a mut bool,
    has_started: bool,
    has_finished: bool,
}

impl<E: Effects> Drop for Run<'_, '_, E> {
    fn drop(&mut self) {
        if !self.has_finished {
            self.effects.abandon();
        }
        self.frame.clear();
    }
}

impl Machine {
    pub fn new(module: &Module, residence: &Arc<Residence>) -> Self {
        let workspace = Arc::new(Shared::new(&residence.pools));
        let (frame, bindings) = (Frame::new(module.executable()), Bindings::default());
        Self { residence: Arc::clone(residence), workspace, frame, bindings, is_frugal: false, is_lean: false }
    }

    pub fn workspace(&self) -> MutexGuard<'_, Workspace> {
        self.workspace.lock()
    }

    pub fn kept(&self) -> &[Kept] {
        &self.frame.kept
    }

    /// Replaces the caches with those that `make` gives once the old ones have gone.
    pub fn keep(&mut self, make: impl FnOnce() -> Result<Vec<Kept>>) -> Result<()> {
        self.bindings.clear();
        self.frame.kept.clear();
        make().map(|kept| self.frame.kept = kept)
    }

    pub fn truncate_kept(&mut self, length: usize) {
        self.frame.kept.iter_mut().for_each(|kept| kept.length = kept.length.min(length));
    }

    /// Lets the budgets take the arenas between runs.
    pub fn offer_arenas(&self) {
        self.residence.pools.iter().for_each(|pool| pool.budget().offer(Spare::Arenas, &self.workspace));
    }

    /// Gives back the arenas, reserved or not, and forgets the bindings.
    pub fn trim(&mut self) {
        self.bindings.clear();
        self.is_lean = false;
        self.workspace.releasing(|| self.workspace().clear());
    }

    /// Runs the program, and says whether it got to the end rather than to something that `effects` cannot know. The `turn`
    /// must outlast the call, so that whoever waits for it finds the arenas idle.
    pub fn run(
        &mut self,
        module: &Module,
        arguments: &Arguments,
        turn: &mut Turn<'_>,
        effects: &mut impl Effects,
    ) -> Result<bool> {
        match self.attempt(module, arguments, turn, effects) {
            // Runs that waited in the middle could each hold what another needs. A run has no effects, so it starts again.
            Err(error) if error.kind() == ErrorKind::OverLimit && !turn.may_wait() => {
                turn.insist();
                self.attempt(module, arguments, turn, effects)
            }
            outcome => outcome,
        }
    }

    fn attempt(
        &mut self,
        module: &Module,
        arguments: &Arguments,
        turn: &mut Turn<'_>,
        effects: &mut impl Effects,
    ) -> Result<bool> {
        let Self { residence, workspace, frame, bindings, is_frugal, is_lean } = self;
        arguments.symbols.iter().enumerate().for_each(|(symbol, &value)| frame.sizes.set(symbol, value));
        let (workspace, is_frugal, has_started, has_finished) = (workspace.lock(), *is_frugal, false, false);
        let mut run = Run {
            module,
            arguments,
            effects,
            residence,
            workspace,
            frame,
            bindings,
            turn,
            is_frugal,
            is_lean,
            has_started,
            has_finished,
        };
        run.workspace.begin_run()?;
        if module.has_regions() {
            run.effects.release_outputs();
        }
        run.has_finished = run.walk()?;
        Ok(run.has_finished)
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.trim();
    }
}

impl<E: Effects> Run<'_, '_, E> {
    fn walk(&mut self) -> Result<bool> {
        let (module, mut next) = (self.module, self.module.start());
        loop {
            let (index, instruction) = (next, &module.executable().code[next]);
            next += 1;
            self.frame.sizes.begin();
            match instruction {
                Instruction::EndRegion => {}
                Instruction::If { condition, otherwise } => {
                    next = if self.value(*condition) == 0 { *otherwise } else { next }
                }
                Instruction::SetDims(values) => {
                    let values: SmallVec<[_; 16]> =
                        values.iter().map(|&(symbol, value)| (symbol, self.value(value))).collect();
                    values.into_iter().for_each(|(symbol, value)| self.frame.sizes.set(symbol, value));
                }
                Instruction::Kill(register) => self.frame.kill(register.0)?,
                Instruction::Move { from, to } => self.frame.transfer(from.0, to.0)?,
                Instruction::Append { from, to, expected, node } => {
                    self.append(*from, *to, *expected).context(|| node)?
                }
                Instruction::ReadDims { from, first_symbol } => {
                    if !self.read(*from, *first_symbol)? {
                        return Ok(false);
                    }
                }
                _ if !self.effects.proceeds()? => return Ok(false),
                Instruction::Goto(target) => next = *target,
                _ => match self.region(index)? {
                    Some(after) => next = after,
                    None => return Ok(true),
                },
            }
        }
    }

    fn append(&mut self, from: StorageRegister, to: StorageRegister, expected: Expr) -> Result<()> {
        let ((extent, row), (stack, _)) = (self.frame.storage(from.0)?, self.frame.storage(to.0)?);
        ensure!((stack.device, stack.dtype) == (extent.device, extent.dtype), InvalidModel, "it stacks unlike tensors");
        let sizes = [row.bytes, self.value(expected).max(0) as usize];
        let mut copy = |from, to| self.effects.copy(extent.device, from, to);
        loop {
            let was_alone = self.turn.is_alone();
            match self.frame.lengthen(to.0, sizes, &self.residence.pools, &mut copy) {
                Ok(end) => return copy(row, end),
                Err(error) if error.kind() != ErrorKind::OverLimit => return Err(error),
                Err(_) if self.workspace.shed()? => {}
                Err(error) if was_alone || !self.turn.may_wait() => return Err(error),
                Err(_) => self.turn.wait(),
            }
        }
    }

    /// Runs the region at `start`, and returns the instruction after it unless it is the last.
    fn region(&mut self, start: usize) -> Result<Option<usize>> {
        let Self { module, arguments, effects, residence, workspace, frame, bindings, turn, is_lean, .. } = self;
        let subject = || arguments::refusal(&module.executable().inputs, &arguments.symbols);
        if self.is_frugal {
            workspace.shed()?;
        }
        let mut fills = !std::mem::replace(&mut self.has_started, true) && turn.is_limited();
        let (mut has_shed, mut has_waited) = (false, false);
        // Getting memory can evict weights, and what is left over can take more. Either changes the binding.
        let (binding, weights) = loop {
            let (supply, was_alone) = (residence.supply(**is_lean), turn.is_alone());
            let binding = bindings.find(module, start, &supply, frame).context(subject)?;
            // Memory of the wrong size goes before any is asked for, so that old and new are never held together.
            effects.reset_outputs(binding);
            let reserved = workspace.fit(binding).and_then(|()| frame.reserve_for(binding, &residence.pools));
            match reserved.and_then(|()| effects.reserve_outputs(binding)) {
                Ok(()) if std::mem::take(&mut fills) && residence.fill(module, true)? => {}
                Ok(()) => {
                    let pins = residence.pin();
                    if pins.iter().zip(&supply.counts).all(|(stock, &count)| stock.regions.len() >= count) {
                        break (binding, pins);
                    }
                }
                Err(error) if error.kind() != ErrorKind::OverLimit => return Err(error).context(subject),
                Err(_) if residence.supply(**is_lean) != supply => has_shed = false,
                Err(_) if residence.supply(true) != supply => (**is_lean, has_shed) = (true, false),
                // An earlier run may have left a larger arena than this one needs.
                Err(_) if !std::mem::replace(&mut has_shed, true) && workspace.shed()? => {}
                Err(error) if was_alone || !turn.may_wait() => {
                    return Err(shortage(module, binding, &error)).context(subject);
                }
                Err(_) => {
                    // Waiting holds up every later run, so it must not be in vain. A plan knows nothing of kept caches.
                    if frame.kept.is_empty() && !std::mem::replace(&mut has_waited, true) {
                        module.require_room(arguments)?;
                    }
                    turn.wait();
                }
            }
        };
        turn.start();
        frame.enter(binding);
        effects.execute(Ready { binding, frame, workspace, weights: &weights })?;
        if binding.next.is_some() {
            return frame.leave(binding).map(|()| binding.next);
        }
        effects.finish(binding, workspace)?;
        for kept in frame.kept.iter_mut().filter(|_| E::IS_REAL) {
            kept.length = binding.outputs[kept.cache.output].shape[kept.cache.axis];
        }
        for (position, output) in binding.outputs.iter().enumerate() {
            if let Home::Block(slot) = output.home {
                let mut block = frame.take_slot(slot);
                block.truncate(binding.slots[slot].extent.bytes);
                effects.adopt(binding, position, block);
            }
        }
        Ok(None)
    }

    fn read(&mut self, from: StorageRegister, first_symbol: usize) -> Result<bool> {
        let (dtype, bytes, readable) = match self.module.loaded(from) {
            Some(Loaded::Input { input, .. }) => {
                let spec = &self.module.executable().inputs[input];
                (spec.dtype, byte_size(spec.dtype, &arguments::shape_of(spec, &[]))?, Readable::Input(input))
            }
            _ => {
                let (extent, region) = self.frame.storage(from.0)?;
                (extent.dtype, extent.bytes, Readable::Memory(extent.device, region))
            }
        };
        let axes = self.arguments.symbols.len();
        let room = self.module.executable().symbols.saturating_sub(first_symbol).min(MAX_READ);
        ensure!(
            bytes / dtype.size() <= room && first_symbol >= axes,
            InvalidModel,
            "storage {} is too long to be read as sizes",
            from.0
        );
        let mut buffer = [0; MAX_READ * size_of::<u64>()];
        let known = self.effects.read(readable, &mut buffer[..bytes], &self.workspace)?;
        for (position, element) in buffer[..bytes].chunks_exact(dtype.size()).enumerate() {
            let value = Symbol::value_of(Scalar::read(dtype, element), self.module.executable().reads_exactly);
            self.frame.sizes.set(first_symbol + position, value);
        }
        Ok(known)
    }

    fn value(&mut self, expression: Expr) -> i64 {
        self.frame.sizes.value(&self.module.executable().expressions, expression)
    }
}

/// Says what a region that does not fit needs, on each device that has a limit.
fn shortage(module: &Module, binding: &Binding, cause: &Error) -> Error {
    let needs = |(position, device): (usize, &tenstow_core::Device)| {
        device.pool().budget().limit()?;
        let own = |is_output: bool| {
            let is_counted = |storage: &&Storage| match storage.home {
                Home::Output(_) => is_output,
                Home::Block(_) => !is_output,
                _ => false,
            };
            let storages = binding.storages.iter().filter(|storage| storage.device == position).filter(is_counted);
            storages.fold(0usize, |sum, storage| sum.saturating_add(storage.bytes))
        };
        let share = &binding.shares[position];
        let parts = [
            (share.arena_bytes, "its arena"),
            (share.texture_bytes, "textures"),
            (own(false), "tensors that outlive a region"),
            (own(true), "its outputs"),
        ];
        let parts = parts
            .iter()
            .filter(|part| part.0 > 0)
            .map(|(bytes, what)| format!("{} for {what}", text::exact_size(*bytes)));
        Some(format!("on {} it needs {}", device.name(), text::list(parts)))
    };
    let needs = text::list(module.devices().all().iter().enumerate().filter_map(needs));
    Error::new(cause.kind(), format!("{needs}; {cause}"))
}
