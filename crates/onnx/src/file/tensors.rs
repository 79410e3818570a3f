//! Tensors as ONNX stores them: raw, in typed fields, or in other files.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::Path;
use std::sync::Arc;

use prost::Message;
use tenstow_compiler::{Builder, SubByte, Tensor};
use tenstow_core::{DType, Error, FileRange, Result, Scalar, Source, bail, byte_size, ensure, error, text};

use super::external::{ExternalFiles, OpenFile};
use super::proto;

/// The element type that ONNX's `TensorProto.DataType` `code` stands for.
pub(crate) fn dtype_of(code: i64) -> Result<DType> {
    sub_byte_of(code).map_or(Ok(()), |kind| Err(only_inside(kind)))?;
    Ok(match code {
        1 => DType::F32,
        2 => DType::U8,
        3 => DType::I8,
        4 => DType::U16,
        5 => DType::I16,
        6 => DType::I32,
        7 => DType::I64,
        9 => DType::Bool,
        10 => DType::F16,
        11 => DType::F64,
        12 => DType::U32,
        13 => DType::U64,
        16 => DType::BF16,
        8 => bail!(Unsupported, "string tensors are not supported"),
        14 | 15 => bail!(Unsupported, "complex tensors are not supported"),
        _ => bail!(Unsupported, "ONNX element type {code} is not supported"),
    })
}

/// The integer type of fewer bits than a byte that ONNX's `TensorProto.DataType` `code` stands for, if any.
pub(crate) fn sub_byte_of(code: i64) -> Option<SubByte> {
    let (dtype, bits) = match code {
        21 => (DType::U8, 4),
        22 => (DType::I8, 4),
        25 => (DType::U8, 2),
        26 => (DType::I8, 2),
        _ => return None,
    };
    Some(SubByte { dtype, bits })
}

/// The type in which the graph holds elements of the type `code`.
pub(crate) fn held_type_of(code: i64) -> Result<DType> {
    sub_byte_of(code).map_or_else(|| dtype_of(code), |kind| Ok(kind.dtype))
}

/// The refusal of a sub-byte tensor where only whole bytes will do.
pub(crate) fn only_inside(kind: SubByte) -> Error {
    error!(Unsupported, "{kind} is supported only for dense weights and between the nodes of one graph")
}

/// Converts a stored tensor's `dims` to a shape, and refuses negative sizes.
pub(crate) fn shape_of(dims: &[i64]) -> Result<Vec<usize>> {
    let shape: Option<Vec<usize>> = dims.iter().map(|&size| size.try_into().ok()).collect();
    shape.ok_or_else(|| error!(InvalidModel, "its shape {} is negative", text::shape(dims)))
}

/// The files that a model came from, in which its tensors' bytes are found. The default is for a model in memory.
#[derive(Default)]
pub(crate) struct Origin {
    /// The model's file, and the address at which it was mapped for parsing.
    file: Option<(OpenFile, usize)>,
    external: ExternalFiles,
    /// The constants made so far, so that tensors which share their bytes become one constant.
    constants: HashMap<(Address, i32, Vec<usize>), Tensor>,
}

/// The identity of a tensor's bytes: two tensors with equal addresses have the same data.
#[derive(PartialEq, Eq, Hash)]
struct Address {
    /// The address in memory of the open file, the message or the buffer that holds the bytes.
    owner: usize,
    offset: u64,
}

/// A source that has been checked to hold all the elements of a tensor.
struct Located {
    dtype: DType,
    /// The true type of elements that are packed several to a byte.
    sub_byte: Option<SubByte>,
    shape: Vec<usize>,
    source: Arc<dyn Source>,
    address: Address,
}

impl Origin {
    /// The origin of a model that was parsed from `file`, while that was mapped at the address `mapped_at`.
    pub fn file(file: OpenFile, mapped_at: usize) -> Self {
        Self { file: Some((file, mapped_at)), ..Self::default() }
    }

    /// The path of the model's file, if it came from one.
    pub fn path(&self) -> Option<&Path> {
        self.file.as_ref().map(|(file, _)| file.1.as_path())
    }

