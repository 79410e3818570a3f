//! Constants that are the product of two others, such as relative positions that go through a layer's projections.

use std::sync::Arc;

use tenstow_core::primitive::Primitive;
use tenstow_core::{Backend, DType, Identity, Layout, Operand, Result, Source};
use tenstow_ir::dim::Dim;

use super::{MOST_WORK, PIECE};
use crate::builder::Builder;
use crate::builder::host::{Bytes, launch, read};
use crate::graph::{Node, Tensor};

/// The most elements that a factor may span, since each piece of the product may read all of it.
const LARGEST_FACTOR: usize = 1 << 20;

struct Product {
    backend: Arc<dyn Backend>,
    primitive: Primitive,
    /// The LHS and the RHS, as `float32` matrices.
    factors: [(Arc<dyn Source>, Layout); 2],
}

impl Builder<'_> {
    /// A source for the result of a plain `MatMul`, unless that is much larger than its factors.
    pub(super) fn derive_product(&mut self, node: &Node) -> Option<Arc<dyn Source>> {
        let [left, right] = &node.inputs[..] else { return None };
        let factors = [self.constant_matrix(left)?, self.constant_matrix(right)?];
        let len = node.output.view.len().fixed()? as usize;
        if len / 2 >= factors[0].1.len() + factors[1].1.len() || self.work_of_inputs(node) >= MOST_WORK - 1 {
            return None;
        }
        // What stands on it may read it several times over, so that is one node at most, such as a bias.
        self.derivations.insert(node.output.buffer, MOST_WORK - 1);
        Some(Arc::new(Product {
            backend: self.evaluator?.loader()?.backend(),
            primitive: node.primitive.clone(),
            factors,
        }))
    }

    fn constant_matrix(&self, tensor: &Tensor) -> Option<(Arc<dyn Source>, Layout)> {
        let (source, view) = (self.graph.source(tensor)?, tensor.view.fixed()?);
        let (matrix, span) = (view.select_axes(view.rank() - 2..view.rank()), view.span()?);
        let len = Dim::product(&self.graph.buffers[tensor.buffer].shape).fixed()? as usize;
        let is_small = span.end <= len && span.len().max(view.len()) <= LARGEST_FACTOR;
        let is_matrix = tensor.dtype == DType::F32 && matrix.len() == view.len() && !view.is_empty();
        (is_small && is_matrix).then(|| (Arc::clone(source), matrix))
    }
}

impl Source for Product {
    /// The rows are always multiplied in the same bands, so that every read rounds alike.
    fn read(&self, mut offset: usize, mut bytes: &mut [u8]) -> Result<()> {
        let [(left, left_view), (right, right_view)] = &self.factors;
        let (rows, columns) = (left_view.shape[0], right_view.shape[1]);
        let (band_rows, row_bytes) = ((PIECE / columns).max(1), columns * size_of::<f32>());
        while !bytes.is_empty() {
            let first = offset / row_bytes / band_rows * band_rows;
            let band = first..rows.min(first + band_rows);
            let output = Operand::strided(DType::F32, Layout::dense(&[band.len(), columns]));
            let mut result = [Bytes::zeroed(band.len() * row_bytes)];
            let inputs = vec![
                read(&**left, DType::F32, left_view.narrow(0, band))?,
                read(&**right, DType::F32, right_view.clone())?,
            ];
            launch(&*self.backend, &self.primitive, inputs, &[], &[output], &mut result)?;
            let made = &result[0].as_ref()[offset - first * row_bytes..];
            let (filled, rest) = bytes.split_at_mut(made.len().min(bytes.len()));
            filled.copy_from_slice(&made[..filled.len()]);
            (offset, bytes) = (offset + filled.len(), rest);
        }
        Ok(())
    }

    fn identify(&self, identity: &mut Identity) {
        identity.add(("product", format!("{:?}", self.primitive)));
        self.factors.iter().for_each(|(source, view)| identity.add_source(view, source));
    }
}
