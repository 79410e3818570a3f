//! The CUDA back end, through the driver API alone. Each module imports only those above it.
//!
//! | Module | Job |
//! |---|---|
//! | `libraries` | Finds NVIDIA's libraries at run time, and binds their functions |
//! | `driver`, `nvrtc` | The bindings of `libcuda` and of the run-time compiler |
//! | `device` | A card's properties, context and streams |
//! | `memory` | Allocation, copies and events |
//! | `compiler` | Compiles, loads and launches the shared kernels |
//! | `graph` | Records launches as a CUDA graph |
//! | `gemm`, `cublas` | A matmul in BLAS's terms, and the call of cuBLASLt that computes it |
//! | `backend` | Chooses between cuBLASLt and the shared kernels |

#![allow(unsafe_code)]

mod backend;
mod compiler;
mod cublas;
mod device;
mod driver;
mod gemm;
mod graph;
mod libraries;
mod memory;
mod nvrtc;

use std::sync::Arc;

pub use device::free_bytes;
pub use device::wait_for_cuda_card;
use device::{Card, CudaDevice};
use driver::Cuda;
pub use libraries::add_python_packages;
use tenstow_core::{DeviceInfo, Hardware, Result, sys};

use crate::kernels::Target;
use crate::{Family, GpuOptions};

pub fn is_installed() -> bool {
    libraries::load(sys::libraries::CUDA).map(std::mem::forget).is_some()
}

pub fn list() -> Result<Vec<DeviceInfo>> {
    (0..Cuda::get()?.cards).map(|index| Card::get(index)?.describe(index)).collect()
}

pub fn open(index: usize, options: &GpuOptions) -> Result<Hardware> {
    let card = Card::get(index)?;
    let DeviceInfo { name, limits, compute_units, .. } = card.describe(index)?;
    let device = Arc::new(CudaDevice::open(card, limits)?);
    let target = Target {
        family: Family::Discrete,
        units: compute_units.max(1),
        local_bytes: 48 << 10,
        has_float64: true,
        has_int64: true,
        multiplies_halves: false,
    };
    Ok(Hardware {
        name,
        backend: Arc::new(backend::CudaBackend::new(&device, target.unless_forced(options.family)?, options)),
        memory: Arc::new(memory::DeviceMemory(Arc::clone(&device))),
        pinned: Arc::new(memory::PinnedMemory(device)),
    })
}
