//! Dequant fusion: has products and look-ups read half-float and quantised tensors as they are stored, instead of a
//! `float32` copy.

use tenstow_core::DType;
use tenstow_core::primitive::{Binary, BlockQuant, Epilogue, IntegerGemm, Primitive};
use tenstow_ir::dim::Dim;

use super::patterns::{Matcher, Simple, cast_of, rewrite_nodes};
use crate::analysis::uses::Uses;
use crate::builder::dequantization;
use crate::graph::{Buffer, Graph, Node, Tensor};

pub(super) fn run(graph: &mut Graph) {
    rewrite_nodes(graph, |matcher, node| match (&node.primitive, node.output.dtype) {
        (Primitive::MatMul(_) | Primitive::Conv(..), DType::F32) if node.inputs.len() == 2 => {
            half_weights(matcher, node).or_else(|| quantized_weights(matcher, node))
        }
        _ => scaled_sums(matcher, node),
    });
    widen_after_gathering(graph);
}

/// The cast or dequantisation that makes `tensor`, perhaps by way of a copy, and its inputs as they line up with it.
fn widening<'a>(matcher: Matcher<'a>, tensor: &Tensor) -> Option<(&'a Node, Vec<Tensor>)> {
    let node = matcher.writer_or_constant(tensor)?;
    let mut inputs = node.inputs.iter().map(|input| matcher.carry(input, &node.output, tensor));
    match &node.primitive {
        Primitive::Copy if !node.inputs[0].view.runs_backwards() => widening(matcher, &inputs.next()??),
        Primitive::Map(program) => {
            let dtype = node.inputs.first()?.dtype;
            let widens = match cast_of(node) {
                Some(_) => dtype.is_half() && node.output.dtype == DType::F32,
                None => dtype.size() == 1 && *program == dequantization(dtype),
            };
            widens.then(|| Some((node, inputs.collect::<Option<_>>()?)))?
        }
        _ => None,
    }
}

/// Whether every back end packs `weights` for the product `node`.
fn is_packed(graph: &Graph, node: &Node, weights: &Tensor) -> bool {
    let has_shape = weights.rank() == 2 || matches!(node.primitive, Primitive::Conv(..));
    has_shape && graph.source(weights).is_some() && weights.view.fixed().is_some_and(|layout| !layout.is_empty())
}

/// The tensor without all but the `kept` axes, if it repeats itself along those others.
fn only_along(tensor: &Tensor, kept: &[usize]) -> Option<Tensor> {
    let repeats = (0..tensor.rank()).all(|axis| kept.contains(&axis) || tensor.view.strides[axis].is(0));
    repeats.then(|| tensor.permute(kept.iter().copied()))
}

fn half_weights(matcher: Matcher<'_>, node: &Node) -> Option<Node> {
    let [weights] = widening(matcher, &node.inputs[1])?.1.try_into().ok()?;
    is_packed(matcher.graph, node, &weights)
        .then(|| Node { inputs: vec![node.inputs[0].clone(), weights], ..node.clone() })
}

fn quantized_weights(matcher: Matcher<'_>, node: &Node) -> Option<Node> {
    let [weights, zeros, scales] = widening(matcher, &node.inputs[1])?.1.try_into().ok()?;
    let window = if let Primitive::Conv(window, _) = &node.primitive { Some(window.clone()) } else { None };
    let last = weights.rank() - 1;
    let columns = &[0, last][usize::from(window.is_none())..];
    let (zeros, scales) = (only_along(&zeros, columns)?, only_along(&scales, columns)?);
    if !is_packed(matcher.graph, node, &weights) {
        return None;
    }
    let left = || {
        let [values, zero, scale] = widening(matcher, &node.inputs[0])?.1.try_into().ok()?;
        // Any deeper, and a sum could pass the range of `int32`.
        let depth = Dim::product(&weights.shape()[columns.len() - 1..last]).fixed()?;
        let fits = values.view.has_adjacent_rows() && depth <= i64::from(i32::MAX) / (255 * 255);
        fits.then_some((values, only_along(&zero, &[])?, only_along(&scale, &[])?))
    };
    let (primitive, inputs) = match left() {
        Some((values, zero, scale)) => (
            Primitive::IntegerGemm(IntegerGemm { window, scales: 2, epilogue: Epilogue::default() }),
            vec![values, weights, zero, zeros, scale, scales],
        ),
        None if window.is_none() => (
            Primitive::BlockQuantMatMul(
                BlockQuant { bits: 8, rows: weights.shape()[0].fixed()? as usize, int8_lhs: false },
                Epilogue::default(),
            ),
            vec![node.inputs[0].clone(), weights, scales, zeros],
        ),
        None => return None,
    };
    Some(Node { primitive, inputs, ..node.clone() })
}

/// Matches `float32(integer product) * scale`, where the scale is the same down each column.
fn scaled_sums(matcher: Matcher<'_>, node: &Node) -> Option<Node> {
    let [a, b] = Simple::of(node).filter(|_| node.output.dtype == DType::F32)?.with_tensors(Binary::Mul)?;
    [(a, b), (b, a)].into_iter().find_map(|(floats, scale)| {
        let cast = matcher.writer(floats).filter(|_| floats.shape() == node.output.shape())?;
        let sums = cast_of(cast).filter(|sums| [floats, sums].iter().all(|each| matcher.uses.is_only_read(each)))?;
        let mut product = matcher.writer(sums)?.clone();
        let carry =
            |tensor: &Tensor| matcher.carry(&matcher.carry(tensor, floats, &cast.output)?, sums, &product.output);
        let output = carry(&node.output).filter(|output| output.view.obeys(product.primitive.output_rule()))?;
        let scale = only_along(&carry(scale)?, &[output.rank().checked_sub(1)?])?;
        let Primitive::IntegerGemm(settings @ IntegerGemm { scales: 0, .. }) = &mut product.primitive else {
            return None;
        };
        let scale = match (&settings.window, product.inputs[1].shape()) {
            (Some(_), [groups, .., features]) => scale.viewed(scale.view.reshape(&[groups.clone(), features.clone()])?),
            _ => scale,
        };
        settings.scales = 1;
        product.inputs.push(scale);
        Some(Node { output, ..product })
    })
}

/// Widens only the rows that are looked up in a constant table.
fn widen_after_gathering(graph: &mut Graph) {
    let uses = Uses::of(graph);
    let widenings = graph.nodes.iter().map(|node| {
        let table = node.inputs.first().filter(|_| matches!(node.primitive, Primitive::Gather { .. }))?;
        let (map, tables) = widening(Matcher { graph, uses: &uses }, table)?;
        (graph.source(&tables[0]).is_some() && graph.is_whole(&node.output)).then(|| (map.primitive.clone(), tables))
    });
    let widenings: Vec<_> = widenings.collect();
    for (node, widening) in std::mem::take(&mut graph.nodes).into_iter().zip(widenings) {
        let Some((primitive, tables)) = widening else {
            graph.nodes.push(node);
            continue;
        };
        let gathered = |table: Tensor| {
            only_along(&table, &[]).unwrap_or_else(|| {
                let buffer =
                    graph.buffers.push(Buffer { dtype: table.dtype, ..graph.buffers[node.output.buffer].clone() });
                let output = Tensor { buffer, dtype: table.dtype, ..node.output.clone() };
                graph.nodes.push(Node {
                    inputs: vec![table, node.inputs[1].clone()],
                    output: output.clone(),
                    ..node.clone()
                });
                output
            })
        };
        let inputs = tables.into_iter().map(gathered).collect();
        graph.nodes.push(Node { primitive, inputs, ..node });
    }
}
