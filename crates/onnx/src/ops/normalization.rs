//! The normalisation layers.

use tenstow_compiler::{Arithmetic, Formula, Tensor};
use tenstow_core::primitive::{Binary, Reduction, Unary};
use tenstow_core::{DType, Result, ensure};
use tenstow_ir::dim::Dim;

use crate::lower::node::{Node, distinct_axes};
use crate::lower::operator::{Operator, many, one};

pub(super) const OPERATORS: &[Operator] = &[
    many("BatchNormalization", batch_norm),
    one("GroupNormalization", group_norm).since(18),
    one("InstanceNormalization", instance_norm),
    many("LayerNormalization", |node| layer_norm(node, true)).since(17),
    one("LRN", local_response_norm),
    one("LpNormalization", lp_norm),
    one("MeanVarianceNormalization", mean_variance_norm),
    many("RMSNormalization", |node| layer_norm(node, false)).since(23),
    many("SimplifiedLayerNormalization", |node| layer_norm(node, false)),
    many("SkipLayerNormalization", |node| skip_layer_norm(node, true)).microsoft(),
    many("SkipSimplifiedLayerNormalization", |node| skip_layer_norm(node, false)).microsoft(),
];

/// Shapes `vector` to broadcast along the channel axis of `x`, which is `[N, C, ..]`.
pub(super) fn per_channel(vector: Tensor, x: &Tensor) -> Result<Tensor> {
    ensure!(vector.rank() == 1, InvalidModel, "expected one value for each channel, but got rank {}", vector.rank());
    Ok((2..x.rank()).fold(vector, |vector, _| vector.insert_axis(1)))
}

fn scale_and_shift(node: &mut Node<'_, '_>, x: &Tensor, scale: Tensor, shift: Tensor) -> Result<Tensor> {
    let wide = node.graph.widen_half(x)?;
    let (scale, shift) = (node.graph.cast(&scale, wide.dtype())?, node.graph.cast(&shift, wide.dtype())?);
    // A batch norm that is not `spatial` has its parameters in the shape of an image.
    let is_spatial = node.int("spatial", 1) != 0 || scale.rank() == 1;
    let [scale, shift] = [scale, shift].map(|each| if is_spatial { per_channel(each, x) } else { Ok(each) });
    let scaled = node.graph.binary(Binary::Mul, &wide, &scale?)?;
    let shifted = node.graph.binary(Binary::Add, &scaled, &shift?)?;
    node.graph.cast(&shifted, x.dtype())
}

/// The first two moments of a tensor along some axes.
struct Statistics {
    mean: Tensor,
    /// The tensor less its mean.
    centered: Tensor,
    variance: Tensor,
}

fn statistics(node: &mut Node<'_, '_>, x: &Tensor, axes: &[usize]) -> Result<Statistics> {
    let wide = node.graph.widen_half(x)?;
    let mean = node.graph.reduce(Reduction::Mean, &wide, axes)?;
    let centered = node.graph.eval(wide - &mean)?;
    let squares = node.graph.eval(&centered * &centered)?;
    Ok(Statistics { mean, centered, variance: node.graph.reduce(Reduction::Mean, &squares, axes)? })
}

fn batch_norm(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    let [x, scale, shift, mut mean, mut variance] = node.first()?;
    let (wide, mut running) = (if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 }, Vec::new());
    // From opset 7 to 13, a node trains if it has more outputs than one.
    if node.flag("training_mode") || (7..14).contains(&node.opset) && (1..5).any(|index| node.has_output(index)) {
        ensure!(x.rank() >= 2, InvalidModel, "its input must have rank 2 or more, not {}", x.rank());
        let batch = statistics(node, &x, &(0..x.rank()).filter(|&axis| axis != 1).collect::<Vec<_>>())?;
        let momentum = node.float("momentum", 0.9);
        for (given, current) in [(&mut mean, batch.mean.permute([1])), (&mut variance, batch.variance.permute([1]))] {
            running.push(node.graph.eval((given.to(wide) * momentum + &current * (1.0 - momentum)).to(given.dtype()))?);
            *given = current;
        }
    }
    let factor =
        node.graph.eval(scale.to(wide) / (variance.to(wide) + node.float("epsilon", 1e-5)).apply(Unary::Sqrt))?;
    let offset = node.graph.eval(shift.to(wide) - mean.to(wide) * &factor)?;
    Ok([vec![scale_and_shift(node, &x, factor, offset)?], running].concat())
}

