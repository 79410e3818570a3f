//! Lists of keys and values: `OrtKeyValuePairs`, and the config entries of options.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};

use crate::abi::{Object, Out};
use crate::status::c_string;

#[derive(Default)]
pub struct Pairs {
    entries: BTreeMap<CString, CString>,
    /// The addresses of the keys and of the values, as C reads them.
    lists: [Vec<*const c_char>; 2],
}

impl Object for Pairs {
    type Handle = ort_sys::OrtKeyValuePairs;
}

impl Pairs {
    pub fn of<'a>(entries: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let entries = entries.into_iter().map(|(key, value)| (c_string(key), c_string(value))).collect();
        let mut pairs = Self { entries, ..Self::default() };
        pairs.update_lists();
        pairs
    }

    fn update_lists(&mut self) {
        let (keys, values) = self.entries.iter().map(|(key, value)| (key.as_ptr(), value.as_ptr())).unzip();
        self.lists = [keys, values];
    }

    pub fn create(out: Out<*mut ort_sys::OrtKeyValuePairs>) {
        out.set(Self::default());
    }

    pub fn add(&mut self, key: &CStr, value: &CStr) {
        self.entries.insert(key.into(), value.into());
        self.update_lists();
    }

    pub fn remove(&mut self, key: &CStr) {
        self.entries.remove(key);
        self.update_lists();
    }

    pub fn get(&self, key: &CStr) -> Option<&CStr> {
        self.entries.get(key).map(CString::as_c_str)
    }

    pub fn list(&self, keys: Out<*const *const c_char>, values: Out<*const *const c_char>, len: Out<usize>) {
        keys.set(&self.lists[0][..]);
        values.set(&self.lists[1][..]);
        len.set(self.entries.len());
    }
}
