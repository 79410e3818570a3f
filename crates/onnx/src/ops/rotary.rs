//! Rotary position embeddings (RoPE). Shapes are named as in [`attention`](super::attention).

use tenstow_compiler::{Arithmetic, Tensor};
use tenstow_core::{DType, Result, Scalar, ensure};
use tenstow_ir::dim::Dim;

use super::attention::heads::{join_heads, split_heads};
use crate::lower::node::Node;
use crate::lower::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[one("RotaryEmbedding", rotary_embedding).since(23)];

/// Rotates the leading pairs of features of `[B, H, L, D]` by angles whose cosines and sines are `[B, L, pairs]`. Half
/// floats come back as `float32`.
pub(super) fn rotate(
    node: &mut Node<'_, '_>,
    heads: &Tensor,
    angles: &[Tensor; 2],
    interleaved: bool,
) -> Result<Tensor> {
    ensure!(
        angles.iter().all(|part| part.rank() == 3),
        InvalidModel,
        "the cosines and sines need an axis of pairs for each token"
    );
    ensure!(heads.dtype().is_float(), InvalidModel, "it cannot rotate {}", heads.dtype());
    let (x, pairs, two) = (node.graph.widen_half(heads)?.move_axis(1, 2), angles[0].shape()[2].clone(), Dim::of(2));
    let (width, used) = (&x.shape()[3], &pairs * 2);
    node.graph.require_at_least(width, &used, "a head has {} features, but {} are to be rotated")?;
    let rotated = x.narrow(3, &Dim::ZERO, &used);
    let (axis, split) =
        if interleaved { (4, rotated.split_axis(3, &pairs, &two)) } else { (3, rotated.split_axis(3, &two, &pairs)) };
    let [a, b] = [0, 1].map(|half| split.narrow(axis, &Dim::of(half), &Dim::ONE));
    let [cosine, sine] = angles.each_ref().map(|part| {
        let part = node.graph.broadcast_to(&part.insert_axis(2).insert_axis(axis), a.shape());
        part.map(|part| part.to(x.dtype()))
    });
    let (cosine, sine) = (cosine?, sine?);
    // The two factors are shared by the heads, and the CPU has a loop for the sum of products that is left.
    let is_first = node.graph.literal(DType::Bool, &[2], [1, 0].map(Scalar::Int))?.along(axis, 5);
    let turned = node.graph.eval(a * is_first.choose(&cosine, &sine) + b * is_first.choose(-sine, cosine))?;
    let mut whole = node.graph.flatten_from(&turned, 3)?;
    if *width != used {
        whole = node.graph.concat(&[whole, x.narrow(3, &used, &(width - &used))], 3)?;
    }
    Ok(whole.move_axis(2, 1))
}

/// The number of feature pairs to rotate: half the attribute `rotary_embedding_dim`, or else `width`, which is how many
/// angles the cosine and sine tables have for each position.
pub(super) fn rotated_pairs(node: &mut Node<'_, '_>, width: &Dim) -> Result<Dim> {
    let rotated @ 1.. = node.int("rotary_embedding_dim", 0) else { return Ok(width.clone()) };
    let pairs = Dim::of(rotated / 2);
    node.graph.require_at_least(width, &pairs, "a cache has {} angles for each token, but needs {}").map(|()| pairs)
}

fn rotary_embedding(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let (x, positions) = (node.input(0)?, node.optional(3)?);
    let [cosines, sines] = [1, 2].map(|input| {
        let table = node.input(input)?;
        ensure!(table.rank() >= 2, InvalidModel, "a cache of angles must have rank 2 or more, not {}", table.rank());
        let last = table.rank() - 1;
        let table = table.narrow(last, &Dim::ZERO, &rotated_pairs(node, &table.shape()[last])?);
        positions.as_ref().map_or(Ok(table.clone()), |positions| node.graph.gather(&table, positions, 0))
    });
    let (heads, angles) = (split_heads(node, &x, node.int("num_heads", 0))?, [cosines?, sines?]);
    rotate(node, &heads, &angles, node.flag("interleaved")).and_then(|rotated| join_heads(node, &rotated, &x))
}
