//! Runs a module on the caller's tensors, under a lease on its devices' memory.

use std::sync::Arc;

use tenstow_core::memory::{Cancellation, LeaseRequest};
use tenstow_core::{DeviceId, Result, SharedTensor};
use tenstow_ir::bytecode::InputId;

use super::inputs::{self, Input};
use super::outputs::{self, OutputTensors, Target};
use super::real_run::{RealRun, RunState, Timing, Usage};
use crate::bind::Bindings;
use crate::demand::Demand;
use crate::exec::{ArenaPolicy, Arguments, Interpreter, KvCaches};
use crate::module::Module;
use crate::plan::{self, DataSize, InputCopies, PlanRequest, PlannedInput};
use crate::variants::Variant;

/// How many sets of wanted outputs a session remembers.
const MAX_DEMANDS: usize = 8;

/// What a run does besides its default, which is to leave each output on its device and wait for all.
#[derive(Default)]
pub struct RunOptions<'a, 'target> {
    /// Where each output goes. This is empty, or has an entry for each.
    pub targets: &'a mut [Target<'target>],
    /// Whether the run returns once its work is queued. A session that keeps KV caches always waits, since a run that
    /// fails must add nothing to them.
    pub queues: bool,
    /// Where to put the time of each step.
    pub timings: Option<&'a mut Vec<Timing>>,
}

/// The state that one thread needs to run a module: its arenas, its KV caches, and the bindings of recent shapes.
pub struct Session {
    module: Arc<Module>,
    interpreter: Interpreter,
    arguments: Arguments,
    /// Which of the program's inputs each of the caller's is.
    input_order: Vec<InputId>,
    state: RunState,
    /// What recent runs that left out outputs asked for, the latest first.
    demands: Vec<Arc<Demand>>,
    /// The sizes for which a program of several regions was last seen to fit the limits.
    known_to_fit: Option<Arguments>,
    cancellation: Arc<Cancellation>,
}

impl Session {
    /// A session that keeps its arenas between runs. It reads the module's weights, unless that has been done or they
    /// don't all fit.
    pub fn new(module: &Arc<Module>) -> Result<Self> {
        Self::with_policy(module, ArenaPolicy::Evictable, Bindings::default())
    }

    /// A [new](Session::new) session that shares its bindings with others of this variant, if it runs on the CPU. On a GPU
    /// a binding also holds the recordings of one session's memory.
    pub(super) fn of_variant(Variant { module, bindings }: &Variant) -> Result<Self> {
        let bindings = if module.devices().all().len() == 1 { bindings.clone() } else { Bindings::default() };
        Self::with_policy(module, ArenaPolicy::Evictable, bindings)
    }

    /// A session that reads no weight, and waits for another to [take over](Session::take_over).
    pub(super) fn of_outline(outline: &Arc<Module>) -> Self {
        Self::without_memory(outline, ArenaPolicy::Evictable, Bindings::default())
    }

    /// A session for an eager operation, whose arenas are cached blocks of the pools.
    pub fn for_operation(module: &Arc<Module>) -> Result<Self> {
        Self::with_policy(module, ArenaPolicy::PerRun, Bindings::default())
    }

    fn with_policy(module: &Arc<Module>, policy: ArenaPolicy, bindings: Bindings) -> Result<Self> {
        module.residency.preload(&module.weights).map(|()| Self::without_memory(module, policy, bindings))
    }

    /// A session that has all the memory for a decoder's largest run, and keeps it. The KV caches come first, so that no
    /// weight is read only to be evicted.
    pub(crate) fn for_decoder(module: &Arc<Module>, largest: &PlanRequest<'_>) -> Result<Self> {
        let mut session = Self::without_memory(module, ArenaPolicy::Evictable, Bindings::default());
        session.keep_kv_caches(1, largest.kv_capacity.expect("a decoder keeps its KV caches"))?;
        // The system gives a page only when it is first written.
        session.interpreter.kv_caches_mut().blocks.iter_mut().try_for_each(|block| block.fill(&[0]))?;
        module.residency.preload(&module.weights)?;
        plan::reserve(&mut session.interpreter, largest).map(|_| session)
    }

    fn without_memory(module: &Arc<Module>, policy: ArenaPolicy, bindings: Bindings) -> Self {
        let (residency, budgets) = (&module.residency, &module.residency.pools.limited);
        let mut arguments = Arguments::new(module.executable());
        arguments.is_operation = policy == ArenaPolicy::PerRun;
        Self {
            module: Arc::clone(module),
            interpreter: Interpreter::new(module, residency, policy, bindings),
            arguments,
            input_order: Vec::new(),
            state: RunState::new(module),
            demands: Vec::new(),
            known_to_fit: None,
            cancellation: Arc::new(Cancellation::new(budgets)),
        }
    }

