//! Products of floats and weights that are quantised in blocks.

use tenstow_compiler::{Arithmetic, Tensor};
use tenstow_core::primitive::BlockQuant;
use tenstow_core::{DType, Result, Scalar, bail, ensure};
use tenstow_ir::dim::Dim;

use super::quantized::plus_bias;
use crate::lower::node::Node;
use crate::lower::operator::{Operator, one};

pub(crate) const OPERATORS: &[Operator] = &[
    one("MatMulBnb4", matmul_bnb4)
        .microsoft()
        .limits("Not `transB` = 0. The weights stay at 4 bits, and each run makes their floats anew"),
    one("MatMulNBits", matmul_n_bits)
        .microsoft()
        .limits("Weights of 2, 4 or 8 bits. With `g_idx`, or if they are data, each run makes their floats anew"),
];

/// What the first eight codes of bitsandbytes' FP4 stand for. The other eight are their negatives.
const FP4: [f64; 8] = [0.0, 1.0 / 192.0, 2.0 / 3.0, 1.0, 1.0 / 3.0, 0.5, 1.0 / 6.0, 0.25];

/// What the codes of bitsandbytes' NF4 stand for: quantiles of a normal distribution.
const NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// The attributes `K`, `N` and `block_size`. A block must be a multiple of `unit`.
fn sizes(node: &Node<'_, '_>, weights: &Tensor, unit: i64) -> Result<[i64; 3]> {
    let sizes @ [k, n, block_size] = ["K", "N", "block_size"].map(|name| node.int(name, 0));
    let is_valid = sizes.iter().all(|size| (1..1 << 30).contains(size)) && block_size % unit == 0;
    ensure!(is_valid, InvalidModel, "it cannot cut K = {k} by N = {n} into blocks of {block_size}");
    ensure!(weights.dtype() == DType::U8, InvalidModel, "its weights must be uint8, not {}", weights.dtype());
    Ok(sizes)
}

/// `a` times `float32` weights, in the type of `a`.
fn times_floats(node: &mut Node<'_, '_>, a: &Tensor, weights: &Tensor) -> Result<Tensor> {
    let wide = node.graph.widen_half(a)?;
    node.graph.matmul(&wide, weights).and_then(|product| node.graph.cast(&product, a.dtype()))
}

/// Lowers `MatMulBnb4`. Its weights `[N, K]` are one run of codes, the first of each byte in its high bits, and each block
/// of that run has a scale. The codes are not evenly spaced, so they are looked up, a byte at a time.
fn matmul_bnb4(node: &mut Node<'_, '_>) -> Result<Tensor> {
    ensure!(node.int("transB", 1) != 0, Unsupported, "transB = 0, which serves only training, is not supported");
    let [a, bytes, scales] = node.first()?;
    let [k, n, block_size] = sizes(node, &bytes, 2)?;
    let value: fn(usize) -> f64 = match node.int("quant_type", -1) {
        0 => |code| if code < 8 { FP4[code] } else { -FP4[code - 8] },
        1 => |code| NF4[code].into(),
        other => bail!(InvalidModel, "its quant_type is {other}, but must be 0 for FP4 or 1 for NF4"),
    };
    let pairs = (0..256).flat_map(|byte| [byte >> 4, byte & 15]).map(|code| Scalar::Float(value(code)));
    let pairs = node.graph.literal(DType::F32, &[256, 2], pairs)?;

    let (graph, len) = (&mut *node.graph, Dim::of(k * n));
    let (bytes, scales) = (graph.flatten_from(&bytes, 0)?, graph.flatten_from(&scales, 0)?);
    let (used, blocks) = (len.ceil_div(2), len.ceil_div(block_size));
    graph.require_at_least(&bytes.shape()[0], &used, "its weights have {} bytes, but K and N need {}")?;
    graph.require_at_least(&scales.shape()[0], &blocks, "it has {} scales for {} blocks")?;
    let (margins, filler) = ([[Dim::ZERO, &blocks * (block_size / 2) - &used]], graph.scalar(DType::U8, 0)?);
    let bytes = graph.pad(&bytes.narrow(0, &Dim::ZERO, &used), &margins, &filler)?;
    let values = graph.cast(&bytes, DType::I32).and_then(|indices| graph.gather(&pairs, &indices, 0))?;
    let values = graph.reshape(&values, &[blocks.clone(), Dim::of(block_size)])?;
    let floats = graph.eval(values * scales.narrow(0, &Dim::ZERO, &blocks).insert_axis(1).to(DType::F32))?;
    let rows = graph.flatten_from(&floats, 0)?.narrow(0, &Dim::ZERO, &len).split_axis(0, &Dim::of(n), &Dim::of(k));
    times_floats(node, &a, &rows.permute([1, 0]))
}

