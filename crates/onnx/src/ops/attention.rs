//! Attention and rotary embeddings. Attention is spelt out here, and the compiler fuses it unless its scores are wanted.

use tenstow_compiler::{Arithmetic, Formula, Tensor};
use tenstow_core::primitive::{Reduction, Unary};
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::padding::to_size;
use super::{Operator, many, one};
use crate::call::Call;

pub(super) const OPERATORS: &[Operator] =
    &[many("Attention", attention).since(23), one("RotaryEmbedding", rotary_embedding).since(23)];

/// `[B, H, L, D]`, as it is or from `[B, L, H * D]`.
pub(super) fn split_heads(call: &mut Call<'_, '_>, x: &Tensor, heads: i64) -> Result<Tensor> {
    let [batch, length, width] = x.shape() else {
        ensure!(x.rank() == 4, InvalidModel, "expected heads in a tensor of rank 3 or 4, not {}", x.rank());
        return Ok(x.clone());
    };
    ensure!((1..1 << 20).contains(&heads), InvalidModel, "it has {heads} heads");
    let shape = [batch.clone(), length.clone(), Dim::of(heads), width.floor_div(&Dim::of(heads))];
    Ok(call.graph.reshape(x, &shape)?.move_axis(2, 1))
}

/// `[B, H, L, D]` with the rank of `like`.
pub(super) fn join_heads(call: &mut Call<'_, '_>, heads: &Tensor, like: &Tensor) -> Result<Tensor> {
    if like.rank() == 4 { Ok(heads.clone()) } else { call.graph.flatten_from(&heads.move_axis(1, 2), 2) }
}

/// `new` after the cache in input `index`, if there is one.
pub(super) fn after_past(call: &mut Call<'_, '_>, index: usize, new: Tensor) -> Result<Tensor> {
    match call.optional(index)? {
        Some(past) => {
            ensure!(past.rank() == 4, InvalidModel, "a cache must have rank 4, not {}", past.rank());
            call.graph.concat(&[past, new], 2)
        }
        None => Ok(new),
    }
}

/// What is added to the scores `[B, H, L, S]`, and which of them count at all. Both broadcast.
#[derive(Default)]
pub(super) struct Mask {
    bias: Option<Formula>,
    allowed: Option<Formula>,
    /// Whether a query from which every key is hidden gives zeros rather than NaN.
    pub zeroes_hidden_rows: bool,
}

impl Mask {
    pub fn add(&mut self, bias: impl Into<Formula>) {
        self.bias = self.bias.take().into_iter().chain([bias.into()]).reduce(|a, b| a + b);
    }

    pub fn allow_only(&mut self, allowed: impl Into<Formula>) {
        self.allowed = self.allowed.take().into_iter().chain([allowed.into()]).reduce(|a, b| a & b);
    }
}

/// How far each key lies after each query, as `[.., L, S]`, when the first query is at `offset` among the keys.
pub(super) fn lead(
    call: &mut Call<'_, '_>,
    [queries, keys]: [&Tensor; 2],
    offset: impl Into<Formula>,
) -> Result<Formula> {
    Ok(call.graph.iota(&keys.shape()[2])? - (call.graph.iota(&queries.shape()[2])?.insert_axis(1) + offset))
}

/// The result of attention, and its scores: plain, capped, masked, and after the softmax.
pub(super) struct Attended {
    pub result: Tensor,
    stages: [Tensor; 4],
}