    /// Takes the arenas and the cancellation of a session of another variant.
    pub(super) fn take_over(&mut self, other: &mut Self) {
        self.interpreter.swap_memory(&mut other.interpreter);
        self.cancellation = Arc::clone(&other.cancellation);
    }

    pub(super) fn module(&self) -> &Arc<Module> {
        &self.module
    }

    /// Gets the memory for a run on such inputs, and keeps the arenas from then on. Says whether that covers the whole run.
    /// `bounds` are as for a [plan](crate::plan).
    pub fn reserve<'a>(
        &mut self,
        inputs: impl IntoIterator<Item = PlannedInput<'a>>,
        bounds: Option<&[(&str, i64)]>,
    ) -> Result<bool> {
        plan::reserve(&mut self.interpreter, &PlanRequest::new(&self.module, inputs, bounds)?)
    }

    /// Frees the arenas, reserved or not, and what the devices' pools have cached.
    pub fn trim(&mut self) -> Result<()> {
        self.module.devices().finish()?;
        self.interpreter.trim();
        self.module.devices().all().iter().for_each(|device| device.pool().trim());
        Ok(())
    }

    /// Keeps the program's [KV caches](tenstow_ir::bytecode::KvCacheSpec) from now on, empty at first.
    pub fn keep_kv_caches(&mut self, batch: usize, capacity: usize) -> Result<()> {
        let (module, pools) = (&self.module, &self.module.residency.pools);
        self.interpreter
            .replace_kv_caches(|| pools.limited.request().run(|_| KvCaches::new(module, pools, batch, capacity)))
    }

    /// How many positions the longest KV cache holds.
    pub fn kv_length(&self) -> usize {
        self.interpreter.kv_caches().length()
    }

    /// Forgets the positions of the KV caches from `length` on.
    pub fn truncate_kv_caches(&mut self, length: usize) {
        self.interpreter.kv_caches_mut().truncate(length);
    }

    /// The flag that stops a run while it waits for memory, or before its next launch. Each run starts by clearing it.
    pub fn cancellation(&self) -> &Arc<Cancellation> {
        &self.cancellation
    }

    /// What the last run did on a device.
    pub fn usage(&self, device: DeviceId) -> Usage {
        self.state.usage(device)
    }

    /// The sizes that depend on data, as the last run found them.
    pub fn data_sizes(&self) -> Vec<DataSize> {
        plan::data_sizes(self.module.executable(), self.interpreter.seen())
    }

    /// Runs the program into `outputs`, one for each of its own, and reuses their memory where the size allows. It waits
    /// at each copy between devices and each size that depends on data, and unless it is queued, at the end.
    ///
    /// After a failure the outputs are untouched or hold no data. `unwrap` finds the tensor in the caller's own type.
    pub fn run<'a, T>(
        &mut self,
        inputs: impl IntoIterator<Item = (&'a str, Input<'a>)> + Clone,
        outputs: &mut [T],
        unwrap: fn(&mut T) -> &mut SharedTensor,
        options: RunOptions<'_, '_>,
    ) -> Result<()> {
        self.run_then(inputs, outputs, unwrap, options, |_| Ok(()))
    }

    /// Does a [run](Session::run), and calls `deliver` with its outputs before its lease ends. Other runs then wait for the
    /// memory of the outputs that `deliver` frees, instead of being refused because of it.
    ///
    /// `deliver` must take no memory under a limit: if that were refused, the whole run would be repeated.
    pub fn run_then<'a, T, R>(
        &mut self,
        inputs: impl IntoIterator<Item = (&'a str, Input<'a>)> + Clone,
        outputs: &mut [T],
        unwrap: fn(&mut T) -> &mut SharedTensor,
        options: RunOptions<'_, '_>,
        deliver: impl FnMut(&mut [T]) -> Result<R>,
    ) -> Result<R> {
        self.cancellation.clear();
        self.run_unless_cancelled(inputs, outputs, unwrap, options, deliver)
    }

    /// Does [`Session::run_then`] as one of several runs, which a cancellation between two of them stops too.
    pub(crate) fn run_unless_cancelled<'a, T, R>(
        &mut self,
        inputs: impl IntoIterator<Item = (&'a str, Input<'a>)> + Clone,
        outputs: &mut [T],
        unwrap: fn(&mut T) -> &mut SharedTensor,
        RunOptions { targets, queues, mut timings }: RunOptions<'_, '_>,
        mut deliver: impl FnMut(&mut [T]) -> Result<R>,
    ) -> Result<R> {
        assert_eq!(outputs.len(), self.module.executable().outputs.len());
        self.state.reset();
        self.accept(inputs.clone(), outputs.first_mut().map(|first| &*unwrap(first)), targets)?;

        let Self { module, interpreter, arguments, input_order, state, cancellation, .. } = self;
        let has_kv_caches = !interpreter.kv_caches().layouts.is_empty();
        let is_queued = queues && !has_kv_caches && module.devices().all().len() > 1;
        // This check must refuse only what could not run alone. It counts no input, since tensors may share their memory
        // or be the output. A plan knows nothing of KV caches, and a program of several regions has been planned already.
        let before_waiting = || plan::require_room(module, arguments, InputCopies::None);
        let request = LeaseRequest {
            cancellation: Some(cancellation),
            before_waiting: (!has_kv_caches && !module.has_regions).then_some(&before_waiting),
            ..module.lease_request(&module.residency.pools.limited)
        };
        let outcome = request.run(|lease| {
            // The lease may call this again, and nothing of an earlier call may be counted.
            state.reset();
            timings.iter_mut().for_each(|timings| timings.clear());
            let data = || input_order.iter().copied().zip(inputs.clone().into_iter().map(|(_, input)| input));
            let edges = &arguments.texture_edges;
            let outcome =
                state.inputs.bring(module, edges, data(), outputs.first_mut().map(unwrap), is_queued).and_then(|()| {
                    let outputs =
                        OutputTensors::new(module, outputs, unwrap, targets, state.inputs.updated_output.is_some());
                    let timings = timings.as_deref_mut();
                    // The ranges of the inputs have just been set from borrows that last for this call.
                    let mut run =
                        RealRun { module, arguments, state, outputs, timings, cancellation, is_queued, end: None };
                    interpreter.run(module, arguments, lease, &mut run).map(|_| run.end)
                });
            if let Ok(Some(end)) = &outcome {
                let updated = outputs.first_mut().map(unwrap).filter(|_| state.inputs.updated_output.is_some());
                state.inputs.hold_until(end, module, edges, data(), updated);
            }
            state.inputs.release();
            outcome?;
            interpreter.kv_caches_mut().commit(|output, axis| unwrap(&mut outputs[output.index()]).shape()[axis]);
            deliver(outputs)
        });
        let check = || {
            let has_tensors = inputs.into_iter().any(|(_, input)| matches!(input, Input::Tensor(_)));
            let copies = if has_tensors { InputCopies::HostAndUploads } else { InputCopies::Uploads };
            plan::require_room_as_seen(module, arguments, copies, interpreter.seen())
        };
        outcome
            .map_err(|error| if has_kv_caches || arguments.is_operation { error } else { plan::explain(error, check) })
    }

    /// Checks the inputs and the targets. A program of several regions is also planned, so that it is refused before
    /// its first region runs if a later one cannot fit.
    fn accept<'a>(
        &mut self,
        inputs: impl IntoIterator<Item = (&'a str, Input<'a>)>,
        output: Option<&SharedTensor>,
        targets: &[Target<'_>],
    ) -> Result<()> {
        let Self { module, interpreter, arguments, input_order, demands, known_to_fit, .. } = self;
        inputs::accept(module, interpreter.kv_caches(), inputs, output, arguments, input_order)?;
        let edges = inputs::binds_textures(module, interpreter.kv_caches()).then_some(&mut arguments.texture_edges);
        outputs::accept(module, interpreter.kv_caches(), targets, edges)?;
        arguments.demand = demand(module, interpreter.kv_caches(), targets, demands);
        let is_limited = !module.residency.pools.limited.is_empty();
        if is_limited && module.has_regions && known_to_fit.as_ref() != Some(arguments) {
            plan::require_room(module, arguments, InputCopies::Uploads)?;
            *known_to_fit = Some(arguments.clone());
        }
        Ok(())
    }
}

/// What a run with these targets asks for, unless that is every output. It is one of the `recent`, or is added to them.
#[inline]
fn demand(
    module: &Module,
    kv_caches: &KvCaches,
    targets: &[Target<'_>],
    recent: &mut Vec<Arc<Demand>>,
) -> Option<Arc<Demand>> {
    let is_kept = |output: usize| kv_caches.layouts.iter().any(|layout| layout.spec.output == output);
    let wanted =
        || targets.iter().enumerate().map(|(output, target)| !matches!(target, Target::Unwanted) || is_kept(output));
    if wanted().all(|is_wanted| is_wanted) {
        return None;
    }
    match recent.iter().position(|demand| demand.wanted.iter().copied().eq(wanted())) {
        Some(position) => recent[..=position].rotate_right(1),
        None => {
            recent.truncate(MAX_DEMANDS - 1);
            recent.insert(0, Arc::new(Demand::new(module.executable(), wanted().collect())));
        }
    }
    Some(Arc::clone(&recent[0]))
}
