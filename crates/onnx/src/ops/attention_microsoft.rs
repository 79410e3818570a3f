//! The attention operators that ONNX Runtime's optimiser and model builder write.

use tenstow_compiler::{Arithmetic, Formula, Tensor};
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::attention::{Mask, after_past, attend, join_heads, lead, rotate, rotated_pairs, split_heads};
use super::padding::to_size;
use super::{Operator, many, one};
use crate::call::Call;

pub(super) const OPERATORS: &[Operator] = &[
    many("Attention", projected_attention).microsoft().limits("No shared cache buffer, and no `do_rotary`"),
    many("GroupQueryAttention", group_query_attention)
        .microsoft()
        .limits("No quantised or sliding cache, head sinks, norm weights or `query_seqlens`"),
    many("MultiHeadAttention", multi_head_attention).microsoft().limits("No packed inputs, and no shared cache buffer"),
    one("RotaryEmbedding", rotary_embedding).microsoft().limits("No packed batches"),
];

/// The last axis of `x` in three parts.
fn in_three(call: &mut Call<'_, '_>, x: &Tensor, sizes: [Dim; 3]) -> Result<[Tensor; 3]> {
    let Some(whole) = x.shape().last() else { bail!(InvalidModel, "a scalar holds no queries, keys and values") };
    let (starts, least) =
        ([Dim::ZERO, sizes[0].clone(), &sizes[0] + &sizes[1]], sizes[0].at_most(&sizes[1]).at_most(&sizes[2]));
    call.graph.require_at_least(&least, &Dim::ZERO, "a part would have size {}, which is less than {}")?;
    call.graph.require_equal(
        whole,
        &(&starts[2] + &sizes[2]),
        "it has {} features, but queries, keys and values need {}",
    )?;
    Ok([0, 1, 2].map(|part| x.narrow(x.rank() - 1, &starts[part], &sizes[part])))
}

/// Which keys count, from a mask for padding in any of its forms.
fn unpadded(call: &mut Call<'_, '_>, padding: &Tensor, batch: &Dim, total: &Dim) -> Result<Formula> {
    Ok(match padding.shape() {
        // Where each sequence ends. Then may come where each starts, or offsets that only packed batches need.
        [count] => {
            let (message, key) = ("the mask has {} lengths, but the batch has size {}", call.graph.iota(total)?);
            let mismatch = (count - batch) * (count - batch * 2) * (count - batch * 3 - 2);
            call.graph.require_zero(&mismatch, message, &[count.clone(), batch.clone()])?;
            let [ends, starts] =
                [Dim::ZERO, count - batch].map(|first| padding.narrow(0, &first, batch).along(0, 4).to(DType::I64));
            key.below(ends) & !(key.below(starts) & Formula::from(count).equals(batch * 2))
        }
        // One flag for all the keys hides none of them.
        [_, keys] => padding.insert_axis(1).insert_axis(1).above(0) | Formula::from(keys).below(total),
        [_, _, _] => padding.insert_axis(1).above(0),
        _ => bail!(Unsupported, "a mask of rank {} is not supported", padding.rank()),
    })
}

/// The mask from the inputs `padding` and `bias`, and the attribute `unidirectional`. The first `past` keys are cached.
fn mask_of(
    call: &mut Call<'_, '_>,
    [queries, keys]: [&Tensor; 2],
    past: &Dim,
    [padding, bias]: [usize; 2],
) -> Result<Mask> {
    let (mut mask, mut hiding) = (Mask::default(), None);
    let wide = if queries.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    if let Some(padding) = call.optional(padding)? {
        let counts = unpadded(call, &padding, &queries.shape()[0], &keys.shape()[2])?;
        hiding = Some(counts.choose(0, call.float("mask_filter_value", -10_000.0)).to(wide));
    }
    if call.flag("unidirectional") {
        // The last query sees every key, even if there are more new keys than queries.
        let length = &queries.shape()[2];
        let is_last = call.graph.iota(length)?.insert_axis(1).equals(length - 1);
        let is_seen = lead(call, [queries, keys], past)?.below(1) | is_last;
        hiding = Some(is_seen.choose(hiding.unwrap_or(0.into()), f64::from(f32::MIN)).to(wide));
    }
    hiding.into_iter().chain(call.optional(bias)?.map(|bias| bias.to(wide))).for_each(|part| mask.add(part));
    Ok(mask)
}

