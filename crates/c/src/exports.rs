//! The library's symbols.

#![allow(unsafe_code, non_snake_case)]

use std::ffi::{CStr, c_char, c_int};
use std::io::Write;
use std::ptr;

use ort_sys::{OrtApi, OrtApiBase, OrtSessionOptions, OrtStatusPtr};

use crate::abi::{missing, named, serve};
use crate::settings::providers;
use crate::table::TABLE;

/// The newest version of the API that is served. Programs also read it from the version string, as its second number.
const VERSION: u32 = 32;
const VERSION_STRING: &CStr = c"1.32.0";

/// The entry point of ONNX Runtime's C API.
#[unsafe(no_mangle)]
pub extern "system" fn OrtGetApiBase() -> *const OrtApiBase {
    static BASE: OrtApiBase = OrtApiBase { GetApi: api, GetVersionString: version_string };
    &BASE
}

extern "system" fn api(version: u32) -> *const OrtApi {
    if (1..=VERSION).contains(&version) {
        return ptr::from_ref(&TABLE).cast();
    }
    let _ = writeln!(std::io::stderr(), "Tenstow has versions 1 to {VERSION} of ONNX Runtime's API, but not {version}");
    ptr::null()
}

extern "system" fn version_string() -> *const c_char {
    VERSION_STRING.as_ptr()
}

/// Older ways to append a provider, which are symbols of their own. Under `LD_PRELOAD`, one that was left out would be ONNX
/// Runtime's, and be given Tenstow's options.
macro_rules! providers {
    ($($name:ident($argument:ty) $(=> $function:expr)?,)*) => {$(
        /// Appends an execution provider.
        ///
        /// # Safety
        /// `options` is null or came from this library.
        #[unsafe(no_mangle)]
        pub unsafe extern "system" fn $name(options: *mut OrtSessionOptions, argument: $argument) -> OrtStatusPtr {
            named!(stringify!($name));
            let entry: unsafe extern "system" fn(*mut OrtSessionOptions, $argument) -> OrtStatusPtr =
                providers!(@entry $($function)?);
            // SAFETY: the contract is the same.
            unsafe { entry(options, argument) }
        }
    )*};
    (@entry) => { missing::<Name, _>() };
    (@entry $function:expr) => { serve::<Name, _, _, _>($function) };
}

providers! {
    OrtSessionOptionsAppendExecutionProvider_CPU(c_int) => providers::append_cpu,
    OrtSessionOptionsAppendExecutionProvider_CUDA(c_int) => providers::append_card,
    OrtSessionOptionsAppendExecutionProvider_CoreML(u32),
    OrtSessionOptionsAppendExecutionProvider_DML(c_int),
    OrtSessionOptionsAppendExecutionProvider_Dnnl(c_int),
    OrtSessionOptionsAppendExecutionProvider_MIGraphX(c_int),
    OrtSessionOptionsAppendExecutionProvider_Nnapi(u32),
    OrtSessionOptionsAppendExecutionProvider_OpenVINO(*const c_char),
    OrtSessionOptionsAppendExecutionProvider_ROCM(c_int),
    OrtSessionOptionsAppendExecutionProvider_Tensorrt(c_int),
}
