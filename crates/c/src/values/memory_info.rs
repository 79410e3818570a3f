//! `OrtMemoryInfo`, which names a kind of memory.

use std::ffi::CStr;

use ort_sys::OrtDeviceMemoryType::*;
use ort_sys::OrtMemoryInfoDeviceType::*;
use ort_sys::{OrtAllocatorType, OrtDeviceMemoryType, OrtMemType, OrtMemoryInfoDeviceType};

use crate::abi::{Object, Out, Unused};
use crate::status::{Result, Status};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct MemoryInfo {
    pub name: &'static CStr,
    pub id: i32,
    pub allocator: OrtAllocatorType,
    pub usage: OrtMemType,
}

impl Object for MemoryInfo {
    type Handle = ort_sys::OrtMemoryInfo;
}

pub static HOST: MemoryInfo = MemoryInfo {
    name: c"Cpu",
    id: 0,
    allocator: OrtAllocatorType::OrtDeviceAllocator,
    usage: OrtMemType::OrtMemTypeDefault,
};

const CUDA: &CStr = c"Cuda";
const CUDA_PINNED: &CStr = c"CudaPinned";
const NVIDIA: u32 = 0x10de;

impl MemoryInfo {
    pub fn new(name: &CStr, allocator: OrtAllocatorType, id: i32, usage: OrtMemType) -> Result<Self> {
        let known = [HOST.name, CUDA, CUDA_PINNED].into_iter().find(|known| *known == name);
        let name = known.ok_or_else(|| Status::not_implemented(format_args!("the kind of memory {name:?}")))?;
        Ok(Self { name, id, allocator, usage })
    }

    pub fn on_host(allocator: OrtAllocatorType, usage: OrtMemType) -> Result<Self> {
        Ok(Self { allocator, usage, ..HOST })
    }

    /// Serves `CreateMemoryInfo_V2`, in which the name is only a label.
    pub fn of_device(
        _name: &CStr,
        device: OrtMemoryInfoDeviceType,
        vendor: u32,
        id: i32,
        kind: OrtDeviceMemoryType,
        _alignment: Unused,
        allocator: OrtAllocatorType,
    ) -> Result<Self> {
        let name = match (device, vendor, kind) {
            (OrtMemoryInfoDeviceType_CPU, ..) => HOST.name,
            (OrtMemoryInfoDeviceType_GPU, NVIDIA, OrtDeviceMemoryType_DEFAULT) => CUDA,
            (OrtMemoryInfoDeviceType_GPU, NVIDIA, OrtDeviceMemoryType_HOST_ACCESSIBLE) => CUDA_PINNED,
            _ => return Err(Status::not_implemented(format_args!("memory of {device:?} from vendor {vendor:#x}"))),
        };
        Ok(Self { name, id, allocator, ..HOST })
    }

    /// Whether only a GPU can reach the memory.
    pub fn is_on_gpu(&self) -> bool {
        self.name == CUDA
    }

    pub fn compare(&self, other: &Self) -> Result<i32> {
        Ok(if self == other { 0 } else { -1 })
    }

    pub fn device_type(&self, out: Out<OrtMemoryInfoDeviceType>) {
        out.set(if self.name == HOST.name { OrtMemoryInfoDeviceType_CPU } else { OrtMemoryInfoDeviceType_GPU });
    }

    pub fn device_memory_type(&self) -> OrtDeviceMemoryType {
        if self.name == CUDA_PINNED { OrtDeviceMemoryType_HOST_ACCESSIBLE } else { OrtDeviceMemoryType_DEFAULT }
    }

    pub fn vendor(&self) -> u32 {
        if self.name == HOST.name { 0 } else { NVIDIA }
    }
}
