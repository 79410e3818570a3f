//! What Python gives a run, borrowed where it lies.

#![allow(unsafe_code)]

use std::sync::{OnceLock, RwLockReadGuard};

use pyo3::buffer::PyUntypedBuffer;
use pyo3::prelude::*;
use tenstow::{DType, Input, Result, SharedTensor};
use tenstow_core::WithContext;

use crate::errors::InvalidInput;
use crate::tensor::Tensor;

/// A name, the name of a type, a shape, and a flat array, a `Tensor` or nothing.
pub type Feed<'py> = (String, String, Vec<usize>, Option<Bound<'py, PyAny>>);

/// Every element type, the commonest first.
pub const DTYPES: [DType; 13] = {
    use DType::*;
    [F32, I64, I32, Bool, F16, BF16, F64, I8, I16, U8, U16, U32, U64]
};

pub fn dtype_named(name: &str) -> PyResult<DType> {
    let found = DTYPES.into_iter().find(|dtype| dtype.to_string() == name);
    found.ok_or_else(|| InvalidInput::new_err(format!("a tensor cannot hold {name}")))
}

/// The memory of a contiguous array, which cannot be freed or moved while this lives.
pub struct Borrowed(PyUntypedBuffer);

impl Borrowed {
    pub fn new(array: &Bound<'_, PyAny>) -> PyResult<Self> {
        let buffer = PyUntypedBuffer::get(array)?;
        buffer.is_c_contiguous().then_some(Self(buffer)).ok_or_else(|| InvalidInput::new_err("the array has gaps"))
    }

    pub fn bytes(&self) -> &[u8] {
        match self.0.len_bytes() {
            0 => &[],
            // SAFETY: the buffer is contiguous and held. The package documents that no thread may change an input during a run.
            len => unsafe { std::slice::from_raw_parts(self.0.buf_ptr().cast(), len) },
        }
    }
}

enum Data {
    /// The cell holds a copy of booleans that are not all 0 or 1.
    Array(DType, Borrowed, OnceLock<Vec<u8>>),
    Tensor(Py<Tensor>),
    None,
}

impl Data {
    fn hold(&self) -> Option<RwLockReadGuard<'_, SharedTensor>> {
        if let Self::Tensor(tensor) = self { Some(tensor.get().hold()) } else { None }
    }
}

pub struct Inputs(Vec<(String, Vec<usize>, Data)>);

impl Inputs {
    pub fn new(feeds: Vec<Feed<'_>>) -> PyResult<Self> {
        let take = |(name, dtype, shape, data): Feed<'_>| {
            let data = match data.map(Bound::cast_into::<Tensor>) {
                None => Data::None,
                Some(Ok(tensor)) => Data::Tensor(tensor.unbind()),
                Some(Err(other)) => {
                    Data::Array(dtype_named(&dtype)?, Borrowed::new(&other.into_inner())?, OnceLock::new())
                }
            };
            Ok((name, shape, data))
        };
        feeds.into_iter().map(take).collect::<PyResult<_>>().map(Self)
    }

    pub fn lend<T>(&self, work: impl FnOnce(&[(&str, Input<'_>)]) -> Result<T>) -> Result<T> {
        let held: Vec<_> = self.0.iter().map(|(.., data)| data.hold()).collect();
        let mut inputs = Vec::with_capacity(held.len());
        for ((name, shape, data), held) in self.0.iter().zip(&held) {
            let input = match (data, held) {
                (Data::Array(dtype, array, copy), _) => match Input::from_bytes(*dtype, array.bytes(), shape) {
                    // Pillow's one-bit images have 255 for true.
                    Err(_) if *dtype == DType::Bool => {
                        let truths = || array.bytes().iter().map(|&byte| byte.min(1)).collect();
                        Input::from_bytes(*dtype, copy.get_or_init(truths), shape)
                    }
                    input => input,
                },
                (Data::Tensor(tensor), Some(held)) => tensor.get().as_input(held),
                _ => Ok(Input::placeholder(shape)),
            };
            inputs.push((&name[..], input.context(|| format!("input '{name}'"))?));
        }
        work(&inputs)
    }
}
