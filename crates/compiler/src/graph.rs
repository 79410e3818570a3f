//! Primitives over views of buffers, in the order in which they run.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use tenstow_core::index::IndexVec;
use tenstow_core::primitive::Primitive;
use tenstow_core::{DType, Source};
use tenstow_ir::bytecode::{HostFallback, InputId, InputSpec, PlaceId};
use tenstow_ir::dim::{Dim, SymbolId};

use crate::flow::Control;
use crate::view::View;

#[derive(Clone)]
pub(crate) enum Contents {
    Input(InputId),
    Constant(Arc<dyn Source>),
    Computed,
}

/// Memory. Each element is written once, by one node, until the last pass lets nodes write over their inputs.
#[derive(Clone)]
pub(crate) struct Buffer {
    pub contents: Contents,
    pub dtype: DType,
    /// Sizes whose product is the number of elements.
    pub shape: Vec<Dim>,
    /// Where it is, if it is computed. Inputs and constants are brought to each device that reads them.
    pub place: PlaceId,
}

/// A view of a buffer. Reshaping, transposing, slicing and expanding make new views and no nodes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    pub(crate) buffer: usize,
    pub(crate) dtype: DType,
    pub(crate) view: View,
}

impl Tensor {
    /// The type of its elements.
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

    pub(crate) fn viewed(&self, view: View) -> Self {
        Self { buffer: self.buffer, dtype: self.dtype, view }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    /// What the model calls the operator that this came from.
    pub name: Arc<str>,
    pub primitive: Primitive,
    pub inputs: Vec<Tensor>,
    pub output: Tensor,
    pub dims: Vec<Dim>,
    /// Whether it copies a whole buffer from one place to another.
    pub changes_place: bool,
    /// How many controls come before it.
    pub stretch: usize,
}

/// A condition on sizes that could not be proved, and so is tested for each set of shapes.
pub(crate) struct Check {
    pub zero: Dim,
    pub node: Arc<str>,
    pub message: String,
    pub values: Vec<Dim>,
    /// The stretch at whose start it is tested.
    pub stretch: usize,
}

pub(crate) struct Output {
    pub name: String,
    /// A dense view of a whole buffer that is computed and is no other output's.
    pub tensor: Tensor,
    /// How many of the last axes it really has.
    pub rank: Dim,
    pub labels: Vec<String>,
}

/// A model as primitives.
#[derive(Default)]
pub struct Graph {
    pub(crate) inputs: IndexVec<InputId, InputSpec>,
    pub(crate) buffers: Vec<Buffer>,
    pub(crate) checks: Vec<Check>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) fallbacks: Vec<HostFallback>,
    pub(crate) outputs: Vec<Output>,
    pub(crate) controls: Vec<Control>,
    /// The buffers of the inputs whose elements are symbols, each with the first of those.
    pub(crate) read_inputs: Vec<(usize, SymbolId)>,
    /// The buffers that hold the result of a cast that the model asks for.
    pub(crate) explicit_casts: HashSet<usize>,
    /// The `float32` buffers that stand in for half floats, with the type of those.
    pub(crate) widened: HashMap<usize, DType>,
    pub(crate) symbols: usize,
    pub(crate) frozen_inputs: Vec<String>,
    pub(crate) metadata: tenstow_core::Metadata,
}

impl Graph {
    /// Whether `tensor` reaches each element of its buffer once.
    pub(crate) fn is_whole(&self, tensor: &Tensor) -> bool {
        tensor.view.covers(&Dim::product(&self.buffers[tensor.buffer].shape))
    }

    /// Whether two tensors are the same view of the whole of their buffers.
    pub(crate) fn are_alike(&self, a: &Tensor, b: &Tensor) -> bool {
        a.view == b.view && self.is_whole(a) && self.is_whole(b)
    }

    pub(crate) fn source(&self, tensor: &Tensor) -> Option<&Arc<dyn Source>> {
        match &self.buffers[tensor.buffer].contents {
            Contents::Constant(source) => Some(source),
            _ => None,
        }
    }

    pub(crate) fn is_computed(&self, tensor: &Tensor) -> bool {
        matches!(self.buffers[tensor.buffer].contents, Contents::Computed)
    }

    pub(crate) fn place(&self, tensor: &Tensor) -> PlaceId {
        self.buffers[tensor.buffer].place
    }

    /// A twin of `buffer` at `place`, and the node that fills it in `stretch`, on behalf of the node called `name`.
    pub(crate) fn copy_to(&mut self, buffer: usize, place: PlaceId, name: &Arc<str>, stretch: usize) -> (usize, Node) {
        let twin = Buffer { place, ..self.buffers[buffer].clone() };
        let whole = |buffer| Tensor { buffer, dtype: twin.dtype, view: View::dense(&twin.shape) };
        let (inputs, output) = (vec![whole(buffer)], whole(self.buffers.len()));
        self.buffers.push(twin);
        let node = Node {
            name: Arc::clone(name),
            primitive: Primitive::Copy,
            inputs,
            output,
            dims: Vec::new(),
            changes_place: true,
            stretch,
        };
        (self.buffers.len() - 1, node)
    }

    pub(crate) fn tensors_mut(&mut self) -> impl Iterator<Item = &mut Tensor> {
        let operands = self.nodes.iter_mut().flat_map(|node| node.inputs.iter_mut().chain([&mut node.output]));
        operands.chain(self.outputs.iter_mut().map(|output| &mut output.tensor))
    }
}
