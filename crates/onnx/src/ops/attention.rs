//! The `Attention` operator, and the parts that all attention operators share.
//!
//! Scaled dot-product attention is spelt out here, and the compiler fuses it unless its scores are an output. In
//! shapes, `B` is the batch, `H` the heads, `L` the queries, `S` the keys and `D` the head size.

use tenstow_compiler::{Arithmetic, Formula, Tensor};
use tenstow_core::primitive::{Reduction, Unary};
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::padding::to_size;
use crate::lower::node::Node;
use crate::lower::operator::{Operator, many};

pub(super) const OPERATORS: &[Operator] = &[many("Attention", attention).since(23)];

/// Views `[B, L, H * D]` as `[B, H, L, D]`. A tensor of rank 4 is already split, and is returned as it is.
pub(super) fn split_heads(node: &mut Node<'_, '_>, x: &Tensor, heads: i64) -> Result<Tensor> {
    let [batch, length, width] = x.shape() else {
        ensure!(x.rank() == 4, InvalidModel, "expected heads in a tensor of rank 3 or 4, not {}", x.rank());
        return Ok(x.clone());
    };
    ensure!((1..1 << 20).contains(&heads), InvalidModel, "it has {heads} heads");
    let shape = [batch.clone(), length.clone(), Dim::of(heads), width.floor_div(&Dim::of(heads))];
    Ok(node.graph.reshape(x, &shape)?.move_axis(2, 1))
}

/// Reverses [`split_heads`]: `[B, H, L, D]` becomes `[B, L, H * D]`, unless `like` has rank 4.
pub(super) fn join_heads(node: &mut Node<'_, '_>, heads: &Tensor, like: &Tensor) -> Result<Tensor> {
    if like.rank() == 4 { Ok(heads.clone()) } else { node.graph.flatten_from(&heads.move_axis(1, 2), 2) }
}

/// Appends `new` to the KV cache in input `index`, or returns `new` alone if that input is left out.
pub(super) fn append_to_past(node: &mut Node<'_, '_>, index: usize, new: Tensor) -> Result<Tensor> {
    match node.optional(index)? {
        Some(past) => {
            ensure!(past.rank() == 4, InvalidModel, "a cache must have rank 4, not {}", past.rank());
            node.graph.concat(&[past, new], 2)
        }
        None => Ok(new),
    }
}

/// An attention mask: a bias to add to the scores `[B, H, L, S]`, and flags for the scores that count. Both broadcast.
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

/// How many positions each key lies after each query, as `[.., L, S]`. The first query is at position `offset` among
/// the keys.
pub(super) fn key_distance(
    node: &mut Node<'_, '_>,
    queries: &Tensor,
    keys: &Tensor,
    offset: impl Into<Formula>,
) -> Result<Formula> {
    Ok(node.graph.iota(&keys.shape()[2])? - (node.graph.iota(&queries.shape()[2])?.insert_axis(1) + offset))
}

/// The result of attention, with its scores after each stage.
pub(super) struct Attended {
    pub result: Tensor,
    /// The scaled products of queries and keys.
    plain: Tensor,
    /// The scores after `softcap`.
    capped: Tensor,
    /// The scores after the mask.
    masked: Tensor,
    /// The scores after the softmax.
    weights: Tensor,
}

