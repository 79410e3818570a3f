//! Rotary position embeddings (RoPE). Shapes are named as in [`attention`](super::attention).

use tenstow_compiler::{Arithmetic, Tensor};
use tenstow_core::{DType, Result, ensure};
use tenstow_ir::dim::Dim;

use super::attention::{join_heads, split_heads};
use crate::lower::node::Node;
use crate::lower::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[one("RotaryEmbedding", rotary_embedding).since(23)];

/// Rotates the leading pairs of features of `[B, H, L, D]` by angles whose cosines and sines are `[B, L, pairs]`.
pub(super) fn rotate(
    node: &mut Node<'_, '_>,
    heads: &Tensor,
    angles: [Tensor; 2],
    interleaved: bool,
) -> Result<Tensor> {
    ensure!(
        angles.iter().all(|part| part.rank() == 3),
        InvalidModel,
        "the cosines and sines need an axis of pairs for each token"
    );
    let (x, pairs, two) = (heads.move_axis(1, 2), angles[0].shape()[2].clone(), Dim::of(2));
    let (width, used) = (&x.shape()[3], &pairs * 2);
    node.graph.require_at_least(width, &used, "a head has {} features, but {} are to be rotated")?;
    let rotated = x.narrow(3, &Dim::ZERO, &used);
    let (axis, split) =
        if interleaved { (4, rotated.split_axis(3, &pairs, &two)) } else { (3, rotated.split_axis(3, &two, &pairs)) };
    let wide = if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    let [a, b] = [0, 1].map(|half| split.at(axis, half));
    let [cosine, sine] =
        angles.map(|part| node.graph.broadcast_to(&part.insert_axis(2), a.shape()).map(|part| part.to(wide)));
    let ([a, b], cosine, sine) = ([a.to(wide), b.to(wide)], cosine?, sine?);
    let [first, second] =
        [&a * &cosine - &b * &sine, a * sine + b * cosine].map(|half| node.graph.eval(half.to(x.dtype())));
    let mut parts = vec![first?, second?];
    if interleaved {
        let woven = node.graph.concat(&[parts[0].insert_axis(4), parts[1].insert_axis(4)], 4)?;
        parts = vec![node.graph.flatten_from(&woven, 3)?];
    }
    parts.extend((*width != used).then(|| x.narrow(3, &used, &(width - &used))));
    Ok(node.graph.concat(&parts, 3)?.move_axis(2, 1))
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
    rotate(node, &heads, angles, node.flag("interleaved")).and_then(|rotated| join_heads(node, &rotated, &x))
}
