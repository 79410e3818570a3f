//! Gather and blend, which look rows up in a table, and the primitives that make a tensor from its shape alone.

use tenstow_core::primitive::{BlendViews, GatherViews, Primitive, RandomStream};
use tenstow_core::{Launch, Layout};

use super::call::KernelCall;
use super::expressions::{bits, compute_type};

/// The call for `Dims`, which writes the launch's sizes, or for `Iota`, which counts from 0.
pub fn sequence(launch: Launch<'_>) -> KernelCall {
    let mut call = KernelCall::new(include_str!("source/sequence.cl"));
    call.buffer("out", 0, "u64", true);
    call.int("offset", launch.output().layout.offset);
    let mut value = String::new();
    for (index, &dim) in launch.dims.iter().enumerate() {
        call.ints([&format!("low{index}"), &format!("high{index}")], [dim, dim >> 32]);
        value += &format!("index == {index} ? (u64)(u32)p.high{index} << 32 | (u32)p.low{index} : ");
    }
    call.define(
        "VALUE(index)",
        format_args!("({value}{})", if *launch.primitive == Primitive::Iota { "(u64)index" } else { "0" }),
    );
    call.items(launch.output().layout.len())
}

pub fn random(stream: &RandomStream, launch: Launch<'_>) -> KernelCall {
    let mut call = KernelCall::new(include_str!("source/random.cl"));
    call.stream = Some(stream.clone());
    call.buffer("out", 0, "float", true);
    call.int("offset", launch.output().layout.offset);
    call.items(launch.output().layout.len())
}

pub fn gather(batch_axes: usize, launch: Launch<'_>) -> KernelCall {
    let GatherViews { mut starts, mut indexed, index_stride, panel_width, mut slice } =
        GatherViews::new(batch_axes, launch);
    let (mut call, element) =
        (KernelCall::new(include_str!("source/gather.cl")), compute_type(bits(launch.output().dtype)));
    let length = slice[0].len();
    call.reports = true;
    call.buffer("table", 0, element, false);
    call.buffer("indices", 1, compute_type(launch.inputs[1].dtype), false);
    call.buffer("out", 2, element, true);
    call.ints(["index_stride", "panel_width", "slice_length"], [index_stride, panel_width.unwrap_or(1), length]);
    // Neighbouring work-items write neighbouring elements.
    Layout::sort_axes(&mut starts);
    call.space("lookups", &mut starts);
    call.space("slice", &mut slice);
    // A table that is not packed has panels of one row.
    if panel_width.is_some() {
        indexed.strides.fill(length as isize);
    }
    follow_axes(&mut call, &indexed);
    call.items(launch.output().layout.len())
}

/// Adds the macro `EACH_AXIS`, which expands the kernel's `FOLLOW` for each axis that indices address.
pub fn follow_axes(call: &mut KernelCall, indexed: &Layout) {
    for axis in 0..indexed.rank() {
        call.int(format_args!("size{axis}"), indexed.shape[axis]);
        call.int(format_args!("stride{axis}"), indexed.strides[axis]);
    }
    let follow = (0..indexed.rank()).map(|axis| format!("FOLLOW({axis}, p.size{axis}, p.stride{axis}) "));
    call.define("EACH_AXIS", follow.collect::<String>());
}

pub fn blend(launch: Launch<'_>) -> KernelCall {
    let BlendViews { mut starts, steps, rows, row_stride, width, taps } = BlendViews::new(launch);
    let mut call = KernelCall::new(include_str!("source/blend.cl"));
    call.buffer("table", 0, "float", false);
    call.buffer("indices", 1, "i32", false);
    call.buffer("weights", 2, "float", false);
    call.buffer("out", 3, "float", true);
    call.ints(["rows", "row_stride", "width", "taps"], [rows, row_stride, width, taps]);
    call.ints(["table_step", "index_step", "weight_step", "out_step"], steps);
    call.space("results", &mut starts);
    call.items(launch.output().layout.len())
}
