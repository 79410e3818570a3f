//! Replaces a mask that has an element for each query and key by a band, with flags or a bias for each key.
//!
//! The mask is [traced](super::trace) back to a few limits on the distance between a key and a query. It is then
//! simplified for each way in which those can hold. If that gives one result between two of the limits and another
//! outside them, and the primitive's fill can turn the first into the second, then those two are the band.

use std::collections::BTreeSet;

use tenstow_core::DType;
use tenstow_core::primitive::{Binary, MASKED, Op, Primitive};
use tenstow_ir::dim::Dim;

use super::affine::Limit;
use super::expression::{Expression, Value};
use super::trace::{Trace, varies};
use crate::graph::{AttentionMask, Node, QueryOffset};
use crate::passes::additions::{Additions, broadcast_shape};
use crate::passes::patterns::Matcher;

/// The most limits in a mask. The work doubles with each.
const MAX_LIMITS: usize = 6;

/// A mask's bias and flags.
#[derive(Clone, Copy, PartialEq)]
struct Operands {
    bias: Value,
    flags: Value,
}

/// A mask inside its band, and what it does to hidden scores.
#[derive(Clone, Copy)]
struct Inside {
    operands: Operands,
    fill: f32,
    replaces: bool,
}

/// The distances above one limit and up to another, each of which is given by its number.
#[derive(Clone, Copy)]
struct Band {
    above: Option<usize>,
    up_to: Option<usize>,
}

pub(super) fn extract(matcher: Matcher<'_>, node: &Node, additions: &mut Additions<'_>) -> Option<Node> {
    let Primitive::Attention { scale, zero_nan_rows, softcap, .. } = node.primitive else { return None };
    let (mask, mut trace) = (AttentionMask::of(node)?, Trace::new(matcher));
    let whole = trace_mask(&mut trace, &mask)?;
    let Trace { mut expression, limits, .. } = trace;
    let cases = cases(&mut expression, whole, &limits)?;

    let choices =
        || [None].into_iter().chain((0..limits.len()).filter(|&limit| limits[limit].factors[0] == 0).map(Some));
    let mut bands = choices().flat_map(|above| choices().map(move |up_to| Band { above, up_to }));
    let (band, Inside { operands, fill, replaces }) = bands.find_map(|band| {
        let holds = |limit: Option<usize>, case: usize| limit.map(|limit| case >> limit & 1 == 1);
        let is_inside = |case| holds(band.above, case) != Some(true) && holds(band.up_to, case) != Some(false);
        let [inside, outside] = [true, false].map(|wanted| {
            let mut results: Vec<_> =
                cases.iter().filter(|case| is_inside(case.0) == wanted).map(|case| case.1).collect();
            results.dedup();
            results
        });
        let given = |operands| Inside { operands, fill: mask.fill, replaces: mask.replaces };
        match (&inside[..], &outside[..]) {
            (&[inside], []) => Some((band, given(inside))),
            (&[inside], &[outside]) => Some((band, with_fill(&mut expression, given(inside), outside)?)),
            _ => None,
        }
    })?;

    let mut tensors = [operands.bias, operands.flags].into_iter().flat_map(|value| expression.tensors(value));
    tensors.all(|tensor| varies(tensor) != [true; 2]).then_some(())?;
    let (bias, flags) =
        (expression.operand(operands.bias, 0.0, additions)?, expression.operand(operands.flags, 1.0, additions)?);
    let mut simpler = AttentionMask { bias, flags, lengths: mask.lengths, fill, replaces, ..AttentionMask::default() };
    let sizes = [&node.output, &node.inputs[2]].map(|rows| &rows.shape()[rows.rank() - 2]);
    set_band(&mut simpler, band, &limits, sizes, additions)?;
    let (masking, more, dims) = simpler.into_parts();
    let (primitive, inputs) = (
        Primitive::Attention { scale, zero_nan_rows, softcap, masking, allows_bf16: false },
        [&node.inputs[..3], &more].concat(),
    );
    Some(Node { primitive, inputs, dims, ..node.clone() })
}

/// Traces a mask that has an element for each query and key. A band that it has already becomes part of its flags.
fn trace_mask(trace: &mut Trace<'_>, mask: &AttentionMask) -> Option<Operands> {
    let given = || mask.bias.iter().chain(&mask.flags);
    given().any(|tensor| varies(tensor) == [true; 2]).then_some(())?;
    let shape = broadcast_shape(given());
    let [bias, mut flags] =
        [(&mask.bias, 0, DType::F32), (&mask.flags, 1, DType::Bool)].map(|(tensor, neutral, dtype)| match tensor {
            Some(tensor) => trace.value(&tensor.viewed(tensor.view.expand(&shape))),
            None => trace.expression.number(neutral, dtype),
        });
    for (side, is_after) in [(mask.before, false), (mask.after, true)] {
        let Some(side) = side else { continue };
        let (QueryOffset::Size(offset), Ok(side)) = (&mask.offset, i32::try_from(side).map(i64::from)) else {
            return None;
        };
        let is_within = trace.within((offset + if is_after { side } else { -side - 1 }).into());
        let is_seen = if is_after { is_within } else { trace.expression.not(is_within) };
        flags = trace.expression.and(flags, is_seen);
    }
    Some(Operands { bias, flags })
}

