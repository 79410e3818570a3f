//! `tenstow run`: runs a model once, and prints or writes its outputs.

use serde_json::json;
use tenstow::Result;
use tenstow_core::{Destination, Scalar, text};

use super::loaded::Loaded;
use crate::arguments::Run;
use crate::files::npz;
use crate::inputs;
use crate::report::{Report, table};

const SHOWN_VALUES: usize = 10;

pub fn run(arguments: &Run) -> Result<Report> {
    let file = arguments.output.as_deref().map(Destination::new).transpose()?;
    let loaded = Loaded::run_once(&arguments.target, |model| inputs::open(&arguments.files, model))?;

    let (mut rows, mut outputs, mut arrays) = (Vec::new(), Vec::new(), Vec::new());
    for (name, tensor) in loaded.outputs.iter() {
        let (dtype, bytes) = (tensor.dtype(), tensor.read(&loaded.host)?.as_bytes()?);
        arrays.push(npz::Member { name, dtype, shape: tensor.shape(), bytes });
        let elements = bytes.chunks_exact(dtype.size());
        let more = if elements.len() > SHOWN_VALUES { ", ..." } else { "" };
        let values: Vec<_> = elements.take(SHOWN_VALUES).map(|element| Scalar::read(dtype, element)).collect();
        let shown =
            if file.is_some() { String::new() } else { text::list(values.iter().map(|&value| brief(value))) + more };
        rows.push([name.into(), format!("{dtype} {}", text::shape(tensor.shape())), shown]);
        let values =
            values.iter().map(|value| if dtype.is_float() { json!(value.as_f64()) } else { json!(value.as_i128()) });
        outputs.push(json!({"name": name, "dtype": dtype.to_string(), "shape": tensor.shape(), "first_values": values.collect::<Vec<_>>()}));
    }
    if let Some(file) = file {
        file.write(|file| npz::write(file, &arrays))?;
    }
    let mut json = loaded.json();
    json["outputs"] = outputs.into();
    Ok(Report { text: table("<<<", rows) + &loaded.summary(), json })
}

fn brief(value: Scalar) -> String {
    match value {
        Scalar::Float(value) if value == 0.0 || (1e-3..1e5).contains(&value.abs()) => format!("{value:.4}"),
        Scalar::Float(value) => format!("{value:.1e}"),
        Scalar::Int(value) => value.to_string(),
    }
}
