//! Common subexpression elimination, for the lengths, positions and rotary angles that each layer of a model works out
//! again.
//!
//! Sharing a result lengthens its life, so only results that are a small multiple of an integer input are shared.

use std::collections::{HashMap, HashSet};

use tenstow_core::index::IndexVec;
use tenstow_core::primitive::Primitive;
use tenstow_ir::dim::Dim;

use crate::analysis::uses::Uses;
use crate::graph::{BufferId, Contents, Graph, Node};

/// The most elements that a shared result has for each element, or each index of an axis, of an integer input.
const MAX_MULTIPLE: i64 = 256;

pub(super) fn run(graph: &mut Graph) {
    let (uses, units, is_given_away) = (Uses::of(graph), units(graph), graph.given_away());
    let mut replacement: IndexVec<BufferId, BufferId> = graph.buffers.indices().collect();
    let mut seen: HashMap<_, Vec<usize>> = HashMap::new();
    for index in 0..graph.nodes.len() {
        graph.nodes[index].inputs.iter_mut().for_each(|input| input.buffer = replacement[input.buffer]);
        let node @ Node { output, .. } = &graph.nodes[index];
        let is_small = |unit: &Dim| {
            output
                .view
                .len()
                .divide_exactly(unit)
                .and_then(|times| times.fixed())
                .is_some_and(|times| times <= MAX_MULTIPLE)
        };
        if is_cheap(&node.primitive)
            && uses.writer(output).is_some()
            && !is_given_away[output.buffer]
            && graph.is_whole(output)
            && units.iter().any(is_small)
        {
            let key = (node.basic_block, node.inputs.clone(), node.dims.clone(), output.dtype, output.view.clone());
            let earlier = seen.entry(key).or_default();
            match earlier.iter().map(|&other| &graph.nodes[other]).find(|other| other.primitive == node.primitive) {
                Some(other) => replacement[output.buffer] = other.output.buffer,
                None => earlier.push(index),
            }
        }
    }
}

fn is_cheap(primitive: &Primitive) -> bool {
    use Primitive::*;
    matches!(primitive, Map(_) | Dims | Iota | Gather { .. } | Reduce { .. })
}

/// The sizes of the integer inputs and of their axes.
fn units(graph: &Graph) -> HashSet<Dim> {
    let inputs = graph
        .buffers
        .iter()
        .filter(|buffer| matches!(buffer.contents, Contents::Input(_)) && buffer.dtype.is_integer());
    inputs
        .flat_map(|input| input.shape.iter().cloned().chain([Dim::product(&input.shape)]))
        .filter(|unit| !unit.is(0))
        .collect()
}
