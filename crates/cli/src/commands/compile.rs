//! `tenstow compile`.

use serde_json::json;
use tenstow::Result;
use tenstow_core::{Destination, text};

use crate::arguments::Compile;
use crate::report::Report;

pub fn run(Compile { target, output, decoder, cache }: &Compile) -> Result<Report> {
    Destination::new(output)?;
    let devices = target.open_devices()?;
    match decoder {
        // The program is the same for every context.
        true => target.decoder(1, *cache)?.save(&devices[0], output)?,
        false => target.load(&devices)?.save(output)?,
    }

    let bytes = output.metadata().map_or(0, |metadata| metadata.len());
    let text = format!("wrote {} ({})\n", text::printable(&output.to_string_lossy()), text::size(bytes as usize));
    Ok(Report { text, json: json!({"bytes": bytes, "format_version": tenstow_vm::stow::VERSION}) })
}
