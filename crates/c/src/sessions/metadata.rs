//! `OrtModelMetadata`: what a model's file says about it.

use std::ffi::c_char;

use tenstow::Metadata;

use super::session::Session;
use crate::abi::{Object, Out};
use crate::status::Result;
use crate::values::allocator::{Allocation, Allocator};

impl Object for Metadata {
    type Handle = ort_sys::OrtModelMetadata;
}

pub fn of(session: &Session) -> Result<Metadata> {
    Ok(session.runner.model.metadata().clone())
}

pub fn property(metadata: &Metadata, allocator: Allocator, key: &str) -> Result<Option<Allocation>> {
    metadata.properties.get(key).map(|value| allocator.text(value)).transpose()
}

pub fn keys(metadata: &Metadata, allocator: Allocator, keys: Out<*mut *mut c_char>) -> Result<i64> {
    keys.set(allocator.texts(metadata.properties.keys().map(String::as_str))?);
    Ok(metadata.properties.len() as i64)
}
