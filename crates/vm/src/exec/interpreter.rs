//! Runs the instructions between regions, and takes each region through its stages.

use std::sync::Arc;

use smallvec::SmallVec;
use tenstow_core::index::IndexVec;
use tenstow_core::memory::{Lease, Pool};
use tenstow_core::{ErrorKind, Result, Scalar, WithContext, byte_size, ensure};
use tenstow_ir::Expr;
use tenstow_ir::bytecode::{DataSizeId, Instruction, InstructionId, MAX_READ, StorageRegister, UNEVEN_PARTS};
use tenstow_ir::dim::{Symbol, SymbolId};
use tenstow_ir::expr::Entry;

use super::arguments::Arguments;
use super::effects::{Effects, Loop, Passage, ReadSource, ReadyRegion};
use super::frame::{Frame, Headroom, Seen};
use super::kv_cache::KvCaches;
use super::workspace::{ArenaPolicy, LockedWorkspace, Workspace};
use crate::bind::{Binding, BindingCache, Bindings, Location, Squeeze};
use crate::module::{Loaded, Module};
use crate::weights::{PinnedWeights, Residency, SliceSize};

/// What is kept from one run of a module to the next.
pub(crate) struct Interpreter {
    pub workspace: Workspace,
    residency: Arc<Residency>,
    frame: Frame,
    bindings: BindingCache,
    thrift: Thrift,
}

/// What earlier runs have found that they must do without.
#[derive(Default)]
pub(super) struct Thrift {
    /// Slices stay minimal once a run has had no room for large ones.
    pub slices: SliceSize,
    /// What keeps a run within the reserved arena.
    pub reserved: Squeeze,
}

impl Interpreter {
    /// An interpreter that allocates from the pools of `residency`, and keeps its bindings among `bindings`.
    pub fn new(module: &Module, residency: &Arc<Residency>, policy: ArenaPolicy, bindings: Bindings) -> Self {
        Self {
            workspace: Workspace::new(&residency.pools, policy),
            residency: Arc::clone(residency),
            frame: Frame::new(module.executable()),
            bindings: BindingCache::new(bindings),
            thrift: Thrift::default(),
        }
    }

    /// Exchanges the arenas, and what runs have learnt about the room for them, with an interpreter on the same pools.
    pub fn swap_memory(&mut self, other: &mut Self) {
        std::mem::swap(&mut self.workspace, &mut other.workspace);
        std::mem::swap(&mut self.thrift, &mut other.thrift);
    }

    /// What the last run saw of each size that depends on data.
    pub fn seen(&self) -> &IndexVec<DataSizeId, Seen> {
        &self.frame.seen
    }

    pub fn kv_caches(&self) -> &KvCaches {
        &self.frame.kv_caches
    }

    pub fn kv_caches_mut(&mut self) -> &mut KvCaches {
        &mut self.frame.kv_caches
    }

    /// Frees the KV caches, and then replaces them with those that `make` gives.
    pub fn replace_kv_caches(&mut self, make: impl FnOnce() -> Result<KvCaches>) -> Result<()> {
        // A binding depends on how these caches lie, so no other session can use it.
        self.bindings = BindingCache::default();
        self.frame.kv_caches = KvCaches::default();
        make().map(|caches| self.frame.kv_caches = caches)
    }

    /// Frees the arenas, reserved or not, and forgets the bindings.
    pub fn trim(&mut self) {
        self.bindings.clear();
        self.thrift = Thrift::default();
        self.workspace.clear();
    }

    /// Runs the program, and says whether it got to the end rather than to something that `effects` cannot know.
    pub fn run(
        &mut self,
        module: &Module,
        arguments: &Arguments,
        lease: &mut Lease<'_>,
        effects: &mut impl Effects,
    ) -> Result<bool> {
        let Self { workspace, residency, frame, bindings, thrift } = self;
        frame.seen.raw.fill(Seen::default());
        arguments.symbols.iter_enumerated().for_each(|(symbol, &value)| frame.sizes.set(symbol, value));
        let (workspace, stage) = (workspace.lock(), Stage::BeforeFirstRegion);
        let mut run = Run { module, arguments, effects, residency, workspace, frame, bindings, thrift, stage };
        run.workspace.begin_run()?;
        if module.has_regions {
            // What an earlier run got for its later regions would be in the way of the first ones.
            run.effects.release_outputs();
            run.workspace.release_reports();
        }
        run.walk(lease)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    BeforeFirstRegion,
    Running,
    Finished,
}

/// One run. It cleans up however it ends, since its kernels use memory that is only borrowed.
pub(super) struct Run<'a, E: Effects> {
    pub module: &'a Module,
    pub arguments: &'a Arguments,
    pub effects: &'a mut E,
    pub residency: &'a Residency,
    pub workspace: LockedWorkspace<'a>,
    pub frame: &'a mut Frame,
    pub bindings: &'a mut BindingCache,
    pub thrift: &'a mut Thrift,
    pub stage: Stage,
}

