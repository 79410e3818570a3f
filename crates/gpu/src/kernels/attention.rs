//! Flash attention, for any head size. When the queries are too few to fill the device, the keys are split too.

use tenstow_core::primitive::{AttentionViews, Masking, Primitive};
use tenstow_core::{DType, Launch, Layout, Result};

use super::call::{KernelCall, has_aligned_rows};
use super::target::Target;

/// How a work-group is dealt its queries and keys, in the terms of `attention.cl`.
#[derive(Clone, Copy)]
struct Tile {
    work_group_size: usize,
    team: usize,
    item_rows: usize,
    item_keys: usize,
    /// The most chunks of features that a work-item keeps in registers. Wider heads take several work-groups.
    most_chunks: usize,
}

const MOBILE: Tile = Tile { work_group_size: 64, team: 8, item_rows: 1, item_keys: 2, most_chunks: 2 };
const FOR_MANY: Tile = Tile { work_group_size: 128, team: 8, item_rows: 4, item_keys: 8, most_chunks: 4 };
const FOR_SOME: Tile = Tile { item_rows: 1, ..FOR_MANY };
const FOR_DECODING: Tile = Tile { work_group_size: 128, team: 16, item_rows: 1, item_keys: 2, most_chunks: 4 };

/// The floats before the features in a part of a split result: the largest score, the sum, and padding.
const PART_HEADER: usize = 4;

impl Tile {
    fn rows(self) -> usize {
        self.work_group_size / self.team * self.item_rows
    }
}

pub fn attention(target: Target, launch: Launch<'_>) -> Result<Vec<KernelCall>> {
    let Primitive::Attention { masking, .. } = launch.primitive else { unreachable!("the launch is attention") };
    let (out, views) = (&launch.output().layout, AttentionViews::new(masking, launch)?);
    let (AttentionViews { queries, keys, values, .. }, row_axis) = (&views, out.rank() - 2);
    let (features, key_count) = (out.shape[row_axis + 1], keys.shape[row_axis]);
    let [bias, flags, offsets, lengths] = [&views.bias, &views.flags, &views.offsets, &views.lengths]
        .map(|operand| operand.as_ref().map(|(_, view)| view));

    // Heads that share their keys, values and band are more rows of one head, side by side at each position.
    let shared = [Some(keys), Some(values), offsets, lengths];
    let is_shared = |&axis: &usize| shared.iter().flatten().all(|view| view.strides[axis] == 0);
    let (group_axes, head_axes): (Vec<_>, Vec<_>) = (0..row_axis).partition(is_shared);
    let by_row = [queries, out, bias.unwrap_or(out), flags.unwrap_or(out)];
    let row_axes = || [row_axis].into_iter().chain(group_axes.iter().copied());
    let row_starts = by_row.map(|view| Layout { offset: 0, ..view.select_axes(row_axes()) });
    let by_head = by_row.into_iter().chain(shared.map(|view| view.unwrap_or(out)));
    let head_starts: Vec<_> = by_head.map(|view| view.select_axes(head_axes.iter().copied())).collect();
    let (heads, rows) = (head_starts[0].len(), row_starts[0].len());

    let tile = match rows {
        _ if !target.is_discrete() => MOBILE,
        ..=4 => Tile { work_group_size: 64, ..FOR_DECODING },
        5..=8 => FOR_DECODING,
        48.. if heads * rows.div_ceil(FOR_MANY.rows()) >= target.units => FOR_MANY,
        _ => FOR_SOME,
    };
    let chunks = features.div_ceil(4 * tile.team).min(tile.most_chunks);
    let groups = heads * rows.div_ceil(tile.rows()) * features.div_ceil(4 * tile.team * chunks);
    let key_tiles = key_count.div_ceil(tile.team * tile.item_keys);
    // A power of two changes seldom as a KV cache grows, and so does the scratch.
    let wanted = if 2 * groups < target.units || key_tiles > 8 { 3 * target.units / groups } else { 1 };
    let splits = key_tiles.next_power_of_two().min(1 << wanted.clamp(1, 64).ilog2());

    let start = |body| {
        let mut call = KernelCall::new(body);
        scoring(&mut call, &views, launch);
        call.space("heads", &mut head_starts.clone());
        call.space("rows", &mut row_starts.clone());
        call.ints(["rows", "splits"], [rows, splits]);
        if splits > 1 {
            let size = PART_HEADER + features.next_multiple_of(4);
            call.scratch("parts", "float", size_of::<f32>() * splits * heads * rows * size);
            call.int("part_size", size);
            call.define("PART_HEADER", PART_HEADER);
            call.define("PART(split, row)", "(((row) * p.splits + (split)) * p.part_size)");
        }
        call
    };
    let mut call = start(include_str!("source/attention.cl"));
    for (position, (name, view)) in [("queries", queries), ("keys", keys), ("values", values)].into_iter().enumerate() {
        quads(&mut call, name, position, view, launch.inputs[position].dtype);
    }
    call.divisor("group", rows / out.shape[row_axis]);
    call.defines(["TEAM", "ITEM_ROWS", "ITEM_KEYS", "CHUNKS"], [tile.team, tile.item_rows, tile.item_keys, chunks]);
    call.define("PARTS", if heeds_hidden_keys(masking) { 3 } else { 1 });
    let merge = (splits > 1).then(|| start(include_str!("source/attention_merge.cl")).items(out.len()));
    Ok([call.tiles(groups * splits, tile.work_group_size)].into_iter().chain(merge).collect())
}

