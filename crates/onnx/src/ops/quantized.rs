//! ONNX's own operators for quantised tensors.

use tenstow_compiler::{Arithmetic, Quantized, Tensor};
use tenstow_core::primitive::{Binary, Reduction};
use tenstow_core::{DType, Result, ensure, text};
use tenstow_ir::dim::Dim;

use super::convolution::sliding;
use super::normalization::per_channel;
use super::{Operator, many, one};
use crate::call::Call;
use crate::tensors::dtype_of;

pub(super) const TYPES: &str = "Integers of 8 bits or more; no 8-bit floats";

pub(super) const OPERATORS: &[Operator] = &[
    one("ConvInteger", |call| call.first().and_then(|[x, weights]| conv(call, [&x, &weights], [2, 3], None)))
        .since(10)
        .on_host(),
    one("DequantizeLinear", dequantize_linear).since(10).limits(TYPES),
    many("DynamicQuantizeLinear", |call| call.input(0).and_then(|x| quantize_dynamically(call, &x)).map(Vec::from))
        .since(11),
    one("MatMulInteger", |call| call.first().and_then(|[a, b]| matmul(call, [&a, &b], [2, 3], None)))
        .since(10)
        .on_host(),
    one("QLinearConv", linear_conv).since(10).on_host(),
    one("QLinearMatMul", linear_matmul).since(10).on_host(),
    one("QuantizeLinear", quantize_linear).since(10).limits(TYPES),
];

/// The zero point in input `index`, or else 0 as `dtype`.
pub(super) fn zero_point(call: &mut Call<'_, '_>, index: usize, dtype: DType) -> Result<Tensor> {
    call.optional(index)?.map_or_else(|| call.graph.scalar(dtype, 0), Ok)
}

/// The type that the attribute `name` asks for, if it does.
fn asked_type(call: &Call<'_, '_>, name: &str) -> Result<Option<DType>> {
    Some(call.int(name, 0)).filter(|&code| code != 0).map(dtype_of).transpose()
}

/// `x` and its scale and zero point, shaped to broadcast together. Blocks may add an axis to all three.
fn line_up(call: &mut Call<'_, '_>, x: &Tensor, parameters: [Tensor; 2]) -> Result<[Tensor; 3]> {
    let (block, mut shaped) = (call.int("block_size", 0), x.clone());
    ensure!(block >= 0, InvalidModel, "its block_size is {block}");
    let mut each = |parameter: Tensor| {
        if parameter.shape().iter().all(|size| size.is(1)) {
            return Ok(parameter.permute([]));
        }
        let (axis, rank) = (call.axis(1, x.rank())?, if block == 0 { 1 } else { x.rank() });
        let shape = text::shape(parameter.shape());
        ensure!(parameter.rank() == rank, InvalidModel, "a scale or zero point needs rank {rank}, but is {shape}");
        if block == 0 {
            return Ok((axis + 1..x.rank()).fold(parameter, |parameter, _| parameter.insert_axis(parameter.rank())));
        }
        let (size, blocks) = (&x.shape()[axis], x.shape()[axis].ceil_div(block));
        call.graph.require_equal(
            &parameter.shape()[axis],
            &blocks,
            "there are {} scales or zero points for {} blocks",
        )?;
        if size.fixed().is_some_and(|size| size % block == 0) {
            let shape = [&x.shape()[..axis], &[blocks, Dim::of(block)], &x.shape()[axis + 1..]].concat();
            shaped = call.graph.reshape(x, &shape)?;
            return Ok(parameter.insert_axis(axis + 1));
        }
        let indices = call.graph.iota(size).and_then(|along| call.graph.binary_with(Binary::Div, &along, block))?;
        call.graph.gather(&parameter, &indices, axis)
    };
    let [scale, zero] = parameters;
    let (scale, zero) = (each(scale)?, each(zero)?);
    Ok([shaped, scale, zero])
}

pub(super) fn quantize_linear(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let [x, scale] = call.first()?;
    // Unless it is asked to, it does not divide in half floats, and neither does ONNX Runtime.
    let precision = asked_type(call, "precision")?;
    let zero = zero_point(call, 2, asked_type(call, "output_dtype")?.unwrap_or(DType::U8))?;
    let [values, scale, zero] = line_up(call, &x, [scale, zero])?;
    let [values, scale] = [values, scale].map(|each| call.graph.cast_exactly(&each, precision.unwrap_or(DType::F32)));
    let steps = call.graph.binary(Binary::Div, &values?, &scale?)?;
    call.graph.quantize(&steps, &zero).and_then(|result| call.graph.reshape(&result, x.shape()))
}

