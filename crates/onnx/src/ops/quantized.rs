//! The standard operators for quantised tensors.

use tenstow_compiler::{Arithmetic, Quantized, Tensor};
use tenstow_core::primitive::{Binary, GgufFormat, Reduction};
use tenstow_core::{DType, Result, bail, ensure, text};
use tenstow_ir::dim::Dim;

use super::float8;
use super::normalization::per_channel;
use super::window::{filters, sliding};
use crate::file::tensors::{SmallType, dtype_of, held_type_of, shape_of};
use crate::lower::node::{Node, resolve_axis};
use crate::lower::operator::{Operator, many, one};

pub(super) const TYPES: &str = "No floats of 4 or 6 bits, and no `float8e8m0` scales";

pub(super) const OPERATORS: &[Operator] = &[
    one("ConvInteger", |node| node.input(0).and_then(|x| conv(node, &x, 1, [2, 3], None))).since(10).on_host(),
    one("DequantizeLinear", dequantize_linear).since(10).limits(TYPES),
    one("DequantizePacked", dequantize_packed)
        .since(29)
        .on_host()
        .limits("Not the formats `iq1_*`, `iq2_*` and `iq3_*`"),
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
fn asked_type(node: &Node<'_, '_>, name: &str, type_of: fn(i64) -> Result<DType>) -> Result<Option<DType>> {
    Some(node.int(name, 0)).filter(|&code| code != 0).map(type_of).transpose()
}

/// The attributes `axis` and `block_size` of `QuantizeLinear` and `DequantizeLinear`.
fn granularity(node: &Node<'_, '_>) -> (i64, i64) {
    (node.int("axis", 1), node.int("block_size", 0))
}

/// Applies the elementwise `function` to `x`, its scale and its zero point, which are shaped to broadcast together.
///
/// The parameters change along `axis`: every `block` elements, or as a vector if `block` is 0. Blocks get an axis of
/// their own, and a short one is padded.
pub(super) fn lined_up(
    node: &mut Node<'_, '_>,
    x: &Tensor,
    parameters: [Tensor; 2],
    (axis, block): (i64, i64),
    function: impl FnOnce(&mut Node<'_, '_>, [Tensor; 3]) -> Result<Tensor>,
) -> Result<Tensor> {
    ensure!((0..1 << 40).contains(&block), InvalidModel, "its block_size is {block}");
    let [scale, zero] = parameters.map(|parameter| {
        if parameter.shape().iter().all(|size| size.is(1)) {
            return Ok(parameter.permute([]));
        }
        let (axis, rank) = (resolve_axis(axis, x.rank())?, if block == 0 { 1 } else { x.rank() });
        let shape = text::shape(parameter.shape());
        ensure!(parameter.rank() == rank, InvalidModel, "a scale or zero point needs rank {rank}, but is {shape}");
        if block == 0 {
            return Ok((axis + 1..x.rank()).fold(parameter, |parameter, _| parameter.insert_axis(parameter.rank())));
        }
        let message = "there are {} scales or zero points for {} blocks";
        node.graph.require_equal(&parameter.shape()[axis], &x.shape()[axis].ceil_div(block), message)?;
        Ok(parameter.insert_axis(axis + 1))
    });
    let (scale, zero) = (scale?, zero?);
    if block == 0 || scale.rank() + zero.rank() == 0 {
        return function(node, [x.clone(), scale, zero]).and_then(|result| node.graph.reshape(&result, x.shape()));
    }
    let axis = resolve_axis(axis, x.rank())?;
    let (size, mut margins) = (&x.shape()[axis], vec![[Dim::ZERO, Dim::ZERO]; x.rank()]);
    let (count, width) = (size.ceil_div(block), size.at_most(&Dim::of(block)));
    margins[axis][1] = &count * &width - size;
    let padded = node.graph.scalar(x.dtype(), 0).and_then(|filler| node.graph.pad(x, &margins, &filler))?;
    let result = function(node, [padded.split_axis(axis, &count, &width), scale, zero])?;
    Ok(node.graph.reshape(&result, padded.shape())?.narrow(axis, &Dim::ZERO, size))
}

pub(super) fn quantize_linear(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [x, scale] = node.first()?;
    // As in ONNX Runtime, the division is in `float32` in the versions that have no attribute `precision`.
    let follows_scale = node.opset >= 23 && node.proto.domain != "com.microsoft" && scale.dtype().is_half();
    let usual = if follows_scale { scale.dtype() } else { DType::F32 };
    let precision = asked_type(node, "precision", dtype_of)?.unwrap_or(usual);
    let zero = zero_point(node, 2, asked_type(node, "output_dtype", held_type_of)?.unwrap_or(DType::U8))?;
    if let Some(kind) = node.small.output {
        ensure!(
            zero.dtype() == kind.held_as(),
            InvalidModel,
            "its output is {kind}, but its zero point {}",
            zero.dtype()
        );
    }
    let bits = node.small.output.and_then(SmallType::sub_byte).map_or(8 * zero.dtype().size(), |kind| kind.bits);
    lined_up(node, &x, [scale, zero], granularity(node), |node, [values, scale, zero]| {
        let [values, scale] = [values, scale].map(|each| node.graph.cast_exactly(&each, precision));
        let steps = node.graph.binary(Binary::Div, &values?, &scale?)?;
        let Some(SmallType::Float(format)) = node.small.output else {
            return node.graph.quantize_to_bits(&steps, &zero, bits);
        };
        let zero = float8::decode(node, &zero, format)?;
        node.graph.eval(steps.to(DType::F32) + zero).and_then(|shifted| float8::encode(node, &shifted, format))
    })
}

pub(super) fn dequantize_linear(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [x, scale] = node.first()?;
    let dtype = asked_type(node, "output_dtype", dtype_of)?.unwrap_or(scale.dtype());
    let zero = zero_point(node, 2, x.dtype())?;
    lined_up(node, &x, [scale, zero], granularity(node), |node, [values, scale, zero]| {
        let result = match node.small.first_input {
            Some(SmallType::Float(format)) => {
                let centered = float8::decode(node, &values, format)? - float8::decode(node, &zero, format)?;
                node.graph.eval(centered * scale.to(DType::F32))?
            }
            _ => node.graph.dequantize(Quantized { values: &values, zero: &zero }, &scale)?,
        };
        node.graph.cast(&result, dtype)
    })
}

fn dequantize_packed(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let (bytes, name, dtype) = (node.input(0)?, node.string("format", ""), node.dtype("output_dtype", DType::F32)?);
    let is_named = |format: &GgufFormat| format!("gguf:{format:?}").to_lowercase() == name;
    let Some(format) = GgufFormat::ALL.into_iter().find(is_named) else {
        bail!(Unsupported, "the format '{name}' is not supported");
    };
    ensure!(dtype.is_float(), InvalidModel, "its output must be floats, not {dtype}");
    let shape = shape_of(node.ints("shape").unwrap_or_default())?;
    node.graph.dequantize_gguf(&bytes, format, &shape).and_then(|result| node.graph.cast(&result, dtype))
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

/// Convolves a quantised image with the quantised input `weights`. The inputs `zeros` are their zero points.
fn conv(
    node: &mut Node<'_, '_>,
    x: &Tensor,
    weights: usize,
    zeros: [usize; 2],
    scale: Option<&Tensor>,
) -> Result<Tensor> {
    let weights = &filters(node, weights)?;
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
    let [x, x_scale, _, _, weights_scale, _, scale, zero] = node.first()?;
    let (x, scale) = (channels_first(node, x), requantization(node, [x_scale, weights_scale, scale])?);
    let mut steps = conv(node, &x, 3, [2, 5], Some(&scale))?;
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
