//! Convolution and transposed convolution.

use tenstow_compiler::{Arithmetic, ConvTransposeParams, Tensor};
use tenstow_core::{Result, ensure};
use tenstow_ir::dim::Dim;

use super::activations::fused_activation;
use super::normalization::per_channel;
use super::window::{filters, per_axis, sliding};
use crate::lower::node::Node;
use crate::lower::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("Conv", |node| conv(node, false)),
    one("ConvTranspose", |node| conv_transpose(node, None, 2)),
    one("ConvTransposeWithDynamicPads", |node| {
        node.has_input(2).then(|| node.dims(2)).transpose().and_then(|pads| conv_transpose(node, pads, 3))
    })
    .microsoft(),
    one("FusedConv", |node| conv(node, false).and_then(|y| fused_activation(node, y))).microsoft(),
    one("NhwcConv", |node| conv(node, true)).microsoft(),
];

fn groups(node: &Node<'_, '_>) -> usize {
    node.int("group", 1).max(0) as usize
}

/// Lowers a convolution. If `channels_last`, its input, its weights and its result all have their channels last.
fn conv(node: &mut Node<'_, '_>, channels_last: bool) -> Result<Tensor> {
    let turned = |x: Tensor| if x.rank() > 2 { x.move_axis(x.rank() - 1, 1) } else { x };
    let [x, weights] = if channels_last { node.first()?.map(turned) } else { [node.input(0)?, filters(node, 1)?] };
    let result = node.graph.conv(&x, &weights, groups(node), &sliding(node, &x)?)?;
    let bias = node.optional(2)?.map(|bias| per_channel(bias, &x)).transpose()?;
    // `FusedConv` has a residual as its fourth input.
    let sum = bias.into_iter().chain(node.optional(3)?).fold(result.formula(), |sum, addend| sum + addend);
    node.graph.eval(sum).map(|sum| if channels_last { sum.move_axis(1, x.rank() - 1) } else { sum })
}

/// Lowers a transposed convolution whose bias is input `bias`. Without `pads`, it has the attribute of that name.
fn conv_transpose(node: &mut Node<'_, '_>, pads: Option<Vec<Dim>>, bias: usize) -> Result<Tensor> {
    let (x, weights, bias) = (node.input(0)?, filters(node, 1)?, node.optional(bias)?);
    let (count, auto_pad) = (x.rank().saturating_sub(2), node.string("auto_pad", ""));
    ensure!(
        count > 0 && weights.rank() == x.rank(),
        InvalidModel,
        "it needs an input and weights of one rank, 3 or more"
    );
    let (strides, dilations) = (per_axis(node, "strides", count, 1)?, per_axis(node, "dilations", count, 1)?);
    let (listed, extra) = (per_axis(node, "pads", 2 * count, 0)?, per_axis(node, "output_padding", count, 0)?);
    let pads = pads.unwrap_or_else(|| listed.into_iter().map(Dim::of).collect());
    ensure!(pads.len() == 2 * count, InvalidModel, "expected {} paddings, but got {}", 2 * count, pads.len());
    for pad in &pads {
        node.graph.require_at_least(pad, &Dim::ZERO, "a padding is {}, which is less than {}")?;
    }
    // Some exporters give the batch and the channels too.
    let wanted = node.ints("output_shape").map(|sizes| &sizes[sizes.len().saturating_sub(count)..]);
    ensure!(wanted.is_none_or(|sizes| sizes.len() == count), InvalidModel, "its output_shape needs {count} sizes");
    let mut axes = Vec::new();
    for (axis, (input, taps)) in x.shape()[2..].iter().zip(&weights.shape()[2..]).enumerate() {
        let is_valid = taps.fixed().is_none_or(|size| (1..1 << 20).contains(&size));
        ensure!(is_valid, InvalidModel, "the kernel needs a size from 1 to a million, not {taps}");
        let (stride, dilation) = (strides[axis], dilations[axis]);
        let whole = (input - 1) * stride + ((taps - 1) * dilation + 1 + extra[axis]);
        let implied = auto_pad.starts_with("SAME").then(|| (input * stride).at_most(&whole));
        let (cropped, length) = match wanted.map(|sizes| Dim::of(sizes[axis])).or(implied) {
            Some(length) => {
                let total = (whole - &length).at_least(&Dim::ZERO);
                ((total + i64::from(auto_pad != "SAME_UPPER")).floor_div(&Dim::of(2)), length)
            }
            None => (pads[axis].clone(), whole - &pads[axis] - &pads[count + axis]),
        };
        let [stride, dilation] = [stride, dilation].map(|number| number as usize);
        axes.push(ConvTransposeParams { stride, dilation, cropped, length });
    }
    node.graph.conv_transpose((&x, &weights, bias.as_ref()), groups(node), &axes)
}
