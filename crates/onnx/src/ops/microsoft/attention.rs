//! The attention operators that ONNX Runtime's optimiser and model builder write.

use tenstow_compiler::{Arithmetic, Formula, Tensor};
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use crate::lower::node::Node;
use crate::lower::operator::{Operator, many, one};
use crate::ops::attention::{Mask, append_to_past, attend, join_heads, key_distance, split_heads};
use crate::ops::padding::to_size;
use crate::ops::rotary::{rotate, rotated_pairs};

pub(crate) const OPERATORS: &[Operator] = &[
    many("Attention", projected_attention).microsoft().limits("No shared cache buffer, and no `do_rotary`"),
    many("GroupQueryAttention", group_query_attention)
        .microsoft()
        .limits("No quantised or sliding cache, head sinks, norm weights or `query_seqlens`"),
    many("MultiHeadAttention", multi_head_attention).microsoft().limits("No packed inputs, and no shared cache buffer"),
    one("RotaryEmbedding", rotary_embedding).microsoft().limits("No packed batches"),
];

/// Splits the last axis of `x` into queries, keys and values of the given `sizes`.
fn split_qkv(node: &mut Node<'_, '_>, x: &Tensor, sizes: [Dim; 3]) -> Result<[Tensor; 3]> {
    let Some(whole) = x.shape().last() else { bail!(InvalidModel, "a scalar holds no queries, keys and values") };
    let (starts, least) =
        ([Dim::ZERO, sizes[0].clone(), &sizes[0] + &sizes[1]], sizes[0].at_most(&sizes[1]).at_most(&sizes[2]));
    node.graph.require_at_least(&least, &Dim::ZERO, "a part would have size {}, which is less than {}")?;
    node.graph.require_equal(
        whole,
        &(&starts[2] + &sizes[2]),
        "it has {} features, but queries, keys and values need {}",
    )?;
    Ok([0, 1, 2].map(|part| x.narrow(x.rank() - 1, &starts[part], &sizes[part])))
}

/// Flags the keys that are not padding, from a key padding mask in any of ONNX Runtime's forms.
fn unpadded(node: &mut Node<'_, '_>, padding: &Tensor, batch: &Dim, total: &Dim) -> Result<Formula> {
    Ok(match padding.shape() {
        // The mask lists where each sequence ends. It may go on with their starts, or with offsets for packed batches.
        [count] => {
            let (message, key) = ("the mask has {} lengths, but the batch has size {}", node.graph.iota(total)?);
            let mismatch = (count - batch) * (count - batch * 2) * (count - batch * 3 - 2);
            node.graph.require_zero(&mismatch, message, &[count.clone(), batch.clone()])?;
            let [ends, starts] =
                [Dim::ZERO, count - batch].map(|first| padding.narrow(0, &first, batch).along(0, 4).to(DType::I64));
            key.below(ends) & !(key.below(starts) & Formula::from(count).equals(batch * 2))
        }
        // A mask with a single column, which would broadcast over the keys, hides none of them.
        [_, keys] => padding.insert_axis(1).insert_axis(1).above(0) | Formula::from(keys).below(total),
        [_, _, _] => padding.insert_axis(1).above(0),
        _ => bail!(Unsupported, "a mask of rank {} is not supported", padding.rank()),
    })
}

/// Builds the mask from the node's key padding mask, its attention bias and its attribute `unidirectional`. The first
/// `past` keys come from the KV cache.
fn mask_of(
    node: &mut Node<'_, '_>,
    queries: &Tensor,
    keys: &Tensor,
    past: &Dim,
    padding_input: usize,
    bias_input: usize,
) -> Result<Mask> {
    let (mut mask, mut hiding) = (Mask::default(), None);
    let wide = if queries.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    if let Some(padding) = node.optional(padding_input)? {
        let counts = unpadded(node, &padding, &queries.shape()[0], &keys.shape()[2])?;
        hiding = Some(counts.choose(0, node.float("mask_filter_value", -10_000.0)).to(wide));
    }
    if node.flag("unidirectional") {
        // The last query sees every key, even if there are more new keys than queries.
        let length = &queries.shape()[2];
        let is_last = node.graph.iota(length)?.insert_axis(1).equals(length - 1);
        let is_seen = key_distance(node, queries, keys, past)?.below(1) | is_last;
        hiding = Some(is_seen.choose(hiding.unwrap_or(0.into()), f64::from(f32::MIN)).to(wide));
    }
    hiding.into_iter().chain(node.optional(bias_input)?.map(|bias| bias.to(wide))).for_each(|part| mask.add(part));
    Ok(mask)
}

