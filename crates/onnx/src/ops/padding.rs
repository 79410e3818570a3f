//! Padding and cropping.

use tenstow_compiler::{Arithmetic, Tensor};
use tenstow_core::primitive::Binary;
use tenstow_core::{Result, bail, ensure};
use tenstow_ir::dim::Dim;

use crate::lower::dynamic_axes::Axes;
use crate::lower::node::Node;
use crate::lower::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("CenterCropPad", center_crop_pad).since(18),
    one("Pad", pad).limits("As in ONNX Runtime, constant `reflect` padding must fit within a dynamic axis"),
    one("Pad", pad).microsoft().limits("As the standard one"),
];

fn pad(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let x = node.input(0)?;
    if let Some(len) = node.fixed_len(1) {
        node.fix_len(3, len / 2)?;
    }
    let axes = Axes::listed(node, 3, x.rank())?.unwrap_or_else(|| Axes::first(x.rank()));
    node.fix_len(1, 2 * axes.len())?;
    let pads = node.listed_dims("pads", 1)?.unwrap_or_default();
    ensure!(pads.len() == 2 * axes.len(), InvalidModel, "expected {} paddings, but got {}", 2 * axes.len(), pads.len());
    let sides = pads.split_at(axes.len());
    let amounts = (0..x.rank()).map(|axis| [sides.0, sides.1].map(|side| axes.pick(axis, side, &Dim::ZERO)));
    let value = match node.optional_scalar(2)? {
        Some(value) => value,
        None => node.graph.scalar(x.dtype(), node.float("value", 0.0))?,
    };
    match node.string("mode", "constant") {
        "constant" => with_constant(node, &x, amounts.collect(), &value),
        mode => {
            let (cropped, margins) = crop(node, &x, amounts.collect())?;
            let padded = margins.into_iter().enumerate().filter(|(_, widths)| !widths[0].at_least(&widths[1]).is(0));
            // Two axes make nine parts, which cost less than a second copy of the whole. Three would make 27.
            padded.collect::<Vec<_>>().chunks(2).try_fold(cropped, |x, axes| extend(node, x, axes, mode))
        }
    }
}

fn center_crop_pad(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let axes = Axes::listed(node, usize::MAX, x.rank())?.unwrap_or_else(|| Axes::first(x.rank()));
    node.fix_len(1, axes.len())?;
    let sizes = node.dims(1)?;
    ensure!(sizes.len() == axes.len(), InvalidModel, "expected {} sizes, but got {}", axes.len(), sizes.len());
    let amounts = x.shape().iter().enumerate().map(|(axis, size)| {
        let change = axes.pick(axis, &sizes, size) - size;
        let half = |amount: Dim| amount.at_least(&Dim::ZERO).floor_div(&Dim::of(2));
        let before = half(change.clone()) - half(-&change);
        [before.clone(), change - before]
    });
    let zero = node.graph.scalar(x.dtype(), 0)?;
    with_constant(node, &x, amounts.collect(), &zero)
}

/// Pads `x` with `value`. `amounts` says how many elements go before and after each axis, and a negative amount crops.
fn with_constant(node: &mut Node<'_, '_>, x: &Tensor, amounts: Vec<[Dim; 2]>, value: &Tensor) -> Result<Tensor> {
    let (cropped, margins) = crop(node, x, amounts)?;
    node.graph.pad(&cropped, &margins, value)
}

/// Brings `axis` of `x` to `size`, by cropping its end or by padding it with `value`.
pub(super) fn to_size(node: &mut Node<'_, '_>, x: &Tensor, axis: usize, size: &Dim, value: f64) -> Result<Tensor> {
    node.graph.require_at_least(size, &Dim::ZERO, "an axis would have size {}, which is less than {}")?;
    let (kept, value) = (size.at_most(&x.shape()[axis]), node.graph.scalar(x.dtype(), value)?);
    let mut margins = vec![[Dim::ZERO; 2]; x.rank()];
    margins[axis][1] = size - &kept;
    node.graph.pad(&x.narrow(axis, &Dim::ZERO, &kept), &margins, &value)
}

