//! The `Attention` operator, and the parts that all attention operators share.
//!
//! In shapes, `B` is the batch, `H` the heads, `L` the queries, `S` the keys and `D` the head size.

pub(super) mod heads;
pub(super) mod scores;

use heads::{append_to_past, join_heads, split_heads};
use scores::Attention;
use tenstow_compiler::{Arithmetic, AttentionMask, QueryOffset, Tensor};
use tenstow_core::{DType, Result, bail};
use tenstow_ir::dim::Dim;

use super::padding::to_size;
use crate::lower::node::Node;
use crate::lower::operator::{Operator, many};

pub(super) const OPERATORS: &[Operator] = &[many("Attention", attention).since(23)];

/// The mask of an `Attention` node, from its inputs `attn_mask` and `nonpad_kv_seqlen`, its causality and its window.
/// The last `new_keys` of the keys are not from the KV cache.
fn attention_mask(node: &mut Node<'_, '_>, queries: &Tensor, keys: &Tensor, new_keys: &Dim) -> Result<AttentionMask> {
    let (total, side) = (&keys.shape()[2], |name| usize::try_from(node.int(name, -1)).ok());
    let mut mask = AttentionMask {
        before: side("left_window_size"),
        after: if node.flag("is_causal") { Some(0) } else { side("right_window_size") },
        offset: QueryOffset::Size(total - new_keys),
        ..AttentionMask::default()
    };
    if let Some(given) = node.optional(3)? {
        let is_flags = given.dtype() == DType::Bool;
        // From opset 24, a mask that is too short leaves out the last keys.
        let given = match given.rank().checked_sub(1).filter(|_| node.opset >= 24) {
            Some(last) => to_size(node, &given, last, total, if is_flags { 0.0 } else { f64::NEG_INFINITY })?,
            None => given,
        };
        *(if is_flags { &mut mask.flags } else { &mut mask.bias }) = Some(given);
    }
    if let Some(lengths) = node.optional(6)? {
        node.graph.require_shape("the lengths", &lengths, &queries.shape()[..1])?;
        let lengths = node.graph.eval(lengths.along(0, 4).to(DType::I64))?;
        mask.offset = QueryOffset::Each(node.graph.eval(&lengths - &queries.shape()[2])?);
        mask.lengths = Some(lengths);
    }
    Ok(mask)
}

fn attention(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    let [q, k, v] = node.first()?;
    let (queries, shared) = (split_heads(node, &q, node.int("q_num_heads", 0))?, node.int("kv_num_heads", 0));
    let (new_keys, new_values) = (split_heads(node, &k, shared)?, split_heads(node, &v, shared)?);
    let (keys, values) = (append_to_past(node, 4, new_keys.clone())?, append_to_past(node, 5, new_values)?);
    let mask = attention_mask(node, &queries, &keys, &new_keys.shape()[2])?;
    // Under a causal mask alone, every query sees the first key.
    let may_hide_rows = node.has_input(3) || node.has_input(6) || mask.before.is_some();
    let mut attention = Attention::new(node, [&queries, &keys, &values], mask)?;
    if may_hide_rows {
        attention.zero_hidden_rows(node)?;
    }
    let (result, scores) = match (node.has_output(3), node.int("qk_matmul_output_mode", 0)) {
        (false, _) => (attention.result(node, q.rank() == 3)?, None),
        (true, stage @ 0..4) => {
            let (result, stages) = attention.spell_out(node)?;
            (result, Some(node.graph.cast(&stages[stage as usize], q.dtype())?))
        }
        (true, mode) => bail!(InvalidModel, "its qk_matmul_output_mode is {mode}"),
    };
    Ok([join_heads(node, &result, &q)?, keys, values].into_iter().chain(scores).collect())
}
