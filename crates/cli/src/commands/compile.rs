//! `tenstow compile`.

use serde_json::json;
use tenstow::Result;
use tenstow_core::{Destination, text};

use crate::arguments::Compile;
use crate::report::Report;

pub fn run(Compile { target, output }: &Compile) -> Result<Report> {
    Destination::new(output)?;
    target.load(&target.open_devices()?)?.save(output)?;

    let bytes = output.metadata().map_or(0, |metadata| metadata.len());
    let text = format!("wrote {} ({})\n", text::printable(&output.to_string_lossy()), text::size(bytes as usize));
    Ok(Report { text, json: json!({"bytes": bytes, "format_version": tenstow_vm::stow::VERSION}) })
}
