//! Operators that bring regions of interest (ROIs) in a batch of images to one size.

use tenstow_compiler::{Arithmetic, Formula, Tensor};
use tenstow_core::primitive::{Binary, Reduction, Unary};
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::sampling::{Taps, pixels, precision};
use super::window::per_axis;
use crate::lower::node::Node;
use crate::lower::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("CropAndResize", crop_and_resize).microsoft(),
    one("MaxRoiPool", max_roi_pool),
    one("RoiAlign", roi_align).since(10),
];

/// For each spatial axis, where the image of each ROI starts when the images of `x` lie one below the other. Both broadcast
/// to `[ROIs, 1]`.
fn origins(node: &mut Node<'_, '_>, x: &Tensor, images: &Tensor) -> Result<[Formula; 2]> {
    // The look-up refuses an image that is not in the batch.
    let images = node.graph.iota(&x.shape()[0]).and_then(|all| node.graph.gather(&all, images, 0))?;
    Ok([(images.insert_axis(1) * &x.shape()[2]).to(DType::I32), Formula::from(0)])
}

/// Blends the images of `x`, as they lie one below the other, into `[ROIs, rows, columns, C]`. Each of the two axes has
/// its indices and weights `[ROIs, bins, T]`.
fn blend_bins(node: &mut Node<'_, '_>, x: &Tensor, axes: &[[Tensor; 2]], takes_max: bool) -> Result<Tensor> {
    let [batch, channels, height, width] = [0, 1, 2, 3].map(|axis| x.shape()[axis].clone());
    let table = pixels(node, x).and_then(|table| node.graph.reshape(&table, &[batch * height, width, channels]))?;
    node.graph.blend_axes(&table, &[axes[0].each_ref(), axes[1].each_ref()], takes_max)
}

fn roi_align(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [x, rois, images] = node.first()?;
    let ([_, _, sizes @ ..], 4, [count]) = (x.shape(), x.rank(), images.shape()) else {
        bail!(InvalidModel, "it needs an input of rank 4 and batch indices of rank 1");
    };
    node.graph.require_shape("the regions", &rois, &[count.clone(), Dim::of(4)])?;
    let bins = ["output_height", "output_width"].map(|name| node.int(name, 1));
    ensure!(bins.iter().all(|bins| (1..1 << 20).contains(bins)), InvalidModel, "its output has the sizes {bins:?}");
    let takes_max = node.string("mode", "avg") == "max";
    let mut axes = Vec::new();
    for (axis, (size, first)) in sizes.iter().zip(origins(node, &x, &images)?).enumerate() {
        let ends = [1, 3].map(|end| rois.at(1, end - axis).insert_axis(1).to(precision(&x)));
        axes.push(bin_taps(node, ends, first, bins[axis], size, takes_max)?);
    }
    let pooled = blend_bins(node, &x, &axes, takes_max)?;
    node.graph.cast(&pooled.move_axis(3, 1), x.dtype())
}

/// The indices and the weights `[ROIs, bins, T]` along one axis, from the start and the end of each ROI.
/// The indices count from `first`.
fn bin_taps(
    node: &mut Node<'_, '_>,
    ends: [Formula; 2],
    first: Formula,
    bins: i64,
    size: &Dim,
    takes_max: bool,
) -> Result<[Tensor; 2]> {
    let default = if node.opset < 16 { "output_half_pixel" } else { "half_pixel" };
    let is_centred = node.string("coordinate_transformation_mode", default) == "half_pixel";
    let [start, end] = ends.map(|end| end * node.float("spatial_scale", 1.0) - if is_centred { 0.5 } else { 0.0 });
    let length = if is_centred { end - &start } else { (end - &start).at_least(1) };
    let bin = node.graph.eval(length / bins)?;
    // Where the number of samples depends on the ROI, every ROI gets room for the largest number. Spare taps are skipped.
    let (samples, most) = match node.int("sampling_ratio", 0) {
        ..=0 => {
            let samples = node.graph.eval(bin.apply(Unary::Ceil))?;
            let most = node.graph.reduce(Reduction::Max, &samples, &[0, 1])?;
            let most = node.graph.eval(most.at_least(1).to(DType::I64))?;
            (samples.formula(), node.graph.read_size(&most)?)
        }
        ratio => (Formula::from(ratio).to(bin.dtype()), Dim::of(ratio)),
    };
    let sample = node.graph.iota(&most)?.along(0, 3).to(bin.dtype());
    let bin_index = node.graph.iota(&Dim::of(bins))?.to(bin.dtype());
    let divisor = samples.at_least(1);
    let at = node.graph.eval(start + bin_index * &bin + (&sample + 0.5) * &bin / &divisor)?;
    let share = samples.above(0).choose(if takes_max { Formula::from(1) } else { 1.0 / &divisor }, 0);
    let inside = node.graph.eval(at.at_least(0).at_most(size - 1))?;
    let taps = Taps::around(node, &inside, 2, size, |tap| tap.at_most(size - 1))?;
    let weights = node.graph.eval(at.within(-1, size).choose(taps.weights * share, 0))?;
    let is_spare = divisor.combine(Binary::LessOrEqual, sample);
    let indices = node.graph.eval(is_spare.choose(-1, taps.coordinates.to(DType::I32) + first))?;
    let shape = [&[&most * 2], &weights.shape()[2..]].concat();
    let [indices, weights] = [indices, weights].map(|all| node.graph.reshape(&all, &shape));
    Ok([indices?, weights?].map(|all| all.move_axis(0, 2)))
}

