//! The ladder of ever smaller and slower ways to run a region: in smaller tiles, and with less scratch.
//!
//! Its last rung does not depend on the limit, and a run is refused only if that does not fit. So what fits one limit fits
//! every higher one.

use std::sync::Arc;

use tenstow_core::memory::Pool;
use tenstow_core::{DeviceId, Result};

use super::workspace::SPARE_BYTES;
use crate::bind::{Binding, Location, Squeeze};
use crate::module::Module;
use crate::pools::Pools;

/// The target at which tiles are as small as is worthwhile.
const TIGHTEST: Option<usize> = Some(0);
/// The bounds on each kernel's scratch. A run at the last fits the arena of any larger input, whichever kernels that has.
const SCRATCH_RUNGS: [usize; 3] = [4 << 20, 512 << 10, SPARE_BYTES];

/// The rung that needs least, given a way to `bind` each.
pub(super) fn least(mut bind: impl FnMut(Squeeze) -> Result<Arc<Binding>>) -> Result<Squeeze> {
    let [untiled, tiled] =
        [None, TIGHTEST].map(|tile_target| Squeeze { tile_target, scratch_bytes: Some(SPARE_BYTES) });
    let (bytes, may_gain) = bind(untiled).map(|binding| (binding.bytes(), binding.may_gain_by_tiles()))?;
    Ok(if may_gain && bind(tiled)?.bytes() < bytes { tiled } else { untiled })
}

/// Where a region stands on the ladder while it gets its memory.
pub(super) struct Ladder {
    pub squeeze: Squeeze,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// No rung has failed yet.
    First,
    /// The [least] rung is being tried, so that a run which cannot fit is refused at once. If it can, the descent goes on
    /// from this one.
    Probing { next: Squeeze },
    /// The last rung is known to fit.
    Descending { last: Squeeze },
}

impl Ladder {
    pub fn new(squeeze: Squeeze) -> Self {
        Self { squeeze, stage: Stage::First }
    }

    /// The rung to go on from if the untiled `binding` could not fit even on empty devices, so that nothing is evicted for
    /// it in vain.
    #[inline]
    pub fn past_hopeless(&self, binding: &Binding, module: &Module, pools: &Pools) -> Option<Squeeze> {
        if self.stage != Stage::First || self.squeeze.tile_target.is_some() || !binding.may_gain_by_tiles() {
            return None;
        }
        let parts = || binding.devices.iter_enumerated().filter(|(_, part)| part.arena_bytes + part.texture_bytes > 0);
        let total =
            |room: &dyn Fn(DeviceId) -> usize| parts().map(|(device, _)| room(device)).fold(0, usize::saturating_add);
        (binding.untiled_bytes > total(&|device| most_room(binding, &pools[device], device))).then(|| {
            let start = total(&|device| comfortable_room(binding, module, &pools[device], device));
            Squeeze { tile_target: Some(rung_below(binding, start)), ..self.squeeze }
        })
    }

    /// Tries the [`least`] rung, and after it `next`.
    pub fn probe(&mut self, least: Squeeze, next: Squeeze) {
        (self.squeeze, self.stage) = (least, Stage::Probing { next });
    }

    /// Goes on to another rung after `binding` has not fitted, and says whether there is one. `least` finds the [least].
    pub fn descend(&mut self, binding: &Binding, least: impl FnOnce() -> Result<Squeeze>) -> Result<bool> {
        let tried = self.squeeze;
        match self.stage {
            Stage::First => {
                let last = least()?;
                self.probe(last, below(binding).unwrap_or(last));
            }
            Stage::Probing { .. } => {}
            Stage::Descending { last } if tried == last => {}
            Stage::Descending { last } => self.squeeze = below(binding).unwrap_or(last),
        }
        Ok(self.squeeze != tried)
    }

    /// Goes back up if the rung that has just fitted was only a probe, and says whether it did.
    #[inline]
    pub fn ends_probe(&mut self) -> bool {
        let (Stage::Probing { next }, last) = (self.stage, self.squeeze) else { return false };
        (self.squeeze, self.stage) = (next, Stage::Descending { last });
        next != last
    }
}

/// The rung below that of `binding`. It has less scratch if that weighs most or tiles can do no more.
fn below(binding: &Binding) -> Option<Squeeze> {
    let squeeze @ Squeeze { tile_target, scratch_bytes } = binding.squeeze;
    let tiles = match tile_target {
        _ if tile_target == TIGHTEST || !binding.may_gain_by_tiles() => None,
        Some(target) if binding.tensor_bytes > target + target / 4 => TIGHTEST,
        target => Some(rung_below(binding, target.unwrap_or(binding.untiled_bytes))),
    };
    let most = binding.scratch_bytes.min(scratch_bytes.unwrap_or(usize::MAX));
    match SCRATCH_RUNGS.into_iter().find(|&bytes| bytes < most) {
        Some(less) if tiles.is_none() || most > binding.tensor_bytes => {
            Some(Squeeze { scratch_bytes: Some(less), ..squeeze })
        }
        _ => tiles.map(|target| Squeeze { tile_target: Some(target), ..squeeze }),
    }
}

/// The highest target that is less than `bytes`, or else zero.
fn rung_below(binding: &Binding, bytes: usize) -> usize {
    let mut rungs = std::iter::successors(Some(binding.untiled_bytes), |&rung| (rung > 0).then_some(rung / 4 * 3));
    rungs.find(|&rung| rung < bytes).unwrap_or(0)
}

/// The limit of a device, unless its largest allocation is the tighter bound.
fn limit(pool: &Pool) -> Result<usize, usize> {
    let largest = pool.driver().limits().largest_allocation;
    pool.budget().limit().filter(|&limit| limit < largest).ok_or(largest)
}

/// The most that the arena's tensors could take on a device.
fn most_room(binding: &Binding, pool: &Pool, device: DeviceId) -> usize {
    let outputs = binding
        .outputs
        .iter()
        .filter(|output| output.is_fresh())
        .map(|output| binding.storages[output.storage].extent());
    let kept = outputs.chain(binding.slots.iter().map(|slot| slot.extent)).filter(|extent| extent.device == device);
    limit(pool)
        .map_or_else(|largest| largest, |limit| kept.fold(limit, |room, extent| room.saturating_sub(extent.bytes)))
}

/// What they can take and leave room for the inputs, for scratch and for weights.
fn comfortable_room(binding: &Binding, module: &Module, pool: &Pool, device: DeviceId) -> usize {
    let most = most_room(binding, pool, device);
    if limit(pool).is_err() {
        return most / 4;
    }
    // Borrowed inputs are outside the limit, so they may be larger than all of it.
    let inputs = binding.bytes_at(device, |location| matches!(location, Location::Input(_)));
    let free = most.checked_sub(inputs).unwrap_or(most);
    free - (free / 3).min(module.weights.bytes_on(device, usize::MAX).total.saturating_add(free / 8))
}
