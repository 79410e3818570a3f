//! The context and queues of an opened device.

use std::sync::atomic::AtomicUsize;

use tenstow_core::Result;
use tenstow_core::memory::{Limits, Stream};

use super::api::{Context, Device, Queue};
use super::quirks::Quirks;
use crate::fork::ForkGuard;

pub(super) static FORK_GUARD: ForkGuard = ForkGuard::of("OpenCL");

/// An opened device.
pub(super) struct ClDevice {
    pub compute: Queue,
    pub copy: Queue,
    pub deferred: Queue,
    pub direct: Queue,
    pub context: Context,
    pub id: Device,
    pub limits: Limits,
    /// Whether the device's memory is the host's, as on a CPU or an integrated GPU.
    pub shares_host_memory: bool,
    pub quirks: Quirks,
    /// How many kernels have been queued.
    pub launches: AtomicUsize,
}

impl ClDevice {
    pub fn queue(&self, stream: Stream) -> Result<&Queue> {
        FORK_GUARD.check()?;
        Ok(match stream {
            Stream::Compute => &self.compute,
            Stream::Copy => &self.copy,
            Stream::Deferred => &self.deferred,
            Stream::Direct => &self.direct,
            Stream::Recording => unreachable!("OpenCL has no recorder"),
        })
    }
}
