//! Epilogue fusion: folds a bias, a residual and an activation into the product before them, and a scale and a shift
//! into a normalisation.

use tenstow_core::DType;
use tenstow_core::primitive::{Activation, Binary, Epilogue, Primitive};

use super::patterns::{Argument, Matcher, Simple, rewrite_nodes};
use crate::graph::{Graph, Node, Tensor};

pub(super) fn run(graph: &mut Graph) {
    rewrite_nodes(graph, |matcher, node| {
        let simple = Simple::of(node).filter(|_| node.output.dtype == DType::F32)?;
        // The later producer goes first: the fused node runs here, so its inputs then wait least.
        let mut results: Vec<_> = node.inputs.iter().collect();
        results.sort_by_key(|result| std::cmp::Reverse(matcher.uses.writer(result)));
        results.into_iter().find_map(|result| absorb(matcher, node, simple, result))
    });
}

/// The producer of `result`, extended to do the work of `node`.
fn absorb(matcher: Matcher<'_>, node: &Node, simple: Simple<'_>, result: &Tensor) -> Option<Node> {
    let producer = matcher
        .writer(result)
        .filter(|_| matcher.uses.is_only_read(result) && result.shape() == node.output.shape())?;
    let rule = producer.primitive.output_rule();
    let carry = |tensor: &Tensor| matcher.carry(tensor, result, &producer.output);
    let other = |op: Binary| carry(simple.with_tensors(op)?.into_iter().find(|&other| other != result)?);

    let mut fused = producer.clone();
    if let Primitive::Normalize(settings) = &mut fused.primitive {
        let (flag, op) = match simple {
            Simple::Binary(Binary::Mul, ..) if !settings.scale && !settings.shift => (&mut settings.scale, Binary::Mul),
            _ if !settings.shift => (&mut settings.shift, Binary::Add),
            _ => return None,
        };
        *flag = true;
        fused.inputs.push(as_row_vector(&other(op)?)?);
    } else {
        let mut epilogue = producer.primitive.epilogue()?;
        match other(Binary::Add).filter(|_| epilogue.activation.is_none()) {
            Some(addend) => match as_row_vector(&addend).filter(|_| !epilogue.bias) {
                Some(bias) => {
                    epilogue.bias = true;
                    fused.inputs.insert(epilogue.bias_input()?, bias);
                }
                None if !epilogue.residual && addend.view.obeys(rule) => {
                    epilogue.residual = true;
                    fused.inputs.insert(epilogue.residual_input()?, addend);
                }
                None => return None,
            },
            None => epilogue.activation = Some(activation(epilogue, simple)?),
        }
        fused.primitive.set_epilogue(epilogue);
    }
    fused.output = carry(&node.output).filter(|output| output.view.obeys(rule))?;
    Some(fused)
}

/// The activation that does both that of `epilogue` and then `simple`.
fn activation(epilogue: Epilogue, simple: Simple<'_>) -> Option<Activation> {
    let bound = |op| simple.with_number(op).map(|(_, bound)| bound as f32).filter(|bound| !bound.is_nan());
    match (epilogue.activation, simple) {
        (None, Simple::Unary(op, Argument::Tensor(_))) => Some(Activation::Unary(op)),
        (None, Simple::Binary(Binary::Max, ..)) => Some(Activation::Clamp(bound(Binary::Max)?, f32::INFINITY)),
        (None, _) => Some(Activation::Clamp(f32::NEG_INFINITY, bound(Binary::Min)?)),
        (Some(Activation::Clamp(low, high)), _) => Some(Activation::Clamp(low, high.min(bound(Binary::Min)?))),
        _ => None,
    }
}

/// The one row that every row of `tensor` repeats.
fn as_row_vector(tensor: &Tensor) -> Option<Tensor> {
    let last = tensor.rank() - 1;
    let repeats = tensor.view.strides[..last].iter().all(|stride| stride.is(0));
    (repeats && tensor.view.has_adjacent_rows() && !tensor.view.len().is(0)).then(|| tensor.permute([last]))
}
