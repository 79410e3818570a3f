//! Pooling, and the operators that undo a sliding window.

use tenstow_compiler::{Arithmetic, Formula, Padding, Tensor, WindowParams};
use tenstow_core::primitive::{Binary, Pooling, Reduction, Unary};
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::convolution::{kernel_shape, per_axis, pool_of, sliding};
use super::normalization::scaled_norm;
use super::{Operator, many, one};
use crate::call::Call;

const WINDOWS: &str = "Up to 3 spatial axes; not `float64`";

pub(super) const OPERATORS: &[Operator] = &[
    one("AveragePool", average_pool)
        .limits("As `MaxPool`; not `dilations` with both `ceil_mode` and `count_include_pad`"),
    one("Col2Im", columns_to_image).since(18),
    one("GlobalAveragePool", |call| global_pool(call, Reduction::Mean)),
    one("GlobalLpPool", global_lp_pool),
    one("GlobalMaxPool", |call| global_pool(call, Reduction::Max)),
    one("LpPool", lp_pool).limits(WINDOWS),
    many("MaxPool", max_pool).limits(WINDOWS),
    one("MaxUnpool", max_unpool).since(9),
];

fn average_pool(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let (x, counts_padding) = (call.input(0)?, call.flag("count_include_pad"));
    let is_dilated = call.ints("dilations").is_some_and(|dilations| dilations.iter().any(|&dilation| dilation > 1));
    ensure!(
        !(is_dilated && counts_padding && call.flag("ceil_mode")),
        Unsupported,
        "dilations with both count_include_pad and ceil_mode are not supported: ONNX and ONNX Runtime disagree on the divisor"
    );
    pool_of(call, &x, if counts_padding { Pooling::MeanWithPadding } else { Pooling::Mean })
}

fn spatial_axes(x: &Tensor) -> Vec<usize> {
    (2..x.rank()).collect()
}

fn global_pool(call: &mut Call<'_, '_>, op: Reduction) -> Result<Tensor> {
    let x = call.input(0)?;
    call.graph.reduce(op, &x, &spatial_axes(&x))
}

fn global_lp_pool(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let x = call.input(0)?;
    let (unit, scale) = scaled_norm(call, &x, &spatial_axes(&x))?;
    call.graph.eval((unit * scale).to(x.dtype()))
}

fn lp_pool(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let (x, power, kernel) = (call.input(0)?, call.int("p", 2), kernel_shape(call));
    let mut sliding = sliding(call, &x)?;
    let wanted = call.graph.window_starts(&x, &kernel, &sliding)?;
    // With padding under every window, each sum is the same multiple of its mean.
    if let (Padding::Explicit(pads), true) = (&mut sliding.padding, sliding.round_up) {
        pads[kernel.len()..].iter_mut().zip(&sliding.strides).for_each(|(pad, &stride)| *pad += stride as i64 - 1);
    }
    let wide = call.graph.widen_half(&x)?;
    let powers = call.graph.eval(wide.apply(Unary::Abs).combine(Binary::Pow, power))?;
    let means =
        call.graph.pool(&powers, Pooling::MeanWithPadding, &kernel, &WindowParams { round_up: false, ..sliding })?;
    let means = wanted.iter().zip(2..).fold(means, |means, ((_, count), axis)| means.narrow(axis, &Dim::ZERO, count));
    let taps: f64 = kernel.iter().map(|&size| size as f64).product();
    call.graph.eval((means * taps).combine(Binary::Pow, 1.0 / power as f64).to(x.dtype()))
}

/// One spatial axis under a sliding window.
pub(super) struct Sweep {
    pub size: Dim,
    /// Where the first window starts.
    pub start: Dim,
    pub windows: Dim,
    pub stride: i64,
    pub taps: Dim,
    pub dilation: i64,
}

impl Sweep {
    /// One for each spatial axis of `x`, from the node's attributes.
    pub fn of(call: &mut Call<'_, '_>, x: &Tensor, kernel: &[usize]) -> Result<Vec<Self>> {
        let sliding = sliding(call, x)?;
        let sweeps =
            call.graph.window_starts(x, kernel, &sliding)?.into_iter().enumerate().map(|(axis, (start, windows))| {
                let (stride, dilation) = (sliding.strides[axis] as i64, sliding.dilations[axis] as i64);
                Self { size: x.shape()[2 + axis].clone(), start, windows, stride, taps: kernel[axis].into(), dilation }
            });
        Ok(sweeps.collect())
    }

    /// For each axis, the coordinate of each tap of each window, which broadcasts to `[windows.., taps..]`.
    pub fn coordinates(call: &mut Call<'_, '_>, sweeps: &[Self]) -> Result<Vec<Formula>> {
        let count = sweeps.len();
        let along = |(axis, sweep): (usize, &Self)| {
            let windows = call.graph.iota(&sweep.windows)?.along(axis, 2 * count);
            let taps = call.graph.iota(&sweep.taps)?.along(count + axis, 2 * count);
            Ok(windows * sweep.stride + &sweep.start + taps * sweep.dilation)
        };
        sweeps.iter().enumerate().map(along).collect()
    }

    /// The row-major position `[windows.., taps..]` of each tap of each window, or -1 in the padding.
    fn positions(call: &mut Call<'_, '_>, sweeps: &[Self]) -> Result<Tensor> {
        let (mut position, mut inside) = (Formula::from(0), Formula::from(1).to(DType::Bool));
        for (coordinate, sweep) in Self::coordinates(call, sweeps)?.iter().zip(sweeps) {
            (position, inside) = (position * &sweep.size + coordinate, inside & coordinate.within(0, &sweep.size - 1));
        }
        call.graph.eval(inside.choose(position, -1))
    }
}

