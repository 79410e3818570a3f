//! The `Resize` and `Upsample` operators, which are separable and so work on one axis at a time.

mod positions;

use tenstow_compiler::{Arithmetic, Formula, Tensor};
use tenstow_core::primitive::{Reduction, Unary};
use tenstow_core::{DType, Result, Scalar, bail, ensure};
use tenstow_ir::dim::{Dim, Real};

use self::positions::{Positions, Scale, Scaling};
use crate::lower::dynamic_axes::either;
use crate::lower::node::{Node, distinct_axes};
use crate::lower::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[one("Resize", resize).since(10), one("Upsample", resize)];

/// The largest denominator, a power of two, of a scale that is taken to be exact, as 0.75 is.
const MAX_DENOMINATOR: i64 = 1 << 10;

/// The attributes `mode`, `coordinate_transformation_mode` and `nearest_mode`, with the defaults of the node's version.
struct Method<'a> {
    mode: &'a str,
    coordinates: &'a str,
    rounding: &'a str,
}

fn resize(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let (x, is_old) = (node.input(0)?, node.opset < 11 || node.proto.op_type == "Upsample");
    let method = Method {
        mode: node.string("mode", "nearest"),
        coordinates: node.string("coordinate_transformation_mode", if is_old { "asymmetric" } else { "half_pixel" }),
        rounding: node.string("nearest_mode", if is_old { "outwards" } else { "round_prefer_floor" }),
    };
    let axes = node.ints("axes").map_or_else(|| Ok((0..x.rank()).collect()), |axes| distinct_axes(axes, x.rank()))?;
    let mut scalings = match node.has_elements(3) {
        true => by_sizes(node, &x, &axes)?,
        false => by_scales(node, &x, &axes, if is_old { 1 } else { 2 })?,
    };
    if method.coordinates == "tf_crop_and_resize" && node.has_elements(1) {
        let roi = node.input(1).and_then(|roi| node.graph.cast(&roi, DType::F32))?;
        node.graph.require_shape("the region", &roi, &[(2 * axes.len()).into()])?;
        for (index, scaling) in scalings.iter_mut().enumerate() {
            scaling.roi = Some([index, axes.len() + index].map(|end| roi.at(0, end)));
        }
    }
    scalings.retain(|scaling| scaling.whole != Some(1) || scaling.roi.is_some());
    // Axes shrink before others grow. The inner axes, whose slices are short, go while the tensor is smallest.
    scalings.sort_by_key(|scaling| (scaling.grows(), scaling.axis as isize * if scaling.grows() { -1 } else { 1 }));
    match method.mode {
        "nearest" => nearest(node, x, &scalings, &method),
        "linear" | "bilinear" | "cubic" => interpolate(node, &x, &scalings, &method),
        other => bail!(InvalidModel, "its mode is '{other}'"),
    }
}

/// The scaling of each of `axes`, from the attribute `scales` or else from input `input`.
fn by_scales(node: &mut Node<'_, '_>, x: &Tensor, axes: &[usize], input: usize) -> Result<Vec<Scaling>> {
    let listed = node.attribute("scales").map(|scales| &scales.floats);
    let scales = match listed {
        Some(listed) => {
            node.graph.literal(DType::F32, &[listed.len()], listed.iter().map(|&scale| Scalar::Float(scale.into())))?
        }
        None => node.input(input).and_then(|scales| node.graph.cast(&scales, DType::F32))?,
    };
    node.graph.require_shape("the scales", &scales, &[axes.len().into()])?;
    let reals = match listed {
        Some(listed) => listed.iter().map(|&scale| Dim::of(f64::from(scale).to_bits() as i64)).collect(),
        None => node.reals(input)?,
    };
    let scaling = |(index, (&axis, real))| scale_axis(x, axis, real, scales.at(0, index));
    axes.iter().zip(&reals).enumerate().map(scaling).collect()
}

/// The scaling of one axis of `x`. Its scale comes twice: as a [real](Real) size, from which the new size is computed,
/// and as a `float32` scalar, from which positions are computed unless the scale is exact.
fn scale_axis(x: &Tensor, axis: usize, real: &Dim, scalar: Tensor) -> Result<Scaling> {
    let (from, known) = (x.shape()[axis].clone(), real.fixed().map(|bits| f64::from_bits(bits as u64)));
    if let Some(scale) = known {
        ensure!(scale > 0.0 && scale < 1e9, InvalidModel, "a scale is {scale}");
    }
    let whole = known.filter(|scale| scale.fract() == 0.0).map(|scale| scale as i64);
    let (to, scale) = match known.and_then(exact_ratio) {
        Some((over, under)) => ((&from * &over).floor_div(&under), Scale::Ratio { over, under }),
        None => {
            let scaled = Real::Single.of_one(&Real::Mul.of(&Real::FromInteger.of_one(&from), real));
            (Real::ToInteger.of_one(&scaled).at_least(&Dim::ZERO), Scale::Rounded(scalar))
        }
    };
    Ok(Scaling { axis, from, to, scale, whole, roi: None })
}

