//! Traces a tensor of floats back to the half floats or the quantised integers that it is made from.

use tenstow_core::DType;
use tenstow_core::primitive::Primitive;
use tenstow_ir::dim::Dim;

use crate::builder::dequantization;
use crate::graph::{Node, Tensor};
use crate::passes::patterns::{Matcher, cast_of};

/// A tensor as it is stored.
pub(super) struct Stored {
    /// Half floats or bytes, in the shape of the tensor.
    pub values: Tensor,
    /// The zero points and the scales of bytes. They have the same shape, but for an axis that has `blocks`.
    pub parameters: Option<[Tensor; 2]>,
    pub blocks: Option<Blocks>,
    pub rounding: Option<Rounding>,
}

/// The runs of elements along one axis that share their parameters. The last may be short.
#[derive(Clone, Copy)]
pub(super) struct Blocks {
    pub axis: usize,
    pub size: usize,
}

/// A cast of dequantised values to half floats.
#[derive(Clone, Copy)]
pub(super) struct Rounding {
    pub dtype: DType,
    /// Whether the model asks for the cast, so that it may not be left out.
    pub is_explicit: bool,
}

impl Stored {
    /// The stored form of `tensor`, if it is widened or dequantised, perhaps by way of copies.
    pub fn of(matcher: Matcher<'_>, tensor: &Tensor) -> Option<Self> {
        let Matcher { graph, uses } = matcher;
        let node = &graph.nodes[uses.writer_anywhere(tensor)?];
        let before = |input: &Tensor| match graph.are_alike(input, &node.output) {
            true => Some(input.viewed(tensor.view.clone())),
            false => matcher.carry(input, &node.output, tensor),
        };
        let stored = match (&node.primitive, cast_of(node), node.output.dtype) {
            (Primitive::Copy, ..) if !node.inputs[0].view.runs_backwards() => {
                Self::of(matcher, &before(&node.inputs[0])?)?
            }
            (_, Some(from), DType::F32) if from.dtype.is_half() => {
                let values = before(from)?;
                Self::of(matcher, &values).unwrap_or(Self { values, parameters: None, blocks: None, rounding: None })
            }
            (_, Some(from), dtype) if from.dtype == DType::F32 && dtype.is_half() => {
                let stored = Self::of(matcher, &before(from)?)?;
                let rounding =
                    Some(Rounding { dtype, is_explicit: graph.explicit_casts.contains(&node.output.buffer) });
                (stored.parameters.is_some() && stored.rounding.is_none()).then_some(Self { rounding, ..stored })?
            }
            (Primitive::Map(program), ..) => {
                let dtypes = <&[Tensor; 3]>::try_from(&node.inputs[..]).ok()?.each_ref().map(Tensor::dtype);
                (dtypes[0].size() == 1 && *program == dequantization(dtypes))
                    .then(|| Self::quantized(matcher, node, tensor))??
            }
            _ => return None,
        };
        // Only constants can be read from another basic block.
        let is_constant = stored.parameters.iter().flatten().chain([&stored.values]).all(|x| graph.source(x).is_some());
        (is_constant || uses.writer(tensor).is_some()).then_some(stored)
    }

    /// The bytes of `tensor`, if it is a small constant that was dequantised as the graph was built.
    pub fn before_folding(matcher: Matcher<'_>, tensor: &Tensor) -> Option<Self> {
        Self::quantized(matcher, matcher.graph.folded_dequantizations.get(&tensor.buffer)?, tensor)
    }

    /// The inputs of the dequantisation `node` as they line up with `tensor`, which is a view of its output.
    fn quantized(matcher: Matcher<'_>, node: &Node, tensor: &Tensor) -> Option<Self> {
        let halves = Self::of(matcher, &node.inputs[2]).filter(|scales| scales.parameters.is_none());
        let halves = halves.map(|scales| scales.values).filter(|halves| matcher.graph.source(halves).is_some());
        let inputs = [&node.inputs[0], &node.inputs[1], halves.as_ref().unwrap_or(&node.inputs[2])];
        let carry = |to: &Tensor| {
            let [values, zeros, scales] = inputs.map(|input| matcher.carry(input, &node.output, to));
            Some((values?, [zeros?, scales?]))
        };
        if let Some((values, parameters)) = carry(tensor) {
            return Some(Self { values, parameters: Some(parameters), blocks: None, rounding: None });
        }
        // However a model spells its blocks, the node has an axis that runs through one.
        let sizes = node.output.shape().iter().filter_map(Dim::fixed).filter(|&size| size > 1);
        let mut candidates = sizes.flat_map(|size| (0..tensor.rank()).map(move |axis| (axis, size)));
        candidates.find_map(|(axis, size)| {
            let (shape, count) = (tensor.shape(), tensor.shape()[axis].ceil_div(size));
            let (values, parameters) = carry(&tensor.split_axis(axis, &count, &Dim::of(size)))?;
            let padded = [&shape[..axis], &[count * size], &shape[axis + 1..]].concat();
            let values = values.viewed(values.view.reshape(&padded)?).narrow(axis, &Dim::ZERO, &shape[axis]);
            parameters.iter().all(|parameter| parameter.view.strides[axis + 1].is(0)).then(|| Self {
                values,
                parameters: Some(parameters.map(|parameter| parameter.remove_axis(axis + 1))),
                blocks: Some(Blocks { axis, size: size as usize }),
                rounding: None,
            })
        })
    }
}

/// The tensor without all but the `kept` axes, if it repeats itself along those others.
pub(super) fn only_along(tensor: &Tensor, kept: &[usize]) -> Option<Tensor> {
    let repeats = (0..tensor.rank()).all(|axis| kept.contains(&axis) || tensor.view.strides[axis].is(0));
    repeats.then(|| tensor.permute(kept.iter().copied()))
}
