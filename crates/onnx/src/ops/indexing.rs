//! Operators that pick, cut and join parts of tensors.

use tenstow_compiler::{Arithmetic, Tensor};
use tenstow_core::primitive::Binary;
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::axes::{Axes, either};
use super::{Lowering, Operator, moves, one};
use crate::call::{Call, resolve_axis};

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("Concat", Lowering::Moves(usize::MAX, concat)),
    moves("Gather", gather),
    one("GatherElements", gather_elements).since(11),
    one("GatherND", gather_nd).since(11),
    one("GatherND", gather_nd).microsoft(),
    one("ReverseSequence", reverse_sequence).since(10),
    moves("Slice", slice),
    moves("Split", split),
    one("Trilu", trilu).since(14),
    one("Trilu", trilu).microsoft(),
];

/// A bound of a slice that is this far out lies beyond any axis.
const ENDLESS: i64 = 1 << 60;

fn concat(call: &mut Call<'_, '_>) -> Result<Vec<Tensor>> {
    let parts = call.all()?;
    Ok(vec![call.graph.concat(&parts, call.axis(0, parts[0].rank())?)?])
}

fn gather(call: &mut Call<'_, '_>) -> Result<Vec<Tensor>> {
    let [table, indices] = call.first()?;
    Ok(vec![call.graph.gather(&table, &indices, call.axis(0, table.rank())?)?])
}

fn gather_elements(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let [table, indices] = call.first()?;
    call.graph.gather_elements(&table, &indices, call.axis(0, table.rank())?)
}

fn gather_nd(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let [table, indices] = call.first()?;
    call.graph.gather_tuples(&table, &indices, call.int("batch_dims", 0).clamp(0, 1 << 20) as usize)
}

/// A slice's bound, counted from the start and brought into `low..=high`.
fn slice_bound(index: &Dim, size: &Dim, low: &Dim, high: &Dim) -> Dim {
    let from_start = match index.fixed() {
        Some(index) if index <= -ENDLESS => return low.at_most(high),
        Some(index) if index >= ENDLESS => return high.clone(),
        _ => index + index.less_than(&Dim::ZERO) * size,
    };
    from_start.at_least(low).at_most(high)
}

/// 1 if `end` is the largest integer. ONNX Runtime takes that for "as far as it goes" even when a slice runs backwards,
/// where the standard would leave nothing.
fn is_open(end: &Dim) -> Dim {
    let is = |largest: i64| end.binary(Binary::Equal, &Dim::of(largest), DType::I64).expect("expressions can compare");
    is(i64::MAX).at_least(&is(i32::MAX.into()))
}

/// The bounds that older opsets give as the attribute `name` and newer ones as input `index`.
fn listed_bounds(call: &mut Call<'_, '_>, name: &str, index: usize) -> Result<Option<Vec<Dim>>> {
    match call.ints(name) {
        Some(values) => Ok(Some(values.iter().map(|&value| Dim::of(value).saturated()).collect())),
        None => call.has_input(index).then(|| call.bounds(index)).transpose(),
    }
}

fn slice(call: &mut Call<'_, '_>) -> Result<Vec<Tensor>> {
    let mut x = call.input(0)?;
    let (Some(starts), Some(mut ends)) = (listed_bounds(call, "starts", 1)?, listed_bounds(call, "ends", 2)?) else {
        bail!(InvalidModel, "it needs both starts and ends");
    };
    let axes = Axes::listed(call, 3, x.rank())?.unwrap_or_else(|| Axes::first(starts.len().min(x.rank())));
    let steps = listed_bounds(call, "steps", 4)?.unwrap_or_else(|| vec![Dim::ONE; starts.len()]);
    let agree = [ends.len(), axes.len(), steps.len()] == [starts.len(); 3];
    ensure!(agree, InvalidModel, "it needs one end, axis and step for each start");
    steps.iter().try_for_each(|step| call.graph.require_zero(&step.equals(&Dim::ZERO), "a step is zero", &[]))?;
    if steps.iter().any(|step| !step.is_nonnegative()) && call.has_input(2) {
        for ((end, exact), step) in ends.iter_mut().zip(call.sizes_of(2)?).zip(&steps) {
            *end = either(&is_open(&exact).at_most(&step.less_than(&Dim::ZERO)), &Dim::of(-ENDLESS), end);
        }
    }
    for axis in (0..x.rank()).filter(|&axis| !axes.has(axis).is(0)) {
        let size = &x.shape()[axis];
        let step = axes.pick(axis, &steps, &Dim::ONE).at_least(&Dim::of(-(1 << 40))).at_most(&Dim::of(1 << 40));
        let backwards = step.less_than(&Dim::ZERO);
        let start = slice_bound(&axes.pick(axis, &starts, &Dim::ZERO), size, &Dim::ZERO, &(size - &backwards));
        let end = slice_bound(&axes.pick(axis, &ends, size), size, &-&backwards, &(size - &backwards));
        let (distance, pace) = (either(&backwards, &(&start - &end), &(end.clone() - &start)), step.at_least(&-&step));
        let count = (distance + &pace - 1).floor_div(&pace).at_least(&Dim::ZERO);
        x = match step.fixed() {
            Some(step) => call.graph.slice(&x, axis, &start, &count, step)?,
            None => {
                let picks = call.graph.iota(&count).and_then(|index| call.graph.eval(index * step + start))?;
                call.graph.gather(&x, &picks, axis)?
            }
        };
    }
    Ok(vec![x])
}

fn split(call: &mut Call<'_, '_>) -> Result<Vec<Tensor>> {
    let x = call.input(0)?;
    let (axis, parts) = (call.axis(0, x.rank())?, call.node.output.len().max(1));
    let whole = &x.shape()[axis];
    let sizes = call.listed_dims("split", 1)?.unwrap_or_else(|| {
        let each = whole.ceil_div(parts as i64);
        std::iter::repeat_n(each.clone(), parts - 1).chain([whole - each * (parts as i64 - 1)]).collect()
    });
    call.graph.split(&x, axis, &sizes)
}

fn reverse_sequence(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let [x, lengths] = call.first()?;
    let (batch, time) =
        (resolve_axis(call.int("batch_axis", 1), x.rank())?, resolve_axis(call.int("time_axis", 0), x.rank())?);
    ensure!(batch + time == 1, InvalidModel, "its batch and time must be the first two axes");
    call.graph.require_shape("the lengths", &lengths, &x.shape()[batch..=batch])?;
    let (steps, lengths) = (call.graph.iota(&x.shape()[time])?, lengths.insert_axis(1));
    let sources = call.graph.eval(steps.below(&lengths).choose(lengths - 1 - &steps, &steps))?;
    Ok(call.graph.gather_tuples(&x.move_axis(batch, 0), &sources.insert_axis(2), 1)?.move_axis(0, batch))
}

fn trilu(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let x = call.input(0)?;
    let Some([rows, columns]) = x.shape().last_chunk() else {
        bail!(InvalidModel, "its input must have rank 2 or more")
    };
    let (row, column) = (call.graph.iota(rows)?.insert_axis(1), call.graph.iota(columns)?);
    let own = call.graph.binary(Binary::Sub, &column, &row)?;
    let diagonal = call.optional_scalar(1)?.map_or_else(|| call.graph.scalar(own.dtype(), 0), Ok)?;
    let (low, high) = if call.int("upper", 1) == 0 { (&own, &diagonal) } else { (&diagonal, &own) };
    let (kept, zero) = (call.graph.binary(Binary::LessOrEqual, low, high)?, call.graph.scalar(x.dtype(), 0)?);
    call.graph.select(&kept, &x, &zero)
}