/// The numerator and the denominator of `scale` in lowest terms, if it is a multiple of `1 / MAX_DENOMINATOR`.
fn exact_ratio(scale: f64) -> Option<(Dim, Dim)> {
    let numerator = Some(scale * MAX_DENOMINATOR as f64).filter(|numerator| numerator.fract() == 0.0)? as i64;
    let common = numerator.trailing_zeros().min(MAX_DENOMINATOR.trailing_zeros());
    Some((Dim::of(numerator >> common), Dim::of(MAX_DENOMINATOR >> common)))
}

/// The scaling of each of `axes`, from the input `sizes` and the attribute `keep_aspect_ratio_policy`.
fn by_sizes(node: &mut Node<'_, '_>, x: &Tensor, axes: &[usize]) -> Result<Vec<Scaling>> {
    node.fix_len(3, axes.len())?;
    let sizes = node.dims(3)?;
    ensure!(sizes.len() == axes.len(), InvalidModel, "expected {} sizes, but got {}", axes.len(), sizes.len());
    let mut scalings = Vec::new();
    for (&axis, to) in axes.iter().zip(sizes) {
        node.graph.require_at_least(&to, &Dim::ZERO, "an axis would have size {}, which is less than {}")?;
        let from = x.shape()[axis].clone();
        let whole = to.divide_exactly(&from).and_then(|ratio| ratio.fixed()).filter(|&ratio| ratio > 0);
        let scale = Scale::Ratio { over: to.at_least(&Dim::ONE), under: from.at_least(&Dim::ONE) };
        scalings.push(Scaling { axis, scale, from, to, whole, roi: None });
    }
    let takes_least = match node.string("keep_aspect_ratio_policy", "stretch") {
        "stretch" => return Ok(scalings),
        "not_larger" => true,
        "not_smaller" => false,
        other => bail!(InvalidModel, "its keep_aspect_ratio_policy is '{other}'"),
    };
    let ratios = scalings.iter().map(|scaling| [scaling.to.clone(), scaling.from.at_least(&Dim::ONE)]);
    let chosen = ratios.reduce(|a, b| {
        let is_less = (&a[0] * &b[1]).less_than(&(&b[0] * &a[1]));
        let (yes, no) = if takes_least { (a, b) } else { (b, a) };
        [0, 1].map(|part| either(&is_less, &yes[part], &no[part]).at_least(&part.into()))
    });
    if let Some([over, under]) = chosen {
        for scaling in &mut scalings {
            scaling.to = (&scaling.from * &over * 2 + &under).floor_div(&(&under * 2));
            (scaling.scale, scaling.whole) =
                (Scale::Ratio { over: over.at_least(&Dim::ONE), under: under.clone() }, None);
        }
    }
    Ok(scalings)
}

/// Puts the attribute `extrapolation_value` where the region of interest reaches outside the input.
fn extrapolate(node: &mut Node<'_, '_>, y: Tensor, scaling: &Scaling, positions: &Positions) -> Result<Tensor> {
    let (Some(_), Positions::Rounded(positions)) = (&scaling.roi, positions) else { return Ok(y) };
    let inside = positions.remove_axis(1).along(scaling.axis, y.rank()).within(0, &scaling.from - 1);
    node.graph.eval(inside.choose(y, node.float("extrapolation_value", 0.0)))
}

/// Blends `x` along each axis by its indices and weights. Two that need not grow go in one pass, which leaves out a
/// large tensor between them, unless each result has so many taps that their pairs would cost more.
fn resample(node: &mut Node<'_, '_>, mut x: Tensor, mut axes: &[(&Scaling, Positions, [Tensor; 2])]) -> Result<Tensor> {
    let may_pair = |(scaling, _, [indices, _]): &(&Scaling, Positions, [Tensor; 2])| {
        !scaling.grows() && indices.shape()[1].fixed().is_some_and(|taps| taps <= 4)
    };
    while !axes.is_empty() {
        let (now, later) = axes.split_at(if axes.len() > 1 && axes[..2].iter().all(may_pair) { 2 } else { 1 });
        let taps: Vec<_> = now.iter().map(|(scaling, _, taps)| (scaling.axis, taps.each_ref())).collect();
        let blended = node.graph.resample(&x, &taps)?;
        (x, axes) = (now.iter().try_fold(blended, |y, (scaling, at, _)| extrapolate(node, y, scaling, at))?, later);
    }
    Ok(x)
}

