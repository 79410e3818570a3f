//! Operators that sample images at positions that are data: each finds its interpolation taps, and blends whole pixels.

use tenstow_compiler::{Arithmetic, Formula, Overhang, Padding, Tensor, WindowParams};
use tenstow_core::primitive::{Binary, Unary};
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::normalization::per_channel;
use super::resize::cubic_weight;
use super::window::{Sweep, filters, sliding};
use crate::lower::node::Node;
use crate::lower::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("AffineGrid", affine_grid).since(20),
    one("DeformConv", deformable_conv).since(19),
    one("GridSample", grid_sample).since(16),
    one("GridSample", grid_sample).microsoft(),
];

/// The magnitude to which positions are clamped, so that an infinite one still has a fraction.
const FARTHEST: f64 = 1e30;

/// The interpolation taps along one image axis of `size`. Both tensors have the taps along their first axis.
pub(super) struct Taps {
    size: Dim,
    pub coordinates: Tensor,
    pub weights: Tensor,
}

impl Taps {
    /// Finds the `count` taps around the positions `at`: 1 for nearest, 2 for linear and 4 for cubic interpolation.
    /// `wrap` may bring the coordinates inside the axis.
    pub fn around(
        node: &mut Node<'_, '_>,
        at: &Tensor,
        count: i64,
        size: &Dim,
        wrap: impl Fn(Formula) -> Formula,
    ) -> Result<Self> {
        let offsets = node.graph.iota(&Dim::of(count))?.along(0, at.rank() + 1) - (count - 1) / 2;
        let (is_number, offsets) = (at.equals(at), offsets.to(at.dtype()));
        let finite = at.at_least(-FARTHEST).at_most(FARTHEST);
        let base = finite.apply(if count == 1 { Unary::Round } else { Unary::Floor });
        // Far out, neighbouring taps round to one coordinate, so their weights come from the fraction.
        let distance = (&offsets - (finite - &base)).apply(Unary::Abs);
        let weights = match count {
            1 => Formula::from(1).to(at.dtype()),
            2 => 1.0 - distance,
            _ => cubic_weight(&distance, -0.75),
        };
        // A NaN position reads the first element with a NaN weight, so that the result is NaN.
        let (coordinates, weights) = (is_number.choose(wrap(base + offsets), 0), is_number.choose(weights, at));
        let coordinates = node.graph.eval(coordinates)?;
        let weights = node.graph.eval(weights).and_then(|weights| node.graph.expand(&weights, coordinates.shape()))?;
        Ok(Self { size: size.clone(), coordinates, weights })
    }
}

/// The taps of all the spatial axes together. Both tensors have the taps along their last axis.
struct Footprint {
    /// The row-major position of each tap in the image, or -1 outside it.
    positions: Tensor,
    weights: Tensor,
}

/// Combines the taps of each axis into their outer product.
fn combined(node: &mut Node<'_, '_>, axes: &[Taps]) -> Result<Footprint> {
    let (mut position, mut weight, mut inside) = (Formula::from(0), Formula::from(1), Formula::from(1).to(DType::Bool));
    for (axis, Taps { size, coordinates, weights }) in axes.iter().enumerate() {
        let others = (0..axes.len()).filter(|&other| other != axis);
        let [coordinates, weights] =
            [coordinates, weights].map(|taps| others.clone().fold(taps.clone(), |taps, other| taps.insert_axis(other)));
        inside = inside & coordinates.within(0, size - 1);
        (position, weight) = (position * size + coordinates.to(DType::I32), weight * weights);
    }
    let [position, weight] = [inside.choose(position, -1), weight].map(|formula| {
        let all = node.graph.eval(formula)?;
        let (taps, rest) = all.shape().split_at(axes.len());
        Ok(node.graph.reshape(&all, &[&[Dim::product(taps)], rest].concat())?.move_axis(0, rest.len()))
    });
    Ok(Footprint { positions: position?, weights: weight? })
}

/// The type in which positions in `x` are worked out.
pub(super) fn precision(x: &Tensor) -> DType {
    if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 }
}

/// Casts the image `[N, C, S..]` to floats, and flattens it to `[N, S, C]`.
pub(super) fn pixels(node: &mut Node<'_, '_>, x: &Tensor) -> Result<Tensor> {
    let wide = node.graph.cast(x, precision(x))?;
    Ok(node.graph.flatten_from(&wide, 2)?.move_axis(1, 2))
}