fn group_norm(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [x, mut scale, mut shift] = node.first()?;
    // Before opset 21 there is one scale and one shift for each group.
    for vector in [&mut scale, &mut shift].into_iter().filter(|vector| node.opset < 21 && vector.rank() == 1) {
        let channels = x.shape().get(1).cloned().unwrap_or_default();
        *vector = node.graph.repeat_elements(vector, &[channels.floor_div(&vector.shape()[0])])?;
    }
    let result = normalize_groups(node, &x, node.int("num_groups", 0), [scale, shift])?;
    node.graph.cast(&result, x.dtype())
}

/// Normalises each group of channels of `[N, C, ..]`, and scales and shifts each channel. Half floats come back as
/// `float32`.
pub(super) fn normalize_groups(
    node: &mut Node<'_, '_>,
    x: &Tensor,
    groups: i64,
    [scale, shift]: [Tensor; 2],
) -> Result<Tensor> {
    ensure!(x.rank() >= 2 && groups > 0, InvalidModel, "it needs groups, and an input of rank 2 or more");
    let (groups, channels) = (Dim::of(groups), &x.shape()[1]);
    let each = channels.floor_div(&groups);
    node.graph.require_equal(channels, &(&groups * &each), "it has {} channels, but whole groups make {}")?;
    let grouped = node.graph.widen_half(&x.split_axis(1, &groups, &each))?;
    let unit = node.graph.normalize(&grouped, 2, node.float("epsilon", 1e-5) as f32, true)?;
    node.graph.reshape(&unit, x.shape()).and_then(|unit| scale_and_shift(node, &unit, scale, shift))
}

fn mean_variance_norm(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let x = node.input(0)?;
    // Before opset 9, flags stand where `axes` does.
    let usual: &[i64] = if node.flag("across_channels") { &[] } else { &[0, 2, 3] };
    let axes = match node.ints("axes").unwrap_or(usual) {
        [] => (0..x.rank()).collect(),
        axes => distinct_axes(axes, x.rank())?,
    };
    let Statistics { centered, variance, .. } = statistics(node, &x, &axes)?;
    if node.int("normalize_variance", 1) == 0 {
        return node.graph.cast(&centered, x.dtype());
    }
    node.graph.eval((centered / (variance.apply(Unary::Sqrt) + node.float("epsilon", 1e-9))).to(x.dtype()))
}

/// A norm as the product of two factors, so that the powers summed for it cannot overflow.
pub(super) struct ScaledNorm {
    /// The norm of the elements after they are divided by `scale`.
    pub norm: Tensor,
    /// The largest magnitude among the elements, or 1 if that is zero or not finite.
    pub scale: Tensor,
}

/// Raises a number that is not negative to `exponent`. The common norms need no general power.
pub(super) fn power(base: Formula, exponent: f64) -> Formula {
    match exponent {
        1.0 => base,
        0.5 => base.apply(Unary::Sqrt),
        _ => base.combine(Binary::Pow, exponent),
    }
}

/// The Lp norm of `x` along `axes`, whose order is the attribute `p`.
pub(super) fn scaled_norm(node: &mut Node<'_, '_>, x: &Tensor, axes: &[usize]) -> Result<ScaledNorm> {
    let order = node.int("p", 2);
    ensure!(order > 0, InvalidModel, "its p is {order}");
    let sizes = node.graph.widen_half(x).and_then(|wide| node.graph.unary(Unary::Abs, &wide))?;
    let most = node.graph.reduce(Reduction::Max, &sizes, axes)?;
    let scale = node.graph.eval((most.above(0) & most.below(f64::INFINITY)).choose(&most, 1))?;
    let powers = node.graph.eval(power(sizes / &scale, order as f64))?;
    let total = node.graph.reduce(Reduction::Sum, &powers, axes)?;
    Ok(ScaledNorm { norm: node.graph.eval(power(total.formula(), 1.0 / order as f64))?, scale })
}

