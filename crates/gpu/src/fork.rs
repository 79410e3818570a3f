//! Refuses the use of a driver in a forked child. A driver's threads and mappings do not survive a fork, so a call into
//! it from the child could wait for ever.

use std::sync::OnceLock;

use tenstow_core::{Result, ensure};

/// Remembers the process that first used a driver.
pub struct ForkGuard {
    driver: &'static str,
    process: OnceLock<u32>,
}

impl ForkGuard {
    pub const fn of(driver: &'static str) -> Self {
        Self { driver, process: OnceLock::new() }
    }

    /// Fails in any process but the first that called this.
    pub fn check(&self) -> Result<()> {
        let process = std::process::id();
        ensure!(
            *self.process.get_or_init(|| process) == process,
            Device,
            "{} was in use before this process was forked, and cannot work in it; spawn the workers instead, or fork first",
            self.driver
        );
        Ok(())
    }
}
