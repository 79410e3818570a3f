//! Rewrites that add nodes and checks to a graph.

use std::collections::HashSet;
use std::sync::Arc;

use tenstow_core::DType;
use tenstow_core::primitive::{Primitive, Program};
use tenstow_ir::bytecode::PlaceId;
use tenstow_ir::dim::Dim;

use super::patterns::Matcher;
use crate::analysis::uses::Uses;
use crate::graph::{Buffer, BufferId, Check, Contents, Graph, Node, Tensor, View};

/// What the replacement of a node needs before it.
pub(super) struct Additions<'a> {
    replaced: &'a Node,
    /// The buffer that the first of the nodes writes. Each writes the next.
    first_buffer: BufferId,
    nodes: Vec<Node>,
    checks: Vec<Check>,
}

impl Additions<'_> {
    /// The result of an elementwise program, whose inputs are known to broadcast together.
    pub fn map(&mut self, program: Program, inputs: Vec<Tensor>) -> Tensor {
        let (shape, dtype) = (broadcast_shape(&inputs), program.steps.last().expect("a program has a step").dtype);
        self.add(Primitive::Map(program), inputs, Vec::new(), dtype, &shape)
    }

    /// A size as an `int64` tensor of rank 0.
    pub fn size(&mut self, size: Dim) -> Tensor {
        self.add(Primitive::Dims, Vec::new(), vec![size], DType::I64, &[])
    }

    /// Has each run check that `zero` is zero.
    pub fn require_zero(&mut self, zero: Dim, message: &str) {
        let (node, basic_block) = (Arc::clone(&self.replaced.name), self.replaced.basic_block);
        let check = Check { zero, node, message: message.into(), values: Vec::new(), basic_block };
        self.checks.extend(Some(check).filter(|check| !check.zero.is(0)));
    }

    fn add(
        &mut self,
        primitive: Primitive,
        inputs: Vec<Tensor>,
        dims: Vec<Dim>,
        dtype: DType,
        shape: &[Dim],
    ) -> Tensor {
        let output = Tensor { buffer: self.first_buffer + self.nodes.len(), dtype, view: View::dense(shape) };
        self.nodes.push(Node { primitive, inputs, dims, output: output.clone(), ..self.replaced.clone() });
        output
    }
}

/// The shape of tensors that are known to broadcast together.
pub(super) fn broadcast_shape<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Vec<Dim> {
    let mut reversed: Vec<Dim> = Vec::new();
    for tensor in tensors {
        reversed.resize(reversed.len().max(tensor.rank()), Dim::ONE);
        reversed.iter_mut().zip(tensor.shape().iter().rev()).for_each(|(size, other)| *size = size.broadcast(other));
    }
    reversed.into_iter().rev().collect()
}

/// Replaces each node for which `rewrite` has a replacement, which writes the same buffer, and puts what it has added
/// before that. Every call sees the graph as it was. Nodes with several outputs stay as they are.
pub(super) fn expand_nodes(
    graph: &mut Graph,
    rewrite: impl Fn(Matcher<'_>, &Node, &mut Additions<'_>) -> Option<Node>,
) {
    let (uses, mut nodes, mut checked) = (Uses::of(graph), Vec::new(), HashSet::new());
    for index in 0..graph.nodes.len() {
        let (replaced, first_buffer) = (&graph.nodes[index], graph.buffers.next_idx());
        let mut additions = Additions { replaced, first_buffer, nodes: Vec::new(), checks: Vec::new() };
        let matcher = Matcher { graph, uses: &uses };
        match replaced.more_outputs.is_empty().then(|| rewrite(matcher, replaced, &mut additions)).flatten() {
            None => nodes.push(replaced.clone()),
            Some(replacement) => {
                let Additions { nodes: added, checks, .. } = additions;
                for Node { output, .. } in &added {
                    let (shape, place) = (output.shape().to_vec(), PlaceId::global(0.into()));
                    graph.buffers.push(Buffer { contents: Contents::Computed, dtype: output.dtype, shape, place });
                }
                let is_new = |check: &Check| checked.insert((check.basic_block, check.zero.clone()));
                graph.checks.extend(checks.into_iter().filter(is_new));
                nodes.extend(added.into_iter().chain([replacement]));
            }
        }
    }
    graph.nodes = nodes;
}
