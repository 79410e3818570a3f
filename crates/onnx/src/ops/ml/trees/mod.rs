//! Ensembles of decision trees.

mod classifier;
mod forest;
mod lists;

use tenstow_compiler::Tensor;
use tenstow_core::primitive::Reduction;
use tenstow_core::{DType, Result, bail, ensure};

pub(super) use self::classifier::classify;
use self::forest::Forest;
use super::attributes::{floats, samples};
use super::scores::Transform;
use crate::lower::node::Node;

/// The scores that the forest gives to the node's samples. They are `float64` if those or any of its attributes are.
fn scores(node: &mut Node<'_, '_>, forest: &Forest, op: Reduction, width: usize) -> Result<Tensor> {
    let (x, tensors) = (samples(node)?, node.proto.attribute.iter().filter_map(|attribute| attribute.t.as_deref()));
    let mut types = tensors.filter_map(|tensor| crate::file::tensors::dtype_of(tensor.data_type.into()).ok());
    let dtype = if x.dtype() == DType::F64 || types.any(|dtype| dtype == DType::F64) { DType::F64 } else { DType::F32 };
    node.graph.tree_scores(&x, forest.write(dtype, op, width)?)
}

fn targets(node: &Node<'_, '_>) -> Result<usize> {
    let targets = node.int("n_targets", 0);
    ensure!(targets > 0, InvalidModel, "it cannot have {targets} targets");
    Ok(targets as usize)
}

/// The scores under the node's `aggregate_function`, which is a name, or for `TreeEnsemble` a number.
fn aggregate(node: &mut Node<'_, '_>, forest: &Forest, width: usize) -> Result<Tensor> {
    match (node.string("aggregate_function", ""), node.int("aggregate_function", 1)) {
        ("AVERAGE", _) | ("", 0) => scores(node, forest, Reduction::Sum, width)
            .and_then(|sums| node.graph.eval(sums / forest.roots.len() as f64)),
        ("SUM", _) | ("", 1) => scores(node, forest, Reduction::Sum, width),
        ("MIN", _) | ("", 2) => scores(node, forest, Reduction::Min, width),
        ("MAX", _) | ("", 3) => scores(node, forest, Reduction::Max, width),
        ("", other) => bail!(InvalidModel, "its aggregate_function is {other}"),
        (other, _) => bail!(InvalidModel, "its aggregate_function is '{other}'"),
    }
}

/// `scores` plus the node's base values, of which there are none or one for each of the `width` columns.
fn with_base(node: &mut Node<'_, '_>, scores: Tensor, width: usize) -> Result<Tensor> {
    let base = floats(node, "base_values")?;
    ensure!([0, width].contains(&base.len()), InvalidModel, "it has {} base_values for {width} scores", base.len());
    if base.iter().all(|&value| value == 0.0) {
        return Ok(scores);
    }
    let base = node.graph.literal(scores.dtype(), &[width], base.into_iter().map(Into::into))?;
    node.graph.eval(scores + base)
}

pub(super) fn regress(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let width = targets(node)?;
    let mut forest = lists::by_ids(node, "target", width)?;
    if width == 1 {
        // ONNX Runtime takes only a leaf's first weight then, and converters that repeat it for each class rely on that.
        forest.votes.dedup_by_key(|vote| vote.leaf);
    }
    let scores = aggregate(node, &forest, width).and_then(|scores| with_base(node, scores, width))?;
    let scores = node.graph.cast(&scores, DType::F32)?;
    Transform::of(node)?.apply(node.graph, &scores)
}

pub(super) fn ensemble(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let (width, dtype) = (targets(node)?, node.value(0)?.dtype());
    ensure!(dtype.is_float(), InvalidModel, "its input must hold floats, not {dtype}");
    let scores = lists::by_positions(node, width).and_then(|forest| aggregate(node, &forest, width))?;
    Transform::of(node)?.apply(node.graph, &scores).and_then(|scores| node.graph.cast(&scores, dtype))
}
