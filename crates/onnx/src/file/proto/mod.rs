//! The parts of ONNX's protobuf schema that the importer reads. Other fields are skipped.

#![allow(missing_docs)]

mod lists;

use bytes::Bytes;
pub(crate) use lists::Run;
pub use lists::{Encoding, HasLists, Listed};
use prost::Message;

/// Text that is only shown to people. It should be UTF-8, but a model runs just as well if it is not.
type Prose = Bytes;

#[derive(Clone, PartialEq, Message)]
pub struct Model {
    #[prost(int64, tag = "1")]
    pub ir_version: i64,
    #[prost(bytes = "bytes", tag = "2")]
    pub producer_name: Prose,
    #[prost(bytes = "bytes", tag = "3")]
    pub producer_version: Prose,
    #[prost(bytes = "bytes", tag = "4")]
    pub domain: Prose,
    #[prost(int64, tag = "5")]
    pub model_version: i64,
    #[prost(bytes = "bytes", tag = "6")]
    pub doc_string: Prose,
    #[prost(message, optional, tag = "7")]
    pub graph: Option<Graph>,
    #[prost(message, repeated, tag = "8")]
    pub opset_import: Vec<OperatorSet>,
    #[prost(message, repeated, tag = "14")]
    pub metadata_props: Vec<Property>,
    #[prost(message, repeated, tag = "25")]
    pub functions: Vec<Function>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Property {
    #[prost(bytes = "bytes", tag = "1")]
    pub key: Prose,
    #[prost(bytes = "bytes", tag = "2")]
    pub value: Prose,
}

#[derive(Clone, PartialEq, Message)]
pub struct Function {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, repeated, tag = "4")]
    pub input: Vec<String>,
    #[prost(string, repeated, tag = "5")]
    pub output: Vec<String>,
    #[prost(message, repeated, tag = "7")]
    pub node: Vec<Node>,
    #[prost(message, repeated, tag = "9")]
    pub opset_import: Vec<OperatorSet>,
    #[prost(string, tag = "10")]
    pub domain: String,
    /// The default values of the function's attributes.
    #[prost(message, repeated, tag = "11")]
    pub attribute_proto: Vec<Listed<Attribute>>,
    #[prost(string, tag = "13")]
    pub overload: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct OperatorSet {
    #[prost(string, tag = "1")]
    pub domain: String,
    #[prost(int64, tag = "2")]
    pub version: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Graph {
    #[prost(message, repeated, tag = "1")]
    pub node: Vec<Node>,
    #[prost(bytes = "bytes", tag = "2")]
    pub name: Prose,
    #[prost(message, repeated, tag = "5")]
    pub initializer: Vec<Stored>,
    #[prost(bytes = "bytes", tag = "10")]
    pub doc_string: Prose,
    #[prost(message, repeated, tag = "11")]
    pub input: Vec<ValueInfo>,
    #[prost(message, repeated, tag = "12")]
    pub output: Vec<ValueInfo>,
    #[prost(message, repeated, tag = "15")]
    pub sparse_initializer: Vec<SparseTensor>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Node {
    #[prost(string, repeated, tag = "1")]
    pub input: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub output: Vec<String>,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(string, tag = "4")]
    pub op_type: String,
    #[prost(message, repeated, tag = "5")]
    pub attribute: Vec<Listed<Attribute>>,
    #[prost(string, tag = "7")]
    pub domain: String,
    #[prost(string, tag = "8")]
    pub overload: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Attribute {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(float, tag = "2")]
    pub f: f32,
    #[prost(int64, tag = "3")]
    pub i: i64,
    #[prost(bytes = "vec", tag = "4")]
    pub s: Vec<u8>,
    #[prost(message, optional, boxed, tag = "5")]
    pub t: Option<Box<Stored>>,
    #[prost(message, optional, boxed, tag = "6")]
    pub g: Option<Box<Graph>>,
    #[prost(float, repeated, tag = "7")]
    pub floats: Vec<f32>,
    #[prost(int64, repeated, tag = "8")]
    pub ints: Vec<i64>,
    #[prost(bytes = "vec", repeated, tag = "9")]
    pub strings: Vec<Vec<u8>>,
    /// In a function's body, the name of the caller's attribute that gives this attribute its value.
    #[prost(string, tag = "21")]
    pub ref_attr_name: String,
    #[prost(message, optional, boxed, tag = "22")]
    pub sparse_tensor: Option<Box<SparseTensor>>,
}

#[derive(Clone, PartialEq, Message)]
pub struct SparseTensor {
    #[prost(message, optional, tag = "1")]
    pub values: Option<Stored>,
    #[prost(message, optional, tag = "2")]
    pub indices: Option<Stored>,
    #[prost(int64, repeated, tag = "3")]
    pub dims: Vec<i64>,
}

/// A tensor in a model. Its typed fields, such as `float_data`, are [lists](HasLists).
pub type Stored = Listed<Tensor>;

#[derive(Clone, PartialEq, Message)]
pub struct Tensor {
    #[prost(int64, repeated, tag = "1")]
    pub dims: Vec<i64>,
    #[prost(int32, tag = "2")]
    pub data_type: i32,
    #[prost(bytes = "vec", repeated, tag = "6")]
    pub string_data: Vec<Vec<u8>>,
    #[prost(string, tag = "8")]
    pub name: String,
    #[prost(bytes = "bytes", tag = "9")]
    pub raw_data: Bytes,
    #[prost(message, repeated, tag = "13")]
    pub external_data: Vec<Entry>,
    /// Where the tensor's data is: 0 for the model's file, 1 for an external file.
    #[prost(int32, tag = "14")]
    pub data_location: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Entry {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "2")]
    pub value: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct ValueInfo {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, optional, tag = "2")]
    pub r#type: Option<Type>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Type {
    #[prost(message, optional, tag = "1")]
    pub tensor_type: Option<TensorType>,
}

