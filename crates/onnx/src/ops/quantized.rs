//! The standard operators for quantised tensors.

use tenstow_compiler::{Arithmetic, Quantized, Tensor};
use tenstow_core::primitive::{Binary, Reduction};
use tenstow_core::{DType, Result, ensure, text};
use tenstow_ir::dim::Dim;

use super::normalization::per_channel;
use super::window::sliding;
use crate::file::tensors::dtype_of;
use crate::lower::node::{Node, resolve_axis};
use crate::lower::operator::{Operator, many, one};

pub(super) const TYPES: &str = "Integers of 8 bits or more; no 8-bit floats";

pub(super) const OPERATORS: &[Operator] = &[
    one("ConvInteger", |node| node.first().and_then(|[x, weights]| conv(node, [&x, &weights], [2, 3], None)))
        .since(10)
        .on_host(),
    one("DequantizeLinear", dequantize_linear).since(10).limits(TYPES),
    many("DynamicQuantizeLinear", |node| node.input(0).and_then(|x| quantize_dynamically(node, &x)).map(Vec::from))
        .since(11),
    one("MatMulInteger", |node| node.first().and_then(|[a, b]| matmul(node, [&a, &b], [2, 3], None)))
        .since(10)
        .on_host(),
    one("QLinearConv", linear_conv).since(10).on_host(),
    one("QLinearMatMul", linear_matmul).since(10).on_host(),
    one("QuantizeLinear", quantize_linear).since(10).limits(TYPES),
];

/// The zero point in input `index`, or a 0 of type `dtype` if that input is left out.
pub(super) fn zero_point(node: &mut Node<'_, '_>, index: usize, dtype: DType) -> Result<Tensor> {
    node.optional(index)?.map_or_else(|| node.graph.scalar(dtype, 0), Ok)
}

/// The element type that the attribute `name` gives, unless it is absent or 0.
fn asked_type(node: &Node<'_, '_>, name: &str) -> Result<Option<DType>> {
    Some(node.int(name, 0)).filter(|&code| code != 0).map(dtype_of).transpose()
}

/// Shapes `x`, its scale and its zero point to broadcast together, and returns them in that order. Block quantisation
/// may add an axis to all three.
fn line_up(node: &mut Node<'_, '_>, x: &Tensor, parameters: [Tensor; 2]) -> Result<[Tensor; 3]> {
    let (axis, block) = (node.int("axis", 1), node.int("block_size", 0));
    line_up_along(node, x, parameters, axis, block)
}

/// [Lines up](line_up) parameters that change along `axis`: every `block` elements, or as a vector if `block` is 0.
pub(super) fn line_up_along(
    node: &mut Node<'_, '_>,
    x: &Tensor,
    parameters: [Tensor; 2],
    axis: i64,
    block: i64,
) -> Result<[Tensor; 3]> {
    let mut shaped = x.clone();
    ensure!(block >= 0, InvalidModel, "its block_size is {block}");
    let mut each = |parameter: Tensor| {
        if parameter.shape().iter().all(|size| size.is(1)) {
            return Ok(parameter.permute([]));
        }
        let (axis, rank) = (resolve_axis(axis, x.rank())?, if block == 0 { 1 } else { x.rank() });
        let shape = text::shape(parameter.shape());
        ensure!(parameter.rank() == rank, InvalidModel, "a scale or zero point needs rank {rank}, but is {shape}");
        if block == 0 {
            return Ok((axis + 1..x.rank()).fold(parameter, |parameter, _| parameter.insert_axis(parameter.rank())));
        }
        let (size, blocks) = (&x.shape()[axis], x.shape()[axis].ceil_div(block));
        node.graph.require_equal(
            &parameter.shape()[axis],
            &blocks,
            "there are {} scales or zero points for {} blocks",
        )?;
        if size.fixed().is_some_and(|size| size % block == 0) {
            let shape = [&x.shape()[..axis], &[blocks, Dim::of(block)], &x.shape()[axis + 1..]].concat();
            shaped = node.graph.reshape(x, &shape)?;
            return Ok(parameter.insert_axis(axis + 1));
        }
        let indices = node.graph.iota(size).and_then(|along| node.graph.binary_with(Binary::Div, &along, block))?;
        node.graph.gather(&parameter, &indices, axis)
    };
    let [scale, zero] = parameters;
    let (scale, zero) = (each(scale)?, each(zero)?);
    Ok([shaped, scale, zero])
}

pub(super) fn quantize_linear(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [x, scale] = node.first()?;
    // As in ONNX Runtime, the division is in `float32` unless the attribute `precision` names another type.
    let precision = asked_type(node, "precision")?;
    let zero = zero_point(node, 2, asked_type(node, "output_dtype")?.unwrap_or(DType::U8))?;
    let [values, scale, zero] = line_up(node, &x, [scale, zero])?;
    let [values, scale] = [values, scale].map(|each| node.graph.cast_exactly(&each, precision.unwrap_or(DType::F32)));
    let steps = node.graph.binary(Binary::Div, &values?, &scale?)?;
    node.graph.quantize(&steps, &zero).and_then(|result| node.graph.reshape(&result, x.shape()))
}

pub(super) fn dequantize_linear(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [x, scale] = node.first()?;
    let (dtype, zero) = (asked_type(node, "output_dtype")?.unwrap_or(scale.dtype()), zero_point(node, 2, x.dtype())?);
    let [values, scale, zero] = line_up(node, &x, [scale, zero])?;
    let result = node.graph.dequantize(Quantized { values: &values, zero: &zero }, &scale)?;
    node.graph.reshape(&result, x.shape()).and_then(|result| node.graph.cast(&result, dtype))
}

