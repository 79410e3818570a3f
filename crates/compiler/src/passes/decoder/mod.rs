//! Fits a language model to decoding: one sequence, only the last position's logits, and KV caches of a chosen type.
//!
//! Unlike other passes these change what the program takes and returns.

mod assumptions;
mod cache_type;
mod last_position;

use tenstow_core::Result;
use tenstow_ir::bytecode::Axis;
use tenstow_ir::decoder::{CacheType, DecoderInputs, Role, find_logits};
use tenstow_ir::dim::Dim;

use self::assumptions::{require_zero, substitute};
use super::dead_code;
use crate::analysis::kv_cache;
use crate::graph::Graph;

/// Has the graph take a batch of one, with as many positions as tokens. It comes before the fusions, which can then prove
/// more.
pub(super) fn fix_batch(graph: &mut Graph, inputs: &DecoderInputs) {
    // Earlier checks may have solved an input's symbols for those of another, which its buffer's shape then has.
    let shape = |input| &graph.buffers[graph.input_buffer(input)].shape;
    let (length, mut zeros) = (shape(inputs.tokens).last().expect("tokens have an axis"), Vec::new());
    for &(input, role) in &inputs.roles {
        let (last, batch) = shape(input).split_last().expect("an input with a role has an axis");
        zeros.extend(batch.iter().filter(|size| size.fixed().is_none()).map(|size| size - 1));
        zeros.extend((role == Role::Positions).then(|| last - length));
    }
    if let [batch @ Axis::Dynamic { .. }, _] = &graph.inputs[inputs.tokens].axes[..] {
        let is_batch = |axis: &Axis| axis.symbol().is_some() && axis.to_string() == batch.to_string();
        let others = graph.inputs.iter_enumerated().filter(|(_, spec)| spec.axes.len() > 2 && is_batch(&spec.axes[0]));
        zeros.extend(others.map(|(input, _)| &shape(input)[0] - 1));
    }
    zeros.sort_unstable();
    zeros.dedup();
    substitute(graph, &zeros);
    zeros
        .into_iter()
        .for_each(|zero| require_zero(graph, zero, "it takes one sequence, with a position for each token"));
}

/// Leaves the graph only its KV caches, as `cache`, and the logits of the last position, as `float32`.
pub(super) fn fix_outputs(graph: &mut Graph, inputs: &DecoderInputs, cache: CacheType) -> Result<()> {
    let kv_caches = kv_cache::find(graph);
    inputs.require_caches(&graph.inputs, kv_caches.iter().map(|spec| spec.input), graph.is_one_region())?;
    let is_kv_cache = |output: usize| kv_caches.iter().any(|spec| spec.output == output);
    let logits = find_logits(graph.outputs.iter().map(|output| &output.name[..]), is_kv_cache)?;

    cache_type::convert(graph, &kv_caches, cache);
    let length = graph.buffers[graph.input_buffer(inputs.tokens)].shape.last().expect("tokens have an axis").clone();
    require_zero(graph, length.less_than(&Dim::ONE), "it needs at least one token");
    last_position::return_last_row(graph, logits)?;

    let mut positions = 0..;
    graph.outputs.retain(|_| positions.next().is_some_and(|output| output == logits || is_kv_cache(output)));
    dead_code::run(graph);
    if length.fixed().is_none() {
        last_position::compute_last_rows(graph, &length);
    }
    Ok(())
}
