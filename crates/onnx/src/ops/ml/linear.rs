//! Linear classifiers and regressors.

use tenstow_compiler::{Arithmetic, Tensor};
use tenstow_core::{DType, Result, ensure};

use super::attributes::{matrix, samples, vector};
use super::scores::{Labels, Transform, best};
use crate::lower::node::Node;

/// The node's samples as `dtype`. They must have as many features as the matrix `rows`.
pub(super) fn samples_for(node: &mut Node<'_, '_>, rows: &Tensor, dtype: DType) -> Result<Tensor> {
    let x = samples(node)?;
    node.graph.require_equal(&x.shape()[1], &rows.shape()[1], "its input has {} features, but it needs {}")?;
    let x = node.graph.refresh(&x);
    node.graph.cast(&x, dtype)
}

/// The product of each sample with each of the `count` rows of the attribute `name`.
pub(super) fn products(node: &mut Node<'_, '_>, name: &str, count: usize) -> Result<Tensor> {
    let rows = matrix(node, name, count)?;
    let x = samples_for(node, &rows, DType::F32)?;
    node.graph.matmul(&x, &rows.permute([1, 0]))
}

pub(super) fn classify(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    let (labels, transform, (intercepts, count)) =
        (Labels::of(node)?, Transform::of(node)?, vector(node, "intercepts")?);
    let is_binary = (count, labels.len()) == (1, 2);
    ensure!(is_binary || count == labels.len(), InvalidModel, "it has {count} intercepts for {} classes", labels.len());
    let scores = products(node, "coefficients", count).and_then(|products| node.graph.eval(products + intercepts))?;
    if is_binary {
        let both = transform.apply_to_second(node.graph, &scores, 1.0)?;
        return Ok(vec![labels.pick(node, scores.remove_axis(1).above(0.0))?, both]);
    }
    let classes = best(node.graph, &scores)?;
    Ok(vec![labels.pick(node, classes)?, transform.apply(node.graph, &scores)?])
}

pub(super) fn regress(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let (targets, (intercepts, count)) = (node.int("targets", 1), vector(node, "intercepts")?);
    ensure!(targets > 0, InvalidModel, "it cannot have {targets} targets");
    ensure!(count == 0 || count as i64 == targets, InvalidModel, "it has {count} intercepts for {targets} targets");
    let products = products(node, "coefficients", targets as usize)?;
    let scores = if count == 0 { products } else { node.graph.eval(products + intercepts)? };
    Transform::of(node)?.apply(node.graph, &scores)
}
