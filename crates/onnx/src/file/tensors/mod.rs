//! Tensors as ONNX stores them: raw, in typed fields, or in other files.

mod list;
mod small;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use prost::Message;
use tenstow_compiler::{Builder, SubByte, Tensor};
use tenstow_core::{DType, Error, FileRange, Identity, Result, Scalar, Source, bail, byte_size, ensure, error, text};

use self::list::List;
pub(crate) use self::small::{Float8, SmallType};
use super::external::{DataFile, ExternalFiles};
use super::proto::{self, Attribute, Listed, Run};
use super::strings::{STRING, StringTable};

/// ONNX's names of its element types, in lower case and by their `TensorProto.DataType` codes.
const TYPE_NAMES: &str = "undefined float uint8 int8 uint16 int16 int32 int64 string bool float16 double uint32 uint64 \
                          complex64 complex128 bfloat16 float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz uint4 \
                          int4 float4e2m1 float8e8m0 uint2 int2 float6e2m3 float6e3m2";

/// The `TensorProto.DataType` code of `int64`.
pub(crate) const INT64: i64 = 7;
/// The `TensorProto.DataType` code of `bool`.
pub(crate) const BOOL: i64 = 9;

/// The `TensorProto.DataType` code that has this name, in either case.
pub(crate) fn code_of(name: &str) -> Option<i64> {
    TYPE_NAMES.split(' ').position(|known| known.eq_ignore_ascii_case(name)).map(|code| code as i64)
}

/// The element type that ONNX's `TensorProto.DataType` `code` stands for.
pub(crate) fn dtype_of(code: i64) -> Result<DType> {
    SmallType::of(code).map_or(Ok(()), |kind| Err(only_inside(kind)))?;
    Ok(match code {
        1 => DType::F32,
        2 => DType::U8,
        3 => DType::I8,
        4 => DType::U16,
        5 => DType::I16,
        6 => DType::I32,
        INT64 => DType::I64,
        BOOL => DType::Bool,
        10 => DType::F16,
        11 => DType::F64,
        12 => DType::U32,
        13 => DType::U64,
        16 => DType::BF16,
        0 => bail!(InvalidModel, "its element type is not given"),
        _ => match usize::try_from(code).ok().and_then(|code| TYPE_NAMES.split(' ').nth(code)) {
            Some(name) => bail!(Unsupported, "{name} tensors are not supported"),
            None => bail!(Unsupported, "its element type has the code {code}, which is damaged or from a newer ONNX"),
        },
    })
}

/// The type in which the graph holds elements of the type `code`.
pub(crate) fn held_type_of(code: i64) -> Result<DType> {
    SmallType::of(code).map_or_else(|| dtype_of(code), |kind| Ok(kind.held_as()))
}

/// The refusal of a small type where only a [`DType`] will do.
pub(crate) fn only_inside(kind: SmallType) -> Error {
    error!(Unsupported, "{kind} is supported only for dense weights and between the nodes of one graph")
}

/// Converts a stored tensor's `dims` to a shape, and refuses negative sizes.
pub(crate) fn shape_of(dims: &[i64]) -> Result<Vec<usize>> {
    let shape: Option<Vec<usize>> = dims.iter().map(|&size| size.try_into().ok()).collect();
    shape.ok_or_else(|| error!(InvalidModel, "its shape {} is negative", text::shape(dims)))
}

/// Where a model's own bytes are.
pub(super) enum Home {
    Memory(Bytes),
    /// A file, and the address at which it was last mapped for parsing.
    File {
        file: DataFile,
        mapped_at: usize,
    },
}

impl Home {
    fn path(&self) -> Option<&Path> {
        if let Self::File { file, .. } = self { Some(&file.file.1) } else { None }
    }
}

/// A part of a model that is in memory.
struct InMemory(Bytes);

impl Source for InMemory {
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.0.read(offset, bytes)
    }

    fn identify(&self, identity: &mut Identity) {
        identity.add(("memory", self.0.as_ptr()));
    }
}

/// The files that a model came from, in which its tensors' bytes are found.
pub(crate) struct Origin {
    pub(super) home: Home,
    external: ExternalFiles,
    /// The constants made so far, so that tensors which share their bytes become one constant.
    constants: HashMap<ConstantKey, Tensor>,
    pub strings: StringTable,
}

/// The address, the type, the bits of a sub-byte type, and the shape of a constant.
type ConstantKey = (Address, DType, Option<usize>, Vec<usize>);

/// The identity of a tensor's bytes: two tensors with equal addresses have the same data.
#[derive(PartialEq, Eq, Hash)]
struct Address {
    /// The address in memory of the open file or the buffer that holds the bytes.
    owner: usize,
    offset: u64,
}

/// A source that has been checked to hold all the elements of a tensor.
pub(super) struct Located {
    pub dtype: DType,
    /// The true type of elements that are packed several to a byte.
    sub_byte: Option<SubByte>,
    pub shape: Vec<usize>,
    pub source: Arc<dyn Source>,
    address: Address,
}

impl Origin {
    pub(super) fn new(home: Home) -> Self {
        Self { home, external: ExternalFiles::default(), constants: HashMap::new(), strings: StringTable::default() }
    }

    /// The path of the model's file, if it came from one.
    pub fn path(&self) -> Option<&Path> {
        self.home.path()
    }

    /// Refuses a model of which a file has been written since it was opened.
    pub(super) fn require_unchanged(&self) -> Result<()> {
        let own = if let Home::File { file, .. } = &self.home { Some(file) } else { None };
        own.into_iter().chain(self.external.opened()).try_for_each(DataFile::require_unchanged)
    }

