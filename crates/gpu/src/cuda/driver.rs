//! NVIDIA's driver: loading it, and calling it.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

use tenstow_core::sys::libraries::{CUDA, GET_CUDA};
use tenstow_core::{Error, ErrorKind, Result, bail, ensure, error};

use super::libraries::{Status, fetch, functions, load};
use crate::fork::ForkGuard;

pub(super) static FORK_GUARD: ForkGuard = ForkGuard::of("CUDA");

/// The first version with stream-ordered allocation, as `cuDriverGetVersion` gives it.
const OLDEST_VERSION: c_int = 11_020;

const OUT_OF_MEMORY: Status = 2;
const STUB_LIBRARY: Status = 34;
const NO_DEVICE: Status = 100;
const DRIVER_MISMATCH: Status = 803;

functions! {
    /// The functions of `cuda.h` that are used.
    Functions {
        cuCtxPopCurrent_v2(*mut usize);
        cuCtxPushCurrent_v2(usize);
        cuCtxSynchronize();
        cuDeviceGet(*mut c_int, c_int);
        cuDeviceGetAttribute(*mut c_int, c_uint, c_int);
        cuDeviceGetCount(*mut c_int);
        cuDeviceGetName(*mut c_char, c_int, c_int);
        cuDevicePrimaryCtxRelease_v2(c_int);
        cuDevicePrimaryCtxRetain(*mut usize, c_int);
        cuDeviceTotalMem_v2(*mut usize, c_int);
        cuDriverGetVersion(*mut c_int);
        cuEventCreate(*mut usize, c_uint);
        cuEventDestroy_v2(usize);
        cuEventQuery(usize);
        cuEventRecord(usize, usize);
        cuEventSynchronize(usize);
        cuFuncGetAttribute(*mut c_int, c_uint, usize);
        cuGetErrorName(Status, *mut *const c_char);
        cuGraphDestroy(usize);
        cuGraphExecDestroy(usize);
        cuGraphInstantiate_v2(*mut usize, usize, *mut usize, *mut c_char, usize);
        cuGraphLaunch(usize, usize);
        cuInit(c_uint);
        cuLaunchKernel(
            usize, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, usize, *mut *mut c_void, *mut *mut c_void
        );
        cuMemAllocAsync(*mut usize, usize, usize);
        cuMemAlloc_v2(*mut usize, usize);
        cuMemFreeAsync(usize, usize);
        cuMemFreeHost(*mut c_void);
        cuMemFree_v2(usize);
        cuMemGetInfo_v2(*mut usize, *mut usize);
        cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
        cuMemcpyDtoHAsync_v2(*mut c_void, usize, usize, usize);
        cuMemcpyHtoDAsync_v2(usize, *const c_void, usize, usize);
        cuMemsetD16Async(usize, u16, usize, usize);
        cuMemsetD2D32Async(usize, usize, c_uint, usize, usize, usize);
        cuMemsetD32Async(usize, c_uint, usize, usize);
        cuMemsetD8Async(usize, u8, usize, usize);
        cuModuleGetFunction(*mut usize, usize, *const c_char);
        cuModuleLoadData(*mut usize, *const c_void);
        cuModuleUnload(usize);
        cuStreamBeginCapture_v2(usize, c_uint);
        cuStreamCreate(*mut usize, c_uint);
        cuStreamDestroy_v2(usize);
        cuStreamEndCapture(usize, *mut usize);
        cuStreamSynchronize(usize);
        cuStreamWaitEvent(usize, usize, c_uint);
    }
}

/// The driver, initialised. Any thread may call it.
pub(super) struct Cuda {
    pub functions: Functions,
    /// The newest version of CUDA that the driver runs, such as 12040 for 12.4.
    pub version: c_int,
    pub cards: usize,
}

impl Cuda {
    /// The process's one binding of the driver, which the first call loads.
    pub fn get() -> Result<&'static Self> {
        static DRIVER: LazyLock<Result<Cuda>> = LazyLock::new(Cuda::start);
        FORK_GUARD.check()?;
        DRIVER.as_ref().map_err(Clone::clone)
    }

    fn start() -> Result<Self> {
        let library = load(CUDA);
        let library = library.ok_or_else(|| error!(Device, "{CUDA} was not found; {GET_CUDA}"))?;
        let functions = Functions::bind(library)
            .map_err(|missing| error!(Device, "the CUDA driver is too old: it has no {missing}; {GET_CUDA}"))?;
        let mut cuda = Self { functions, version: 0, cards: 0 };

        // SAFETY: `cuInit` must come before any other call, and its flags must be 0.
        match unsafe { (cuda.functions.cuInit)(0) } {
            NO_DEVICE => {}
            STUB_LIBRARY => bail!(Device, "{CUDA} is only the toolkit's stub; {GET_CUDA}"),
            DRIVER_MISMATCH => {
                bail!(Device, "{CUDA} does not match NVIDIA's kernel module; restart if the driver was just updated")
            }
            status => {
                cuda.check(status, "cuInit")?;
                // SAFETY: the driver is initialised, and neither call needs a context.
                unsafe {
                    cuda.version = fetch!(cuda, cuDriverGetVersion())?;
                    cuda.cards = fetch!(cuda, cuDeviceGetCount())? as usize;
                }
            }
        }
        ensure!(
            cuda.cards > 0,
            Device,
            "NVIDIA's driver is installed but sees no card; check nvidia-smi and CUDA_VISIBLE_DEVICES"
        );
        ensure!(
            cuda.version >= OLDEST_VERSION,
            Device,
            "the driver has CUDA {}.{}, but 11.2 is needed; {GET_CUDA}",
            cuda.version / 1000,
            cuda.version % 1000 / 10
        );
        Ok(cuda)
    }

    /// Turns the status that `function` returned into a result.
    #[inline]
    pub fn check(&self, status: Status, function: &str) -> Result<()> {
        if status == 0 { Ok(()) } else { Err(self.error(status, function)) }
    }

    #[cold]
    fn error(&self, status: Status, function: &str) -> Error {
        let mut name = std::ptr::null();
        // SAFETY: the driver gives a static string, or null for a number that it does not know.
        let name = unsafe {
            (self.functions.cuGetErrorName)(status, &mut name);
            if name.is_null() { c"an error" } else { CStr::from_ptr(name) }
        };
        let kind = if status == OUT_OF_MEMORY { ErrorKind::DeviceFull } else { ErrorKind::Device };
        let function = function.trim_end_matches("_v2");
        Error::new(kind, format!("CUDA's {function} failed with {} ({status})", name.to_string_lossy()))
    }
}
