//! Adapts a binding to another length of the KV caches, without binding its region again.
//!
//! From one token to the next only the *growing* symbols change, all by the same amount. The binder notes the few tests,
//! storages and launches that depend on them, and only those are revised. The layers of a model repeat the same launches,
//! so those that are alike share one kernel.

use std::sync::Arc;

use tenstow_core::index::IndexVec;
use tenstow_core::{Layout, byte_size};
use tenstow_ir::bytecode::{InputId, Instruction, InstructionId};
use tenstow_ir::dim::SymbolId;
use tenstow_ir::expr::{Entry, Expr, Expressions};

use super::arena::{Temporary, assign_offsets};
use super::binder::Binder;
use super::binding::{Binding, Location, Output, Storage, StorageId, Work};
use super::launch::SizedLaunch;

/// What a binding must revise when its growing symbols change.
#[derive(Default)]
pub(super) struct Growth {
    /// The growing symbols, in order.
    pub symbols: Vec<SymbolId>,
    /// The checks and conditions, each with whether it was zero. They must stay so.
    tests: Vec<(Expr, bool)>,
    /// Pairs of sizes that must stay equal, for launches to stay alike.
    equal_sizes: Vec<[Expr; 2]>,
    /// Pairs of storages that must keep the same size and pitch, for the same reason.
    equal_storages: Vec<[StorageId; 2]>,
    /// The storages whose size changes, each with where its shape comes from.
    storages: Vec<(StorageId, ShapeSource)>,
    launches: Vec<GrowingLaunch>,
    /// The region's `Ret`.
    returns: Option<InstructionId>,
    /// The lives of the temporary storages, from which the arenas are packed again.
    temporaries: Vec<Temporary>,
}

/// What gives a storage its shape.
#[derive(Clone, Copy)]
enum ShapeSource {
    Input(InputId),
    Allocation(InstructionId),
}

/// A launch that depends on the growing symbols, which stands for all those that are like it.
struct GrowingLaunch {
    instruction: InstructionId,
    storages: Vec<StorageId>,
    /// The steps that share the launch's kernel. There are none if it has nothing to do.
    steps: Vec<usize>,
}

/// Builds a [`Growth`] while a region is bound.
pub(super) struct GrowthRecorder {
    growth: Growth,
    /// For each expression, whether it depends on a growing symbol.
    grows: IndexVec<Expr, bool>,
}

impl GrowthRecorder {
    pub fn new(symbols: Vec<SymbolId>, expressions: &Expressions) -> Self {
        let mut grows = IndexVec::<Expr, bool>::with_capacity(expressions.len());
        for entry in expressions {
            grows.push(match *entry {
                Entry::Fixed(_) => false,
                Entry::Symbol(symbol) => symbols.binary_search(&symbol).is_ok(),
                Entry::Apply(_, a, b) => grows[a] || grows[b],
            });
        }
        Self { growth: Growth { symbols, ..Growth::default() }, grows }
    }

    /// Ends the recording. Images are made for one binding, so one that has any cannot grow.
    pub fn finish(self, temporaries: Vec<Temporary>) -> Option<Growth> {
        let mut growth = Growth { temporaries, ..self.growth };
        growth.equal_sizes.sort_unstable();
        growth.equal_sizes.dedup();
        growth.equal_storages.sort_unstable();
        growth.equal_storages.dedup();
        growth.temporaries.iter().all(|temporary| temporary.image.is_none()).then_some(growth)
    }

    fn is_resized(&self, storage: StorageId) -> bool {
        self.growth.storages.binary_search_by_key(&storage, |&(id, _)| id).is_ok()
    }
}

/// A view in the bytecode: its shape, its strides and its offset.
type ViewSizes<'a> = (&'a [Expr], &'a [Expr], Expr);

impl<'a> Binder<'a> {
    /// Notes a check or a condition.
    pub fn note_test(&mut self, test: Expr, is_zero: bool) {
        if let Some(recorder) = self.recorder.as_mut().filter(|recorder| recorder.grows[test]) {
            recorder.growth.tests.push((test, is_zero));
        }
    }

    /// Notes the storage that has just been added for an `AllocStorage`.
    pub fn note_allocation(&mut self, storage: StorageId, instruction: InstructionId, shape: &[Expr]) {
        if let Some(recorder) = self.recorder.as_mut().filter(|recorder| shape.iter().any(|&size| recorder.grows[size]))
        {
            recorder.growth.storages.push((storage, ShapeSource::Allocation(instruction)));
        }
    }

    /// Notes the storage that has just been added for an input.
    pub fn note_input(&mut self, storage: StorageId, input: InputId) {
        let mut symbols = self.module.executable().inputs[input].axes.iter().filter_map(|axis| axis.symbol());
        if let Some(GrowthRecorder { growth, .. }) = &mut self.recorder
            && symbols.any(|symbol| growth.symbols.binary_search(&symbol).is_ok())
        {
            growth.storages.push((storage, ShapeSource::Input(input)));
        }
    }

