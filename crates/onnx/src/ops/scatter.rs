//! Operators that update parts of a tensor by index.

use tenstow_compiler::{Arithmetic, Builder, Tensor};
use tenstow_core::primitive::Binary;
use tenstow_core::{DType, Result, bail, ensure};

use crate::lower::node::Node;
use crate::lower::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("Scatter", elements).since(9),
    one("ScatterElements", elements).since(11),
    one("ScatterND", |node| reduced(node, |graph, inputs, op| graph.scatter_tuples(inputs, 0, op))).since(11),
    one("TensorScatter", tensor_scatter).since(24),
];

fn elements(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let axis = node.axis(0, node.value(0)?.shape().len())?;
    reduced(node, |graph, inputs, op| graph.scatter_elements(inputs, axis, op))
}

/// Scatters the updates with `scatter`, and combines them as the attribute `reduction` says.
fn reduced(
    node: &mut Node<'_, '_>,
    scatter: impl Fn(&mut Builder<'_>, [&Tensor; 3], Option<Binary>) -> Result<Tensor>,
) -> Result<Tensor> {
    let [table, indices, updates] = node.first()?;
    let (dtype, reduction) = (table.dtype(), node.string("reduction", "none"));
    let op = match (reduction, dtype) {
        ("none", _) => None,
        ("max", _) | ("add", DType::Bool) => Some(Binary::Max),
        ("min", _) | ("mul", DType::Bool) => Some(Binary::Min),
        ("add" | "mean", _) => Some(Binary::Add),
        ("mul", _) => Some(Binary::Mul),
        _ => bail!(InvalidModel, "its reduction is '{reduction}'"),
    };
    let graph = &mut *node.graph;
    if reduction != "mean" {
        return scatter(graph, [&table, &indices, &updates], op);
    }
    let wide = match dtype {
        _ if dtype.is_half() => DType::F32,
        DType::F32 | DType::F64 | DType::U64 => dtype,
        _ => DType::I64,
    };
    let (table, updates) = (graph.cast(&table, wide)?, graph.cast(&updates, wide)?);
    let sums = scatter(graph, [&table, &indices, &updates], op)?;
    let (once, more) = (graph.full(wide, 1, table.shape())?, graph.full(wide, 1, updates.shape())?);
    let counts = scatter(graph, [&once, &indices, &more], op)?;
    let exact = if dtype.is_float() { sums.formula() } else { &sums - sums.combine(Binary::Mod, &counts) };
    graph.eval((exact / counts).to(dtype))
}

/// Lowers `TensorScatter`, which writes new tokens into a KV cache of a fixed size.
fn tensor_scatter(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [kv_cache, update] = node.first()?;
    let axis = node.axis(-2, kv_cache.rank())?;
    ensure!(axis > 0 && update.rank() == kv_cache.rank(), InvalidModel, "it needs a batch axis and inputs of one rank");
    let mut positions = node.graph.iota(&update.shape()[axis])?.along(axis, kv_cache.rank()).formula();
    if let Some(starts) = node.optional(2)? {
        node.graph.require_shape("the write indices", &starts, &kv_cache.shape()[..1])?;
        positions = positions + starts.along(0, kv_cache.rank());
    }
    if node.string("mode", "linear") == "circular" {
        positions = positions.combine(Binary::Mod, &kv_cache.shape()[axis]);
    }
    let positions =
        node.graph.eval(positions).and_then(|positions| node.graph.broadcast_to(&positions, update.shape()))?;
    node.graph.scatter_elements([&kv_cache, &positions, &update], axis, None)
}
