//! Lowering: turns an ONNX graph into calls of the compiler's graph builder.
//!
//! [`model`] declares the inputs and outputs, and [`walk`] visits the nodes between them. Each node goes to the
//! lowering of its [`operator`], which sees it as a [`Node`](node::Node). The operators themselves are in `ops`: this
//! module is handed a function that finds them.
//!
//! A name in the graph stands for an [`item`], such as a [`sequence`]. Small tensors computed from shapes are
//! [`shape_values`], and fold into size expressions, and [`lengths`] finds how many values an argument has. [`small_types`]
//! keeps track of the element types that the compiler lacks, and [`strings`] of the integers that stand for
//! strings. An input or an output that is no tensor of numbers gets an [`encoding`].

pub(crate) mod dynamic_axes;
mod encoding;
pub(crate) mod inputs;
pub(crate) mod item;
pub(crate) mod lengths;
pub(crate) mod model;
pub(crate) mod node;
pub(crate) mod operator;
pub(crate) mod sequence;
mod shape_ops;
pub(crate) mod shape_values;
pub(crate) mod small_types;
mod strings;
mod support;
pub(crate) mod walk;
