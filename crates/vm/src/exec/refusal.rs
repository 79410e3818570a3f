//! The lines of a refusal, which say what needs the memory and what would make it fit.

use tenstow_core::text;

use super::frame::Frame;
use crate::bind::{ArenaAllocation, Binding, Location, arena_allocations};
use crate::module::Module;

/// How many of the arena's allocations a refusal names.
const MAX_NAMED: usize = 3;

/// The lines for a run that needs these `parts` of a device, and has these `allocations` in its arena.
pub(crate) fn advice(
    device: &str,
    parts: &[(usize, &str)],
    allocations: &[ArenaAllocation],
    remedy: String,
) -> Vec<String> {
    let parts = parts.iter().filter(|(bytes, _)| *bytes > 0);
    let parts = text::list(parts.map(|(bytes, what)| format!("{} for {what}", text::exact_size(*bytes))));
    let describe = |allocation: &&ArenaAllocation| {
        let (size, node) = (text::size(allocation.lifetime.bytes), &allocation.node);
        match &allocation.operation[..] {
            "load" => format!("{size} for weights of {node}"),
            "scratch" => format!("{size} for scratch of {node}"),
            _ => format!("{size} for {} from {node}", allocation.contents()),
        }
    };
    let largest = text::list(ArenaAllocation::at_fullest_step(allocations).1.iter().take(MAX_NAMED).map(describe));
    let parts = (!parts.is_empty()).then(|| format!("on {device} it takes {parts}"));
    let largest = (!largest.is_empty()).then(|| format!("the arena at its fullest has {largest}"));
    parts.into_iter().chain(largest).chain([remedy]).collect()
}

/// The lines for a region that does not fit, on each device that has a limit.
pub(super) fn needs(module: &Module, binding: &Binding, frame: &Frame) -> Vec<String> {
    let mut lines = Vec::new();
    for (id, device) in module.devices().all().iter_enumerated() {
        let Some(limit) = device.pool().budget().limit() else { continue };
        let new_slots = binding.slots.iter().filter(|slot| slot.from.is_none()).map(|slot| slot.extent);
        let slots = new_slots.chain(frame.extents()).filter(|extent| extent.device == id);
        let kv_caches = frame.kv_caches.layouts.iter().filter(|layout| layout.device == id);
        let parts = [
            (binding.devices[id].arena_bytes, "its arena"),
            (binding.devices[id].texture_bytes, "textures"),
            (slots.map(|extent| extent.bytes).fold(0, usize::saturating_add), "tensors that outlive a region"),
            (kv_caches.map(|layout| layout.bytes).sum(), "its KV cache"),
            (binding.bytes_at(id, |location| matches!(location, Location::Output(_))), "its outputs"),
        ];
        let total = parts.iter().map(|(bytes, _)| *bytes).fold(0, usize::saturating_add);
        let remedy = match total > limit {
            true => format!("give smaller inputs, or raise the limit to over {}", text::size(total)),
            false => {
                "the rest is padding, tensors, reserved arenas and KV caches; free some, or raise the limit".into()
            }
        };
        lines.extend(advice(device.name(), &parts, &arena_allocations(module.executable(), binding, id), remedy));
    }
    lines
}
