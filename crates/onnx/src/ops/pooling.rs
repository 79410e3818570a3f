//! Pooling, and the operators that undo a sliding window: `MaxUnpool` and `Col2Im`.

use tenstow_compiler::{Arithmetic, Formula, Overhang, Padding, Tensor, WindowParams};
use tenstow_core::primitive::{Binary, Pooling, Reduction, Unary};
use tenstow_core::{Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::normalization::{ScaledNorm, power, scaled_norm};
use super::pool_indices::{first_largest, row_major};
use super::window::{Sweep, kernel_shape, per_axis, pool_sliding};
use crate::lower::node::Node;
use crate::lower::operator::{Operator, many, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("AveragePool", average_pool).limits("With `dilations` and `count_include_pad`, `ceil_mode` must add no window"),
    one("Col2Im", col2im).since(18),
    one("GlobalAveragePool", |node| global_pool(node, Reduction::Mean)),
    one("GlobalLpPool", global_lp_pool),
    one("GlobalMaxPool", |node| global_pool(node, Reduction::Max)),
    one("LpPool", lp_pool),
    many("MaxPool", max_pool),
    one("MaxUnpool", max_unpool).since(9),
    one("NhwcMaxPool", channels_last_max_pool).microsoft(),
];

/// Pools `x` over the window that the attributes of the node describe.
pub(super) fn pool_of(node: &mut Node<'_, '_>, x: &Tensor, pooling: Pooling) -> Result<Tensor> {
    node.graph.pool(x, pooling, &kernel_shape(node), &pool_sliding(node, x)?)
}

fn average_pool(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let (x, counts_padding) = (node.input(0)?, node.flag("count_include_pad"));
    let (kernel, window) = (kernel_shape(node), pool_sliding(node, &x)?);
    if counts_padding && window.overhang == Overhang::Last && window.dilations.iter().any(|&dilation| dilation > 1) {
        let all = node.graph.window_starts(&x, &kernel, &window)?;
        let whole = node.graph.window_starts(&x, &kernel, &WindowParams { overhang: Overhang::Only, ..window })?;
        let message = "a dilated window hangs over the padding under count_include_pad, which is not supported: ONNX \
                       and ONNX Runtime disagree on its divisor";
        for ((_, all), (_, whole)) in all.iter().zip(&whole) {
            node.graph.require_zero(&whole.less_than(all), message, &[])?;
        }
    }
    pool_of(node, &x, if counts_padding { Pooling::MeanWithPadding } else { Pooling::Mean })
}

fn spatial_axes(x: &Tensor) -> Vec<usize> {
    (2..x.rank()).collect()
}

fn global_pool(node: &mut Node<'_, '_>, op: Reduction) -> Result<Tensor> {
    let x = node.input(0)?;
    node.graph.reduce(op, &x, &spatial_axes(&x))
}

fn global_lp_pool(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let ScaledNorm { norm, scale } = scaled_norm(node, &x, &spatial_axes(&x))?;
    node.graph.eval((norm * scale).to(x.dtype()))
}

fn lp_pool(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let (x, order, kernel) = (node.input(0)?, node.int("p", 2) as f64, kernel_shape(node));
    let mut sliding = pool_sliding(node, &x)?;
    let wanted = node.graph.window_starts(&x, &kernel, &sliding)?;
    // Extra padding makes every window whole, so that each sum is its mean times the number of taps.
    if let Padding::Explicit(pads) = &mut sliding.padding {
        pads[kernel.len()..].iter_mut().zip(&sliding.strides).for_each(|(pad, &stride)| *pad += stride as i64 - 1);
    }
    let wide = node.graph.widen_half(&x)?;
    let powers = node.graph.eval(power(wide.apply(Unary::Abs), order))?;
    let means = node.graph.pool(
        &powers,
        Pooling::MeanWithPadding,
        &kernel,
        &WindowParams { overhang: Overhang::Only, ..sliding },
    )?;
    let means = wanted.iter().zip(2..).fold(means, |means, ((_, count), axis)| means.narrow(axis, &Dim::ZERO, count));
    let taps: f64 = kernel.iter().map(|&size| size as f64).product();
    node.graph.eval(power(means * taps, 1.0 / order).to(x.dtype()))
}

fn max_pool(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    let x = node.input(0)?;
    let largest = pool_of(node, &x, Pooling::Max)?;
    if !node.has_output(1) {
        return Ok(vec![largest]);
    }
    // The maxima are laid out as the input is, with which they are compared.
    let (largest, sweeps) =
        (row_major(node, &largest)?, Sweep::of(node, &x, &kernel_shape(node), &pool_sliding(node, &x)?)?);
    let (mut found, area) = (first_largest(node, &x, &largest, &sweeps)?.formula(), Dim::product(&x.shape()[2..]));
    if node.flag("storage_order") {
        let mut transposed = Formula::from(0);
        for size in x.shape()[2..].iter().rev() {
            (transposed, found) = (transposed * size + found.combine(Binary::Rem, size), found / size);
        }
        found = transposed;
    }
    let [image, channel] = [0, 1].map(|axis| node.graph.iota(&x.shape()[axis]).map(|all| all.along(axis, x.rank())));
    Ok(vec![largest, node.graph.eval((image? * &x.shape()[1] + channel?) * area + found)?])
}

fn channels_last_max_pool(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let x = node.input(0)?;
    ensure!(x.rank() > 2, InvalidModel, "its input must have rank 3 or more, not {}", x.rank());
    Ok(pool_of(node, &x.move_axis(x.rank() - 1, 1), Pooling::Max)?.move_axis(1, x.rank() - 1))
}

fn max_unpool(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [x, indices] = node.first()?;
    ensure!(x.rank() > 2, InvalidModel, "its input must have rank 3 or more, not {}", x.rank());
    node.graph.require_shape("the indices", &indices, x.shape())?;
    let count = x.rank() - 2;
    let (kernel, strides) = (per_axis(node, "kernel_shape", count, 1)?, per_axis(node, "strides", count, 1)?);
    let (pads, mut shape) = (per_axis(node, "pads", 2 * count, 0)?, x.shape().to_vec());
    for (axis, size) in shape[2..].iter_mut().enumerate() {
        *size = (&*size - 1) * strides[axis] + (kernel[axis] - pads[axis] - pads[count + axis]);
    }
    if node.has_input(2) {
        node.fix_len(2, x.rank())?;
        shape = node.dims(2)?;
    }
    let zeros = node.graph.full(x.dtype(), 0, &[Dim::product(&shape)])?;
    let (indices, values) = (node.graph.flatten_from(&indices, 0)?, node.graph.flatten_from(&x, 0)?);
    node.graph.scatter_elements([&zeros, &indices, &values], 0, None).and_then(|flat| node.graph.reshape(&flat, &shape))
}

fn col2im(node: &mut Node<'_, '_>) -> Result<Tensor> {
    node.fix_len_by_rank(1, |rank| rank.checked_sub(2))?;
    if let Some(count) = node.fixed_len(1).or_else(|| node.fixed_len(2)) {
        node.fix_len(1, count).and_then(|()| node.fix_len(2, count))?;
    }
    let (columns, image, block) = (node.input(0)?, node.dims(1)?, node.dims(2)?);
    let ([batch, rows, blocks], count) = (columns.shape(), image.len()) else {
        bail!(InvalidModel, "its input must have rank 3, not {}", columns.rank());
    };
    ensure!(block.len() == count, InvalidModel, "its image has {count} axes, but its block has {}", block.len());
    let (strides, dilations) = (per_axis(node, "strides", count, 1)?, per_axis(node, "dilations", count, 1)?);
    let (pads, mut sweeps) = (per_axis(node, "pads", 2 * count, 0)?, Vec::new());
    for (axis, (size, taps)) in image.iter().zip(&block).enumerate() {
        let (stride, dilation) = (strides[axis], dilations[axis]);
        let room = size + (pads[axis] + pads[count + axis] - 1) - (taps - 1) * dilation;
        let least = size.at_most(&room).at_most(&(taps - 1));
        node.graph.require_zero(
            &least.less_than(&Dim::ZERO),
            "a block of {} does not suit an axis of {}",
            &[taps.clone(), size.clone()],
        )?;
        let (size, taps) = (size.at_least(&Dim::ZERO), taps.at_least(&Dim::ONE));
        let windows = room.at_least(&Dim::ZERO).floor_div(&Dim::of(stride)) + 1;
        sweeps.push(Sweep { size, start: Dim::of(-pads[axis]), windows, stride, taps, dilation });
    }
    let [area, taps, windows] =
        [|sweep: &Sweep| sweep.size.clone(), |sweep: &Sweep| sweep.taps.clone(), |sweep: &Sweep| sweep.windows.clone()]
            .map(|size| sweeps.iter().map(size).fold(Dim::ONE, |product, size| product * size));
    node.graph.require_equal(blocks, &windows, "it has {} blocks, but the image has room for {}")?;
    let channels = rows.floor_div(&taps);
    let positions = Sweep::positions(node, &sweeps)?.permute((count..2 * count).chain(0..count));
    let positions = node.graph.flatten_from(&positions, 0)?;
    let updates = node.graph.reshape(&columns, &[batch.clone(), channels.clone(), positions.shape()[0].clone()])?;
    // Padding has the position -1, and so goes to one spare element at the end.
    let sums = node.graph.full(columns.dtype(), 0, &[batch.clone(), channels.clone(), &area + 1])?;
    let positions = node.graph.broadcast_to(&positions, updates.shape())?;
    let sums = node.graph.scatter_elements([&sums, &positions, &updates], 2, Some(Binary::Add))?;
    let shape: Vec<_> =
        [batch.clone(), channels].into_iter().chain(sweeps.into_iter().map(|sweep| sweep.size)).collect();
    node.graph.reshape(&sums.narrow(2, &Dim::ZERO, &area), &shape)
}