/// Quantises `x` to `uint8` over the range of its values. Returns the result, the scale and the zero point, which are
/// the outputs of `DynamicQuantizeLinear`.
pub(super) fn quantize_dynamically(node: &mut Node<'_, '_>, x: &Tensor) -> Result<[Tensor; 3]> {
    ensure!(x.dtype() == DType::F32, InvalidModel, "it takes float32, not {}", x.dtype());
    let (graph, axes) = (&mut *node.graph, (0..x.rank()).collect::<Vec<_>>());
    let mut bound = |reduction, op| {
        let extreme = graph.reduce(reduction, x, &axes)?.permute([]);
        graph.binary_with(op, &extreme, 0.0)
    };
    let (low, high) = (bound(Reduction::Min, Binary::Min)?, bound(Reduction::Max, Binary::Max)?);
    let range = graph.binary(Binary::Sub, &high, &low)?;
    let (is_flat, step) =
        (graph.binary_with(Binary::Equal, &range, 0.0)?, graph.binary_with(Binary::Div, &range, 255.0)?);
    let (one, none) = (graph.scalar(DType::F32, 1.0)?, graph.scalar(DType::U8, 0)?);
    let scale = graph.select(&is_flat, &one, &step)?;
    let below =
        graph.binary_with(Binary::Mul, &low, -1.0).and_then(|negated| graph.binary(Binary::Div, &negated, &scale))?;
    let (zero, steps) = (graph.quantize(&below, &none)?, graph.binary(Binary::Div, x, &scale)?);
    Ok([graph.quantize(&steps, &zero)?, scale, zero])
}

/// Shapes a scale or zero point of a matmul's LHS or output to broadcast: a vector has one value for each row.
pub(super) fn of_rows(parameter: Tensor) -> Tensor {
    if matches!(parameter.shape(), [rows] if !rows.is(1)) { parameter.insert_axis(1) } else { parameter }
}

/// Multiplies two quantised matrices, whose zero points are the inputs with the indices `zeros`.
pub(super) fn matmul(
    node: &mut Node<'_, '_>,
    [a, b]: [&Tensor; 2],
    zeros: [usize; 2],
    scale: Option<&Tensor>,
) -> Result<Tensor> {
    let zeros = [of_rows(zero_point(node, zeros[0], a.dtype())?), zero_point(node, zeros[1], b.dtype())?];
    node.graph
        .integer_matmul([Quantized { values: a, zero: &zeros[0] }, Quantized { values: b, zero: &zeros[1] }], scale)
}

/// Convolves a quantised image with quantised weights, whose zero points are the inputs with the indices `zeros`.
fn conv(
    node: &mut Node<'_, '_>,
    [x, weights]: [&Tensor; 2],
    zeros: [usize; 2],
    scale: Option<&Tensor>,
) -> Result<Tensor> {
    let zeros = [zero_point(node, zeros[0], x.dtype())?, zero_point(node, zeros[1], weights.dtype())?];
    let factors = [Quantized { values: x, zero: &zeros[0] }, Quantized { values: weights, zero: &zeros[1] }];
    node.graph.integer_conv(factors, scale, node.int("group", 1).max(0) as usize, &sliding(node, x)?)
}

/// The requantisation scale, which converts a product's integer sums to the units of its quantised output.
fn requantization(node: &mut Node<'_, '_>, [lhs, rhs, output]: [Tensor; 3]) -> Result<Tensor> {
    let [lhs, rhs, output] = [of_rows(lhs), rhs, of_rows(output)].map(|scale| scale.to(DType::F32));
    node.graph.eval(lhs * rhs / output)
}

fn linear_matmul(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [a, a_scale, _, b, b_scale, _, scale, zero] = node.first()?;
    let scale = requantization(node, [a_scale, b_scale, scale])?;
    matmul(node, [&a, &b], [2, 5], Some(&scale)).and_then(|steps| node.graph.quantize(&steps, &of_rows(zero)))
}

pub(super) fn linear_conv(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [x, x_scale, _, weights, weights_scale, _, scale, zero] = node.first()?;
    let (x, scale) = (channels_first(node, x), requantization(node, [x_scale, weights_scale, scale])?);
    let mut steps = conv(node, [&x, &weights], [2, 5], Some(&scale))?;
    if let Some(bias) = node.optional(8)? {
        let bias = node.graph.cast(&bias, DType::F32).and_then(|bias| node.graph.binary(Binary::Mul, &bias, &scale))?;
        steps = node.graph.binary(Binary::Add, &steps, &per_channel(bias, &x)?)?;
    }
    node.graph.quantize(&steps, &zero).map(|result| channels_as_asked(node, result))
}

/// Views an image as NCHW if the attribute `channels_last`, which ONNX Runtime's variants have, says that it is NHWC.
pub(super) fn channels_first(node: &Node<'_, '_>, x: Tensor) -> Tensor {
    if node.flag("channels_last") && x.rank() > 2 { x.move_axis(x.rank() - 1, 1) } else { x }
}

/// Views an NCHW image as NHWC if the attribute `channels_last` is set, which reverses [`channels_first`].
pub(super) fn channels_as_asked(node: &Node<'_, '_>, x: Tensor) -> Tensor {
    if node.flag("channels_last") && x.rank() > 2 { x.move_axis(1, x.rank() - 1) } else { x }
}
