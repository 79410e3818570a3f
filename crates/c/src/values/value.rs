//! `OrtValue`: a tensor, a sequence or a map. Its clones are the same value.

use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use ort_sys::{ONNXTensorElementDataType as Code, ONNXType};

use super::allocator::Allocator;
use super::lock;
use super::memory::Memory;
use super::memory_info::MemoryInfo;
use super::tensor::{Tensor, byte_len, shape_of};
use super::types::{Element, TensorType, Type, element_count};
use crate::abi::{Array, Object, Out, Unused};
use crate::status::{Result, Status, require};

#[derive(Clone)]
pub enum Value {
    Tensor(Arc<Tensor>),
    Collection(Arc<Mutex<Collection>>),
}

/// A sequence, or a map, whose two items are its keys and its values. An item is made when it is asked for.
#[derive(Clone)]
pub struct Collection {
    pub declared: Type,
    pub len: usize,
    pub item: Arc<dyn Fn(usize) -> Result<Value> + Send + Sync>,
}

impl Object for Value {
    type Handle = ort_sys::OrtValue;
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(Arc::new(tensor))
    }
}

impl From<Collection> for Value {
    fn from(collection: Collection) -> Self {
        Self::Collection(Arc::new(Mutex::new(collection)))
    }
}

/// Refuses memory that only a GPU can reach, of which Tenstow neither gives nor takes addresses.
pub fn require_host(info: &MemoryInfo, what: &str) -> Result {
    if info.is_on_gpu() { Err(Status::not_implemented(format_args!("{what} in a GPU's memory"))) } else { Ok(()) }
}

impl Value {
    /// A tensor of zeros or of empty strings.
    pub fn allocate(allocator: Allocator, sizes: Array<i64>, rank: usize, code: Code) -> Result<Self> {
        let (sizes, info) = (sizes.slice(rank, "sizes")?, allocator.memory_info()?.clone());
        require_host(&info, "allocating a tensor")?;
        let tensor = match Element::from_code(code)? {
            Element::Number(dtype) => {
                Tensor::on_host(dtype, shape_of(sizes), info, Memory::zeroed(allocator, byte_len(dtype, sizes)?)?)
            }
            Element::String => {
                let (count, mut strings) = (element_count(sizes)?, Vec::new());
                let no_memory = |_| Status::out_of_memory(count.saturating_mul(size_of::<Vec<u8>>()));
                strings.try_reserve_exact(count).map_err(no_memory)?;
                strings.resize(count, Vec::new());
                Tensor::of_strings(shape_of(sizes), strings)
            }
        };
        Ok(tensor.into())
    }

    /// A tensor over the caller's memory.
    pub fn borrow(
        info: &MemoryInfo,
        data: *mut c_void,
        len: usize,
        sizes: Array<i64>,
        rank: usize,
        code: Code,
    ) -> Result<Self> {
        Self::over(info, data, len, sizes.slice(rank, "sizes")?, code, |bytes| Memory::borrowing(data, bytes))
    }

    /// A tensor over the caller's memory, which `deleter` frees with the value.
    pub fn adopt(
        deleter: Allocator,
        data: *mut c_void,
        len: usize,
        sizes: Array<i64>,
        rank: usize,
        code: Code,
    ) -> Result<Self> {
        let memory = |bytes| Memory::owning(deleter.adopt(data), bytes);
        Self::over(deleter.memory_info()?, data, len, sizes.slice(rank, "sizes")?, code, memory)
    }

    fn over(
        info: &MemoryInfo,
        data: *mut c_void,
        len: usize,
        sizes: &[i64],
        code: Code,
        memory: impl FnOnce(usize) -> Memory,
    ) -> Result<Self> {
        require_host(info, "a tensor over the caller's data")?;
        let Element::Number(dtype) = Element::from_code(code)? else {
            return Err(Status::invalid("a tensor of strings cannot lie in the caller's memory"));
        };
        let bytes = byte_len(dtype, sizes)?;
        require!(bytes <= len, "{dtype} {sizes:?} takes {bytes} bytes, but the data has {len}");
        require!(bytes == 0 || !data.is_null(), "the tensor's data is null");
        Ok(Tensor::on_host(dtype, shape_of(sizes), info.clone(), memory(bytes)).into())
    }

