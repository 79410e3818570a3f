//! Random operators. Each node draws anew on each run, and its `seed` fixes the sequence of draws since the model was
//! loaded.

use tenstow_compiler::{Arithmetic, Formula, Tensor};
use tenstow_core::primitive::{Reduction, Unary};
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use crate::lower::node::Node;
use crate::lower::operator::{Operator, many, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("Bernoulli", bernoulli).since(15),
    many("Dropout", dropout),
    one("Multinomial", multinomial),
    one("RandomNormal", normal),
    one("RandomNormalLike", normal),
    one("RandomUniform", uniform),
    one("RandomUniformLike", uniform),
];

fn seed(node: &Node<'_, '_>) -> Option<u64> {
    // The seed of `Dropout` is an integer, and that of the other operators is a float.
    node.attribute("seed").map(|seed| seed.i as u64 ^ u64::from(seed.f.to_bits()))
}

/// The shape and the element type of the result, from the attributes `shape` and `dtype` or else from the input.
fn result_kind(node: &mut Node<'_, '_>) -> Result<(Vec<Dim>, DType)> {
    let (shape, dtype) = match node.ints("shape") {
        Some(sizes) => (sizes.iter().copied().map(Dim::of).collect(), DType::F32),
        None => node.value(0).map(|like| (like.shape().to_vec(), like.dtype()))?,
    };
    Ok((shape, node.dtype("dtype", dtype)?))
}

/// The formula `numbers * scale + shift`, computed in at least `float32` and cast to `dtype`.
fn scale_and_shift(numbers: &Tensor, scale: f64, shift: f64, dtype: DType) -> Formula {
    (numbers.to(if dtype == DType::F64 { dtype } else { DType::F32 }) * scale + shift).to(dtype)
}

fn uniform(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let ((shape, dtype), low) = (result_kind(node)?, node.float("low", 0.0));
    let numbers = node.graph.random_uniform(&shape, seed(node))?;
    node.graph.eval(scale_and_shift(&numbers, node.float("high", 1.0) - low, low, dtype))
}

fn normal(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let (shape, dtype) = result_kind(node)?;
    let numbers = node.graph.random_normal(&shape, seed(node))?;
    node.graph.eval(scale_and_shift(&numbers, node.float("scale", 1.0), node.float("mean", 0.0), dtype))
}

fn bernoulli(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let ((shape, dtype), chances) = (result_kind(node)?, node.input(0)?);
    let numbers = node.graph.random_uniform(&shape, seed(node))?;
    node.graph.eval(numbers.below(chances.to(DType::F32)).to(dtype))
}

/// Samples by inverse transform: each sample is the number of classes whose cumulative probability lies below a uniform
/// number.
fn multinomial(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let (logits, samples) = (node.input(0)?, node.int("sample_size", 1));
    let [batch, classes] = logits.shape() else {
        bail!(InvalidModel, "its input must have rank 2, not {}", logits.rank())
    };
    node.graph.require_at_least(classes, &Dim::ONE, "it has {} classes, but needs {}")?;
    ensure!(samples >= 0, InvalidModel, "its sample_size is {samples}");
    let wide = node.graph.cast(&logits, DType::F32)?;
    let most = node.graph.reduce(Reduction::Max, &wide, &[1])?;
    let weights = node.graph.eval((wide - most).apply(Unary::Exp))?;
    let totals = node.graph.cumulative(Reduction::Sum, &weights, 1, false, false)?.insert_axis(1);
    let numbers = node.graph.random_uniform(&[batch.clone(), Dim::of(samples), Dim::ONE], seed(node))?;
    let passed = totals.below(numbers * totals.narrow(2, &(classes - 1), &Dim::ONE));
    let passed = node.graph.eval(passed.to(node.dtype("dtype", DType::I32)?))?;
    Ok(node.graph.reduce(Reduction::Sum, &passed, &[2])?.remove_axis(2))
}

fn dropout(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    let (x, mode) = (node.input(0)?, node.optional_scalar(2)?);
    let known = mode.as_ref().map(|mode| node.graph.values(mode)).transpose()?.flatten();
    let Some(training) = mode.filter(|_| known.is_none_or(|values| values[0].as_i128() != 0)) else {
        let mask = node.graph.full(if node.opset < 10 { x.dtype() } else { DType::Bool }, 1, x.shape())?;
        return Ok(vec![x, mask]);
    };
    let given = node.optional_scalar(1)?.map_or(Formula::from(0.5), Formula::from);
    let ratio = node.graph.eval(training.choose(given.to(DType::F32), 0))?;
    let numbers = node.graph.random_uniform(x.shape(), seed(node))?;
    let kept = node.graph.eval(numbers.above(&ratio))?;
    Ok(vec![node.graph.eval(kept.choose(&x / (1.0 - ratio).to(x.dtype()), 0))?, kept])
}
