//! The compiler's form of a model: primitives over views of buffers, in the order in which they run.

mod attention;
mod control_flow;
mod sub_byte;
mod tensor;
mod view;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

pub use attention::{AttentionMask, QueryOffset};
pub(crate) use control_flow::{BasicBlockId, BlockArgument, DataSize, Jump, Target, Terminator};
use sub_byte::Slabs;
pub use sub_byte::SubByte;
pub(crate) use sub_byte::Unpacked;
pub use tensor::Tensor;
pub(crate) use tensor::{Buffer, BufferId, Contents};
use tenstow_core::index::IndexVec;
use tenstow_core::primitive::{Op, Primitive, Program, Step as ProgramStep};
use tenstow_core::{DType, Source};
use tenstow_ir::bytecode::{HostFallback, InputId, InputSpec, PlaceId};
use tenstow_ir::dim::{Dim, SymbolId};
pub(crate) use view::{View, inverse};

/// One primitive with its operands, which becomes one launch.
#[derive(Clone, Debug)]
pub(crate) struct Node {
    /// What the model calls the operator that the node came from.
    pub name: Arc<str>,
    pub primitive: Primitive,
    pub inputs: Vec<Tensor>,
    pub output: Tensor,
    /// The outputs after the first. A node that has any is the only writer of each of its buffers, and
    /// no pass fuses it or changes where it writes.
    pub more_outputs: Vec<Tensor>,
    pub dims: Vec<Dim>,
    /// Whether the node copies a whole buffer from one place to another.
    pub changes_place: bool,
    pub basic_block: BasicBlockId,
}

impl Node {
    pub fn outputs(&self) -> impl Iterator<Item = &Tensor> {
        [&self.output].into_iter().chain(&self.more_outputs)
    }

    /// The node's inputs, and then its outputs.
    pub fn operands(&self) -> impl Iterator<Item = &Tensor> {
        self.inputs.iter().chain(self.outputs())
    }

    pub fn operands_mut(&mut self) -> impl Iterator<Item = &mut Tensor> {
        self.inputs.iter_mut().chain([&mut self.output]).chain(&mut self.more_outputs)
    }
}

