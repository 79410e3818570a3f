//! Gets a region its binding and its memory, and says what a run gives up when memory is short.
//!
//! Nothing here waits for other runs. A region that does not fit fails with `OverLimit`, and the run's lease decides
//! whether that is final.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tenstow_core::memory::{Lease, Pool};
use tenstow_core::{Device, ErrorKind, Result, WithContext};
use tenstow_ir::bytecode::InstructionId;

use super::effects::Effects;
use super::interpreter::{Run, Stage};
use super::ladder::{self, Ladder};
use super::refusal;
use super::workspace::ArenaPolicy;
use crate::bind::{Binding, Squeeze};
use crate::weights::{Fill, PinnedWeights, ResidencySnapshot, SliceSize};

impl<'a, E: Effects> Run<'a, E> {
    /// Binds the region at `start`, gets all its memory, and pins the weights that it counts on.
    ///
    /// A binding depends on which weights are resident, and getting its memory can evict some. So this goes round until
    /// the two agree.
    pub fn acquire(&mut self, start: InstructionId, lease: &Lease<'_>) -> Result<(Arc<Binding>, PinnedWeights<'a>)> {
        let (module, arguments, residency) = (self.module, self.arguments, self.residency);
        let subject = || arguments.refusal(module.executable());
        let _planned = self.follows_plan().then(|| residency.pools.apply(Pool::follow_plan));
        let use_exact_sizes = || residency.pools.apply(Pool::use_exact_sizes);
        let mut exact = (self.workspace.policy() == ArenaPolicy::PerRegion).then(use_exact_sizes);
        self.workspace.begin_region()?;
        // Once in each run, the room that is left over takes more weights.
        let mut may_load = self.stage == Stage::BeforeFirstRegion && !residency.pools.limited.is_empty();
        let mut has_freed_arenas = false;
        // Tiles know nothing of the caller's textures, of a KV cache's pitch, or of an output that is an input too.
        let may_squeeze =
            arguments.texture_edges.is_empty() && self.frame.kv_caches.layouts.is_empty() && !arguments.is_operation;
        let mut ladder =
            Ladder::new(if may_squeeze { self.first_squeeze(start).context(subject)? } else { Squeeze::default() });
        loop {
            let snapshot = residency.snapshot(self.thrift.slices);
            let binding = self.bind(start, &snapshot, ladder.squeeze).context(subject)?;
            if let Some(next) = may_squeeze.then(|| ladder.past_hopeless(&binding, module, &residency.pools)).flatten()
            {
                ladder.probe(self.least_squeeze(start).context(subject)?, next);
                continue;
            }
            // Padding must not push out the staging, which a dry run's budgets hold from the start.
            let keeps_staging = exact.is_none() && self.follows_plan() && std::ptr::eq(residency, &*module.residency);
            let devices = module.devices().all().iter().filter(|_| keeps_staging);
            let staging: Vec<_> = devices.filter_map(Device::hold_staging).collect();
            let outcome = self.reserve(&binding, exact.is_none());
            drop(staging);
            match outcome {
                Ok(()) if ladder.ends_probe() => has_freed_arenas = false,
                Ok(()) if std::mem::take(&mut may_load) && residency.fill(&module.weights, Fill::WhatFits)? => {}
                Ok(()) => {
                    if let Some(weights) = residency.pin(&snapshot) {
                        self.settle(&binding);
                        return Ok((binding, weights));
                    }
                }
                Err(error)
                    if error.kind() == ErrorKind::TooLarge
                        && may_squeeze
                        && ladder.descend(&binding, || self.least_squeeze(start))? => {}
                Err(error) if error.kind() != ErrorKind::OverLimit => return Err(error).context(subject),
                // Weights have been evicted, and a binding that streams them may need less.
                Err(_) if residency.snapshot(self.thrift.slices) != snapshot => has_freed_arenas = false,
                Err(_) if residency.snapshot(SliceSize::Minimal) != snapshot => {
                    (self.thrift.slices, has_freed_arenas) = (SliceSize::Minimal, false);
                }
                // An earlier binding may have left a larger arena than this one needs.
                Err(_) if !std::mem::replace(&mut has_freed_arenas, true) && self.workspace.make_way()? => {}
                // The padding of one block may have taken the room of a later one. Getting them all anew without any is
                // what makes a run that fits one limit fit every higher one.
                Err(_) if exact.is_none() => {
                    exact = Some(use_exact_sizes());
                    self.effects.release_outputs();
                    self.workspace.make_way()?;
                    let limited = residency.pools.all.iter().filter(|pool| pool.budget().limit().is_some());
                    limited.for_each(|pool| pool.trim());
                }
                // Each rung is slower, so a run waits for others rather than make do with what they leave.
                Err(_)
                    if may_squeeze
                        && lease.is_last_chance()
                        && ladder.descend(&binding, || self.least_squeeze(start))? =>
                {
                    has_freed_arenas = false
                }
                Err(error) => {
                    let error = error.with_lines(refusal::needs(module, &binding, self.frame));
                    return Err(arguments.with_inputs(module.executable(), error));
                }
            }
        }
    }

