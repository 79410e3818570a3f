//! Results on the host, of which `numpy.asarray` makes arrays without a further copy.

use std::any::Any;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use tenstow::{DType, Device, Result, SharedTensor, bf16};
use tenstow_core::{error, text};

/// A smaller result is copied, which costs little and lets the next run reuse its memory.
const MIN_KEPT_BYTES: usize = 128 << 10;

#[pyclass(frozen)]
pub struct Array {
    dtype: DType,
    shape: Vec<usize>,
    address: usize,
    _owner: Box<dyn Any + Send + Sync>,
}

impl Array {
    /// Takes over the memory of a large tensor, unless that would let the caller's arrays use up a limit.
    pub fn new(tensor: SharedTensor, device: &Device) -> Result<Self> {
        let host = device.host();
        let (address, len) = {
            let guard = tensor.read(&host)?;
            let bytes = guard.as_bytes()?;
            (bytes.as_ptr().expose_provenance(), bytes.len())
        };
        let is_free = || *device == host && host.memory().limit_bytes.is_none();
        if len < MIN_KEPT_BYTES || tensor.dtype() == DType::BF16 || !is_free() {
            return Self::copy_of(&tensor, &host);
        }
        Ok(Self { dtype: tensor.dtype(), shape: tensor.shape().to_vec(), address, _owner: Box::new(tensor) })
    }

    pub fn vector(mut values: Vec<f32>) -> Self {
        let address = values.as_mut_ptr().expose_provenance();
        Self { dtype: DType::F32, shape: vec![values.len()], address, _owner: Box::new(values) }
    }

    /// Copies a tensor out of its budget. NumPy has no `bfloat16`, so that is widened.
    pub fn copy_of(tensor: &SharedTensor, host: &Device) -> Result<Self> {
        let (guard, is_widened) = (tensor.read(host)?, tensor.dtype() == DType::BF16);
        let bytes = guard.as_bytes()?;
        let len = bytes.len() << usize::from(is_widened);
        let mut words = Vec::<u64>::new();
        words
            .try_reserve_exact(len / 8 + 1)
            .map_err(|_| error!(DeviceFull, "there is no memory for an array of {}", text::size(len)))?;
        if is_widened {
            words.resize(len / 8 + 1, 0);
            let floats = bytemuck::cast_slice_mut::<_, f32>(&mut words).iter_mut();
            floats.zip(guard.as_slice::<bf16>()?).for_each(|(to, from)| *to = from.to_f32());
        } else {
            let ((whole, rest), mut last) = (bytes.as_chunks(), [0; 8]);
            last[..rest.len()].copy_from_slice(rest);
            words.extend(whole.iter().copied().map(u64::from_ne_bytes));
            words.push(u64::from_ne_bytes(last));
        }
        let (dtype, address) = (if is_widened { DType::F32 } else { tensor.dtype() }, words.as_mut_ptr());
        Ok(Self {
            dtype,
            shape: tensor.shape().to_vec(),
            address: address.expose_provenance(),
            _owner: Box::new(words),
        })
    }
}

#[pymethods]
impl Array {
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let kind = match self.dtype {
            DType::Bool => 'b',
            DType::I8 | DType::I16 | DType::I32 | DType::I64 => 'i',
            _ if self.dtype.is_float() => 'f',
            _ => 'u',
        };
        let interface = PyDict::new(py);
        interface.set_item(intern!(py, "version"), 3)?;
        interface.set_item(intern!(py, "typestr"), format!("={kind}{}", self.dtype.size()))?;
        interface.set_item(intern!(py, "shape"), PyTuple::new(py, &self.shape)?)?;
        interface.set_item(intern!(py, "data"), (self.address, false))?;
        Ok(interface)
    }
}