    /// Notes the region's `Ret`.
    pub fn note_return(&mut self, instruction: InstructionId) {
        self.recorder.iter_mut().for_each(|recorder| recorder.growth.returns = Some(instruction));
    }

    /// Notes sizes and storages that cannot be revised. If any of them grows, the binding cannot.
    pub fn note_fixed(&mut self, mut sizes: impl Iterator<Item = Expr>, storages: &[StorageId]) {
        self.recorder.take_if(|recorder| {
            sizes.any(|size| recorder.grows[size]) || storages.iter().any(|&storage| recorder.is_resized(storage))
        });
    }

    /// Notes a launch on `storages`, which has added the steps from `first_step` on.
    pub fn note_launch(&mut self, instruction: InstructionId, storages: Vec<StorageId>, first_step: usize) {
        if self.recorder.is_none() || !matches!(self.module.executable().code[instruction], Instruction::Launch { .. })
        {
            return;
        }
        let sizes = self.sizes_of(instruction);
        let step = match &self.binding.steps[first_step..] {
            [] => None,
            [step] if matches!(&step.work, Work::Kernel { operands, .. } if *operands == storages) => Some(first_step),
            _ => return self.note_fixed(sizes.into_iter(), &storages),
        };
        let Some(mut recorder) = self.recorder.take() else { return };
        if sizes.iter().any(|&size| recorder.grows[size]) || storages.iter().any(|&id| recorder.is_resized(id)) {
            let launch = GrowingLaunch { instruction, storages, steps: Vec::from_iter(step) };
            let Growth { launches, equal_sizes, equal_storages, .. } = &mut recorder.growth;
            match launches.iter_mut().find(|earlier| self.are_alike(earlier, &launch)) {
                Some(earlier) => {
                    let pairs = self.sizes_of(earlier.instruction).into_iter().zip(sizes).map(<[_; 2]>::from);
                    equal_sizes.extend(pairs.filter(|&[a, b]| a != b && (recorder.grows[a] || recorder.grows[b])));
                    let pairs = earlier.storages.iter().copied().zip(launch.storages).map(<[_; 2]>::from);
                    equal_storages.extend(pairs.filter(|[a, b]| a != b));
                    earlier.steps.extend(step);
                }
                None => launches.push(launch),
            }
        }
        self.recorder = Some(recorder);
    }

    /// The binding, revised for the present values of the symbols, if that can be done.
    ///
    /// No error is reported from here: binding the region anew meets it again.
    pub fn grow(mut self, growth: &Growth) -> Option<Binding> {
        growth.tests.iter().all(|&(test, was_zero)| (self.value(test) == 0) == was_zero).then_some(())?;
        growth.equal_sizes.iter().all(|&[a, b]| self.value(a) == self.value(b)).then_some(())?;
        let mut outgrows_arena = false;
        for &(storage, source) in &growth.storages {
            outgrows_arena |= self.reshape(storage, source)?;
        }
        growth.equal_storages.iter().all(|&pair| self.are_same_size(pair)).then_some(())?;
        for launch in &growth.launches {
            outgrows_arena |= self.prepare_again(launch)?;
        }
        let Instruction::Ret(values) = &self.module.executable().code[growth.returns?] else { return None };
        for (id, value) in values.iter().enumerate() {
            let Output { storage, location, .. } = self.binding.outputs[id];
            if location != Location::Unwanted {
                self.binding.outputs[id].shape = self.output_shape(id.into(), storage, value).ok()?;
            }
        }
        if outgrows_arena {
            assign_offsets(&mut self.binding, &growth.temporaries, self.module.devices()).ok()?;
        }
        self.binding.symbols.iter_mut().for_each(|(symbol, value)| *value = self.env.sizes.get(*symbol));
        Some(self.binding)
    }

    /// Gives a storage its present shape, and says whether it has outgrown its room in an arena.
    fn reshape(&mut self, id: StorageId, source: ShapeSource) -> Option<bool> {
        let shape = match source {
            ShapeSource::Input(input) => self.input_shape(input),
            ShapeSource::Allocation(instruction) => {
                let Instruction::AllocStorage { shape, .. } = &self.module.executable().code[instruction] else {
                    unreachable!("the binder has noted an allocation")
                };
                self.shape(shape).ok()?
            }
        };
        let storage = &mut self.binding.storages[id];
        match storage.location {
            Location::KvCache(kv_cache) => storage.pitched = Some(self.env.kv_caches[kv_cache].pitched(&shape).ok()?),
            _ => return byte_size(storage.dtype, &shape).ok().map(|bytes| self.resize(id, bytes)),
        }
        Some(false)
    }

