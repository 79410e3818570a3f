//! Tensors that belong to one device.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use pyo3::prelude::*;
use tenstow::{Input, Raw, Result, SharedTensor};
use tenstow_core::memory::MemoryRange;
use tenstow_core::{byte_size, ensure, text};

use crate::array::Array;
use crate::detach::detached;
use crate::device::Device;
use crate::dlpack;
use crate::errors::raise;
use crate::inputs::{Borrowed, dtype_named};

#[pyclass(frozen)]
pub struct Tensor {
    /// The data. No thread ever waits to write it, so one run may hold the lock twice. The copy at `home` is never
    /// dropped or replaced.
    data: Arc<RwLock<SharedTensor>>,
    home: tenstow::Device,
    /// Whether another library has the tensor's address, and so may change it at any time.
    is_exported: AtomicBool,
    /// What keeps the memory alive, if that is borrowed.
    lender: Option<Arc<Py<PyAny>>>,
}

impl Tensor {
    /// Brings the data to `home`, and keeps no other copy current.
    pub fn at(mut data: SharedTensor, home: tenstow::Device) -> Result<Self> {
        data.read_write(&home)?;
        // An alias or another library may come to write it.
        data.__expose();
        Ok(Self { data: Arc::new(data.into()), home, is_exported: false.into(), lender: None })
    }

    pub fn home(&self) -> &tenstow::Device {
        &self.home
    }

    pub fn hold(&self) -> RwLockReadGuard<'_, SharedTensor> {
        if self.is_exported.load(Relaxed)
            && let Ok(mut data) = self.data.try_write()
        {
            // Copies elsewhere may be out of date. If the device has failed, the read that follows says so.
            let _ = data.read_write(&self.home);
        }
        self.data.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// The tensor as an input of a run. Host memory is lent, so that the tensor gains no copy on a GPU, which would
    /// hold memory there and could miss another library's writes.
    pub fn as_input<'a>(&self, data: &'a SharedTensor) -> Result<Input<'a>> {
        match self.home == self.home.host() {
            true => Input::from_bytes(data.dtype(), data.read(&self.home)?.as_bytes()?, data.shape()),
            false => Ok(data.into()),
        }
    }

    /// The driver's handles for the data, on which nothing is pending.
    fn settled(&self) -> Result<Handles> {
        self.is_exported.store(true, Relaxed);
        // SAFETY: the closure touches no memory. The handles stay valid for as long as `data` lives.
        let Raw { memory, offset, .. } = unsafe { self.hold().read(&self.home)?.with_raw(|raw| raw) }?;
        self.home.synchronize()?;
        Ok(Handles { memory: memory.expose_provenance(), offset })
    }

    /// Another tensor over the same memory, through which that can be written while this one is shared.
    ///
    /// # Safety
    /// This tensor outlives the other, and the work that is queued on that.
    pub unsafe fn alias(&self) -> Result<SharedTensor> {
        self.is_exported.store(true, Relaxed);
        self.home.synchronize()?;
        let data = self.hold();
        let range = data.__range_on(&self.home).expect("the copy at home is never dropped");
        // SAFETY: the range is the tensor's own copy, and the device has just finished its work.
        Ok(unsafe { SharedTensor::__borrowing(&self.home, range, data.dtype(), data.shape()) })
    }

    /// Gives the tensor the data of `source`, unless that is its alias, and waits until they are there.
    pub fn overwrite(&self, source: &SharedTensor) -> Result<()> {
        // SAFETY: the alias ends here, after the wait for its copy.
        let mut target = unsafe { self.alias() }?;
        let [given, wanted] = [source, &target].map(|data| format!("{} {}", data.dtype(), text::shape(data.shape())));
        ensure!(given == wanted, InvalidInput, "expected {wanted}, but got {given}");
        if source.__range_on(&self.home) == target.__range_on(&self.home) {
            return Ok(());
        }
        source.__copy_over(&mut target, &self.home).and(self.home.synchronize())
    }
}

