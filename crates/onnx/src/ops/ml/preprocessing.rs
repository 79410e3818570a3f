//! The operators that select, scale and fill in numeric features.

use tenstow_compiler::{Arithmetic, Tensor};
use tenstow_core::primitive::{Reduction, Unary};
use tenstow_core::{DType, Result, Scalar, bail, ensure};
use tenstow_ir::dim::Dim;

use super::attributes::List;
use crate::lower::node::Node;

pub(super) fn extract(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [x, indices] = node.first()?;
    ensure!(x.rank() > 0, InvalidModel, "its input must have an axis");
    let x = if x.rank() == 1 { x.insert_axis(0) } else { x };
    let indices = node.graph.reshape(&indices, &[Dim::product(indices.shape())])?;
    let axis = x.rank() - 1;
    if indices.shape()[0].is(1) {
        // One column is a view, if it is known which.
        return Ok(node.graph.gather(&x, &indices.remove_axis(0), axis)?.insert_axis(axis));
    }
    node.graph.gather(&x, &indices, axis)
}

pub(super) fn binarize(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let wide = if x.dtype().is_float() { x.formula() } else { x.to(DType::F64) };
    node.graph.eval(wide.above(node.float("threshold", 0.0)).to(x.dtype()))
}

/// The first of the attributes `names`, as numbers of the type of `x`: one for all its features, or one for each.
fn per_feature(node: &mut Node<'_, '_>, x: &Tensor, names: &[&str]) -> Result<Tensor> {
    let list = List::required(node, names)?;
    let values = list.tensor(node).and_then(|values| node.graph.cast(&values, x.dtype()))?;
    if list.values.len() == 1 {
        return Ok(values.remove_axis(0));
    }
    let message = format!("its input has {{}} features, but its {} has {{}}", names.join(" or "));
    node.graph.require_equal(x.shape().last().unwrap_or(&Dim::ONE), &list.values.len().into(), &message)?;
    Ok(values)
}

pub(super) fn scale(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let x = if x.dtype() == DType::F64 { x } else { node.graph.cast(&x, DType::F32)? };
    let (offset, scale) = (per_feature(node, &x, &["offset"])?, per_feature(node, &x, &["scale"])?);
    node.graph.eval(((x - offset) * scale).to(DType::F32))
}

pub(super) fn impute(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let (name, missing) = match x.dtype().is_float() {
        true => ("imputed_value_floats", Scalar::Float(node.float("replaced_value_float", 0.0))),
        false => ("imputed_value_int64s", node.int("replaced_value_int64", 0).into()),
    };
    let values = per_feature(node, &x, &[name])?;
    let is_missing = if missing.as_f64().is_nan() { !x.equals(&x) } else { x.equals(missing) };
    node.graph.eval(is_missing.choose(values, x))
}

pub(super) fn normalize(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let x = node.input(0).and_then(|x| node.graph.cast(&x, DType::F32))?;
    ensure!(matches!(x.rank(), 1 | 2), InvalidModel, "its input must have rank 1 or 2, not {}", x.rank());
    let (op, terms) = match node.string("norm", "MAX") {
        // NaN has no part in the maximum.
        "MAX" => (Reduction::Max, node.graph.eval(x.equals(&x).choose(&x, f64::from(f32::MIN)))?),
        "L1" => (Reduction::Sum, node.graph.unary(Unary::Abs, &x)?),
        "L2" => (Reduction::L2Norm, x.clone()),
        other => bail!(InvalidModel, "its norm is '{other}'"),
    };
    let norms = node.graph.reduce(op, &terms, &[x.rank() - 1])?;
    node.graph.eval(x / norms.equals(0.0).choose(1.0, &norms))
}

/// Joins the inputs' features. Each input is cut, or padded with zeros, to the number that the node gives for it.
pub(super) fn vectorize(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let (inputs, widths) = (node.all()?, node.ints("inputdimensions").unwrap_or_default());
    ensure!(
        inputs.len() == widths.len(),
        InvalidModel,
        "it has {} inputs, but {} inputdimensions",
        inputs.len(),
        widths.len()
    );
    let mut parts = Vec::new();
    for (x, &width) in inputs.iter().zip(widths) {
        ensure!((0..1 << 32).contains(&width), InvalidModel, "an input cannot have {width} features");
        let (rows, features) = x.shape().split_at(usize::from(x.rank() > 1));
        let (rows, features, width) = (Dim::product(rows), Dim::product(features), Dim::of(width));
        let kept = features.at_most(&width);
        let x = node.graph.reshape(x, &[rows.clone(), features])?.narrow(1, &Dim::ZERO, &kept);
        parts.push(node.graph.cast(&x, DType::F32)?);
        if kept != width {
            parts.push(node.graph.full(DType::F32, 0, &[rows, width - kept])?);
        }
    }
    node.graph.concat(&parts, 1)
}