/// What `whole` comes to for each set of limits that may hold together. Each limit has one bit of a set.
fn cases(expression: &mut Expression, whole: Operands, limits: &[Limit]) -> Option<Vec<(usize, Operands)>> {
    let numbers = || 0..limits.len();
    let implies = |&(a, b): &(usize, usize)| limits[b].beyond(&limits[a]).is_some_and(|by| by.is_nonnegative());
    (limits.len() <= MAX_LIMITS).then_some(())?;
    let implications: Vec<_> = numbers().flat_map(|a| numbers().map(move |b| (a, b))).filter(implies).collect();
    let is_possible = |set: &usize| implications.iter().all(|(a, b)| set >> a & 1 <= set >> b & 1);
    let decide = |set: usize| {
        let [bias, flags] =
            [whole.bias, whole.flags].map(|value| expression.decide(value, |limit| set >> limit & 1 == 1));
        (set, Operands { bias, flags })
    };
    Some((0..1 << limits.len()).filter(is_possible).map(decide).collect())
}

/// The mask that does what `given` does inside a band, and outside it what `given` would do with the operands `outside`.
fn with_fill(expression: &mut Expression, given: Inside, outside: Operands) -> Option<Inside> {
    let Inside { operands: inside, fill, replaces } = given;
    if expression.as_number(inside.flags) == Some(0.0) {
        return None;
    } else if expression.as_number(outside.flags) == Some(0.0) {
        return (replaces || fill == f32::NEG_INFINITY || outside.bias == inside.bias).then_some(given);
    }
    let number = expression.as_number(outside.bias).map(|number| number as f32);
    if inside.flags != outside.flags {
        return None;
    } else if expression.as_number(inside.flags).is_none() {
        // The flags have chosen the fill already.
        return (replaces && fill < MASKED && number == Some(fill)).then_some(given);
    }
    let ((terms, total), (outer_terms, outer_total)) = (expression.terms(inside.bias), expression.terms(outside.bias));
    if terms == outer_terms && total == 0.0 {
        return (outer_total < 0.0).then_some(Inside { operands: inside, fill: outer_total, replaces: false });
    }
    let fill = number.filter(|&fill| fill < 0.0 && !terms.is_empty())?;
    if let Op::Select(condition, yes, no) = expression.step(inside.bias).op {
        for (seen, hidden, keeps) in [(yes, no, true), (no, yes, false)] {
            if [seen, hidden].map(|value| expression.as_number(value)) == [Some(0.0), Some(fill.into())] {
                let flags = if keeps { condition } else { expression.not(condition) };
                return Some(Inside { operands: Operands { bias: seen, flags }, fill, replaces: false });
            }
        }
    }
    // Nothing is left of a score to which so much is added.
    (fill < MASKED).then_some(Inside { operands: inside, fill, replaces: true })
}

/// Gives `mask` its band. `sizes` are the numbers of queries and of keys.
fn set_band(
    mask: &mut AttentionMask,
    band: Band,
    limits: &[Limit],
    sizes: [&Dim; 2],
    additions: &mut Additions<'_>,
) -> Option<()> {
    let [above, up_to] = [band.above, band.up_to].map(|limit| Some(&limits[limit?]));
    let mut offset = match (above, up_to) {
        (Some(above), None) => {
            mask.before = Some(0);
            let mut first = above.clone();
            first.size = first.size + 1;
            first
        }
        (_, Some(up_to)) => {
            mask.after = Some(0);
            if let Some(above) = above {
                mask.before = Some(usize::try_from(up_to.beyond(above)?.fixed()? - 1).ok()?);
            }
            up_to.clone()
        }
        (None, None) => return Some(()),
    };

    // An axis of the mask may turn out to have one element, which is broadcast, so that its index does not advance.
    let is_long = sizes.map(|size| Dim::ONE.less_than(size));
    let advances = [0, 1].map(|axis| {
        let all = limits.iter().flat_map(|limit| &limit.advances[axis]);
        all.filter(|&flag| *flag != is_long[axis]).cloned().collect::<BTreeSet<_>>()
    });
    let [stuck_queries, stuck_keys] = [0, 1].map(|axis| &is_long[axis] * (Dim::ONE - Dim::product(&advances[axis])));
    let is_alike = limits.iter().all(|limit| limit.advances[1] == limits[0].advances[1]);
    let is_refused = if is_alike && above.is_none() && offset.tensors.is_empty() && offset.size.is_nonnegative() {
        // Every query sees the first key, which then stands for all.
        offset.size = offset.size + &stuck_keys * sizes[1];
        stuck_queries * (Dim::ONE - stuck_keys)
    } else {
        // A mask with a column for each query is broadcast whenever there is one query, which is no mistake.
        let is_square = |flag: &Dim| limits.iter().any(|limit| limit.advances[0].contains(flag));
        (!advances[1].iter().any(is_square)).then_some(stuck_queries + stuck_keys)?
    };
    additions.require_zero(is_refused, "its causal mask has a single row or column, but its scores have several");
    mask.offset = as_offset(offset, additions)?;
    Some(())
}

fn as_offset(limit: Limit, additions: &mut Additions<'_>) -> Option<QueryOffset> {
    if limit.tensors.is_empty() {
        return Some(QueryOffset::Size(limit.size));
    }
    let mut parts = Expression::default();
    let mut sum = match limit.size.fixed() {
        Some(number) => parts.number(number, DType::I64),
        None => parts.tensor(&additions.size(limit.size)),
    };
    for (tensor, factor) in &limit.tensors {
        let (term, factor) = (parts.tensor(tensor), parts.number(*factor, DType::I64));
        let wide = if tensor.dtype == DType::I64 { term } else { parts.push(Op::Cast(term), DType::I64) };
        let product = parts.push(Op::Binary(Binary::Mul, wide, factor), DType::I64);
        sum = parts.push(Op::Binary(Binary::Add, sum, product), DType::I64);
    }
    parts.compute(sum, additions).map(QueryOffset::Each)
}