    /// Forgets the constants of a graph that is finished.
    pub fn forget_constants(&mut self) {
        self.constants = HashMap::new();
    }

    /// Adds `tensor` to the graph as a constant, without reading it. Tensors that share their bytes become one
    /// constant.
    pub fn constant(&mut self, graph: &mut Builder<'_>, tensor: &proto::Stored) -> Result<Tensor> {
        if tensor.data_type == STRING {
            return self.strings.constant(graph, &shape_of(&tensor.dims)?, &tensor.string_data);
        }
        self.locate(tensor).and_then(|located| self.add(graph, located))
    }

    /// Adds the `floats` of `attribute` as a vector if `dtype` is `float32`, and its `ints` if that is `int64`.
    pub fn vector(&mut self, graph: &mut Builder<'_>, attribute: &Listed<Attribute>, dtype: DType) -> Result<Tensor> {
        let (tag, decoded) = match dtype {
            DType::F32 => (Attribute::FLOATS, attribute.floats.len()),
            _ => (Attribute::INTS, attribute.ints.len()),
        };
        let runs: Vec<_> = attribute.runs_of(tag).collect();
        let len = decoded + runs.iter().map(|run| run.count).sum::<usize>();
        let (address, _, source) = self.list(dtype, &runs);
        match dtype {
            _ if decoded == 0 => self.add(graph, Located { dtype, sub_byte: None, shape: vec![len], source, address }),
            DType::F32 => graph.literal(dtype, &[len], attribute.all_floats().map(|x| Scalar::Float(x.into()))),
            _ => graph.literal(dtype, &[len], attribute.all_ints().map(Scalar::from)),
        }
    }

    fn add(&mut self, graph: &mut Builder<'_>, located: Located) -> Result<Tensor> {
        let Located { dtype, sub_byte, shape, source, address } = located;
        Ok(match self.constants.entry((address, dtype, sub_byte.map(|kind| kind.bits), shape.clone())) {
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
    pub fn read(&mut self, tensor: &proto::Stored) -> Result<NamedTensor> {
        let (dtype, Located { shape, source, .. }) = (dtype_of(tensor.data_type.into())?, self.locate(tensor)?);
        let mut bytes = vec![0; byte_size(dtype, &shape)?];
        source.read(0, &mut bytes)?;
        Ok(NamedTensor { name: tensor.name.clone(), dtype, shape, bytes })
    }

    /// Finds the bytes of `tensor`, and checks that there are as many as its type and shape need.
    pub(super) fn locate(&mut self, tensor: &proto::Stored) -> Result<Located> {
        let (dtype, shape) = (held_type_of(tensor.data_type.into())?, shape_of(&tensor.dims)?);
        let (sub_byte, raw) = (SmallType::of(tensor.data_type.into()).and_then(SmallType::sub_byte), &tensor.raw_data);
        let wanted = byte_size(dtype, &shape)?.div_ceil(sub_byte.map_or(1, SubByte::per_byte));
        let runs: Vec<_> = tensor.runs_of(typed_field(dtype)).collect();
        let (address, found, source) = if tensor.data_location == 1 {
            let (range, len) = self.external.locate(self.home.path(), tensor, wanted)?;
            in_file(range, len)
        } else if runs.is_empty() || raw.len() >= wanted.max(1) {
            self.bytes(raw)
        } else {
            self.list(dtype, &runs)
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

    /// Finds a part of the model's own bytes.
    fn bytes(&self, bytes: &Bytes) -> Found {
        match &self.home {
            _ if bytes.is_empty() => (Address { owner: 0, offset: 0 }, 0, Arc::new([])),
            Home::File { file, mapped_at } => {
                let start = (bytes.as_ptr().addr() - mapped_at) as u64;
                in_file(FileRange { file: Arc::clone(&file.file), start }, bytes.len())
            }
            Home::Memory(_) => {
                (Address { owner: bytes.as_ptr().addr(), offset: 0 }, bytes.len(), Arc::new(InMemory(bytes.clone())))
            }
        }
    }

    /// Finds the elements of type `dtype` that `runs` list.
    fn list(&self, dtype: DType, runs: &[&Run]) -> Found {
        match runs {
            [] => self.bytes(&Bytes::new()),
            [only] if only.encoding.width().is_some() && !only.has_keys => self.bytes(&only.bytes),
            [first, ..] => {
                let list = List::new(dtype, runs.iter().map(|&run| (run, self.bytes(&run.bytes).2)));
                let len = runs.iter().map(|run| run.count * dtype.size()).sum();
                (self.bytes(&first.bytes).0, len, Arc::new(list))
            }
        }
    }
}

/// The address of a tensor's dense bytes, their number, and their source.
type Found = (Address, usize, Arc<dyn Source>);

fn in_file(range: FileRange, len: usize) -> Found {
    (Address { owner: Arc::as_ptr(&range.file).addr(), offset: range.start }, len, Arc::new(range))
}

/// The field that lists the elements of a tensor that has no raw data.
fn typed_field(dtype: DType) -> u32 {
    match dtype {
        DType::F32 => proto::Tensor::FLOAT_DATA,
        DType::F64 => proto::Tensor::DOUBLE_DATA,
        DType::I64 => proto::Tensor::INT64_DATA,
        DType::U32 | DType::U64 => proto::Tensor::UINT64_DATA,
        _ => proto::Tensor::INT32_DATA,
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
        proto::Stored::decode(encoded).map_err(|cause| error!(InvalidInput, "expected an ONNX tensor: {cause}"))?;
    Origin::new(Home::Memory(Bytes::new())).read(&tensor)
}
