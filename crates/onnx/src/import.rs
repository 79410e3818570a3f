//! Turns a model into a graph of primitives.

use std::collections::{BTreeMap, HashSet};

use tenstow_compiler::{Builder, Graph, Tensor};
use tenstow_core::{Backend, Metadata, Result, WithContext, bail, ensure, error};
use tenstow_ir::bytecode::Axis;

use crate::tensors::{Origin, dtype_of};
use crate::walk::{Item, Walk};
use crate::{functions, ops, proto};

/// Older versions broadcast by other rules.
const OLDEST_OPSET: i64 = 7;

pub(crate) fn import(mut model: proto::Model, origin: &mut Origin, evaluator: &dyn Backend) -> Result<Graph> {
    let mut graph = model.graph.take().expect("parsing checks for a graph");
    functions::inline(&mut graph, &model.functions)?;
    let nodes = refuse_unsupported(&model, &graph)?;
    let opset = version_of(&model, "");
    ensure!(
        opset >= OLDEST_OPSET || graph.node.iter().all(|node| canonical(&node.domain) != canonical("")),
        Unsupported,
        "the model uses opset {opset}, but the oldest supported is {OLDEST_OPSET}; convert it with onnx.version_converter"
    );

    let (mut builder, mut inputs, mut seen) = (Builder::new(evaluator), Vec::new(), HashSet::new());
    let weights = graph.initializer.iter().map(|tensor| &tensor.name[..]);
    let weights: HashSet<_> = weights.chain(graph.sparse_initializer.iter().map(|sparse| sparse.name())).collect();
    for info in graph.input.iter().filter(|info| seen.insert(&info.name)) {
        match weights.contains(&info.name[..]) {
            true => builder.frozen_input(&info.name),
            false => {
                let tensor = input(&mut builder, info).context(|| format!("input '{}'", info.name))?;
                inputs.push((&info.name[..], tensor.into()));
            }
        }
    }
    let mut walk = Walk::new(origin, opset, nodes);
    walk.enter(&mut builder, &graph, inputs, &[])?;
    for (info, item) in graph.output.iter().zip(walk.lower(&mut builder, 0)?) {
        let label = format!("output '{}'", info.name);
        builder.set_name(&*label);
        match &item {
            Item::Padded(tensor, rank) => builder.output_of_rank(&info.name, tensor, rank),
            _ => walk.tensor(&mut builder, &item).and_then(|tensor| builder.output(&info.name, &tensor)),
        }
        .context(|| label)?;
        let declared = info.r#type.as_ref().and_then(|declared| declared.tensor_type.as_ref()?.shape.as_ref());
        builder
            .label_last_output(declared.iter().flat_map(|shape| &shape.dim).map(|dim| dim.dim_param.clone()).collect());
    }
    builder.describe(metadata(&model, &graph));
    Ok(builder.finish())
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
    metadata.properties = model.metadata_props.iter().map(|own| (text(&own.key), text(&own.value))).collect();
    metadata
}

fn input(builder: &mut Builder<'_>, info: &proto::ValueInfo) -> Result<Tensor> {
    let Some(declared) = info.r#type.as_ref().and_then(|declared| declared.tensor_type.as_ref()) else {
        bail!(Unsupported, "only tensors are supported, not sequences, maps or optional values");
    };
    let Some(shape) = &declared.shape else { bail!(Unsupported, "the model does not declare its rank") };
    let mut axis = |dim: &proto::Dimension| match dim.dim_value.and_then(|size| size.try_into().ok()) {
        Some(size) => Axis::Fixed(size),
        None => builder.dynamic_axis(&dim.dim_param),
    };
    let axes = shape.dim.iter().map(&mut axis).collect();
    builder.input(&info.name, dtype_of(declared.elem_type.into())?, axes)
}

fn canonical(domain: &str) -> &str {
    if domain.is_empty() { "ai.onnx" } else { domain }
}

fn version_of(model: &proto::Model, domain: &str) -> i64 {
    let mut sets = model.opset_import.iter().chain(model.functions.iter().flat_map(|function| &function.opset_import));
    sets.find(|set| canonical(&set.domain) == canonical(domain)).map_or(0, |set| set.version)
}

/// Lists every unsupported operator at once, so that the user learns the whole distance to a working model. Returns
/// the number of nodes.
fn refuse_unsupported(model: &proto::Model, graph: &proto::Graph) -> Result<usize> {
    let mut unsupported: BTreeMap<(&str, &str), (&proto::Node, usize)> = BTreeMap::new();
    let (mut graphs, mut nodes) = (vec![graph], 0);
    while let Some(graph) = graphs.pop() {
        nodes += graph.node.len();
        for node in &graph.node {
            graphs.extend(node.subgraphs());
            if ops::find(node).is_none() {
                unsupported.entry((canonical(&node.domain), &node.op_type)).or_insert((node, 0)).1 += 1;
            }
        }
    }
    let lines = unsupported.iter().map(|(&(domain, name), &(first, count))| {
        let others = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
        format!("{name} ({domain}, version {}): {}{others}", version_of(model, domain), first.label())
    });
    match unsupported.is_empty() {
        true => Ok(nodes),
        false => Err(error!(Unsupported, "the model uses operators that are not supported:").with_lines(lines)),
    }
}
