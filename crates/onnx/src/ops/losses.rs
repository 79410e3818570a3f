//! Classification losses.

use tenstow_compiler::{Arithmetic, Formula, Tensor};
use tenstow_core::primitive::Reduction;
use tenstow_core::{DType, Result, bail, ensure};

use crate::lower::node::Node;
use crate::lower::operator::{Operator, many, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("NegativeLogLikelihoodLoss", |node| node.input(0).and_then(|x| negative_log_likelihood(node, &x))).since(12),
    many("SoftmaxCrossEntropyLoss", cross_entropy).since(12),
];

fn cross_entropy(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    let scores = node.input(0)?;
    ensure!(scores.rank() >= 2, InvalidModel, "its input must have rank 2 or more, not {}", scores.rank());
    let logarithms = node.graph.widen_half(&scores).and_then(|wide| node.graph.softmax(&wide, 1, true))?;
    Ok(vec![negative_log_likelihood(node, &logarithms)?, node.graph.cast(&logarithms, scores.dtype())?])
}

fn negative_log_likelihood(node: &mut Node<'_, '_>, logarithms: &Tensor) -> Result<Tensor> {
    ensure!(logarithms.rank() >= 2, InvalidModel, "its input must have rank 2 or more, not {}", logarithms.rank());
    let targets = node.input(1)?;
    node.graph.require_shape("the targets", &targets, logarithms.remove_axis(1).shape())?;
    let ignored = node
        .attribute("ignore_index")
        .map_or(Formula::from(0).to(DType::Bool), |index| targets.to(DType::I64).equals(index.i));
    let classes = node.graph.eval(ignored.choose(0, &targets))?;
    let picked = node.graph.gather_elements(logarithms, &classes.insert_axis(1), 1)?.remove_axis(1);
    let picked = node.graph.widen_half(&picked)?;
    let weights = match node.optional(2)? {
        Some(weights) => {
            node.graph.require_shape("the weights", &weights, &logarithms.shape()[1..2])?;
            node.graph.gather(&weights, &classes, 0)?
        }
        None => node.graph.full(picked.dtype(), 1, classes.shape())?,
    };
    let weights = node.graph.eval(ignored.choose(0, weights.to(picked.dtype())))?;
    let losses = node.graph.eval(ignored.choose(0, -(picked * &weights)))?;
    let (reduction, axes) = (node.string("reduction", "mean"), (0..losses.rank()).collect::<Vec<_>>());
    let mut total = |x: &Tensor| node.graph.reduce(Reduction::Sum, x, &axes).map(|total| total.permute([]));
    let result = match reduction {
        "none" => losses.formula(),
        "sum" => total(&losses)?.formula(),
        "mean" => total(&losses)? / total(&weights)?,
        other => bail!(InvalidModel, "its reduction is '{other}'"),
    };
    node.graph.eval(result.to(node.value(0)?.dtype()))
}
