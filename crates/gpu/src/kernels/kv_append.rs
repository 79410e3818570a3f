//! Appending to a KV cache: one call copies the past rows unless they are in place, and a second writes the others.

use tenstow_core::{BadIndex, DType, Launch, Result};

use super::call::KernelCall;
use super::scatter::copy_first_input;

/// The work-items that share a row. There is one for each byte of a scale.
const TEAM: usize = 16;
/// The teams of a head that may have many rows to clear.
const CLEARING_TEAMS: usize = 64;

pub fn kv_append(launch: Launch<'_>) -> Result<Vec<KernelCall>> {
    let (past, new, out) = (&launch.inputs[0].layout, &launch.inputs[1].layout, &launch.output().layout);
    let (dtype, row_axis) = (launch.output().dtype, out.rank() - 2);
    let [before, count, total] = [past, new, out].map(|view| view.shape[row_axis]);
    let mut call = KernelCall::new(include_str!("source/kv_append.cl"));
    call.define("TEAM", TEAM);
    match dtype {
        DType::F16 => call.define("LARGEST", "65504.0f"),
        DType::I8 => {
            call.define("LARGEST", "127.0f");
            call.define("IS_INT8", "");
        }
        _ => {}
    }
    call.buffer("new_rows", 1, "float", false);
    call.typed_buffer("out", launch.inputs.len(), dtype, true);
    call.ints(["before", "count", "total"], [before, count, total]);
    call.ints(["width", "features"], [out, new].map(|view| view.shape[row_axis + 1]));
    call.ints(["out_stride", "new_stride"], [out, new].map(|view| view.strides[row_axis]));
    call.ints(["out_step", "new_step"], [out, new].map(|view| view.strides[row_axis + 1]));

    let mut heads = [out, new, out].map(|view| view.select_axes(0..row_axis));
    let mut parts = total - before;
    if let Some(starts) = launch.inputs.get(2) {
        heads[2] = starts.layout.broadcast_to(&[&heads[0].shape[..], &[1, 1]].concat())?.select_axes(0..row_axis);
        parts = count.max(total.min(CLEARING_TEAMS));
        call.buffer("starts", 2, "i64", false);
        call.int("reported_size", BadIndex::START as usize + (total - count));
        call.reports = true;
    }
    // Narrow rows are too many to have a team each if the work-items are to be counted in 31 bits.
    let parts = parts.min((1 << 26) / heads[0].len()).max(1);
    call.int("parts", parts);
    call.space("heads", &mut heads);
    let copy = (!past.is_empty()).then(|| copy_first_input(launch, out.narrow(row_axis, 0..before)));
    Ok(copy.into_iter().chain([call.items(heads[0].len() * parts * TEAM)]).collect())
}
