//! Support vector machines.

use tenstow_compiler::{Arithmetic, Builder, Formula, Tensor};
use tenstow_core::primitive::{Binary, Reduction, Unary};
use tenstow_core::{DType, Result, Scalar, bail, ensure};
use tenstow_ir::dim::Dim;

use super::attributes::{floats, matrix, vector};
use super::linear::{products, samples_for};
use super::scores::{Labels, Transform, best};
use crate::lower::node::Node;
use crate::ops::linear_algebra::squared_distances;

/// The probability of a class against another keeps this far from 0 and 1.
const LEAST_PROBABILITY: f64 = 1e-7;

/// The kernel function of each sample and each of the `count` support vectors.
fn kernels(node: &mut Node<'_, '_>, count: usize) -> Result<Tensor> {
    let [gamma, offset, degree] = match floats(node, "kernel_params")?[..] {
        [] => [0.0; 3],
        [gamma, offset, degree] => [gamma, offset, degree],
        ref others => bail!(InvalidModel, "its kernel_params must have 3 elements, not {}", others.len()),
    };
    let kernels = match node.string("kernel_type", "LINEAR") {
        "LINEAR" => return products(node, "support_vectors", count),
        "POLY" => (products(node, "support_vectors", count)? * gamma + offset).combine(Binary::Pow, degree),
        "SIGMOID" => (products(node, "support_vectors", count)? * gamma + offset).apply(Unary::Tanh),
        "RBF" => {
            // A distance is a difference of far larger products, which `float32` would round away.
            let vectors = matrix(node, "support_vectors", count).and_then(|rows| node.graph.cast(&rows, DType::F64))?;
            let x = samples_for(node, &vectors, DType::F64)?;
            (squared_distances(node.graph, &x, &vectors)?.to(DType::F32) * -gamma).apply(Unary::Exp)
        }
        other => bail!(InvalidModel, "its kernel_type is '{other}'"),
    };
    node.graph.eval(kernels)
}

/// The floats of the attribute `name`, of which there must be `count`.
fn vector_of(node: &mut Node<'_, '_>, name: &str, count: usize) -> Result<Tensor> {
    let (vector, len) = vector(node, name)?;
    ensure!(len >= count, InvalidModel, "its {name} must have {count} elements, not {len}");
    Ok(vector.narrow(0, &Dim::ZERO, &count.into()))
}

pub(super) fn regress(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let sums = match usize::try_from(node.int("n_supports", 0)) {
        Ok(0) | Err(_) => products(node, "coefficients", 1)?,
        Ok(count) => {
            let (kernels, coefficients) = (kernels(node, count)?, vector_of(node, "coefficients", count)?);
            node.graph.matmul(&kernels, &coefficients.insert_axis(1))?
        }
    };
    let scores = sums + vector_of(node, "rho", 1)?;
    node.graph.eval(if node.flag("one_class") { scores.above(0.0).to(DType::F32) * 2.0 - 1.0 } else { scores })
}

/// Each pair of different classes, the lower first, in the order of their scores.
fn pairs(classes: usize) -> impl Iterator<Item = (usize, usize)> + Clone {
    (0..classes).flat_map(move |first| (first + 1..classes).map(move |second| (first, second)))
}

/// Where the entry of `class` against `other` is, among `classes - 1` for each class.
fn against(classes: usize, class: usize, other: usize) -> usize {
    class * (classes - 1) + other - usize::from(other > class)
}

fn columns(graph: &mut Builder<'_>, matrix: &Tensor, indices: &[usize]) -> Result<Tensor> {
    let indices =
        graph.literal(DType::I64, &[indices.len()], indices.iter().map(|&index| Scalar::from(index as i64)))?;
    graph.gather(matrix, &indices, 1)
}

/// The score of each pair of classes, which is positive where the first wins. Each class has `counts` support vectors.
fn pair_scores(node: &mut Node<'_, '_>, counts: &[usize], total: usize) -> Result<Tensor> {
    // The terms of one class all have one sign, so a partial sum is far larger than the score.
    let (classes, kernels) =
        (counts.len(), kernels(node, total).and_then(|kernels| node.graph.cast(&kernels, DType::F64))?);
    let coefficients =
        matrix(node, "coefficients", classes - 1).and_then(|rows| node.graph.cast(&rows, DType::F64))?.permute([1, 0]);
    node.graph.require_equal(&coefficients.shape()[0], &total.into(), "it has coefficients for {} vectors, not {}")?;
    let rho = vector_of(node, "rho", classes * (classes - 1) / 2)?.to(DType::F64);
    if classes == 2 {
        return node
            .graph
            .matmul(&kernels, &coefficients)
            .and_then(|sums| node.graph.eval((sums + rho).to(DType::F32)));
    }
    let (mut start, mut shares) = (Dim::ZERO, Vec::new());
    for count in counts.iter().map(|&count| Dim::from(count)) {
        shares.push(node.graph.matmul(&kernels.narrow(1, &start, &count), &coefficients.narrow(0, &start, &count))?);
        start = start + count;
    }
    let shares = node.graph.concat(&shares, 1)?;
    let (firsts, seconds): (Vec<_>, Vec<_>) = pairs(classes)
        .map(|(first, second)| (against(classes, first, second), against(classes, second, first)))
        .unzip();
    let scores = columns(node.graph, &shares, &firsts)? + columns(node.graph, &shares, &seconds)? + rho;
    node.graph.eval(scores.to(DType::F32))
}

