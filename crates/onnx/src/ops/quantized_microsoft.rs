//! The operators for quantised tensors that ONNX Runtime's tools write.

use tenstow_compiler::{Quantized, Tensor};
use tenstow_core::primitive::{Binary, BlockQuant, Pooling, Reduction, Unary};
use tenstow_core::{DType, Result, ensure};
use tenstow_ir::dim::Dim;

use super::convolution::pool_of;
use super::quantized::{self, channels_as_asked, channels_first, matmul, of_rows, zero_point};
use super::{Operator, one};
use crate::call::Call;

pub(super) const OPERATORS: &[Operator] = &[
    one("DequantizeLinear", quantized::dequantize_linear).microsoft().limits(quantized::TYPES),
    one("DynamicQuantizeMatMul", dynamic_matmul).microsoft().on_host(),
    one("MatMulIntegerToFloat", matmul_to_float).microsoft().on_host(),
    one("MatMulNBits", few_bits_matmul).microsoft().limits("Constant weights of 2, 4 or 8 bits; no `g_idx`"),
    one("QGemm", gemm).microsoft().on_host(),
    one("QLinearAdd", |call| binary(call, Binary::Add)).microsoft(),
    one("QLinearAveragePool", average_pool).microsoft(),
    one("QLinearConcat", concat).microsoft(),
    one("QLinearConv", quantized::linear_conv).microsoft().on_host(),
    one("QLinearGlobalAveragePool", global_average_pool).microsoft(),
    one("QLinearLeakyRelu", leaky_relu).microsoft(),
    one("QLinearMul", |call| binary(call, Binary::Mul)).microsoft(),
    one("QLinearSigmoid", |call| in_floats(call, |call, x| call.graph.unary(Unary::Sigmoid, &x))).microsoft(),
    one("QLinearSoftmax", softmax).microsoft(),
    one("QLinearWhere", choose).microsoft(),
    one("QuantizeLinear", quantized::quantize_linear).microsoft().limits(quantized::TYPES),
];

/// The floats that input `first` stands for. Its scale and its zero point follow it.
fn floats(call: &mut Call<'_, '_>, first: usize) -> Result<Tensor> {
    let (values, scale) = (call.input(first)?, call.input(first + 1)?);
    let zero = zero_point(call, first + 2, values.dtype())?;
    call.graph.dequantize(Quantized { values: &values, zero: &zero }, &scale)
}

/// `x` by the scale in input `first` and the zero point after it, which by default has the type of input `like`.
fn integers(call: &mut Call<'_, '_>, x: &Tensor, first: usize, like: usize) -> Result<Tensor> {
    let (scale, zero) = (call.input(first)?, zero_point(call, first + 1, call.value(like)?.dtype())?);
    call.graph.binary(Binary::Div, x, &scale).and_then(|steps| call.graph.quantize(&steps, &zero))
}