/// Takes the largest pixel of each bin of each ROI. A bin that lies outside the image gives 0.
fn max_roi_pool(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [x, rois] = node.first()?;
    let ([_, _, sizes @ ..], 4, [count, _]) = (x.shape(), x.rank(), rois.shape()) else {
        bail!(InvalidModel, "it needs an input of rank 4 and regions of rank 2");
    };
    ensure!(x.dtype().is_float(), InvalidModel, "it needs floats, not {}", x.dtype());
    node.graph.require_shape("the regions", &rois, &[count.clone(), Dim::of(5)])?;
    let bins = per_axis(node, "pooled_shape", 2, 1)?;
    let images = node.graph.cast(&rois.at(1, 0), DType::I64)?;
    let (mut axes, mut has_pixels) = (Vec::new(), Formula::from(1).to(DType::Bool));
    for (axis, (size, origin)) in sizes.iter().zip(origins(node, &x, &images)?).enumerate() {
        let [first, last] = [2, 4].map(|end| {
            let at = rois.at(1, end - axis).insert_axis(1).to(DType::F32) * node.float("spatial_scale", 1.0);
            at.apply(Unary::Sign) * (at.apply(Unary::Abs) + 0.5).apply(Unary::Floor)
        });
        let bin = (last - &first + 1).at_least(1) / bins[axis];
        let index = node.graph.iota(&Dim::of(bins[axis]))?.to(DType::F32);
        let [start, end] = [(&index * &bin).apply(Unary::Floor), ((&index + 1) * &bin).apply(Unary::Ceil)]
            .map(|edge| node.graph.eval((edge + &first).to(DType::I64).at_least(0).at_most(size)));
        let (start, end) = (start?, end?);
        // Every bin gets room for the longest. Spare taps are skipped.
        let lengths = node.graph.eval(end - &start)?;
        let longest = node.graph.reduce(Reduction::Max, &lengths, &[0, 1])?;
        let longest = node.graph.eval(longest.at_least(1)).and_then(|longest| node.graph.read_size(&longest))?;
        let tap = node.graph.iota(&longest.at_most(&size.at_least(&Dim::ONE)))?.along(0, 3);
        let indices = tap.below(&lengths).choose((start + &tap).to(DType::I32) + origin, -1);
        axes.push([node.graph.eval(indices)?.move_axis(0, 2), node.graph.scalar(DType::F32, 1)?]);
        has_pixels = has_pixels & lengths.insert_axis(2 - axis).insert_axis(3).above(0);
    }
    let pooled = blend_bins(node, &x, &axes, true)?;
    Ok(node.graph.eval(has_pixels.choose(pooled, 0).to(x.dtype()))?.move_axis(3, 1))
}

/// TensorFlow's `crop_and_resize`, whose ROIs are fractions of the image, and whose outer samples lie on their edges.
fn crop_and_resize(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let ([x, rois, images], bins) = (node.first()?, node.dims(3)?);
    let (4, [count], 2) = (x.rank(), images.shape(), bins.len()) else {
        bail!(InvalidModel, "it needs an input of rank 4, batch indices of rank 1, and two sizes");
    };
    node.graph.require_shape("the regions", &rois, &[count.clone(), Dim::of(4)])?;
    let mode = node.string("mode", "bilinear").to_lowercase();
    ensure!(mode == "bilinear" || mode == "nearest", InvalidModel, "its mode is '{mode}'");
    let (mut axes, mut is_inside) = (Vec::new(), Formula::from(1).to(DType::Bool));
    for (axis, first) in origins(node, &x, &images)?.into_iter().enumerate() {
        let (size, steps) = (&x.shape()[2 + axis], &bins[axis] - 1);
        node.graph.require_at_least(&bins[axis], &Dim::ONE, "a crop would have size {}, which is less than {}")?;
        let [start, end] = [0, 2].map(|end| rois.at(1, end + axis).insert_axis(1).to(precision(&x)));
        let index = node.graph.iota(&bins[axis])?;
        let along = &start * (size - 1) + index.to(precision(&x)) * ((&end - &start) * (size - 1) / &steps);
        let last = Formula::from(&steps).equals(0).choose((start + &end) * 0.5, end) * (size - 1);
        let at = node.graph.eval(index.equals(&steps).choose(last, along))?;
        is_inside = is_inside & at.insert_axis(2 - axis).insert_axis(3).within(0, size - 1);
        let near = if mode == "nearest" { (&at + 0.5).apply(Unary::Floor) } else { at.formula() };
        let near = node.graph.eval(near.at_least(0).at_most(size - 1))?;
        let taps = Taps::around(node, &near, 1 + i64::from(mode == "bilinear"), size, |tap| tap.at_most(size - 1))?;
        let indices = node.graph.eval(taps.coordinates.to(DType::I32) + first)?;
        axes.push([indices, taps.weights].map(|all| all.move_axis(0, 2)));
    }
    let crops = blend_bins(node, &x, &axes, false)?;
    let crops = is_inside.choose(crops, node.float("extrapolation_value", 0.0));
    Ok(node.graph.eval(crops.to(x.dtype()))?.move_axis(3, 1))
}
