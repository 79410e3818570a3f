//! `GroupQueryAttention`, which writes each sequence's new keys and values into its own slots of a KV cache.

use tenstow_compiler::{Arithmetic, AttentionMask, Formula, QueryOffset, Tensor};
use tenstow_core::{DType, Result, ensure};
use tenstow_ir::dim::Dim;

use super::rotary::packed_angles_at;
use crate::lower::node::Node;
use crate::lower::operator::{Operator, many};
use crate::ops::attention::heads::{join_heads, split_heads, split_qkv};
use crate::ops::attention::scores::Attention;
use crate::ops::rotary::rotate;

pub(crate) const OPERATORS: &[Operator] = &[many("GroupQueryAttention", group_query_attention)
    .microsoft()
    .limits("No quantised cache, head sinks or `query_seqlens`. A sliding cache grows instead of sliding")];

/// The queries, keys and values, split into heads and never as half floats.
struct Heads {
    parts: [Tensor; 3],
    /// The heads of the queries and then of the keys as one tensor, if they were packed into one input.
    queries_and_keys: Option<Tensor>,
}

impl Heads {
    fn of(node: &mut Node<'_, '_>) -> Result<Self> {
        let counts = ["num_heads", "kv_num_heads", "kv_num_heads"].map(|name| node.int(name, 0));
        let x = node.input(0).and_then(|x| node.graph.widen_half(&x))?;
        let (parts, size) = match node.has_input(1) {
            true => (node.first()?, None),
            false => {
                let width = x.shape().last().cloned().unwrap_or_default();
                let size = width.floor_div(&(Dim::of(counts[1]) * 2 + counts[0]));
                (split_qkv(node, &x, counts.map(|count| &size * count))?, Some(size))
            }
        };
        let [queries, keys, values] = [0, 1, 2].map(|part| {
            let rank = parts[part].rank();
            ensure!(rank == 3, InvalidModel, "its input {part} must have rank 3, not {rank}");
            node.graph.widen_half(&parts[part]).and_then(|wide| split_heads(node, &wide, counts[part]))
        });
        let parts = [queries?, keys?, values?];
        let both = Dim::of(counts[0] + counts[1]);
        let joint = |size: Dim| x.narrow(2, &Dim::ZERO, &(&both * &size)).split_axis(2, &both, &size).move_axis(2, 1);
        Ok(Self { parts, queries_and_keys: size.map(joint) })
    }

    /// Applies RMS normalisation to each head of the queries and the keys, if the node has weights for that.
    fn normalize(&mut self, node: &mut Node<'_, '_>) -> Result<()> {
        for (part, input, epsilon) in [(0, 14, "q_norm_epsilon"), (1, 15, "k_norm_epsilon")] {
            let Some(weights) = node.optional(input)? else { continue };
            let epsilon = node.float(epsilon, node.float("qk_norm_epsilon", 1e-6) as f32);
            let x = self.parts[part].move_axis(1, 2);
            node.graph.require_shape("the norm weights", &weights, &x.shape()[3..])?;
            let normal = node.graph.normalize(&x, 3, epsilon as f32, false)?;
            self.parts[part] = node.graph.eval(normal * weights.to(x.dtype()))?.move_axis(2, 1);
            self.queries_and_keys = None;
        }
        Ok(())
    }

    /// The queries, keys and values, with the first two rotated by `angles`.
    fn rotated(self, node: &mut Node<'_, '_>, angles: &[Tensor; 2]) -> Result<[Tensor; 3]> {
        let ([queries, keys, values], interleaved) = (self.parts, node.flag("rotary_interleaved"));
        let Some(both) = self.queries_and_keys else {
            return Ok([
                rotate(node, &queries, angles, interleaved)?,
                rotate(node, &keys, angles, interleaved)?,
                values,
            ]);
        };
        let (both, count) = (rotate(node, &both, angles, interleaved)?, &queries.shape()[1]);
        Ok([both.narrow(1, &Dim::ZERO, count), both.narrow(1, count, &keys.shape()[1]), values])
    }
}

/// Where the new tokens go in the KV cache. Each sequence has its own length.
struct Tokens {
    /// The length of the longest sequence, with its new tokens.
    total: Dim,
    /// The number of new tokens in each sequence, `L`.
    length: Dim,
    /// Each sequence's length with its new tokens, as `[B, 1, 1, 1]`.
    ends: Tensor,
    /// Each sequence's length without its new tokens, as `[B, 1, 1, 1]`.
    starts: Tensor,
}

