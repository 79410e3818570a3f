//! Copies another library's tensor, which is on the CPU or on the same CUDA card.

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use tenstow::{DType, Device, Result, SharedTensor};
use tenstow_core::{byte_size, ensure, error};
use tenstow_gpu::copy_on_cuda_card;

use super::{
    CPU, CUDA, DLDevice, DLManagedTensor, DLManagedTensorVersioned, DLTensor, UNVERSIONED_NAME, VERSIONED_NAME,
    device_of,
};
use crate::detach::detached;
use crate::errors::{InvalidInput, raise};
use crate::inputs;

/// Another library's tensor, which is known to be dense and within the device's reach.
struct Foreign {
    address: usize,
    is_on_host: bool,
    dtype: DType,
    shape: Vec<usize>,
}

/// Copies to `device` the tensor in the capsule that `export` returns when it is called with a stream. The capsule is
/// never taken over: it is held until the copy has finished, and its destructor then frees the tensor.
pub fn import(export: &Bound<'_, PyAny>, device: &Device) -> PyResult<SharedTensor> {
    let stream = || device.raw_context().map(|handles| handles.stream.addr());
    let capsule = export.call1((detached(export.py(), stream)?,))?.cast_into::<PyCapsule>()?;
    // SAFETY: by the protocol, a capsule of either name points to that structure, whose first field is stable.
    let tensor = unsafe {
        if capsule.is_valid_checked(Some(VERSIONED_NAME)) {
            let header = capsule.pointer_checked(Some(VERSIONED_NAME))?.cast::<DLManagedTensorVersioned>().as_ptr();
            if (*header).version.major != 1 {
                return Err(InvalidInput::new_err("only version 1 of DLPack is supported"));
            }
            &(*header).dl_tensor
        } else {
            &capsule.pointer_checked(Some(UNVERSIONED_NAME))?.cast::<DLManagedTensor>().as_ref().dl_tensor
        }
    };
    // SAFETY: the producer has described its tensor, and the capsule keeps that and the data alive.
    let foreign = unsafe { read(tensor, device) }.map_err(raise)?;
    // SAFETY: the capsule keeps the data alive, and the producer has made it ready on the device's stream.
    detached(export.py(), || unsafe { copy(&foreign, device) })
}

/// Checks that `device` can copy `tensor`.
///
/// # Safety
/// The shape, and the strides if there are any, have `ndim` entries.
unsafe fn read(tensor: &DLTensor, device: &Device) -> Result<Foreign> {
    // SAFETY: by the contract.
    let entries =
        |start: *const i64| (0..tensor.ndim.max(0) as usize).map(move |axis| unsafe { *start.add(axis) } as usize);
    let dtype = inputs::DTYPES.into_iter().find(|&dtype| tensor.dtype == dtype.into());
    let dtype = dtype.ok_or_else(|| error!(InvalidInput, "a tensor cannot hold DLPack's {}", tensor.dtype))?;
    let DLDevice { device_type, device_id } = tensor.device;
    let (shape, is_on_host) = (entries(tensor.shape).collect::<Vec<_>>(), device_type == CPU);
    let is_reachable = is_on_host || (device_type == CUDA && (device_type, device_id) == device_of(device));
    ensure!(
        is_reachable,
        InvalidInput,
        "{} cannot reach a tensor on DLPack's device [{device_type}, {device_id}]",
        device.name()
    );
    let follows =
        |(axis, stride): (usize, usize)| shape[axis] == 1 || stride == shape[axis + 1..].iter().product::<usize>();
    let is_dense =
        byte_size(dtype, &shape)? == 0 || tensor.strides.is_null() || entries(tensor.strides).enumerate().all(follows);
    ensure!(is_dense, InvalidInput, "the tensor is not contiguous, and its own library must make it so");
    Ok(Foreign { address: tensor.data.expose_provenance() + tensor.byte_offset as usize, is_on_host, dtype, shape })
}

/// Copies the foreign data into a new tensor on `device`, and waits for the copy.
///
/// # Safety
/// The foreign data is live until this returns.
unsafe fn copy(foreign: &Foreign, device: &Device) -> Result<SharedTensor> {
    let (mut tensor, bytes) =
        (SharedTensor::new(foreign.dtype, &foreign.shape), byte_size(foreign.dtype, &foreign.shape)?);
    let mut guard = tensor.write_only(device)?;
    // SAFETY: the data is dense and as large as the tensor, so either copy fills it, and has finished before the return.
    // Data that is not on the host is on this CUDA card, as `read` has checked.
    unsafe {
        if bytes == 0 {
            guard.copy_from_bytes(&[])?;
        } else if foreign.is_on_host {
            guard.copy_from_bytes(std::slice::from_raw_parts(
                std::ptr::with_exposed_provenance(foreign.address),
                bytes,
            ))?;
        } else {
            guard.with_raw(|raw| copy_on_cuda_card(foreign.address, raw))??;
            device.synchronize()?;
            guard.assume_init();
        }
    }
    Ok(tensor)
}
