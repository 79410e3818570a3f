//! `tenstow run`: runs a model once, and prints or writes its outputs.

use serde_json::{Value, json};
use tenstow::{Encoding, Result, TensorInfo};
use tenstow_core::{Destination, Scalar, error, text};

use super::loaded::Loaded;
use crate::arguments::Run;
use crate::files::npz;
use crate::inputs;
use crate::report::{Report, described, table, with_encoding};

const SHOWN_VALUES: usize = 10;

pub fn run(arguments: &Run) -> Result<Report> {
    let file = arguments.output.as_deref().map(Destination::new).transpose()?;
    let loaded = Loaded::run_once(&arguments.target, |model| inputs::open(&arguments.files, model))?;

    let (mut rows, mut outputs, mut arrays) = (Vec::new(), Vec::new(), Vec::new());
    for ((name, tensor), TensorInfo { encoding, .. }) in loaded.outputs.iter().zip(loaded.model.outputs()) {
        let (dtype, bytes) = (tensor.dtype(), tensor.read(&loaded.host)?.as_bytes()?);
        let elements = bytes.chunks_exact(dtype.size()).map(|element| Scalar::read(dtype, element));
        let more = if elements.len() > SHOWN_VALUES { ", ..." } else { "" };
        let string = |position: Scalar| {
            let string = loaded.model.strings().get(position.as_i128() as usize).map(String::as_str);
            string.ok_or_else(|| error!(InvalidModel, "output '{name}' holds {position}, which stands for no string"))
        };
        let strings: Option<Vec<_>> =
            (encoding == Some(Encoding::Strings)).then(|| elements.clone().map(string).collect()).transpose()?;
        let (shown, values): (Vec<_>, Vec<_>) = match &strings {
            Some(strings) => {
                strings.iter().take(SHOWN_VALUES).map(|string| (format!("'{string}'"), json!(string))).unzip()
            }
            None => elements.take(SHOWN_VALUES).map(|value| (brief(value), number(value))).unzip(),
        };
        let shown = if file.is_some() { String::new() } else { text::list(shown) + more };
        rows.push([name.into(), described(dtype, text::shape(tensor.shape()), encoding.as_ref()), shown]);
        let entry = json!({"name": name, "dtype": dtype.to_string(), "shape": tensor.shape(), "first_values": values});
        outputs.push(with_encoding(entry, encoding.as_ref()));
        arrays.push(npz::Member { name, dtype, shape: tensor.shape(), bytes, strings });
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

fn number(value: Scalar) -> Value {
    match value {
        Scalar::Float(value) => json!(value),
        Scalar::Int(value) => json!(value),
    }
}
