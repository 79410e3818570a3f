//! Primitives that combine the elements of a row.

use tenstow_core::primitive::{Binary, Normalization, Reduction};
use tenstow_core::{DType, Launch};

use super::call::KernelCall;
use super::expressions::{binary, compute_type, constant};
use super::target::{LARGEST_WORK_GROUP, Target};

/// Starts a call with `x`, `out`, and the accumulator's type `Total` with its `COMBINE`. Also returns that type.
pub fn accumulating(body: &'static str, op: Binary, launch: Launch<'_>) -> (KernelCall, DType) {
    let (mut call, dtype) = (KernelCall::new(body), launch.inputs[0].dtype);
    let accumulator = if dtype.is_float() || dtype == DType::U64 { dtype } else { DType::I64 };
    call.typed_buffer("x", 0, dtype, false);
    call.typed_buffer("out", 1, launch.output().dtype, true);
    call.define("Total", compute_type(accumulator));
    call.define("COMBINE(a, b)", format_args!("((Total)({}))", binary(op, accumulator, "(a)", "(b)")));
    (call, accumulator)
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
fn work_group_per_row(target: Target, mut call: KernelCall, launch: Launch<'_>) -> KernelCall {
    call.buffer("x", 0, "float", false);
    call.buffer("out", launch.inputs.len(), "float", true);
    let rows = by_rows(&mut call, launch);
    // Few sizes make few variants. Many rows fill the device with small work-groups, which wait less at barriers.
    let length = launch.output().layout.len() / rows;
    let is_long = target.is_discrete() && length >= if rows > 8 * target.units { 2048 } else { 256 };
    call.work_groups(rows, if is_long { LARGEST_WORK_GROUP } else { 64 })
}

pub fn softmax(target: Target, log: bool, launch: Launch<'_>) -> KernelCall {
    let mut call = KernelCall::new(include_str!("source/softmax.cl"));
    call.int("takes_log", log);
    work_group_per_row(target, call, launch)
}

pub fn normalize(target: Target, settings: Normalization, launch: Launch<'_>) -> KernelCall {
    let mut call = KernelCall::new(include_str!("source/normalize.cl"));
    call.define("CENTERS", u8::from(settings.center));
    call.int("epsilon", settings.epsilon.to_bits());
    let vectors = [("scale", settings.scale), ("shift", settings.shift)].into_iter().filter(|&(_, present)| present);
    for ((name, _), position) in vectors.zip(1..) {
        call.buffer(name, position, "float", false);
        call.int(format_args!("{name}_offset"), launch.inputs[position].layout.offset);
    }
    work_group_per_row(target, call, launch)
}
