//! The GPU back ends. Their drivers load at run time, so one binary builds with no SDK and runs with no GPU.
//!
//! | Module | Job |
//! |---|---|
//! | `family` | Which set of kernels a device gets |
//! | `kernels` | The kernels, in the C that OpenCL and CUDA share, and the back end that picks them |
//! | `disk_cache` | The kernel cache on disk |
//! | `fork` | Refuses the use of a driver in a forked child |
//! | `opencl`, `cuda` | One driver each: its devices, memory, streams and compiler. They import the modules above |
//!
//! A new kernel goes into `kernels`. A new driver is a module beside `opencl`, behind a feature, with an entry in
//! [`DRIVERS`].
//!
//! This crate is internal to Tenstow and has no stable API; use the `tenstow` crate.

#[cfg(feature = "cuda")]
mod cuda;
#[cfg(any(feature = "opencl", feature = "cuda"))]
mod disk_cache;
mod family;
#[cfg(any(feature = "opencl", feature = "cuda"))]
mod fork;
#[cfg(any(feature = "opencl", feature = "cuda"))]
mod kernels;
#[cfg(feature = "opencl")]
mod opencl;

use std::path::PathBuf;

#[cfg(feature = "cuda")]
pub use cuda::{add_python_packages, wait_for_cuda_card};
pub use family::Family;
use tenstow_core::{DeviceInfo, Hardware, Precision, Result};

/// A GPU driver, such as OpenCL or CUDA: how to list its devices and open one.
pub struct GpuDriver {
    /// The prefix of the driver's device names, such as `cuda` in `cuda:0`.
    pub name: &'static str,
    /// Whether the driver's library loads. This does not start the driver, so a child that is forked later can use it.
    pub is_installed: fn() -> bool,
    /// Lists the driver's devices, or says why there are none and what to install.
    pub list: fn() -> Result<Vec<DeviceInfo>>,
    /// Opens the device at an index of the list.
    pub open: fn(usize, &GpuOptions) -> Result<Hardware>,
    /// How much memory is free on the device at an index, or all that it has if the driver does not tell.
    pub free_bytes: fn(usize) -> Result<usize>,
}

/// What the user has chosen for a GPU.
#[derive(Clone, Debug, PartialEq)]
pub struct GpuOptions {
    /// Whether cuBLAS computes GEMMs where it is installed.
    pub cublas: bool,
    /// Whether cuBLAS may round the LHS and the RHS of a `float32` GEMM to TF32.
    pub tf32: bool,
    /// Whether launches that repeat are replayed as CUDA graphs.
    pub graphs: bool,
    /// With `F16`, the mobile family multiplies half floats in half precision, where the device can.
    pub precision: Precision,
    /// The kernels to use, if not those that `TENSTOW_GPU_KERNELS` names or that suit the device.
    pub family: Option<Family>,
    /// The folder of the kernel cache, if not the one that `TENSTOW_CACHE_DIR` names or the usual one.
    pub cache_folder: Option<PathBuf>,
}

impl Default for GpuOptions {
    fn default() -> Self {
        Self { cublas: true, tf32: false, graphs: true, precision: Precision::F32, family: None, cache_folder: None }
    }
}

/// The drivers that this build has.
pub const DRIVERS: &[GpuDriver] = &[
    #[cfg(feature = "opencl")]
    GpuDriver {
        name: "opencl",
        is_installed: opencl::is_installed,
        list: opencl::list,
        open: opencl::open,
        free_bytes: opencl::free_bytes,
    },
    #[cfg(feature = "cuda")]
    GpuDriver {
        name: "cuda",
        is_installed: cuda::is_installed,
        list: cuda::list,
        open: cuda::open,
        free_bytes: cuda::free_bytes,
    },
];