#[derive(Clone, PartialEq, Message)]
pub struct TensorType {
    #[prost(int32, tag = "1")]
    pub elem_type: i32,
    #[prost(message, optional, tag = "2")]
    pub shape: Option<Shape>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Shape {
    #[prost(message, repeated, tag = "1")]
    pub dim: Vec<Dimension>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Dimension {
    #[prost(int64, optional, tag = "1")]
    pub dim_value: Option<i64>,
    #[prost(string, tag = "2")]
    pub dim_param: String,
}

impl Tensor {
    pub(crate) const FLOAT_DATA: u32 = 4;
    pub(crate) const INT32_DATA: u32 = 5;
    pub(crate) const INT64_DATA: u32 = 7;
    pub(crate) const DOUBLE_DATA: u32 = 10;
    pub(crate) const UINT64_DATA: u32 = 11;
}

impl HasLists for Tensor {
    fn list(&self, tag: u32) -> Option<Encoding> {
        match tag {
            Self::FLOAT_DATA => Some(Encoding::Fixed32),
            Self::DOUBLE_DATA => Some(Encoding::Fixed64),
            Self::INT32_DATA | Self::INT64_DATA | Self::UINT64_DATA => Some(Encoding::Varint),
            _ => None,
        }
    }
}

impl Attribute {
    pub(crate) const FLOATS: u32 = 7;
    pub(crate) const INTS: u32 = 8;
}

/// The attributes that hold a tensor's worth of numbers. Lowerings take them as constants, not from `floats` or `ints`.
impl HasLists for Attribute {
    fn list(&self, tag: u32) -> Option<Encoding> {
        match (tag, &self.name[..]) {
            (Self::FLOATS, "value_floats" | "weights" | "coefficients" | "support_vectors") => Some(Encoding::Fixed32),
            (Self::INTS, "value_ints" | "pool_int64s" | "ngram_indexes") => Some(Encoding::Varint),
            _ => None,
        }
    }
}

impl Listed<Attribute> {
    /// The attribute's integers, whether or not they were decoded.
    pub(crate) fn all_ints(&self) -> impl Iterator<Item = i64> {
        self.ints.iter().copied().chain(self.runs_of(Attribute::INTS).flat_map(Run::numbers).map(|bits| bits as i64))
    }

    /// The attribute's floats, whether or not they were decoded.
    pub(crate) fn all_floats(&self) -> impl Iterator<Item = f32> {
        let listed = self.runs_of(Attribute::FLOATS).flat_map(Run::numbers);
        self.floats.iter().copied().chain(listed.map(|bits| f32::from_bits(bits as u32)))
    }

    /// The attribute under another name, with its lists decoded if that name wants them so.
    pub(crate) fn renamed(&self, name: String) -> Self {
        let mut renamed = self.clone();
        renamed.name = name;
        if self.runs.iter().any(|run| renamed.list(run.tag).is_none()) {
            (renamed.ints, renamed.floats) = (self.all_ints().collect(), self.all_floats().collect());
            renamed.runs.clear();
        }
        renamed
    }
}

impl SparseTensor {
    /// The sparse tensor's name, which ONNX stores on its values.
    pub fn name(&self) -> &str {
        self.values.as_ref().map_or("", |values| &values.name)
    }
}

impl ValueInfo {
    /// The value's declared rank, if it is a tensor with a declared shape.
    pub fn rank(&self) -> Option<usize> {
        Some(self.r#type.as_ref()?.tensor_type.as_ref()?.shape.as_ref()?.dim.len())
    }
}

impl Node {
    /// The node's attribute called `name`.
    pub fn find(&self, name: &str) -> Option<&Listed<Attribute>> {
        self.attribute.iter().find(|attribute| attribute.name == name)
    }

    /// The graphs in the node's attributes.
    pub fn subgraphs(&self) -> impl Iterator<Item = &Graph> {
        self.attribute.iter().filter_map(|attribute| attribute.g.as_deref())
    }

    /// The node's description in messages and profiles.
    pub fn label(&self) -> String {
        match (&self.name[..], self.output.first()) {
            ("", Some(output)) => format!("{} node for '{output}'", self.op_type),
            (name, _) => format!("{} node '{name}'", self.op_type),
        }
    }
}
