//! `Attention` and `MultiHeadAttention`, as ONNX Runtime's optimiser and model builder write them.

use tenstow_compiler::{Arithmetic, AttentionMask, Formula, Quantized, QueryOffset, Tensor};
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use crate::lower::node::Node;
use crate::lower::operator::{Operator, many};
use crate::ops::attention::heads::{append_to_past, join_heads, split_heads, split_qkv};
use crate::ops::attention::scores::{Attention, as_bias};
use crate::ops::quantized::zero_point;

pub(crate) const OPERATORS: &[Operator] = &[
    many("Attention", projected_attention).microsoft().limits("No shared cache buffer, and no `do_rotary`"),
    many("MultiHeadAttention", multi_head_attention).microsoft().limits("No shared cache buffer"),
    many("QAttention", quantized_attention).microsoft().on_host().limits("As `Attention`"),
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

/// The optional masks of an attention operator.
struct Masks {
    /// The key padding mask.
    padding: Option<Tensor>,
    bias: Option<Tensor>,
}

/// Attention under `masks` and the attribute `unidirectional`.
/// The last `new_keys` of the keys are not from the KV cache.
fn attend(node: &mut Node<'_, '_>, heads: [&Tensor; 3], new_keys: &Dim, masks: Masks) -> Result<Tensor> {
    let [queries, keys, values] = heads;
    let (length, total) = (&queries.shape()[2], &keys.shape()[2]);
    let fill = node.float("mask_filter_value", -10_000.0) as f32;
    let mut mask = AttentionMask { bias: masks.bias, fill, ..AttentionMask::default() };
    if let Some(padding) = masks.padding {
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
    let masks = Masks { padding: node.optional(3)?, bias: node.optional(5)? };
    node.graph.matmul(&x, &weights).and_then(|projected| attend_to_projection(node, projected, masks, 4))
}

/// Lowers `QAttention`, whose projection multiplies bytes. The rest is in floats.
fn quantized_attention(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    node.refuse(&["do_rotary", "past_present_share_buffer"], 9..)?;
    let [x, weights, _, x_scale, weights_scale] = node.first()?;
    ensure!((x.rank(), weights.rank()) == (3, 2), InvalidModel, "it needs an input of rank 3 and weights of rank 2");
    let zeros = [zero_point(node, 6, x.dtype())?, zero_point(node, 7, weights.dtype())?];
    let factors = [Quantized { values: &x, zero: &zeros[0] }, Quantized { values: &weights, zero: &zeros[1] }];
    let scale = node.graph.eval(x_scale.to(DType::F32) * weights_scale.to(DType::F32))?;
    let projected = node.graph.integer_matmul(factors, Some(&scale))?;
    ensure!(projected.rank() == 3, InvalidModel, "its scales and zero points must be scalars or vectors");
    let masks = Masks { padding: node.optional(5)?, bias: None };
    node.graph.cast(&projected, x_scale.dtype()).and_then(|projected| attend_to_projection(node, projected, masks, 8))
}

/// Adds the bias in input 2 to queries, keys and values that lie side by side, and attends. Input `past` is the KV cache.
fn attend_to_projection(
    node: &mut Node<'_, '_>,
    mut projected: Tensor,
    masks: Masks,
    past: usize,
) -> Result<Vec<Tensor>> {
    let width = projected.shape()[2].clone();
    if let Some(bias) = node.optional(2)? {
        node.graph.require_shape("the bias", &bias, std::slice::from_ref(&width))?;
        projected = node.graph.eval(projected + bias)?;
    }
    let sizes = match node.ints("qkv_hidden_sizes") {
        Some(&[queries, keys, values]) => [queries, keys, values].map(Dim::of),
        _ => std::array::from_fn(|_| width.floor_div(&Dim::of(3))),
    };
    let [queries, keys, values] =
        split_qkv(node, &projected, sizes)?.map(|part| split_heads(node, &part, node.int("num_heads", 0)));
    let (queries, mut keys, mut values, mut present) = (queries?, keys?, values?, None);
    if node.has_input(past) || node.has_output(1) {
        let new = node.graph.concat(&[keys.insert_axis(0), values.insert_axis(0)], 0)?;
        let both = node.optional(past)?.map_or(Ok(new.clone()), |past| {
            ensure!(past.rank() == 5, InvalidModel, "its past must have rank 5, not {}", past.rank());
            node.graph.concat(&[past, new], 3)
        })?;
        (keys, values, present) = (both.at(0, 0), both.at(0, 1), Some(both));
    }
    let result = attend(node, [&queries, &keys, &values], &queries.shape()[2], masks)?;
    Ok([join_heads(node, &result, &projected)?].into_iter().chain(present).collect())
}

/// The queries, keys and values of `MultiHeadAttention`. Its last input may pack several, as `[B, L, H, parts, D]`.
fn unpacked_inputs(node: &mut Node<'_, '_>) -> Result<[Tensor; 3]> {
    if node.has_input(2) {
        return node.first();
    }
    let first = usize::from(node.has_input(1));
    let (mut inputs, packed) = (node.first::<1>()?[..first].to_vec(), node.input(first)?);
    ensure!(
        packed.rank() == 5,
        InvalidModel,
        "without values, it needs a packed input of rank 5, not {}",
        packed.rank()
    );
    node.graph.require_equal(&packed.shape()[3], &(3 - first).into(), "its input packs {} parts, but must pack {}")?;
    for part in 0..3 - first {
        inputs.push(node.graph.flatten_from(&packed.at(3, part), 2)?);
    }
    Ok(inputs.try_into().expect("there are three"))
}

fn multi_head_attention(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    node.refuse(&[], 8..)?;
    let (inputs, mut heads) = (unpacked_inputs(node)?, Vec::new());
    ensure!(inputs[0].rank() == 3, InvalidModel, "its queries must have rank 3, not {}", inputs[0].rank());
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
    let masks = Masks { padding: node.optional(4)?, bias: node.optional(5)? };
    let result = attend(node, [&heads[0], &keys, &values], &heads[1].shape()[2], masks)?;
    Ok(vec![join_heads(node, &result, &inputs[0])?, keys, values])
}
