//! Resizing, one axis at a time.

use tenstow_compiler::{Arithmetic, Formula, Tensor};
use tenstow_core::primitive::{Reduction, Unary};
use tenstow_core::{DType, Result, Scalar, bail, ensure};
use tenstow_ir::dim::{Dim, Real};

use super::axes::either;
use super::positions::{Positions, Scale, Scaling};
use super::{Operator, one};
use crate::call::{Call, distinct_axes};

pub(super) const OPERATORS: &[Operator] = &[one("Resize", resize).since(10), one("Upsample", resize)];

/// A scale that is a multiple of one over this, such as 0.75, is taken to be exact.
const FINEST_EXACT_SCALE: i64 = 1 << 10;

/// The attributes, with the defaults of the node's version.
struct Method<'a> {
    mode: &'a str,
    coordinates: &'a str,
    rounding: &'a str,
}

fn resize(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let (x, is_old) = (call.input(0)?, call.opset < 11 || call.node.op_type == "Upsample");
    let method = Method {
        mode: call.string("mode", "nearest"),
        coordinates: call.string("coordinate_transformation_mode", if is_old { "asymmetric" } else { "half_pixel" }),
        rounding: call.string("nearest_mode", if is_old { "outwards" } else { "round_prefer_floor" }),
    };
    let axes = call.ints("axes").map_or_else(|| Ok((0..x.rank()).collect()), |axes| distinct_axes(axes, x.rank()))?;
    let mut scalings = match call.has_elements(3) {
        true => by_sizes(call, &x, &axes)?,
        false => by_scales(call, &x, &axes, if is_old { 1 } else { 2 })?,
    };
    if method.coordinates == "tf_crop_and_resize" && call.has_elements(1) {
        let region = call.input(1).and_then(|region| call.graph.cast(&region, DType::F32))?;
        call.graph.require_shape("the region", &region, &[(2 * axes.len()).into()])?;
        for (index, scaling) in scalings.iter_mut().enumerate() {
            scaling.region = Some([index, axes.len() + index].map(|end| region.at(0, end)));
        }
    }
    scalings.retain(|scaling| scaling.whole != Some(1) || scaling.region.is_some());
    // Work on the inner axes, whose slices are short, is done while the tensor is smallest.
    let grows = |scaling: &Scaling| scaling.to.typical() > scaling.from.typical();
    scalings.sort_by_key(|scaling| (grows(scaling), scaling.axis as isize * if grows(scaling) { -1 } else { 1 }));
    match method.mode {
        "nearest" => nearest(call, x, &scalings, &method),
        "linear" | "bilinear" | "cubic" => interpolate(call, &x, &scalings, &method),
        other => bail!(InvalidModel, "its mode is '{other}'"),
    }
}

fn by_scales(call: &mut Call<'_, '_>, x: &Tensor, axes: &[usize], input: usize) -> Result<Vec<Scaling>> {
    let scales = match call.attribute("scales") {
        Some(scales) => {
            let values = scales.floats.iter().map(|&scale| Scalar::Float(scale.into()));
            call.graph.literal(DType::F32, &[scales.floats.len()], values)?
        }
        None => call.input(input).and_then(|scales| call.graph.cast(&scales, DType::F32))?,
    };
    call.graph.require_shape("the scales", &scales, &[axes.len().into()])?;
    let reals = match call.attribute("scales") {
        Some(scales) => scales.floats.iter().map(|&scale| real(scale.into())).collect(),
        None => call.reals(input)?,
    };
    let mut scalings = Vec::new();
    for ((index, &axis), factor) in axes.iter().enumerate().zip(reals) {
        let (from, known) = (x.shape()[axis].clone(), factor.fixed().map(|bits| f64::from_bits(bits as u64)));
        ensure!(
            known.is_none_or(|scale| scale > 0.0 && scale < 1e9),
            InvalidModel,
            "a scale is {}",
            known.unwrap_or(0.0)
        );
        let whole = known.filter(|scale| scale.fract() == 0.0).map(|scale| scale as i64);
        let exact = known.map(|scale| scale * FINEST_EXACT_SCALE as f64).filter(|parts| parts.fract() == 0.0);
        let (scale, to) = match exact.map(|parts| [parts as i64, FINEST_EXACT_SCALE]) {
            Some(ratio) => {
                let common = ratio[0].trailing_zeros().min(ratio[1].trailing_zeros());
                let [over, under] = ratio.map(|part| Dim::of(part >> common));
                (Scale::Ratio(over.clone(), under.clone()), (&from * over).floor_div(&under))
            }
            None => {
                let stretched = Real::Single.of_one(&Real::Mul.of(&Real::FromInteger.of_one(&from), &factor));
                (Scale::Rounded(scales.at(0, index)), Real::ToInteger.of_one(&stretched).at_least(&Dim::ZERO))
            }
        };
        scalings.push(Scaling { axis, from, to, scale, whole, region: None });
    }
    Ok(scalings)
}

