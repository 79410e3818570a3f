//! Buffers, and the tensors that are views of them.

use std::sync::Arc;

use tenstow_core::{DType, Source};
use tenstow_ir::bytecode::{InputId, PlaceId};
use tenstow_ir::dim::Dim;

use super::view::View;

tenstow_core::index_types! {
    /// The position of a buffer among those of a graph.
    pub(crate) struct BufferId;
}

/// Where the elements of a buffer come from.
#[derive(Clone)]
pub(crate) enum Contents {
    Input(InputId),
    Constant(Arc<dyn Source>),
    Computed,
}

/// The memory behind tensors. Each element is written once, by one node, until the last pass lets nodes write over
/// their inputs.
#[derive(Clone)]
pub(crate) struct Buffer {
    pub contents: Contents,
    pub dtype: DType,
    /// Sizes whose product is the number of elements.
    pub shape: Vec<Dim>,
    /// The place of a computed buffer. Inputs and constants are brought to each device that reads them.
    pub place: PlaceId,
}

/// A view of a buffer. Reshaping, transposing, slicing and expanding make new views and no nodes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Tensor {
    pub(crate) buffer: BufferId,
    pub(crate) dtype: DType,
    pub(crate) view: View,
}

impl Tensor {
    /// The type of the tensor's elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[Dim] {
        &self.view.shape
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.view.rank()
    }

    /// The tensor with its axes in `order`, which is a permutation.
    pub fn permute(&self, order: impl IntoIterator<Item = usize>) -> Self {
        self.viewed(self.view.select(order))
    }

    /// The tensor with axis `from` moved to position `to`.
    pub fn move_axis(&self, from: usize, to: usize) -> Self {
        let mut order: Vec<usize> = (0..self.rank()).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        self.permute(order)
    }

    /// The tensor with a new axis of size 1 at `axis`.
    pub fn insert_axis(&self, axis: usize) -> Self {
        let mut view = self.view.clone();
        view.shape.insert(axis, Dim::ONE);
        view.strides.insert(axis, Dim::ZERO);
        self.viewed(view)
    }

    /// The tensor at index 0 of `axis`, which must exist, without that axis.
    pub fn remove_axis(&self, axis: usize) -> Self {
        self.permute((0..self.rank()).filter(|&other| other != axis))
    }

    /// `count` elements along `axis` from `start` on, which must exist.
    pub fn narrow(&self, axis: usize, start: &Dim, count: &Dim) -> Self {
        self.viewed(self.view.slice(axis, start, count, 1))
    }

    /// The tensor with size 1 along the axes that only repeat an element.
    pub(crate) fn without_repeats(&self) -> Self {
        let mut tensor = self.clone();
        for (size, stride) in tensor.view.shape.iter_mut().zip(&tensor.view.strides) {
            if stride.is(0) && !size.is(0) {
                *size = Dim::ONE;
            }
        }
        tensor
    }

    pub(crate) fn viewed(&self, view: View) -> Self {
        Self { buffer: self.buffer, dtype: self.dtype, view }
    }
}