/// The first class that wins the most pairs.
fn winners(graph: &mut Builder<'_>, scores: &Tensor, classes: usize) -> Result<Formula> {
    if classes == 2 {
        return Ok(!scores.remove_axis(1).above(0.0));
    }
    let (mut own_pairs, mut is_first) =
        (vec![0; classes * (classes - 1)], vec![Scalar::Int(0); classes * (classes - 1)]);
    for (pair, (first, second)) in pairs(classes).enumerate() {
        (own_pairs[against(classes, first, second)], own_pairs[against(classes, second, first)]) = (pair, pair);
        is_first[against(classes, first, second)] = Scalar::Int(1);
    }
    let is_first = graph.literal(DType::Bool, &[is_first.len()], is_first)?;
    let wins = columns(graph, scores, &own_pairs)?.above(0.0).equals(is_first).to(DType::F32);
    let wins = graph.eval(wins)?.split_axis(1, &classes.into(), &Dim::from(classes - 1));
    let votes = graph.reduce(Reduction::Sum, &wins, &[2])?.remove_axis(2);
    best(graph, &votes).map(Formula::from)
}

pub(super) fn classify(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    let (labels, transform) = (Labels::of(node)?, Transform::of(node)?);
    let counts = node.ints("vectors_per_class").unwrap_or_default().iter().map(|&count| usize::try_from(count).ok());
    let Some(counts) = counts.collect::<Option<Vec<_>>>() else {
        bail!(InvalidModel, "its vectors_per_class are negative")
    };
    let (classes, total) = (labels.len(), counts.iter().copied().fold(0, usize::saturating_add));
    if total == 0 {
        return classify_linearly(node, &labels, transform);
    }
    ensure!(
        classes > 1 && counts.len() == classes,
        InvalidModel,
        "it has {} vectors_per_class for {classes} classes",
        counts.len()
    );
    let scores = pair_scores(node, &counts, total)?;
    let winners = winners(node.graph, &scores, classes)?;
    let scores = if vector(node, "prob_a")?.1 > 0 {
        let count = classes * (classes - 1) / 2;
        let odds = -(scores * vector_of(node, "prob_a", count)? + vector_of(node, "prob_b", count)?);
        let pairs =
            node.graph.eval(odds.apply(Unary::Sigmoid).at_least(LEAST_PROBABILITY).at_most(1.0 - LEAST_PROBABILITY))?;
        node.graph
            .couple_pairs(&pairs, classes)
            .and_then(|probabilities| transform.apply(node.graph, &probabilities))?
    } else if classes == 2 {
        transform.apply_to_second(node.graph, &scores, if transform == Transform::None { 0.0 } else { 1.0 })?
    } else {
        transform.apply(node.graph, &scores)?
    };
    Ok(vec![labels.pick(node, winners)?, scores])
}

/// A machine with no support vectors, which has a row of coefficients for each class.
fn classify_linearly(node: &mut Node<'_, '_>, labels: &Labels, transform: Transform) -> Result<Vec<Tensor>> {
    let scores = products(node, "coefficients", labels.len())? + vector_of(node, "rho", 1)?;
    let scores = node.graph.eval(scores)?;
    let mut classes = best(node.graph, &scores)?.formula();
    if labels.len() == 2 && vector(node, "prob_a")?.1 == 0 {
        // The second class then wins whenever either score is high enough.
        let largest = node.graph.reduce(Reduction::Max, &scores, &[1])?.remove_axis(1);
        let are_positive = floats(node, "coefficients")?.iter().all(|&coefficient| coefficient >= 0.0);
        let is_high =
            if are_positive { Formula::from(0.5).combine(Binary::LessOrEqual, largest) } else { largest.above(0.0) };
        classes = is_high.choose(1, classes);
    }
    Ok(vec![labels.pick(node, classes)?, transform.apply(node.graph, &scores)?])
}
