//! Lends a tensor's memory in a capsule.

use std::any::Any;
use std::ffi::CStr;
use std::ptr::{NonNull, null_mut, with_exposed_provenance_mut};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use tenstow::DType;

use super::{
    CUDA, DLDevice, DLManagedTensor, DLManagedTensorVersioned, DLPackVersion, DLTensor, UNVERSIONED_NAME,
    VERSIONED_NAME,
};
use crate::tensor::Handles;

const IS_COPIED: u64 = 2;

/// The dense tensor to lend.
pub struct View {
    pub handles: Handles,
    /// DLPack's `device_type` and `device_id`.
    pub device: (i32, i32),
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Whether the memory is a copy that was made for the consumer.
    pub is_copy: bool,
}

/// What a capsule points to. The header comes first, so a pointer to the header is also one to the loan.
#[repr(C)]
struct Loan<H> {
    header: H,
    /// The shape and then the strides, to which the header points.
    sizes: Vec<i64>,
    /// The index of the CUDA card that has the memory, if one does.
    card: Option<usize>,
    owner: Box<dyn Any + Send>,
}

/// One of DLPack's two managed tensors, with the name of the capsule that holds it.
trait Header {
    const NAME: &CStr;
}

impl Header for DLManagedTensor {
    const NAME: &CStr = UNVERSIONED_NAME;
}

impl Header for DLManagedTensorVersioned {
    const NAME: &CStr = VERSIONED_NAME;
}

/// Lends `view` in a capsule. `owner` keeps the memory alive until the consumer has finished with it.
pub fn export(
    py: Python<'_>,
    view: View,
    owner: Box<dyn Any + Send>,
    is_versioned: bool,
) -> PyResult<Bound<'_, PyAny>> {
    let rank = view.shape.len();
    let strides = (0..rank).map(|axis| view.shape[axis + 1..].iter().product());
    let sizes: Vec<i64> = view.shape.iter().copied().chain(strides).map(|size| size as i64).collect();
    let (device_type, device_id) = view.device;
    let dl_tensor = DLTensor {
        data: with_exposed_provenance_mut(view.handles.memory),
        device: DLDevice { device_type, device_id },
        ndim: rank as i32,
        dtype: view.dtype.into(),
        shape: sizes.as_ptr(),
        strides: sizes[rank..].as_ptr(),
        byte_offset: view.handles.offset as u64,
    };
    let card = (device_type == CUDA).then_some(device_id as usize);
    let (manager_ctx, flags) = (null_mut(), if view.is_copy { IS_COPIED } else { 0 });
    if is_versioned {
        let header = DLManagedTensorVersioned {
            version: DLPackVersion { major: 1, minor: 0 },
            manager_ctx,
            deleter: Some(end_loan),
            flags,
            dl_tensor,
        };
        capsule(py, Loan { header, sizes, card, owner })
    } else {
        capsule(
            py,
            Loan { header: DLManagedTensor { dl_tensor, manager_ctx, deleter: Some(end_loan) }, sizes, card, owner },
        )
    }
}

fn capsule<H: Header>(py: Python<'_>, loan: Loan<H>) -> PyResult<Bound<'_, PyAny>> {
    let pointer = NonNull::from(Box::leak(Box::new(loan))).cast();
    // SAFETY: the pointer is what the name promises, and stays so until the consumer or the destructor ends the loan.
    unsafe { PyCapsule::new_with_pointer_and_destructor(py, pointer, H::NAME, Some(end_unless_taken::<H>)) }
        .map(Bound::into_any)
}

/// DLPack's deleter, which frees a loan. Any thread may call it, with or without the GIL.
unsafe extern "C" fn end_loan<H>(header: *mut H) {
    // SAFETY: the header starts a leaked box, and the protocol calls the deleter once.
    let loan = unsafe { Box::from_raw(header.cast::<Loan<H>>()) };
    // A consumer calls this as soon as it has queued its last use, on any stream. A card that has failed runs no more.
    let _ = loan.card.map(tenstow_gpu::wait_for_cuda_card);
}

/// The capsule's destructor, which frees the loan unless a consumer has taken it over.
unsafe extern "C" fn end_unless_taken<H: Header>(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes a live capsule. A consumer that takes over the loan renames it.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, H::NAME.as_ptr()) == 1 {
            end_loan::<H>(ffi::PyCapsule_GetPointer(capsule, H::NAME.as_ptr()).cast());
        }
    }
}
