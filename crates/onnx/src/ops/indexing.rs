//! Operators that pick, cut and join parts of tensors.

use tenstow_compiler::{Arithmetic, Formula, Tensor};
use tenstow_core::primitive::Binary;
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::concat::concat;
use super::generators::by_diagonals;
use crate::lower::dynamic_axes::{Axes, either};
use crate::lower::lengths::SlicedAxis;
use crate::lower::node::{Node, resolve_axis};
use crate::lower::operator::{Lowering, Operator, moves, one};
use crate::lower::shape_values::Value;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("Concat", Lowering::Moves { data_inputs: usize::MAX, lower: concat }).limits(
        "An operand that is empty only in some runs may have to match the others if there are over 16, or if its sizes depend on data",
    ),
    moves("DynamicSlice", slice),
    moves("Gather", gather),
    one("GatherElements", gather_elements).since(11),
    one("GatherND", gather_nd).since(11),
    one("GatherND", gather_nd).microsoft(),
    one("ReverseSequence", reverse_sequence).since(10),
    moves("Slice", slice),
    moves("Split", split),
    one("Trilu", trilu).since(14),
    one("Trilu", trilu).microsoft(),
    one("UnfoldTensor", unfold).microsoft(),
];

/// The magnitude from which a bound of a slice lies beyond the end of any axis.
const ENDLESS: i64 = 1 << 60;

fn gather(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    let [table, indices] = node.first()?;
    Ok(vec![node.graph.gather(&table, &indices, node.axis(0, table.rank())?)?])
}

fn gather_elements(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [table, indices] = node.first()?;
    node.graph.gather_elements(&table, &indices, node.axis(0, table.rank())?)
}

fn gather_nd(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [table, indices] = node.first()?;
    node.graph.gather_tuples(&table, &indices, node.int("batch_dims", 0).clamp(0, 1 << 20) as usize)
}

/// Counts the bound `index` from the start of an axis of `size`, and clamps it to `low..=high`.
fn slice_bound(index: &Dim, size: &Dim, low: &Dim, high: &Dim) -> Dim {
    let from_start = match index.fixed() {
        Some(index) if index <= -ENDLESS => return low.at_most(high),
        Some(index) if index >= ENDLESS => return high.clone(),
        _ => index + index.less_than(&Dim::ZERO) * size,
    };
    from_start.at_least(low).at_most(high)
}

/// A size that is 1 if `end` is the largest `int32` or `int64`, and otherwise 0. ONNX Runtime takes that for "as far as
/// it goes" even when a slice runs backwards, where the standard would leave nothing.
fn is_open(end: &Dim) -> Dim {
    let is = |largest: i64| end.binary(Binary::Equal, &Dim::of(largest), DType::I64).expect("expressions can compare");
    is(i64::MAX).at_least(&is(i32::MAX.into()))
}

/// The bounds that older opsets give as the attribute `name` and newer ones as input `index`.
fn listed_bounds(node: &mut Node<'_, '_>, name: &str, index: usize) -> Result<Option<Vec<Dim>>> {
    match node.ints(name) {
        Some(values) => Ok(Some(values.iter().map(|&value| Dim::of(value).saturated()).collect())),
        None => node.has_input(index).then(|| node.bounds(index)).transpose(),
    }
}

/// Gives the starts, ends, axes and steps of a `Slice` of a tensor of `rank` a fixed length.
fn fix_slice_lengths(node: &mut Node<'_, '_>, rank: usize) -> Result<()> {
    let known = |node: &mut Node<'_, '_>| (1..5).find_map(|index| node.fixed_len(index)).or((rank == 1).then_some(1));
    if known(node).is_none() {
        node.fix_len_by_slices(1)?;
    }
    if let Some(len) = known(node) {
        return (1..5).try_for_each(|index| node.fix_len(index, len));
    }
    // Any number of axes may be listed, so the others get bounds that take all of them.
    let Some(starts) = node.optional(1)? else { return Ok(()) };
    let axes = node.optional(3)?.map_or_else(|| node.graph.iota(&Dim::product(starts.shape())), Ok)?;
    let end = if starts.dtype() == DType::I32 { i32::MAX.into() } else { i64::MAX };
    for (index, default) in [(1, 0), (2, end), (4, 1)] {
        if let Some(values) = node.optional(index)? {
            node.inputs[index] = Some(Value::Tensor(node.by_axis(&values, &axes, rank, default)?));
        }
    }
    node.inputs.get_mut(3).map(Option::take);
    Ok(())
}

