//! The callback of `RunAsync`.

use std::ffi::c_void;

use ort_sys::{OrtStatusPtr, OrtValue, RunAsyncCallbackFn};

use super::arguments::NULL;
use super::{Buffer, FromC, ToC, guarded};
use crate::status::Result;

pub struct Callback(unsafe extern "C" fn(*mut c_void, *mut *mut OrtValue, usize, OrtStatusPtr));

impl FromC<RunAsyncCallbackFn> for Callback {
    type Raw = RunAsyncCallbackFn;

    unsafe fn from_c(raw: Self::Raw) -> std::result::Result<Self, &'static str> {
        raw.map(Self).ok_or(NULL)
    }
}

struct Lent(*mut c_void, Buffer<*mut OrtValue>);

// SAFETY: the caller of `RunAsync` lends both to another thread until the callback.
unsafe impl Send for Lent {}

impl Callback {
    /// A job for another thread, which has `work` fill the `len` slots and then calls back with its status.
    pub fn after(
        self,
        work: impl FnOnce(&Buffer<*mut OrtValue>) -> Result + Send,
        user_data: *mut c_void,
        slots: Buffer<*mut OrtValue>,
        len: usize,
    ) -> impl FnOnce() + Send {
        let lent = Lent(user_data, slots);
        move || {
            let Lent(user_data, slots) = &{ lent };
            let status: OrtStatusPtr = guarded(|| Ok(work(slots).to_c()));
            // SAFETY: these are the arguments that the API gives the callback.
            unsafe { self.0(*user_data, slots.as_ptr(), if status.0.is_null() { len } else { 0 }, status) }
        }
    }
}