pub(super) fn dequantize_linear(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let [x, scale] = call.first()?;
    let (dtype, zero) = (asked_type(call, "output_dtype")?.unwrap_or(scale.dtype()), zero_point(call, 2, x.dtype())?);
    let [values, scale, zero] = line_up(call, &x, [scale, zero])?;
    let result = call.graph.dequantize(Quantized { values: &values, zero: &zero }, &scale)?;
    call.graph.reshape(&result, x.shape()).and_then(|result| call.graph.cast(&result, dtype))
}

/// `x` as `uint8` over its own range, with the scale and the zero point.
pub(super) fn quantize_dynamically(call: &mut Call<'_, '_>, x: &Tensor) -> Result<[Tensor; 3]> {
    ensure!(x.dtype() == DType::F32, InvalidModel, "it takes float32, not {}", x.dtype());
    let (graph, axes) = (&mut *call.graph, (0..x.rank()).collect::<Vec<_>>());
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
        graph.binary_with(Binary::Mul, &low, -1.0).and_then(|depth| graph.binary(Binary::Div, &depth, &scale))?;
    let (zero, steps) = (graph.quantize(&below, &none)?, graph.binary(Binary::Div, x, &scale)?);
    Ok([graph.quantize(&steps, &zero)?, scale, zero])
}

/// A left factor's scale or zero point. A vector has one for each row.
pub(super) fn of_rows(parameter: Tensor) -> Tensor {
    if matches!(parameter.shape(), [rows] if !rows.is(1)) { parameter.insert_axis(1) } else { parameter }
}

/// The product of two factors whose zero points are the inputs `zeros`.
pub(super) fn matmul(
    call: &mut Call<'_, '_>,
    [a, b]: [&Tensor; 2],
    zeros: [usize; 2],
    scale: Option<&Tensor>,
) -> Result<Tensor> {
    let zeros = [of_rows(zero_point(call, zeros[0], a.dtype())?), zero_point(call, zeros[1], b.dtype())?];
    call.graph
        .integer_matmul([Quantized { values: a, zero: &zeros[0] }, Quantized { values: b, zero: &zeros[1] }], scale)
}

fn conv(
    call: &mut Call<'_, '_>,
    [x, weights]: [&Tensor; 2],
    zeros: [usize; 2],
    scale: Option<&Tensor>,
) -> Result<Tensor> {
    let zeros = [zero_point(call, zeros[0], x.dtype())?, zero_point(call, zeros[1], weights.dtype())?];
    let factors = [Quantized { values: x, zero: &zeros[0] }, Quantized { values: weights, zero: &zeros[1] }];
    call.graph.integer_conv(factors, scale, call.int("group", 1).max(0) as usize, &sliding(call, x)?)
}

/// What turns a product's sums into steps of its output, from the scales of its factors and of that output.
fn requantization(call: &mut Call<'_, '_>, [left, right, output]: [Tensor; 3]) -> Result<Tensor> {
    let [left, right, output] = [of_rows(left), right, of_rows(output)].map(|scale| scale.to(DType::F32));
    call.graph.eval(left * right / output)
}

fn linear_matmul(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let [a, a_scale, _, b, b_scale, _, scale, zero] = call.first()?;
    let scale = requantization(call, [a_scale, b_scale, scale])?;
    matmul(call, [&a, &b], [2, 5], Some(&scale)).and_then(|steps| call.graph.quantize(&steps, &of_rows(zero)))
}

pub(super) fn linear_conv(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let [x, x_scale, _, weights, weights_scale, _, scale, zero] = call.first()?;
    let (x, scale) = (channels_first(call, x), requantization(call, [x_scale, weights_scale, scale])?);
    let mut steps = conv(call, [&x, &weights], [2, 5], Some(&scale))?;
    if let Some(bias) = call.optional(8)? {
        let bias = call.graph.cast(&bias, DType::F32).and_then(|bias| call.graph.binary(Binary::Mul, &bias, &scale))?;
        steps = call.graph.binary(Binary::Add, &steps, &per_channel(bias, &x)?)?;
    }
    call.graph.quantize(&steps, &zero).map(|result| channels_as_asked(call, result))
}

/// An image in ONNX's order of axes, which ONNX Runtime's variants of operators may depart from.
pub(super) fn channels_first(call: &Call<'_, '_>, x: Tensor) -> Tensor {
    if call.flag("channels_last") && x.rank() > 2 { x.move_axis(x.rank() - 1, 1) } else { x }
}

/// The reverse of [`channels_first`].
pub(super) fn channels_as_asked(call: &Call<'_, '_>, x: Tensor) -> Tensor {
    if call.flag("channels_last") && x.rank() > 2 { x.move_axis(1, x.rank() - 1) } else { x }
}
