//! The operators for quantised tensors that ONNX Runtime's tools write.

use tenstow_compiler::{Quantized, Tensor};
use tenstow_core::primitive::{Binary, Pooling, Reduction, Unary};
use tenstow_core::{DType, Result, ensure};

use super::block_gather;
use crate::lower::node::Node;
use crate::lower::operator::{Operator, one};
use crate::ops::pooling::pool_of;
use crate::ops::quantized::{self, channels_as_asked, channels_first, matmul, of_rows, zero_point};

pub(crate) const OPERATORS: &[Operator] = &[
    one("DequantizeLinear", quantized::dequantize_linear).microsoft().limits(quantized::TYPES),
    one("DynamicQuantizeMatMul", dynamic_matmul).microsoft().on_host(),
    one("GatherBlockQuantized", block_gather::lower).microsoft().limits("No tables of floats"),
    one("MatMulIntegerToFloat", matmul_to_float).microsoft().on_host(),
    one("QGemm", gemm).microsoft().on_host(),
    one("QLinearAdd", |node| binary(node, Binary::Add)).microsoft(),
    one("QLinearAveragePool", average_pool).microsoft(),
    one("QLinearConcat", concat).microsoft(),
    one("QLinearConv", quantized::linear_conv).microsoft().on_host(),
    one("QLinearGlobalAveragePool", global_average_pool).microsoft(),
    one("QLinearLeakyRelu", leaky_relu).microsoft(),
    one("QLinearMul", |node| binary(node, Binary::Mul)).microsoft(),
    one("QLinearSigmoid", |node| in_floats(node, |node, x| node.graph.unary(Unary::Sigmoid, &x))).microsoft(),
    one("QLinearSoftmax", softmax).microsoft(),
    one("QLinearWhere", select).microsoft(),
    one("QuantizeLinear", quantized::quantize_linear).microsoft().limits(quantized::TYPES),
];

/// Dequantises input `first` by the two inputs after it, which are its scale and its zero point.
fn dequantized_input(node: &mut Node<'_, '_>, first: usize) -> Result<Tensor> {
    let (values, scale) = (node.input(first)?, node.input(first + 1)?);
    let zero = zero_point(node, first + 2, values.dtype())?;
    node.graph.dequantize(Quantized { values: &values, zero: &zero }, &scale)
}

/// Quantises `x` by the scale in input `first` and the zero point after it. Without a zero point, the result has the
/// type of input `like`.
fn quantized_output(node: &mut Node<'_, '_>, x: &Tensor, first: usize, like: usize) -> Result<Tensor> {
    let (scale, zero) = (node.input(first)?, zero_point(node, first + 1, node.value(like)?.dtype())?);
    node.graph.binary(Binary::Div, x, &scale).and_then(|steps| node.graph.quantize(&steps, &zero))
}

