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

pub fn blend(largest: bool, launch: Launch<'_>) -> KernelCall {
    let BlendViews { mut starts, outer, inner, width, steps } = BlendViews::new(launch);
    let mut call = KernelCall::new(include_str!("source/blend.cl"));
    call.buffer("table", 0, compute_type(launch.inputs[0].dtype), false);
    for (name, axis) in outer.map(|axis| ("outer", axis)).into_iter().chain([("inner", inner)]) {
        call.buffer(&format!("{name}_indices"), axis.input, "i32", false);
        call.buffer(&format!("{name}_weights"), axis.input + 1, "float", false);
        let values = [axis.size, axis.stride, axis.taps, axis.steps[0], axis.steps[1]];
        for (field, value) in ["size", "stride", "taps", "index_step", "weight_step"].into_iter().zip(values) {
            call.int(format_args!("{name}_{field}"), value);
        }
    }
    call.buffer("out", launch.inputs.len(), "float", true);
    call.ints(["width", "table_step", "out_step"], [width, steps[0], steps[1]]);
    call.define("TWO_AXES", u8::from(outer.is_some()));
    call.define("LARGEST", u8::from(largest));
    call.space("results", &mut starts);
    call.items(launch.output().layout.len())
}
