//! A model's inputs, as one variant of it takes them.

use std::collections::HashSet;

use tenstow_compiler::{Builder, Tensor};
use tenstow_core::{DType, Result, WithContext, bail};
use tenstow_ir::bytecode::{Axis, Declaration};

use super::item::Item;
use crate::file::proto;
use crate::file::strings::STRING;
use crate::file::tensors::dtype_of;

/// The names and shapes of the inputs of a call, for which a variant is made. It is empty for the default variant.
pub type Sample<'a> = [(&'a str, &'a [usize])];

/// Before this version of ONNX's format every initializer had to be listed as an input, so none is meant to be overridden.
const FIRST_IR_WITH_DEFAULTS: i64 = 4;

fn tensor_type(info: &proto::ValueInfo) -> Option<&proto::TensorType> {
    info.r#type.as_ref()?.tensor_type.as_ref()
}

pub(super) fn holds_strings(info: &proto::ValueInfo) -> bool {
    tensor_type(info).is_some_and(|declared| declared.elem_type == STRING)
}

/// The type that the file declares for a tensor.
pub(super) fn declared_type(info: &proto::ValueInfo) -> Result<DType> {
    let Some(declared) = tensor_type(info) else {
        bail!(Unsupported, "only tensors are supported, not sequences, maps or optional values");
    };
    dtype_of(declared.elem_type.into())
}

/// What the file says of a tensor whose type is `dtype`.
pub(super) fn declaration(info: &proto::ValueInfo, dtype: DType) -> Declaration {
    let axes = tensor_type(info).and_then(|declared| declared.shape.as_ref()).map(|shape| &shape.dim);
    let size = |axis: &proto::Dimension| axis.dim_value?.try_into().ok();
    Declaration {
        name: info.name.clone(),
        dtype,
        shape: axes.map(|axes| axes.iter().map(size).collect()),
        labels: axes.into_iter().flatten().map(|axis| axis.dim_param.clone()).collect(),
        has_default: false,
    }
}

/// The inputs that `graph` lists, once each, with whether they have an initializer.
fn listed(graph: &proto::Graph) -> impl Iterator<Item = (&proto::ValueInfo, bool)> {
    let weights = graph.initializer.iter().map(|tensor| &tensor.name[..]);
    let weights: HashSet<_> = weights.chain(graph.sparse_initializer.iter().map(|sparse| sparse.name())).collect();
    let mut seen = HashSet::new();
    let inputs = graph.input.iter().filter(move |info| seen.insert(&info.name));
    inputs.map(move |info| (info, weights.contains(&info.name[..])))
}

/// The name of each input that every run must give, with its rank if the file declares one.
pub(crate) fn required(graph: &proto::Graph) -> Vec<(String, Option<usize>)> {
    let rank = |info| Some(tensor_type(info)?.shape.as_ref()?.dim.len());
    listed(graph).filter(|(_, has_default)| !has_default).map(|(info, _)| (info.name.clone(), rank(info))).collect()
}

/// Adds the inputs of `graph`, and returns them by name. One that has an initializer stays a weight, unless `sample` has it.
pub(super) fn add_inputs<'m>(
    builder: &mut Builder<'_>,
    graph: &'m proto::Graph,
    ir_version: i64,
    sample: &Sample<'_>,
) -> Result<Vec<(&'m str, Item)>> {
    let mut inputs = Vec::new();
    for (info, has_default) in listed(graph) {
        let dtype = if holds_strings(info) && !has_default { Ok(DType::I64) } else { declared_type(info) };
        let name = &info.name[..];
        if has_default && (ir_version < FIRST_IR_WITH_DEFAULTS || dtype.is_err()) {
            builder.frozen_input(name);
            continue;
        }
        let declared = Declaration { has_default, ..declaration(info, dtype.context(|| format!("input '{name}'"))?) };
        let shape = sample.iter().find(|(given, _)| *given == name).map(|&(_, shape)| shape);
        if shape.is_some() || !has_default {
            inputs.push((name, add_input(builder, &declared, shape).context(|| format!("input '{name}'"))?.into()));
        }
        if has_default || declared.shape.is_none() {
            builder.declare_input(declared);
        }
    }
    Ok(inputs)
}

fn add_input(builder: &mut Builder<'_>, declared: &Declaration, sample: Option<&[usize]>) -> Result<Tensor> {
    let axes: Vec<_> = match (&declared.shape, sample) {
        (Some(shape), _) => {
            let axis =
                |(size, label): (&Option<_>, &String)| size.map_or_else(|| builder.dynamic_axis(label), Axis::Fixed);
            shape.iter().zip(&declared.labels).map(axis).collect()
        }
        (None, Some(shape)) => shape.iter().map(|_| builder.dynamic_axis("")).collect(),
        (None, None) => bail!(InvalidInput, "the model does not declare its rank, so its shape must be given"),
    };
    builder.set_sample(&axes, sample.unwrap_or_default());
    builder.input(&declared.name, declared.dtype, axes)
}
