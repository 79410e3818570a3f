//! The operator registry and the lowerings, one family to a file.
//!
//! Each family has a table, `OPERATORS`, with a line for each operator. A `com.microsoft` operator that shares its
//! lowering with a standard one is in the same family; the attention and quantised ones are in [`microsoft`].

mod activations;
mod arithmetic;
mod attention;
mod bits;
mod concat;
mod control;
mod convolution;
mod einsum;
mod experimental;
mod float8;
mod generators;
mod indexing;
mod linear_algebra;
mod losses;
mod matmul;
mod microsoft;
mod ml;
mod ngrams;
mod normalization;
mod padding;
mod pool_indices;
mod pooling;
mod quantized;
mod random;
mod recurrent;
mod reductions;
mod regions;
mod reshaping;
mod resize;
mod rotary;
mod sampling;
mod scatter;
mod selection;
mod sequences;
mod signal;
mod stateful;
mod window;

use std::collections::HashMap;
use std::sync::LazyLock;

use crate::file::proto;
use crate::lower::operator::Operator;

const FAMILIES: &[&[Operator]] = &[
    activations::OPERATORS,
    arithmetic::OPERATORS,
    attention::OPERATORS,
    bits::OPERATORS,
    control::OPERATORS,
    convolution::OPERATORS,
    einsum::OPERATORS,
    experimental::OPERATORS,
    generators::OPERATORS,
    indexing::OPERATORS,
    linear_algebra::OPERATORS,
    losses::OPERATORS,
    matmul::OPERATORS,
    microsoft::attention::OPERATORS,
    microsoft::diffusion::OPERATORS,
    microsoft::embedding::OPERATORS,
    microsoft::group_query::OPERATORS,
    microsoft::quantized::OPERATORS,
    microsoft::rotary::OPERATORS,
    microsoft::weight_only::OPERATORS,
    ml::OPERATORS,
    ngrams::OPERATORS,
    normalization::OPERATORS,
    padding::OPERATORS,
    pooling::OPERATORS,
    quantized::OPERATORS,
    random::OPERATORS,
    recurrent::OPERATORS,
    reductions::OPERATORS,
    regions::OPERATORS,
    reshaping::OPERATORS,
    resize::OPERATORS,
    rotary::OPERATORS,
    sampling::OPERATORS,
    scatter::OPERATORS,
    selection::OPERATORS,
    sequences::OPERATORS,
    signal::OPERATORS,
    stateful::OPERATORS,
];

/// Every supported operator, in no particular order.
pub fn operators() -> impl Iterator<Item = &'static Operator> {
    FAMILIES.iter().copied().flatten()
}

/// The operators by domain and name.
static BY_NAME: LazyLock<HashMap<(&str, &str), &Operator>> =
    LazyLock::new(|| operators().map(|operator| ((operator.domain, operator.name), operator)).collect());

/// The operator that `node` names, if it is supported.
pub(crate) fn find(node: &proto::Node) -> Option<&'static Operator> {
    let domain = if node.domain == "ai.onnx" { "" } else { &node.domain };
    BY_NAME.get(&(domain, &node.op_type[..])).copied()
}
