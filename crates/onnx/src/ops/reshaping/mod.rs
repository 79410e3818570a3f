//! Operators that give the same elements another shape or order. Nearly all are views.

mod reshape;

use tenstow_compiler::Tensor;
use tenstow_core::{Result, bail, ensure, error};
use tenstow_ir::dim::Dim;

use self::reshape::reshape;
use crate::lower::dynamic_axes::{Axes, either};
use crate::lower::node::{Node, distinct_axes};
use crate::lower::operator::{Operator, moves, one};
use crate::lower::shape_values::Value;

pub(super) const OPERATORS: &[Operator] = &[
    one("DepthToSpace", depth_to_space),
    moves("Expand", expand).since(8),
    moves("ExpandDims", unsqueeze).microsoft(),
    moves("Flatten", flatten),
    moves("Identity", |node| Ok(vec![node.input(0)?])),
    moves("Reshape", reshape).limits("A computed 0 or -1 is refused in a shape that looks like a plain split or merge"),
    one("SpaceToDepth", space_to_depth),
    moves("Tile", tile),
    moves("Transpose", transpose),
    moves("Unsqueeze", unsqueeze),
];

/// `Squeeze`, once [control flow](super::control) has decided the rank of its result.
pub(super) const SQUEEZE: Operator = moves("Squeeze", squeeze);

fn expand(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    let x = node.input(0)?;
    node.fix_len_by_rank(1, |rank| (rank > x.rank()).then_some(rank))?;
    node.find_len(1)?;
    // A shape of any length will do if it adds no axis.
    if node.has_open_len(1) {
        let given = node.input(1).and_then(|shape| node.graph.flatten_from(&shape, 0))?;
        let (rank, len, one) = (x.rank().into(), &given.shape()[0], node.graph.scalar(given.dtype(), 1)?);
        let message = "the length of its shape depends on data, so it may not pass the rank of {}, but it is {}";
        node.graph.require_at_least(&rank, len, message)?;
        node.inputs[1] = Some(Value::Tensor(node.graph.pad(&given, &[[rank - len, Dim::ZERO]], &one)?));
    }
    let shape = node.dims(1)?;
    Ok(vec![node.graph.expand(&x, &shape)?])
}

fn flatten(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    let x = node.input(0)?;
    let axis = if node.int("axis", 1) == x.rank() as i64 { x.rank() } else { node.axis(1, x.rank())? };
    let (outer, inner) = x.shape().split_at(axis);
    Ok(vec![node.graph.reshape(&x, &[Dim::product(outer), Dim::product(inner)])?])
}

fn squeeze(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    let x = node.input(0)?;
    node.fix_len_by_rank(1, |rank| x.rank().checked_sub(rank))?;
    let Some(axes) = Axes::listed_as_set(node, 1, x.rank())? else {
        return Ok(vec![squeeze_all(node, &x)?]);
    };
    for (axis, size) in x.shape().iter().enumerate() {
        let squeezed = either(&axes.has(axis), size, &Dim::ONE);
        node.graph.require_equal(&squeezed, &Dim::ONE, "cannot squeeze an axis of size {}, only of size {}")?;
    }
    Ok(vec![axes.remove_from(node, &x)?])
}

/// Removes every axis of size 1. Where that is a dynamic one, the model has a variant for each outcome.
fn squeeze_all(node: &mut Node<'_, '_>, x: &Tensor) -> Result<Tensor> {
    let mut kept = Vec::new();
    for (axis, size) in x.shape().iter().enumerate() {
        let is_one = size.equals(&Dim::ONE);
        let decided = node.graph.specialize(&is_one);
        let message = match decided {
            Some(_) => "it names no axes, and no variant of the model was compiled for an axis of size {} here",
            None => {
                "it names no axes, and one whose size depends on data has size {}, but no other rank is provided for"
            }
        };
        let is_removed = decided == Some(true);
        node.graph.require_zero(&(is_one - i64::from(is_removed)), message, std::slice::from_ref(size))?;
        kept.extend((!is_removed).then_some(axis));
    }
    Ok(x.permute(kept))
}

fn unsqueeze(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    let x = node.input(0)?;
    node.fix_len_by_rank(1, |rank| rank.checked_sub(x.rank()))?;
    let Some(axes) = node.listed_dims("axes", 1)? else { bail!(InvalidModel, "it names no axes") };
    let rank = x.rank() + axes.len();
    Ok(vec![Axes::new(node, axes, rank)?.insert_into(node, &x)?])
}

fn transpose(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    let x = node.input(0)?;
    let order =
        node.ints("perm").map_or_else(|| Ok((0..x.rank()).rev().collect()), |order| distinct_axes(order, x.rank()))?;
    ensure!(order.len() == x.rank(), InvalidModel, "it orders {} axes, but its input has {}", order.len(), x.rank());
    Ok(vec![x.permute(order)])
}

fn tile(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    let x = node.input(0)?;
    node.fix_len(1, x.rank())?;
    let repeats = node.dims(1)?;
    ensure!(
        repeats.len() == x.rank(),
        InvalidModel,
        "it repeats {} axes, but its input has {}",
        repeats.len(),
        x.rank()
    );
    let pairs = || repeats.iter().zip(x.shape());
    let tiled = (0..x.rank()).fold(x.clone(), |x, axis| x.insert_axis(2 * axis));
    let tiled = node
        .graph
        .expand(&tiled, &pairs().flat_map(|(times, size)| [times.clone(), size.clone()]).collect::<Vec<_>>())?;
    Ok(vec![node.graph.reshape(&tiled, &pairs().map(|(times, size)| times * size).collect::<Vec<_>>())?])
}

/// The input of `DepthToSpace` or `SpaceToDepth`, its four sizes, and the attribute `blocksize`.
fn image_and_block(node: &mut Node<'_, '_>) -> Result<(Tensor, [Dim; 4], Dim)> {
    let (x, block) = (node.input(0)?, node.int("blocksize", 0));
    ensure!((1..1 << 20).contains(&block), InvalidModel, "its block size is {block}");
    let sizes = x
        .shape()
        .to_vec()
        .try_into()
        .map_err(|_| error!(InvalidModel, "its input must have rank 4, not {}", x.rank()))?;
    Ok((x, sizes, Dim::of(block)))
}

fn depth_to_space(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let (x, [batch, channels, height, width], block) = image_and_block(node)?;
    let depth = channels.floor_div(&(&block * &block));
    let (split, order) = match node.string("mode", "DCR") {
        "CRD" => ([&batch, &depth, &block, &block, &height, &width], [0, 1, 4, 2, 5, 3]),
        _ => ([&batch, &block, &block, &depth, &height, &width], [0, 3, 4, 1, 5, 2]),
    };
    let blocks = node.graph.reshape(&x, &split.map(Dim::clone))?.permute(order);
    node.graph.reshape(&blocks, &[batch, depth, height * &block, width * &block])
}

fn space_to_depth(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let (x, [batch, channels, height, width], block) = image_and_block(node)?;
    let (height, width) = (height.floor_div(&block), width.floor_div(&block));
    let order = if node.string("mode", "DCR") == "CRD" { [0, 1, 3, 5, 2, 4] } else { [0, 3, 5, 1, 2, 4] };
    let blocks =
        node.graph.reshape(&x, &[&batch, &channels, &height, &block, &width, &block].map(Dim::clone))?.permute(order);
    node.graph.reshape(&blocks, &[batch, channels * &block * &block, height, width])
}
