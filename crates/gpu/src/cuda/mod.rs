//! The CUDA back end, through the driver API alone. Each module imports only those above it.
//!
//! | Module | Job |
//! |---|---|
//! | `libraries` | Finds NVIDIA's libraries at run time, and binds their functions |
//! | `driver`, `nvrtc` | The bindings of `libcuda` and of the run-time compiler |
//! | `device` | A card's properties, context and streams |
//! | `memory` | Allocation, copies and events |
//! | `compiler` | Compiles, loads and launches the shared kernels |
//! | `gemm`, `cublas` | A matmul in BLAS's terms, and the call of cuBLASLt that computes it |
//! | `backend` | Chooses between cuBLASLt and the shared kernels |

#![allow(unsafe_code)]

mod backend;
mod compiler;
mod cublas;
mod device;
mod driver;
mod gemm;
mod libraries;
mod memory;
mod nvrtc;

use std::sync::Arc;

use device::{Card, CudaDevice};
use driver::Cuda;
pub use memory::copy_on_cuda_card;
use tenstow_core::{DeviceInfo, Hardware, Result};

use crate::Arithmetic;

pub fn list() -> Result<Vec<DeviceInfo>> {
    (0..Cuda::get()?.cards).map(|index| Card::get(index)?.describe(index)).collect()
}

pub fn open(index: usize, arithmetic: Arithmetic) -> Result<Hardware> {
    let card = Card::get(index)?;
    let DeviceInfo { name, limits, .. } = card.describe(index)?;
    let device = Arc::new(CudaDevice::open(card, limits)?);
    Ok(Hardware {
        name,
        backend: Arc::new(backend::CudaBackend::new(&device, arithmetic)),
        memory: Arc::new(memory::DeviceMemory(Arc::clone(&device))),
        pinned: Arc::new(memory::PinnedMemory(device)),
    })
}
