//! Recognises `softmax(mask(softcap(Q K' * scale))) V`, where the mask is any few additions and selections.

use tenstow_core::DType;
use tenstow_core::primitive::{Binary, MASKED, Op, Primitive, Unary};
use tenstow_ir::dim::Dim;

use super::expression::{Expression, Value};
use crate::graph::{AttentionMask, Node, Tensor, View};
use crate::passes::additions::Additions;
use crate::passes::patterns::{Argument, Matcher, Simple, cast_of};

/// The most operations that a mask is applied with.
const MAX_MASKS: usize = 4;

/// One operation that masks scores.
enum Masked<'a> {
    Add(&'a Tensor),
    /// A score stays where `condition` has the value `keeps`, and otherwise becomes `fill`.
    Select {
        condition: &'a Tensor,
        keeps: bool,
        fill: f32,
    },
}

/// How scores are made from queries and keys.
struct Scores<'a> {
    product: &'a Node,
    scale: f64,
    softcap: f64,
    /// The masks, in the order in which they are applied.
    masks: Vec<Masked<'a>>,
    /// The product's result as the scale or the first mask reads it, which may be with its batch reshaped.
    unmasked: Tensor,
}

pub(super) fn recognise(matcher: Matcher<'_>, node: &Node, additions: &mut Additions<'_>) -> Option<Node> {
    let (Primitive::MatMul(..), [weights, values], DType::F32) = (&node.primitive, &node.inputs[..], node.output.dtype)
    else {
        return None;
    };
    // If anything else reads the weights, they have to be built anyway.
    let weights =
        Some(unrounded(matcher, weights).unwrap_or(weights)).filter(|part| matcher.uses.is_only_read(part))?;
    let guarded = without_nan_guard(matcher, weights);
    let softmax = matcher
        .producer(guarded.unwrap_or(weights))
        .filter(|node| node.primitive == Primitive::Softmax { log: false })?;
    let logits = as_written(matcher, &softmax.inputs[0]);
    let Scores { product, scale, softcap, masks, unmasked } = scores(matcher, logits, MAX_MASKS)?;
    let (masking, more, dims) = combine(&masks, additions)?.into_parts();
    let [queries, keys] = &product.inputs[..] else { return None };
    let keys = keys.move_axis(keys.rank() - 1, keys.rank() - 2);
    let (scale, softcap) = (scale as f32, softcap as f32);
    let mut operands = [queries.clone(), keys, values.clone(), node.output.clone()];
    // A model may reshape the batch for its masks, and back again. The operands then take the shape of the masks.
    if unmasked != product.output || *logits != softmax.inputs[0] {
        let (from, to) = (batch(&product.output), batch(&unmasked));
        let is_undone = softmax.output.shape() == product.output.shape() && batch(&node.output) == from;
        let widening = logits.view.len() - unmasked.view.len();
        (is_undone && logits.rank() == unmasked.rank() && widening.typical() == 0).then_some(())?;
        additions.require_zero(widening, "its mask is larger than its scores");
        for operand in &mut operands {
            let matrix = operand.shape()[operand.rank() - 2..].to_vec();
            operand.view = operand.view.expand(&[from, &matrix].concat()).reshape(&[to, &matrix].concat())?;
        }
    }
    let [inputs @ .., output] = operands;
    Some(Node {
        primitive: Primitive::Attention {
            scale,
            zero_nan_rows: guarded.is_some(),
            softcap,
            masking,
            allows_bf16: false,
        },
        inputs: inputs.into_iter().chain(more).collect(),
        output,
        dims,
        ..node.clone()
    })
}

fn batch(matrices: &Tensor) -> &[Dim] {
    &matrices.shape()[..matrices.rank().saturating_sub(2)]
}

/// The output of the node that writes `tensor`, if both are dense from the start of their buffer; or else `tensor`.
fn as_written<'a>(matcher: Matcher<'a>, tensor: &'a Tensor) -> &'a Tensor {
    let is_dense = |tensor: &&Tensor| tensor.view == View::dense(tensor.shape());
    matcher
        .writer(tensor)
        .map(|node| &node.output)
        .filter(|output| is_dense(output) && is_dense(&tensor))
        .unwrap_or(tensor)
}

/// Matches weights that a model rounds to half floats only to multiply them by values of that type.
fn unrounded<'a>(matcher: Matcher<'a>, weights: &'a Tensor) -> Option<&'a Tensor> {
    let cast_from = |tensor: &&'a Tensor| {
        let cast = matcher.producer(tensor).filter(|_| matcher.uses.is_only_read(tensor))?;
        cast_of(cast).filter(|from| from.dtype.is_float())
    };
    let is_for_product = !matcher.graph.explicit_casts.contains(&weights.buffer);
    let half = cast_from(&weights).filter(|half| half.dtype.is_half() && is_for_product)?;
    std::iter::successors(Some(half), cast_from).last().filter(|wide| wide.dtype == DType::F32)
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

