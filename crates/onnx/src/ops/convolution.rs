//! Convolution, and the attributes of sliding windows.

use tenstow_compiler::{Arithmetic, ConvTransposeParams, Padding, Tensor, WindowParams};
use tenstow_core::primitive::Pooling;
use tenstow_core::{Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::activations::fused_activation;
use super::normalization::per_channel;
use super::{Operator, one};
use crate::call::Call;

pub(super) const OPERATORS: &[Operator] = &[
    one("Conv", conv).limits("Up to 3 spatial axes; not `float64`"),
    one("ConvTranspose", conv_transpose).limits("As `Conv`"),
    one("FusedConv", |call| conv(call).and_then(|y| fused_activation(call, y))).microsoft().limits("As `Conv`"),
];

pub(super) fn kernel_shape(call: &Call<'_, '_>) -> Vec<usize> {
    sizes(call, "kernel_shape").unwrap_or_default()
}

fn sizes(call: &Call<'_, '_>, name: &str) -> Option<Vec<usize>> {
    call.ints(name).map(|values| values.iter().map(|&value| value.max(0) as usize).collect())
}

pub(super) fn sliding(call: &Call<'_, '_>, x: &Tensor) -> Result<WindowParams> {
    let axes = x.rank().saturating_sub(2);
    let padding = match call.string("auto_pad", "") {
        "" | "NOTSET" => Padding::Explicit(call.ints("pads").map_or(vec![0; 2 * axes], <[i64]>::to_vec)),
        "VALID" => Padding::Explicit(vec![0; 2 * axes]),
        "SAME_UPPER" => Padding::Same { extra_first: false },
        "SAME_LOWER" => Padding::Same { extra_first: true },
        other => bail!(InvalidModel, "its auto_pad is '{other}'"),
    };
    let [strides, dilations] = ["strides", "dilations"].map(|name| sizes(call, name).unwrap_or(vec![1; axes]));
    Ok(WindowParams { strides, dilations, padding, round_up: call.flag("ceil_mode") })
}

fn conv(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let [x, weights] = call.first()?;
    let result = call.graph.conv(&x, &weights, call.int("group", 1).max(0) as usize, &sliding(call, &x)?)?;
    let bias = call.optional(2)?.map(|bias| per_channel(bias, &x)).transpose()?;
    // The fused form has a residual too.
    let sum = bias.into_iter().chain(call.optional(3)?).fold(result.formula(), |sum, addend| sum + addend);
    call.graph.eval(sum)
}

/// An attribute with a number for each of `count` axes, from `least` to a million.
pub(super) fn per_axis(call: &Call<'_, '_>, name: &str, count: usize, least: i64) -> Result<Vec<i64>> {
    let values = call.ints(name).map_or(vec![least; count], <[i64]>::to_vec);
    let valid = values.len() == count && values.iter().all(|value| (least..1 << 20).contains(value));
    ensure!(valid, InvalidModel, "its {name} must be {count} numbers from {least} to a million, not {values:?}");
    Ok(values)
}

fn conv_transpose(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let ([x, weights], bias) = (call.first()?, call.optional(2)?);
    let (count, auto_pad) = (x.rank().saturating_sub(2), call.string("auto_pad", ""));
    ensure!(
        count > 0 && weights.rank() == x.rank(),
        InvalidModel,
        "it needs an input and weights of one rank, 3 or more"
    );
    let (strides, dilations) = (per_axis(call, "strides", count, 1)?, per_axis(call, "dilations", count, 1)?);
    let (pads, extra) = (per_axis(call, "pads", 2 * count, 0)?, per_axis(call, "output_padding", count, 0)?);
    // Some exporters give the batch and the channels too.
    let wanted = call.ints("output_shape").map(|sizes| &sizes[sizes.len().saturating_sub(count)..]);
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
    call.graph.conv_transpose((&x, &weights, bias.as_ref()), call.int("group", 1).max(0) as usize, &axes)
}

pub(super) fn pool_of(call: &mut Call<'_, '_>, x: &Tensor, pooling: Pooling) -> Result<Tensor> {
    call.graph.pool(x, pooling, &kernel_shape(call), &sliding(call, x)?)
}
