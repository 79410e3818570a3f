//! The normalisation layers.

use tenstow_compiler::{Arithmetic, Tensor};
use tenstow_core::primitive::{Binary, Reduction, Unary};
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::{Operator, many, one};
use crate::call::{Call, distinct_axes};

pub(super) const OPERATORS: &[Operator] = &[
    many("BatchNormalization", batch_norm),
    many("EmbedLayerNormalization", embed_layer_norm).microsoft(),
    one("GroupNormalization", group_norm).since(18),
    one("InstanceNormalization", instance_norm),
    many("LayerNormalization", |call| layer_norm(call, true)).since(17),
    one("LRN", local_response_norm),
    one("LpNormalization", lp_norm),
    one("MeanVarianceNormalization", mean_variance_norm).since(9),
    many("RMSNormalization", |call| layer_norm(call, false)).since(23),
    many("SimplifiedLayerNormalization", |call| layer_norm(call, false)),
    many("SkipLayerNormalization", |call| skip_layer_norm(call, true)).microsoft(),
    many("SkipSimplifiedLayerNormalization", |call| skip_layer_norm(call, false)).microsoft(),
];

/// A vector shaped to broadcast along the channels of `x`.
pub(super) fn per_channel(vector: Tensor, x: &Tensor) -> Result<Tensor> {
    ensure!(vector.rank() == 1, InvalidModel, "expected one value for each channel, but got rank {}", vector.rank());
    Ok((2..x.rank()).fold(vector, |vector, _| vector.insert_axis(1)))
}

fn scale_and_shift(call: &mut Call<'_, '_>, x: &Tensor, scale: Tensor, shift: Tensor) -> Result<Tensor> {
    let wide = call.graph.widen_half(x)?;
    let (scale, shift) = (call.graph.cast(&scale, wide.dtype())?, call.graph.cast(&shift, wide.dtype())?);
    let scaled = call.graph.binary(Binary::Mul, &wide, &per_channel(scale, x)?)?;
    let shifted = call.graph.binary(Binary::Add, &scaled, &per_channel(shift, x)?)?;
    call.graph.cast(&shifted, x.dtype())
}

/// The mean along `axes`, `x` less that, and the variance.
fn statistics(call: &mut Call<'_, '_>, x: &Tensor, axes: &[usize]) -> Result<[Tensor; 3]> {
    let wide = call.graph.widen_half(x)?;
    let mean = call.graph.reduce(Reduction::Mean, &wide, axes)?;
    let centered = call.graph.eval(wide - &mean)?;
    let squares = call.graph.eval(&centered * &centered)?;
    Ok([mean, centered, call.graph.reduce(Reduction::Mean, &squares, axes)?])
}

fn batch_norm(call: &mut Call<'_, '_>) -> Result<Vec<Tensor>> {
    let [x, scale, shift, mut mean, mut variance] = call.first()?;
    let (wide, mut running) = (if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 }, Vec::new());
    if call.flag("training_mode") {
        ensure!(x.rank() >= 2, InvalidModel, "its input must have rank 2 or more, not {}", x.rank());
        let [own_mean, _, own_variance] =
            statistics(call, &x, &(0..x.rank()).filter(|&axis| axis != 1).collect::<Vec<_>>())?;
        let momentum = call.float("momentum", 0.9);
        for (given, own) in [(&mut mean, own_mean.permute([1])), (&mut variance, own_variance.permute([1]))] {
            running.push(call.graph.eval((given.to(wide) * momentum + &own * (1.0 - momentum)).to(given.dtype()))?);
            *given = own;
        }
    }
    let factor =
        call.graph.eval(scale.to(wide) / (variance.to(wide) + call.float("epsilon", 1e-5)).apply(Unary::Sqrt))?;
    let offset = call.graph.eval(shift.to(wide) - mean.to(wide) * &factor)?;
    Ok([vec![scale_and_shift(call, &x, factor, offset)?], running].concat())
}

fn group_norm(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let ([x, mut scale, mut shift], groups) = (call.first()?, call.int("num_groups", 0));
    ensure!(x.rank() >= 2 && groups > 0, InvalidModel, "it needs groups, and an input of rank 2 or more");
    let (groups, channels) = (Dim::of(groups), &x.shape()[1]);
    let each = channels.floor_div(&groups);
    call.graph.require_equal(channels, &(&groups * &each), "it has {} channels, but whole groups make {}")?;
    let grouped = call.graph.widen_half(&x.split_axis(1, &groups, &each))?;
    let unit = call.graph.normalize(&grouped, 2, call.float("epsilon", 1e-5) as f32, true)?;
    // Before opset 21 there is one scale and one shift for each group.
    for vector in [&mut scale, &mut shift].into_iter().filter(|vector| call.opset < 21 && vector.rank() == 1) {
        *vector = call.graph.repeat_elements(vector, &[channels.floor_div(&vector.shape()[0])])?;
    }
    let result = call.graph.reshape(&unit, x.shape()).and_then(|unit| scale_and_shift(call, &unit, scale, shift))?;
    call.graph.cast(&result, x.dtype())
}

fn mean_variance_norm(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let x = call.input(0)?;
    let axes = match call.ints("axes").unwrap_or(&[0, 2, 3]) {
        [] => (0..x.rank()).collect(),
        axes => distinct_axes(axes, x.rank())?,
    };
    let [_, centered, variance] = statistics(call, &x, &axes)?;
    call.graph.eval((centered / (variance.apply(Unary::Sqrt) + call.float("epsilon", 1e-9))).to(x.dtype()))
}