fn grid_sample(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [x, grid] = node.first()?;
    ensure!(
        x.rank() > 2 && grid.rank() == x.rank(),
        InvalidModel,
        "it needs an input and a grid of one rank, 3 or more"
    );
    let (count, aligned, padding) = (x.rank() - 2, node.flag("align_corners"), node.string("padding_mode", "zeros"));
    ensure!(matches!(padding, "zeros" | "border" | "reflection"), InvalidModel, "its padding_mode is '{padding}'");
    let taps = match node.string("mode", "linear") {
        "nearest" => 1,
        "linear" | "bilinear" => 2,
        "cubic" | "bicubic" => 4,
        other => bail!(InvalidModel, "its mode is '{other}'"),
    };
    let shape = [&x.shape()[..1], &grid.shape()[1..=count], &[count.into()]].concat();
    node.graph.require_shape("the grid", &grid, &shape)?;
    let points = node.graph.reshape(&grid, &[shape[0].clone(), Dim::product(&shape[1..=count]), count.into()])?;
    let mut axes = Vec::new();
    for (axis, size) in x.shape()[2..].iter().enumerate() {
        let unit = points.at(2, count - 1 - axis).to(precision(&x)) + 1;
        let at = node.graph.eval(if aligned { unit / 2 * (size - 1) } else { (unit * size - 1) / 2 })?;
        let period = ((size - i64::from(aligned)) * 2).at_least(&Dim::ONE);
        axes.push(Taps::around(node, &at, taps, size, |tap| match padding {
            "border" => tap.at_least(0).at_most(size - 1),
            "reflection" => {
                let phase = tap.combine(Binary::Mod, &period);
                phase.at_most(-&phase + (&period - i64::from(!aligned)))
            }
            _ => tap,
        })?);
    }
    let (Footprint { positions, weights }, table) = (combined(node, &axes)?, pixels(node, &x)?);
    let samples = node.graph.blend(&table, &positions, &weights)?;
    let samples = node.graph.reshape(&samples, &[&shape[..=count], &x.shape()[1..2]].concat())?;
    node.graph.cast(&samples.move_axis(count + 1, 1), x.dtype())
}

fn affine_grid(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let theta = node.input(0)?;
    if let Some(count @ 2..=3) = theta.shape().get(1).and_then(Dim::fixed) {
        node.fix_len(1, count as usize + 2)?;
    }
    node.fix_len_by_rank(1, Some)?;
    let shape = node.dims(1)?;
    ensure!(matches!(shape.len(), 4 | 5), InvalidModel, "it needs 4 or 5 sizes, not {}", shape.len());
    let (count, wide) = (shape.len() - 2, precision(&theta));
    ensure!(theta.rank() == 3, InvalidModel, "its matrices must have rank 3, not {}", theta.rank());
    node.graph.require_shape("the matrices", &theta, &[theta.shape()[0].clone(), count.into(), (count + 1).into()])?;
    let column = |index: usize| (0..count).fold(theta.at(2, index), |column, _| column.insert_axis(1)).to(wide);
    let mut grid = column(count);
    for (axis, size) in shape[2..].iter().enumerate() {
        node.graph.require_at_least(size, &Dim::ZERO, "an axis would have size {}, which is less than {}")?;
        let twice = node.graph.iota(size)?.along(1 + axis, count + 2).to(wide) * 2;
        let unit = if node.flag("align_corners") { twice / (size - 1).at_least(&Dim::ONE) } else { (twice + 1) / size };
        grid = grid + (unit - 1) * column(count - 1 - axis);
    }
    node.graph.eval(grid.to(theta.dtype()))
}

