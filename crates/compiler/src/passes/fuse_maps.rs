//! Elementwise fusion: joins elementwise nodes into programs, so that the values between them never reach memory.

use tenstow_core::MAX_OPERANDS;
use tenstow_core::primitive::{Op, Primitive, Program, byte_range};

use super::patterns::Matcher;
use crate::analysis::uses::Uses;
use crate::graph::{Graph, Node, Tensor};

pub(super) fn run(graph: &mut Graph) {
    // Joining two branches can leave their common source with one reader, so a second round may find more.
    for _ in 0..3 {
        let (uses, mut changed) = (Uses::of(graph), false);
        for index in 0..graph.nodes.len() {
            let mut input = 0;
            while input < graph.nodes[index].inputs.len() {
                match inline(Matcher { graph, uses: &uses }, &graph.nodes[index], input) {
                    Some(node) => (graph.nodes[index], changed) = (node, true),
                    None => input += 1,
                }
            }
        }
        if !changed {
            break;
        }
        super::dead_code::run(graph);
    }
}

/// `node` with the program that computes one of its inputs built in.
fn inline(matcher: Matcher<'_>, node: &Node, input: usize) -> Option<Node> {
    let tensor = &node.inputs[input];
    let producer = matcher.writer(tensor)?;
    let (Primitive::Map(outer), Primitive::Map(inner)) = (&node.primitive, &producer.primitive) else { return None };
    // Quantised tensors are cheap to hold and to read again, and programs between them have kernels of their own.
    let (writes_bytes, reads_bytes) =
        (inner.quantization_at(inner.steps.len() - 1).is_some(), inner.is_dequantization());
    let joins_bytes = reads_bytes && node.inputs.iter().any(|other| byte_range(other.dtype).is_some());
    if writes_bytes || !(reads_bytes || matcher.uses.is_only_read(tensor)) {
        return None;
    }
    // A value that is broadcast would be computed again for each use.
    let long_axes = |tensor: &Tensor| tensor.shape().iter().filter(|size| !size.is(1)).count();
    if long_axes(tensor) < long_axes(&node.output) && !joins_bytes {
        return None;
    }
    let carry = |input: &Tensor| {
        if producer.output == *tensor { Some(input.clone()) } else { matcher.carry(input, &producer.output, tensor) }
    };
    let inner_inputs = producer.inputs.iter().map(carry).collect::<Option<Vec<_>>>()?;

    let mut joined = Joined::default();
    let result = joined.append(inner, &inner_inputs, None);
    joined.append(outer, &node.inputs, Some((input, result)));
    let fits = joined.program.steps.len() <= Program::MAX_STEPS && joined.inputs.len() < MAX_OPERANDS;
    fits.then(|| Node { primitive: Primitive::Map(joined.program), inputs: joined.inputs, ..node.clone() })
}

#[derive(Default)]
struct Joined {
    program: Program,
    inputs: Vec<Tensor>,
}

impl Joined {
    /// Appends `program` and returns the step of its result. `computed` is an input that an earlier step stands for.
    fn append(&mut self, program: &Program, inputs: &[Tensor], computed: Option<(usize, usize)>) -> usize {
        let mut moved: Vec<usize> = Vec::new();
        for step in &program.steps {
            moved.push(match (step.op, computed) {
                (Op::Input(input), Some((replaced, by))) if input == replaced => by,
                (Op::Input(input), _) => self.input(&inputs[input]),
                (op, _) => self.program.push(op.with_arguments(|argument| moved[argument]), step.dtype),
            });
        }
        moved[moved.len() - 1]
    }

    fn input(&mut self, tensor: &Tensor) -> usize {
        let known = self.inputs.iter().position(|input| input == tensor);
        let step = known.and_then(|input| self.program.steps.iter().position(|step| step.op == Op::Input(input)));
        step.unwrap_or_else(|| {
            self.inputs.push(tensor.clone());
            self.program.push(Op::Input(self.inputs.len() - 1), tensor.dtype)
        })
    }
}