/// Matches scores under at most `masks` masks.
fn scores<'a>(matcher: Matcher<'a>, tensor: &'a Tensor, masks: usize) -> Option<Scores<'a>> {
    let select = |condition, keeps, fill: f64| Masked::Select { condition, keeps, fill: fill as f32 };
    let readings = match matcher.simple(tensor).filter(|_| masks > 0) {
        Some(Simple::Binary(Binary::Add, Argument::Tensor(a), Argument::Tensor(b))) => {
            vec![(a, Masked::Add(b)), (b, Masked::Add(a))]
        }
        Some(Simple::Select(Argument::Tensor(condition), yes, no)) => match (yes, no) {
            (Argument::Tensor(inner), Argument::Number(fill)) => vec![(inner, select(condition, true, fill))],
            (Argument::Number(fill), Argument::Tensor(inner)) => vec![(inner, select(condition, false, fill))],
            _ => return None,
        },
        _ => return capped_product(matcher, tensor),
    };
    readings.into_iter().find_map(|(inner, mask)| {
        let mut found = scores(matcher, inner, masks - 1)?;
        found.masks.push(mask);
        Some(found)
    })
}

/// Matches a scaled product, which may be capped as `c * tanh(x / c)`.
fn capped_product<'a>(matcher: Matcher<'a>, tensor: &'a Tensor) -> Option<Scores<'a>> {
    let (mut inner, mut scale) = unscaled(matcher, tensor);
    let mut softcap = 0.0;
    if let Some(Simple::Unary(Unary::Tanh, Argument::Tensor(argument))) = matcher.simple(&inner) {
        softcap = Some(scale).filter(|&cap| cap > 0.0 && (cap as f32).is_normal())?;
        (inner, scale) = unscaled(matcher, argument);
        scale *= softcap;
    }
    let product =
        matcher.producer(as_written(matcher, &inner)).filter(|node| matches!(node.primitive, Primitive::MatMul(..)))?;
    let has_same_rows = product.output.shape().last_chunk::<2>() == inner.shape().last_chunk();
    (has_same_rows && product.output.view.len() == inner.view.len()).then_some(())?;
    Some(Scores { product, scale, softcap, masks: Vec::new(), unmasked: inner })
}

/// Splits a tensor into another and the numbers that it was multiplied by.
fn unscaled(matcher: Matcher<'_>, tensor: &Tensor) -> (Tensor, f64) {
    let split = |tensor: &Tensor| {
        let node = matcher.writer(tensor)?;
        let (inner, factor) = Simple::of(node)?.scaled()?;
        Some((matcher.carry(inner, &node.output, tensor)?, factor))
    };
    let (mut tensor, mut scale) = (tensor.clone(), 1.0);
    while let Some((inner, factor)) = split(&tensor) {
        (tensor, scale) = (inner, scale * factor);
    }
    (tensor, scale)
}

/// The one bias and the one set of flags that do what `masks` do, unless the primitive cannot.
fn combine(masks: &[Masked<'_>], additions: &mut Additions<'_>) -> Option<AttentionMask> {
    let mut parts = Expression::default();
    let (mut bias, mut hiding) = (parts.number(0.0, DType::F32), None::<(Value, f32)>);
    for mask in masks {
        let is_compatible = |fill| match *mask {
            Masked::Add(_) => fill == f32::NEG_INFINITY,
            Masked::Select { fill: other, .. } => fill == other,
        };
        // The primitive has one fill, which comes last. An earlier one can be added instead if it outweighs any score.
        if let Some((flags, fill)) = hiding.take_if(|&mut (_, fill)| !is_compatible(fill)) {
            let fill = parts.number(f64::from(Some(fill).filter(|&fill| fill < MASKED)?), DType::F32);
            bias = parts.push(Op::Select(flags, bias, fill), DType::F32);
        }
        match *mask {
            Masked::Add(tensor) => {
                let addend = parts.tensor(tensor);
                bias = parts.push(Op::Binary(Binary::Add, bias, addend), DType::F32);
            }
            Masked::Select { condition, keeps, fill } => {
                let condition = parts.tensor(condition);
                let mut flags = if keeps { condition } else { parts.not(condition) };
                hiding.into_iter().for_each(|(earlier, _)| flags = parts.and(earlier, flags));
                hiding = Some((flags, Some(fill).filter(|&fill| fill < f32::INFINITY)?));
            }
        }
    }
    let mut mask = AttentionMask { bias: parts.operand(bias, 0.0, additions)?, ..AttentionMask::default() };
    if let Some((flags, fill)) = hiding {
        (mask.flags, mask.fill, mask.replaces) = (parts.operand(flags, 1.0, additions)?, fill, true);
    }
    Some(mask)
}
