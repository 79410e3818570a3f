//! Operators that sort or filter. How many elements a filter leaves is read when the model runs.

use tenstow_compiler::{Arithmetic, Formula, Tensor};
use tenstow_core::primitive::{Binary, Reduction};
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use crate::lower::node::Node;
use crate::lower::operator::{Operator, many, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("Compress", compress).since(9),
    one("NonMaxSuppression", non_max_suppression).since(10).on_host(),
    one("NonZero", non_zero).since(9),
    many("TopK", top_k),
    many("Unique", |node| unique(node, false).map(|[values, _, inverse, counts]| vec![values, inverse, counts]))
        .microsoft(),
    many("Unique", |node| unique(node, node.int("sorted", 1) != 0).map(Vec::from))
        .since(11)
        .limits("With `axis`, slices of up to 1,024 elements"),
];

/// The most elements in a slice that `Unique` compares. Each element costs one more sort.
const MAX_UNIQUE_SLICE: i64 = 1024;

fn top_k(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    let x = node.input(0)?;
    let count = if node.opset < 10 { Dim::of(node.int("k", -1)) } else { node.dim(1)? };
    let axis = node.axis(-1, x.rank())?;
    let indices = node.graph.sort(&x, axis, &count, node.int("largest", 1) != 0)?;
    Ok(vec![node.graph.gather_elements(&x, &indices, axis)?, indices])
}

/// The coordinates `[rank, count]` of the elements at `positions` in a dense tensor of `shape`.
fn coordinates(node: &mut Node<'_, '_>, positions: &Tensor, shape: &[Dim]) -> Result<Tensor> {
    if shape.is_empty() {
        return node.graph.full(DType::I64, 0, &[Dim::ZERO, positions.shape()[0].clone()]);
    }
    let mut rows = vec![positions.insert_axis(0)];
    for size in shape[1..].iter().rev() {
        let outer = node.graph.eval(&rows[0] / size)?;
        rows[0] = node.graph.eval(&rows[0] - &outer * size)?;
        rows.insert(0, outer);
    }
    node.graph.concat(&rows, 0)
}

fn non_zero(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let positions = node.graph.positions_of_nonzero(&x)?;
    coordinates(node, &positions, x.shape())
}

/// The first input and the attribute `axis`. Without that attribute, the input is flattened and the axis is 0.
fn along_axis_or_flat(node: &mut Node<'_, '_>) -> Result<(Tensor, usize)> {
    let x = node.input(0)?;
    match node.attribute("axis") {
        Some(_) => node.axis(0, x.rank()).map(|axis| (x, axis)),
        None => Ok((node.graph.flatten_from(&x, 0)?, 0)),
    }
}

fn compress(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let ((x, axis), condition) = (along_axis_or_flat(node)?, node.input(1)?);
    ensure!(condition.rank() == 1, InvalidModel, "its condition must have rank 1, not {}", condition.rank());
    let used = condition.narrow(0, &Dim::ZERO, &condition.shape()[0].at_most(&x.shape()[axis]));
    let positions = node.graph.positions_of_nonzero(&used)?;
    node.graph.gather(&x, &positions, axis)
}

/// The permutation that sorts the rows of a matrix lexicographically, by one stable sort for each column from the last
/// to the first.
pub(super) fn row_order(node: &mut Node<'_, '_>, rows: &Tensor) -> Result<Tensor> {
    let [count, width] = rows.shape() else { unreachable!("it is a matrix") };
    let Some(width) = node.graph.fixed_size(width)?.filter(|&width| width <= MAX_UNIQUE_SLICE) else {
        bail!(
            Unsupported,
            "its slices need a size of up to {MAX_UNIQUE_SLICE} that does not depend on data, not {width}"
        );
    };
    let mut order: Option<Tensor> = None;
    for column in (0..width as usize).rev().map(|column| rows.at(1, column)) {
        let keys = order.as_ref().map_or(Ok(column.clone()), |order| node.graph.gather(&column, order, 0))?;
        let refined = node.graph.sort(&keys, 0, count, false)?;
        order = Some(order.map_or(Ok(refined.clone()), |order| node.graph.gather(&order, &refined, 0))?);
    }
    order.map_or_else(|| node.graph.iota(count), Ok)
}