pub struct Handles {
    pub memory: usize,
    pub offset: usize,
}

#[pymethods]
impl Tensor {
    #[staticmethod]
    fn from_array(
        py: Python<'_>,
        array: &Bound<'_, PyAny>,
        dtype: &str,
        shape: Vec<usize>,
        device: &Device,
    ) -> PyResult<Self> {
        let (array, mut data) = (Borrowed::new(array)?, SharedTensor::new(dtype_named(dtype)?, &shape));
        detached(py, || {
            data.write_only(&device.0)?.copy_from_bytes(array.bytes())?;
            Self::at(data, device.0.clone())
        })
    }

    /// A tensor over the memory at `address`, on the CPU or a CUDA card, which `lender` keeps alive.
    #[staticmethod]
    fn borrowing(address: usize, dtype: &str, shape: Vec<usize>, device: &Device, lender: Py<PyAny>) -> PyResult<Self> {
        let (dtype, home) = (dtype_named(dtype)?, device.0.clone());
        let range = MemoryRange { handle: address, offset: 0, bytes: byte_size(dtype, &shape).map_err(raise)? };
        // SAFETY: the package has checked the alignment. That the memory is there is the promise of whoever gave its address.
        let data = Arc::new(unsafe { SharedTensor::__borrowing(&home, range, dtype, &shape) }.into());
        Ok(Self { data, home, is_exported: true.into(), lender: Some(Arc::new(lender)) })
    }

    /// The address of the data, or on OpenCL its `cl_mem`.
    fn address(&self, py: Python<'_>) -> PyResult<usize> {
        detached(py, || self.settled().map(|handles| handles.memory + handles.offset))
    }

    /// Overwrites the data with those of a flat array, or of another tensor that does not overlap this one.
    fn write(&self, source: &Bound<'_, PyAny>) -> PyResult<()> {
        if let Ok(tensor) = source.cast::<Self>().map(Bound::get) {
            return detached(source.py(), || self.overwrite(&tensor.hold()));
        }
        let array = Borrowed::new(source)?;
        detached(source.py(), || {
            // SAFETY: the alias ends here, after the wait for its copy.
            let mut target = unsafe { self.alias() }?;
            target.write_only(&self.home)?.copy_from_bytes(array.bytes()).and(self.home.synchronize())
        })
    }

    fn to_dlpack<'py>(&self, py: Python<'py>, is_versioned: bool, is_copy: bool) -> PyResult<Bound<'py, PyAny>> {
        let (handles, dtype, shape) = detached(py, || {
            let (handles, data) = (self.settled()?, self.hold());
            Ok((handles, data.dtype(), data.shape().to_vec()))
        })?;
        let view = dlpack::View { handles, device: self.dlpack_device(), dtype, shape, is_copy };
        dlpack::export(py, view, Box::new((Arc::clone(&self.data), self.lender.clone())), is_versioned)
    }

    fn dlpack_device(&self) -> (i32, i32) {
        dlpack::device_of(&self.home)
    }

    fn copy_to(&self, py: Python<'_>, device: &Device) -> PyResult<Self> {
        detached(py, || {
            // The source may be borrowed, and change or go as soon as this returns.
            let data = self.hold();
            let copy = data.copy_to(&device.0)?;
            device.0.synchronize().and_then(|()| Self::at(copy, device.0.clone()))
        })
    }

    /// The tensor's type, shape, size in bytes and device.
    fn describe(&self) -> (String, Vec<usize>, usize, &str) {
        let data = self.data.read().unwrap_or_else(PoisonError::into_inner);
        let bytes = data.shape().iter().product::<usize>() * data.dtype().size();
        (data.dtype().to_string(), data.shape().to_vec(), bytes, self.home.name())
    }

    fn to_array(&self, py: Python<'_>) -> PyResult<Array> {
        detached(py, || Array::copy_of(&self.hold(), &self.home.host()))
    }
}
