//! The driver's own handles of a device, with which users build their kernels.

use std::ffi::c_void;
use std::ptr::null_mut;

use tenstow_core::Result;
use tenstow_core::memory::MemoryRange;

use crate::Device;

/// A driver's own names for an opened device. Both are null for a CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RawContext {
    /// The `cl_context`, whose only device is this one, or the card's primary `CUcontext`.
    pub context: *mut c_void,
    /// The `cl_command_queue` or `CUstream` on which the device's kernels run.
    pub stream: *mut c_void,
}

impl Device {
    /// The driver's handles, with which to build [your own kernels](crate#your-own-kernels) before any tensor exists.
    ///
    /// They are those that each [`Raw`](crate::Raw) of the device has. They last as long as the device or a clone of
    /// it, and must not be released. A CUDA context is yours to make current. Launch inside `with_raw`, since only that
    /// orders a kernel with the other work on its tensors.
    ///
    /// ```
    /// let handles = tenstow::Device::cpu().raw_context()?;
    /// assert!(handles.context.is_null() && handles.stream.is_null());
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    ///
    /// # Errors
    /// `Device` if the driver cannot be used, as in a process that has been forked since it was loaded.
    pub fn raw_context(&self) -> Result<RawContext> {
        let mut handles = RawContext { context: null_mut(), stream: null_mut() };
        if let Some(streams) = self.core.pool().streams() {
            let mut keep = |raw: crate::Raw| handles = RawContext { context: raw.context, stream: raw.stream };
            streams.with_raw(MemoryRange::default(), &mut keep)?;
        }
        Ok(handles)
    }
}
