//! Has matmuls and convolutions read half-float and quantised factors as they are stored.

use std::sync::Arc;

use tenstow_core::primitive::{Binary, BlockQuant, Epilogue, IntegerGemm, Primitive};
use tenstow_core::{DType, Identity, Result, Scalar, Source};
use tenstow_ir::dim::Dim;

use super::stored::{Blocks, Stored, only_along};
use crate::analysis::uses::Uses;
use crate::builder::has_narrow_groups;
use crate::graph::{Graph, Node, SubByte, Tensor};
use crate::passes::patterns::{Matcher, Simple, cast_of, rewrite_nodes};

pub(super) fn run(graph: &mut Graph) {
    rewrite_nodes(graph, |matcher, node| match weights_of(matcher, node) {
        Some(Stored { values, parameters: None, .. }) => {
            Some(Node { inputs: vec![node.inputs[0].clone(), values], ..node.clone() })
        }
        Some(weights) => integer_product(matcher, node, weights),
        None => match has_weights(node) {
            true => integer_product(matcher, node, Stored::before_folding(matcher, &node.inputs[1])?),
            false => scaled_sums(matcher, node),
        },
    });
    let uses = Uses::of(graph);
    for index in 0..graph.nodes.len() {
        let node = &graph.nodes[index];
        let weights = weights_of(Matcher { graph, uses: &uses }, node);
        if let Some(weights) = weights.filter(|_| matches!(node.primitive, Primitive::MatMul(..)))
            && let Some((blocks, operands)) = block_quantized(graph, weights)
        {
            let node = &mut graph.nodes[index];
            node.primitive = Primitive::BlockQuantMatMul(blocks, Epilogue::default());
            node.inputs.splice(1.., operands);
        }
    }
}

/// Whether `node` is a `float32` product whose RHS every back end would pack, were it constant.
fn has_weights(node: &Node) -> bool {
    let (Primitive::MatMul(..) | Primitive::Conv(..), [_, weights]) = (&node.primitive, &node.inputs[..]) else {
        return false;
    };
    let has_shape = weights.rank() == 2 || matches!(node.primitive, Primitive::Conv(..));
    has_shape && weights.dtype == DType::F32 && weights.view.fixed().is_some_and(|view| !view.is_empty())
}

/// The stored form of the [weights](has_weights) of a product.
fn weights_of(matcher: Matcher<'_>, node: &Node) -> Option<Stored> {
    let stored = has_weights(node).then(|| Stored::of(matcher, &node.inputs[1]))??;
    let is_constant = matcher.graph.source(&stored.values).is_some() && stored.values.view.fixed().is_some();
    (is_constant && !stored.rounding.is_some_and(|rounding| rounding.is_explicit)).then_some(stored)
}

/// The product `node` in integers, if both its factors are dequantised bytes, with parameters that sums leave alone.
fn integer_product(matcher: Matcher<'_>, node: &Node, weights: Stored) -> Option<Node> {
    let parts = |stored: Stored, axes: &[usize]| {
        let ([zeros, scales], values) = (stored.parameters?, stored.values);
        let has_types = zeros.dtype == values.dtype && scales.dtype == DType::F32;
        let is_plain = has_types && stored.blocks.is_none() && stored.rounding.is_none();
        is_plain.then_some((values, only_along(&zeros, axes)?, only_along(&scales, axes)?))
    };
    let window = if let Primitive::Conv(window, ..) = &node.primitive { Some(window.clone()) } else { None };
    let last = weights.values.rank() - 1;
    let columns = &[0, last][usize::from(window.is_none())..];
    let (weights, zeros, scales) = parts(weights, columns)?;
    let (values, zero, scale) = parts(Stored::of(matcher, &node.inputs[0])?, &[])?;
    // Any deeper, and a sum could pass the range of `int32`.
    let depth = Dim::product(&weights.shape()[columns.len() - 1..last]).fixed()?;
    let fits = values.view.has_adjacent_rows() && depth <= i64::from(i32::MAX) / (255 * 255);
    let is_narrow = window.is_some() && has_narrow_groups(&weights.shape()[0], &weights.shape()[last]);
    // The product would hold each weight in a whole byte.
    (fits && !is_narrow && matcher.graph.sub_byte(&weights).is_none()).then(|| Node {
        primitive: Primitive::IntegerGemm(IntegerGemm { window, scales: 2, ..IntegerGemm::default() }),
        inputs: vec![values, weights, zero, zeros, scale, scales],
        ..node.clone()
    })
}

/// A matrix as the weights, the scales and the zero points of a block-quantised product, if its blocks run down its columns.
fn block_quantized(
    graph: &mut Graph,
    Stored { values, parameters, blocks, .. }: Stored,
) -> Option<(BlockQuant, [Tensor; 3])> {
    let ([zeros, scales], kind) = (parameters?, graph.sub_byte(&values));
    let (rows, zeros, scales) = match blocks {
        Some(Blocks { axis: 0, size }) => (size, zeros, scales),
        Some(_) => return None,
        None => {
            let rows = (values.shape()[0].fixed()? as usize).next_multiple_of(kind.map_or(1, SubByte::per_byte));
            (rows, only_along(&zeros, &[1])?.insert_axis(0), only_along(&scales, &[1])?.insert_axis(0))
        }
    };
    let mut packed = || {
        let kind = kind.filter(|kind| rows % kind.per_byte() == 0)?;
        let packed_zeros = (graph.sub_byte(&zeros) == Some(kind)).then(|| graph.packed(&zeros, 0)).flatten();
        let zeros = packed_zeros.or_else(|| biased(graph, &zeros, kind))?;
        Some((kind.bits, graph.packed(&values, 0)?, zeros))
    };
    let (bits, values, zeros) = packed().unwrap_or((8, values, zeros));
    Some((BlockQuant { bits, rows, int8_lhs: false }, [values, scales, zeros]))
}

/// Constant zero points as the floats that go with packed values of `kind`.
fn biased(graph: &mut Graph, zeros: &Tensor, kind: SubByte) -> Option<Tensor> {
    if zeros.dtype.is_float() {
        return (kind.bias() == 0).then(|| zeros.clone());
    }
    let source = Biased { source: Arc::clone(graph.source(zeros)?), dtype: zeros.dtype, bias: kind.bias() };
    let shape = graph.buffers[zeros.buffer].shape.clone();
    Some(graph.add_buffer(Some(Arc::new(source)), DType::F32, &shape).viewed(zeros.view.clone()))
}

/// A source of `int8` or `uint8`, as one of `float32` that are `bias` greater.
struct Biased {
    source: Arc<dyn Source>,
    dtype: DType,
    bias: u8,
}

impl Source for Biased {
    /// Reads are of whole elements.
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let floats = bytes.as_chunks_mut().0;
        let mut stored = vec![0; floats.len()];
        self.source.read(offset / size_of::<f32>(), &mut stored)?;
        for (float, byte) in floats.iter_mut().zip(stored) {
            *float = (Scalar::read(self.dtype, &[byte]).as_f64() as f32 + f32::from(self.bias)).to_le_bytes();
        }
        Ok(())
    }

    fn identify(&self, identity: &mut Identity) {
        identity.add_source(("biased", self.dtype, self.bias), &self.source);
    }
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