impl Tokens {
    fn of(node: &mut Node<'_, '_>, queries: &Tensor) -> Result<Self> {
        let (total, length) = (node.dim(6)?, queries.shape()[2].clone());
        node.graph.require_at_least(&total, &length, "its total length is {}, but it has {} new tokens")?;
        let last = node.input(5).and_then(|last| node.graph.reshape(&last, &queries.shape()[..1]))?;
        let ends = node.graph.eval(last.along(0, 4).to(DType::I64) + 1)?;
        // A first prompt may be padded on the right, and then ends before its last token.
        let starts = node.graph.eval((&ends - &length).at_least(0))?;
        Ok(Self { total, length, ends, starts })
    }

    /// The position by which each new token is rotated: from the input `position_ids`, or else the token's slot.
    fn rotary_positions(&self, node: &mut Node<'_, '_>) -> Result<Tensor> {
        let slots =
            node.graph.iota(&self.length).and_then(|token| node.graph.eval(self.starts.permute([0, 3]) + token))?;
        let Some(given) = node.optional(9)? else { return Ok(slots) };
        let given = node.graph.broadcast_to(&given, slots.shape())?;
        // The positions of a first prompt count up from the very first that is given.
        let first = [0, 1]
            .into_iter()
            .fold(given.clone(), |given, axis| given.narrow(axis, &Dim::ZERO, &given.shape()[axis].at_most(&Dim::ONE)));
        let first = node.graph.broadcast_to(&first, slots.shape())?;
        node.graph.eval(Formula::from(&self.total).equals(&self.length).choose(first + slots, given))
    }

    /// The KV cache in input `input` with the keys or values `new` in their slots. It grows if it must.
    fn append(&self, node: &mut Node<'_, '_>, input: usize, new: &Tensor) -> Result<Tensor> {
        let past = match node.optional(input)? {
            Some(past) => past,
            None => node.graph.full(node.value(0)?.dtype(), 0, new.narrow(2, &Dim::ZERO, &Dim::ZERO).shape())?,
        };
        ensure!(past.rank() == 4, InvalidModel, "a cache must have rank 4, not {}", past.rank());
        node.graph.require_equal(&new.shape()[2], &self.length, "it has {} new keys or values, but {} queries")?;
        if node.flag("sliding_window_cache") {
            let message = "its sliding cache has {} slots, but must still hold all {} earlier tokens";
            node.graph.require_at_least(&past.shape()[2], &(&self.total - &self.length), message)?;
        }
        node.graph.kv_append(&past, new, &self.starts, &self.total.at_least(&past.shape()[2]))
    }

    /// The mask from each sequence's length, the attributes `causal` and `local_window_size`, and the input bias.
    fn mask(&self, node: &mut Node<'_, '_>) -> Result<AttentionMask> {
        let (is_causal, window) = (node.int("causal", 1) != 0, usize::try_from(node.int("local_window_size", -1)).ok());
        ensure!(is_causal || window.is_none(), InvalidModel, "local_window_size needs a causal mask");
        // A window counts the query's own position, so one of size 0 has no keys.
        let lengths = if window == Some(0) { node.graph.eval(self.ends.at_most(0))? } else { self.ends.clone() };
        Ok(AttentionMask {
            bias: node.optional(10)?,
            before: window.map(|window| window.saturating_sub(1)),
            after: is_causal.then_some(0),
            offset: QueryOffset::Each(self.starts.clone()),
            lengths: Some(lengths),
            ..AttentionMask::default()
        })
    }
}

fn group_query_attention(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    node.refuse(&["kv_cache_bit_width", "qk_output"], 16..)?;
    node.refuse(&[], 11..14)?;
    ensure!(node.int("smooth_softmax", 0) != 1, Unsupported, "smooth_softmax is not supported");
    let mut heads = Heads::of(node)?;
    heads.normalize(node)?;
    let tokens = Tokens::of(node, &heads.parts[0])?;
    let [queries, keys, values] = if node.flag("do_rotary") {
        let angles = tokens.rotary_positions(node).and_then(|positions| packed_angles_at(node, 7, &positions))?;
        heads.rotated(node, &angles)?
    } else {
        heads.parts
    };
    let (present, mask) = ([tokens.append(node, 3, &keys)?, tokens.append(node, 4, &values)?], tokens.mask(node)?);
    // A bias has no columns for the slots that no sequence has reached.
    let used = |all: &Tensor| if mask.bias.is_some() { all.narrow(2, &Dim::ZERO, &tokens.total) } else { all.clone() };
    let [keys, values] = present.each_ref().map(used);
    // The window of a token in the padding can miss every key.
    let may_hide_rows = mask.before.is_some() || mask.bias.is_some();
    let mut attention = Attention::new(node, [&queries, &keys, &values], mask)?;
    if may_hide_rows {
        attention.zero_hidden_rows(node)?;
    }
    let (result, like) = (attention.result(node, true)?, node.input(0)?);
    Ok([join_heads(node, &result, &like)?].into_iter().chain(present).collect())
}
