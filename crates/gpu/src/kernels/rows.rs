//! Primitives that combine the elements of a row.

use tenstow_core::primitive::{Binary, Normalization, Reduction};
use tenstow_core::{DType, Launch, Layout, Result, ensure};

use super::call::KernelCall;
use super::compiler::WORK_GROUP_SIZE;
use super::expressions::{binary, compute_type, constant};

/// Starts a call with `x`, `out`, and the accumulator's type `Total` with its `COMBINE`. Also returns that type.
fn accumulating(body: &'static str, op: Binary, launch: Launch<'_>) -> (KernelCall, DType) {
    let (mut call, dtype) = (KernelCall::new(body), launch.inputs[0].dtype);
    let accumulator = if dtype.is_float() || dtype == DType::U64 { dtype } else { DType::I64 };
    call.typed_buffer("x", 0, dtype, false);
    call.typed_buffer("out", 1, launch.output().dtype, true);
    call.define("Total", compute_type(accumulator));
    call.define("COMBINE(a, b)", format_args!("((Total)({}))", binary(op, accumulator, "(a)", "(b)")));
    (call, accumulator)
}

pub fn reduce(op: Reduction, axes: usize, launch: Launch<'_>) -> Result<KernelCall> {
    let (input, (combine, start)) = (&launch.inputs[0].layout, op.combiner(launch.inputs[0].dtype));
    let (mut call, accumulator) = accumulating(include_str!("source/reduce.cl"), combine, launch);
    let kept = input.rank() - axes;
    let mut reduced = [Layout { offset: 0, ..input.select_axes(kept..input.rank()) }];
    let mut results = [input.select_axes(0..kept), launch.output().layout.clone()];
    let (count, outputs) = (reduced[0].len(), results[0].len());
    Layout::sort_axes(&mut reduced);
    Layout::sort_axes(&mut results);
    call.space("reduced", &mut reduced);
    call.space("results", &mut results);
    call.int("count", count);
    call.define("START", constant(accumulator, start));

    let is_arg = matches!(op, Reduction::ArgMax | Reduction::ArgMin);
    ensure!(!(is_arg && count == 0), InvalidInput, "an empty axis has no largest or smallest element");
    let result = match op {
        Reduction::Mean => binary(Binary::Div, accumulator, "total", "((Total)max(p.count, 1))"),
        _ => if is_arg { "best" } else { "total" }.into(),
    };
    call.define("RESULT(total, best)", format_args!("({result})"));
    if is_arg {
        call.define("BEATS", if op == Reduction::ArgMax { ">" } else { "<" });
    } else if count >= 4 * WORK_GROUP_SIZE && (reduced[0].strides.last() == Some(&1) || outputs < count) {
        call.define("BY_WORK_GROUP", "");
        return Ok(call.work_groups(outputs));
    }
    Ok(call.items(outputs))
}

/// Adds the space `rows` and `p.length`, and returns the number of rows.
fn by_rows(call: &mut KernelCall, launch: Launch<'_>) -> usize {
    let last = launch.output().layout.rank() - 1;
    let mut starts = [&launch.inputs[0], launch.output()].map(|operand| operand.layout.select_axes(0..last));
    call.space("rows", &mut starts);
    call.int("length", launch.output().layout.shape[last]);
    starts[0].len()
}

pub fn cumulative(op: Reduction, exclusive: bool, launch: Launch<'_>) -> KernelCall {
    let (combine, start) = op.combiner(launch.output().dtype);
    let (mut call, accumulator) = accumulating(include_str!("source/cumulative.cl"), combine, launch);
    call.define("START", constant(accumulator, start));
    let [x_step, out_step] =
        [&launch.inputs[0], launch.output()].map(|operand| operand.layout.strides[operand.layout.rank() - 1]);
    call.ints(["x_step", "out_step", "exclusive"], [x_step, out_step, exclusive.into()]);
    let rows = by_rows(&mut call, launch);
    call.items(rows)
}

/// Completes a `float32` call that gives each row of `x` and `out` to one work-group.
fn work_group_per_row(mut call: KernelCall, launch: Launch<'_>) -> KernelCall {
    call.buffer("x", 0, "float", false);
    call.buffer("out", launch.inputs.len(), "float", true);
    let rows = by_rows(&mut call, launch);
    call.work_groups(rows)
}

pub fn softmax(log: bool, launch: Launch<'_>) -> KernelCall {
    let mut call = KernelCall::new(include_str!("source/softmax.cl"));
    call.int("takes_log", log);
    work_group_per_row(call, launch)
}

pub fn normalize(settings: Normalization, launch: Launch<'_>) -> KernelCall {
    let mut call = KernelCall::new(include_str!("source/normalize.cl"));
    call.ints(["center", "epsilon"], [settings.center.into(), settings.epsilon.to_bits()]);
    let vectors = [("scale", settings.scale), ("shift", settings.shift)].into_iter().filter(|&(_, present)| present);
    for ((name, _), position) in vectors.zip(1..) {
        call.buffer(name, position, "float", false);
        call.int(format_args!("{name}_offset"), launch.inputs[position].layout.offset);
    }
    work_group_per_row(call, launch)
}
