//! `OrtRunOptions`. Only their terminate flag has an effect; the rest is kept to be read back.

use std::ffi::{CStr, CString, c_char};
use std::sync::{Arc, Mutex};

use tenstow::CancelFlag;

use crate::abi::{Object, ToC};
use crate::pairs::Pairs;
use crate::status::Result;
use crate::values::lock;

/// Another thread may set the flag during a run, so no entry borrows these mutably.
#[derive(Default)]
pub struct RunOptions {
    pub flag: Arc<CancelFlag>,
    kept: Mutex<Kept>,
}

#[derive(Default)]
struct Kept {
    tag: CString,
    verbosity: i32,
    severity: Option<i32>,
    entries: Pairs,
}

impl Object for RunOptions {
    type Handle = ort_sys::OrtRunOptions;
}

impl RunOptions {
    pub fn set_terminate<const WANTED: bool>(&self) -> Result {
        if WANTED {
            self.flag.set()
        } else {
            self.flag.clear()
        }
        Ok(())
    }

    pub fn set_tag(&self, tag: Option<&CStr>) -> Result {
        lock(&self.kept).tag = tag.unwrap_or_default().into();
        Ok(())
    }

    pub fn tag(&self) -> Result<*const c_char> {
        Ok(lock(&self.kept).tag.as_ptr())
    }

    pub fn set_verbosity(&self, level: i32) -> Result {
        lock(&self.kept).verbosity = level;
        Ok(())
    }

    pub fn verbosity(&self) -> Result<i32> {
        Ok(lock(&self.kept).verbosity)
    }

    pub fn set_severity(&self, level: i32) -> Result {
        lock(&self.kept).severity = Some(level);
        Ok(())
    }

    pub fn severity(&self) -> Result<i32> {
        Ok(lock(&self.kept).severity.unwrap_or(-1))
    }

    pub fn add_entry(&self, key: &CStr, value: &CStr) -> Result {
        lock(&self.kept).entries.add(key, value);
        Ok(())
    }

    pub fn entry(&self, key: &CStr) -> *const c_char {
        lock(&self.kept).entries.get(key).to_c()
    }
}
