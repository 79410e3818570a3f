//! The OpenCL back end, which needs only OpenCL 1.2. This file finds and opens devices, through the library that `api` binds.
//! `quirks` tells them apart, and `device` holds an opened one's context and queues, on which `memory`, `images` and `compiler` build.

mod api;
mod compiler;
mod device;
mod images;
mod memory;
mod quirks;

use std::sync::{Arc, Mutex};

use opencl_sys as cl;
use tenstow_core::memory::Limits;
use tenstow_core::sys::libraries::GET_AN_OPENCL_DRIVER;
use tenstow_core::{DeviceInfo, Hardware, Result, ensure, error, lock, sys};

use self::api::{Context, Device, Functions, Queue};
use self::device::{ClDevice, FORK_GUARD};
use self::quirks::Quirks;
use crate::GpuOptions;
use crate::kernels::GpuBackend;

pub fn is_installed() -> bool {
    Functions::get().is_ok()
}

/// Every device of every platform, GPUs first.
fn devices() -> Result<Vec<Device>> {
    // Some drivers set themselves up on the first query, and cannot do so on two threads at once.
    static FIRST_QUERY: Mutex<()> = Mutex::new(());
    FORK_GUARD.check()?;
    let _one_at_a_time = lock(&FIRST_QUERY);
    let mut devices = Device::all()?;
    ensure!(!devices.is_empty(), Device, "no OpenCL driver has a device; {GET_AN_OPENCL_DRIVER}");
    devices.sort_by_key(|device| !device.is(cl::CL_DEVICE_TYPE_GPU));
    Ok(devices)
}

fn describe(index: usize, device: &Device) -> Result<DeviceInfo> {
    let size = |query| device.number::<u64>(query).map(|bytes| usize::try_from(bytes).unwrap_or(usize::MAX));
    let limits = Limits {
        total_bytes: size(cl::CL_DEVICE_GLOBAL_MEM_SIZE)?,
        largest_allocation: size(cl::CL_DEVICE_MAX_MEM_ALLOC_SIZE)?,
        alignment: (device.number::<u32>(cl::CL_DEVICE_MEM_BASE_ADDR_ALIGN)? as usize / 8).next_power_of_two().max(64),
        // OpenCL leaves it undefined to change one buffer from two queues at once.
        shares_pages: false,
    };
    Ok(DeviceInfo {
        name: format!("opencl:{index}"),
        description: format!("{} ({})", device.text(cl::CL_DEVICE_NAME)?, device.text(cl::CL_DEVICE_VERSION)?),
        compute_units: device.number::<u32>(cl::CL_DEVICE_MAX_COMPUTE_UNITS)? as usize,
        limits,
    })
}

pub fn list() -> Result<Vec<DeviceInfo>> {
    devices()?.iter().enumerate().map(|(index, device)| describe(index, device)).collect()
}

fn device_at(index: usize) -> Result<Device> {
    devices()?.get(index).copied().ok_or_else(|| error!(Device, "OpenCL device {index} has gone"))
}

fn shares_host_memory(device: &Device) -> bool {
    // OpenCL 2.0 deprecates this query, but has no other that all drivers answer.
    device.says(cl::CL_DEVICE_HOST_UNIFIED_MEMORY)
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
    let context = Context::new(device)?;
    let queue = || Queue::new(&context, device);
    let shares_host_memory = shares_host_memory(&device);
    let quirks = Quirks::of(&device, shares_host_memory)?;
    let target = quirks.target(&device, shares_host_memory, options.precision).unless_forced(options.family)?;
    let (compute, copy, deferred, direct) = (queue()?, queue()?, queue()?, queue()?);
    let opened = Arc::new(ClDevice {
        compute,
        copy,
        deferred,
        direct,
        context,
        id: device,
        limits,
        shares_host_memory,
        quirks,
        launches: 0.into(),
    });
    let compiler = compiler::ClCompiler {
        device: Arc::clone(&opened),
        identity: format!("{description}, driver {}", device.text(cl::CL_DRIVER_VERSION).unwrap_or_default()),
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