fn projected_attention(call: &mut Call<'_, '_>) -> Result<Vec<Tensor>> {
    call.refuse(&["do_rotary", "past_present_share_buffer"], 6..)?;
    let [x, weights] = call.first()?;
    ensure!((x.rank(), weights.rank()) == (3, 2), InvalidModel, "it needs an input of rank 3 and weights of rank 2");
    let mut projected = call.graph.matmul(&x, &weights)?;
    if let Some(bias) = call.optional(2)? {
        call.graph.require_shape("the bias", &bias, &weights.shape()[1..])?;
        projected = call.graph.eval(projected + bias)?;
    }
    let sizes = match call.ints("qkv_hidden_sizes") {
        Some(&[queries, keys, values]) => [queries, keys, values].map(Dim::of),
        _ => std::array::from_fn(|_| weights.shape()[1].floor_div(&Dim::of(3))),
    };
    let [queries, keys, values] =
        in_three(call, &projected, sizes)?.map(|part| split_heads(call, &part, call.int("num_heads", 0)));
    let (queries, mut keys, mut values, mut present) = (queries?, keys?, values?, None);
    if call.has_input(4) || call.has_output(1) {
        let new = call.graph.concat(&[keys.insert_axis(0), values.insert_axis(0)], 0)?;
        let both = call.optional(4)?.map_or(Ok(new.clone()), |past| {
            ensure!(past.rank() == 5, InvalidModel, "its past must have rank 5, not {}", past.rank());
            call.graph.concat(&[past, new], 3)
        })?;
        (keys, values, present) = (both.at(0, 0), both.at(0, 1), Some(both));
    }
    let mask = mask_of(call, [&queries, &keys], &(&keys.shape()[2] - &queries.shape()[2]), [3, 5])?;
    let result = attend(call, [&queries, &keys, &values], mask)?.result;
    Ok([join_heads(call, &result, &x)?].into_iter().chain(present).collect())
}

fn multi_head_attention(call: &mut Call<'_, '_>) -> Result<Vec<Tensor>> {
    call.refuse(&[], 8..)?;
    ensure!(call.has_input(2) && call.value(0)?.shape().len() == 3, Unsupported, "packed inputs are not supported");
    let (inputs, mut heads) = (call.first::<3>()?, Vec::new());
    let biases = match call.optional(3)? {
        Some(bias) if bias.rank() == 1 => {
            let width = &inputs[0].shape()[2];
            in_three(call, &bias, [width.clone(), width.clone(), &bias.shape()[0] - width * 2])?.map(Some)
        }
        Some(bias) => bail!(InvalidModel, "its bias must have rank 1, not {}", bias.rank()),
        None => Default::default(),
    };
    for (input, bias) in inputs.iter().zip(biases) {
        // Keys and values that are already in heads have had their bias.
        let biased =
            bias.filter(|_| input.rank() == 3).map_or(Ok(input.clone()), |bias| call.graph.eval(input + bias))?;
        heads.push(split_heads(call, &biased, call.int("num_heads", 0))?);
    }
    let (keys, values) = (after_past(call, 6, heads[1].clone())?, after_past(call, 7, heads[2].clone())?);
    let mask = mask_of(call, [&heads[0], &keys], &(&keys.shape()[2] - &heads[1].shape()[2]), [4, 5])?;
    let result = attend(call, [&heads[0], &keys, &values], mask)?.result;
    Ok(vec![join_heads(call, &result, &inputs[0])?, keys, values])
}

/// The queries, keys and values, which may be packed into the first input.
fn grouped_heads(call: &mut Call<'_, '_>) -> Result<[Tensor; 3]> {
    let (x, counts) = (call.input(0)?, ["num_heads", "kv_num_heads", "kv_num_heads"].map(|name| call.int(name, 0)));
    ensure!(x.rank() == 3, InvalidModel, "its input must have rank 3, not {}", x.rank());
    let parts = match call.has_input(1) {
        true => call.first()?,
        false => {
            let depth = x.shape()[2].floor_div(&(Dim::of(counts[1]) * 2 + counts[0]));
            in_three(call, &x, counts.map(|count| &depth * count))?
        }
    };
    let [queries, keys, values] = [0, 1, 2].map(|part| split_heads(call, &parts[part], counts[part]));
    Ok([queries?, keys?, values?])
}

