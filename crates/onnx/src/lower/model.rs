//! Lowers a whole model: its inputs, its nodes, its outputs and its metadata.

use tenstow_compiler::Builder;
use tenstow_core::{Metadata, Result, WithContext};

use super::inputs::{self, Sample};
use super::item::Item;
use super::operator::FindOperator;
use super::walk::Walk;
use super::{encoding, support};
use crate::file::proto;
use crate::file::strings::StringTable;
use crate::file::tensors::Origin;
use crate::prepare::inline::inline;
use crate::prepare::old_opsets::upgrade;

/// Lowers the variant of `model` that `sample` asks for to primitives, in `builder`.
pub(crate) fn lower(
    builder: &mut Builder<'_>,
    mut model: proto::Model,
    origin: &mut Origin,
    find_operator: FindOperator,
    sample: &Sample<'_>,
) -> Result<()> {
    let mut graph = model.graph.take().expect("parsing checks for a graph");
    inline(&mut graph, &model.functions)?;
    let opset = support::require_opset(&model, &graph)?;
    upgrade(&mut graph, opset)?;
    let nodes = support::require_operators(&model, &graph, find_operator)?;

    let mut inputs = inputs::add_inputs(builder, &graph, model.ir_version, sample)?;
    origin.strings = StringTable::of(&graph);
    builder.set_strings(encoding::strings(&graph, &origin.strings, &mut inputs));
    let mut walk = Walk::new(origin, find_operator, opset, nodes);
    walk.enter(builder, &graph, inputs, &[])?;
    for (info, item) in graph.output.iter().zip(walk.lower(builder, 0)?) {
        add_output(builder, &walk, info, &item)?;
    }
    describe(builder, &model, &graph);
    Ok(())
}

/// Gives `builder` the inputs and the outputs that `model` declares, with no work between them.
pub(crate) fn outline(builder: &mut Builder<'_>, model: &proto::Model, sample: &Sample<'_>) -> Result<()> {
    let graph = model.graph.as_ref().expect("parsing checks for a graph");
    let mut inputs = inputs::add_inputs(builder, graph, model.ir_version, sample)?;
    builder.set_strings(encoding::strings(graph, &StringTable::of(graph), &mut inputs));
    for info in &graph.output {
        let empty = builder.literal(inputs::declared_type(info)?, &[0], [])?;
        builder.output(&info.name, &empty)?;
    }
    describe(builder, model, graph);
    Ok(())
}

/// Adds what the file says about the model. The ranks of the outputs are among that if an input's is open.
fn describe(builder: &mut Builder<'_>, model: &proto::Model, graph: &proto::Graph) {
    if inputs::required(graph).iter().any(|(_, rank)| rank.is_none()) {
        builder.declare_outputs(|position, dtype| inputs::declaration(&graph.output[position], dtype));
    }
    builder.describe(metadata(model, graph));
}

fn add_output(builder: &mut Builder<'_>, walk: &Walk<'_>, info: &proto::ValueInfo, item: &Item) -> Result<()> {
    let label = format!("output '{}'", info.name);
    builder.set_name(&*label);
    match item {
        Item::Padded { tensor, rank } => builder.output_of_rank(&info.name, tensor, rank),
        _ => encoding::encode(builder, walk, item).and_then(|(tensor, encoding)| {
            builder.output(&info.name, &tensor).map(|()| builder.encode_last_output(encoding))
        }),
    }
    .context(|| label)?;
    let declared = info.r#type.as_ref().and_then(|declared| declared.tensor_type.as_ref()?.shape.as_ref());
    builder.label_last_output(declared.iter().flat_map(|shape| &shape.dim).map(|dim| dim.dim_param.clone()).collect());
    Ok(())
}

fn metadata(model: &proto::Model, graph: &proto::Graph) -> Metadata {
    let (text, mut metadata) = (|bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned(), Metadata::default());
    metadata.producer_name = text(&model.producer_name);
    metadata.producer_version = text(&model.producer_version);
    metadata.domain = text(&model.domain);
    metadata.version = model.model_version;
    metadata.description = text(&model.doc_string);
    metadata.graph_name = text(&graph.name);
    metadata.graph_description = text(&graph.doc_string);
    metadata.properties = model.metadata_props.iter().map(|entry| (text(&entry.key), text(&entry.value))).collect();
    metadata
}
