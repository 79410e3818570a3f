//! Reads where another library's tensor lies.

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use tenstow::Result;
use tenstow_core::{byte_size, ensure, error};

use super::{DLDevice, DLManagedTensor, DLManagedTensorVersioned, DLTensor, UNVERSIONED_NAME, VERSIONED_NAME};
use crate::errors::{InvalidInput, raise};
use crate::inputs;

const IS_READ_ONLY: u64 = 1;

/// The address of a dense tensor, its type, its shape, DLPack's numbers for its device, and whether it is read-only.
type Foreign = (usize, String, Vec<usize>, (i32, i32), bool);

/// Describes the tensor in a capsule. That is never taken over, so the memory lives as long as the capsule does.
#[pyfunction]
pub fn describe_dlpack(capsule: &Bound<'_, PyCapsule>) -> PyResult<Foreign> {
    // SAFETY: by the protocol, a capsule of either name points to that structure, whose first field is stable.
    let (tensor, flags) = unsafe {
        if capsule.is_valid_checked(Some(VERSIONED_NAME)) {
            let header = capsule.pointer_checked(Some(VERSIONED_NAME))?.cast::<DLManagedTensorVersioned>().as_ptr();
            if (*header).version.major != 1 {
                return Err(InvalidInput::new_err("only version 1 of DLPack is supported"));
            }
            (&(*header).dl_tensor, (*header).flags)
        } else {
            (&capsule.pointer_checked(Some(UNVERSIONED_NAME))?.cast::<DLManagedTensor>().as_ref().dl_tensor, 0)
        }
    };
    // SAFETY: the producer has described its tensor, and the capsule keeps that alive.
    unsafe { read(tensor, flags & IS_READ_ONLY != 0) }.map_err(raise)
}

/// Checks that `tensor` is dense, and has one of our types.
///
/// # Safety
/// The shape, and the strides if there are any, have `ndim` entries.
unsafe fn read(tensor: &DLTensor, is_read_only: bool) -> Result<Foreign> {
    // SAFETY: by the contract.
    let entries =
        |start: *const i64| (0..tensor.ndim.max(0) as usize).map(move |axis| unsafe { *start.add(axis) } as usize);
    let dtype = inputs::DTYPES.into_iter().find(|&dtype| tensor.dtype == dtype.into());
    let dtype = dtype.ok_or_else(|| error!(InvalidInput, "a tensor cannot hold DLPack's {}", tensor.dtype))?;
    let (shape, DLDevice { device_type, device_id }) = (entries(tensor.shape).collect::<Vec<_>>(), tensor.device);
    let follows =
        |(axis, stride): (usize, usize)| shape[axis] == 1 || stride == shape[axis + 1..].iter().product::<usize>();
    let is_dense =
        byte_size(dtype, &shape)? == 0 || tensor.strides.is_null() || entries(tensor.strides).enumerate().all(follows);
    ensure!(is_dense, InvalidInput, "the tensor is not contiguous, and its own library must make it so");
    let address = tensor.data.expose_provenance() + tensor.byte_offset as usize;
    Ok((address, dtype.to_string(), shape, (device_type, device_id), is_read_only))
}