    /// Adds `tensor` to the graph as a constant, without reading it. Tensors that share their bytes become one
    /// constant.
    pub fn constant(&mut self, graph: &mut Builder<'_>, tensor: &proto::Tensor) -> Result<Tensor> {
        let Located { dtype, sub_byte, shape, source, address } = self.locate(tensor)?;
        Ok(match self.constants.entry((address, tensor.data_type, shape.clone())) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => {
                let constant = match sub_byte {
                    Some(kind) => graph.sub_byte_constant(kind, &shape, source),
                    None => graph.constant(dtype, &shape, source),
                };
                new.insert(constant?).clone()
            }
        })
    }

    /// Reads all of `tensor` into memory.
    pub fn read(&mut self, tensor: &proto::Tensor) -> Result<NamedTensor> {
        let (dtype, Located { shape, source, .. }) = (dtype_of(tensor.data_type.into())?, self.locate(tensor)?);
        let mut bytes = vec![0; byte_size(dtype, &shape)?];
        source.read(0, &mut bytes)?;
        Ok(NamedTensor { name: tensor.name.clone(), dtype, shape, bytes })
    }

    /// Finds the bytes of `tensor`, and checks that there are as many as its type and shape need.
    fn locate(&mut self, tensor: &proto::Tensor) -> Result<Located> {
        let (dtype, shape) = (held_type_of(tensor.data_type.into())?, shape_of(&tensor.dims)?);
        let (sub_byte, raw) = (sub_byte_of(tensor.data_type.into()), &tensor.raw_data);
        let wanted = byte_size(dtype, &shape)?.div_ceil(sub_byte.map_or(1, SubByte::per_byte));
        let in_file = |(range, len): (FileRange, usize)| {
            let address = Address { owner: Arc::as_ptr(&range.file).addr(), offset: range.start };
            (address, len, Arc::new(range) as Arc<dyn Source>)
        };
        let (address, found, source) = match &self.file {
            model if tensor.data_location == 1 => {
                in_file(self.external.locate(model.as_ref().map(|(file, _)| file.1.as_path()), tensor, wanted)?)
            }
            _ if raw.len() < wanted || raw.is_empty() => {
                let bytes = typed_bytes(tensor, dtype);
                let found = if bytes.is_empty() { raw.len() } else { bytes.len() };
                (Address { owner: std::ptr::from_ref(tensor).addr(), offset: 0 }, found, Arc::new(bytes) as _)
            }
            Some((file, mapped_at)) => in_file((
                FileRange { file: Arc::clone(file), start: (raw.as_ptr().addr() - mapped_at) as u64 },
                raw.len(),
            )),
            None => (Address { owner: raw.as_ptr().addr(), offset: 0 }, raw.len(), Arc::new(raw.clone()) as _),
        };
        ensure!(
            found == wanted,
            InvalidModel,
            "{} {} takes {wanted} bytes, but it has {found}",
            sub_byte.map_or_else(|| dtype.to_string(), |kind| kind.to_string()),
            text::shape(&shape)
        );
        Ok(Located { dtype, sub_byte, shape, source, address })
    }
}

/// The dense bytes of a tensor whose elements are in a typed field, such as `int32_data`.
fn typed_bytes(tensor: &proto::Tensor, dtype: DType) -> Vec<u8> {
    let narrowed = |values: &mut dyn Iterator<Item = i128>| {
        // Half floats are stored as their bits.
        let dtype = if dtype.is_float() { DType::U16 } else { dtype };
        let mut bytes = Vec::new();
        values.for_each(|value| Scalar::Int(value).write(dtype, &mut bytes));
        bytes
    };
    match dtype {
        // The first packed run of floats has been decoded as raw bytes.
        DType::F32 => [&tensor.raw_data, bytemuck::cast_slice(&tensor.float_data)].concat(),
        DType::F64 => [&tensor.raw_data, bytemuck::cast_slice(&tensor.double_data)].concat(),
        DType::I64 => bytemuck::cast_slice(&tensor.int64_data).to_vec(),
        DType::U32 | DType::U64 => narrowed(&mut tensor.uint64_data.iter().map(|&value| value.into())),
        _ => narrowed(&mut tensor.int32_data.iter().map(|&value| value.into())),
    }
}

/// The contents of a `.pb` file of ONNX's test data.
pub struct NamedTensor {
    /// The tensor's name, which may be empty.
    pub name: String,
    /// The type of the tensor's elements.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Vec<usize>,
    /// The tensor's elements, dense and little-endian.
    pub bytes: Vec<u8>,
}

/// Decodes one serialised `TensorProto`.
pub fn decode_tensor(encoded: &[u8]) -> Result<NamedTensor> {
    let tensor =
        proto::Tensor::decode(encoded).map_err(|cause| error!(InvalidInput, "expected an ONNX tensor: {cause}"))?;
    Origin::default().read(&tensor)
}
