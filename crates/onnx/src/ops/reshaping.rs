//! Operators that give the same elements another shape or order. Nearly all are views.

use tenstow_compiler::Tensor;
use tenstow_core::{Result, bail, ensure, error};
use tenstow_ir::dim::Dim;

use super::axes::{Axes, either};
use super::reshape::reshape;
use super::{Operator, moves, one};
use crate::call::{Call, distinct_axes};

pub(super) const OPERATORS: &[Operator] = &[
    one("DepthToSpace", depth_to_space),
    moves("Expand", expand).since(8),
    moves("ExpandDims", unsqueeze).microsoft(),
    moves("Flatten", flatten),
    moves("Identity", |call| Ok(vec![call.input(0)?])),
    moves("Reshape", reshape).limits("A computed 0 or -1 is refused in a shape that looks like a plain split or merge"),
    one("SpaceToDepth", space_to_depth),
    moves("Squeeze", squeeze).limits("Without `axes`, no dynamic axis may have size 1"),
    moves("Tile", tile),
    moves("Transpose", transpose),
    moves("Unsqueeze", unsqueeze),
];

fn expand(call: &mut Call<'_, '_>) -> Result<Vec<Tensor>> {
    let (x, shape) = (call.input(0)?, call.dims(1)?);
    Ok(vec![call.graph.expand(&x, &shape)?])
}

fn flatten(call: &mut Call<'_, '_>) -> Result<Vec<Tensor>> {
    let x = call.input(0)?;
    let axis = if call.int("axis", 1) == x.rank() as i64 { x.rank() } else { call.axis(1, x.rank())? };
    let (outer, inner) = x.shape().split_at(axis);
    Ok(vec![call.graph.reshape(&x, &[Dim::product(outer), Dim::product(inner)])?])
}

fn squeeze(call: &mut Call<'_, '_>) -> Result<Vec<Tensor>> {
    let x = call.input(0)?;
    let Some(axes) = Axes::listed(call, 1, x.rank())?.filter(|axes| axes.len() > 0) else {
        for size in x.shape().iter().filter(|size| !size.is(1)) {
            let message = "it names no axes and a dynamic one has size 1, but a rank cannot depend on the inputs";
            call.graph.require_zero(&size.equals(&Dim::ONE), message, &[])?;
        }
        return Ok(vec![x.permute((0..x.rank()).filter(|&axis| !x.shape()[axis].is(1)))]);
    };
    for (axis, size) in x.shape().iter().enumerate() {
        let squeezed = either(&axes.has(axis), size, &Dim::ONE);
        call.graph.require_equal(&squeezed, &Dim::ONE, "cannot squeeze an axis of size {}, only of size {}")?;
    }
    Ok(vec![axes.remove_from(call, &x)?])
}

fn unsqueeze(call: &mut Call<'_, '_>) -> Result<Vec<Tensor>> {
    let x = call.input(0)?;
    let Some(axes) = call.listed_dims("axes", 1)? else { bail!(InvalidModel, "it names no axes") };
    let rank = x.rank() + axes.len();
    Ok(vec![Axes::new(call, axes, rank)?.insert_into(call, &x)?])
}

fn transpose(call: &mut Call<'_, '_>) -> Result<Vec<Tensor>> {
    let x = call.input(0)?;
    let order =
        call.ints("perm").map_or_else(|| Ok((0..x.rank()).rev().collect()), |order| distinct_axes(order, x.rank()))?;
    ensure!(order.len() == x.rank(), InvalidModel, "it orders {} axes, but its input has {}", order.len(), x.rank());
    Ok(vec![x.permute(order)])
}

fn tile(call: &mut Call<'_, '_>) -> Result<Vec<Tensor>> {
    let (x, repeats) = (call.input(0)?, call.dims(1)?);
    ensure!(
        repeats.len() == x.rank(),
        InvalidModel,
        "it repeats {} axes, but its input has {}",
        repeats.len(),
        x.rank()
    );
    let pairs = || repeats.iter().zip(x.shape());
    let spread = (0..x.rank()).fold(x.clone(), |x, axis| x.insert_axis(2 * axis));
    let spread = call
        .graph
        .expand(&spread, &pairs().flat_map(|(times, size)| [times.clone(), size.clone()]).collect::<Vec<_>>())?;
    Ok(vec![call.graph.reshape(&spread, &pairs().map(|(times, size)| times * size).collect::<Vec<_>>())?])
}

/// The input, its four sizes, and the block size.
fn image_and_block(call: &mut Call<'_, '_>) -> Result<(Tensor, [Dim; 4], Dim)> {
    let (x, block) = (call.input(0)?, call.int("blocksize", 0));
    ensure!((1..1 << 20).contains(&block), InvalidModel, "its block size is {block}");
    let sizes = x
        .shape()
        .to_vec()
        .try_into()
        .map_err(|_| error!(InvalidModel, "its input must have rank 4, not {}", x.rank()))?;
    Ok((x, sizes, Dim::of(block)))
}

fn depth_to_space(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let (x, [batch, channels, height, width], block) = image_and_block(call)?;
    let depth = channels.floor_div(&(&block * &block));
    let (split, order) = match call.string("mode", "DCR") {
        "CRD" => ([&batch, &depth, &block, &block, &height, &width], [0, 1, 4, 2, 5, 3]),
        _ => ([&batch, &block, &block, &depth, &height, &width], [0, 3, 4, 1, 5, 2]),
    };
    let blocks = call.graph.reshape(&x, &split.map(Dim::clone))?.permute(order);
    call.graph.reshape(&blocks, &[batch, depth, height * &block, width * &block])
}

fn space_to_depth(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let (x, [batch, channels, height, width], block) = image_and_block(call)?;
    let (height, width) = (height.floor_div(&block), width.floor_div(&block));
    let order = if call.string("mode", "DCR") == "CRD" { [0, 1, 3, 5, 2, 4] } else { [0, 3, 5, 1, 2, 4] };
    let blocks =
        call.graph.reshape(&x, &[&batch, &channels, &height, &block, &width, &block].map(Dim::clone))?.permute(order);
    call.graph.reshape(&blocks, &[batch, channels * &block * &block, height, width])
}
