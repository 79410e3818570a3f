//! `Attention` and `MultiHeadAttention`, as ONNX Runtime's optimiser and model builder write them.

use tenstow_compiler::{Arithmetic, AttentionMask, Formula, QueryOffset, Tensor};
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use crate::lower::node::Node;
use crate::lower::operator::{Operator, many};
use crate::ops::attention::heads::{append_to_past, join_heads, split_heads, split_qkv};
use crate::ops::attention::scores::{Attention, as_bias};

pub(crate) const OPERATORS: &[Operator] = &[
    many("Attention", projected_attention).microsoft().limits("No shared cache buffer, and no `do_rotary`"),
    many("MultiHeadAttention", multi_head_attention).microsoft().limits("No packed inputs, and no shared cache buffer"),
];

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

/// `padding`, which has only flags and a bias, under a causal mask for `length` queries that follow `past` of `total`
/// keys. A later key gets the lowest number instead of what its flag would give it, and then its bias.
fn causal(node: &mut Node<'_, '_>, padding: AttentionMask, [length, past, total]: [&Dim; 3]) -> Result<AttentionMask> {
    let offset = QueryOffset::Size(past.clone());
    let band = AttentionMask { after: Some(0), offset, fill: f32::MIN, ..AttentionMask::default() };
    let Some(flags) = padding.flags else { return Ok(AttentionMask { bias: padding.bias, ..band }) };
    let filtered = node.graph.eval(flags.choose(0, f64::from(padding.fill)).to(DType::F32))?;
    let band = AttentionMask { bias: Some(filtered), replaces: true, ..band };
    let Some(bias) = padding.bias else { return Ok(band) };
    let whole = as_bias(node, &band, length, total)?.expect("there is a bias");
    Ok(AttentionMask { bias: Some(node.graph.eval(whole + bias.to(DType::F32))?), ..AttentionMask::default() })
}

/// Attention under the key padding mask in input `padding_input`, the attention bias and the attribute `unidirectional`.
/// The last `new_keys` of the keys are not from the KV cache.
fn attend(node: &mut Node<'_, '_>, heads: [&Tensor; 3], new_keys: &Dim, padding_input: usize) -> Result<Tensor> {
    let [queries, keys, values] = heads;
    let (length, total) = (&queries.shape()[2], &keys.shape()[2]);
    let fill = node.float("mask_filter_value", -10_000.0) as f32;
    let mut mask = AttentionMask { bias: node.optional(5)?, fill, ..AttentionMask::default() };
    if let Some(padding) = node.optional(padding_input)? {
        mask.flags =
            Some(unpadded(node, &padding, &queries.shape()[0], total).and_then(|flags| node.graph.eval(flags))?);
    }
    let (is_causal, past) = (node.flag("unidirectional"), total - new_keys);
    if !is_causal || node.graph.simplify(&(length - new_keys)).is_nonnegative() {
        let mask = if is_causal { causal(node, mask, [length, &past, total])? } else { mask };
        return Attention::new(node, heads, mask)?.result(node, true);
    }
    // The last query sees every key, even if there are more new keys than queries.
    let (last, mut parts) = ((length - 1).at_least(&Dim::ZERO), Vec::new());
    let scores = [&queries.shape()[..3], std::slice::from_ref(total)].concat();
    for (first, count, is_causal) in [(Dim::ZERO, last.clone(), true), (last.clone(), length - &last, false)] {
        let rows = |part: &Tensor| node.graph.broadcast_to(part, &scores).map(|part| part.narrow(2, &first, &count));
        let mask = mask.clone().try_map(rows)?;
        let mask = if is_causal { causal(node, mask, [&count, &past, total])? } else { mask };
        parts.push(Attention::new(node, [&queries.narrow(2, &first, &count), keys, values], mask)?.result(node, true)?);
    }
    node.graph.concat(&parts, 2)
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
    let result = attend(node, [&queries, &keys, &values], &queries.shape()[2], 3)?;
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
    let result = attend(node, [&heads[0], &keys, &values], &heads[1].shape()[2], 4)?;
    Ok(vec![join_heads(node, &result, &inputs[0])?, keys, values])
}
