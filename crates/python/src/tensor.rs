//! Tensors that belong to one device.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use pyo3::prelude::*;
use tenstow::{Input, Raw, Result, SharedTensor};

use crate::array::Array;
use crate::detach::detached;
use crate::device::Device;
use crate::dlpack;
use crate::inputs::{Borrowed, dtype_named};

#[pyclass(frozen)]
pub struct Tensor {
    /// The data. No thread ever waits to write it, so one run may hold the lock twice. The copy at `home` is never
    /// dropped or replaced.
    data: Arc<RwLock<SharedTensor>>,
    home: tenstow::Device,
    /// Whether another library has the tensor's address, and so may change it at any time.
    is_exported: AtomicBool,
}

impl Tensor {
    /// Brings the data to `home`, and keeps no other copy current.
    pub fn at(mut data: SharedTensor, home: tenstow::Device) -> Result<Self> {
        data.read_write(&home)?;
        Ok(Self { data: Arc::new(data.into()), home, is_exported: false.into() })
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

    /// A copy of what `export` gives. That is called with the stream on which the data must be ready.
    #[staticmethod]
    fn from_dlpack(export: &Bound<'_, PyAny>, device: &Device) -> PyResult<Self> {
        let data = dlpack::import(export, &device.0)?;
        detached(export.py(), || Self::at(data, device.0.clone()))
    }

    fn to_dlpack<'py>(&self, py: Python<'py>, is_versioned: bool, is_copy: bool) -> PyResult<Bound<'py, PyAny>> {
        let (handles, dtype, shape) = detached(py, || {
            let (handles, data) = (self.settled()?, self.hold());
            Ok((handles, data.dtype(), data.shape().to_vec()))
        })?;
        let view = dlpack::View { handles, device: self.dlpack_device(), dtype, shape, is_copy };
        dlpack::export(py, view, Box::new(Arc::clone(&self.data)), is_versioned)
    }

    fn dlpack_device(&self) -> (i32, i32) {
        dlpack::device_of(&self.home)
    }

    fn copy_to(&self, py: Python<'_>, device: &Device) -> PyResult<Self> {
        detached(py, || {
            let data = self.hold();
            let mut copy = SharedTensor::new(data.dtype(), data.shape());
            copy.write_only(&device.0)?.copy_from_bytes(data.read(&self.home.host())?.as_bytes()?)?;
            Self::at(copy, device.0.clone())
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
