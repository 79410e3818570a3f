//! Gets a region its binding and its memory, and says what a run gives up when memory is short.
//!
//! Nothing here waits for other runs. A region that does not fit fails with `OverLimit`, and the run's lease decides
//! whether that is final.

use std::sync::Arc;

use tenstow_core::memory::Pool;
use tenstow_core::{Device, DeviceId, ErrorKind, Result, WithContext, text};
use tenstow_ir::bytecode::InstructionId;

use super::effects::Effects;
use super::interpreter::{Run, Stage};
use super::workspace::ArenaPolicy;
use crate::bind::{Binding, Location};
use crate::module::Module;
use crate::weights::{Fill, PinnedWeights, SliceSize};

impl<'a, E: Effects> Run<'a, E> {
    /// Binds the region at `start`, gets all its memory, and pins the weights that it counts on.
    ///
    /// A binding depends on which weights are resident, and getting its memory can evict some. So this goes round until
    /// the two agree.
    pub fn acquire(&mut self, start: InstructionId) -> Result<(Arc<Binding>, PinnedWeights<'a>)> {
        let (module, arguments, residency) = (self.module, self.arguments, self.residency);
        let subject = || arguments.refusal(module.executable());
        let _planned = self.follows_plan().then(|| residency.pools.apply(Pool::follow_plan));
        let use_exact_sizes = || residency.pools.apply(Pool::use_exact_sizes);
        let mut exact = (self.workspace.policy() == ArenaPolicy::PerRegion).then(use_exact_sizes);
        self.workspace.begin_region()?;
        // Once in each run, the room that is left over takes more weights.
        let mut may_load = self.stage == Stage::BeforeFirstRegion && !residency.pools.limited.is_empty();
        let mut has_freed_arenas = false;
        loop {
            let snapshot = residency.snapshot(*self.slices);
            let binding =
                self.frame.with_env(&snapshot, &arguments.texture_edges, |env| self.bindings.get(module, start, env));
            let binding = binding.context(subject)?;
            // Padding must not push out the staging, which a dry run's budgets hold from the start.
            let keeps_staging = exact.is_none() && self.follows_plan() && std::ptr::eq(residency, &*module.residency);
            let devices = module.devices().all().iter().filter(|_| keeps_staging);
            let staging: Vec<_> = devices.filter_map(Device::hold_staging).collect();
            let outcome = self.reserve(&binding);
            drop(staging);
            match outcome {
                Ok(()) if std::mem::take(&mut may_load) && residency.fill(&module.weights, Fill::WhatFits)? => {}
                Ok(()) => {
                    if let Some(weights) = residency.pin(&snapshot) {
                        return Ok((binding, weights));
                    }
                }
                Err(error) if error.kind() != ErrorKind::OverLimit => return Err(error).context(subject),
                // Weights have been evicted, and a binding that streams them may need less.
                Err(_) if residency.snapshot(*self.slices) != snapshot => has_freed_arenas = false,
                Err(_) if residency.snapshot(SliceSize::Minimal) != snapshot => {
                    (*self.slices, has_freed_arenas) = (SliceSize::Minimal, false);
                }
                // An earlier binding may have left a larger arena than this one needs.
                Err(_) if !std::mem::replace(&mut has_freed_arenas, true) && self.workspace.make_way()? => {}
                // The padding of one block may have taken the room of a later one. Getting them all anew without any is
                // what makes a run that fits one limit fit every higher one.
                Err(_) if exact.is_none() => {
                    exact = Some(use_exact_sizes());
                    self.effects.release_outputs();
                    self.workspace.make_way()?;
                    residency
                        .pools
                        .all
                        .iter()
                        .filter(|pool| pool.budget().limit().is_some())
                        .for_each(|pool| pool.trim());
                }
                Err(error) => {
                    return Err(arguments.over_limit(module.executable(), error.to_string(), needs(module, &binding)));
                }
            }
        }
    }

    /// Whether the run keeps to its plan even if that means waiting for the work on cached memory.
    pub fn follows_plan(&self) -> bool {
        self.workspace.policy() != ArenaPolicy::PerRun && !self.effects.is_queued()
    }

    /// Gets the arenas, the slots and the outputs of a binding.
    fn reserve(&mut self, binding: &Binding) -> Result<()> {
        // Memory of the wrong size goes before any is asked for, so that old and new are never held together.
        self.effects.reset_outputs(binding)?;
        self.workspace.fit(binding)?;
        self.frame.reserve_slots(binding, &self.residency.pools)?;
        self.effects.reserve_outputs(binding, self.workspace.policy())
    }
}

/// Says what a region that does not fit needs, on each device that has a limit.
fn needs(module: &Module, binding: &Binding) -> String {
    let needs = |(id, device): (DeviceId, &Device)| {
        device.pool().budget().limit()?;
        let total = |is_counted: fn(Location) -> bool| {
            let storages =
                binding.storages.iter().filter(|storage| storage.device == id && is_counted(storage.location));
            storages.fold(0usize, |sum, storage| sum.saturating_add(storage.bytes))
        };
        let parts = [
            (binding.devices[id].arena_bytes, "its arena"),
            (binding.devices[id].texture_bytes, "textures"),
            (total(|location| matches!(location, Location::Slot(_))), "tensors that outlive a region"),
            (total(|location| matches!(location, Location::Output(_))), "its outputs"),
        ];
        let parts = parts.into_iter().filter(|&(bytes, _)| bytes > 0);
        let parts = parts.map(|(bytes, what)| format!("{} for {what}", text::exact_size(bytes)));
        Some(format!("on {} the run needs {}", device.name(), text::list(parts)))
    };
    text::list(module.devices().all().iter_enumerated().filter_map(needs))
}
