//! The boundary between C and the functions that serve the API's entries.
//!
//! The caller promises what `onnxruntime_c_api.h` asks: a pointer is null or is what its type says, an array is as long as
//! the length that goes with it, and nothing is released while it is in use. All else is checked.

#![allow(unsafe_code)]

mod arguments;
mod callback;
mod entry;
mod pointers;
mod results;

pub use self::arguments::{FromC, Unused};
pub use self::callback::Callback;
pub use self::entry::{Named, guarded, missing, serve};
pub use self::pointers::{Array, Buffer, Out};
pub use self::results::ToC;
use crate::status::{Result, Status};

/// A type that C holds by a pointer to the opaque type `Handle`. No two objects have the same handle.
pub trait Object {
    type Handle;
}

impl Object for Status {
    type Handle = ort_sys::OrtStatus;
}

/// Declares the type `Name`, which is [`Named`] so.
macro_rules! named {
    ($name:expr) => {
        struct Name;
        impl $crate::abi::Named for Name {
            const NAME: &str = $name;
        }
    };
}
pub(crate) use named;

/// Serves the entry that releases a `T`, or null.
pub fn release<T>(_: Option<Box<T>>) {}

/// Serves an entry that tunes ONNX Runtime's own machinery, and changes nothing here.
pub fn accept<T>(_: &T) -> Result {
    Ok(())
}

/// Serves an entry like those of [`accept`] that is given a `V`.
pub fn accept_value<T, V>(_: &T, _: V) -> Result {
    Ok(())
}