/// Lowers `com.microsoft.Attention`, which projects its input to queries, keys and values itself.
fn projected_attention(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    node.refuse(&["do_rotary", "past_present_share_buffer"], 6..)?;
    let [x, weights] = node.first()?;
    ensure!((x.rank(), weights.rank()) == (3, 2), InvalidModel, "it needs an input of rank 3 and weights of rank 2");
    let mut projected = node.graph.matmul(&x, &weights)?;
    if let Some(bias) = node.optional(2)? {
        node.graph.require_shape("the bias", &bias, &weights.shape()[1..])?;
        projected = node.graph.eval(projected + bias)?;
    }
    let sizes = match node.ints("qkv_hidden_sizes") {
        Some(&[queries, keys, values]) => [queries, keys, values].map(Dim::of),
        _ => std::array::from_fn(|_| weights.shape()[1].floor_div(&Dim::of(3))),
    };
    let [queries, keys, values] =
        split_qkv(node, &projected, sizes)?.map(|part| split_heads(node, &part, node.int("num_heads", 0)));
    let (queries, mut keys, mut values, mut present) = (queries?, keys?, values?, None);
    if node.has_input(4) || node.has_output(1) {
        let new = node.graph.concat(&[keys.insert_axis(0), values.insert_axis(0)], 0)?;
        let both = node.optional(4)?.map_or(Ok(new.clone()), |past| {
            ensure!(past.rank() == 5, InvalidModel, "its past must have rank 5, not {}", past.rank());
            node.graph.concat(&[past, new], 3)
        })?;
        (keys, values, present) = (both.at(0, 0), both.at(0, 1), Some(both));
    }
    let mask = mask_of(node, &queries, &keys, &(&keys.shape()[2] - &queries.shape()[2]), 3, 5)?;
    let result = attend(node, [&queries, &keys, &values], mask)?.result;
    Ok([join_heads(node, &result, &x)?].into_iter().chain(present).collect())
}

fn multi_head_attention(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    node.refuse(&[], 8..)?;
    ensure!(node.has_input(2) && node.value(0)?.shape().len() == 3, Unsupported, "packed inputs are not supported");
    let (inputs, mut heads) = (node.first::<3>()?, Vec::new());
    let biases = match node.optional(3)? {
        Some(bias) if bias.rank() == 1 => {
            let width = &inputs[0].shape()[2];
            split_qkv(node, &bias, [width.clone(), width.clone(), &bias.shape()[0] - width * 2])?.map(Some)
        }
        Some(bias) => bail!(InvalidModel, "its bias must have rank 1, not {}", bias.rank()),
        None => Default::default(),
    };
    for (input, bias) in inputs.iter().zip(biases) {
        // Keys and values that are already split into heads include their bias.
        let biased =
            bias.filter(|_| input.rank() == 3).map_or(Ok(input.clone()), |bias| node.graph.eval(input + bias))?;
        heads.push(split_heads(node, &biased, node.int("num_heads", 0))?);
    }
    let (keys, values) = (append_to_past(node, 6, heads[1].clone())?, append_to_past(node, 7, heads[2].clone())?);
    let mask = mask_of(node, &heads[0], &keys, &(&keys.shape()[2] - &heads[1].shape()[2]), 4, 5)?;
    let result = attend(node, [&heads[0], &keys, &values], mask)?.result;
    Ok(vec![join_heads(node, &result, &inputs[0])?, keys, values])
}

