//! Scatter: one call copies the table, and a second applies the updates.

use tenstow_core::primitive::{Binary, GatherViews};
use tenstow_core::{DType, Launch, Layout};

use super::call::KernelCall;
use super::expressions::{binary, bits, compute_type, rounded};

/// Starts a call of the scatter kernel that reads the input at `position` as `from`.
fn reading(position: usize, dtype: DType, launch: Launch<'_>) -> KernelCall {
    let mut call = KernelCall::new(include_str!("source/scatter.cl"));
    call.typed_buffer("from", position, dtype, false);
    call.typed_buffer("out", launch.inputs.len(), dtype, true);
    call
}

/// A call that copies the first input to `to`, which is a view of the output, unless it is there already.
pub fn copy_first_input(launch: Launch<'_>, to: Layout) -> KernelCall {
    let (dtype, mut views) = (launch.output().dtype, [to, launch.inputs[0].layout.clone()]);
    let mut copy = reading(0, bits(dtype), launch);
    copy.copies = Some([(0, views[1].offset * dtype.size()), (launch.inputs.len(), views[0].offset * dtype.size())]);
    Layout::sort_axes(&mut views);
    copy.define("COPY", "");
    copy.space("elements", &mut views);
    copy.items(views[0].len())
}

pub fn scatter(batch_axes: usize, combine: Option<Binary>, launch: Launch<'_>) -> Vec<KernelCall> {
    let (output, updates) = (launch.output(), &launch.inputs[2].layout);
    let copy = copy_first_input(launch, output.layout.clone());
    if updates.is_empty() {
        return vec![copy];
    }

    let dtype = if combine.is_some() { output.dtype } else { bits(output.dtype) };
    let GatherViews { mut starts, indexed, index_stride, mut slice, .. } = GatherViews::of_scatter(batch_axes, launch);
    let mut call = reading(2, dtype, launch);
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
