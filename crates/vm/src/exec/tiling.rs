//! When a region runs in tiles, and how small they are.
//!
//! The targets for its tensors form a ladder that does not depend on the limit. A lower limit only starts further down, so
//! what fits one limit fits every higher one.

use tenstow_core::DeviceId;
use tenstow_core::memory::Pool;

use crate::bind::{Binding, Location};
use crate::module::Module;
use crate::pools::Pools;

/// The target at which tiles are as small as is worthwhile.
pub(super) const TIGHTEST: Option<usize> = Some(0);

/// Where a region stands on the ladder while it gets its memory.
pub(super) struct Ladder {
    /// The bytes that the tensors in the arenas are to take, or `None` for no tiles.
    pub target: Option<usize>,
    /// Whether the descent has left out rungs that might have fitted.
    has_skipped: bool,
    /// Whether this is a second descent, which leaves none out.
    is_thorough: bool,
}

impl Ladder {
    pub fn new(target: Option<usize>) -> Self {
        Self { target, has_skipped: target.is_some(), is_thorough: false }
    }

    /// Goes down at once if the untiled `binding` could not fit even on empty devices, so that nothing is evicted for it
    /// in vain. Says whether it did.
    #[inline]
    pub fn skip_hopeless(&mut self, binding: &Binding, module: &Module, pools: &Pools) -> bool {
        if self.target.is_some() || !binding.may_gain_by_tiles() {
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
        (self.target, self.has_skipped) = (Some(rung_below(binding, start.min(binding.untiled_bytes))), true);
        true
    }

    /// Goes on to the next target after `binding` has not fitted, and says whether there is one.
    pub fn descend(&mut self, binding: &Binding) -> bool {
        self.target = match self.target {
            None if !binding.may_gain_by_tiles() => return false,
            TIGHTEST if self.is_thorough || !self.has_skipped => return false,
            // Smaller tiles can need more, for their scratch or because one group is in the way of the next.
            TIGHTEST => {
                self.is_thorough = true;
                None
            }
            Some(target) if binding.tensor_bytes / 2 > target => TIGHTEST,
            target => Some(rung_below(binding, target.unwrap_or(binding.untiled_bytes))),
        };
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