fn nearest(node: &mut Node<'_, '_>, mut x: Tensor, scalings: &[Scaling], method: &Method<'_>) -> Result<Tensor> {
    let repeats = match method.coordinates {
        "asymmetric" | "tf_half_pixel_for_nn" => matches!(method.rounding, "floor" | "outwards"),
        other => other.contains("half_pixel") && method.rounding.starts_with("round"),
    };
    let (mut times, mut blended) = (vec![Dim::ONE; x.rank()], Vec::new());
    for scaling in scalings {
        if let Some(whole) = scaling.whole.filter(|_| repeats) {
            times[scaling.axis] = Dim::of(whole);
            continue;
        }
        let at = Positions::of(node, scaling, method.coordinates, DType::F32)?;
        let rounded = at.nearest(method.rounding, &scaling.scale)?;
        let indices = node.graph.eval(rounded.at_least(0).at_most(&scaling.from - 1))?;
        if x.dtype() == DType::F32 {
            blended.push((scaling, at, [indices, node.graph.scalar(DType::F32, 1)?]));
        } else {
            let picked = node.graph.gather(&x, &indices.remove_axis(1), scaling.axis)?;
            x = extrapolate(node, picked, scaling, &at)?;
        }
    }
    let x = resample(node, x, &blended)?;
    node.graph.repeat_elements(&x, &times)
}

/// The weight of an element at `distance` in cubic convolution interpolation, whose one parameter is `a`.
pub(super) fn cubic_weight(distance: &Formula, a: f64) -> Formula {
    let near = ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1;
    let far = a * (distance - 1) * (distance - 2) * (distance - 2);
    distance.below(1).choose(near, distance.below(2).choose(far, 0))
}

fn interpolate(node: &mut Node<'_, '_>, x: &Tensor, scalings: &[Scaling], method: &Method<'_>) -> Result<Tensor> {
    let wide = if x.dtype() == DType::F32 || x.dtype().size() <= 2 { DType::F32 } else { DType::F64 };
    let (is_cubic, smooths, excludes) = (method.mode == "cubic", node.flag("antialias"), node.flag("exclude_outside"));
    let mut axes = Vec::new();
    for scaling in scalings {
        let (at, last) = (Positions::of(node, scaling, method.coordinates, wide)?, &scaling.from - 1);
        let mut radius = Dim::of(if is_cubic { 2 } else { 1 });
        if smooths {
            // Antialiasing widens the filter by `1 / scale`, which is at most `from / (to - 0.5)` after any rounding.
            let least = (&scaling.to * 2 - 1).at_least(&Dim::ONE);
            radius = (&radius * &scaling.from * 2 + &least - 1).floor_div(&least).at_least(&radius);
        }
        let ((index, fraction), offsets) = (at.split(wide), node.graph.iota(&(&radius * 2))? - (&radius - 1));
        let taps = node.graph.eval(index + &offsets)?;
        let mut distance = (offsets.to(wide) - fraction).apply(Unary::Abs);
        if smooths {
            distance = distance * scaling.scale.as_float().at_most(1).to(wide);
        }
        let weights = if is_cubic {
            cubic_weight(&distance, node.float("cubic_coeff_a", -0.75))
        } else {
            (1.0 - distance).at_least(0)
        };
        let mut weights = node.graph.eval(if excludes { taps.within(0, &last).choose(weights, 0) } else { weights })?;
        if smooths || excludes {
            let total = node.graph.reduce(Reduction::Sum, &weights, &[1])?;
            weights = node.graph.eval(weights / total.equals(0).choose(1, &total))?;
        }
        axes.push((scaling, at, [node.graph.eval(taps.at_least(0).at_most(last))?, weights]));
    }
    let table = if x.dtype() == DType::U8 && !axes.is_empty() { x.clone() } else { node.graph.cast(x, wide)? };
    let y = resample(node, table, &axes)?;
    if x.dtype().is_float() {
        return node.graph.cast(&y, x.dtype());
    }
    let [lowest, highest] = [Reduction::Max, Reduction::Min].map(|op| op.combiner(x.dtype()).1);
    node.graph.eval(y.apply(Unary::Round).at_least(lowest).at_most(highest).to(x.dtype()))
}
