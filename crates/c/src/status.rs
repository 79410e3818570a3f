//! Errors as the API reports them.

use std::ffi::{CStr, CString};
use std::fmt::Display;

use ort_sys::OrtErrorCode::{self, *};
use tenstow::ErrorKind;

pub type Result<T = ()> = std::result::Result<T, Status>;

#[derive(Debug)]
pub struct Status {
    code: OrtErrorCode,
    message: CString,
}

impl Status {
    pub fn new(code: OrtErrorCode, message: impl Display) -> Self {
        Self { code, message: c_string(&message.to_string().replace('\0', "\\0")) }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(ORT_INVALID_ARGUMENT, message)
    }

    pub fn not_implemented(what: impl Display) -> Self {
        Self::new(ORT_NOT_IMPLEMENTED, format_args!("{what} is not implemented in Tenstow"))
    }

    pub fn out_of_memory(bytes: usize) -> Self {
        Self::new(ORT_FAIL, format_args!("there is no memory for {bytes} bytes"))
    }

    /// The same status, whose message starts with where it arose.
    pub fn within(self, place: impl Display) -> Self {
        Self::new(self.code, format_args!("{place}: {}", self.message.to_string_lossy()))
    }
}

impl From<tenstow::Error> for Status {
    fn from(error: tenstow::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Io => ORT_NO_SUCHFILE,
            ErrorKind::InvalidModel => ORT_INVALID_PROTOBUF,
            ErrorKind::Unsupported => ORT_NOT_IMPLEMENTED,
            ErrorKind::InvalidInput | ErrorKind::Uninitialized => ORT_INVALID_ARGUMENT,
            ErrorKind::Device => ORT_EP_FAIL,
            _ => ORT_FAIL,
        };
        Self::new(code, error)
    }
}

/// Returns an `ORT_INVALID_ARGUMENT` status with this message, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::status::Status::invalid(format_args!($($message)+)));
        }
    };
}
pub(crate) use require;

/// `text` as C reads it, which is up to its first NUL.
pub fn c_string(text: &str) -> CString {
    CString::new(text.split('\0').next().unwrap_or_default()).unwrap_or_default()
}

/// The item at `index`, or a status that calls it a `what`.
pub fn item_at<'a, T>(items: &'a [T], index: usize, what: &str) -> Result<&'a T> {
    items
        .get(index)
        .ok_or_else(|| Status::invalid(format_args!("there is no {what} {index}: the count is {}", items.len())))
}

pub fn create(code: OrtErrorCode, message: Option<&CStr>) -> Result {
    Err(Status { code, message: message.unwrap_or_default().into() })
}

pub fn code(status: Option<&Status>) -> OrtErrorCode {
    status.map_or(ORT_OK, |status| status.code)
}

pub fn message(status: Option<&Status>) -> &CStr {
    status.map_or(c"", |status| &status.message)
}