fn lp_norm(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let ScaledNorm { norm, scale } = scaled_norm(node, &x, &[node.axis(-1, x.rank())?])?;
    node.graph.eval((x.to(scale.dtype()) / scale / norm.equals(0).choose(1, &norm)).to(x.dtype()))
}

fn instance_norm(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [x, scale, shift] = node.first()?;
    ensure!(x.rank() >= 2, InvalidModel, "its input must have rank 2 or more, not {}", x.rank());
    let unit = node.graph.normalize(&x, 2, node.float("epsilon", 1e-5) as f32, true)?;
    scale_and_shift(node, &unit, scale, shift)
}

fn local_response_norm(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let (x, settings) =
        (node.input(0)?, [node.float("alpha", 1e-4), node.float("beta", 0.75), node.float("bias", 1.0)]);
    node.graph.local_response_norm(&x, node.int("size", 0).max(0) as usize, settings)
}

/// The settings of a layer norm or an RMS norm.
struct LayerNorm {
    /// The first of the trailing axes that are normalised together.
    axis: usize,
    epsilon: f32,
    /// True if the mean is subtracted, as a layer norm does and an RMS norm does not.
    center: bool,
}

/// Normalises `x`, multiplies it by input `scale_input`, and adds `shift`.
fn normalized(
    node: &mut Node<'_, '_>,
    x: &Tensor,
    LayerNorm { axis, epsilon, center }: LayerNorm,
    scale_input: usize,
    shift: Option<Tensor>,
) -> Result<Tensor> {
    let (unit, scale) = (node.graph.normalize(x, axis, epsilon, center)?, node.input(scale_input)?);
    let scaled = unit.to(scale.dtype()) * scale;
    node.graph.eval(shift.into_iter().fold(scaled, |scaled, shift| scaled + shift))
}

fn layer_norm(node: &mut Node<'_, '_>, center: bool) -> Result<Vec<Tensor>> {
    let (x, shift) = (node.input(0)?, node.optional(2)?);
    let (axis, epsilon) = (node.axis(-1, x.rank())?, node.float("epsilon", 1e-5) as f32);
    let mut outputs = vec![normalized(node, &x, LayerNorm { axis, epsilon, center }, 1, shift)?];
    if node.proto.output.len() > 1 {
        let x = node.graph.cast(&x, node.dtype("stash_type", DType::F32)?)?;
        let [mean, _, inverse_deviation] = node.graph.moments(&x, axis, epsilon, center)?;
        outputs.extend(center.then_some(mean).into_iter().chain([inverse_deviation]));
    }
    Ok(outputs)
}

fn skip_layer_norm(node: &mut Node<'_, '_>, center: bool) -> Result<Vec<Tensor>> {
    let ([x, skip], epsilon) = (node.first()?, node.float("epsilon", 1e-12) as f32);
    let (shift, bias) = if center { (node.optional(3)?, node.optional(4)?) } else { (None, node.optional(3)?) };
    let wide = node.graph.widen_half(&x)?;
    let sum =
        node.graph.eval(bias.map_or(wide.formula(), |bias| &wide + bias.to(wide.dtype())) + skip.to(wide.dtype()))?;
    let axis = node.axis(-1, sum.rank())?;
    let result = normalized(node, &sum, LayerNorm { axis, epsilon, center }, 2, shift)?;
    let wide = node.graph.cast(&sum, DType::F32)?;
    let [mean, _, inverse_deviation] = node.graph.moments(&wide, axis, epsilon, center)?;
    Ok(vec![result, mean, inverse_deviation, node.graph.cast(&sum, x.dtype())?])
}
