//! Matrix products and determinants.

use tenstow_compiler::{Arithmetic, Tensor};
use tenstow_core::{DType, Result, bail, ensure};

use super::activations::fused_activation;
use super::{Operator, one};
use crate::call::Call;

pub(super) const OPERATORS: &[Operator] = &[
    one("Det", |call| call.input(0).and_then(|x| call.graph.determinant(&x))).since(11).on_host(),
    one("FusedGemm", |call| gemm(call).and_then(|y| fused_activation(call, y))).microsoft(),
    one("FusedMatMul", fused_matmul).microsoft(),
    one("Gemm", gemm),
    one("GroupedMatMul", grouped_matmul).since(29).limits("Multiplies by every group, and then picks"),
    one("MatMul", |call| call.first().and_then(|[a, b]| call.graph.matmul(&a, &b))),
    one("TransposeMatMul", fused_matmul).microsoft(),
];

/// `x` with its last two axes swapped, if the attribute `flag` says so and it has two.
fn oriented(call: &Call<'_, '_>, x: Tensor, flag: &str) -> Tensor {
    if call.flag(flag) && x.rank() >= 2 { x.move_axis(x.rank() - 1, x.rank() - 2) } else { x }
}

fn scaled(call: &mut Call<'_, '_>, x: &Tensor, factor: f64, dtype: DType) -> Result<Tensor> {
    call.graph.eval(if factor == 1.0 { x.to(dtype) } else { x.to(dtype) * factor })
}

fn gemm(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let [a, b] = call.first()?;
    let is_valid = b.rank() == 2 && (a.rank() == 2 || call.opset >= 29);
    ensure!(is_valid, InvalidModel, "it needs matrices, not ranks {} and {}", a.rank(), b.rank());
    let (dtype, alpha, beta) = (a.dtype(), call.float("alpha", 1.0), call.float("beta", 1.0));
    let (a, b) = (oriented(call, a, "transA"), oriented(call, b, "transB"));
    let (a, b) = (call.graph.widen_half(&a)?, call.graph.widen_half(&b)?);
    // Integers are scaled by a fraction as floats, and rounded once at the end.
    let wide = if dtype.is_float() || (alpha.fract(), beta.fract()) == (0.0, 0.0) { a.dtype() } else { DType::F64 };
    let mut result = call.graph.matmul(&a, &b).and_then(|product| scaled(call, &product, alpha, wide))?;
    if let Some(addend) = call.optional(2)?.filter(|_| beta != 0.0) {
        result = scaled(call, &addend, beta, wide).and_then(|addend| call.graph.eval(result + addend))?;
    }
    call.graph.cast(&result, dtype)
}

fn fused_matmul(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let [a, b] = call.first()?;
    let [a, b] = [(a, "transBatchA", "transA"), (b, "transBatchB", "transB")].map(|(x, batch_flag, flag)| {
        let batch_first = if call.flag(batch_flag) && x.rank() > 2 { x.move_axis(0, x.rank() - 2) } else { x };
        oriented(call, batch_first, flag)
    });
    let (left, right) = (call.graph.widen_half(&a)?, call.graph.widen_half(&b)?);
    let product = call.graph.matmul(&left, &right)?;
    scaled(call, &product, call.float("alpha", 1.0), product.dtype())
        .and_then(|result| call.graph.cast(&result, a.dtype()))
}

fn grouped_matmul(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let [tokens, weights, choices] = call.first()?;
    let (2, 3, 2) = (tokens.rank(), weights.rank(), choices.rank()) else {
        bail!(InvalidModel, "it needs inputs of ranks 2, 3 and 2");
    };
    let weights = oriented(call, weights, "transB");
    let (wide, weights) = (call.graph.widen_half(&tokens)?, call.graph.widen_half(&weights)?);
    let mut products = call.graph.matmul(&wide, &weights)?.move_axis(0, 1);
    if let Some(bias) = call.optional(3)? {
        call.graph.require_shape("the bias", &bias, &products.shape()[1..])?;
        products = call.graph.eval(&products + bias.to(wide.dtype()))?;
    }
    let picked = call.graph.gather_tuples(&products, &choices.insert_axis(2), 1)?;
    call.graph.cast(&picked, tokens.dtype())
}
