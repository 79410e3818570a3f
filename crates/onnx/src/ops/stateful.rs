//! Layers that carry a state of fixed size from one chunk of a sequence to the next.

use tenstow_compiler::{Arithmetic, Formula, Overhang, Padding, Tensor, WindowParams};
use tenstow_core::primitive::Unary;
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::attention::heads::split_heads;
use super::normalization::per_channel;
use crate::lower::node::Node;
use crate::lower::operator::{Operator, many};

const STANDARD: &str = "Only what the standard operator has";

pub(super) const OPERATORS: &[Operator] = &[
    many("CausalConvWithState", causal_conv).since(27),
    many("LinearAttention", linear_attention).since(27).on_host(),
    many("CausalConvWithState", |node| only_standard(node).and_then(|()| causal_conv(node)))
        .microsoft()
        .limits(STANDARD),
    many("LinearAttention", |node| only_standard(node).and_then(|()| linear_attention(node)))
        .microsoft()
        .on_host()
        .limits(STANDARD),
];

/// Refuses the attributes by which ONNX Runtime's operators go beyond the standard ones.
fn only_standard(node: &Node<'_, '_>) -> Result<()> {
    ensure!(node.int("state_channels_last", -1) < 1, Unsupported, "the attribute state_channels_last is not supported");
    let layouts = ["channels_last", "input_channel_offset", "input_channels"];
    node.refuse(&[layouts, ["state_length", "state_update_capacity", "state_window"]].concat(), 6..)
}

fn causal_conv(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    let [x, weights] = node.first()?;
    let ([batch, _, length], [channels, _, taps]) = (x.shape(), weights.shape()) else {
        bail!(InvalidModel, "it needs an input and weights of rank 3");
    };
    let dilation = if taps.is(1) { 1 } else { node.int("dilation", 1) };
    let shape = [batch.clone(), channels.clone(), (taps - 1) * dilation];
    let past = node.optional(3)?.map_or_else(|| node.graph.full(x.dtype(), 0, &shape), Ok)?;
    node.graph.require_shape("the state", &past, &shape)?;
    let history = node.graph.concat(&[past.move_axis(1, 2), x.move_axis(1, 2)], 1)?.move_axis(2, 1);

    // An empty chunk still needs room for one window.
    let padding = Padding::Explicit(vec![0, i64::from(!length.less_than(&Dim::ONE).is(0))]);
    let sliding = WindowParams {
        strides: vec![1],
        dilations: vec![dilation.max(0) as usize],
        padding,
        overhang: Overhang::Never,
    };
    let (wide, weights) = (node.graph.widen_half(&history)?, node.graph.widen_half(&weights)?);
    let Some(groups) = node.graph.fixed_size(channels)? else {
        bail!(Unsupported, "the number of its channels must not depend on data")
    };
    let mut result = node.graph.conv(&wide, &weights, groups as usize, &sliding)?.formula();
    if let Some(bias) = node.optional(2)? {
        result = result + per_channel(bias, &x)?.to(wide.dtype());
    }
    let result = match node.string("activation", "none") {
        "none" => result,
        "silu" | "swish" => result.apply(Unary::Silu),
        other => bail!(InvalidModel, "its activation is '{other}'"),
    };
    Ok(vec![node.graph.eval(result.to(x.dtype()))?.narrow(2, &Dim::ZERO, length), history.narrow(2, length, &shape[2])])
}

fn linear_attention(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    let [q, k, v] = node.first()?;
    ensure!([&q, &k, &v].iter().all(|x| x.rank() == 3), InvalidModel, "it needs queries, keys and values of rank 3");
    let (query_heads, key_heads) = (node.int("q_num_heads", 0), node.int("kv_num_heads", 0));
    let heads = Some(node.int("v_num_heads", 0)).filter(|&heads| heads != 0).unwrap_or(key_heads);
    let (queries, keys, values) =
        (split_heads(node, &q, query_heads)?, split_heads(node, &k, key_heads)?, split_heads(node, &v, heads)?);
    let is_grouped = query_heads % key_heads == 0 && heads % key_heads == 0;
    ensure!(
        is_grouped,
        InvalidModel,
        "{query_heads} query heads and {heads} value heads cannot share {key_heads} key heads"
    );
    // The batch of the recurrence is `[B, key heads, states for each]`.
    let [shared, states, group] = [key_heads, heads / key_heads, query_heads / key_heads].map(Dim::of);
    let by_state = |x: &Tensor| x.split_axis(1, &shared, &states);
    let (batch, steps, key_size, value_size) = (&q.shape()[0], &q.shape()[1], &keys.shape()[3], &values.shape()[3]);
    let state_shape = [batch, &Dim::of(heads), key_size, value_size].map(Dim::clone);
    let past = node.optional(3)?.map_or_else(|| node.graph.full(q.dtype(), 0, &state_shape), Ok)?;
    node.graph.require_shape("the state", &past, &state_shape)?;

    let rule = node.string("update_rule", "gated_delta");
    ensure!(matches!(rule, "linear" | "gated" | "delta" | "gated_delta"), InvalidModel, "its update_rule is '{rule}'");
    let decays = match rule.starts_with("gated") {
        true => {
            let factors = node.input(4).and_then(|decay| node.graph.eval(decay.to(DType::F32).apply(Unary::Exp)))?;
            ensure!(factors.rank() == 3, InvalidModel, "its decay must have rank 3, not {}", factors.rank());
            by_state(&split_heads(node, &factors, heads)?)
        }
        false => node.graph.scalar(DType::F32, 1)?,
    };
    let rates = rule.ends_with("delta").then(|| {
        let rates = node
            .input(5)
            .and_then(|rates| node.graph.broadcast_to(&rates, &[batch, steps, &state_shape[1]].map(Dim::clone)));
        rates.map(|rates| by_state(&rates.move_axis(2, 1)))
    });

    let queries = node.graph.eval(match node.float("scale", 0.0) {
        0.0 => queries.to(DType::F32) / Formula::from(key_size).apply(Unary::Sqrt),
        scale => queries.to(DType::F32) * scale,
    })?;
    let shape = |rows: &Dim| [batch, &shared, &states, steps, rows, key_size].map(Dim::clone);
    let queries = queries.split_axis(1, &shared, &group).move_axis(2, 3).insert_axis(2);
    let mut queries = node.graph.broadcast_to(&queries, &shape(&group))?;
    if node.has_output(2) {
        // Unit vectors are appended as further queries, whose results are the rows of each step's state.
        let units = node
            .graph
            .iota(key_size)
            .and_then(|all| node.graph.eval(all.insert_axis(1).equals(&all).to(DType::F32)))?;
        let units = node.graph.broadcast_to(&units, &shape(key_size))?;
        queries = node.graph.concat(&[queries, units], 4)?;
    }
    let inputs = [&queries, &keys.insert_axis(2), &by_state(&values), &by_state(&past), &decays];
    let [results, last] = node.graph.linear_attention(inputs, rates.transpose()?.as_ref())?;
    let results = results.move_axis(3, 1);
    let output = node.graph.flatten_from(&results.narrow(4, &Dim::ZERO, &group), 2)?;
    let mut outputs = vec![(output, q.dtype()), (node.graph.reshape(&last, &state_shape)?, past.dtype())];
    if node.has_output(2) {
        let shape = [batch, steps, &state_shape[1], key_size, value_size].map(Dim::clone);
        outputs.push((node.graph.reshape(&results.narrow(4, &group, key_size), &shape)?, past.dtype()));
    }
    outputs.iter().map(|(output, dtype)| node.graph.cast(output, *dtype)).collect()
}
