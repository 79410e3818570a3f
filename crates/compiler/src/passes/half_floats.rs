//! Keeps half floats as `float32` from one operation to the next, so that they fuse as `float32` does.
//!
//! Each such tensor gets a *wide* version in `float32`, from which its own buffer is written; `dead_code` drops the
//! buffers that nothing reads. A tensor that must be [rounded](super::rounding) is never read wide, so all its readers
//! see one value. Large constants keep their size.

use std::collections::HashMap;
use std::sync::Arc;

use tenstow_core::index::IndexVec;
use tenstow_core::primitive::{Op, Primitive, Program};
use tenstow_core::{Converted, DType};
use tenstow_ir::dim::Dim;

use super::patterns::cast_of;
use super::rounding::{can_widen, observed, reads_either_width};
use crate::analysis::uses::Uses;
use crate::graph::{Buffer, BufferId, Contents, Graph, Node, Tensor, View};

/// The most elements of a constant that is loaded as `float32`.
const SMALL: i64 = 1 << 16;

pub(super) fn run(graph: &mut Graph) {
    if !graph.buffers.iter().any(|buffer| buffer.dtype.is_half()) {
        return;
    }
    let uses = Uses::of(graph);
    let observed = observed(graph, &uses);
    let nodes = std::mem::take(&mut graph.nodes);
    let mut pass = Promotion { graph, uses: &uses, observed, wide_buffers: HashMap::new(), casts: HashMap::new() };
    for mut node in nodes {
        let takes_both = reads_either_width(&node.primitive);
        for input in node.inputs.iter_mut().filter(|input| input.dtype == DType::F32 || takes_both) {
            *input = pass.wide_version(input).unwrap_or_else(|| input.clone());
        }
        match (cast_of(&node).cloned(), node.output.dtype) {
            _ if uses.writer(&node.output).is_none() => {}
            (Some(from), to) if from.dtype == DType::F32 && to.is_half() => pass.equate(&node.output, &from),
            (Some(from), to) => {
                if let Some(wide) = pass.wide_version(&from).filter(|_| from.dtype.is_half()) {
                    node.primitive = if to == DType::F32 { Primitive::Copy } else { cast(DType::F32, to) };
                    if to == DType::F32 {
                        pass.equate(&node.output, &wide);
                    }
                    node.inputs[0] = wide;
                }
            }
            (None, _) => node = pass.promote(node),
        }
        pass.graph.nodes.push(node);
    }
}

struct Promotion<'a> {
    graph: &'a mut Graph,
    uses: &'a Uses,
    observed: IndexVec<BufferId, bool>,
    /// For a buffer, the `float32` one that has the same values in the same places.
    wide_buffers: HashMap<BufferId, BufferId>,
    /// The `float32` copies of tensors that have no wide version.
    casts: HashMap<(BufferId, View), Tensor>,
}

impl Promotion<'_> {
    fn wide_version(&self, tensor: &Tensor) -> Option<Tensor> {
        self.wide_buffers.get(&tensor.buffer).map(|&buffer| Tensor {
            buffer,
            dtype: DType::F32,
            view: tensor.view.clone(),
        })
    }

    /// Has the readers of `tensor` read `wide` instead, unless they must see it rounded.
    fn equate(&mut self, tensor: &Tensor, wide: &Tensor) {
        let is_rounded = tensor.dtype.is_half() && self.observed[tensor.buffer];
        if !is_rounded && self.graph.are_alike(tensor, wide) {
            self.wide_buffers.insert(tensor.buffer, wide.buffer);
        }
    }

    /// A `float32` buffer that is otherwise like `like`, through `view`.
    fn allocate(&mut self, like: Buffer, view: View) -> Tensor {
        self.graph.widened.insert(self.graph.buffers.next_idx(), like.dtype);
        Tensor { buffer: self.graph.buffers.push(Buffer { dtype: DType::F32, ..like }), dtype: DType::F32, view }
    }

    /// Adds the nodes that compute in `float32` what `node` does, and returns the last, which writes its output.
    fn promote(&mut self, node: Node) -> Node {
        let primitive = match &node.primitive {
            Primitive::Map(program) => widened(program).map(Primitive::Map),
            primitive if can_widen(primitive) => {
                let input = &node.inputs[0];
                (input.dtype.is_half() && self.wide_buffers.contains_key(&input.buffer)).then(|| primitive.clone())
            }
            _ => None,
        };
        let Some(primitive) = primitive else { return node };
        let inputs = node.inputs.iter().map(|input| self.widen(input, &node)).collect();
        let output = &node.output;
        if !output.dtype.is_half() {
            return Node { primitive, inputs, ..node };
        }
        let buffer = self.graph.buffers[output.buffer].clone();
        let whole = if output.view.runs_backwards() { View::dense(&buffer.shape) } else { output.view.clone() };
        let wide = self.allocate(buffer, output.view.clone());
        self.wide_buffers.extend((!self.observed[output.buffer]).then_some((output.buffer, wide.buffer)));
        self.graph.nodes.push(Node { primitive, inputs, output: wide.clone(), ..node.clone() });
        let (inputs, output) = (vec![wide.viewed(whole.clone())], output.viewed(whole));
        Node { primitive: cast(DType::F32, output.dtype), inputs, output, ..node }
    }

    /// An input of `reader`, as `float32` if it is a half float.
    fn widen(&mut self, tensor: &Tensor, reader: &Node) -> Tensor {
        let key = (tensor.buffer, tensor.view.clone());
        if !tensor.dtype.is_half() {
            return tensor.clone();
        } else if let Some(known) = self.wide_version(tensor).or_else(|| self.casts.get(&key).cloned()) {
            return known;
        }
        let buffer = self.graph.buffers[tensor.buffer].clone();
        if let Some(source) = self.graph.source(tensor).cloned()
            && Dim::product(&buffer.shape).fixed().is_some_and(|len| len <= SMALL)
        {
            let contents = Contents::Constant(Arc::new(Converted { source, from: tensor.dtype, to: DType::F32 }));
            let wide = self.allocate(Buffer { contents, ..buffer }, tensor.view.clone());
            self.wide_buffers.insert(tensor.buffer, wide.buffer);
            return wide;
        }
        let like = Buffer { contents: Contents::Computed, shape: tensor.shape().to_vec(), ..buffer };
        let output = self.allocate(like, View::dense_in_order(tensor.shape(), &tensor.view.order()));
        let (primitive, inputs) = (cast(tensor.dtype, DType::F32), vec![tensor.clone()]);
        self.graph.nodes.push(Node { primitive, inputs, output: output.clone(), ..reader.clone() });
        // Other tensors may be read on both sides of a branch.
        if self.uses.writer(tensor).is_some() {
            self.casts.insert(key, output.clone());
        }
        output
    }
}

fn cast(from: DType, to: DType) -> Primitive {
    let mut program = Program::default();
    let input = program.push(Op::Input(0), from);
    program.push(Op::Cast(input), to);
    Primitive::Map(program)
}

/// The program in `float32`, if it has half floats and is not there to round to them.
fn widened(program: &Program) -> Option<Program> {
    let (mut program, mut changed) = (program.clone(), false);
    for step in program.steps.iter_mut().filter(|step| step.dtype.is_half()) {
        if matches!(step.op, Op::Cast(_)) {
            return None;
        }
        (step.dtype, changed) = (DType::F32, true);
    }
    changed.then_some(program)
}
