//! Blocks that a copy borrows while it is made. The caller cannot see them, so they must never be why it is refused.

use std::sync::{Arc, PoisonError, RwLockReadGuard};

use super::{Pool, Sizing};
use crate::memory::Block;
use crate::{Error, ErrorKind, Result, error};

/// A copy's two staging blocks. Their thread must ask the pool for nothing else while it has them.
pub(crate) struct StagingPair<'a> {
    pub blocks: [Block; 2],
    /// Dropped after the blocks, so that whoever has waited for it finds their room free.
    _in_use: RwLockReadGuard<'a, ()>,
}

impl Pool {
    /// Two blocks of `bytes` for a copy. It never waits, since a copy can use pageable memory instead.
    pub(crate) fn reserve_staging(self: &Arc<Self>, bytes: usize) -> Result<StagingPair<'_>> {
        let refusal = |_| error!(OverLimit, "{} has no room for staging", self.name);
        let _in_use = self.staging.try_read().map_err(refusal)?;
        let block = || self.reserve_sized(bytes, Sizing::Slot);
        Ok(StagingPair { blocks: [block()?, block()?], _in_use })
    }

    /// Repeats a `request` for `bytes` that has met with `refusal`, once no copy has staging from this pool.
    #[cold]
    pub(super) fn retry_without_staging(
        &self,
        bytes: usize,
        refusal: Error,
        request: impl FnOnce() -> Result<Block>,
    ) -> Result<Block> {
        // Only pinned memory has a cap, and that is what staging is taken from.
        if refusal.kind() != ErrorKind::OverLimit || self.cap.is_none() || !self.could_hold(bytes) {
            return Err(refusal);
        }
        let _none_in_use = self.staging.write().unwrap_or_else(PoisonError::into_inner);
        request()
    }
}
