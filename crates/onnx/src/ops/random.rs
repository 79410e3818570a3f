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
    one("Multinomial", multinomial).since(7),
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
    let totals = node.graph.cumulative(Reduction::Sum, &weights, 1, false, false)?;
    let numbers = node.graph.random_uniform(&[batch.clone(), Dim::ONE, Dim::of(samples)], seed(node))?;
    let targets = node.graph.eval(numbers * totals.narrow(1, &(classes - 1), &Dim::ONE).insert_axis(1))?;
    let passed = count_below(node, &totals, &targets)?;
    node.graph.cast(&passed.remove_axis(1), node.dtype("dtype", DType::I32)?)
}

/// For each of `targets` `[B, 1, S]`, how many of the rising `totals` `[B, N]` lie below it. The last must not. Each
/// round of the search probes the ends of a few parts of what is left, and the last round all that remains.
fn count_below(node: &mut Node<'_, '_>, totals: &Tensor, targets: &Tensor) -> Result<Tensor> {
    const PARTS: i64 = 4;
    const ROUNDS: usize = 9;
    let (count, mut passed) = (&totals.shape()[1], node.graph.full(DType::I64, 0, targets.shape())?);
    let mut left = count.at_least(&Dim::ONE);
    for round in 1..=ROUNDS {
        let is_last = round == ROUNDS || left.fixed().is_some_and(|left| left <= PARTS);
        let (parts, stride) = if is_last { (left, Dim::ONE) } else { (Dim::of(PARTS), left.ceil_div(PARTS)) };
        let ends = node.graph.iota(&(parts - 1))?.insert_axis(1) * &stride + (&stride - 1);
        let probes = node.graph.eval((ends + &passed).at_most(count - 1))?;
        let probed = node.graph.gather_tuples(totals, &probes.insert_axis(3), 1)?;
        let are_below = node.graph.eval(probed.below(targets).to(DType::F32))?;
        let whole_parts = node.graph.reduce(Reduction::Sum, &are_below, &[1])?;
        (passed, left) = (node.graph.eval(whole_parts.to(DType::I64) * &stride + passed)?, stride);
        if is_last {
            break;
        }
    }
    Ok(passed)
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
