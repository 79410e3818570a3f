//! What ONNX Runtime's optimiser fuses in diffusion models. Its `NhwcConv` is among the convolutions.

use tenstow_compiler::{Arithmetic, Tensor};
use tenstow_core::primitive::Unary;
use tenstow_core::{Result, bail, ensure};
use tenstow_ir::dim::Dim;

use crate::lower::node::Node;
use crate::lower::operator::{Operator, many, one};
use crate::ops::normalization::normalize_groups;

pub(crate) const OPERATORS: &[Operator] = &[
    one("BiasAdd", |node| node.first().and_then(|[x, bias, skip]| node.graph.eval(x + bias + skip))).microsoft(),
    one("BiasSplitGelu", split_gelu).microsoft(),
    one("GroupNorm", |node| node.input(0).and_then(|x| group_norm(node, &x))).microsoft(),
    many("SkipGroupNorm", skip_group_norm).microsoft(),
];

/// Multiplies the first half of the features by the GELU of the second, after adding a bias.
fn split_gelu(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [x, bias] = node.first()?;
    let sum = node.graph.eval(x + bias)?;
    let Some(width) = sum.shape().last() else { bail!(InvalidModel, "a scalar has no halves") };
    let half = width.floor_div(&Dim::of(2));
    let halves = node.graph.split(&sum, sum.rank() - 1, &[half.clone(), half])?;
    node.graph.eval(&halves[0] * halves[1].apply(Unary::Gelu))
}

/// The axis of the channels of `x`, which must be an image.
fn channel_axis(node: &Node<'_, '_>, x: &Tensor) -> Result<usize> {
    ensure!(x.rank() == 4, InvalidModel, "its input must have rank 4, not {}", x.rank());
    Ok(if node.int("channels_last", 1) == 0 { 1 } else { 3 })
}

fn group_norm(node: &mut Node<'_, '_>, x: &Tensor) -> Result<Tensor> {
    let (axis, parameters) = (channel_axis(node, x)?, [node.input(1)?, node.input(2)?]);
    let result = normalize_groups(node, &x.move_axis(axis, 1), node.int("groups", 0), parameters)?.move_axis(1, axis);
    node.graph.eval(if node.flag("activation") { result.apply(Unary::Silu) } else { result.formula() }.to(x.dtype()))
}

fn skip_group_norm(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    let (x, skip) = (node.input(0)?, node.input(3)?);
    let axis = channel_axis(node, &x)?;
    // A matrix has one pixel for each image.
    let skip = if skip.rank() == 2 { skip.insert_axis(2).insert_axis(3).move_axis(1, axis) } else { skip };
    let mut sum = &x + skip;
    if let Some(bias) = node.optional(4)? {
        node.graph.require_shape("the bias", &bias, &x.shape()[axis..=axis])?;
        sum = sum + bias.along(axis, 4);
    }
    let sum = node.graph.eval(sum)?;
    Ok(vec![group_norm(node, &sum)?, sum])
}