fn real(value: f64) -> Dim {
    Dim::of(value.to_bits() as i64)
}

fn by_sizes(call: &mut Call<'_, '_>, x: &Tensor, axes: &[usize]) -> Result<Vec<Scaling>> {
    let sizes = call.dims(3)?;
    ensure!(sizes.len() == axes.len(), InvalidModel, "expected {} sizes, but got {}", axes.len(), sizes.len());
    let mut scalings = Vec::new();
    for (&axis, to) in axes.iter().zip(sizes) {
        call.graph.require_at_least(&to, &Dim::ZERO, "an axis would have size {}, which is less than {}")?;
        let from = x.shape()[axis].clone();
        let whole = to.divide_exactly(&from).and_then(|ratio| ratio.fixed()).filter(|&ratio| ratio > 0);
        let ratio = [&to, &from].map(|size| size.at_least(&Dim::ONE));
        scalings.push(Scaling {
            axis,
            scale: Scale::Ratio(ratio[0].clone(), ratio[1].clone()),
            from,
            to,
            whole,
            region: None,
        });
    }
    let takes_least = match call.string("keep_aspect_ratio_policy", "stretch") {
        "stretch" => return Ok(scalings),
        "not_larger" => true,
        "not_smaller" => false,
        other => bail!(InvalidModel, "its keep_aspect_ratio_policy is '{other}'"),
    };
    let ratios = scalings.iter().map(|one| [one.to.clone(), one.from.at_least(&Dim::ONE)]);
    let chosen = ratios.reduce(|a, b| {
        let is_less = (&a[0] * &b[1]).less_than(&(&b[0] * &a[1]));
        let (yes, no) = if takes_least { (a, b) } else { (b, a) };
        [0, 1].map(|part| either(&is_less, &yes[part], &no[part]).at_least(&part.into()))
    });
    if let Some([over, under]) = chosen {
        for scaling in &mut scalings {
            scaling.to = (&scaling.from * &over * 2 + &under).floor_div(&(&under * 2));
            (scaling.scale, scaling.whole) = (Scale::Ratio(over.at_least(&Dim::ONE), under.clone()), None);
        }
    }
    Ok(scalings)
}

/// Puts the extrapolation value where the region reaches outside the input.
fn extrapolate(call: &mut Call<'_, '_>, y: Tensor, scaling: &Scaling, positions: &Positions) -> Result<Tensor> {
    let (Some(_), Positions::Rounded(positions)) = (&scaling.region, positions) else { return Ok(y) };
    let inside = positions.remove_axis(1).along(scaling.axis, y.rank()).within(0, &scaling.from - 1);
    call.graph.eval(inside.choose(y, call.float("extrapolation_value", 0.0)))
}