/// The norm of order `p`, the attribute, along `axes`, as two factors. The second keeps the powers from overflowing.
pub(super) fn scaled_norm(call: &mut Call<'_, '_>, x: &Tensor, axes: &[usize]) -> Result<(Tensor, Tensor)> {
    let order = call.int("p", 2);
    ensure!(order > 0, InvalidModel, "its p is {order}");
    let sizes = call.graph.widen_half(x).and_then(|wide| call.graph.unary(Unary::Abs, &wide))?;
    let most = call.graph.reduce(Reduction::Max, &sizes, axes)?;
    let scale = call.graph.eval((most.above(0) & most.below(f64::INFINITY)).choose(&most, 1))?;
    let powers = call.graph.eval((sizes / &scale).combine(Binary::Pow, order))?;
    let total = call.graph.reduce(Reduction::Sum, &powers, axes)?;
    Ok((call.graph.eval(total.combine(Binary::Pow, 1.0 / order as f64))?, scale))
}

fn lp_norm(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let x = call.input(0)?;
    let (norm, scale) = scaled_norm(call, &x, &[call.axis(-1, x.rank())?])?;
    call.graph.eval((x.to(scale.dtype()) / scale / norm.equals(0).choose(1, &norm)).to(x.dtype()))
}

fn instance_norm(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let [x, scale, shift] = call.first()?;
    ensure!(x.rank() >= 2, InvalidModel, "its input must have rank 2 or more, not {}", x.rank());
    let unit = call.graph.normalize(&x, 2, call.float("epsilon", 1e-5) as f32, true)?;
    scale_and_shift(call, &unit, scale, shift)
}

fn local_response_norm(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let (x, settings) =
        (call.input(0)?, [call.float("alpha", 1e-4), call.float("beta", 0.75), call.float("bias", 1.0)]);
    call.graph.local_response_norm(&x, call.int("size", 0).max(0) as usize, settings)
}

/// `x` normalised from `axis` on, times input `scale`, plus `shift`.
fn normalized(
    call: &mut Call<'_, '_>,
    x: &Tensor,
    (axis, epsilon, center): (usize, f32, bool),
    scale: usize,
    shift: Option<Tensor>,
) -> Result<Tensor> {
    let (unit, scale) = (call.graph.normalize(x, axis, epsilon, center)?, call.input(scale)?);
    let scaled = unit.to(scale.dtype()) * scale;
    call.graph.eval(shift.into_iter().fold(scaled, |scaled, shift| scaled + shift))
}

fn layer_norm(call: &mut Call<'_, '_>, center: bool) -> Result<Vec<Tensor>> {
    let (x, shift) = (call.input(0)?, call.optional(2)?);
    let (axis, epsilon) = (call.axis(-1, x.rank())?, call.float("epsilon", 1e-5) as f32);
    let mut outputs = vec![normalized(call, &x, (axis, epsilon, center), 1, shift)?];
    if call.node.output.len() > 1 {
        let x = call.graph.cast(&x, call.dtype("stash_type", DType::F32)?)?;
        let [mean, _, inverse_deviation] = call.graph.moments(&x, axis, epsilon, center)?;
        outputs.extend(center.then_some(mean).into_iter().chain([inverse_deviation]));
    }
    Ok(outputs)
}

fn skip_layer_norm(call: &mut Call<'_, '_>, center: bool) -> Result<Vec<Tensor>> {
    let ([x, skip], epsilon) = (call.first()?, call.float("epsilon", 1e-12) as f32);
    let (shift, bias) = if center { (call.optional(3)?, call.optional(4)?) } else { (None, call.optional(3)?) };
    let wide = call.graph.widen_half(&x)?;
    let sum =
        call.graph.eval(bias.map_or(wide.formula(), |bias| &wide + bias.to(wide.dtype())) + skip.to(wide.dtype()))?;
    let axis = call.axis(-1, sum.rank())?;
    let result = normalized(call, &sum, (axis, epsilon, center), 2, shift)?;
    let wide = call.graph.cast(&sum, DType::F32)?;
    let [mean, _, inverse_deviation] = call.graph.moments(&wide, axis, epsilon, center)?;
    Ok(vec![result, mean, inverse_deviation, call.graph.cast(&sum, x.dtype())?])
}

fn embed_layer_norm(call: &mut Call<'_, '_>) -> Result<Vec<Tensor>> {
    let tokens = call.input(0)?;
    let [batch, length] = tokens.shape() else {
        bail!(InvalidModel, "its tokens must have rank 2, not {}", tokens.rank())
    };
    let positions = call.optional(8)?.map_or_else(|| call.graph.iota(length), Ok)?;
    let mut embeddings = Vec::new();
    for (indices, table) in
        [(tokens.clone(), 2), (positions, 3)].into_iter().chain(call.optional(1)?.map(|segments| (segments, 4)))
    {
        let table = call.input(table)?;
        ensure!(table.rank() == 2, InvalidModel, "an embedding must have rank 2, not {}", table.rank());
        embeddings.push(call.graph.gather(&table, &indices, 0)?);
    }
    let sum = call.graph.eval(embeddings[1..].iter().fold(embeddings[0].formula(), |sum, next| sum + next))?;
    let (settings, shift) = ((sum.rank() - 1, call.float("epsilon", 1e-12) as f32, true), call.optional(6)?);
    let lengths = match call.optional(7)? {
        Some(mask) => {
            call.graph.require_shape("the mask", &mask, tokens.shape())?;
            call.graph.reduce(Reduction::Sum, &mask, &[1])?.remove_axis(1)
        }
        None => call.graph.full(DType::I32, 0, std::slice::from_ref(batch))?,
    };
    Ok(vec![normalized(call, &sum, settings, 5, shift)?, lengths, sum])
}
