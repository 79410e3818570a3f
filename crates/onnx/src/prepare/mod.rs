//! Rewrites of ONNX graphs that come before lowering. They need no knowledge of any operator.

pub(crate) mod inline;
pub(crate) mod toposort;