impl<E: Effects> Drop for Run<'_, E> {
    fn drop(&mut self) {
        if self.stage != Stage::Finished {
            self.effects.abandon();
        }
        self.effects.note_end(self.frame);
        self.frame.clear();
        self.workspace.end_run();
    }
}

impl<E: Effects> Run<'_, E> {
    fn walk(&mut self, lease: &mut Lease<'_>) -> Result<bool> {
        let (code, mut next) = (&self.module.executable().code, self.module.entry);
        loop {
            let (id, instruction) = (next, &code[next]);
            next += 1;
            self.frame.sizes.begin();
            match instruction {
                Instruction::EndRegion => {}
                &Instruction::If { condition, otherwise } => match self.passage(id, condition, otherwise) {
                    Passage::Iterate => {}
                    Passage::Leave => next = otherwise,
                    Passage::Unknown => return Ok(false),
                },
                Instruction::SetDims(values) => {
                    let values: SmallVec<[_; 16]> =
                        values.iter().map(|&(symbol, value)| (symbol, self.value(value))).collect();
                    values.into_iter().for_each(|(symbol, value)| self.frame.sizes.set(symbol, value));
                }
                Instruction::Move { from, .. } if self.skips(id) => self.frame.kill(*from)?,
                Instruction::Append { .. } if self.skips(id) => {}
                Instruction::Kill(register) => self.frame.kill(*register)?,
                Instruction::Move { from, to } => self.frame.move_storage(*from, *to)?,
                Instruction::Append { from, to, expected, node } => {
                    self.append(*from, *to, *expected).context(|| node)?
                }
                Instruction::ReadDims { from, first_symbol } => {
                    if !self.read_dims(*from, *first_symbol)? {
                        return Ok(false);
                    }
                }
                _ if !self.effects.proceeds()? => return Ok(false),
                Instruction::Goto(target) => next = *target,
                _ => match self.region(id, lease)? {
                    Some(after) => next = after,
                    None => return Ok(true),
                },
            }
        }
    }

    /// Runs the region at `start`, and returns the instruction after it unless it is the last.
    fn region(&mut self, start: InstructionId, lease: &mut Lease<'_>) -> Result<Option<InstructionId>> {
        let (binding, weights) = self.acquire(start, lease)?;
        lease.start();
        self.stage = Stage::Running;
        self.frame.enter(&binding);
        let region =
            ReadyRegion { binding: &binding, frame: self.frame, workspace: &self.workspace, weights: &weights };
        self.effects.execute(region)?;
        match binding.next {
            Some(_) => {
                self.workspace.leave_region();
                self.frame.leave(&binding)?
            }
            None => self.finish(&binding, &weights)?,
        }
        Ok(binding.next)
    }

    /// Ends the last region, and hands over the outputs, some of which earlier regions may have written.
    fn finish(&mut self, binding: &Binding, weights: &PinnedWeights<'_>) -> Result<()> {
        self.effects.finish(binding, self.frame, weights, &mut self.workspace)?;
        for (id, output) in binding.outputs.iter_enumerated() {
            if let Location::Slot(slot) = output.location {
                let mut block = self.frame.take_slot(slot);
                block.truncate(binding.slots[slot].extent.bytes);
                self.effects.adopt(binding, id, block);
            }
        }
        self.effects.deliver(binding)?;
        self.stage = Stage::Finished;
        Ok(())
    }

    fn append(&mut self, from: StorageRegister, to: StorageRegister, expected: Expr) -> Result<()> {
        let ((extent, row), (stack, _)) = (self.frame.storage(from)?, self.frame.storage(to)?);
        ensure!((stack.device, stack.dtype) == (extent.device, extent.dtype), InvalidModel, "it stacks unlike tensors");
        let headroom = match self.value(expected) {
            UNEVEN_PARTS if self.effects.has_assumed() => Headroom::WorstCase,
            UNEVEN_PARTS => Headroom::PowerOfTwo,
            count => Headroom::Parts(count.max(0) as usize),
        };
        let _planned = self.follows_plan().then(|| self.residency.pools.apply(Pool::follow_plan));
        let mut copy = |from, to| self.effects.copy(extent.device, from, to);
        let mut lengthen = || self.frame.lengthen(to, row.bytes, headroom, &self.residency.pools, &mut copy);
        let end = match lengthen() {
            // No region is running, so the arenas can make way.
            Err(error) if error.kind() == ErrorKind::OverLimit && self.workspace.free_arenas()? => lengthen(),
            outcome => outcome,
        }?;
        copy(row, end)
    }

    /// Where the `If` at `id` sends the run. At the head of a loop the effects have a say.
    fn passage(&mut self, id: InstructionId, condition: Expr, otherwise: InstructionId) -> Passage {
        let (program, holds) = (self.module.executable(), self.value(condition) != 0);
        // The counter is the first size that is set before a loop.
        let counter = match (program.code.raw.get(id.index().wrapping_sub(1)), &program.code[otherwise - 1]) {
            (Some(Instruction::SetDims(values)), &Instruction::Goto(head)) if head == id => values.first(),
            _ => None,
        };
        let Some((symbol, counter)) = counter.and_then(|&(symbol, _)| Some((symbol, program.data_size(symbol)?)))
        else {
            return if holds { Passage::Iterate } else { Passage::Leave };
        };
        let trips = self.bound(counter).unwrap_or(i64::MAX);
        self.note_seen(counter, self.frame.sizes.get(symbol));
        if holds {
            self.effects.enter(Loop { counter, trips, body: id + 1..otherwise }, self.frame)
        } else {
            Passage::Leave
        }
    }

    /// The bound that the model sets on a size now.
    fn bound(&mut self, size: DataSizeId) -> Option<i64> {
        let bound = self.module.executable().data_sizes[size].bound.map(|bound| self.value(bound).max(0));
        self.frame.seen[size].bound = self.frame.seen[size].bound.max(bound);
        bound
    }

    fn note_seen(&mut self, size: DataSizeId, value: i64) {
        self.frame.seen[size].value = self.frame.seen[size].value.max(Some(value));
    }

    /// Gives the elements of a storage to symbols. Returns false if the effects can neither know nor assume them.
    fn read_dims(&mut self, from: StorageRegister, first_symbol: SymbolId) -> Result<bool> {
        let program = self.module.executable();
        let (dtype, bytes, source) = match self.module.loaded[from] {
            Some(Loaded::Input { input, .. }) => {
                let spec = &program.inputs[input];
                (spec.dtype, byte_size(spec.dtype, &self.arguments.shape(spec))?, ReadSource::Input(input))
            }
            _ => {
                let (extent, range) = self.frame.storage(from)?;
                (extent.dtype, extent.bytes, ReadSource::Storage(extent.device, range))
            }
        };
        let room = program.symbols.saturating_sub(first_symbol.index()).min(MAX_READ);
        let fits = bytes / dtype.size() <= room && first_symbol >= self.arguments.symbols.len();
        ensure!(fits, InvalidModel, "storage {from} is too long to be read as sizes");
        let mut buffer = [0; MAX_READ * size_of::<u64>()];
        let is_known = self.effects.read(source, &mut buffer[..bytes], &self.workspace)?;
        for (position, element) in buffer[..bytes].chunks_exact(dtype.size()).enumerate() {
            let (symbol, mut element) = (first_symbol + position, Scalar::read(dtype, element));
            if let Some(size) = program.data_size(symbol) {
                let bound = self.bound(size);
                if !is_known {
                    let Some(value) = self.effects.assume(size, bound) else { return Ok(false) };
                    element = if dtype.is_float() { Scalar::Float(value as f64) } else { Scalar::Int(value.into()) };
                }
                let whole =
                    if dtype.is_float() { element.as_f64().ceil() as i64 } else { Symbol::value_of(element, true) };
                self.note_seen(size, whole);
            } else if !is_known && program.data_sizes.is_empty() {
                // The list leaves out what nothing uses, but a file of version 1 has no list.
                if program.expressions.iter().any(|entry| *entry == Entry::Symbol(symbol)) {
                    return Ok(false);
                }
            }
            self.frame.sizes.set(symbol, Symbol::value_of(element, program.reads_exactly));
        }
        Ok(true)
    }

    fn skips(&self, instruction: InstructionId) -> bool {
        self.arguments.demand.as_ref().is_some_and(|demand| demand.skips(instruction))
    }

    fn value(&mut self, expression: Expr) -> i64 {
        self.frame.sizes.value(&self.module.executable().expressions, expression)
    }
}
