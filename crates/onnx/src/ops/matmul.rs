//! Matrix products.

use tenstow_compiler::{Arithmetic, Tensor};
use tenstow_core::primitive::{Binary, Unary};
use tenstow_core::{DType, Result, bail, ensure};

use super::activations::{biased, fused_activation};
use crate::lower::node::Node;
use crate::lower::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("FusedGemm", |node| gemm(node).and_then(|y| fused_activation(node, y))).microsoft(),
    one("FusedMatMul", fused_matmul).microsoft(),
    one("Gemm", gemm),
    one("GemmFastGelu", |node| matmul(node).and_then(|y| biased(node, y, 2, Unary::GeluTanh))).microsoft(),
    one("GroupedMatMul", grouped_matmul).since(29).limits("Multiplies by every group, and then picks"),
    one("MatMul", matmul),
    one("MatMulInteger16", matmul_of_16_bits).microsoft(),
    one("TransposeMatMul", fused_matmul).microsoft(),
];

/// Transposes the last two axes of `x` if the attribute `flag` is set. A vector stays as it is.
fn oriented(node: &Node<'_, '_>, x: Tensor, flag: &str) -> Tensor {
    if node.flag(flag) && x.rank() >= 2 { x.move_axis(x.rank() - 1, x.rank() - 2) } else { x }
}

fn scaled(node: &mut Node<'_, '_>, x: &Tensor, factor: f64, dtype: DType) -> Result<Tensor> {
    node.graph.eval(if factor == 1.0 { x.to(dtype) } else { x.to(dtype) * factor })
}

fn matmul(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [a, b] = node.first()?;
    // A column times a row has nothing to sum.
    let is_outer = matches!((a.shape(), b.shape()), ([.., _, columns], [.., rows, _]) if columns.is(1) && rows.is(1));
    if is_outer && a.dtype() == b.dtype() { node.graph.binary(Binary::Mul, &a, &b) } else { node.graph.matmul(&a, &b) }
}

fn matmul_of_16_bits(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [a, b] = node.first()?;
    let dtype = if [a.dtype(), b.dtype()] == [DType::U16; 2] { DType::U32 } else { DType::I32 };
    let (a, b) = (node.graph.cast(&a, dtype)?, node.graph.cast(&b, dtype)?);
    node.graph.matmul(&a, &b)
}

fn gemm(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [a, b] = node.first()?;
    let is_valid = b.rank() == 2 && (a.rank() == 2 || node.opset >= 29);
    ensure!(is_valid, InvalidModel, "it needs matrices, not ranks {} and {}", a.rank(), b.rank());
    let (dtype, alpha, beta) = (a.dtype(), node.float("alpha", 1.0), node.float("beta", 1.0));
    let (a, b) = (oriented(node, a, "transA"), oriented(node, b, "transB"));
    let product = if dtype.is_half() { node.graph.unrounded_matmul(&a, &b)? } else { node.graph.matmul(&a, &b)? };
    // Integers are scaled by a fraction as floats, and rounded once at the end.
    let wide =
        if dtype.is_float() || (alpha.fract(), beta.fract()) == (0.0, 0.0) { product.dtype() } else { DType::F64 };
    let mut result = scaled(node, &product, alpha, wide)?;
    if let Some(addend) = node.optional(2)?.filter(|_| beta != 0.0) {
        result = scaled(node, &addend, beta, wide).and_then(|addend| node.graph.eval(result + addend))?;
    }
    node.graph.cast(&result, dtype)
}

fn fused_matmul(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [a, b] = node.first()?;
    let [a, b] = [(a, "transBatchA", "transA"), (b, "transBatchB", "transB")].map(|(x, batch_flag, flag)| {
        let batch_first = if node.flag(batch_flag) && x.rank() > 2 { x.move_axis(0, x.rank() - 2) } else { x };
        oriented(node, batch_first, flag)
    });
    let (lhs, rhs) = (node.graph.widen_half(&a)?, node.graph.widen_half(&b)?);
    let product = node.graph.matmul(&lhs, &rhs)?;
    scaled(node, &product, node.float("alpha", 1.0), product.dtype())
        .and_then(|result| node.graph.cast(&result, a.dtype()))
}

fn grouped_matmul(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [tokens, weights, choices] = node.first()?;
    let (2, 3, 2) = (tokens.rank(), weights.rank(), choices.rank()) else {
        bail!(InvalidModel, "it needs inputs of ranks 2, 3 and 2");
    };
    let weights = oriented(node, weights, "transB");
    let (wide, weights) = (node.graph.widen_half(&tokens)?, node.graph.widen_half(&weights)?);
    let mut products = node.graph.matmul(&wide, &weights)?.move_axis(0, 1);
    if let Some(bias) = node.optional(3)? {
        node.graph.require_shape("the bias", &bias, &products.shape()[1..])?;
        products = node.graph.eval(&products + bias.to(wide.dtype()))?;
    }
    let picked = node.graph.gather_tuples(&products, &choices.insert_axis(2), 1)?;
    node.graph.cast(&picked, tokens.dtype())
}
