//! Finds the half-float tensors that must be rounded, because something can tell them from their unrounded values.
//!
//! Sums and smooth functions of an unrounded value are only more accurate. A comparison, a sort or an output is not, and
//! sees a value just as well through a copy, a selection or a maximum. Adding a mask of zeros hands a value on too, so a
//! tensor that reaches a comparison through arithmetic is rounded if it has another reader to disagree with.

use tenstow_core::index::IndexVec;
use tenstow_core::primitive::{Binary, Op, Pooling, Primitive, Program, Reduction, Unary};

use super::patterns::cast_of;
use crate::analysis::uses::Uses;
use crate::graph::{BufferId, Graph, Node};

/// What depends on the exact values of a tensor.
#[derive(Clone, Copy, Default)]
struct Exposure {
    /// Whether the values can be told from unrounded ones.
    is_observed: bool,
    /// Whether the values, or sums and products of them, are compared or ranked.
    decides: bool,
}

impl Exposure {
    const DECIDES: Self = Self { is_observed: true, decides: true };

    fn add(&mut self, other: Self) {
        self.is_observed |= other.is_observed;
        self.decides |= other.decides;
    }

    fn decides_if(condition: bool) -> Self {
        if condition { Self::DECIDES } else { Self::default() }
    }
}

/// For each buffer, whether its exact values can be observed.
pub(super) fn observed(graph: &Graph, uses: &Uses) -> IndexVec<BufferId, bool> {
    let mut exposures = graph.per_buffer(Exposure::default());
    let outputs = graph.outputs.iter().map(|output| output.tensor.buffer);
    let passed = graph.terminators.iter().flat_map(|terminator| &terminator.arguments).map(|argument| argument.from);
    outputs.chain(passed).for_each(|buffer| exposures[buffer].is_observed = true);
    for node in graph.nodes.iter().rev() {
        // A node with several outputs is never widened, so it rounds them all.
        node.more_outputs.iter().for_each(|output| exposures[output.buffer].is_observed |= output.dtype.is_half());
        let (is_alone, is_explicit) =
            (uses.writer(&node.output).is_some(), graph.explicit_casts.contains(&node.output.buffer));
        let can_stay_wide = is_alone && cast_of(node).is_none_or(|from| graph.are_alike(from, &node.output));
        let result = &mut exposures[node.output.buffer];
        result.is_observed |= node.output.dtype.is_half() && (is_explicit || !can_stay_wide);
        for (input, mut exposure) in node.inputs.iter().zip(of_inputs(node, *result)) {
            // A model that widens a tensor can compare it with what the other readers got. If there are none, as for
            // PyTorch's attention scores, rounding would only keep the tensor from fusing.
            let may_disagree = (is_explicit || exposure.decides) && !uses.is_only_read(input);
            let can_read_wide = is_alone && can_widen(&node.primitive) || reads_either_width(&node.primitive);
            exposure.is_observed |= input.dtype.is_half() && (may_disagree || !can_read_wide);
            exposures[input.buffer].add(exposure);
        }
    }
    exposures.iter().map(|exposure| exposure.is_observed).collect()
}

/// Whether a primitive on half floats can work on `float32` instead.
pub(super) fn can_widen(primitive: &Primitive) -> bool {
    matches!(primitive, Primitive::Map(_) | Primitive::Copy | Primitive::Reduce { .. } | Primitive::Cumulative { .. })
}

/// Whether a primitive takes `float32` wherever it takes half floats, with no other change.
pub(super) fn reads_either_width(primitive: &Primitive) -> bool {
    matches!(primitive, Primitive::Attention { .. })
}

/// The exposure that `node` gives each of its inputs, from that of its `result`.
fn of_inputs(node: &Node, result: Exposure) -> Vec<Exposure> {
    let each = match &node.primitive {
        Primitive::Map(program) => return of_program(program, node.inputs.len(), result),
        Primitive::Sort { .. } | Primitive::Host(_) => Exposure::DECIDES,
        Primitive::Reduce { op: Reduction::ArgMax | Reduction::ArgMin, .. } => Exposure::DECIDES,
        Primitive::Reduce { op: Reduction::Max | Reduction::Min, .. } => Exposure { decides: true, ..result },
        Primitive::Pool(_, Pooling::Max, _) | Primitive::Copy | Primitive::Blend { .. } => result,
        Primitive::Gather { .. } | Primitive::Scatter { .. } => result,
        _ => Exposure::default(),
    };
    vec![each; node.inputs.len()]
}

fn of_program(program: &Program, inputs: usize, result: Exposure) -> Vec<Exposure> {
    let (mut steps, mut inputs) = (vec![Exposure::default(); program.steps.len()], vec![Exposure::default(); inputs]);
    steps[program.steps.len() - 1] = result;
    for (index, step) in program.steps.iter().enumerate().rev() {
        let of_step = steps[index];
        let mut expose = |arguments: &[usize], exposure| arguments.iter().for_each(|&step| steps[step].add(exposure));
        match step.op {
            Op::Input(input) => inputs[input].add(of_step),
            Op::Cast(a) => expose(&[a], if step.dtype.is_float() { of_step } else { Exposure::DECIDES }),
            Op::Unary(Unary::Neg | Unary::Abs, a) => expose(&[a], of_step),
            Op::Unary(op, a) => expose(&[a], Exposure::decides_if(has_edge(op))),
            Op::Select(_, a, b) | Op::Binary(Binary::Min | Binary::Max, a, b) => expose(&[a, b], of_step),
            Op::Binary(Binary::Add | Binary::Sub | Binary::Mul | Binary::Div, a, b) => {
                expose(&[a, b], Exposure { is_observed: false, ..of_step })
            }
            // This is the test for NaN, which rounding does not change.
            Op::Binary(Binary::Equal, a, b) if program.steps[a].op == program.steps[b].op => {}
            // A negative base needs a whole exponent.
            Op::Binary(Binary::Pow, _, exponent) => expose(&[exponent], Exposure::DECIDES),
            Op::Binary(op, a, b) => {
                expose(&[a, b], Exposure::decides_if(op.is_comparison() || matches!(op, Binary::Rem | Binary::Mod)))
            }
            Op::Constant(_) => {}
        }
    }
    inputs
}

/// Whether a function jumps, or its domain ends, at a value to which others round.
fn has_edge(op: Unary) -> bool {
    use Unary::*;
    matches!(op, Sign | Floor | Ceil | Round | Asin | Acos | Acosh | Atanh | Log1p)
}
