//! Element types, shapes, and the types of values.

use std::ffi::{CStr, CString, c_char};
use std::fmt;

use ort_sys::ONNXTensorElementDataType::{self as Code, *};
use ort_sys::ONNXType;
use tenstow::DType;

use crate::abi::{Array, Buffer, Object, Out};
use crate::status::{Result, Status, require};

const NUMBERS: [(DType, Code); 13] = [
    (DType::F16, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16),
    (DType::BF16, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16),
    (DType::F32, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT),
    (DType::F64, ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE),
    (DType::I8, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8),
    (DType::I16, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16),
    (DType::I32, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32),
    (DType::I64, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64),
    (DType::U8, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8),
    (DType::U16, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16),
    (DType::U32, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32),
    (DType::U64, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64),
    (DType::Bool, ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL),
];

/// What a tensor can hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Element {
    Number(DType),
    String,
}

impl Element {
    pub fn from_code(code: Code) -> Result<Self> {
        require!(code != ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED, "the element type is undefined");
        let number = NUMBERS.iter().find(|(_, known)| *known == code).map(|&(dtype, _)| Self::Number(dtype));
        let element = number.or((code == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING).then_some(Self::String));
        element.ok_or_else(|| Status::not_implemented(format_args!("a tensor of {code:?}")))
    }

    pub fn code(self) -> Code {
        let Self::Number(dtype) = self else { return ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING };
        let found = NUMBERS.iter().find(|(known, _)| *known == dtype);
        found.map_or(ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED, |&(_, code)| code)
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(dtype) => dtype.fmt(f),
            Self::String => f.write_str("string"),
        }
    }
}

#[derive(Clone)]
pub struct TensorType {
    pub element: Code,
    /// The size of each axis, or -1 where it is dynamic.
    pub sizes: Vec<i64>,
    /// The names of the first axes. The others have none.
    pub axis_names: Vec<CString>,
    pub has_rank: bool,
}

impl Object for TensorType {
    type Handle = ort_sys::OrtTensorTypeAndShapeInfo;
}

impl TensorType {
    pub fn without_rank(element: Code) -> Self {
        Self { element, sizes: Vec::new(), axis_names: Vec::new(), has_rank: false }
    }

    pub fn create() -> Result<Self> {
        Ok(Self::without_rank(ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED))
    }

    pub fn set_element(&mut self, element: Code) -> Result {
        self.element = element;
        Ok(())
    }

    pub fn set_sizes(&mut self, sizes: Array<i64>, rank: usize) -> Result {
        let sizes = sizes.slice(rank, "sizes")?;
        require!(sizes.iter().all(|&size| size >= -1), "the shape {sizes:?} has a size below -1");
        (self.sizes, self.has_rank) = (sizes.into(), true);
        Ok(())
    }

    pub fn set_axis_names(&mut self, names: Buffer<*const c_char>, len: usize) -> Result {
        self.axis_names = names.read::<&CStr>(len, "names")?.into_iter().map(CString::from).collect();
        self.sizes.resize(self.sizes.len().max(len), -1);
        self.has_rank = true;
        Ok(())
    }

    pub fn get_sizes(&self, sizes: Buffer<i64>, len: usize) -> Result {
        sizes.write(len, "sizes", self.sizes.iter().copied())
    }

    pub fn get_axis_names(&self, names: Buffer<*const c_char>, len: usize) -> Result {
        let name = |axis| self.axis_names.get(axis).map_or(c"", CString::as_c_str);
        names.write(len, "names", (0..self.sizes.len()).map(name))
    }

    /// The number of elements, or -1 as a `size_t` if an axis is dynamic.
    pub fn count(&self) -> Result<usize> {
        if self.sizes.contains(&-1) {
            return Ok(usize::MAX);
        }
        element_count(&self.sizes)
    }
}

/// The number of elements in a shape that C gives.
pub fn element_count(sizes: &[i64]) -> Result<usize> {
    require!(sizes.iter().all(|&size| size >= 0), "the shape {sizes:?} has a negative size");
    let count = sizes.iter().try_fold(1i64, |count, &size| count.checked_mul(size));
    let count = count.or(sizes.contains(&0).then_some(0)).and_then(|count| count.try_into().ok());
    count.ok_or_else(|| Status::invalid(format_args!("the shape {sizes:?} has too many elements")))
}

#[derive(Clone)]
pub struct MapType {
    pub key: Code,
    pub value: Box<Type>,
}

impl Object for MapType {
    type Handle = ort_sys::OrtMapTypeInfo;
}

#[derive(Clone)]
pub struct SequenceType {
    pub item: Box<Type>,
}

impl Object for SequenceType {
    type Handle = ort_sys::OrtSequenceTypeInfo;
}

#[derive(Clone)]
pub enum Type {
    Tensor(TensorType),
    Map(MapType),
    Sequence(SequenceType),
}

impl Object for Type {
    type Handle = ort_sys::OrtTypeInfo;
}

impl Type {
    pub fn kind(&self) -> Result<ONNXType> {
        Ok(match self {
            Self::Tensor(_) => ONNXType::ONNX_TYPE_TENSOR,
            Self::Map(_) => ONNXType::ONNX_TYPE_MAP,
            Self::Sequence(_) => ONNXType::ONNX_TYPE_SEQUENCE,
        })
    }

    pub fn as_tensor(&self) -> Result<Option<&TensorType>> {
        Ok(if let Self::Tensor(tensor) = self { Some(tensor) } else { None })
    }

    pub fn as_map(&self) -> Result<Option<&MapType>> {
        Ok(if let Self::Map(map) = self { Some(map) } else { None })
    }

    pub fn as_sequence(&self) -> Result<Option<&SequenceType>> {
        Ok(if let Self::Sequence(sequence) = self { Some(sequence) } else { None })
    }

    /// Models keep no denotations, so it is always empty.
    pub fn denotation(&self, text: Out<*const c_char>) -> Result<usize> {
        text.set(c"");
        Ok(0)
    }
}