/// Lowers `DeformConv` as an im2col. That holds the input once for each tap, so the rows of a kernel go in turn.
fn deformable_conv(node: &mut Node<'_, '_>) -> Result<Tensor> {
    /// This many taps go together, even if they are of several rows.
    const FEW_TAPS: usize = 4;
    /// The most bands of rows, which bounds the number of nodes.
    const MOST_BANDS: usize = 16;
    let (x, weights, offsets) = (node.input(0)?, filters(node, 1)?, node.input(2)?);
    let dtypes = [&x, &weights].map(Tensor::dtype);
    ensure!(
        dtypes[0] == dtypes[1],
        InvalidModel,
        "its inputs must have one type, but are {} and {}",
        dtypes[0],
        dtypes[1]
    );
    let kernel = weights.shape().iter().skip(2).map(|size| Ok(node.graph.fixed_size(size)?.map(|size| size as usize)));
    let Some(kernel) = kernel.collect::<Result<Option<Vec<_>>>>()? else {
        bail!(Unsupported, "the size of its kernel must not depend on data")
    };
    let weights = node.graph.refresh(&weights);
    let (sweeps, groups, count) =
        (Sweep::of(node, &x, &kernel, &sliding(node, &x)?)?, node.int("offset_group", 1), kernel.len());
    ensure!((1..1 << 20).contains(&groups), InvalidModel, "its offset_group is {groups}");
    let (batch, groups, taps) = (&x.shape()[0], Dim::of(groups), Dim::product(&weights.shape()[2..]));
    let spatial: Vec<_> = sweeps.iter().map(|sweep| sweep.windows.clone()).collect();
    // This rearranges `[N, groups * taps * parts, O..]` to `[parts, N, groups, O.., K..]`.
    let for_each_tap = |node: &mut Node<'_, '_>, name: &str, given: &Tensor, parts: usize| -> Result<Tensor> {
        node.graph.require_shape(
            name,
            given,
            &[&[batch.clone(), &groups * &taps * parts as i64], &spatial[..]].concat(),
        )?;
        let shape = [&[batch.clone(), groups.clone()], &weights.shape()[2..], &[parts.into()], &spatial].concat();
        let order = [count + 2, 0, 1].into_iter().chain(count + 3..2 * count + 3).chain(2..count + 2);
        let wide = node.graph.cast(given, precision(&x))?;
        Ok(node.graph.reshape(&wide, &shape)?.permute(order))
    };
    let offsets = for_each_tap(node, "the offsets", &offsets, count)?;
    let mask = node.optional(4)?.map(|mask| for_each_tap(node, "the mask", &mask, 1)).transpose()?;
    let (table, each) = (pixels(node, &x)?, x.shape()[1].floor_div(&groups));
    let table = node.graph.reshape(&table, &[&table.shape()[..2], &[groups, each]].concat())?.move_axis(2, 1);

    let row_taps = kernel[1..].iter().product::<usize>();
    let (step, mut sum) = (kernel[0].div_ceil(MOST_BANDS).max(FEW_TAPS / row_taps), None);
    for first in (0..kernel[0]).step_by(step) {
        let [first, rows] = [first, step.min(kernel[0] - first)].map(Dim::from);
        let mut band = sweeps.clone();
        (band[0].start, band[0].taps) = (&band[0].start + &first * band[0].dilation, rows.clone());
        let of_band = |given: &Tensor| given.narrow(3 + count, &first, &rows);
        let samples = deformed_taps(node, &table, &band, &of_band(&offsets), mask.as_ref().map(of_band))?;
        let filters = node.graph.flatten_from(&weights.narrow(2, &first, &rows), 2)?;
        let filters = node.graph.cast(&filters, samples.dtype())?;
        // The taps of each window lie side by side, so the stride is one window.
        let strides = vec![filters.shape()[2].fixed().expect("the kernel is fixed") as usize];
        let sliding = WindowParams {
            strides,
            dilations: vec![1],
            padding: Padding::Explicit(vec![0; 2]),
            overhang: Overhang::Never,
        };
        let part = node.graph.conv(&samples, &filters, node.int("group", 1).max(0) as usize, &sliding)?;
        sum = Some(sum.map_or(Ok(part.clone()), |sum: Tensor| node.graph.eval(part + sum))?);
    }
    let sum = sum.expect("a kernel has a row");
    let sum = node.graph.reshape(&sum, &[&sum.shape()[..2], &spatial].concat())?;
    let result = node.graph.cast(&sum, x.dtype())?;
    match node.optional(3)? {
        Some(bias) => node.graph.eval(result + per_channel(bias, &x)?),
        None => Ok(result),
    }
}

/// Samples `table` `[N, groups, S, C / groups]` at the taps of `sweeps`, moved by `offsets` and scaled by `mask`, which are
/// `[parts, N, groups, O.., K..]`. The result is `[N, C, O * K]`.
fn deformed_taps(
    node: &mut Node<'_, '_>,
    table: &Tensor,
    sweeps: &[Sweep],
    offsets: &Tensor,
    mask: Option<Tensor>,
) -> Result<Tensor> {
    let mut axes = Vec::new();
    for (axis, (regular, sweep)) in Sweep::coordinates(node, sweeps)?.into_iter().zip(sweeps).enumerate() {
        let at = node.graph.eval(offsets.at(0, axis) + regular.to(offsets.dtype()))?;
        let at = node.graph.flatten_from(&at, 2)?;
        axes.push(Taps::around(node, &at, 2, &sweep.size, |tap| tap)?);
    }
    let Footprint { positions, weights: mut shares } = combined(node, &axes)?;
    if let Some(mask) = mask {
        let mask = node.graph.flatten_from(&mask.at(0, 0), 2)?;
        shares = node.graph.eval(shares * mask.insert_axis(3))?;
    }
    let samples = node.graph.blend(table, &positions, &shares)?.move_axis(1, 2);
    Ok(node.graph.flatten_from(&samples, 2)?.move_axis(2, 1))
}
