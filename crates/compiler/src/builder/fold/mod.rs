//! Constant folding. Small constants can be read while the graph is built, since shapes may depend on them. Large ones are
//! [derived](super::derived) instead.
//!
//! No budget counts what the graph holds, so only a few bytes for each node are kept. Other results are computed again
//! whenever they are read.

mod folding;

use std::collections::HashMap;
use std::sync::Arc;

use folding::{Constant, Folded, Folding, Input, Writer};
use tenstow_core::primitive::Primitive;
use tenstow_core::{Layout, Operand, Result, Scalar, Source};
use tenstow_ir::dim::Dim;

use super::{Builder, host};
use crate::graph::{BufferId, Graph, Node, Tensor};

pub(super) const MAX_ELEMENTS: usize = 1 << 14;

/// A result of up to this many bytes is held, which takes no more memory than knowing how to compute it.
const HELD_BYTES: usize = 512;

/// The most foldings that one read may compute. Without a bound, reading each link of a chain would take quadratic time.
const LONGEST: usize = 64;

/// The constants that are folded but not held.
#[derive(Default)]
pub(super) struct Foldings {
    results: HashMap<BufferId, Folded>,
    /// The bytes that may still be held to cut a chain short. Each folding that is not held adds [`HELD_BYTES`].
    allowance: usize,
}

/// The layout of `tensor`, if it is a small constant.
fn small_constant(graph: &Graph, tensor: &Tensor) -> Option<Layout> {
    graph.source(tensor)?;
    let (layout, len) = (tensor.view.fixed()?, Dim::product(&graph.buffers[tensor.buffer].shape).fixed()?);
    let span = layout.span()?;
    (span.len() <= MAX_ELEMENTS && layout.len() <= MAX_ELEMENTS && span.end <= len as usize).then_some(layout)
}

impl Builder<'_> {
    /// Sources for the buffers that `nodes` write between them, if those are small and depend only on small constants.
    /// Every node has the same buffers as its outputs.
    pub(super) fn fold(&mut self, nodes: &[Node]) -> Result<Option<Vec<Arc<dyn Source>>>> {
        let Some(folding) = self.folding(nodes) else { return Ok(None) };
        let bytes: usize = folding.sizes.iter().sum();
        if bytes > HELD_BYTES {
            if folding.length() <= LONGEST {
                return self.recompute_on_demand(nodes, folding).map(Some);
            }
            let Some(left) = self.foldings.allowance.checked_sub(bytes) else { return Ok(None) };
            self.foldings.allowance = left;
        }
        Ok(Some(folding.compute()?.into_iter().map(|bytes| Arc::new(bytes) as _).collect()))
    }

    fn recompute_on_demand(&mut self, nodes: &[Node], folding: Folding) -> Result<Vec<Arc<dyn Source>>> {
        // Whatever can fail, as on a bad index, does so now, while the error can name its node.
        if !nodes.iter().all(|node| matches!(node.primitive, Primitive::Copy | Primitive::Map(_))) {
            folding.compute()?;
        }
        let inputs = nodes.iter().flat_map(|node| &node.inputs);
        let work = inputs.map(|input| self.work_under_folding(input)).max().unwrap_or(0);
        let (folding, mut sources) = (Arc::new(folding), Vec::new());
        for (index, output) in nodes[0].outputs().enumerate() {
            let result = Folded { folding: Arc::clone(&folding), index };
            self.foldings.results.insert(output.buffer, result.clone());
            self.derivations.extend((work > 0).then_some((output.buffer, work)));
            sources.push(Arc::new(result) as _);
        }
        self.foldings.allowance += HELD_BYTES;
        Ok(sources)
    }

    /// The [derivations](Builder::derivations) that a folding inherits from an input. A derived input counts for more, since
    /// a folding reads all of it each time, however little of the result is wanted.
    fn work_under_folding(&self, input: &Tensor) -> usize {
        let Some(&work) = self.derivations.get(&input.buffer) else { return 0 };
        if self.foldings.results.contains_key(&input.buffer) { work } else { work + 4 }
    }

    fn folding(&self, nodes: &[Node]) -> Option<Folding> {
        let small_size = |output: &Tensor| {
            let len = Dim::product(&self.graph.buffers[output.buffer].shape).fixed()? as usize;
            (len <= MAX_ELEMENTS).then(|| len * output.dtype.size())
        };
        Some(Folding {
            sizes: nodes[0].outputs().map(small_size).collect::<Option<_>>()?,
            writers: nodes.iter().map(|node| self.folded_writer(node)).collect::<Option<_>>()?,
            backend: self.evaluator?.loader()?.backend(),
            number: self.foldings.results.len(),
        })
    }

    fn folded_writer(&self, node: &Node) -> Option<Writer> {
        // Convolution weights are arranged only when they are loaded.
        if matches!(node.primitive, Primitive::Conv(..) | Primitive::DepthwiseConv(..)) {
            return None;
        }
        let input = |tensor: &Tensor| {
            let constant = match self.foldings.results.get(&tensor.buffer) {
                Some(folded) => Constant::Folded(folded.clone()),
                None => Constant::Stored(Arc::clone(self.graph.source(tensor)?)),
            };
            Some(Input { constant, dtype: tensor.dtype, layout: small_constant(&self.graph, tensor)? })
        };
        let operand = |output: &Tensor| Some(Operand::strided(output.dtype, output.view.fixed()?));
        Some(Writer {
            inputs: node.inputs.iter().map(input).collect::<Option<_>>()?,
            outputs: node.outputs().map(operand).collect::<Option<_>>()?,
            dims: node.dims.iter().map(Dim::fixed).collect::<Option<_>>()?,
            primitive: node.primitive.clone(),
        })
    }

    /// The elements of `tensor` in row-major order, if it is a small constant.
    pub fn values(&self, tensor: &Tensor) -> Result<Option<Vec<Scalar>>> {
        let Some((layout, source)) = small_constant(&self.graph, tensor).zip(self.graph.source(tensor)) else {
            return Ok(None);
        };
        let ((bytes, Operand { layout, .. }), size) =
            (host::read(&**source, tensor.dtype, layout)?, tensor.dtype.size());
        let element = |index| Scalar::read(tensor.dtype, &bytes.as_ref()[layout.position(index) * size..][..size]);
        Ok(Some((0..layout.len()).map(element).collect()))
    }
}
