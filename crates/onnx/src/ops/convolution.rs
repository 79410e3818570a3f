//! Convolution and transposed convolution.

use tenstow_compiler::{Arithmetic, ConvTransposeParams, Tensor};
use tenstow_core::{Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::activations::fused_activation;
use super::normalization::per_channel;
use super::window::{per_axis, sliding};
use crate::lower::node::Node;
use crate::lower::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("Conv", conv).limits("Up to 3 spatial axes; not `float64`"),
    one("ConvTranspose", conv_transpose).limits("As `Conv`"),
    one("FusedConv", |node| conv(node).and_then(|y| fused_activation(node, y))).microsoft().limits("As `Conv`"),
];

fn conv(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [x, weights] = node.first()?;
    let result = node.graph.conv(&x, &weights, node.int("group", 1).max(0) as usize, &sliding(node, &x)?)?;
    let bias = node.optional(2)?.map(|bias| per_channel(bias, &x)).transpose()?;
    // `FusedConv` has a residual as its fourth input.
    let sum = bias.into_iter().chain(node.optional(3)?).fold(result.formula(), |sum, addend| sum + addend);
    node.graph.eval(sum)
}

fn conv_transpose(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let ([x, weights], bias) = (node.first()?, node.optional(2)?);
    let (count, auto_pad) = (x.rank().saturating_sub(2), node.string("auto_pad", ""));
    ensure!(
        count > 0 && weights.rank() == x.rank(),
        InvalidModel,
        "it needs an input and weights of one rank, 3 or more"
    );
    let (strides, dilations) = (per_axis(node, "strides", count, 1)?, per_axis(node, "dilations", count, 1)?);
    let (pads, extra) = (per_axis(node, "pads", 2 * count, 0)?, per_axis(node, "output_padding", count, 0)?);
    // Some exporters give the batch and the channels too.
    let wanted = node.ints("output_shape").map(|sizes| &sizes[sizes.len().saturating_sub(count)..]);
    ensure!(wanted.is_none_or(|sizes| sizes.len() == count), InvalidModel, "its output_shape needs {count} sizes");
    let mut axes = Vec::new();
    for (axis, (input, taps)) in x.shape()[2..].iter().zip(&weights.shape()[2..]).enumerate() {
        let Some(size) = taps.fixed().filter(|size| (1..1 << 20).contains(size)) else {
            bail!(Unsupported, "the kernel needs a fixed size from 1 to a million, not {taps}");
        };
        let (stride, dilation) = (strides[axis], dilations[axis]);
        let whole = (input - 1) * stride + ((size - 1) * dilation + 1 + extra[axis]);
        let implied = auto_pad.starts_with("SAME").then(|| (input * stride).at_most(&whole));
        let (cropped, length) = match wanted.map(|sizes| Dim::of(sizes[axis])).or(implied) {
            Some(length) => {
                let total = (whole - &length).at_least(&Dim::ZERO);
                ((total + i64::from(auto_pad != "SAME_UPPER")).floor_div(&Dim::of(2)), length)
            }
            None => (Dim::of(pads[axis]), whole - pads[axis] - pads[count + axis]),
        };
        let [size, stride, dilation] = [size, stride, dilation].map(|number| number as usize);
        axes.push(ConvTransposeParams { size, stride, dilation, cropped, length });
    }
    node.graph.conv_transpose((&x, &weights, bias.as_ref()), node.int("group", 1).max(0) as usize, &axes)
}
