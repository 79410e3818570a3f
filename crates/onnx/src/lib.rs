//! Reads ONNX files and lowers their operators to primitives.
//!
//! This crate is internal to Tenstow and has no stable API; use the `tenstow` crate.
//!
//! Each module imports only those above it:
//!
//! | Module | Job |
//! |---|---|
//! | `file` | Parses the protobuf and locates each tensor's bytes, without reading weights |
//! | `prepare` | Rewrites ONNX graphs before they are lowered: inlines functions, upgrades old opsets and sorts nodes |
//! | `lower` | Walks a graph, folds its shape arithmetic, and hands each node to its operator's lowering |
//! | `ops` | The operator registry and the lowerings, one family to a file |
//! | `import` | [`OnnxFile`], which joins these steps and gives the registry to `lower` |
//!
//! A new operator is a line in its family's table in `ops`, and a lowering beside it. A new protobuf field goes in
//! [`proto`]. To make an operator fold on shape values, add it to `lower::shape_ops` too.

#![forbid(unsafe_code)]

mod file;
mod import;
mod lower;
mod ops;
mod prepare;

pub use file::tensors::{NamedTensor, decode_tensor};
pub use file::{TensorFile, proto};
pub use import::{Imported, OnnxFile};
pub use lower::inputs::Sample;
pub use lower::operator::Operator;
pub use ops::operators;