/// Lowers a `QLinear` operator of one input: dequantises it, applies `function`, and quantises the result.
fn in_floats(node: &mut Node<'_, '_>, function: fn(&mut Node<'_, '_>, Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let x = dequantized_input(node, 0).map(|x| channels_first(node, x))?;
    let result = function(node, x).map(|result| channels_as_asked(node, result))?;
    quantized_output(node, &result, 3, 0)
}

fn binary(node: &mut Node<'_, '_>, op: Binary) -> Result<Tensor> {
    let (a, b) = (dequantized_input(node, 0)?, dequantized_input(node, 3)?);
    node.graph.binary(op, &a, &b).and_then(|result| quantized_output(node, &result, 6, 0))
}

fn select(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let (condition, a, b) = (node.input(0)?, dequantized_input(node, 1)?, dequantized_input(node, 4)?);
    node.graph.select(&condition, &a, &b).and_then(|result| quantized_output(node, &result, 7, 1))
}

fn concat(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let firsts = (2..node.inputs.len().max(3)).step_by(3);
    let parts =
        firsts.map(|first| dequantized_input(node, first).and_then(|part| quantized_output(node, &part, 0, first)));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    node.graph.concat(&parts, node.axis(0, parts[0].rank())?)
}

fn average_pool(node: &mut Node<'_, '_>) -> Result<Tensor> {
    in_floats(node, |node, x| {
        pool_of(node, &x, if node.flag("count_include_pad") { Pooling::MeanWithPadding } else { Pooling::Mean })
    })
}

fn global_average_pool(node: &mut Node<'_, '_>) -> Result<Tensor> {
    in_floats(node, |node, x| node.graph.reduce(Reduction::Mean, &x, &(2..x.rank()).collect::<Vec<_>>()))
}

fn leaky_relu(node: &mut Node<'_, '_>) -> Result<Tensor> {
    in_floats(node, |node, x| {
        let leak = node.graph.binary_with(Binary::Mul, &x, node.float("alpha", 0.01))?;
        node.graph.binary_with(Binary::Less, &x, 0.0).and_then(|is_negative| node.graph.select(&is_negative, &leak, &x))
    })
}

fn softmax(node: &mut Node<'_, '_>) -> Result<Tensor> {
    in_floats(node, |node, x| {
        let axis = node.axis(-1, x.rank())?;
        let rows = if node.int("opset", 13) < 13 { node.graph.flatten_from(&x, axis)? } else { x.clone() };
        node.graph.softmax(&rows, axis, false).and_then(|result| node.graph.reshape(&result, x.shape()))
    })
}

/// Adds the input with the index `bias` to `product`, if the node has that input.
pub(super) fn plus_bias(node: &mut Node<'_, '_>, product: Tensor, bias: usize) -> Result<Tensor> {
    let Some(bias) = node.optional(bias)? else { return Ok(product) };
    node.graph.binary(Binary::Add, &product, &bias)
}

fn dynamic_matmul(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [a, b, b_scale] = node.first()?;
    let ([a, a_scale, a_zero], b_zero) = (quantized::quantize_dynamically(node, &a)?, zero_point(node, 3, b.dtype())?);
    let factors = [Quantized { values: &a, zero: &a_zero }, Quantized { values: &b, zero: &b_zero }];
    let scale = node.graph.binary(Binary::Mul, &a_scale, &b_scale)?;
    node.graph.integer_matmul(factors, Some(&scale)).and_then(|product| plus_bias(node, product, 4))
}

fn matmul_to_float(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [a, b, a_scale, b_scale] = node.first()?;
    let scale = node.graph.binary(Binary::Mul, &of_rows(a_scale), &b_scale)?;
    let product = matmul(node, [&a, &b], [4, 5], Some(&scale))?;
    node.graph.cast(&product, scale.dtype()).and_then(|product| plus_bias(node, product, 6))
}

fn gemm(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let (a, a_scale, b, b_scale) = (node.input(0)?, node.input(1)?, node.input(3)?, node.input(4)?);
    ensure!((a.rank(), b.rank()) == (2, 2), InvalidModel, "it needs matrices, not ranks {} and {}", a.rank(), b.rank());
    let [a, b] = [(a, "transA"), (b, "transB")].map(|(x, flag)| if node.flag(flag) { x.permute([1, 0]) } else { x });
    let scale = node.graph.binary(Binary::Mul, &a_scale, &b_scale)?;
    let scale = node.graph.binary_with(Binary::Mul, &scale, node.float("alpha", 1.0))?;
    let mut result = matmul(node, [&a, &b], [2, 5], Some(&scale))?;
    if let Some(addend) = node.optional(6)? {
        let addend =
            node.graph.cast(&addend, DType::F32).and_then(|sums| node.graph.binary(Binary::Mul, &sums, &scale))?;
        result = node.graph.binary(Binary::Add, &result, &addend)?;
    }
    if node.has_input(7) { quantized_output(node, &result, 7, 0) } else { Ok(result) }
}