/// The queries, keys and values of `GroupQueryAttention`, split into heads. All three may be packed into the first
/// input.
fn grouped_heads(node: &mut Node<'_, '_>) -> Result<[Tensor; 3]> {
    let (x, counts) = (node.input(0)?, ["num_heads", "kv_num_heads", "kv_num_heads"].map(|name| node.int(name, 0)));
    ensure!(x.rank() == 3, InvalidModel, "its input must have rank 3, not {}", x.rank());
    let parts = match node.has_input(1) {
        true => node.first()?,
        false => {
            let head_size = x.shape()[2].floor_div(&(Dim::of(counts[1]) * 2 + counts[0]));
            split_qkv(node, &x, counts.map(|count| &head_size * count))?
        }
    };
    let [queries, keys, values] = [0, 1, 2].map(|part| split_heads(node, &parts[part], counts[part]));
    Ok([queries?, keys?, values?])
}

/// Where the new tokens of a `GroupQueryAttention` node go in the KV cache. Each sequence has its own length.
struct Tokens {
    /// The length of the longest sequence, with its new tokens.
    total: Dim,
    /// The number of new tokens in each sequence, `L`.
    length: Dim,
    /// Each sequence's length with its new tokens, as `[B, 1]`.
    ends: Tensor,
    /// Each sequence's length without its new tokens, as `[B, 1]`.
    pasts: Tensor,
    /// Each new token's slot in the KV cache, as `[B, L]`.
    slots: Tensor,
}

impl Tokens {
    /// The position by which each new token is rotated: from the input `position_ids`, or else the token's slot.
    fn rotary_positions(&self, node: &mut Node<'_, '_>) -> Result<Tensor> {
        let Some(given) = node.optional(9)? else { return Ok(self.slots.clone()) };
        let given = node.graph.broadcast_to(&given, self.slots.shape())?;
        // The positions of a first prompt count up from the very first that is given.
        let first = [0, 1]
            .into_iter()
            .fold(given.clone(), |given, axis| given.narrow(axis, &Dim::ZERO, &given.shape()[axis].at_most(&Dim::ONE)));
        let first = node.graph.broadcast_to(&first, self.slots.shape())?;
        node.graph.eval(Formula::from(&self.total).equals(&self.length).choose(first + &self.slots, given))
    }

    /// Writes the keys or values `new` into their slots of the KV cache in input `input`, which grows if it must.
    fn update_kv_cache(&self, node: &mut Node<'_, '_>, input: usize, new: &Tensor) -> Result<Tensor> {
        let past = node.optional(input)?.unwrap_or_else(|| new.narrow(2, &Dim::ZERO, &Dim::ZERO));
        ensure!(past.rank() == 4, InvalidModel, "a cache must have rank 4, not {}", past.rank());
        // A KV cache may have unused slots, and what they hold must reach no output.
        let is_used = node.graph.iota(&past.shape()[2])?.along(2, 4).below(self.pasts.insert_axis(1).insert_axis(1));
        let past =
            node.graph.eval(is_used.choose(&past, 0)).and_then(|used| node.graph.broadcast_to(&used, past.shape()))?;
        let room = to_size(node, &past, 2, &self.total.at_least(&past.shape()[2]), 0.0)?;
        let slots = node.graph.broadcast_to(&self.slots.insert_axis(1), &new.shape()[..3])?;
        node.graph.scatter_tuples([&room, &slots.insert_axis(3), new], 2, None)
    }

    /// The mask from each sequence's length, the attributes `causal` and `local_window_size`, and the input bias.
    fn mask(&self, node: &mut Node<'_, '_>, queries: &Tensor, keys: &Tensor) -> Result<Mask> {
        let ahead = key_distance(node, queries, keys, self.pasts.insert_axis(1).insert_axis(1))?;
        let mut mask = Mask::default();
        mask.allow_only(node.graph.iota(&self.total)?.below(self.ends.insert_axis(1).insert_axis(1)));
        if node.int("causal", 1) != 0 {
            mask.allow_only(ahead.below(1));
        }
        // The window of a token in the padding can miss every key.
        if let window @ 0.. = node.int("local_window_size", -1) {
            mask.allow_only(ahead.above(-window));
            mask.zeroes_hidden_rows = true;
        }
        if let Some(bias) = node.optional(10)? {
            mask.add(bias);
            mask.zeroes_hidden_rows = true;
        }
        Ok(mask)
    }
}