/// One position in the code of a graph. A terminator takes two.
pub(crate) enum Step<'a> {
    Node(&'a Node),
    /// The block arguments and the sizes of a terminator.
    Arguments(&'a Terminator),
    /// The jump of a terminator, and the point that other jumps land on.
    Jump(&'a Terminator),
}

/// A condition on sizes that could not be proved, and so is tested for each set of shapes.
pub(crate) struct Check {
    pub zero: Dim,
    pub node: Arc<str>,
    pub message: String,
    pub values: Vec<Dim>,
    /// The basic block at whose start the condition is tested.
    pub basic_block: BasicBlockId,
}

/// A result of the model.
pub(crate) struct Output {
    pub name: String,
    /// A dense view of a whole buffer that is computed and is no other output's.
    pub tensor: Tensor,
    /// How many of the last axes the output really has.
    pub rank: Dim,
    pub labels: Vec<String>,
    pub encoding: Option<tenstow_core::Encoding>,
}

/// A model as primitives.
#[derive(Default)]
pub struct Graph {
    pub(crate) inputs: IndexVec<InputId, InputSpec>,
    pub(crate) buffers: IndexVec<BufferId, Buffer>,
    pub(crate) checks: Vec<Check>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) fallbacks: Vec<HostFallback>,
    pub(crate) outputs: Vec<Output>,
    /// The end of each basic block but the last.
    pub(crate) terminators: IndexVec<BasicBlockId, Terminator>,
    /// The buffers of the inputs whose elements are symbols, each with the first of those.
    pub(crate) read_inputs: Vec<(BufferId, SymbolId)>,
    /// The sizes that depend on data, in the order of their symbols.
    pub(crate) data_sizes: Vec<DataSize>,
    /// The buffers that hold the result of a cast that the model asks for.
    pub(crate) explicit_casts: HashSet<BufferId>,
    /// The `float32` buffers that stand in for half floats, with the type of those.
    pub(crate) widened: HashMap<BufferId, DType>,
    /// The constants whose values all fit in fewer bits than the bytes that hold them, with those bits.
    pub(crate) sub_byte_bits: HashMap<BufferId, usize>,
    /// For each constant that was folded from bytes, the node that dequantised them. An integer product can read those.
    pub(crate) folded_dequantizations: HashMap<BufferId, Node>,
    /// The buffers that [`Graph::packed`] has made.
    packed_buffers: HashMap<Slabs, BufferId>,
    pub(crate) symbols: usize,
    pub(crate) frozen_inputs: Vec<String>,
    /// The program's variance, but for its guard.
    pub(crate) variance: tenstow_ir::bytecode::Variance,
    /// Flags that are all 0 for the inputs that this variant is meant for.
    pub(crate) guards: Vec<Dim>,
    pub(crate) strings: tenstow_ir::bytecode::Strings,
    pub(crate) metadata: tenstow_core::Metadata,
}

impl Graph {
    /// A table that holds `value` for each buffer.
    pub(crate) fn per_buffer<T: Clone>(&self, value: T) -> IndexVec<BufferId, T> {
        vec![value; self.buffers.len()].into()
    }

    /// The basic blocks, in the order of the code.
    pub(crate) fn basic_blocks(&self) -> impl Iterator<Item = BasicBlockId> + use<> {
        (0..=self.terminators.len()).map(BasicBlockId::new)
    }

    /// The nodes and the terminators, in the order of the code.
    pub(crate) fn steps(&self) -> impl Iterator<Item = Step<'_>> {
        let mut rest = &self.nodes[..];
        self.basic_blocks().flat_map(move |id| {
            let nodes = rest.split_off(..rest.partition_point(|node| node.basic_block == id)).unwrap_or_default();
            let end = self.terminators.get(id).map(|terminator| [Step::Arguments(terminator), Step::Jump(terminator)]);
            nodes.iter().map(Step::Node).chain(end.into_iter().flatten())
        })
    }

    /// The position of a node among the [steps](Graph::steps).
    pub(crate) fn step_of(&self, node: usize) -> usize {
        node + 2 * self.nodes[node].basic_block.index()
    }

    /// Whether `tensor` reaches each element of its buffer once.
    pub(crate) fn is_whole(&self, tensor: &Tensor) -> bool {
        tensor.view.covers(&Dim::product(&self.buffers[tensor.buffer].shape))
    }

    /// Whether two tensors are the same view of the whole of their buffers.
    pub(crate) fn are_alike(&self, a: &Tensor, b: &Tensor) -> bool {
        a.view == b.view && self.is_whole(a) && self.is_whole(b)
    }

    /// Whether the graph has no loop and no size that depends on data.
    pub(crate) fn is_one_region(&self) -> bool {
        !self.terminators.iter().any(Terminator::ends_region)
    }

    /// The buffer of an input.
    pub(crate) fn input_buffer(&self, input: InputId) -> BufferId {
        let holds = |buffer: &Buffer| matches!(buffer.contents, Contents::Input(id) if id == input);
        self.buffers.position(holds).expect("each input has a buffer")
    }

    /// For each buffer, whether it is an output or the argument of a terminator.
    pub(crate) fn given_away(&self) -> IndexVec<BufferId, bool> {
        let mut is_given_away = self.per_buffer(false);
        let arguments =
            self.terminators.iter().flat_map(|terminator| &terminator.arguments).map(|argument| argument.from);
        arguments.chain(self.outputs.iter().map(|output| output.tensor.buffer)).for_each(|id| is_given_away[id] = true);
        is_given_away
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

    /// A new dense buffer, which is a constant if it has a `source`.
    pub(crate) fn add_buffer(&mut self, source: Option<Arc<dyn Source>>, dtype: DType, shape: &[Dim]) -> Tensor {
        let (contents, place) = (source.map_or(Contents::Computed, Contents::Constant), PlaceId::global(0.into()));
        let buffer = self.buffers.push(Buffer { contents, dtype, shape: shape.to_vec(), place });
        Tensor { buffer, dtype, view: View::dense(shape) }
    }

    /// Appends a node that does part of the work of `whole`, and returns the new dense buffer that it writes.
    pub(crate) fn add_node(
        &mut self,
        whole: &Node,
        primitive: Primitive,
        inputs: Vec<Tensor>,
        dtype: DType,
        shape: &[Dim],
    ) -> Tensor {
        let output = self.add_buffer(None, dtype, shape);
        self.nodes.push(Node { primitive, inputs, output: output.clone(), ..whole.clone() });
        output
    }

    /// A copy of `buffer` at `place`, and the node that fills it on behalf of the node called `name`.
    pub(crate) fn copy_to(
        &mut self,
        buffer: BufferId,
        place: PlaceId,
        name: &Arc<str>,
        basic_block: BasicBlockId,
    ) -> (BufferId, Node) {
        let copy = Buffer { place, ..self.buffers[buffer].clone() };
        let whole = |buffer| Tensor { buffer, dtype: copy.dtype, view: View::dense(&copy.shape) };
        let (inputs, output) = (vec![whole(buffer)], whole(self.buffers.next_idx()));
        let id = self.buffers.push(copy);
        let node = Node {
            name: Arc::clone(name),
            primitive: Primitive::Copy,
            inputs,
            output,
            more_outputs: Vec::new(),
            dims: Vec::new(),
            changes_place: true,
            basic_block,
        };
        (id, node)
    }

    /// A node that writes `input` to a new dense buffer as `float32`, on behalf of the node called `name`.
    pub(crate) fn cast_to_f32(&mut self, input: Tensor, name: &Arc<str>, basic_block: BasicBlockId) -> Node {
        let (dtype, shape) = (DType::F32, input.shape().to_vec());
        let output = Tensor { buffer: self.buffers.next_idx(), dtype, view: View::dense(&shape) };
        self.buffers.push(Buffer { contents: Contents::Computed, dtype, shape, place: self.place(&input) });
        let steps = vec![ProgramStep { op: Op::Input(0), dtype: input.dtype }, ProgramStep { op: Op::Cast(0), dtype }];
        Node {
            name: Arc::clone(name),
            primitive: if input.dtype == dtype { Primitive::Copy } else { Primitive::Map(Program { steps }) },
            inputs: vec![input],
            output,
            more_outputs: Vec::new(),
            dims: Vec::new(),
            changes_place: false,
            basic_block,
        }
    }

    /// Replaces every size in the graph.
    pub(crate) fn map_dims(&mut self, mut rewrite: impl FnMut(&Dim) -> Dim) {
        self.tensors_mut().for_each(|tensor| tensor.view = tensor.view.map_dims(&mut rewrite));
        let shapes = self.buffers.iter_mut().flat_map(|buffer| &mut buffer.shape);
        let arguments = self.nodes.iter_mut().flat_map(|node| &mut node.dims);
        let checks = self.checks.iter_mut().flat_map(|check| check.values.iter_mut().chain([&mut check.zero]));
        let ranks = self.outputs.iter_mut().map(|output| &mut output.rank);
        let control = self.terminators.iter_mut().flat_map(Terminator::dims_mut);
        shapes.chain(arguments).chain(checks).chain(ranks).chain(control).for_each(|dim| *dim = rewrite(dim));
    }

    pub(crate) fn tensors_mut(&mut self) -> impl Iterator<Item = &mut Tensor> {
        let operands = self.nodes.iter_mut().flat_map(Node::operands_mut);
        operands.chain(self.outputs.iter_mut().map(|output| &mut output.tensor))
    }
}
