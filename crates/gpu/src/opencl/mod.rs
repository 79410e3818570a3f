//! The OpenCL back end, which needs only OpenCL 1.2. This file finds and opens devices. `quirks` tells
//! them apart, and `device` holds an opened one's context and queues, on which `memory`, `images` and `compiler` build.

mod compiler;
mod device;
mod images;
mod memory;
mod quirks;

use std::sync::{Arc, Mutex};

use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use opencl3::device::{CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_GPU, Device};
use opencl3::error_codes::{self as codes, ClError};
use tenstow_core::memory::Limits;
use tenstow_core::{DeviceInfo, Hardware, Result, bail, ensure, error, lock, sys};

use self::device::{ClDevice, During, FORK_GUARD};
use self::quirks::Quirks;
use crate::GpuOptions;
use crate::kernels::GpuBackend;

const INSTALL_A_DRIVER: &str = "install your GPU's OpenCL driver, or pocl-opencl-icd to run OpenCL on the CPU";

/// Every device of every platform, GPUs first.
fn devices() -> Result<Vec<Device>> {
    // Some drivers set themselves up on the first query, and cannot do so on two threads at once.
    static FIRST_QUERY: Mutex<()> = Mutex::new(());
    FORK_GUARD.check()?;
    let _one_at_a_time = lock(&FIRST_QUERY);
    let platforms = match opencl3::platform::get_platforms() {
        Err(ClError(codes::DLOPEN_RUNTIME_LOAD_FAILED)) => {
            bail!(
                Device,
                "libOpenCL was not found; install ocl-icd-libopencl1 or its equivalent, and {INSTALL_A_DRIVER}"
            )
        }
        Err(ClError(codes::CL_PLATFORM_NOT_FOUND_KHR)) => Vec::new(),
        platforms => platforms.during("clGetPlatformIDs")?,
    };
    let ids = platforms.iter().flat_map(|platform| platform.get_devices(CL_DEVICE_TYPE_ALL).unwrap_or_default());
    let mut devices: Vec<_> = ids.map(Device::new).collect();
    ensure!(!devices.is_empty(), Device, "no OpenCL driver has a device; {INSTALL_A_DRIVER}");
    devices.sort_by_key(|device| device.dev_type().is_ok_and(|kind| kind & CL_DEVICE_TYPE_GPU == 0));
    Ok(devices)
}

fn describe(index: usize, device: &Device) -> Result<DeviceInfo> {
    let query = || {
        let size = |bytes: u64| usize::try_from(bytes).unwrap_or(usize::MAX);
        let limits = Limits {
            total_bytes: size(device.global_mem_size()?),
            largest_allocation: size(device.max_mem_alloc_size()?),
            alignment: (device.mem_base_addr_align()? as usize / 8).next_power_of_two().max(64),
            // OpenCL leaves it undefined to change one buffer from two queues at once.
            shares_pages: false,
        };
        let description = format!("{} ({})", device.name()?.trim(), device.version()?.trim());
        Ok::<_, ClError>(DeviceInfo {
            name: format!("opencl:{index}"),
            description,
            compute_units: device.max_compute_units()? as usize,
            limits,
        })
    };
    query().during("clGetDeviceInfo")
}

pub fn list() -> Result<Vec<DeviceInfo>> {
    devices()?.iter().enumerate().map(|(index, device)| describe(index, device)).collect()
}

fn device_at(index: usize) -> Result<Device> {
    devices()?.get(index).copied().ok_or_else(|| error!(Device, "OpenCL device {index} has gone"))
}

fn shares_host_memory(device: &Device) -> bool {
    // OpenCL 2.0 deprecates this query, but has no other that all drivers answer.
    #[allow(deprecated)]
    device.host_unified_memory().unwrap_or(false)
}

/// OpenCL tells only a device's total. One that shares the host's memory has no more than the host has.
pub fn free_bytes(index: usize) -> Result<usize> {
    let device = device_at(index)?;
    let on_host = shares_host_memory(&device).then(sys::available_memory).flatten();
    Ok(describe(index, &device)?.limits.total_bytes.min(on_host.unwrap_or(usize::MAX)))
}

pub fn open(index: usize, options: &GpuOptions) -> Result<Hardware> {
    let device = device_at(index)?;
    let DeviceInfo { name, description, limits, .. } = describe(index, &device)?;
    let context = Context::from_device(&device).during("clCreateContext")?;
    // The newer call needs OpenCL 2.0.
    #[allow(deprecated)]
    let queue = || CommandQueue::create_default(&context, 0).during("clCreateCommandQueue");
    let shares_host_memory = shares_host_memory(&device);
    let quirks = Quirks::of(&device)?;
    let target = quirks.target(&device, shares_host_memory, options.precision).unless_forced(options.family)?;
    let (compute, copy, deferred, direct) = (queue()?, queue()?, queue()?, queue()?);
    let opened = Arc::new(ClDevice {
        compute,
        copy,
        deferred,
        direct,
        context,
        limits,
        shares_host_memory,
        quirks,
        launches: 0.into(),
    });
    let compiler = compiler::ClCompiler {
        device: Arc::clone(&opened),
        identity: format!("{description}, driver {}", device.driver_version().unwrap_or_default()),
        cache_folder: options.cache_folder.clone(),
    };
    let memory = Arc::new(memory::Buffers { device: Arc::clone(&opened), images: images::Rgba::of(&device, &opened) });
    Ok(Hardware {
        name,
        pinned: Arc::new(memory::HostBuffers(Arc::clone(&memory))),
        memory,
        backend: Arc::new(GpuBackend::new(target, compiler)),
    })
}
