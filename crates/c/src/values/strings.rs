//! The entries for tensors of strings. A string is any bytes, and has no NUL at its end.

use std::ffi::{CStr, c_char};

use super::value::Value;
use crate::abi::{Array, Buffer};
use crate::status::{Result, Status, item_at, require};

impl Value {
    fn with_string<T>(&self, index: usize, work: impl FnOnce(&mut Vec<u8>) -> Result<T>) -> Result<T> {
        self.tensor()?.with_strings(|strings| {
            item_at(strings, index, "string")?;
            work(&mut strings[index])
        })
    }

    pub fn set_strings(&self, given: Array<*const c_char>, len: usize) -> Result {
        self.tensor()?.with_strings(|strings| {
            require!(len == strings.len(), "the tensor holds {} strings, but {len} were given", strings.len());
            let given = given.read::<&CStr>(len, "strings")?;
            strings.iter_mut().zip(given).for_each(|(string, given)| *string = given.to_bytes().into());
            Ok(())
        })
    }

    pub fn set_string(&self, given: &CStr, index: usize) -> Result {
        self.with_string(index, |string| {
            *string = given.to_bytes().into();
            Ok(())
        })
    }

    /// Gives a string `len` bytes, for the caller to fill.
    pub fn resize_string(&self, index: usize, len: usize) -> Result<*mut c_char> {
        self.with_string(index, |string| {
            // C++ writes a NUL behind them.
            string.try_reserve_exact(len.saturating_add(1)).map_err(|_| Status::out_of_memory(len))?;
            string.resize(len, 0);
            Ok(string.as_mut_ptr().cast())
        })
    }

    pub fn string_len(&self, index: usize) -> Result<usize> {
        self.with_string(index, |string| Ok(string.len()))
    }

    pub fn strings_len(&self) -> Result<usize> {
        self.tensor()?.with_strings(|strings| Ok(strings.iter().map(Vec::len).sum()))
    }

    pub fn get_string(&self, room: usize, index: usize, text: Buffer<u8>) -> Result {
        self.with_string(index, |string| {
            require!(string.len() <= room, "the string has {} bytes, but the buffer has {room}", string.len());
            text.write(string.len(), "bytes", string.iter().copied())
        })
    }

    /// Writes all the strings end to end, and where each starts.
    pub fn get_strings(&self, text: Buffer<u8>, room: usize, offsets: Buffer<usize>, len: usize) -> Result {
        self.tensor()?.with_strings(|strings| {
            let bytes = strings.iter().map(Vec::len).sum();
            require!(len == strings.len(), "the tensor holds {} strings, but there are {len} offsets", strings.len());
            require!(bytes <= room, "the strings have {bytes} bytes, but the buffer has {room}");
            let starts = strings.iter().scan(0, |end, string| Some(std::mem::replace(end, *end + string.len())));
            offsets.write(len, "offsets", starts)?;
            text.write(bytes, "bytes", strings.iter().flatten().copied())
        })
    }
}