/// Whether a key outside the band could have any weight.
fn heeds_hidden_keys(masking: &Masking) -> bool {
    masking.before.or(masking.after).is_some() && masking.ceiling() != Some(f32::NEG_INFINITY)
}

/// Adds the output, the operands of the masking, and `scoring.cl` with the fields that it reads.
fn scoring(call: &mut KernelCall, views: &AttentionViews, launch: Launch<'_>) {
    let &Primitive::Attention { scale, zero_nan_rows, softcap, masking, .. } = launch.primitive else {
        unreachable!("the launch is attention")
    };
    let (out, last) = (&launch.output().layout, launch.output().layout.rank() - 1);
    call.buffer("out", launch.inputs.len(), "float", true);
    call.int("out_step", out.strides[last]);
    let optional = [
        ("bias", "float", &views.bias),
        ("flags", "u8", &views.flags),
        ("offsets", "i64", &views.offsets),
        ("lengths", "i64", &views.lengths),
    ];
    for (name, element, operand) in optional {
        if let Some((position, view)) = operand {
            call.buffer(name, *position, element, false);
            call.int(format_args!("{name}_step"), view.strides[last]);
        }
    }
    call.ints(["length", "features"], [out.shape[last - 1], out.shape[last]]);
    call.ints(["key_count", "head_size"], [views.keys.shape[last - 1], views.keys.shape[last]]);

    let ceiling = masking.ceiling().unwrap_or(f32::INFINITY);
    call.ints(["scale", "softcap", "fill", "ceiling"], [scale, softcap, masking.fill, ceiling].map(f32::to_bits));
    call.ints(["zero_nan_rows", "replaces"], [zero_nan_rows, masking.replaces]);
    let [before, after] = [masking.before, masking.after].map(|bound| bound.map_or(u64::MAX, |bound| bound as u64));
    for (name, value) in [("before", before), ("after", after), ("offset", views.offset.cast_unsigned())] {
        call.int(format_args!("{name}_low"), value as u32);
        call.int(format_args!("{name}_high"), value >> 32);
    }
    call.define("HAS_BAND", u8::from(masking.before.or(masking.after).is_some()));
    if softcap > 0.0 {
        call.define("IS_CAPPED", "");
    }
    call.include(include_str!("source/scoring.cl"));
}

/// Adds the buffer `name`, with `name_quad(row, feature, size)`: four features as floats, of a row that has `size`.
fn quads(call: &mut KernelCall, name: &str, position: usize, view: &Layout, dtype: DType) {
    let (element, function) = match dtype {
        DType::F16 => ("u16", "half_quad"),
        DType::I8 => ("i8", "byte_quad"),
        _ => ("float", "float_quad"),
    };
    let last = view.rank() - 1;
    call.buffer(name, position, element, false);
    call.wide(name, position, has_aligned_rows(view, 4));
    call.ints([&format!("{name}_stride"), &format!("{name}_step")], [view.strides[last - 1], view.strides[last]]);
    let arguments = format!("{name} + (row), feature, size, p.{name}_step, {name}_IS_WIDE");
    call.define(format_args!("{name}_quad(row, feature, size)"), format_args!("{function}({arguments})"));
}
