//! Runs the instructions between regions, and takes each region through its stages.

use std::sync::Arc;

use smallvec::SmallVec;
use tenstow_core::memory::{Lease, Pool};
use tenstow_core::{ErrorKind, Result, Scalar, WithContext, byte_size, ensure};
use tenstow_ir::Expr;
use tenstow_ir::bytecode::{Instruction, InstructionId, MAX_READ, StorageRegister};
use tenstow_ir::dim::{Symbol, SymbolId};

use super::arguments::Arguments;
use super::effects::{Effects, ReadSource, ReadyRegion};
use super::frame::Frame;
use super::kv_cache::KvCaches;
use super::workspace::{ArenaPolicy, LockedWorkspace, Workspace};
use crate::bind::{Binding, BindingCache, Location};
use crate::module::{Loaded, Module};
use crate::weights::{PinnedWeights, Residency, SliceSize};

/// What is kept from one run of a module to the next.
pub(crate) struct Interpreter {
    pub workspace: Workspace,
    residency: Arc<Residency>,
    frame: Frame,
    bindings: BindingCache,
    /// Slices stay minimal once a run has had no room for large ones.
    slices: SliceSize,
}

impl Interpreter {
    /// An interpreter that allocates from the pools of `residency`.
    pub fn new(module: &Module, residency: &Arc<Residency>, policy: ArenaPolicy) -> Self {
        Self {
            workspace: Workspace::new(&residency.pools, policy),
            residency: Arc::clone(residency),
            frame: Frame::new(module.executable()),
            bindings: BindingCache::default(),
            slices: SliceSize::Large,
        }
    }

    pub fn kv_caches(&self) -> &KvCaches {
        &self.frame.kv_caches
    }

    pub fn kv_caches_mut(&mut self) -> &mut KvCaches {
        &mut self.frame.kv_caches
    }

    /// Frees the KV caches, and then replaces them with those that `make` gives.
    pub fn replace_kv_caches(&mut self, make: impl FnOnce() -> Result<KvCaches>) -> Result<()> {
        self.bindings.clear();
        self.frame.kv_caches = KvCaches::default();
        make().map(|caches| self.frame.kv_caches = caches)
    }

    /// Frees the arenas, reserved or not, and forgets the bindings.
    pub fn trim(&mut self) {
        self.bindings.clear();
        self.slices = SliceSize::Large;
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
        let Self { workspace, residency, frame, bindings, slices } = self;
        arguments.symbols.iter_enumerated().for_each(|(symbol, &value)| frame.sizes.set(symbol, value));
        let (workspace, stage) = (workspace.lock(), Stage::BeforeFirstRegion);
        let mut run = Run { module, arguments, effects, residency, workspace, frame, bindings, slices, stage };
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
    pub slices: &'a mut SliceSize,
    pub stage: Stage,
}

impl<E: Effects> Drop for Run<'_, E> {
    fn drop(&mut self) {
        if self.stage != Stage::Finished {
            self.effects.abandon();
        }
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
                Instruction::If { condition, otherwise } => {
                    next = if self.value(*condition) == 0 { *otherwise } else { next }
                }
                Instruction::SetDims(values) => {
                    let values: SmallVec<[_; 16]> =
                        values.iter().map(|&(symbol, value)| (symbol, self.value(value))).collect();
                    values.into_iter().for_each(|(symbol, value)| self.frame.sizes.set(symbol, value));
                }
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
        let (binding, weights) = self.acquire(start)?;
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
        let expected = self.value(expected).max(0) as usize;
        let _planned = self.follows_plan().then(|| self.residency.pools.apply(Pool::follow_plan));
        let mut copy = |from, to| self.effects.copy(extent.device, from, to);
        let mut lengthen = || self.frame.lengthen(to, row.bytes, expected, &self.residency.pools, &mut copy);
        let end = match lengthen() {
            // No region is running, so the arenas can make way.
            Err(error) if error.kind() == ErrorKind::OverLimit && self.workspace.free_arenas()? => lengthen(),
            outcome => outcome,
        }?;
        copy(row, end)
    }

    /// Gives the elements of a storage to symbols. Returns false if the effects cannot know them.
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
            let value = Symbol::value_of(Scalar::read(dtype, element), program.reads_exactly);
            self.frame.sizes.set(first_symbol + position, value);
        }
        Ok(is_known)
    }

    fn value(&mut self, expression: Expr) -> i64 {
        self.frame.sizes.value(&self.module.executable().expressions, expression)
    }
}
