//! From Rust's results to C's.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

use ort_sys::*;

use super::Object;
use crate::status::{Result, Status};

/// What can be given to C as a `C`.
pub trait ToC<C> {
    fn to_c(self) -> C;
}

/// A type that entries return.
pub trait Returned {
    /// What an entry returns when it fails. Only a status can say why.
    fn failure(status: Status) -> Self;
}

macro_rules! plain {
    ($($type:ty $(= $on_failure:expr)?),* $(,)?) => {$(
        impl ToC<$type> for $type {
            fn to_c(self) -> $type {
                self
            }
        }
        $(impl Returned for $type {
            fn failure(_: Status) -> Self {
                $on_failure
            }
        })?
    )*};
}

plain! {
    () = (),
    bool = false,
    i32,
    i64 = 0,
    u8,
    u32 = 0,
    u64,
    usize = 0,
    *mut c_char,
    *mut c_void = ptr::null_mut(),
    ExecutionMode,
    ONNXTensorElementDataType,
    ONNXType,
    OrtAllocatorType,
    OrtDeviceMemoryType = Self::OrtDeviceMemoryType_DEFAULT,
    OrtErrorCode = Self::ORT_FAIL,
    OrtHardwareDeviceType = Self::OrtHardwareDeviceType_CPU,
    OrtMemType,
    OrtMemoryInfoDeviceType,
}

impl<T> Returned for *const T {
    fn failure(_: Status) -> Self {
        ptr::null()
    }
}

impl Returned for OrtStatusPtr {
    fn failure(status: Status) -> Self {
        Self(status.to_c())
    }
}

impl ToC<OrtStatusPtr> for Result {
    fn to_c(self) -> OrtStatusPtr {
        self.map_or_else(OrtStatusPtr::failure, |()| OrtStatusPtr::default())
    }
}

impl ToC<c_int> for bool {
    fn to_c(self) -> c_int {
        self.into()
    }
}

impl<T> ToC<*const T> for *const T {
    fn to_c(self) -> *const T {
        self
    }
}

impl ToC<*const c_void> for *mut c_void {
    fn to_c(self) -> *const c_void {
        self.cast_const()
    }
}

impl ToC<*const c_char> for &CStr {
    fn to_c(self) -> *const c_char {
        self.as_ptr()
    }
}

/// An empty list is a null pointer, as C++'s is.
impl<T> ToC<*const T> for &[T] {
    fn to_c(self) -> *const T {
        if self.is_empty() { ptr::null() } else { self.as_ptr() }
    }
}

impl<T: Object> ToC<*mut T::Handle> for T {
    fn to_c(self) -> *mut T::Handle {
        Box::into_raw(Box::new(self)).cast()
    }
}

impl<T: Object> ToC<*const T::Handle> for &T {
    fn to_c(self) -> *const T::Handle {
        ptr::from_ref(self).cast()
    }
}

impl<C, T: ToC<*const C>> ToC<*const C> for Option<T> {
    fn to_c(self) -> *const C {
        self.map_or(ptr::null(), T::to_c)
    }
}

impl<C, T: ToC<*mut C>> ToC<*mut C> for Option<T> {
    fn to_c(self) -> *mut C {
        self.map_or(ptr::null_mut(), T::to_c)
    }
}
