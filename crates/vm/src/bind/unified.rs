//! Lets the host's steps work in a device's unified memory, so that the copies between the two go.
//!
//! The host's end of a transfer becomes a [mapping](Location::Mapped) of the device's end, wherever no step can tell that
//! the two are one. A mapping lasts for one step, since kernels may not use an arena while a part of it is mapped.

use tenstow_core::Devices;
use tenstow_core::memory::Access;

use super::arena::Temporary;
use super::binding::{Binding, Location, Step, Storage, StorageId, Work};

/// Maps what can be mapped, and lists for each step the mappings that it needs. The arenas have not been packed yet.
pub(super) fn map_in_place(binding: &mut Binding, temporaries: &mut Vec<Temporary>, devices: &Devices) {
    if devices.all().iter().all(|device| device.global().unified().is_none()) {
        return;
    }
    for step in 0..binding.steps.len() {
        let (Work::Transfer { from, to }, device) = (&binding.steps[step].work, binding.steps[step].device) else {
            continue;
        };
        let (mirror, original) = if binding.storages[*to].device == device { (*from, *to) } else { (*to, *from) };
        let position = temporaries.iter().position(|life| life.storage == mirror);
        let Some(position) = position.filter(|_| devices[device].global().unified().is_some()) else { continue };
        let Temporary { first, last, .. } = temporaries[position];
        if !are_whole_buffers(binding, mirror, original)
            || !can_be_one(binding, &binding.steps[first..=last], mirror, original)
        {
            continue;
        }
        binding.storages[mirror].location = Location::Mapped(original);
        temporaries.remove(position);
        for life in temporaries.iter_mut().filter(|life| life.storage == original) {
            (life.first, life.last) = (life.first.min(first), life.last.max(last));
        }
        // The memory is poisoned as the earlier of the two lives starts.
        let starts = [mirror, original].map(|storage| binding.allocated.iter().position(|&each| each == storage));
        if let [Some(of_mirror), Some(of_original)] = starts
            && of_mirror < of_original
        {
            binding.allocated.swap(of_mirror, of_original);
        }
    }
    for step in 0..binding.steps.len() {
        binding.steps[step].mapped = mappings_of(binding, &binding.steps[step].work);
    }
}

/// Whether the host's `mirror` is a temporary, and steps reach both storages only under their own names.
fn are_whole_buffers(binding: &Binding, mirror: StorageId, original: StorageId) -> bool {
    let is_cut =
        |part: &Storage| matches!(part.location, Location::Part { whole, .. } if [mirror, original].contains(&whole));
    binding.storages[mirror].location == Location::Arena
        && !matches!(binding.storages[original].location, Location::KvCache(_))
        && binding.storages[original].texture.is_none()
        && !binding.storages.iter().any(is_cut)
}

/// Whether the `steps` of the mirror's life do the same if it is the original's memory. They do if nothing else writes
/// the original, and nothing uses it between a write of the mirror and the transfer that brings that to it.
fn can_be_one(binding: &Binding, steps: &[Step], mirror: StorageId, original: StorageId) -> bool {
    let is_original = |id: StorageId| id == original || binding.storages[id].location == Location::Mapped(original);
    let (device, mut is_ahead) = (binding.storages[original].device, false);
    for step in steps {
        match step.work {
            Work::Transfer { from, to } if (from, to) == (mirror, original) => is_ahead = false,
            Work::Transfer { from, to } if (from, to) == (original, mirror) && !is_ahead => {}
            // The device would use a buffer that is mapped.
            ref work if step.device == device && work.uses(mirror) => return false,
            ref work => {
                is_ahead |= work.outputs().contains(&mirror);
                if work.outputs().iter().copied().any(is_original) || is_ahead && work.inputs().any(is_original) {
                    return false;
                }
            }
        }
    }
    !is_ahead
}

/// The mappings that `work` uses, each once.
fn mappings_of(binding: &Binding, work: &Work) -> Box<[(StorageId, Access)]> {
    let (mut mappings, mut written) = (Vec::new(), work.outputs().to_vec());
    if let Work::Read(read) = work {
        written.push(read.host_target);
    }
    let used = written.iter().copied().chain(work.inputs()).chain(work.scratch());
    for storage in used.filter(|&storage| matches!(binding.storages[storage].location, Location::Mapped(_))) {
        if !binding.is_idle(work) && mappings.iter().all(|&(listed, _)| listed != storage) {
            mappings.push((storage, if written.contains(&storage) { Access::Write } else { Access::Read }));
        }
    }
    mappings.into()
}
