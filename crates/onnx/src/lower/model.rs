//! Lowers a whole model: its inputs, its nodes, its outputs and its metadata.

use std::collections::HashSet;

use tenstow_compiler::{Builder, Graph, Tensor};
use tenstow_core::{Backend, Metadata, Result, WithContext, bail};
use tenstow_ir::bytecode::Axis;

use super::item::Item;
use super::operator::FindOperator;
use super::support;
use super::walk::Walk;
use crate::file::proto;
use crate::file::tensors::{Origin, dtype_of};
use crate::prepare::inline::inline;

/// Lowers `model` to a graph of primitives. `evaluator` folds small constants.
pub(crate) fn lower(
    mut model: proto::Model,
    origin: &mut Origin,
    find_operator: FindOperator,
    evaluator: &dyn Backend,
) -> Result<Graph> {
    let mut graph = model.graph.take().expect("parsing checks for a graph");
    inline(&mut graph, &model.functions)?;
    let nodes = support::require_operators(&model, &graph, find_operator)?;
    let opset = support::require_opset(&model, &graph)?;

    let mut builder = Builder::new(evaluator);
    let inputs = add_inputs(&mut builder, &graph)?;
    let mut walk = Walk::new(origin, find_operator, opset, nodes);
    walk.enter(&mut builder, &graph, inputs, &[])?;
    for (info, item) in graph.output.iter().zip(walk.lower(&mut builder, 0)?) {
        add_output(&mut builder, &walk, info, &item)?;
    }
    builder.describe(metadata(&model, &graph));
    Ok(builder.finish())
}

/// Declares the inputs of `graph`, and returns them by name. An input that has an initializer is a weight instead.
fn add_inputs<'m>(builder: &mut Builder<'_>, graph: &'m proto::Graph) -> Result<Vec<(&'m str, Item)>> {
    let (mut inputs, mut seen) = (Vec::new(), HashSet::new());
    let weights = graph.initializer.iter().map(|tensor| &tensor.name[..]);
    let weights: HashSet<_> = weights.chain(graph.sparse_initializer.iter().map(|sparse| sparse.name())).collect();
    for info in graph.input.iter().filter(|info| seen.insert(&info.name)) {
        match weights.contains(&info.name[..]) {
            true => builder.frozen_input(&info.name),
            false => {
                let tensor = add_input(builder, info).context(|| format!("input '{}'", info.name))?;
                inputs.push((&info.name[..], tensor.into()));
            }
        }
    }
    Ok(inputs)
}

fn add_input(builder: &mut Builder<'_>, info: &proto::ValueInfo) -> Result<Tensor> {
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

fn add_output(builder: &mut Builder<'_>, walk: &Walk<'_>, info: &proto::ValueInfo, item: &Item) -> Result<()> {
    let label = format!("output '{}'", info.name);
    builder.set_name(&*label);
    match item {
        Item::Padded { tensor, rank } => builder.output_of_rank(&info.name, tensor, rank),
        _ => walk.tensor(builder, item).and_then(|tensor| builder.output(&info.name, &tensor)),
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
