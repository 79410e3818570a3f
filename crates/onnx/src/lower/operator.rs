//! The description of an operator: what the manual says about it, and how it is lowered.

use tenstow_compiler::{Builder, Tensor};
use tenstow_core::Result;

use super::item::Item;
use super::node::Node;
use super::shape_values::Value;
use super::walk::{Outcome, Walk};
use crate::file::proto;

/// A look-up in the operator registry, which gives a node's operator if it is supported.
pub(crate) type FindOperator = fn(&proto::Node) -> Option<&'static Operator>;

/// A supported operator.
pub struct Operator {
    /// The operator's name, which nodes give as their `op_type`.
    pub name: &'static str,
    /// The operator's domain, which is empty for `ai.onnx`.
    pub domain: &'static str,
    /// The first version of the domain in which the operator is supported. Only the manual uses it: ONNX Runtime's
    /// optimiser writes newer operators into older models, so those are not refused.
    pub since: i64,
    /// What the lowering does not support, in the manual's words.
    pub limits: &'static str,
    /// True if the lowering needs a primitive that only the CPU runs. Only the manual uses it.
    pub is_on_host: bool,
    pub(crate) lowering: Lowering,
}

impl Operator {
    /// An operator of `ai.onnx` that is supported from opset 1, on every device and without limits.
    pub(crate) const fn new(name: &'static str, lowering: Lowering) -> Self {
        Self { name, domain: "", since: 1, limits: "", is_on_host: false, lowering }
    }

    pub(crate) const fn since(self, since: i64) -> Self {
        Self { since, ..self }
    }

    /// Moves the operator to `com.microsoft`, the domain of ONNX Runtime's contrib operators.
    pub(crate) const fn microsoft(self) -> Self {
        Self { domain: "com.microsoft", ..self }
    }

    /// Moves the operator to `ai.onnx.ml`, the domain of classical machine learning.
    pub(crate) const fn ml(self) -> Self {
        Self { domain: "ai.onnx.ml", since: 1, ..self }
    }

    pub(crate) const fn on_host(self) -> Self {
        Self { is_on_host: true, ..self }
    }

    pub(crate) const fn limits(self, limits: &'static str) -> Self {
        Self { limits, ..self }
    }
}

/// The function that lowers an operator, by the kinds of value that it takes and gives.
#[derive(Clone, Copy)]
pub(crate) enum Lowering {
    /// A lowering from tensors to one tensor.
    One(fn(&mut Node<'_, '_>) -> Result<Tensor>),
    /// A lowering from tensors to several tensors.
    Many(fn(&mut Node<'_, '_>) -> Result<Vec<Tensor>>),
    /// A lowering that only rearranges the elements of its first `data_inputs` inputs, and so serves shape values too.
    Moves { data_inputs: usize, lower: fn(&mut Node<'_, '_>) -> Result<Vec<Tensor>> },
    /// A lowering whose output is a shape value.
    Sizes(fn(&mut Node<'_, '_>) -> Result<Value>),
    /// A lowering whose inputs or output may be sequences or optional values.
    Items(fn(&mut Node<'_, '_>, &[Item]) -> Result<Item>),
    /// A lowering of an operator with subgraphs or branches, which drives the walk itself.
    Subgraphs(for<'m> fn(&mut Walk<'m>, &mut Builder<'_>, &'m proto::Node, Vec<Item>) -> Result<Outcome>),
}

/// An operator with one output.
pub(crate) const fn one(name: &'static str, lower: fn(&mut Node<'_, '_>) -> Result<Tensor>) -> Operator {
    Operator::new(name, Lowering::One(lower))
}

/// An operator with several outputs.
pub(crate) const fn many(name: &'static str, lower: fn(&mut Node<'_, '_>) -> Result<Vec<Tensor>>) -> Operator {
    Operator::new(name, Lowering::Many(lower))
}

/// An operator that only rearranges the elements of its first input.
pub(crate) const fn moves(name: &'static str, lower: fn(&mut Node<'_, '_>) -> Result<Vec<Tensor>>) -> Operator {
    Operator::new(name, Lowering::Moves { data_inputs: 1, lower })
}