    /// Gives a storage a new size, and says whether it has outgrown its room in an arena.
    fn resize(&mut self, id: StorageId, bytes: usize) -> bool {
        let storage = &mut self.binding.storages[id];
        let alignment = self.module.devices()[storage.device].pool().driver().limits().alignment;
        let room = std::mem::replace(&mut storage.bytes, bytes).next_multiple_of(alignment);
        storage.location == Location::Arena && bytes > room
    }

    /// Gives the steps of a launch a kernel for the present sizes, and says whether its scratch has outgrown its room.
    fn prepare_again(&mut self, launch: &GrowingLaunch) -> Option<bool> {
        let views = self.views_of(launch.instruction).into_iter();
        let layouts = views
            .map(|(shape, strides, offset)| self.layout(shape, strides, offset).ok())
            .collect::<Option<Vec<Layout>>>()?;
        let sized = self.size_launch(launch.instruction, launch.storages.clone(), layouts).ok()?;
        let prepare = |sized: SizedLaunch<'_>| {
            self.check_signature(&sized)?;
            Ok(self.prepare_kernel(&sized)?.map(|kernel| (kernel, sized.as_launch().output().layout.shape.clone())))
        };
        let prepared: tenstow_core::Result<_> = sized.map_or(Ok(None), prepare);
        let Some((new_kernel, shape)) = prepared.ok()? else { return launch.steps.is_empty().then_some(false) };

        let mut outgrows_arena = false;
        for &step in &launch.steps {
            let step = &mut self.binding.steps[step];
            let Work::Kernel { kernel, scratch, .. } = &mut step.work else { unreachable!("the step has a kernel") };
            (*kernel, step.output_shape) = (Arc::clone(&new_kernel), shape.clone());
            self.binding.devices[step.device].needs_report |= new_kernel.reports_later();
            let scratch = *scratch;
            outgrows_arena |= self.resize(scratch, new_kernel.scratch_bytes());
        }
        (!launch.steps.is_empty()).then_some(outgrows_arena)
    }

    /// Whether two launches pass the same checks and have the same kernel at the present sizes.
    fn are_alike(&mut self, a: &GrowingLaunch, b: &GrowingLaunch) -> bool {
        let work = |launch: &GrowingLaunch| match &self.module.executable().code[launch.instruction] {
            Instruction::Launch { primitive, inputs, dims, .. } => {
                (primitive, inputs.len(), dims.len(), launch.storages.len(), launch.steps.is_empty())
            }
            _ => unreachable!("the binder has noted a launch"),
        };
        let pairs = || a.storages.iter().copied().zip(b.storages.iter().copied());
        let ranks = |launch: &GrowingLaunch| self.views_of(launch.instruction).into_iter().map(|view| view.0.len());
        work(a) == work(b)
            && pairs().all(|pair| self.are_same_size(pair.into()))
            && pairs().all(|x| pairs().all(|y| self.share_memory(x.0, y.0) == self.share_memory(x.1, y.1)))
            && ranks(a).eq(ranks(b))
            && self
                .sizes_of(a.instruction)
                .into_iter()
                .zip(self.sizes_of(b.instruction))
                .all(|(a, b)| self.value(a) == self.value(b))
    }

    /// Whether every view means the same of two storages.
    fn are_same_size(&self, pair: [StorageId; 2]) -> bool {
        let traits = |storage: &Storage| (storage.extent(), storage.packing, storage.texture, storage.pitched);
        traits(&self.binding.storages[pair[0]]) == traits(&self.binding.storages[pair[1]])
    }

    /// The views that a launch takes, which the verifier has found just before it.
    fn views_of(&self, launch: InstructionId) -> Vec<ViewSizes<'a>> {
        let before = self.module.executable().code[..launch].iter().rev();
        let operands =
            before.take_while(|any| matches!(any, Instruction::AllocTensor { .. } | Instruction::AllocStorage { .. }));
        let view = |instruction: &'a Instruction| match instruction {
            Instruction::AllocTensor { shape, strides, offset, .. } => Some((&shape[..], &strides[..], *offset)),
            _ => None,
        };
        let mut views: Vec<_> = operands.filter_map(view).collect();
        views.reverse();
        views
    }

    /// Every size that a launch depends on.
    fn sizes_of(&self, launch: InstructionId) -> Vec<Expr> {
        let Instruction::Launch { dims, .. } = &self.module.executable().code[launch] else {
            unreachable!("the binder has noted a launch")
        };
        let of_view = |(shape, strides, offset): ViewSizes<'a>| shape.iter().chain(strides).copied().chain([offset]);
        self.views_of(launch).into_iter().flat_map(of_view).chain(dims.iter().copied()).collect()
    }
}
