//! The operators, one family to a file. Each is a table entry and a lowering of a few lines.

mod activations;
mod arithmetic;
mod attention;
mod attention_microsoft;
mod axes;
mod control;
mod convolution;
mod einsum;
mod generators;
mod indexing;
mod losses;
#[cfg(test)]
mod manual;
mod ngrams;
mod normalization;
mod packing;
mod padding;
mod pooling;
mod positions;
mod products;
mod quantized;
mod quantized_microsoft;
mod random;
mod recurrent;
mod reductions;
mod reshape;
mod reshaping;
mod resize;
mod sampling;
mod scatter;
mod selection;
mod signal;
mod stateful;

use std::collections::HashMap;
use std::sync::LazyLock;

use tenstow_compiler::{Builder, Tensor};
use tenstow_core::Result;

use crate::call::Call;
use crate::proto;
use crate::sizes::Value;
use crate::walk::{Item, Outcome, Walk};

#[cfg_attr(not(test), allow(dead_code))]
pub(crate) struct Operator {
    pub name: &'static str,
    /// Empty for ONNX's own.
    pub domain: &'static str,
    /// The first version of its domain in which it is supported. It is for the manual, and refuses nothing: ONNX
    /// Runtime's optimiser writes operators into older models.
    pub since: i64,
    /// For the manual: what it cannot do.
    pub limits: &'static str,
    /// For the manual: whether it needs a primitive that GPUs decline.
    pub is_on_host: bool,
    pub lowering: Lowering,
}

impl Operator {
    pub const fn new(name: &'static str, lowering: Lowering) -> Self {
        Self { name, domain: "", since: 7, limits: "", is_on_host: false, lowering }
    }

    pub const fn since(self, since: i64) -> Self {
        Self { since, ..self }
    }

    /// Moves it to the domain of ONNX Runtime's own operators.
    const fn microsoft(self) -> Self {
        Self { domain: "com.microsoft", since: 1, ..self }
    }

    const fn on_host(self) -> Self {
        Self { is_on_host: true, ..self }
    }

    pub const fn limits(self, limits: &'static str) -> Self {
        Self { limits, ..self }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Lowering {
    One(fn(&mut Call<'_, '_>) -> Result<Tensor>),
    Many(fn(&mut Call<'_, '_>) -> Result<Vec<Tensor>>),
    /// Its outputs only rearrange the elements of so many leading inputs, so it serves tensors of sizes too.
    Moves(usize, fn(&mut Call<'_, '_>) -> Result<Vec<Tensor>>),
    /// Its output is made of sizes.
    Sizes(fn(&mut Call<'_, '_>) -> Result<Value>),
    /// Its inputs or its output may be sequences or optional values.
    Items(fn(&mut Call<'_, '_>, &[Item]) -> Result<Item>),
    /// It has subgraphs.
    Subgraphs(for<'m> fn(&mut Walk<'m>, &mut Builder<'_>, &'m proto::Node, Vec<Item>) -> Result<Outcome>),
}

const fn one(name: &'static str, lower: fn(&mut Call<'_, '_>) -> Result<Tensor>) -> Operator {
    Operator::new(name, Lowering::One(lower))
}

const fn many(name: &'static str, lower: fn(&mut Call<'_, '_>) -> Result<Vec<Tensor>>) -> Operator {
    Operator::new(name, Lowering::Many(lower))
}

const fn moves(name: &'static str, lower: fn(&mut Call<'_, '_>) -> Result<Vec<Tensor>>) -> Operator {
    Operator::new(name, Lowering::Moves(1, lower))
}

const FAMILIES: &[&[Operator]] = &[
    activations::OPERATORS,
    arithmetic::OPERATORS,
    attention::OPERATORS,
    attention_microsoft::OPERATORS,
    control::OPERATORS,
    convolution::OPERATORS,
    crate::flow::SEQUENCES,
    einsum::OPERATORS,
    generators::OPERATORS,
    indexing::OPERATORS,
    losses::OPERATORS,
    ngrams::OPERATORS,
    normalization::OPERATORS,
    packing::OPERATORS,
    padding::OPERATORS,
    pooling::OPERATORS,
    products::OPERATORS,
    quantized::OPERATORS,
    quantized_microsoft::OPERATORS,
    random::OPERATORS,
    recurrent::OPERATORS,
    reductions::OPERATORS,
    reshaping::OPERATORS,
    resize::OPERATORS,
    sampling::OPERATORS,
    scatter::OPERATORS,
    selection::OPERATORS,
    signal::OPERATORS,
    stateful::OPERATORS,
];

static BY_NAME: LazyLock<HashMap<(&str, &str), &Operator>> = LazyLock::new(|| {
    FAMILIES.iter().copied().flatten().map(|operator| ((operator.domain, operator.name), operator)).collect()
});

pub(crate) fn find(node: &proto::Node) -> Option<&'static Operator> {
    let domain = if node.domain == "ai.onnx" { "" } else { &node.domain };
    BY_NAME.get(&(domain, &node.op_type[..])).copied()
}