fn nearest(call: &mut Call<'_, '_>, mut x: Tensor, scalings: &[Scaling], method: &Method<'_>) -> Result<Tensor> {
    let repeats = match method.coordinates {
        "asymmetric" | "tf_half_pixel_for_nn" => matches!(method.rounding, "floor" | "outwards"),
        other => other.contains("half_pixel") && method.rounding.starts_with("round"),
    };
    let mut times = vec![Dim::ONE; x.rank()];
    for scaling in scalings {
        if let Some(whole) = scaling.whole.filter(|_| repeats) {
            times[scaling.axis] = Dim::of(whole);
            continue;
        }
        let at = Positions::of(call, scaling, method.coordinates, DType::F32)?;
        let rounded = at.nearest(method.rounding, &scaling.scale)?;
        let indices = call.graph.eval(rounded.at_least(0).at_most(&scaling.from - 1))?;
        let picked = match x.dtype() {
            DType::F32 => {
                call.graph.scalar(DType::F32, 1).and_then(|one| call.graph.resample(&x, scaling.axis, &indices, &one))
            }
            _ => call.graph.gather(&x, &indices.remove_axis(1), scaling.axis),
        };
        x = extrapolate(call, picked?, scaling, &at)?;
    }
    call.graph.repeat_elements(&x, &times)
}

/// The weight of an element at `distance` in cubic convolution, whose one parameter is `a`.
pub(super) fn cubic_weight(distance: &Formula, a: f64) -> Formula {
    let near = ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1;
    let far = a * (distance - 1) * (distance - 2) * (distance - 2);
    distance.below(1).choose(near, distance.below(2).choose(far, 0))
}

fn interpolate(call: &mut Call<'_, '_>, x: &Tensor, scalings: &[Scaling], method: &Method<'_>) -> Result<Tensor> {
    let wide = if x.dtype() == DType::F32 || x.dtype().size() <= 2 { DType::F32 } else { DType::F64 };
    let (is_cubic, smooths, excludes) = (method.mode == "cubic", call.flag("antialias"), call.flag("exclude_outside"));
    let mut y = call.graph.cast(x, wide)?;
    for scaling in scalings {
        let (at, last) = (Positions::of(call, scaling, method.coordinates, wide)?, &scaling.from - 1);
        let mut radius = Dim::of(if is_cubic { 2 } else { 1 });
        if smooths {
            // The filter widens by one over the scale, which the sizes bound however they were rounded.
            let least = (&scaling.to * 2 - 1).at_least(&Dim::ONE);
            radius = (&radius * &scaling.from * 2 + &least - 1).floor_div(&least).at_least(&radius);
        }
        let ((index, fraction), offsets) = (at.split(wide), call.graph.iota(&(&radius * 2))? - (&radius - 1));
        let taps = call.graph.eval(index + &offsets)?;
        let mut distance = (offsets.to(wide) - fraction).apply(Unary::Abs);
        if smooths {
            distance = distance * scaling.scale.as_float().at_most(1).to(wide);
        }
        let weights = if is_cubic {
            cubic_weight(&distance, call.float("cubic_coeff_a", -0.75))
        } else {
            (1.0 - distance).at_least(0)
        };
        let mut weights = call.graph.eval(if excludes { taps.within(0, &last).choose(weights, 0) } else { weights })?;
        if smooths || excludes {
            let total = call.graph.reduce(Reduction::Sum, &weights, &[1])?;
            weights = call.graph.eval(weights / total.equals(0).choose(1, &total))?;
        }
        let indices = call.graph.eval(taps.at_least(0).at_most(last))?;
        let blended = call.graph.resample(&y, scaling.axis, &indices, &weights)?;
        y = extrapolate(call, blended, scaling, &at)?;
    }
    if x.dtype().is_float() {
        return call.graph.cast(&y, x.dtype());
    }
    let [lowest, highest] = [Reduction::Max, Reduction::Min].map(|op| op.combiner(x.dtype()).1);
    call.graph.eval(y.apply(Unary::Round).at_least(lowest).at_most(highest).to(x.dtype()))
}