fn group_query_attention(call: &mut Call<'_, '_>) -> Result<Vec<Tensor>> {
    call.refuse(&["kv_cache_bit_width", "sliding_window_cache", "qk_output"], 11..)?;
    ensure!(call.int("smooth_softmax", 0) != 1, Unsupported, "smooth_softmax is not supported");
    let ([mut queries, mut keys, values], total) = (grouped_heads(call)?, call.dim(6)?);
    let [batch, _, length, _] = &queries.shape().to_vec()[..] else { unreachable!("heads have four axes") };
    call.graph.require_at_least(&total, length, "its total length is {}, but it has {} new tokens")?;
    let ends = call.input(5).and_then(|last| call.graph.reshape(&last, &[batch.clone(), Dim::ONE]))?;
    let ends = call.graph.eval(ends.to(DType::I64) + 1)?;
    // A first prompt may be padded on the right, and then ends before its last token.
    let pasts = call.graph.eval((&ends - length).at_least(0))?;
    let slots = call.graph.iota(length).and_then(|token| call.graph.eval(&pasts + token))?;
    if call.flag("do_rotary") {
        let positions = match call.optional(9)? {
            // The positions of a first prompt count up from the very first that is given.
            Some(given) => {
                let given = call.graph.broadcast_to(&given, slots.shape())?;
                let first = [0, 1].into_iter().fold(given.clone(), |given, axis| {
                    given.narrow(axis, &Dim::ZERO, &given.shape()[axis].at_most(&Dim::ONE))
                });
                let first = call.graph.broadcast_to(&first, slots.shape())?;
                call.graph.eval(Formula::from(&total).equals(length).choose(first + &slots, given))?
            }
            None => slots.clone(),
        };
        let (angles, interleaved) = (packed_angles_at(call, 7, &positions)?, call.flag("rotary_interleaved"));
        (queries, keys) =
            (rotate(call, &queries, angles.clone(), interleaved)?, rotate(call, &keys, angles, interleaved)?);
    }
    let [keys, values] = [(3, keys), (4, values)].map(|(input, new)| -> Result<Tensor> {
        let past = call.optional(input)?.unwrap_or_else(|| new.narrow(2, &Dim::ZERO, &Dim::ZERO));
        ensure!(past.rank() == 4, InvalidModel, "a cache must have rank 4, not {}", past.rank());
        // A cache may have spare slots, and what they hold must reach neither result.
        let is_used = call.graph.iota(&past.shape()[2])?.along(2, 4).below(pasts.insert_axis(1).insert_axis(1));
        let past =
            call.graph.eval(is_used.choose(&past, 0)).and_then(|used| call.graph.broadcast_to(&used, past.shape()))?;
        let room = to_size(call, &past, 2, &total.at_least(&past.shape()[2]), 0.0)?;
        let slots = call.graph.broadcast_to(&slots.insert_axis(1), &new.shape()[..3])?;
        call.graph.scatter_tuples([&room, &slots.insert_axis(3), &new], 2, None)
    });
    let present = [keys?, values?];
    let [keys, values] = present.each_ref().map(|cache| cache.narrow(2, &Dim::ZERO, &total));

    let (mut mask, lead) = (Mask::default(), lead(call, [&queries, &keys], pasts.insert_axis(1).insert_axis(1))?);
    mask.allow_only(call.graph.iota(&total)?.below(ends.insert_axis(1).insert_axis(1)));
    if call.int("causal", 1) != 0 {
        mask.allow_only(lead.below(1));
    }
    // The window of a token in the padding can miss every key.
    if let window @ 0.. = call.int("local_window_size", -1) {
        mask.allow_only(lead.above(-window));
        mask.zeroes_hidden_rows = true;
    }
    if let Some(bias) = call.optional(10)? {
        mask.add(bias);
        mask.zeroes_hidden_rows = true;
    }
    let (result, like) = (attend(call, [&queries, &keys, &values], mask)?.result, call.input(0)?);
    Ok([join_heads(call, &result, &like)?].into_iter().chain(present).collect())
}

/// The rows at `positions` of the caches of cosines and sines, which are inputs `first` and the next. ONNX Runtime reads
/// a cache as rows of just the pairs that it rotates, however wide it is.
fn packed_angles_at(call: &mut Call<'_, '_>, first: usize, positions: &Tensor) -> Result<[Tensor; 2]> {
    let [cosines, sines] = [first, first + 1].map(|input| {
        let cache = call.input(input)?;
        let [rows, width] = cache.shape() else {
            bail!(InvalidModel, "a cache of angles must have rank 2, not {}", cache.rank());
        };
        let pairs = rotated_pairs(call, width)?;
        let used = call.graph.flatten_from(&cache, 0)?.narrow(0, &Dim::ZERO, &(rows * &pairs));
        call.graph.gather(&used.split_axis(0, rows, &pairs), positions, 0)
    });
    Ok([cosines?, sines?])
}

fn rotary_embedding(call: &mut Call<'_, '_>) -> Result<Tensor> {
    call.refuse(&["is_packed_batching"], 4..)?;
    let [x, mut positions, cosines] = call.first()?;
    let heads = match (x.shape(), call.int("num_heads", 0), cosines.shape()) {
        ([batch, length, width], 0, [_, pairs]) => {
            let shape = [batch.clone(), length.clone(), width.floor_div(&(pairs * 2)), pairs * 2];
            call.graph.reshape(&x, &shape)?.move_axis(2, 1)
        }
        (_, count, _) => split_heads(call, &x, count)?,
    };
    // A single position is that of the first token.
    if positions.rank() < 2 {
        let (first, tokens) = (call.scalar(1)?, call.graph.iota(&heads.shape()[2])?);
        positions = call.graph.eval(tokens.insert_axis(0) + first)?;
    }
    let angles = packed_angles_at(call, 2, &positions)?;
    rotate(call, &heads, angles, call.flag("interleaved")).and_then(|rotated| join_heads(call, &rotated, &x))
}
