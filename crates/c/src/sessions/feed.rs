//! From a value to a run's input. ONNX Runtime checks less than Tenstow does, and programs rely on that.

use std::sync::Arc;

use tenstow::{DType, Encoding, Input, TensorInfo};

use crate::status::Result;
use crate::values::encoding::StringPositions;
use crate::values::memory::Memory;
use crate::values::tensor::Numbers;
use crate::values::value::Value;

/// What a run reads of one input.
pub struct Feed<'a> {
    shape: &'a [usize],
    elements: Elements,
}

enum Elements {
    Numbers(DType, Numbers),
    Positions(Vec<i64>),
}

impl<'a> Feed<'a> {
    pub fn new(value: &'a Value, declared: &TensorInfo, strings: &StringPositions) -> Result<Self> {
        let tensor = value.tensor()?;
        // A scalar may be given with any rank.
        let is_scalar = declared.has_rank && declared.shape.is_empty() && tensor.is_single();
        let elements = if declared.encoding == Some(Encoding::Strings) {
            Elements::Positions(strings.encode(tensor)?)
        } else {
            let dtype = tensor.dtype()?;
            let numbers = match if is_scalar { Numbers::Host(tensor.memory()?) } else { tensor.numbers()? } {
                Numbers::Host(memory) => Numbers::Host(valid(memory, dtype)?),
                on_gpu => on_gpu,
            };
            Elements::Numbers(dtype, numbers)
        };
        Ok(Self { shape: if is_scalar { &[] } else { &tensor.shape }, elements })
    }

    pub fn input(&self) -> Result<Input<'_>> {
        Ok(match &self.elements {
            Elements::Numbers(dtype, Numbers::Host(memory)) => Input::from_bytes(*dtype, memory.bytes(), self.shape)?,
            Elements::Numbers(_, Numbers::Gpu(tensor, _)) => Input::from(&**tensor),
            Elements::Positions(positions) => Input::from_slice(positions, self.shape),
        })
    }

    pub fn memory(&self) -> Option<&Memory> {
        if let Elements::Numbers(_, Numbers::Host(memory)) = &self.elements { Some(memory) } else { None }
    }
}

/// `memory`, or a copy if Rust could not take it as `dtype`: it is not aligned, or has other truths than 1.
fn valid(memory: Arc<Memory>, dtype: DType) -> Result<Arc<Memory>> {
    let bytes = memory.bytes();
    Ok(if dtype == DType::Bool && bytes.iter().any(|&byte| byte > 1) {
        Arc::new(Memory::copy_of(&bytes.iter().map(|&byte| byte.min(1)).collect::<Vec<_>>())?)
    } else if memory.is_aligned_for(dtype) {
        memory
    } else {
        Arc::new(Memory::copy_of(bytes)?)
    })
}
