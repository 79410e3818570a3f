//! `OrtMemoryInfo`, which names a kind of memory. Programs make some that they never use, so any name will do.

use std::borrow::Cow;
use std::ffi::CStr;

use ort_sys::OrtDeviceMemoryType::*;
use ort_sys::OrtMemoryInfoDeviceType::*;
use ort_sys::{OrtAllocatorType, OrtDeviceMemoryType, OrtMemType, OrtMemoryInfoDeviceType};

use crate::abi::{Object, Unused};
use crate::status::Result;

#[derive(Clone, PartialEq)]
pub struct MemoryInfo {
    pub name: Cow<'static, CStr>,
    pub device: OrtMemoryInfoDeviceType,
    pub vendor: u32,
    pub id: i32,
    pub kind: OrtDeviceMemoryType,
    pub allocator: OrtAllocatorType,
    pub usage: OrtMemType,
}

impl Object for MemoryInfo {
    type Handle = ort_sys::OrtMemoryInfo;
}

pub const HOST: MemoryInfo = MemoryInfo {
    name: Cow::Borrowed(c"Cpu"),
    device: OrtMemoryInfoDeviceType_CPU,
    vendor: 0,
    id: 0,
    kind: OrtDeviceMemoryType_DEFAULT,
    allocator: OrtAllocatorType::OrtDeviceAllocator,
    usage: OrtMemType::OrtMemTypeDefault,
};

const NVIDIA: u32 = 0x10de;

impl MemoryInfo {
    pub fn new(name: &CStr, allocator: OrtAllocatorType, id: i32, usage: OrtMemType) -> Result<Self> {
        let text = name.to_bytes();
        Ok(Self {
            name: name.to_owned().into(),
            device: if *name == *HOST.name { OrtMemoryInfoDeviceType_CPU } else { OrtMemoryInfoDeviceType_GPU },
            vendor: if text.starts_with(b"Cuda") { NVIDIA } else { 0 },
            id,
            kind: if text.ends_with(b"Pinned") { OrtDeviceMemoryType_HOST_ACCESSIBLE } else { HOST.kind },
            allocator,
            usage,
        })
    }

    pub fn on_host(allocator: OrtAllocatorType, usage: OrtMemType) -> Result<Self> {
        Ok(Self { allocator, usage, ..HOST })
    }

    /// Serves `CreateMemoryInfo_V2`, in which the name is only a label.
    pub fn of_device(
        name: &CStr,
        device: OrtMemoryInfoDeviceType,
        vendor: u32,
        id: i32,
        kind: OrtDeviceMemoryType,
        _alignment: Unused,
        allocator: OrtAllocatorType,
    ) -> Result<Self> {
        Ok(Self { name: name.to_owned().into(), device, vendor, id, kind, allocator, usage: HOST.usage })
    }

    /// Whether the host cannot reach the memory.
    pub fn is_on_gpu(&self) -> bool {
        self.device != OrtMemoryInfoDeviceType_CPU && self.kind == OrtDeviceMemoryType_DEFAULT
    }

    /// Whether it is the memory of the device that Tenstow calls `name`.
    pub fn is_on(&self, name: &str) -> bool {
        self.vendor == NVIDIA && name == format!("cuda:{}", self.id)
    }

    pub fn compare(&self, other: &Self) -> Result<i32> {
        Ok(if self == other { 0 } else { -1 })
    }
}
