//! BERT's embedding layer as one operator: the sum of three look-ups, and a layer norm.

use tenstow_compiler::{Arithmetic, Quantized, Tensor};
use tenstow_core::primitive::Reduction;
use tenstow_core::{DType, Result, bail, ensure};

use crate::lower::node::Node;
use crate::lower::operator::{Operator, many};

pub(crate) const OPERATORS: &[Operator] = &[
    many("EmbedLayerNormalization", |node| node.optional(8).and_then(|at| embed(node, at, |_, _, floats| Ok(floats))))
        .microsoft(),
    many("QEmbedLayerNormalization", |node| embed(node, None, dequantized)).microsoft(),
];

/// Makes floats of some elements of the input with the given index.
type Decode = fn(&mut Node<'_, '_>, usize, Tensor) -> Result<Tensor>;

/// The five quantised inputs are followed by the mask, their five scales, and their five zero points.
fn dequantized(node: &mut Node<'_, '_>, input: usize, values: Tensor) -> Result<Tensor> {
    let (scale, zero) = (node.scalar(input + 6)?, node.scalar(input + 11)?);
    node.graph.dequantize(Quantized { values: &values, zero: &zero }, &scale)
}

fn embed(node: &mut Node<'_, '_>, positions: Option<Tensor>, decode: Decode) -> Result<Vec<Tensor>> {
    let tokens = node.input(0)?;
    let [batch, length] = tokens.shape() else {
        bail!(InvalidModel, "its tokens must have rank 2, not {}", tokens.rank())
    };
    let positions = positions.map_or_else(|| node.graph.iota(length), Ok)?;
    let mut embeddings = Vec::new();
    for (indices, input) in
        [(tokens.clone(), 2), (positions, 3)].into_iter().chain(node.optional(1)?.map(|segments| (segments, 4)))
    {
        let table = node.input(input)?;
        ensure!(table.rank() == 2, InvalidModel, "an embedding must have rank 2, not {}", table.rank());
        embeddings.push(node.graph.gather(&table, &indices, 0).and_then(|rows| decode(node, input, rows))?);
    }
    let sum = node.graph.eval(embeddings[1..].iter().fold(embeddings[0].formula(), |sum, next| sum + next))?;
    let unit = node.graph.normalize(&sum, sum.rank() - 1, node.float("epsilon", 1e-12) as f32, true)?;
    let scale = node.input(5).and_then(|scale| decode(node, 5, scale))?;
    let shift = node.optional(6)?.map(|shift| decode(node, 6, shift)).transpose()?;
    let scaled = unit.to(scale.dtype()) * scale;
    let result = node.graph.eval(shift.into_iter().fold(scaled, |scaled, shift| scaled + shift))?;
    let lengths = match node.optional(7)? {
        Some(mask) => {
            node.graph.require_shape("the mask", &mask, tokens.shape())?;
            node.graph.reduce(Reduction::Sum, &mask, &[1])?.remove_axis(1)
        }
        None => node.graph.full(DType::I32, 0, std::slice::from_ref(batch))?,
    };
    Ok(vec![result, lengths, sum])
}