/// Attends with heads `[B, H, L, D]`, of which several queries' may share one of the keys'. It reads the attributes
/// `scale` and `softcap`.
pub(super) fn attend(call: &mut Call<'_, '_>, heads: [&Tensor; 3], mask: Mask) -> Result<Attended> {
    let [queries, keys, values] = heads.map(|x| call.graph.widen_half(x));
    let (queries, keys) = (queries?, keys?);
    let (values, wide) = (call.graph.cast(&values?, queries.dtype())?, queries.dtype());
    let [batch, count, length, depth] = queries.shape() else { unreachable!("heads have four axes") };
    let (shared, group) = (&keys.shape()[1], count.floor_div(&keys.shape()[1]));
    call.graph.require_equal(count, &(shared * &group), "it has {} query heads, but whole groups make {}")?;
    call.graph.require_shape("the values", &values.remove_axis(3), &keys.shape()[..3])?;
    call.graph.require_equal(&keys.shape()[0], batch, "the keys have a batch of {}, but the queries of {}")?;

    let plain = call.graph.matmul(&queries.split_axis(1, shared, &group), &keys.insert_axis(2).move_axis(4, 3))?;
    let plain = call.graph.eval(match call.float("scale", 0.0) {
        0.0 => plain / Formula::from(depth).apply(Unary::Sqrt),
        scale => plain * scale,
    })?;
    let capped = match call.float("softcap", 0.0) {
        cap if cap > 0.0 => call.graph.eval((&plain / cap).apply(Unary::Tanh) * cap)?,
        _ => plain.clone(),
    };
    let bias = match (mask.allowed, mask.bias) {
        (Some(allowed), bias) => Some(allowed.choose(bias.map_or(0.into(), |bias| bias.to(wide)), f64::NEG_INFINITY)),
        (None, bias) => bias,
    };
    let in_groups = |call: &mut Call<'_, '_>, x: &Tensor, last: &Dim| {
        let x = call.graph.broadcast_to(x, &[batch, count, length, last].map(Dim::clone));
        x.map(|x| x.split_axis(1, shared, &group))
    };
    let (mut masked, mut is_hidden) = (capped.clone(), None);
    if let Some(bias) = bias {
        let bias = call.graph.eval(bias.to(wide))?;
        masked = in_groups(call, &bias, &keys.shape()[2]).and_then(|bias| call.graph.eval(masked + bias))?;
        if mask.zeroes_hidden_rows {
            let most =
                call.graph.reduce(Reduction::Max, &bias, Vec::from_iter(bias.rank().checked_sub(1)).as_slice())?;
            let hidden = call.graph.eval(most.equals(f64::NEG_INFINITY))?;
            is_hidden = Some(in_groups(call, &hidden, &Dim::ONE)?);
        }
    }
    let weights = call.graph.softmax(&masked, 4, false)?;
    let result = call.graph.matmul(&weights, &values.insert_axis(2))?;
    // Only the mask decides this, so NaN in a query that sees a key stays NaN.
    let [weights, result] = [weights, result].map(|rows| match &is_hidden {
        Some(is_hidden) => call.graph.eval(is_hidden.choose(0, rows)),
        None => Ok(rows),
    });
    let result = call.graph.reshape(&result?, &[batch, count, length, &values.shape()[3]].map(Dim::clone))?;
    Ok(Attended { result: call.graph.cast(&result, heads[0].dtype())?, stages: [plain, capped, masked, weights?] })
}

fn attention(call: &mut Call<'_, '_>) -> Result<Vec<Tensor>> {
    let [q, k, v] = call.first()?;
    let (queries, shared) = (split_heads(call, &q, call.int("q_num_heads", 0))?, call.int("kv_num_heads", 0));
    let (new_keys, new_values) = (split_heads(call, &k, shared)?, split_heads(call, &v, shared)?);
    let (keys, values) = (after_past(call, 4, new_keys.clone())?, after_past(call, 5, new_values)?);
    let (total, mut mask) = (&keys.shape()[2], Mask::default());
    if let Some(given) = call.optional(3)? {
        let is_flags = given.dtype() == DType::Bool;
        // From opset 24, a mask that is too short leaves out the last keys.
        let given = match given.rank().checked_sub(1).filter(|_| call.opset >= 24) {
            Some(last) => to_size(call, &given, last, total, if is_flags { 0.0 } else { f64::NEG_INFINITY })?,
            None => given,
        };
        if is_flags { mask.allow_only(given) } else { mask.add(given) }
    }
    let mut offset = Formula::from(total - &new_keys.shape()[2]);
    if let Some(lengths) = call.optional(6)? {
        call.graph.require_shape("the lengths", &lengths, &queries.shape()[..1])?;
        offset = lengths.along(0, 4) - &queries.shape()[2];
        mask.allow_only(call.graph.iota(total)?.below(lengths.along(0, 4)));
    }
    // Under a causal mask alone, every query sees the first key.
    mask.zeroes_hidden_rows = call.has_input(3) || call.has_input(6) || call.int("left_window_size", -1) >= 0;
    let lead = lead(call, [&queries, &keys], offset)?;
    let right = if call.flag("is_causal") { 0 } else { call.int("right_window_size", -1) };
    for (distance, most) in [(-&lead, call.int("left_window_size", -1)), (lead, right)] {
        if most >= 0 {
            mask.allow_only(!distance.above(most));
        }
    }
    let Attended { result, stages } = attend(call, [&queries, &keys, &values], mask)?;
    let mut outputs = vec![join_heads(call, &result, &q)?, keys.clone(), values];
    if call.has_output(3) {
        let mode = call.int("qk_matmul_output_mode", 0);
        let Some(scores) = stages.get(mode as usize) else {
            bail!(InvalidModel, "its qk_matmul_output_mode is {mode}")
        };
        let scores = call.graph.reshape(scores, &[&queries.shape()[..3], std::slice::from_ref(total)].concat())?;
        outputs.push(call.graph.cast(&scores, q.dtype())?);
    }
    Ok(outputs)
}

