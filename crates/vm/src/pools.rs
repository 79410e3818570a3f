//! The pools from which a program's runs allocate.

use std::ops::Index;
use std::sync::Arc;

use smallvec::SmallVec;
use tenstow_core::memory::{LimitedBudgets, Pool, RuleGuard};
use tenstow_core::{DeviceId, PerDevice};

/// One pool for each of a program's devices: the real ones, or those of a dry run.
#[derive(Clone)]
pub(crate) struct Pools {
    pub all: PerDevice<Arc<Pool>>,
    /// The budgets on which runs queue for a lease.
    pub limited: LimitedBudgets,
}

impl Pools {
    pub fn new(all: PerDevice<Arc<Pool>>) -> Self {
        Self { limited: LimitedBudgets::new(all.iter().map(|pool| pool.budget())), all }
    }

    /// Keeps one of the rules of a [`Pool`] in force on them all.
    pub fn apply(&self, rule: fn(&Pool) -> RuleGuard<'_>) -> SmallVec<[RuleGuard<'_>; 2]> {
        self.all.iter().map(|pool| rule(pool)).collect()
    }
}

impl Index<DeviceId> for Pools {
    type Output = Arc<Pool>;

    fn index(&self, device: DeviceId) -> &Arc<Pool> {
        &self.all[device]
    }
}
