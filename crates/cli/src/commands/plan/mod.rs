//! `tenstow plan`.

mod decoder;
mod page;
mod summary;

use std::io::Write;

use serde_json::{Value, json};
use tenstow::{Device, DevicePlan, Fallback, Result};
use tenstow_core::{Destination, error, text};
use tenstow_vm::ArenaAllocation;

use self::summary::Summary;
use super::data_sizes;
use crate::arguments::{Job, Plan};
use crate::inputs;
use crate::report::{Report, table};

pub fn run(Plan { job, context, cache, assumed, upper_bound, html }: &Plan) -> Result<Report> {
    let file = html.as_deref().map(Destination::new).transpose()?;
    let devices = job.target.open_devices()?;
    let decoder = context.map(|context| job.target.decoder(context, *cache)?.plan(&devices[0])).transpose()?;
    let bounds: Vec<_> = assumed.iter().map(|(name, bound)| (&name[..], *bound)).collect();
    let (plan, subject) = match decoder.as_ref().zip(*context) {
        Some((decoder, wanted)) => (decoder.memory.clone(), decoder::subject(decoder, wanted)),
        None => plan_run(job, &devices, Some(&bounds[..]).filter(|_| *upper_bound || !bounds.is_empty()))?,
    };

    let summary = |(position, device): (usize, _)| {
        Summary::new(device, devices[position].memory().limit_bytes, decoder.as_ref().filter(|_| position == 0))
    };
    let summaries: Vec<_> = plan.devices.iter().enumerate().map(summary).collect();
    let caveat = data_sizes::caveat(&plan);
    if let Some(file) = file {
        let title = job.target.model.to_string_lossy();
        file.write(|mut file| file.write_all(page::draw(&title, &subject, caveat, &summaries).as_bytes()))?;
    }
    let mut sections: Vec<_> = summaries.iter().map(tables).collect();
    sections
        .extend(caveat.map(|caveat| format!("{caveat}\n{}", data_sizes::advice(&plan, assumed).unwrap_or_default())));
    let mut json = json!({
        "exact": plan.exact,
        "upper_bound": plan.upper_bound,
        "data_sizes": plan.data_sizes.iter().map(data_sizes::entry).collect::<Vec<_>>(),
        "devices": summaries.iter().map(entry).collect::<Vec<_>>(),
    });
    if let Some(decoder) = &decoder {
        sections.insert(0, format!("{subject}\n"));
        decoder::add_keys(decoder, &mut json);
    }
    Ok(Report { text: sections.join("\n"), json })
}

/// The plan of one run, and a list of the inputs that it is for.
fn plan_run(job: &Job, devices: &[Device], bounds: Option<&[(&str, i64)]>) -> Result<(tenstow::Plan, String)> {
    let model = job.target.load(devices)?;
    let arrays = inputs::open(&job.files, &model)?;
    let given = arrays.len() + job.shapes.len();
    let is_decoder = || job.target.decoder(1, None).and_then(|decoder| decoder.plan(&devices[0])).is_ok();
    let plan = inputs::plan(&model, &arrays, &job.shapes, bounds).map_err(|refusal| {
        let advice = format!(
            "{} is a decoder, whose memory depends on how many tokens it holds; in place of shapes, give --context N",
            job.target.model.display()
        );
        match given {
            _ if given >= model.inputs().len() || !is_decoder() => refusal,
            0 => error!(InvalidInput, "{advice}"),
            _ => refusal.with_lines([advice]),
        }
    })?;
    let from_files = arrays.iter().map(|array| (&array.name, &array.shape));
    let shapes = from_files.chain(job.shapes.iter().map(|(name, shape)| (name, shape)));
    Ok((plan, text::list(shapes.map(|(name, shape)| format!("{name} {}", text::shape(shape))))))
}

fn tables(summary: &Summary<'_>) -> String {
    let rows = summary.parts().into_iter().chain(summary.totals());
    let rows = rows.map(|row| [format!("  {}", row.label), text::size(row.bytes), row.note]);
    let mut lines = format!("{}\n{}", summary.headline(), table("<><", rows));
    // What a decoder needs is decided by its context, and nobody chooses its tensors.
    if !summary.largest.is_empty() && summary.decoder.is_none() {
        let row = |allocation: &&ArenaAllocation| {
            let size = text::size(allocation.lifetime.bytes);
            ["".into(), size, allocation.contents(), allocation.operation.clone(), (*allocation.node).into()]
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