/// Rotates the leading pairs of features of `[B, H, L, D]` by angles whose cosines and sines are `[B, L, pairs]`.
pub(super) fn rotate(
    call: &mut Call<'_, '_>,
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
    call.graph.require_at_least(width, &used, "a head has {} features, but {} are to be rotated")?;
    let rotated = x.narrow(3, &Dim::ZERO, &used);
    let (axis, split) =
        if interleaved { (4, rotated.split_axis(3, &pairs, &two)) } else { (3, rotated.split_axis(3, &two, &pairs)) };
    let wide = if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    let [a, b] = [0, 1].map(|half| split.at(axis, half));
    let [cosine, sine] =
        angles.map(|part| call.graph.broadcast_to(&part.insert_axis(2), a.shape()).map(|part| part.to(wide)));
    let ([a, b], cosine, sine) = ([a.to(wide), b.to(wide)], cosine?, sine?);
    let [first, second] =
        [&a * &cosine - &b * &sine, a * sine + b * cosine].map(|half| call.graph.eval(half.to(x.dtype())));
    let mut parts = vec![first?, second?];
    if interleaved {
        let woven = call.graph.concat(&[parts[0].insert_axis(4), parts[1].insert_axis(4)], 4)?;
        parts = vec![call.graph.flatten_from(&woven, 3)?];
    }
    parts.extend((*width != used).then(|| x.narrow(3, &used, &(width - &used))));
    Ok(call.graph.concat(&parts, 3)?.move_axis(2, 1))
}

/// How many of the `width` angles that a cache has for each token the attribute `rotary_embedding_dim` asks for.
pub(super) fn rotated_pairs(call: &mut Call<'_, '_>, width: &Dim) -> Result<Dim> {
    let rotated @ 1.. = call.int("rotary_embedding_dim", 0) else { return Ok(width.clone()) };
    let pairs = Dim::of(rotated / 2);
    call.graph.require_at_least(width, &pairs, "a cache has {} angles for each token, but needs {}").map(|()| pairs)
}

fn rotary_embedding(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let (x, positions) = (call.input(0)?, call.optional(3)?);
    let [cosines, sines] = [1, 2].map(|input| {
        let cache = call.input(input)?;
        ensure!(cache.rank() >= 2, InvalidModel, "a cache of angles must have rank 2 or more, not {}", cache.rank());
        let last = cache.rank() - 1;
        let cache = cache.narrow(last, &Dim::ZERO, &rotated_pairs(call, &cache.shape()[last])?);
        positions.as_ref().map_or(Ok(cache.clone()), |positions| call.graph.gather(&cache, positions, 0))
    });
    let (heads, angles) = (split_heads(call, &x, call.int("num_heads", 0))?, [cosines?, sines?]);
    rotate(call, &heads, angles, call.flag("interleaved")).and_then(|rotated| join_heads(call, &rotated, &x))
}
