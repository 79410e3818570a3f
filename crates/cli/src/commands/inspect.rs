//! `tenstow inspect`.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};
use tenstow::{Metadata, Model, Result, TensorInfo};
use tenstow_core::{sys, text};
use tenstow_onnx::OnnxFile;
use tenstow_vm::stow;

use crate::arguments::Inspect;
use crate::report::{Report, signature, table, with_encoding};

/// What a model's file is made of.
struct Origin {
    opsets: BTreeMap<String, i64>,
    /// How often each operator occurs. For a compiled file, these are its primitives.
    operators: BTreeMap<String, usize>,
}

impl Origin {
    fn of(path: &Path, model: &Model) -> Result<Self> {
        let mut operators = BTreeMap::new();
        let mut count = |name: &str| *operators.entry(name.to_owned()).or_default() += 1;
        if stow::is_stow(path) {
            model
                .bytecode()
                .lines()
                .filter_map(|line| line.strip_prefix("launch ")?.split([' ', '+']).next())
                .for_each(count);
            return Ok(Self { opsets: BTreeMap::new(), operators });
        }
        let file = OnnxFile::open(path)?;
        let onnx = file.model();
        onnx.graph.iter().flat_map(|graph| &graph.node).for_each(|node| count(&node.op_type));
        let domain = |name: &str| if name.is_empty() { "ai.onnx" } else { name }.to_owned();
        let opsets = onnx.opset_import.iter().map(|set| (domain(&set.domain), set.version)).collect();
        Ok(Self { opsets, operators })
    }
}

pub fn run(arguments: &Inspect) -> Result<Report> {
    let model = arguments.target.load(&arguments.target.open_devices()?)?;
    let Origin { opsets, operators } = Origin::of(&arguments.target.model_file()?, &model)?;
    let Metadata { producer_name, producer_version, properties, .. } = model.metadata();
    let producer = format!("{producer_name} {producer_version}").trim().to_owned();

    let (inputs, defaults, outputs) = (model.inputs(), model.overridable_initializers(), model.outputs());
    let row = |role: &str, info: &TensorInfo| [role.into(), format!("{}: {}", info.name, signature(info))];
    let mut rows = vec![
        ["producer".into(), producer.clone()],
        ["opsets".into(), text::list(opsets.iter().map(|(domain, version)| format!("{domain} {version}")))],
        ["properties".into(), text::list(properties.keys())],
    ];
    rows.retain(|[_, contents]| !contents.is_empty());
    rows.extend(inputs.iter().map(|info| row("input", info)));
    if !defaults.is_empty() {
        rows.push(["overridable".into(), text::brief_list(defaults.iter().map(|info| &info.name))]);
    }
    rows.extend(outputs.iter().map(|info| row("output", info)));
    rows.push(["operators".into(), text::list(operators.iter().map(|(name, count)| format!("{name} {count}")))]);

    let entries = |infos: &[TensorInfo]| -> Value {
        infos
            .iter()
            .map(|info| {
                with_encoding(
                    json!({"name": info.name, "dtype": info.dtype.to_string(), "shape": info.has_rank.then_some(&info.shape)}),
                    info.encoding.as_ref(),
                )
            })
            .collect()
    };
    let mut json = json!({"producer": producer, "opsets": opsets, "properties": properties, "inputs": entries(&inputs), "overridable_initializers": entries(&defaults), "outputs": entries(&outputs), "operators": operators});
    if arguments.verify {
        // Saving reads every weight, whatever the memory limit.
        model.save(sys::NULL_DEVICE)?;
        rows.push(["verified".into(), "every weight can be read".into()]);
        json["verified"] = true.into();
    }
    let mut text = table("<<", rows);
    if arguments.bytecode {
        let bytecode = model.bytecode();
        text = format!("{text}\n{bytecode}");
        json["bytecode"] = bytecode.into();
    }
    Ok(Report { text, json })
}
