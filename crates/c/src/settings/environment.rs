//! `OrtEnv`, and the threads that its sessions may share. Tenstow logs only under `TENSTOW_LOG`, so no logger is called.

use std::sync::Once;

use ort_sys::OrtLoggingLevel;

use crate::abi::{Object, Unused};
use crate::status::Result;

#[derive(Clone, Copy, Default)]
pub struct Threading {
    pub threads: Option<usize>,
}

impl Object for Threading {
    type Handle = ort_sys::OrtThreadingOptions;
}

impl Threading {
    pub fn set_threads(&mut self, count: i32) -> Result {
        self.threads = thread_count(count);
        Ok(())
    }
}

/// A number of threads as the API gives it, where zero or less leaves the choice open.
pub fn thread_count(count: i32) -> Option<usize> {
    count.try_into().ok().filter(|&threads| threads > 0)
}

pub struct Environment {
    /// For the sessions that have no threads of their own.
    pub threading: Threading,
}

impl Object for Environment {
    type Handle = ort_sys::OrtEnv;
}

impl Environment {
    pub fn with_threads(_: OrtLoggingLevel, _log_id: Unused, threading: &Threading) -> Result<Self> {
        static LOG: Once = Once::new();
        LOG.call_once(|| _ = tenstow::log_from_environment());
        Ok(Self { threading: *threading })
    }

    pub fn new(level: OrtLoggingLevel, log_id: Unused) -> Result<Self> {
        Self::with_threads(level, log_id, &Threading::default())
    }

    pub fn with_logger(_logger: Unused, _state: Unused, level: OrtLoggingLevel, log_id: Unused) -> Result<Self> {
        Self::new(level, log_id)
    }

    pub fn with_both(_: Unused, _: Unused, level: OrtLoggingLevel, id: Unused, threading: &Threading) -> Result<Self> {
        Self::with_threads(level, id, threading)
    }

    pub fn with_options(options: &CreationFields) -> Result<Self> {
        let threading = options.threading.copied().unwrap_or_default();
        Self::with_threads(OrtLoggingLevel::ORT_LOGGING_LEVEL_WARNING, Unused, &threading)
    }
}

/// The start of `OrtEnvCreationOptions`, which the caller fills in.
#[repr(C)]
pub struct CreationFields<'a> {
    _version_and_severity: [u32; 2],
    _logger: [usize; 3],
    threading: Option<&'a Threading>,
}

impl Object for CreationFields<'_> {
    type Handle = ort_sys::OrtEnvCreationOptions;
}

/// ONNX Runtime's container of packed weights. Sessions that are given one share their device, and so their weights.
pub struct SharedWeights;

impl Object for SharedWeights {
    type Handle = ort_sys::OrtPrepackedWeightsContainer;
}