fn slice(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    let mut x = node.input(0)?;
    fix_slice_lengths(node, x.rank())?;
    let (Some(starts), Some(mut ends)) = (listed_bounds(node, "starts", 1)?, listed_bounds(node, "ends", 2)?) else {
        bail!(InvalidModel, "it needs both starts and ends");
    };
    let axes = Axes::listed(node, 3, x.rank())?.unwrap_or_else(|| Axes::first(starts.len().min(x.rank())));
    let steps = listed_bounds(node, "steps", 4)?.unwrap_or_else(|| vec![Dim::ONE; starts.len()]);
    let agree = [ends.len(), axes.len(), steps.len()] == [starts.len(); 3];
    ensure!(agree, InvalidModel, "it needs one end, axis and step for each start");
    steps.iter().try_for_each(|step| node.graph.require_zero(&step.equals(&Dim::ZERO), "a step is zero", &[]))?;
    if steps.iter().any(|step| !step.is_nonnegative()) && node.has_input(2) {
        for ((end, exact), step) in ends.iter_mut().zip(node.sizes_of(2)?).zip(&steps) {
            *end = either(&is_open(&exact).at_most(&step.less_than(&Dim::ZERO)), &Dim::of(-ENDLESS), end);
        }
    }
    for axis in (0..x.rank()).filter(|&axis| !axes.has(axis).is(0)) {
        let size = &x.shape()[axis];
        let step = axes.pick(axis, &steps, &Dim::ONE).at_least(&Dim::of(-(1 << 40))).at_most(&Dim::of(1 << 40));
        let backwards = step.less_than(&Dim::ZERO);
        let given = [axes.pick(axis, &starts, &Dim::ZERO), axes.pick(axis, &ends, size)];
        let start = slice_bound(&given[0], size, &Dim::ZERO, &(size - &backwards));
        let end = slice_bound(&given[1], size, &-&backwards, &(size - &backwards));
        let (distance, pace) = (either(&backwards, &(&start - &end), &(end.clone() - &start)), step.at_least(&-&step));
        let count = (distance + &pace - 1).floor_div(&pace).at_least(&Dim::ZERO);
        if let (None, Some(step), [start, end]) = (count.fixed(), step.fixed(), given) {
            node.sizes.slices.push(SlicedAxis { size: size.clone(), start, end, step, count: count.clone() });
        }
        x = match step.fixed() {
            Some(step) => node.graph.slice(&x, axis, &start, &count, step)?,
            None => {
                let picks = node.graph.iota(&count).and_then(|index| node.graph.eval(index * step + start))?;
                node.graph.gather(&x, &picks, axis)?
            }
        };
    }
    Ok(vec![x])
}

fn split(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    let x = node.input(0)?;
    let (axis, parts) = (node.axis(0, x.rank())?, node.proto.output.len().max(1));
    let whole = &x.shape()[axis];
    node.fix_len(1, parts)?;
    let sizes = node.listed_dims("split", 1)?.filter(|sizes| !sizes.is_empty()).unwrap_or_else(|| {
        let each = whole.ceil_div(parts as i64);
        std::iter::repeat_n(each.clone(), parts - 1).chain([whole - each * (parts as i64 - 1)]).collect()
    });
    node.graph.split(&x, axis, &sizes)
}

/// PyTorch's `unfold`: a view of the windows along one axis, whose taps are a new last axis.
fn unfold(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let (x, size, step) = (node.input(0)?, node.int("size", 0), node.int("step", 1));
    let is_valid = [size, step].iter().all(|number| (1..1 << 40).contains(number));
    ensure!(is_valid, InvalidModel, "it cannot take windows of size {size} that are {step} apart");
    let (axis, [size, step]) = (resolve_axis(node.int("dim", -1), x.rank())?, [size, step].map(Dim::of));
    node.graph.require_at_least(&x.shape()[axis], &size, "an axis of size {} is too short: the window needs {}")?;
    let count = (&x.shape()[axis] - &size).floor_div(&step) + 1;
    Ok(x.windows(axis, &count, &step, &size, &Dim::ONE).move_axis(axis + 1, x.rank()))
}

fn reverse_sequence(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [x, lengths] = node.first()?;
    let (batch, time) =
        (resolve_axis(node.int("batch_axis", 1), x.rank())?, resolve_axis(node.int("time_axis", 0), x.rank())?);
    ensure!(batch + time == 1, InvalidModel, "its batch and time must be the first two axes");
    node.graph.require_shape("the lengths", &lengths, &x.shape()[batch..=batch])?;
    let (steps, lengths) = (node.graph.iota(&x.shape()[time])?, lengths.insert_axis(1));
    let sources = node.graph.eval(steps.below(&lengths).choose(lengths - 1 - &steps, &steps))?;
    Ok(node.graph.gather_tuples(&x.move_axis(batch, 0), &sources.insert_axis(2), 1)?.move_axis(0, batch))
}

fn trilu(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let Some([rows, columns]) = x.shape().last_chunk() else {
        bail!(InvalidModel, "its input must have rank 2 or more")
    };
    let diagonal = node.optional_scalar(1)?.map_or_else(|| node.graph.scalar(DType::I64, 0), Ok)?;
    let is_upper = node.int("upper", 1) != 0;
    let is_kept = |offset: Formula| match is_upper {
        true => diagonal.combine(Binary::LessOrEqual, offset),
        false => offset.combine(Binary::LessOrEqual, &diagonal),
    };
    // Attention's masks start as constants, and are recognised by their comparison of positions. For others a copy is
    // faster.
    let kept = if node.graph.is_data(&x) {
        by_diagonals(node, [rows, columns], is_kept)?
    } else {
        let offsets = node.graph.iota(rows).and_then(|row| Ok(node.graph.iota(columns)? - row.insert_axis(1)))?;
        node.graph.eval(is_kept(offsets))?
    };
    let zero = node.graph.scalar(x.dtype(), 0)?;
    node.graph.select(&kept, &x, &zero)
}
