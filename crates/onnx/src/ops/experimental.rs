//! The experimental operators that ONNX dropped in opset 10, and that old exports hold. Those that are
//! activations or slices are in those families.

use tenstow_compiler::Tensor;
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::normalization::per_channel;
use super::window::per_axis;
use crate::lower::node::Node;
use crate::lower::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("ConstantFill", constant_fill),
    one("Crop", crop),
    one("ImageScaler", image_scaler),
    one("Scale", |node| node.input(0).and_then(|x| node.graph.eval(x * node.float("scale", 1.0)))),
];

/// A tensor of one value. Its shape is that of the input, the input itself, or an attribute.
fn constant_fill(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let listed = |name| node.ints(name).unwrap_or_default().iter().copied().map(Dim::of);
    let (fixed, extra) = (listed("shape"), listed("extra_shape"));
    let mut shape = match node.has_input(0) {
        true if node.flag("input_as_shape") => node.dims(0)?,
        true => node.value(0)?.shape().to_vec(),
        false => fixed.collect(),
    };
    shape.extend(extra);
    node.graph.full(node.dtype("dtype", DType::F32)?, node.float("value", 0.0), &shape)
}

fn crop(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let mut x = node.input(0)?;
    ensure!(x.rank() == 4, InvalidModel, "its input must have rank 4, not {}", x.rank());
    // The borders are the left, top, right and bottom ones, and `scale` is a height and a width.
    let borders = per_axis(node, "border", 4, 0)?;
    let sizes =
        node.ints("scale").filter(|sizes| !sizes.is_empty()).map(|_| per_axis(node, "scale", 2, 0)).transpose()?;
    for (axis, before, after) in [(2, borders[1], borders[3]), (3, borders[0], borders[2])] {
        let whole = &x.shape()[axis];
        let size = sizes.as_ref().map_or(whole - (before + after), |sizes| Dim::of(sizes[axis - 2]));
        let least = size.at_least(&Dim::of(after)) + before;
        node.graph.require_at_least(whole, &least, "an axis has size {}, but its crop needs {}")?;
        x = x.narrow(axis, &Dim::of(before), &size);
    }
    Ok(x)
}

fn image_scaler(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let [_, channels, ..] = x.shape() else { bail!(InvalidModel, "its input has no channels") };
    let mut result = &x * node.float("scale", 1.0);
    if let Some(bias) = node.attribute("bias").filter(|bias| !bias.floats.is_empty()) {
        let bias = node.origin.vector(node.graph, bias, DType::F32)?;
        node.graph.require_shape("the bias", &bias, std::slice::from_ref(channels))?;
        result = result + per_channel(node.graph.cast(&bias, x.dtype())?, &x)?;
    }
    node.graph.eval(result)
}
