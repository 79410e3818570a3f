//! Tensors of numbers or strings. A result of a GPU stays there until its data is asked for.

use std::sync::{Arc, Mutex};

use tenstow::{DType, Device, SharedTensor};

use super::lock;
use super::memory::Memory;
use super::memory_info::{HOST, MemoryInfo};
use super::types::{Element, TensorType, element_count};
use crate::status::{Result, Status, require};

pub struct Tensor {
    pub element: Element,
    pub shape: Vec<usize>,
    /// The shape as C reads it.
    pub sizes: Vec<i64>,
    pub info: MemoryInfo,
    data: Mutex<Data>,
}

enum Data {
    Numbers(Numbers),
    Strings(Vec<Vec<u8>>),
}

/// Where a tensor's numbers are. A run holds a clone while it reads them.
#[derive(Clone)]
pub enum Numbers {
    Host(Arc<Memory>),
    /// On a GPU, whose host this is.
    Gpu(Arc<SharedTensor>, Device),
}

/// The size of a tensor whose shape C gives.
pub fn byte_len(dtype: DType, sizes: &[i64]) -> Result<usize> {
    let bytes = element_count(sizes)?.checked_mul(dtype.size()).filter(|&bytes| bytes <= isize::MAX as usize);
    bytes.ok_or_else(|| Status::invalid(format_args!("the shape {sizes:?} has too many elements")))
}

/// A shape from C, whose sizes [`element_count`] has accepted.
pub fn shape_of(sizes: &[i64]) -> Vec<usize> {
    sizes.iter().map(|&size| size as usize).collect()
}

impl Tensor {
    fn new(element: Element, shape: Vec<usize>, info: MemoryInfo, data: Data) -> Self {
        Self { element, sizes: shape.iter().map(|&size| size as i64).collect(), shape, info, data: Mutex::new(data) }
    }

    pub fn on_host(dtype: DType, shape: Vec<usize>, info: MemoryInfo, memory: Memory) -> Self {
        Self::new(Element::Number(dtype), shape, info, Data::Numbers(Numbers::Host(Arc::new(memory))))
    }

    pub fn on_gpu(tensor: SharedTensor, info: MemoryInfo, host: Device) -> Self {
        let (element, shape) = (Element::Number(tensor.dtype()), tensor.shape().into());
        Self::new(element, shape, info, Data::Numbers(Numbers::Gpu(Arc::new(tensor), host)))
    }

    pub fn copy_of(dtype: DType, shape: Vec<usize>, bytes: &[u8]) -> Result<Self> {
        Ok(Self::on_host(dtype, shape, HOST, Memory::copy_of(bytes)?))
    }

    pub fn of_strings(shape: Vec<usize>, strings: Vec<Vec<u8>>) -> Self {
        Self::new(Element::String, shape, HOST, Data::Strings(strings))
    }

    pub fn tensor_type(&self) -> TensorType {
        TensorType { element: self.element.code(), sizes: self.sizes.clone(), axis_names: Vec::new(), has_rank: true }
    }

    /// Whether it has exactly one element.
    pub fn is_single(&self) -> bool {
        self.shape.iter().all(|&size| size == 1)
    }

    pub fn dtype(&self) -> Result<DType> {
        match self.element {
            Element::Number(dtype) => Ok(dtype),
            Element::String => Err(holds_strings()),
        }
    }

    pub fn numbers(&self) -> Result<Numbers> {
        match &*lock(&self.data) {
            Data::Numbers(numbers) => Ok(numbers.clone()),
            Data::Strings(_) => Err(holds_strings()),
        }
    }

    /// The numbers on the host, where they stay from now on, since C may change them there.
    pub fn memory(&self) -> Result<Arc<Memory>> {
        let mut data = lock(&self.data);
        let memory = Arc::new(match &mut *data {
            Data::Strings(_) => return Err(holds_strings()),
            Data::Numbers(Numbers::Host(memory)) => return Ok(Arc::clone(memory)),
            Data::Numbers(Numbers::Gpu(tensor, host)) => match Arc::get_mut(tensor) {
                Some(tensor) => Memory::taking(tensor, host)?,
                // A run is reading it.
                None => Memory::taking(&mut tensor.copy_to(&*host)?, host)?,
            },
        });
        *data = Data::Numbers(Numbers::Host(Arc::clone(&memory)));
        Ok(memory)
    }

    pub fn with_strings<T>(&self, work: impl FnOnce(&mut [Vec<u8>]) -> Result<T>) -> Result<T> {
        match &mut *lock(&self.data) {
            Data::Strings(strings) => work(strings),
            Data::Numbers(_) => Err(Status::invalid(format_args!("the tensor holds {}, not strings", self.element))),
        }
    }

    /// Gives the tensor the elements of `result`, which must have its type, and its shape unless both are single.
    pub fn assign(&self, result: &Self) -> Result {
        let Self { element, shape, .. } = result;
        require!(
            self.element == *element && (self.shape == *shape || self.is_single() && result.is_single()),
            "it is {element} {shape:?}, but its tensor is {} {:?}",
            self.element,
            self.shape
        );
        if self.element == Element::String {
            let strings = result.with_strings(|strings| Ok(strings.to_vec()))?;
            *lock(&self.data) = Data::Strings(strings);
            return Ok(());
        }
        match (self.numbers()?, result.numbers()?) {
            // C has no address of what is on a GPU, so it need not be the same memory.
            (Numbers::Gpu(..), numbers @ Numbers::Gpu(..)) if self.shape == *shape => {
                *lock(&self.data) = Data::Numbers(numbers)
            }
            _ => self.memory()?.overwrite(&*result.memory()?),
        }
        Ok(())
    }
}

fn holds_strings() -> Status {
    Status::invalid("the tensor holds strings, not numbers")
}
