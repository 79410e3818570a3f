//! Scatter: one call copies the table, and a second applies the updates.

use tenstow_core::primitive::{Binary, GatherViews};
use tenstow_core::{DType, Launch, Layout};

use super::call::KernelCall;
use super::expressions::{binary, bits, compute_type, rounded};

/// Starts a call of the scatter kernel that reads the input at `position` as `from`.
fn reading(position: usize, dtype: DType) -> KernelCall {
    let mut call = KernelCall::new(include_str!("source/scatter.cl"));
    call.typed_buffer("from", position, dtype, false);
    call.typed_buffer("out", 3, dtype, true);
    call
}

pub fn scatter(batch_axes: usize, combine: Option<Binary>, launch: Launch<'_>) -> Vec<KernelCall> {
    let (output, updates) = (launch.output(), &launch.inputs[2].layout);
    let mut copy = reading(0, bits(output.dtype));
    let mut views = [output.layout.clone(), launch.inputs[0].layout.clone()];
    Layout::sort_axes(&mut views);
    copy.define("COPY", "");
    copy.space("elements", &mut views);
    let copy = copy.items(output.layout.len());
    if updates.is_empty() {
        return vec![copy];
    }

    let dtype = if combine.is_some() { output.dtype } else { bits(output.dtype) };
    let GatherViews { mut starts, indexed, index_stride, mut slice, .. } = GatherViews::of_scatter(batch_axes, launch);
    let mut call = reading(2, dtype);
    let batches: usize = updates.shape[..batch_axes].iter().product();
    let lookups_per_item = combine.map_or(1, |_| starts[0].len() / batches);
    call.reports = true;
    call.buffer("indices", 1, compute_type(launch.inputs[1].dtype), false);
    call.define("Element", compute_type(dtype));
    if let Some(op) = combine {
        call.define("COMBINED", rounded(dtype, binary(op, dtype, "old", "update")));
    }
    call.ints(["index_stride", "slice_length", "lookups_per_item"], [index_stride, slice[0].len(), lookups_per_item]);
    call.space("lookups", &mut starts);
    call.space("slice", &mut slice);
    super::indexing::follow_axes(&mut call, &indexed);
    vec![copy, call.items(updates.len() / lookups_per_item)]
}
