//! Exchanges tensors with other libraries through DLPack 1.0 and the unversioned protocol before it. The structures
//! here match those in `dlpack.h`.

#![allow(unsafe_code)]

mod export;
mod import;

use std::ffi::{CStr, c_void};
use std::fmt;

pub use export::{View, export};
pub use import::describe_dlpack;
use tenstow::DType;

const CPU: i32 = 1;
const CUDA: i32 = 2;
const OPENCL: i32 = 4;

/// DLPack's `device_type` and `device_id` for a device, as `__dlpack_device__` returns them.
pub fn device_of(device: &tenstow::Device) -> (i32, i32) {
    match device.name().split_once(':') {
        Some((kind, number)) => (if kind == "cuda" { CUDA } else { OPENCL }, number.parse().unwrap_or(0)),
        None => (CPU, 0),
    }
}

/// An element type: its kind, its width, and its number of SIMD lanes.
#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
struct DLDataType {
    code: u8,
    bits: u8,
    lanes: u16,
}

impl From<DType> for DLDataType {
    fn from(dtype: DType) -> Self {
        let code = match dtype {
            DType::I8 | DType::I16 | DType::I32 | DType::I64 => 0,
            DType::BF16 => 4,
            DType::Bool => 6,
            _ if dtype.is_float() => 2,
            _ => 1,
        };
        Self { code, bits: 8 * dtype.size() as u8, lanes: 1 }
    }
}

impl fmt::Display for DLDataType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { code, bits, lanes } = self;
        write!(formatter, "Type {{ code: {code}, bits: {bits}, lanes: {lanes} }}")
    }
}

/// A kind of device, such as [`CUDA`], and the device's number.
#[repr(C)]
#[derive(Clone, Copy)]
struct DLDevice {
    device_type: i32,
    device_id: i32,
}

/// The version of DLPack's structures. Another major version may lay them out differently.
#[repr(C)]
struct DLPackVersion {
    major: u32,
    minor: u32,
}

/// A tensor's address, device, type and layout. It owns nothing.
#[repr(C)]
struct DLTensor {
    data: *mut c_void,
    device: DLDevice,
    ndim: i32,
    dtype: DLDataType,
    shape: *const i64,
    /// The stride of each axis in elements, or null for row-major order.
    strides: *const i64,
    byte_offset: u64,
}

/// A lent tensor and the function that ends the loan, in the protocol before DLPack 1.0.
#[repr(C)]
struct DLManagedTensor {
    dl_tensor: DLTensor,
    manager_ctx: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// A lent tensor and the function that ends the loan, from DLPack 1.0 on.
#[repr(C)]
struct DLManagedTensorVersioned {
    version: DLPackVersion,
    manager_ctx: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    dl_tensor: DLTensor,
}

/// The name of a capsule that holds a [`DLManagedTensor`].
const UNVERSIONED_NAME: &CStr = c"dltensor";
/// The name of a capsule that holds a [`DLManagedTensorVersioned`].
const VERSIONED_NAME: &CStr = c"dltensor_versioned";
