//! `tenstow compile`.

use serde_json::json;
use tenstow::Result;
use tenstow_core::{Destination, text};

use crate::arguments::Compile;
use crate::report::Report;

pub fn run(Compile { target, output, shapes, decoder, cache }: &Compile) -> Result<Report> {
    Destination::new(output)?;
    let devices = target.open_devices()?;
    match decoder {
        // The program is the same for every context.
        true => target.decoder(1, *cache)?.save(&devices[0], output)?,
        false => {
            let model = target.load(&devices)?;
            calls(shapes).iter().try_for_each(|call| model.compile_for(call))?;
            model.save(output)?;
        }
    }

    let bytes = output.metadata().map_or(0, |metadata| metadata.len());
    let text = format!("wrote {} ({})\n", text::printable(&output.to_string_lossy()), text::size(bytes as usize));
    Ok(Report { text, json: json!({"bytes": bytes, "format_version": tenstow_vm::stow::VERSION}) })
}

/// Splits `shapes` into calls, before each name that the present call has already.
fn calls(shapes: &[(String, Vec<usize>)]) -> Vec<Vec<(&str, &[usize])>> {
    let mut calls: Vec<Vec<(&str, &[usize])>> = Vec::new();
    for (name, shape) in shapes {
        match calls.last_mut().filter(|call| call.iter().all(|(given, _)| given != name)) {
            Some(call) => call.push((name, shape)),
            None => calls.push(vec![(name, shape)]),
        }
    }
    calls
}
