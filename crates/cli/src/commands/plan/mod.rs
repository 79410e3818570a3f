//! `tenstow plan`.

mod page;
mod summary;

use std::io::Write;

use serde_json::{Value, json};
use tenstow::{DevicePlan, Fallback, Result};
use tenstow_core::{Destination, text};
use tenstow_vm::ArenaAllocation;

use self::summary::{INEXACT, Summary, contents};
use crate::arguments::Plan;
use crate::inputs;
use crate::report::{Report, table};

pub fn run(Plan { job, html }: &Plan) -> Result<Report> {
    let file = html.as_deref().map(Destination::new).transpose()?;
    let model = job.target.load(&job.target.open_devices()?)?;
    let arrays = inputs::read(&job.files, &model.inputs())?;
    let from_files = arrays.iter().map(|array| (&array.name[..], &array.shape[..]));
    let shapes: Vec<_> = from_files.chain(job.shapes.iter().map(|(name, shape)| (&name[..], &shape[..]))).collect();
    let plan = inputs::plan(&model, &arrays, &job.shapes)?;

    let devices = plan.devices.iter().enumerate();
    let summaries: Vec<_> =
        devices.map(|(position, device)| Summary::new(device, job.target.limit_of(position))).collect();
    if let Some(file) = file {
        let title = job.target.model.to_string_lossy();
        file.write(|mut file| file.write_all(page::draw(&title, &shapes, plan.exact, &summaries).as_bytes()))?;
    }
    let mut sections: Vec<_> = summaries.iter().map(tables).collect();
    sections.extend((!plan.exact).then(|| format!("{INEXACT}\n")));
    let json = json!({"exact": plan.exact, "devices": summaries.iter().map(entry).collect::<Vec<_>>()});
    Ok(Report { text: sections.join("\n"), json })
}

fn tables(summary: &Summary<'_>) -> String {
    let rows = summary.parts().into_iter().chain(summary.totals());
    let rows = rows.map(|row| [format!("  {}", row.label), text::size(row.bytes), row.note]);
    let mut lines = format!("{}\n{}", summary.headline(), table("<><", rows));
    if !summary.largest.is_empty() {
        let row = |allocation: &&ArenaAllocation| {
            let size = text::size(allocation.lifetime.bytes);
            ["".into(), size, contents(allocation), allocation.operation.clone(), (*allocation.node).into()]
        };
        lines += &format!("\n  {}\n{}", summary.fullest(), table("<><<<", summary.largest.iter().map(row)));
    }
    lines + &table("<<", summary.fallbacks().map(|sentence| [String::new(), sentence]))
}

fn entry(Summary { plan, largest, .. }: &Summary<'_>) -> Value {
    let DevicePlan { name, peak_bytes, weight_bytes, texture_bytes, arena_bytes, arena_floor_bytes, .. } = plan;
    let fallback = |Fallback { node, reason, copied_bytes, .. }: &Fallback| json!({"node": node, "reason": reason, "copied_bytes": copied_bytes});
    let tensor = |ArenaAllocation { node, operation, dtype, shape, lifetime, .. }: &ArenaAllocation| {
        let (dtype, shape) = (dtype.to_string(), shape.as_deref());
        json!({"node": **node, "operation": operation, "dtype": dtype, "shape": shape, "bytes": lifetime.bytes})
    };
    json!({
        "name": name,
        "peak_bytes": peak_bytes,
        "weight_bytes": weight_bytes,
        "streamed_bytes": plan.streamed_bytes,
        "texture_bytes": texture_bytes,
        "arena_bytes": arena_bytes,
        "arena_floor_bytes": arena_floor_bytes,
        "input_bytes": plan.input_bytes,
        "output_bytes": plan.output_bytes,
        "minimum_limit_bytes": plan.minimum_limit_bytes,
        "largest_at_peak": largest.iter().copied().map(tensor).collect::<Vec<_>>(),
        "fallbacks": plan.fallbacks.iter().map(fallback).collect::<Vec<_>>(),
    })
}