    fn bind(&mut self, start: InstructionId, weights: &ResidencySnapshot, squeeze: Squeeze) -> Result<Arc<Binding>> {
        self.frame.with_env(weights, self.arguments, squeeze, |env| self.bindings.get(self.module, start, env))
    }

    /// The rung that needs least when every weight is streamed, as it then may have to be.
    fn least_squeeze(&mut self, start: InstructionId) -> Result<Squeeze> {
        let weights = self.residency.snapshot(SliceSize::Minimal).without_chunks();
        ladder::least(|squeeze| self.bind(start, &weights, squeeze))
    }

    /// How a region is tried first. The way in which it last fitted these sizes saves evicting weights again.
    #[inline]
    fn first_squeeze(&mut self, start: InstructionId) -> Result<Squeeze> {
        if self.workspace.policy() == ArenaPolicy::PerRegion {
            return self.least_squeeze(start);
        }
        if self.residency.pools.limited.is_empty() {
            return Ok(Squeeze::default());
        }
        let (weights, squeeze) = Default::default();
        let last =
            self.frame.with_env(&weights, self.arguments, squeeze, |env| self.bindings.last_squeeze(start, &env));
        Ok(last.unwrap_or(self.thrift.reserved))
    }

    /// Has later runs start at the squeeze of `binding`, and smaller inputs keep within an arena that is reserved for it.
    #[inline]
    fn settle(&mut self, binding: &Binding) {
        if binding.squeeze != Squeeze::default() {
            binding.is_settled.store(true, Relaxed);
        }
        if self.workspace.policy() == ArenaPolicy::Reserved {
            let Squeeze { tile_target, scratch_bytes } = &mut self.thrift.reserved;
            *tile_target =
                (*tile_target).max(Some(binding.tensor_bytes).filter(|&bytes| bytes < binding.untiled_bytes));
            *scratch_bytes = scratch_bytes.or(binding.squeeze.scratch_bytes);
        }
    }

    /// Whether the run keeps to its plan even if that means waiting for the work on cached memory.
    pub fn follows_plan(&self) -> bool {
        self.workspace.policy() != ArenaPolicy::PerRun && !self.effects.is_queued()
    }

    /// Gets the arenas, the slots and the outputs of a binding.
    fn reserve(&mut self, binding: &Binding, may_pad: bool) -> Result<()> {
        // Memory of the wrong size goes before any is asked for, so that old and new are never held together.
        self.effects.reset_outputs(binding)?;
        self.workspace.fit(binding, may_pad && self.module.executable().symbols > 0)?;
        self.frame.reserve_slots(binding, &self.residency.pools)?;
        self.effects.reserve_outputs(binding, self.workspace.policy())
    }
}