/// Lowers `MatMulNBits`, whose RHS is block-quantised along K.
fn matmul_n_bits(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [a, weights, scales] = node.first()?;
    let bits = node.int("bits", 4);
    ensure!([2, 4, 8].contains(&bits), Unsupported, "its weights have {bits} bits, but must have 2, 4 or 8");
    ensure!(!node.flag("weight_prepacked"), Unsupported, "its weights are packed for another runtime's kernels");
    let [k, n, block_size] = sizes(node, &weights, 8)?;
    node.graph.require_equal(
        a.shape().last().unwrap_or(&Dim::ONE),
        &Dim::of(k),
        "its input has {} columns, but K is {}",
    )?;

    let (count, bytes) = ((k + block_size - 1) / block_size, |values: i64| (values * bits + 7) / 8);
    let zeros = node.optional(3)?;
    let mut by_column = |tensor: &Tensor, length: i64| {
        node.graph.reshape(tensor, &[Dim::of(n), Dim::of(length)]).map(|matrix| matrix.permute([1, 0]))
    };
    let weights = by_column(&weights, bytes(count * block_size))?.narrow(0, &Dim::ZERO, &Dim::of(bytes(k)));
    let scales = by_column(&scales, count)?;
    let zeros = match zeros {
        Some(zeros) => by_column(&zeros, if zeros.dtype().is_float() { count } else { bytes(count) })?,
        None => node.graph.scalar(DType::F32, 1 << (bits - 1))?,
    };
    let int8_lhs = node.int("accuracy_level", 0) == 4;
    let blocks = BlockQuant { bits: bits as usize, rows: block_size as usize, int8_lhs };
    let operands = [&weights, &scales, &zeros];
    let product = match node.has_input(4) || node.graph.is_data(&weights) {
        true => floats_of(node, blocks, &Dim::of(k), operands).and_then(|floats| times_floats(node, &a, &floats))?,
        false => node.graph.blocked_matmul(&a, blocks, operands)?,
    };
    plus_bias(node, product, 5)
}

/// The `k` rows of floats that the operands of a [block-quantised](BlockQuant) product stand for. The input `g_idx` says
/// which block each row is in.
fn floats_of(node: &mut Node<'_, '_>, blocks: BlockQuant, k: &Dim, operands: [&Tensor; 3]) -> Result<Tensor> {
    let groups = match node.optional(4)? {
        Some(groups) => node.graph.flatten_from(&groups, 0)?,
        None => node.graph.iota(k).and_then(|rows| node.graph.eval(rows / blocks.rows as i64))?,
    };
    let (graph, [_, scales, zeros]) = (&mut *node.graph, operands.map(Tensor::dtype));
    ensure!(scales.is_float(), InvalidModel, "the scales must be floats, not {scales}");
    ensure!(zeros.is_float() || zeros == DType::U8, InvalidModel, "the zero points cannot be {zeros}");
    graph.require_at_least(&groups.shape()[0], k, "its g_idx has {} elements, but K is {}")?;
    // The work is done on the columns, as they are stored.
    let [values, scales, zeros] = operands.map(|operand| match operand.rank() {
        0 => Ok(operand.clone()),
        _ if operand.dtype() != DType::U8 => Ok(operand.permute([1, 0])),
        _ => graph.unpack(&operand.permute([1, 0]), blocks.bits).and_then(|all| graph.flatten_from(&all, 1)),
    });
    let [scales, zeros] = [scales?, zeros?].map(|each| match each.rank() {
        0 => Ok(each),
        _ => graph.gather(&each, &groups.narrow(0, &Dim::ZERO, k), 1),
    });
    let [values, scales, zeros] = [values?.narrow(1, &Dim::ZERO, k), scales?, zeros?].map(|each| each.to(DType::F32));
    Ok(graph.eval((values - zeros) * scales)?.permute([1, 0]))
}