fn in_floats(call: &mut Call<'_, '_>, function: fn(&mut Call<'_, '_>, Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let x = floats(call, 0).map(|x| channels_first(call, x))?;
    let result = function(call, x).map(|result| channels_as_asked(call, result))?;
    integers(call, &result, 3, 0)
}

fn binary(call: &mut Call<'_, '_>, op: Binary) -> Result<Tensor> {
    let (a, b) = (floats(call, 0)?, floats(call, 3)?);
    call.graph.binary(op, &a, &b).and_then(|result| integers(call, &result, 6, 0))
}

fn choose(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let (condition, a, b) = (call.input(0)?, floats(call, 1)?, floats(call, 4)?);
    call.graph.select(&condition, &a, &b).and_then(|result| integers(call, &result, 7, 1))
}

fn concat(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let firsts = (2..call.inputs.len().max(3)).step_by(3);
    let parts = firsts.map(|first| floats(call, first).and_then(|part| integers(call, &part, 0, first)));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    call.graph.concat(&parts, call.axis(0, parts[0].rank())?)
}

fn average_pool(call: &mut Call<'_, '_>) -> Result<Tensor> {
    in_floats(call, |call, x| {
        pool_of(call, &x, if call.flag("count_include_pad") { Pooling::MeanWithPadding } else { Pooling::Mean })
    })
}

fn global_average_pool(call: &mut Call<'_, '_>) -> Result<Tensor> {
    in_floats(call, |call, x| call.graph.reduce(Reduction::Mean, &x, &(2..x.rank()).collect::<Vec<_>>()))
}

fn leaky_relu(call: &mut Call<'_, '_>) -> Result<Tensor> {
    in_floats(call, |call, x| {
        let leak = call.graph.binary_with(Binary::Mul, &x, call.float("alpha", 0.01))?;
        call.graph.binary_with(Binary::Less, &x, 0.0).and_then(|is_negative| call.graph.select(&is_negative, &leak, &x))
    })
}

fn softmax(call: &mut Call<'_, '_>) -> Result<Tensor> {
    in_floats(call, |call, x| {
        let axis = call.axis(-1, x.rank())?;
        let rows = if call.int("opset", 13) < 13 { call.graph.flatten_from(&x, axis)? } else { x.clone() };
        call.graph.softmax(&rows, axis, false).and_then(|result| call.graph.reshape(&result, x.shape()))
    })
}

fn plus_bias(call: &mut Call<'_, '_>, product: Tensor, bias: usize) -> Result<Tensor> {
    let Some(bias) = call.optional(bias)? else { return Ok(product) };
    call.graph.binary(Binary::Add, &product, &bias)
}

fn dynamic_matmul(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let [a, b, b_scale] = call.first()?;
    let ([a, a_scale, a_zero], b_zero) = (quantized::quantize_dynamically(call, &a)?, zero_point(call, 3, b.dtype())?);
    let factors = [Quantized { values: &a, zero: &a_zero }, Quantized { values: &b, zero: &b_zero }];
    let scale = call.graph.binary(Binary::Mul, &a_scale, &b_scale)?;
    call.graph.integer_matmul(factors, Some(&scale)).and_then(|product| plus_bias(call, product, 4))
}

fn matmul_to_float(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let [a, b, a_scale, b_scale] = call.first()?;
    let scale = call.graph.binary(Binary::Mul, &of_rows(a_scale), &b_scale)?;
    let product = matmul(call, [&a, &b], [4, 5], Some(&scale))?;
    call.graph.cast(&product, scale.dtype()).and_then(|product| plus_bias(call, product, 6))
}

fn gemm(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let (a, a_scale, b, b_scale) = (call.input(0)?, call.input(1)?, call.input(3)?, call.input(4)?);
    ensure!((a.rank(), b.rank()) == (2, 2), InvalidModel, "it needs matrices, not ranks {} and {}", a.rank(), b.rank());
    let [a, b] = [(a, "transA"), (b, "transB")].map(|(x, flag)| if call.flag(flag) { x.permute([1, 0]) } else { x });
    let scale = call.graph.binary(Binary::Mul, &a_scale, &b_scale)?;
    let scale = call.graph.binary_with(Binary::Mul, &scale, call.float("alpha", 1.0))?;
    let mut result = matmul(call, [&a, &b], [2, 5], Some(&scale))?;
    if let Some(addend) = call.optional(6)? {
        let addend =
            call.graph.cast(&addend, DType::F32).and_then(|sums| call.graph.binary(Binary::Mul, &sums, &scale))?;
        result = call.graph.binary(Binary::Add, &result, &addend)?;
    }
    if call.has_input(7) { integers(call, &result, 7, 0) } else { Ok(result) }
}

fn few_bits_matmul(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let [a, weights, scales] = call.first()?;
    let [depth, columns, bits, rows] =
        [("K", 0), ("N", 0), ("bits", 4), ("block_size", 0)].map(|(name, usual)| call.int(name, usual));
    ensure!([2, 4, 8].contains(&bits), Unsupported, "its weights have {bits} bits, but must have 2, 4 or 8");
    ensure!(!call.has_input(4), Unsupported, "its input g_idx is not supported");
    ensure!(!call.flag("weight_prepacked"), Unsupported, "its weights are packed for another runtime's kernels");
    let in_range = [depth, columns, rows].iter().all(|size| (1..1 << 30).contains(size));
    ensure!(
        in_range && rows % 8 == 0,
        InvalidModel,
        "it cannot cut K = {depth} by N = {columns} into blocks of {rows}"
    );
    ensure!(weights.dtype() == DType::U8, InvalidModel, "its weights must be uint8, not {}", weights.dtype());
    call.graph.require_equal(
        a.shape().last().unwrap_or(&Dim::ONE),
        &Dim::of(depth),
        "its input has {} columns, but K is {}",
    )?;

    let (count, bytes) = ((depth + rows - 1) / rows, |values: i64| (values * bits + 7) / 8);
    let zeros = call.optional(3)?;
    let mut by_column = |tensor: &Tensor, length: i64| {
        call.graph.reshape(tensor, &[Dim::of(columns), Dim::of(length)]).map(|matrix| matrix.permute([1, 0]))
    };
    let weights = by_column(&weights, bytes(count * rows))?.narrow(0, &Dim::ZERO, &Dim::of(bytes(depth)));
    let scales = by_column(&scales, count)?;
    let zeros = match zeros {
        Some(zeros) => by_column(&zeros, if zeros.dtype().is_float() { count } else { bytes(count) })?,
        None => call.graph.scalar(DType::F32, 1 << (bits - 1))?,
    };
    let blocks = BlockQuant { bits: bits as usize, rows: rows as usize };
    call.graph.blocked_matmul(&a, blocks, [&weights, &scales, &zeros]).and_then(|product| plus_bias(call, product, 5))
}
