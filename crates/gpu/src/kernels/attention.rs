//! Attention, with an online softmax. Long sequences with narrow heads take the tiled kernel, as in flash attention.

use tenstow_core::primitive::AttentionViews;
use tenstow_core::{Launch, Layout, Result};

use super::call::KernelCall;
use super::compiler::WORK_GROUP_SIZE;

/// The widest head for which a work-item can hold a query and its result in registers.
const MAX_TILED_HEAD_SIZE: usize = 64;

pub fn attention(scale: f32, zero_nan_rows: bool, launch: Launch<'_>) -> Result<KernelCall> {
    let out = &launch.output().layout;
    let AttentionViews { queries, keys, values, bias, .. } = AttentionViews::new(&Default::default(), launch)?;
    let (mask, row_axis) = (bias.map(|(_, view)| view), out.rank() - 2);
    let [length, features, key_count, head_size] =
        [out.shape[row_axis], out.shape[row_axis + 1], keys.shape[row_axis], keys.shape[row_axis + 1]];
    let mask = mask.unwrap_or_else(|| out.clone());
    let is_tiled = length >= WORK_GROUP_SIZE / 2 && head_size.max(features) <= MAX_TILED_HEAD_SIZE;
    let mut call = KernelCall::new(if is_tiled {
        include_str!("source/tiled_attention.cl")
    } else {
        include_str!("source/attention.cl")
    });

    for (position, name) in ["queries", "keys", "values", "mask"].into_iter().enumerate().take(launch.inputs.len()) {
        call.buffer(name, position, "float", false);
    }
    call.buffer("out", launch.inputs.len(), "float", true);
    call.ints(["head_size", "key_count", "features"], [head_size, key_count, features]);
    call.ints(["scale", "zero_nan_rows"], [scale.to_bits(), (zero_nan_rows || key_count == 0).into()]);
    call.ints(["key_stride", "value_stride"], [&keys, &values].map(|view| view.strides[row_axis]));
    let views = [&queries, &keys, &values, out, &mask];
    call.ints(
        ["query_step", "key_step", "value_step", "out_step", "mask_step"],
        views.map(|view| view.strides[row_axis + 1]),
    );

    let mut starts: [Layout; 5] = views.map(|view| view.select_axes(0..=row_axis));
    for shared_by_queries in &mut starts[1..3] {
        (shared_by_queries.shape[row_axis], shared_by_queries.strides[row_axis]) = (length, 0);
    }
    call.space("queries", &mut starts);
    if is_tiled {
        call.int("length", length);
        // Rounding up lets nearby sizes share a kernel.
        for (name, size) in [("KEY_VECTORS", head_size), ("VALUE_VECTORS", features)] {
            call.define(name, size.max(1).div_ceil(16) * 4);
        }
        return Ok(call.work_groups(starts[0].len() / length * length.div_ceil(WORK_GROUP_SIZE)));
    }
    Ok(call.work_groups(starts[0].len() * features.div_ceil(WORK_GROUP_SIZE)))
}