/// Computes scaled dot-product attention with the attributes `scale` and `softcap`. `heads` holds the queries, keys and
/// values as `[B, H, L, D]`. Several query heads may share a key head (grouped-query attention).
pub(super) fn attend(node: &mut Node<'_, '_>, heads: [&Tensor; 3], mask: Mask) -> Result<Attended> {
    let [queries, keys, values] = heads.map(|x| node.graph.widen_half(x));
    let (queries, keys) = (queries?, keys?);
    let (values, wide) = (node.graph.cast(&values?, queries.dtype())?, queries.dtype());
    let [batch, count, length, head_size] = queries.shape() else { unreachable!("heads have four axes") };
    let (shared, group) = (&keys.shape()[1], count.floor_div(&keys.shape()[1]));
    node.graph.require_equal(count, &(shared * &group), "it has {} query heads, but whole groups make {}")?;
    node.graph.require_shape("the values", &values.remove_axis(3), &keys.shape()[..3])?;
    node.graph.require_equal(&keys.shape()[0], batch, "the keys have a batch of {}, but the queries of {}")?;

    let plain = node.graph.matmul(&queries.split_axis(1, shared, &group), &keys.insert_axis(2).move_axis(4, 3))?;
    let plain = node.graph.eval(match node.float("scale", 0.0) {
        0.0 => plain / Formula::from(head_size).apply(Unary::Sqrt),
        scale => plain * scale,
    })?;
    let capped = match node.float("softcap", 0.0) {
        cap if cap > 0.0 => node.graph.eval((&plain / cap).apply(Unary::Tanh) * cap)?,
        _ => plain.clone(),
    };
    let bias = match (mask.allowed, mask.bias) {
        (Some(allowed), bias) => Some(allowed.choose(bias.map_or(0.into(), |bias| bias.to(wide)), f64::NEG_INFINITY)),
        (None, bias) => bias,
    };
    let in_groups = |node: &mut Node<'_, '_>, x: &Tensor, last: &Dim| {
        let x = node.graph.broadcast_to(x, &[batch, count, length, last].map(Dim::clone));
        x.map(|x| x.split_axis(1, shared, &group))
    };
    let (mut masked, mut is_hidden) = (capped.clone(), None);
    if let Some(bias) = bias {
        let bias = node.graph.eval(bias.to(wide))?;
        masked = in_groups(node, &bias, &keys.shape()[2]).and_then(|bias| node.graph.eval(masked + bias))?;
        if mask.zeroes_hidden_rows {
            let most =
                node.graph.reduce(Reduction::Max, &bias, Vec::from_iter(bias.rank().checked_sub(1)).as_slice())?;
            let hidden = node.graph.eval(most.equals(f64::NEG_INFINITY))?;
            is_hidden = Some(in_groups(node, &hidden, &Dim::ONE)?);
        }
    }
    let weights = node.graph.softmax(&masked, 4, false)?;
    let result = node.graph.matmul(&weights, &values.insert_axis(2))?;
    // Only the mask decides which rows become zero, so NaN in a query that sees a key stays NaN.
    let [weights, result] = [weights, result].map(|rows| match &is_hidden {
        Some(is_hidden) => node.graph.eval(is_hidden.choose(0, rows)),
        None => Ok(rows),
    });
    let result = node.graph.reshape(&result?, &[batch, count, length, &values.shape()[3]].map(Dim::clone))?;
    Ok(Attended { result: node.graph.cast(&result, heads[0].dtype())?, plain, capped, masked, weights: weights? })
}

/// The mask of an `Attention` node, from its inputs `attn_mask` and `nonpad_kv_seqlen`, its causality and its window.
/// The last `new_keys` of the keys are not from the KV cache.
fn attention_mask(node: &mut Node<'_, '_>, queries: &Tensor, keys: &Tensor, new_keys: &Dim) -> Result<Mask> {
    let (total, mut mask) = (&keys.shape()[2], Mask::default());
    if let Some(given) = node.optional(3)? {
        let is_flags = given.dtype() == DType::Bool;
        // From opset 24, a mask that is too short leaves out the last keys.
        let given = match given.rank().checked_sub(1).filter(|_| node.opset >= 24) {
            Some(last) => to_size(node, &given, last, total, if is_flags { 0.0 } else { f64::NEG_INFINITY })?,
            None => given,
        };
        if is_flags { mask.allow_only(given) } else { mask.add(given) }
    }
    let mut offset = Formula::from(total - new_keys);
    if let Some(lengths) = node.optional(6)? {
        node.graph.require_shape("the lengths", &lengths, &queries.shape()[..1])?;
        offset = lengths.along(0, 4) - &queries.shape()[2];
        mask.allow_only(node.graph.iota(total)?.below(lengths.along(0, 4)));
    }
    // Under a causal mask alone, every query sees the first key.
    mask.zeroes_hidden_rows = node.has_input(3) || node.has_input(6) || node.int("left_window_size", -1) >= 0;
    let ahead = key_distance(node, queries, keys, offset)?;
    let right = if node.flag("is_causal") { 0 } else { node.int("right_window_size", -1) };
    for (distance, most) in [(-&ahead, node.int("left_window_size", -1)), (ahead, right)] {
        if most >= 0 {
            mask.allow_only(!distance.above(most));
        }
    }
    Ok(mask)
}

fn attention(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    let [q, k, v] = node.first()?;
    let (queries, shared) = (split_heads(node, &q, node.int("q_num_heads", 0))?, node.int("kv_num_heads", 0));
    let (new_keys, new_values) = (split_heads(node, &k, shared)?, split_heads(node, &v, shared)?);
    let (keys, values) = (append_to_past(node, 4, new_keys.clone())?, append_to_past(node, 5, new_values)?);
    let total = &keys.shape()[2];
    let mask = attention_mask(node, &queries, &keys, &new_keys.shape()[2])?;
    let attended = attend(node, [&queries, &keys, &values], mask)?;
    let mut outputs = vec![join_heads(node, &attended.result, &q)?, keys.clone(), values];
    if node.has_output(3) {
        let scores = match node.int("qk_matmul_output_mode", 0) {
            0 => &attended.plain,
            1 => &attended.capped,
            2 => &attended.masked,
            3 => &attended.weights,
            mode => bail!(InvalidModel, "its qk_matmul_output_mode is {mode}"),
        };
        let scores = node.graph.reshape(scores, &[&queries.shape()[..3], std::slice::from_ref(total)].concat())?;
        outputs.push(node.graph.cast(&scores, q.dtype())?);
    }
    Ok(outputs)
}
