//! Attention, with an online softmax. Long sequences with narrow heads take the tiled kernel, as in flash attention.

use tenstow_core::primitive::{AttentionViews, Masking};
use tenstow_core::{DType, Launch, Layout, Result};

use super::call::KernelCall;
use super::compiler::WORK_GROUP_SIZE;

/// The widest head for which a work-item can hold a query and its result in registers.
const MAX_TILED_HEAD_SIZE: usize = 64;

pub fn attention(
    scale: f32,
    zero_nan_rows: bool,
    softcap: f32,
    masking: &Masking,
    launch: Launch<'_>,
) -> Result<KernelCall> {
    let (out, views) = (&launch.output().layout, AttentionViews::new(masking, launch)?);
    let (AttentionViews { queries, keys, values, .. }, row_axis) = (&views, out.rank() - 2);
    let [length, features, key_count, head_size] =
        [out.shape[row_axis], out.shape[row_axis + 1], keys.shape[row_axis], keys.shape[row_axis + 1]];
    let is_tiled = length >= WORK_GROUP_SIZE / 2 && head_size.max(features) <= MAX_TILED_HEAD_SIZE;
    let mut call = KernelCall::new(if is_tiled {
        include_str!("source/tiled_attention.cl")
    } else {
        include_str!("source/attention.cl")
    });

    call.buffer("queries", 0, "float", false);
    kv_rows(&mut call, "keys", 1, launch);
    kv_rows(&mut call, "values", 2, launch);
    call.buffer("out", launch.inputs.len(), "float", true);
    let optional = [
        ("bias", "float", &views.bias),
        ("flags", "u8", &views.flags),
        ("offsets", "i64", &views.offsets),
        ("lengths", "i64", &views.lengths),
    ];
    let [bias, flags, offsets, lengths] = optional.map(|(name, element, operand)| {
        operand.iter().for_each(|&(position, _)| call.buffer(name, position, element, false));
        operand.as_ref().map_or(out, |(_, view)| view)
    });
    call.ints(["length", "head_size", "key_count", "features"], [length, head_size, key_count, features]);
    call.ints(["key_stride", "value_stride"], [keys, values].map(|view| view.strides[row_axis]));
    call.ints(
        ["query_step", "key_step", "value_step", "out_step", "bias_step", "flags_step"],
        [queries, keys, values, out, bias, flags].map(|view| view.strides[row_axis + 1]),
    );

    let ceiling = masking.ceiling().unwrap_or(f32::INFINITY);
    call.ints(["scale", "softcap", "fill", "ceiling"], [scale, softcap, masking.fill, ceiling].map(f32::to_bits));
    call.ints(["zero_nan_rows", "replaces"], [zero_nan_rows, masking.replaces]);
    let [before, after] = [masking.before, masking.after].map(|bound| bound.map_or(u64::MAX, |bound| bound as u64));
    for (name, value) in [("before", before), ("after", after), ("offset", views.offset.cast_unsigned())] {
        call.int(format_args!("{name}_low"), value as u32);
        call.int(format_args!("{name}_high"), value >> 32);
    }
    if softcap > 0.0 {
        call.define("IS_CAPPED", "");
    }
    call.include(include_str!("source/scoring.cl"));

    let all = [queries, keys, values, out, bias, flags, offsets, lengths];
    let mut starts: [Layout; 8] = all.map(|view| view.select_axes(0..=row_axis));
    for shared_by_queries in [1, 2, 6, 7] {
        let view = &mut starts[shared_by_queries];
        (view.shape[row_axis], view.strides[row_axis]) = (length, 0);
    }
    call.space("queries", &mut starts);
    if is_tiled {
        // Rounding up lets nearby sizes share a kernel.
        for (name, size) in [("KEY_VECTORS", head_size), ("VALUE_VECTORS", features)] {
            call.define(name, size.max(1).div_ceil(16) * 4);
        }
        return Ok(call.work_groups(starts[0].len() / length * length.div_ceil(WORK_GROUP_SIZE)));
    }
    Ok(call.work_groups(starts[0].len() * features.div_ceil(WORK_GROUP_SIZE)))
}

/// Adds the buffer `name`, with `name_lanes(from, step, count)` for features and `name_scale(from, step)` for the scale
/// after them.
fn kv_rows(call: &mut KernelCall, name: &str, position: usize, launch: Launch<'_>) {
    let (element, lanes, scale) = match launch.inputs[position].dtype {
        DType::F16 => ("u16", "load_half_lanes", "1.0f"),
        DType::I8 => ("i8", "load_byte_lanes", "load_scale(from, step)"),
        _ => ("float", "load_lanes", "1.0f"),
    };
    call.buffer(name, position, element, false);
    call.define(format_args!("{name}_lanes"), lanes);
    call.define(format_args!("{name}_scale(from, step)"), scale);
}
