//! The caller's memory in which a run writes its outputs.

#![allow(unsafe_code)]

use pyo3::buffer::PyUntypedBuffer;
use pyo3::prelude::*;
use tenstow::{DType, Output, Result, SharedTensor};
use tenstow_core::{WithContext, ensure, text};

use crate::errors::InvalidInput;
use crate::inputs::{Feed, dtype_named};
use crate::tensor::Tensor;

enum Memory {
    Array(DType, PyUntypedBuffer),
    Tensor(Py<Tensor>),
}

struct BoundOutput {
    position: usize,
    name: String,
    shape: Vec<usize>,
    memory: Memory,
}

/// Outputs that share no memory with each other or with an input. The package sees to that.
#[derive(Default)]
pub struct BoundOutputs(Vec<BoundOutput>);

impl BoundOutputs {
    pub fn new(outputs: Vec<(usize, Feed<'_>)>) -> PyResult<Self> {
        let take = |(position, (name, dtype, shape, data)): (usize, Feed<'_>)| {
            let unfit =
                || InvalidInput::new_err(format!("output '{name}' needs contiguous memory that can be written"));
            let memory = match data.ok_or_else(unfit)?.cast_into::<Tensor>() {
                Ok(tensor) => Memory::Tensor(tensor.unbind()),
                Err(other) => {
                    let buffer = Some(PyUntypedBuffer::get(&other.into_inner())?);
                    let buffer = buffer.filter(|buffer| buffer.is_c_contiguous() && !buffer.readonly());
                    Memory::Array(dtype_named(&dtype)?, buffer.ok_or_else(unfit)?)
                }
            };
            Ok(BoundOutput { position, name, shape, memory })
        };
        outputs.into_iter().map(take).collect::<PyResult<_>>().map(Self)
    }

    /// Calls `run` with the outputs and their positions. It must [`complete`](Self::complete) them.
    pub fn lend<T>(&self, run: impl FnOnce(&mut [(usize, Output<'_>)]) -> Result<T>) -> Result<T> {
        let alias = |output: &BoundOutput| match &output.memory {
            // SAFETY: the tensor is held beyond the run, which waits for its kernels, as `complete` does for its copies.
            Memory::Tensor(tensor) => unsafe { tensor.get().alias() }.map(Some),
            Memory::Array(..) => Ok(None),
        };
        let mut aliases = self.0.iter().map(alias).collect::<Result<Vec<_>>>()?;
        let mut outputs = Vec::with_capacity(aliases.len());
        for (BoundOutput { position, name, shape, memory }, alias) in self.0.iter().zip(&mut aliases) {
            let output = match memory {
                Memory::Tensor(tensor) => Output::at(tensor.get().home(), alias.as_mut().expect("it has an alias")),
                Memory::Array(dtype, buffer) => {
                    let bytes = match buffer.len_bytes() {
                        0 => &mut [],
                        // SAFETY: the buffer is contiguous, writable and held, and is no other part of this run. The
                        // package documents that no thread may use it meanwhile.
                        len => unsafe { std::slice::from_raw_parts_mut(buffer.buf_ptr().cast(), len) },
                    };
                    Output::from_bytes(*dtype, bytes, shape).context(|| format!("output '{name}'"))?
                }
            };
            outputs.push((*position, output));
        }
        // A copy into an alias may still be queued.
        run(&mut outputs).inspect_err(|_| {
            for output in &self.0 {
                if let Memory::Tensor(tensor) = &output.memory {
                    let _ = tensor.get().home().synchronize();
                }
            }
        })
    }

    /// Sees that each tensor holds its part of a run's `results`. A run gives an output memory of its own if that has
    /// another size, or if it is written before a size that depends on data is known.
    pub fn complete(&self, results: &[SharedTensor]) -> Result<()> {
        for BoundOutput { position, name, shape, memory } in &self.0 {
            let (Memory::Tensor(tensor), result) = (memory, &results[*position]) else { continue };
            ensure!(
                result.shape() == shape,
                InvalidInput,
                "output '{name}' has shape {}, but its memory has {}",
                text::shape(result.shape()),
                text::shape(shape)
            );
            tensor.get().overwrite(result).context(|| format!("output '{name}'"))?;
        }
        Ok(())
    }
}
