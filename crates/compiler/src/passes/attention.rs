//! Recognises `softmax(Q K' * scale + mask) V`, wherever the scale was applied.

use tenstow_core::DType;
use tenstow_core::primitive::{Binary, Masking, Primitive, Unary};

use super::patterns::{Argument, Matcher, Simple, rewrite_nodes};
use crate::graph::{Graph, Node, Tensor};

pub(super) fn run(graph: &mut Graph) {
    rewrite_nodes(graph, recognise);
}

fn recognise(matcher: Matcher<'_>, node: &Node) -> Option<Node> {
    let (Primitive::MatMul(_), [weights, values], DType::F32) = (&node.primitive, &node.inputs[..], node.output.dtype)
    else {
        return None;
    };
    let guarded = without_nan_guard(matcher, weights);
    let softmax = matcher
        .producer(guarded.unwrap_or(weights))
        .filter(|node| node.primitive == Primitive::Softmax { log: false })?;
    // If anything else reads the weights, they have to be built anyway.
    if !matcher.uses.is_only_read(weights) {
        return None;
    }
    let logits = &softmax.inputs[0];
    let sum = matcher.simple(logits).and_then(|simple| simple.with_tensors(Binary::Add));
    let candidates = sum.map_or(vec![(logits, None)], |[a, b]| vec![(a, Some(b)), (b, Some(a))]);
    candidates.into_iter().find_map(|(scores, mask)| {
        let (scores, scale) = unscaled(matcher, scores);
        let product = matcher.producer(&scores).filter(|node| matches!(node.primitive, Primitive::MatMul(_)))?;
        let ((queries, query_scale), (keys, key_scale)) =
            (unscaled(matcher, &product.inputs[0]), unscaled(matcher, &product.inputs[1]));
        let keys = keys.move_axis(keys.rank() - 1, keys.rank() - 2);
        let scale = (scale * query_scale * key_scale) as f32;
        let inputs = [queries, keys, values.clone()].into_iter().chain(mask.cloned()).collect();
        Some(Node {
            primitive: Primitive::Attention {
                scale,
                zero_nan_rows: guarded.is_some(),
                softcap: 0.0,
                masking: Masking::default(),
            },
            inputs,
            ..node.clone()
        })
    })
}

/// Matches `where(isnan(p), 0, p)`, with which PyTorch handles rows that are masked entirely.
fn without_nan_guard<'a>(matcher: Matcher<'a>, tensor: &Tensor) -> Option<&'a Tensor> {
    let Simple::Select(Argument::Tensor(is_nan), Argument::Number(0.0), Argument::Tensor(weights)) =
        matcher.simple(tensor)?
    else {
        return None;
    };
    let Simple::Unary(Unary::Not, Argument::Tensor(is_number)) = matcher.simple(is_nan)? else { return None };
    (matcher.simple(is_number)?.with_tensors(Binary::Equal)? == [weights; 2]).then_some(weights)
}

/// Splits a tensor into another and the number that it was multiplied by.
fn unscaled(matcher: Matcher<'_>, tensor: &Tensor) -> (Tensor, f64) {
    let split = || {
        let node = matcher.writer(tensor)?;
        let (inner, factor) = match Simple::of(node)? {
            Simple::Binary(Binary::Div, Argument::Tensor(inner), Argument::Number(divisor)) => (inner, 1.0 / divisor),
            simple => simple.with_number(Binary::Mul)?,
        };
        Some((matcher.carry(inner, &node.output, tensor)?, factor))
    };
    split().unwrap_or_else(|| (tensor.clone(), 1.0))
}