fn group_query_attention(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    node.refuse(&["kv_cache_bit_width", "sliding_window_cache", "qk_output"], 11..)?;
    ensure!(node.int("smooth_softmax", 0) != 1, Unsupported, "smooth_softmax is not supported");
    let ([mut queries, mut keys, values], total) = (grouped_heads(node)?, node.dim(6)?);
    let [batch, _, length, _] = &queries.shape().to_vec()[..] else { unreachable!("heads have four axes") };
    node.graph.require_at_least(&total, length, "its total length is {}, but it has {} new tokens")?;
    let ends = node.input(5).and_then(|last| node.graph.reshape(&last, &[batch.clone(), Dim::ONE]))?;
    let ends = node.graph.eval(ends.to(DType::I64) + 1)?;
    // A first prompt may be padded on the right, and then ends before its last token.
    let pasts = node.graph.eval((&ends - length).at_least(0))?;
    let slots = node.graph.iota(length).and_then(|token| node.graph.eval(&pasts + token))?;
    let tokens = Tokens { total, length: length.clone(), ends, pasts, slots };
    if node.flag("do_rotary") {
        let positions = tokens.rotary_positions(node)?;
        let (angles, interleaved) = (packed_angles_at(node, 7, &positions)?, node.flag("rotary_interleaved"));
        (queries, keys) =
            (rotate(node, &queries, angles.clone(), interleaved)?, rotate(node, &keys, angles, interleaved)?);
    }
    let [keys, values] = [(3, keys), (4, values)].map(|(input, new)| tokens.update_kv_cache(node, input, &new));
    let present = [keys?, values?];
    let [keys, values] = present.each_ref().map(|kv_cache| kv_cache.narrow(2, &Dim::ZERO, &tokens.total));
    let mask = tokens.mask(node, &queries, &keys)?;
    let (result, like) = (attend(node, [&queries, &keys, &values], mask)?.result, node.input(0)?);
    Ok([join_heads(node, &result, &like)?].into_iter().chain(present).collect())
}

/// Gathers the rows at `positions` from the tables of cosines and sines, which are inputs `first` and `first + 1`. ONNX
/// Runtime reads a table as rows of just the pairs that it rotates, however wide the table is.
fn packed_angles_at(node: &mut Node<'_, '_>, first: usize, positions: &Tensor) -> Result<[Tensor; 2]> {
    let [cosines, sines] = [first, first + 1].map(|input| {
        let table = node.input(input)?;
        let [rows, width] = table.shape() else {
            bail!(InvalidModel, "a cache of angles must have rank 2, not {}", table.rank());
        };
        let pairs = rotated_pairs(node, width)?;
        let used = node.graph.flatten_from(&table, 0)?.narrow(0, &Dim::ZERO, &(rows * &pairs));
        node.graph.gather(&used.split_axis(0, rows, &pairs), positions, 0)
    });
    Ok([cosines?, sines?])
}

fn rotary_embedding(node: &mut Node<'_, '_>) -> Result<Tensor> {
    node.refuse(&["is_packed_batching"], 4..)?;
    let [x, mut positions, cosines] = node.first()?;
    let heads = match (x.shape(), node.int("num_heads", 0), cosines.shape()) {
        ([batch, length, width], 0, [_, pairs]) => {
            let shape = [batch.clone(), length.clone(), width.floor_div(&(pairs * 2)), pairs * 2];
            node.graph.reshape(&x, &shape)?.move_axis(2, 1)
        }
        (_, count, _) => split_heads(node, &x, count)?,
    };
    // A single position is that of the first token.
    if positions.rank() < 2 {
        let (first, tokens) = (node.scalar(1)?, node.graph.iota(&heads.shape()[2])?);
        positions = node.graph.eval(tokens.insert_axis(0) + first)?;
    }
    let angles = packed_angles_at(node, 2, &positions)?;
    rotate(node, &heads, angles, node.flag("interleaved")).and_then(|rotated| join_heads(node, &rotated, &x))
}
