//! From C's arguments to Rust's.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::path::PathBuf;

use ort_sys::*;

use super::Object;

/// What an argument that the API declares as `C` can be taken as.
pub trait FromC<C>: Sized {
    /// A type with the ABI of `C`, in which whatever C passes is valid.
    type Raw: Copy;

    /// The argument, or what is wrong with it.
    ///
    /// # Safety
    /// `raw` keeps the caller's [promises](super), for as long as the result lives.
    unsafe fn from_c(raw: Self::Raw) -> Result<Self, &'static str>;
}

pub const NULL: &str = "is null";

/// An argument of any type, which is not looked at.
pub struct Unused;

impl<C: Copy> FromC<C> for Unused {
    type Raw = MaybeUninit<C>;

    unsafe fn from_c(_: Self::Raw) -> Result<Self, &'static str> {
        Ok(Self)
    }
}

macro_rules! as_they_are {
    ($($type:ty),*) => {$(
        impl FromC<$type> for $type {
            type Raw = $type;

            unsafe fn from_c(raw: $type) -> Result<Self, &'static str> {
                Ok(raw)
            }
        }
    )*};
}

as_they_are!(i32, i64, u32, usize, *mut c_char, *mut c_void);

/// C may pass any number as an enum, and in Rust that is undefined.
macro_rules! enums {
    ($($type:ident: $values:pat),* $(,)?) => {$(
        impl FromC<$type> for $type {
            type Raw = i32;

            unsafe fn from_c(raw: i32) -> Result<Self, &'static str> {
                match raw {
                    // SAFETY: the enum is `repr(i32)`, and has these values in the pinned version of `ort-sys`.
                    $values => Ok(unsafe { std::mem::transmute::<i32, $type>(raw) }),
                    _ => Err(concat!("is no ", stringify!($type))),
                }
            }
        }
    )*};
}

enums! {
    ExecutionMode: 0..=1,
    GraphOptimizationLevel: 0..=3 | 99,
    ONNXTensorElementDataType: 0..=26,
    OrtAllocatorType: -1..=2,
    OrtDeviceMemoryType: 0 | 5,
    OrtErrorCode: 0..=15,
    OrtLoggingLevel: 0..=4,
    OrtMemType: -2..=0,
    OrtMemoryInfoDeviceType: 0..=3,
}

/// Takes `$raw`, a `$c`, as a `$type`. The contract of [`FromC::from_c`] makes `$body` sound.
macro_rules! pointers {
    ($([$($generic:tt)*] $raw:ident: $c:ty => $type:ty = $body:expr;)*) => {$(
        impl<$($generic)*> FromC<$c> for $type {
            type Raw = $c;

            unsafe fn from_c($raw: $c) -> Result<Self, &'static str> {
                // SAFETY: the pointer is null or leads to what it is declared to, and only `ToC` makes handles, from boxes.
                unsafe { $body }
            }
        }
    )*};
}

pointers! {
    [T: Object] raw: *const T::Handle => &T = raw.cast::<T>().as_ref().ok_or(NULL);
    [T: Object] raw: *mut T::Handle => &T = raw.cast::<T>().as_ref().ok_or(NULL);
    [T: Object] raw: *mut T::Handle => &mut T = raw.cast::<T>().as_mut().ok_or(NULL);
    [T: Object] raw: *const T::Handle => Option<&T> = Ok(raw.cast::<T>().as_ref());
    [T: Object] raw: *mut T::Handle => Option<&T> = Ok(raw.cast::<T>().as_ref());
    [T: Object] raw: *mut T::Handle => Option<Box<T>> = Ok((!raw.is_null()).then(|| Box::from_raw(raw.cast())));
    [] raw: *const c_char => Option<&CStr> = Ok((!raw.is_null()).then(|| CStr::from_ptr(raw)));
    [] raw: *const c_char => &CStr = Option::<&CStr>::from_c(raw)?.ok_or(NULL);
    [] raw: *const c_char => &str = <&CStr>::from_c(raw)?.to_str().map_err(|_| "is not UTF-8");
}

#[cfg(unix)]
pointers! {
    [] raw: *const os_char => PathBuf = {
        use std::os::unix::ffi::OsStrExt;
        Ok(std::ffi::OsStr::from_bytes(<&CStr>::from_c(raw)?.to_bytes()).into())
    };
}

#[cfg(windows)]
pointers! {
    [] raw: *const os_char => PathBuf = {
        use std::os::windows::ffi::OsStringExt;
        raw.as_ref().ok_or(NULL)?;
        Ok(std::ffi::OsString::from_wide(std::slice::from_raw_parts(raw, libc::wcslen(raw))).into())
    };
}