fn max_pool(call: &mut Call<'_, '_>) -> Result<Vec<Tensor>> {
    let x = call.input(0)?;
    let largest = pool_of(call, &x, Pooling::Max)?;
    if !call.has_output(1) {
        return Ok(vec![largest]);
    }
    let sweeps = Sweep::of(call, &x, &kernel_shape(call))?;
    let positions = Sweep::positions(call, &sweeps).and_then(|all| call.graph.flatten_from(&all, sweeps.len()))?;
    let (planes, area) = (call.graph.flatten_from(&x, 2)?, Dim::product(&x.shape()[2..]));
    let taps = call.graph.gather(&planes, &positions, 2)?;
    // The first tap inside the input that holds the result, or NaN.
    let holds = positions.above(-1) & (taps.equals(largest.insert_axis(x.rank())) | !taps.equals(&taps));
    let candidates = call.graph.eval(holds.choose(&positions, &area))?;
    let mut found = call.graph.reduce(Reduction::Min, &candidates, &[x.rank()])?.remove_axis(x.rank()).formula();
    if call.flag("storage_order") {
        let mut transposed = Formula::from(0);
        for size in x.shape()[2..].iter().rev() {
            (transposed, found) = (transposed * size + found.combine(Binary::Rem, size), found / size);
        }
        found = transposed;
    }
    let [image, channel] = [0, 1].map(|axis| call.graph.iota(&x.shape()[axis]).map(|all| all.along(axis, x.rank())));
    Ok(vec![largest, call.graph.eval((image? * &x.shape()[1] + channel?) * area + found)?])
}

fn max_unpool(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let [x, indices] = call.first()?;
    ensure!(x.rank() > 2, InvalidModel, "its input must have rank 3 or more, not {}", x.rank());
    call.graph.require_shape("the indices", &indices, x.shape())?;
    let count = x.rank() - 2;
    let (kernel, strides) = (per_axis(call, "kernel_shape", count, 1)?, per_axis(call, "strides", count, 1)?);
    let (pads, mut shape) = (per_axis(call, "pads", 2 * count, 0)?, x.shape().to_vec());
    for (axis, size) in shape[2..].iter_mut().enumerate() {
        *size = (&*size - 1) * strides[axis] + (kernel[axis] - pads[axis] - pads[count + axis]);
    }
    if call.has_input(2) {
        shape = call.dims(2)?;
    }
    let zeros = call.graph.full(x.dtype(), 0, &[Dim::product(&shape)])?;
    let (indices, values) = (call.graph.flatten_from(&indices, 0)?, call.graph.flatten_from(&x, 0)?);
    call.graph.scatter_elements([&zeros, &indices, &values], 0, None).and_then(|flat| call.graph.reshape(&flat, &shape))
}

fn columns_to_image(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let (columns, image, block) = (call.input(0)?, call.dims(1)?, call.dims(2)?);
    let ([batch, rows, blocks], count) = (columns.shape(), image.len()) else {
        bail!(InvalidModel, "its input must have rank 3, not {}", columns.rank());
    };
    ensure!(block.len() == count, InvalidModel, "its image has {count} axes, but its block has {}", block.len());
    let (strides, dilations) = (per_axis(call, "strides", count, 1)?, per_axis(call, "dilations", count, 1)?);
    let (pads, mut sweeps) = (per_axis(call, "pads", 2 * count, 0)?, Vec::new());
    for (axis, (size, taps)) in image.iter().zip(&block).enumerate() {
        let (stride, dilation) = (strides[axis], dilations[axis]);
        let room = size + (pads[axis] + pads[count + axis] - 1) - (taps - 1) * dilation;
        let least = size.at_most(&room).at_most(&(taps - 1));
        call.graph.require_zero(
            &least.less_than(&Dim::ZERO),
            "a block of {} does not suit an axis of {}",
            &[taps.clone(), size.clone()],
        )?;
        let (size, taps) = (size.at_least(&Dim::ZERO), taps.at_least(&Dim::ONE));
        let windows = room.at_least(&Dim::ZERO).floor_div(&Dim::of(stride)) + 1;
        sweeps.push(Sweep { size, start: Dim::of(-pads[axis]), windows, stride, taps, dilation });
    }
    let [area, taps, windows] =
        [|one: &Sweep| one.size.clone(), |one: &Sweep| one.taps.clone(), |one: &Sweep| one.windows.clone()]
            .map(|size| sweeps.iter().map(size).fold(Dim::ONE, |product, size| product * size));
    call.graph.require_equal(blocks, &windows, "it has {} blocks, but the image has room for {}")?;
    let channels = rows.floor_div(&taps);
    let positions = Sweep::positions(call, &sweeps)?.permute((count..2 * count).chain(0..count));
    let positions = call.graph.flatten_from(&positions, 0)?;
    let updates = call.graph.reshape(&columns, &[batch.clone(), channels.clone(), positions.shape()[0].clone()])?;
    // Padding has the position -1, and so goes to one spare element at the end.
    let sums = call.graph.full(columns.dtype(), 0, &[batch.clone(), channels.clone(), &area + 1])?;
    let positions = call.graph.broadcast_to(&positions, updates.shape())?;
    let sums = call.graph.scatter_elements([&sums, &positions, &updates], 2, Some(Binary::Add))?;
    let shape: Vec<_> =
        [batch.clone(), channels].into_iter().chain(sweeps.into_iter().map(|sweep| sweep.size)).collect();
    call.graph.reshape(&sums.narrow(2, &Dim::ZERO, &area), &shape)
}