/// Crops `x` by the negative `amounts`, and returns it with the padding that is still to be added to each axis.
fn crop(node: &mut Node<'_, '_>, x: &Tensor, mut amounts: Vec<[Dim; 2]>) -> Result<(Tensor, Vec<[Dim; 2]>)> {
    let mut x = x.clone();
    for (axis, sides) in amounts.iter_mut().enumerate() {
        let (size, widths) = (&x.shape()[axis], sides.each_ref().map(|amount| amount.at_least(&Dim::ZERO)));
        let total = size + &sides[0] + &sides[1];
        node.graph.require_at_least(&total, &Dim::ZERO, "cropping would leave {} elements, which is less than {}")?;
        // Cropping on one side can reach into the padding on the other.
        let widths = widths.map(|width| if width.is(0) { width } else { width.at_most(&total) });
        x = x.narrow(axis, &(-&sides[0]).at_least(&Dim::ZERO), &(total - &widths[0] - &widths[1]));
        *sides = widths;
    }
    Ok((x, amounts))
}

/// Pads `x` along some axes with its own elements, in the `mode` `edge`, `wrap` or `reflect`.
fn extend(node: &mut Node<'_, '_>, x: Tensor, axes: &[(usize, [Dim; 2])], mode: &str) -> Result<Tensor> {
    let (mut shape, mut parts) = (x.shape().to_vec(), vec![(vec![Dim::ZERO; x.rank()], x)]);
    for &(axis, ref widths) in axes {
        let (margin, end) = (choose_margins(node, &shape[axis], widths, mode)?, &widths[0] + &shape[axis]);
        for index in 0..parts.len() {
            parts[index].0[axis] = widths[0].clone();
            for (side, start) in [Dim::ZERO, end.clone()].into_iter().enumerate().filter(|side| !widths[side.0].is(0)) {
                let (mut starts, middle) = parts[index].clone();
                starts[axis] = start;
                parts.push((starts, margin(node, &middle, axis, &widths[side], side == 1, mode)?));
            }
        }
        shape[axis] = end + &widths[1];
    }
    node.graph.assemble(&shape, &parts)
}

/// Makes the padding of a width before or after an axis of a tensor, in a mode.
type Margin = fn(&mut Node<'_, '_>, &Tensor, usize, &Dim, bool, &str) -> Result<Tensor>;

/// How to pad an axis of `size`, which this requires to be long enough.
fn choose_margins(node: &mut Node<'_, '_>, size: &Dim, widths: &[Dim; 2], mode: &str) -> Result<Margin> {
    let widest = widths[0].at_least(&widths[1]);
    let needed_size = match mode {
        "edge" => Dim::ONE,
        "wrap" => widest.clone(),
        "reflect" => &widest + 1,
        _ => bail!(Unsupported, "the mode '{mode}' is not supported"),
    };
    // A constant margin is a view of the axis, unless it is too wide for that, or wraps and might be.
    let is_short = size.less_than(&needed_size);
    let is_view = widths.iter().all(|width| width.fixed().is_some())
        && if mode == "wrap" { is_short.is(0) } else { !is_short.is(1) };
    let least = if is_view { needed_size } else { widest.at_most(&Dim::ONE) };
    node.graph.require_at_least(size, &least, "an axis of size {} is too short for this padding, which needs {}")?;
    Ok(if is_view { margin_as_view } else { margin_by_index })
}

/// The padding before or `after` an axis, as a slice or a broadcast of `x`. The axis must be long enough for that.
fn margin_as_view(
    node: &mut Node<'_, '_>,
    x: &Tensor,
    axis: usize,
    width: &Dim,
    after: bool,
    mode: &str,
) -> Result<Tensor> {
    let size = &x.shape()[axis];
    match mode {
        "edge" => {
            let mut shape = x.shape().to_vec();
            shape[axis] = width.clone();
            node.graph.broadcast_to(&x.narrow(axis, &((size - 1) * i64::from(after)), &Dim::ONE), &shape)
        }
        "wrap" => Ok(x.narrow(axis, &((size - width) * i64::from(!after)), width)),
        _ => node.graph.slice(x, axis, &if after { size - 2 } else { width.clone() }, width, -1),
    }
}

/// The padding before or `after` an axis, gathered from `x` by computed indices. It may have any `width`.
fn margin_by_index(
    node: &mut Node<'_, '_>,
    x: &Tensor,
    axis: usize,
    width: &Dim,
    after: bool,
    mode: &str,
) -> Result<Tensor> {
    let size = &x.shape()[axis];
    let index = node.graph.iota(width)? + if after { size.clone() } else { -width };
    let sources = node.graph.eval(match mode {
        "edge" => index.at_least(0).at_most(size - 1),
        "wrap" => index.combine(Binary::Mod, size),
        _ => {
            let phase = index.combine(Binary::Mod, size * 2 - 2);
            phase.at_most(-&phase + (size * 2 - 2))
        }
    })?;
    node.graph.gather(x, &sources, axis)
}
