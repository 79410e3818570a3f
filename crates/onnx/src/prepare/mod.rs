//! Rewrites of ONNX graphs that come before lowering.

pub(crate) mod inline;
pub(crate) mod old_opsets;
pub(crate) mod toposort;
