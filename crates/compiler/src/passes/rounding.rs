//! Finds the half-float tensors that must be rounded, because something can tell them from their unrounded values.
//!
//! Sums and smooth functions of an unrounded value are only more accurate. A comparison, a sort or an output is not, and
//! sees a value just as well through a copy, a selection or a maximum.

use tenstow_core::primitive::{Binary, Op, Pooling, Primitive, Program, Reduction, Unary};

use super::patterns::{Uses, cast_of};
use crate::graph::{Graph, Node};

/// For each buffer, whether its exact values can be observed.
pub(super) fn observed(graph: &Graph, uses: &Uses) -> Vec<bool> {
    let mut observed = vec![false; graph.buffers.len()];
    let outputs = graph.outputs.iter().map(|output| output.tensor.buffer);
    let passed = graph.controls.iter().flat_map(|control| &control.passes).map(|pass| pass.from);
    outputs.chain(passed).for_each(|buffer| observed[buffer] = true);
    for node in graph.nodes.iter().rev() {
        let (is_alone, is_explicit) =
            (uses.writer(&node.output).is_some(), graph.explicit_casts.contains(&node.output.buffer));
        let can_stay_wide = is_alone && cast_of(node).is_none_or(|from| graph.are_alike(from, &node.output));
        observed[node.output.buffer] |= node.output.dtype.is_half() && (is_explicit || !can_stay_wide);
        let reaches = reaches(node, observed[node.output.buffer]);
        for (input, is_seen) in node.inputs.iter().zip(reaches) {
            // A model that widens a tensor can compare it with what the other readers got. If there are none, as for
            // PyTorch's attention scores, rounding would only keep the tensor from fusing.
            let reads_rounded = !is_alone || !can_widen(&node.primitive) || is_explicit && !uses.is_only_read(input);
            observed[input.buffer] |= is_seen || input.dtype.is_half() && reads_rounded;
        }
    }
    observed
}

/// Whether a primitive on half floats can work on `float32` instead.
pub(super) fn can_widen(primitive: &Primitive) -> bool {
    matches!(primitive, Primitive::Map(_) | Primitive::Copy | Primitive::Reduce { .. } | Primitive::Cumulative { .. })
}

/// For each input of `node`, whether the node observes it, or hands it on to a result that `is_observed`.
fn reaches(node: &Node, is_observed: bool) -> Vec<bool> {
    let all = match &node.primitive {
        Primitive::Map(program) => return reaches_in(program, node.inputs.len(), is_observed),
        Primitive::Sort { .. } | Primitive::Reduce { op: Reduction::ArgMax | Reduction::ArgMin, .. } => true,
        Primitive::Reduce { op: Reduction::Max | Reduction::Min, .. }
        | Primitive::Pool(_, Pooling::Max)
        | Primitive::Copy
        | Primitive::Gather { .. }
        | Primitive::Scatter { .. }
        | Primitive::Blend => is_observed,
        Primitive::Host(_) => true,
        _ => false,
    };
    vec![all; node.inputs.len()]
}

fn reaches_in(program: &Program, inputs: usize, is_observed: bool) -> Vec<bool> {
    let (mut steps, mut inputs) = (vec![false; program.steps.len()], vec![false; inputs]);
    steps[program.steps.len() - 1] = is_observed;
    for (index, step) in program.steps.iter().enumerate().rev() {
        let own = steps[index];
        let mut mark = |arguments: &[usize], is_seen: bool| arguments.iter().for_each(|&step| steps[step] |= is_seen);
        match step.op {
            Op::Input(input) => inputs[input] |= own,
            Op::Cast(a) => mark(&[a], own || !step.dtype.is_float()),
            Op::Unary(Unary::Neg | Unary::Abs, a) => mark(&[a], own),
            Op::Unary(op, a) => mark(&[a], has_edge(op)),
            Op::Select(_, a, b) | Op::Binary(Binary::Min | Binary::Max, a, b) => mark(&[a, b], own),
            // This is the test for NaN, which rounding does not change.
            Op::Binary(Binary::Equal, a, b) if program.steps[a].op == program.steps[b].op => {}
            // A negative base needs a whole exponent.
            Op::Binary(Binary::Pow, _, exponent) => mark(&[exponent], true),
            Op::Binary(op, a, b) => mark(&[a, b], op.is_comparison() || matches!(op, Binary::Rem | Binary::Mod)),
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
