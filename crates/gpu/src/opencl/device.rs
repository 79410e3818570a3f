//! The context and queues of an opened device, and the errors of OpenCL's calls.

use std::sync::atomic::AtomicUsize;

use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use opencl3::error_codes::{self as codes, ClError};
use tenstow_core::memory::{Limits, Stream};
use tenstow_core::{Error, ErrorKind, Result};

use super::quirks::Quirks;
use crate::fork::ForkGuard;

pub(super) static FORK_GUARD: ForkGuard = ForkGuard::of("OpenCL");

/// An opened device.
pub(super) struct ClDevice {
    pub compute: CommandQueue,
    pub copy: CommandQueue,
    pub deferred: CommandQueue,
    pub direct: CommandQueue,
    pub context: Context,
    pub limits: Limits,
    /// Whether the device's memory is the host's, as on a CPU or an integrated GPU.
    pub shares_host_memory: bool,
    pub quirks: Quirks,
    /// How many kernels have been queued.
    pub launches: AtomicUsize,
}

impl ClDevice {
    pub fn queue(&self, stream: Stream) -> Result<&CommandQueue> {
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

/// Turns a handle that was kept as a number back into OpenCL's pointer.
pub(super) fn handle(number: usize) -> *mut std::ffi::c_void {
    std::ptr::with_exposed_provenance_mut(number)
}

/// Turns OpenCL's error code into an error that names the call that failed.
pub(super) trait During<T> {
    fn during(self, call: &str) -> Result<T>;
}

impl<T, E: Into<ClError>> During<T> for Result<T, E> {
    fn during(self, call: &str) -> Result<T> {
        self.map_err(|code| {
            let code = code.into();
            let full =
                [codes::CL_MEM_OBJECT_ALLOCATION_FAILURE, codes::CL_OUT_OF_HOST_MEMORY, codes::CL_OUT_OF_RESOURCES];
            let kind = if full.contains(&code.0) { ErrorKind::DeviceFull } else { ErrorKind::Device };
            Error::new(kind, format!("OpenCL's {call} failed with {code} ({})", code.0))
        })
    }
}