    pub fn tensor(&self) -> Result<&Tensor> {
        match self {
            Self::Tensor(tensor) => Ok(tensor),
            Self::Collection(_) => Err(Status::invalid("the value is a sequence or a map, not a tensor")),
        }
    }

    /// Whether anything else holds the same value.
    pub fn is_shared(&self) -> bool {
        match self {
            Self::Tensor(tensor) => Arc::strong_count(tensor) > 1,
            Self::Collection(collection) => Arc::strong_count(collection) > 1,
        }
    }

    /// Gives the value the contents of `result`, unless they are the same value.
    pub fn assign(&self, result: &Self) -> Result {
        match (self, result) {
            (Self::Tensor(tensor), Self::Tensor(result)) if Arc::ptr_eq(tensor, result) => {}
            (Self::Tensor(tensor), _) => tensor.assign(result.tensor()?)?,
            (Self::Collection(collection), _) => {
                let contents = result.collection()?;
                *lock(collection) = contents;
            }
        }
        Ok(())
    }

    pub fn value_type(&self) -> Result<Type> {
        Ok(match self {
            Self::Tensor(tensor) => Type::Tensor(tensor.tensor_type()),
            Self::Collection(collection) => lock(collection).declared.clone(),
        })
    }

    pub fn kind(&self) -> Result<ONNXType> {
        self.value_type()?.kind()
    }

    pub fn is_tensor(&self) -> Result<bool> {
        Ok(matches!(self, Self::Tensor(_)))
    }

    pub fn tensor_type(&self) -> Result<TensorType> {
        Ok(self.tensor()?.tensor_type())
    }

    pub fn borrow_type(&self, element: Out<Code>, sizes: Out<*const i64>) -> Result<usize> {
        let tensor = self.tensor()?;
        element.set(tensor.element.code());
        sizes.set(&tensor.sizes[..]);
        Ok(tensor.sizes.len())
    }

    pub fn memory_info(&self) -> Result<&MemoryInfo> {
        Ok(&self.tensor()?.info)
    }

    pub fn byte_len(&self) -> Result<usize> {
        let tensor = self.tensor()?;
        match tensor.element {
            Element::Number(dtype) => byte_len(dtype, &tensor.sizes),
            Element::String => tensor.with_strings(|strings| Ok(strings.iter().map(Vec::len).sum())),
        }
    }

    pub fn data(&self) -> Result<*mut c_void> {
        let tensor = self.tensor()?;
        require_host(&tensor.info, "the address of a tensor")?;
        Ok(tensor.memory()?.start())
    }

    /// The address of one element.
    pub fn at(&self, index: Array<i64>, rank: usize) -> Result<*mut c_void> {
        let (tensor, index) = (self.tensor()?, index.slice(rank, "indices")?);
        let axes = index.iter().zip(&tensor.sizes);
        let is_inside = rank == tensor.sizes.len() && axes.clone().all(|(at, &size)| (0..size).contains(at));
        require!(is_inside, "{index:?} is no index in the shape {:?}", tensor.sizes);
        let position = axes.fold(0, |position, (at, size)| position * size + at);
        Ok(self.data()?.wrapping_byte_add(position as usize * tensor.dtype()?.size()))
    }

    fn collection(&self) -> Result<Collection> {
        match self {
            Self::Collection(collection) => Ok(lock(collection).clone()),
            Self::Tensor(_) => Err(Status::invalid("the value is a tensor, not a sequence or a map")),
        }
    }

    pub fn item_count(&self) -> Result<usize> {
        Ok(self.collection()?.len)
    }

    pub fn item(&self, index: i32, _allocator: Unused) -> Result<Self> {
        let Collection { len, item, .. } = self.collection()?;
        let position = usize::try_from(index).ok().filter(|&position| position < len);
        item(position.ok_or_else(|| Status::invalid(format_args!("index {index} is not among the {len} items")))?)
    }
}
