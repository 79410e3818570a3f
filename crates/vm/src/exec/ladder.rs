//! The ladder of ever smaller and slower ways to run a region: first in tiles, and then again with less scratch.
//!
//! Its rungs do not depend on the limit. A lower limit only ends further down, so what fits one limit fits every higher one.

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
    /// Whether the descent has left out rungs that might have fitted.
    has_skipped: bool,
    /// Whether this is a later descent, which leaves none out.
    is_thorough: bool,
    /// The most scratch that any kernel has had in this descent.
    scratch_bytes: usize,
}

impl Ladder {
    pub fn new(squeeze: Squeeze) -> Self {
        Self { squeeze, has_skipped: squeeze != Squeeze::default(), is_thorough: false, scratch_bytes: 0 }
    }

    /// Goes down at once if the untiled `binding` could not fit even on empty devices, so that nothing is evicted for it
    /// in vain. Says whether it did.
    #[inline]
    pub fn skip_hopeless(&mut self, binding: &Binding, module: &Module, pools: &Pools) -> bool {
        if self.squeeze.tile_target.is_some() || !binding.may_gain_by_tiles() {
            return false;
        }
        let parts = || binding.devices.iter_enumerated().filter(|(_, part)| part.arena_bytes + part.texture_bytes > 0);
        let total =
            |room: &dyn Fn(DeviceId) -> usize| parts().map(|(device, _)| room(device)).fold(0, usize::saturating_add);
        let most = total(&|device| most_room(binding, &pools[device], device));
        if binding.untiled_bytes <= most {
            return false;
        }
        // Tiles of equal size can come out well below their target.
        let start = match self.is_thorough {
            true => most.saturating_mul(2),
            false => total(&|device| comfortable_room(binding, module, &pools[device], device)),
        };
        (self.squeeze.tile_target, self.has_skipped) =
            (Some(rung_below(binding, start.min(binding.untiled_bytes))), true);
        true
    }

    /// Goes on to the next rung after `binding` has not fitted, and says whether there is one.
    pub fn descend(&mut self, binding: &Binding) -> bool {
        self.scratch_bytes = self.scratch_bytes.max(binding.scratch_bytes);
        self.squeeze.tile_target = match self.squeeze.tile_target {
            target if target == TIGHTEST || !binding.may_gain_by_tiles() => return self.start_again(),
            Some(target) if binding.tensor_bytes / 2 > target => TIGHTEST,
            target => Some(rung_below(binding, target.unwrap_or(binding.untiled_bytes))),
        };
        true
    }

    /// Goes back to no tiles: for the rungs that were left out, since smaller tiles can need more where one group is in the
    /// way of the next, or else with less scratch.
    fn start_again(&mut self) -> bool {
        let most = std::mem::take(&mut self.scratch_bytes).min(self.squeeze.scratch_bytes.unwrap_or(usize::MAX));
        let scratch_bytes = match SCRATCH_RUNGS.into_iter().find(|&bytes| bytes < most) {
            _ if self.has_skipped && !self.is_thorough => None,
            None => return false,
            less => less,
        };
        (self.squeeze, self.is_thorough) = (Squeeze { tile_target: None, scratch_bytes }, true);
        true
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