fn unique(node: &mut Node<'_, '_>, is_sorted: bool) -> Result<[Tensor; 4]> {
    let (x, axis) = along_axis_or_flat(node)?;
    let (rows, total) = (node.graph.flatten_from(&x.move_axis(axis, 0), 1)?, &x.shape()[axis]);
    let order = row_order(node, &rows)?;
    let graph = &mut *node.graph;

    let sorted = graph.gather(&rows, &order, 0)?;
    let first = total.at_most(&Dim::ONE);
    let [before, after] = [&Dim::ZERO, &first].map(|start| sorted.narrow(0, start, &(total - &first)));
    let same = graph.eval(after.equals(&before) | !after.equals(&after) & !before.equals(&before))?;
    let differs = graph.reduce(Reduction::Min, &same, &[1]).and_then(|same| graph.eval(!same.remove_axis(1)))?;
    let is_first = graph.full(DType::Bool, 1, &[first]).and_then(|first| graph.concat(&[first, differs], 0))?;
    let seen =
        graph.cast(&is_first, DType::I64).and_then(|ones| graph.cumulative(Reduction::Sum, &ones, 0, false, false))?;
    let (groups, zeros) = (graph.eval(seen - 1)?, graph.full(DType::I64, 0, order.shape())?);
    let mut inverse = graph.scatter_elements([&zeros, &order, &groups], 0, None)?;

    let starts = graph.positions_of_nonzero(&is_first)?;
    let (count, mut firsts) = (&starts.shape()[0], graph.gather(&order, &starts, 0)?);
    if !is_sorted {
        let by_appearance = node.graph.sort(&firsts, 0, count, false)?;
        let new_numbers = node.graph.sort(&by_appearance, 0, count, false)?;
        (firsts, inverse) =
            (node.graph.gather(&firsts, &by_appearance, 0)?, node.graph.gather(&new_numbers, &inverse, 0)?);
    }
    let (zeros, ones) =
        (node.graph.full(DType::I64, 0, starts.shape())?, node.graph.full(DType::I64, 1, inverse.shape())?);
    let counts = node.graph.scatter_elements([&zeros, &inverse, &ones], 0, Some(Binary::Add))?;
    Ok([node.graph.gather(&x, &firsts, axis)?, firsts, inverse, counts])
}

fn non_max_suppression(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [mut boxes, scores] = node.first()?;
    let [batch, _, count] = scores.shape() else {
        bail!(InvalidModel, "its scores must have rank 3, not {}", scores.rank())
    };
    node.graph.require_shape("the boxes", &boxes, &[batch.clone(), count.clone(), Dim::of(4)])?;
    if node.flag("center_point_box") {
        let [centres, sizes] = [0, 2].map(|start| boxes.narrow(2, &Dim::of(start), &Dim::of(2)));
        let corners = [node.graph.eval(&centres - &sizes * 0.5)?, node.graph.eval(centres + sizes * 0.5)?];
        boxes = node.graph.concat(&corners, 2)?;
    }
    let most = match node.optional_scalar(2)? {
        Some(most) => node.graph.read_size(&most)?,
        None => Dim::ZERO,
    };
    let mut thresholds = Vec::new();
    for (input, default) in [(4, f64::NEG_INFINITY), (3, 0.0)] {
        let threshold = node.optional_scalar(input)?.map_or(default.into(), Formula::from);
        thresholds.push(node.graph.eval(threshold.to(DType::F32))?.insert_axis(0));
    }
    let thresholds = node.graph.concat(&thresholds, 0)?;
    let kept = node.graph.suppress_overlaps([&boxes.insert_axis(1), &scores, &thresholds], &most)?;

    let positions = node.graph.eval(kept.above(-1)).and_then(|used| node.graph.positions_of_nonzero(&used))?;
    let lists = coordinates(node, &positions, kept.shape())?.narrow(0, &Dim::ZERO, &Dim::of(2));
    let chosen = node.graph.flatten_from(&kept, 0).and_then(|kept| node.graph.gather(&kept, &positions, 0))?;
    Ok(node.graph.concat(&[lists, chosen.insert_axis(0)], 0)?.permute([1, 0]))
}
