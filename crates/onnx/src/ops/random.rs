//! Random operators. Each node draws anew on each run; its `seed` fixes the sequence of draws from the model's loading.

use tenstow_compiler::{Arithmetic, Formula, Tensor};
use tenstow_core::primitive::{Reduction, Unary};
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::{Operator, many, one};
use crate::call::Call;

pub(super) const OPERATORS: &[Operator] = &[
    one("Bernoulli", bernoulli).since(15),
    many("Dropout", dropout),
    one("Multinomial", multinomial),
    one("RandomNormal", normal),
    one("RandomNormalLike", normal),
    one("RandomUniform", uniform),
    one("RandomUniformLike", uniform),
];

fn seed(call: &Call<'_, '_>) -> Option<u64> {
    // Dropout's is an integer, and the others' are floats.
    call.attribute("seed").map(|seed| seed.i as u64 ^ u64::from(seed.f.to_bits()))
}

/// The shape and the type of the result: the input's, unless attributes say otherwise.
fn result_kind(call: &mut Call<'_, '_>) -> Result<(Vec<Dim>, DType)> {
    let (shape, dtype) = match call.ints("shape") {
        Some(sizes) => (sizes.iter().copied().map(Dim::of).collect(), DType::F32),
        None => call.value(0).map(|like| (like.shape().to_vec(), like.dtype()))?,
    };
    Ok((shape, call.dtype("dtype", dtype)?))
}

/// `numbers * scale + shift`, in the precision of `dtype`.
fn stretched(numbers: &Tensor, scale: f64, shift: f64, dtype: DType) -> Formula {
    (numbers.to(if dtype == DType::F64 { dtype } else { DType::F32 }) * scale + shift).to(dtype)
}

fn uniform(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let ((shape, dtype), low) = (result_kind(call)?, call.float("low", 0.0));
    let numbers = call.graph.random_uniform(&shape, seed(call))?;
    call.graph.eval(stretched(&numbers, call.float("high", 1.0) - low, low, dtype))
}

fn normal(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let (shape, dtype) = result_kind(call)?;
    let numbers = call.graph.random_normal(&shape, seed(call))?;
    call.graph.eval(stretched(&numbers, call.float("scale", 1.0), call.float("mean", 0.0), dtype))
}

fn bernoulli(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let ((shape, dtype), chances) = (result_kind(call)?, call.input(0)?);
    let numbers = call.graph.random_uniform(&shape, seed(call))?;
    call.graph.eval(numbers.below(chances.to(DType::F32)).to(dtype))
}

/// Each sample is the number of classes whose running total of probability lies below a uniform number.
fn multinomial(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let (logits, samples) = (call.input(0)?, call.int("sample_size", 1));
    let [batch, classes] = logits.shape() else {
        bail!(InvalidModel, "its input must have rank 2, not {}", logits.rank())
    };
    call.graph.require_at_least(classes, &Dim::ONE, "it has {} classes, but needs {}")?;
    ensure!(samples >= 0, InvalidModel, "its sample_size is {samples}");
    let wide = call.graph.cast(&logits, DType::F32)?;
    let most = call.graph.reduce(Reduction::Max, &wide, &[1])?;
    let weights = call.graph.eval((wide - most).apply(Unary::Exp))?;
    let totals = call.graph.cumulative(Reduction::Sum, &weights, 1, false, false)?.insert_axis(1);
    let numbers = call.graph.random_uniform(&[batch.clone(), Dim::of(samples), Dim::ONE], seed(call))?;
    let passed = totals.below(numbers * totals.narrow(2, &(classes - 1), &Dim::ONE));
    let passed = call.graph.eval(passed.to(call.dtype("dtype", DType::I32)?))?;
    Ok(call.graph.reduce(Reduction::Sum, &passed, &[2])?.remove_axis(2))
}

fn dropout(call: &mut Call<'_, '_>) -> Result<Vec<Tensor>> {
    let (x, mode) = (call.input(0)?, call.optional_scalar(2)?);
    let known = mode.as_ref().map(|mode| call.graph.values(mode)).transpose()?.flatten();
    let Some(training) = mode.filter(|_| known.is_none_or(|values| values[0].as_i128() != 0)) else {
        let mask = call.graph.full(if call.opset < 10 { x.dtype() } else { DType::Bool }, 1, x.shape())?;
        return Ok(vec![x, mask]);
    };
    let given = call.optional_scalar(1)?.map_or(Formula::from(0.5), Formula::from);
    let ratio = call.graph.eval(training.choose(given.to(DType::F32), 0))?;
    let numbers = call.graph.random_uniform(x.shape(), seed(call))?;
    let kept = call.graph.eval(numbers.above(&ratio))?;
    Ok(vec![call.graph.eval(kept.choose(&x / (1.0 - ratio).to(x.dtype()), 0))?, kept])
}
