//! Scheduling: orders the nodes of each basic block for a low peak of memory, where the file's order is clearly worse.
//! `order` proposes an order, and this file weighs it against the file's.
//!
//! Each random node has a stream of its own, so the order changes no draw.

mod order;

use std::cell::LazyCell;
use std::collections::HashMap;
use std::ops::Range;

use tenstow_core::index::IndexVec;
use tenstow_core::primitive::Primitive;
use tenstow_ir::dim::Dim;

use super::in_place::can_overwrite;
use crate::analysis::liveness::{NEVER, live_until};
use crate::analysis::uses::Uses;
use crate::graph::{BufferId, Contents, Graph, Node};

/// The estimate knows nothing of scratch or of gaps in the arena, so an order must save this share of the peak.
const LEAST_SHARE: i128 = 8;
/// A difference of no more bytes than this does not count.
const NEGLIGIBLE: i128 = 4096;

/// The estimated bytes that each buffer takes in an arena.
type Sizes = IndexVec<BufferId, i128>;

/// The nodes of one basic block.
struct Block<'a> {
    graph: &'a Graph,
    uses: &'a Uses,
    live_until: &'a IndexVec<BufferId, usize>,
    nodes: Range<usize>,
}

pub(super) fn run(graph: &mut Graph) {
    let (uses, live_until) = (Uses::of(graph), live_until(graph));
    let shapes = || graph.buffers.iter().flat_map(|buffer| &buffer.shape);
    let typical = sizes(graph, &live_until, shapes().map(Dim::typical));
    // Which order is better may depend on how large the inputs are beside the sizes that are fixed.
    let short = LazyCell::new(|| sizes(graph, &live_until, Dim::sample(shapes(), |_| 8).into_iter()));

    let mut positions = Vec::with_capacity(graph.nodes.len());
    for nodes in graph.nodes.chunk_by(|a, b| a.basic_block == b.basic_block) {
        let nodes = positions.len()..positions.len() + nodes.len();
        let block = Block { graph, uses: &uses, live_until: &live_until, nodes: nodes.clone() };
        let is_better = |order: &Vec<usize>| {
            let peaks = |sizes| (block.peak(nodes.clone(), sizes), block.peak(order.iter().copied(), sizes));
            let (before, after) = peaks(&typical);
            before - after > NEGLIGIBLE.max(before / LEAST_SHARE) && {
                let (before, after) = peaks(&short);
                after - before <= NEGLIGIBLE.max(before / LEAST_SHARE)
            }
        };
        match block.may_move().then(|| order::by_demand(&block, &typical)).filter(is_better) {
            Some(order) => positions.extend(order),
            None => positions.extend(nodes),
        }
    }
    if !positions.is_sorted() {
        let mut nodes: Vec<_> = std::mem::take(&mut graph.nodes).into_iter().map(Some).collect();
        graph.nodes = positions.into_iter().map(|index| nodes[index].take().expect("each node comes once")).collect();
    }
}

/// The bytes of each buffer, given the sizes of all their axes in turn. Outputs have their memory for the whole run, as
/// inputs and constants do, so they count for nothing.
fn sizes(graph: &Graph, live_until: &IndexVec<BufferId, usize>, mut axes: impl Iterator<Item = i64>) -> Sizes {
    let bytes = graph.buffers.iter_enumerated().map(|(id, buffer)| {
        let sizes = axes.by_ref().take(buffer.shape.len());
        let bytes = sizes.fold(buffer.dtype.size() as i64, |bytes, size| bytes.saturating_mul(size.max(0)));
        if matches!(buffer.contents, Contents::Computed) && live_until[id] != NEVER { bytes.into() } else { 0 }
    });
    bytes.collect()
}

impl Block<'_> {
    fn node(&self, index: usize) -> &Node {
        &self.graph.nodes[index]
    }

    /// Whether `buffer` is needed after the block.
    fn outlives(&self, buffer: BufferId) -> bool {
        self.live_until[buffer] > self.graph.step_of(self.nodes.end - 1)
    }

    /// Whether any order will do in which each buffer is read after it is written. A KV cache that a session keeps is
    /// changed in place, so nothing else that reads its past may cross the append.
    fn may_move(&self) -> bool {
        let changes_shared_input = |node: &Node| {
            node.primitive == Primitive::KvAppend
                && self.graph.source(&node.inputs[0]).is_none()
                && !self.uses.is_only_read(&node.inputs[0])
        };
        self.nodes.len() > 2 && !self.graph.nodes[self.nodes.clone()].iter().any(changes_shared_input)
    }

    /// The most bytes that are live at once in the buffers that the block touches, if its nodes run in `order`.
    fn peak(&self, order: impl Iterator<Item = usize> + Clone, sizes: &Sizes) -> i128 {
        let (mut last_use, mut live) = (HashMap::new(), HashMap::new());
        for index in order.clone() {
            for input in self.node(index).inputs.iter().filter(|input| !last_use.contains_key(&input.buffer)) {
                live.insert(input.buffer, sizes[input.buffer]);
            }
            last_use.extend(self.node(index).operands().map(|tensor| (tensor.buffer, index)));
        }
        let mut held: i128 = live.values().sum();
        let mut peak = held;
        for (index, node) in order.map(|index| (index, self.node(index))) {
            let dies = |buffer: BufferId| last_use[&buffer] == index && !self.outlives(buffer);
            if let Some(input) =
                node.inputs.iter().find(|input| dies(input.buffer) && can_overwrite(self.graph, self.uses, node, input))
            {
                held -= live.remove(&input.buffer).unwrap_or(0);
            }
            for buffer in node.outputs().map(|output| output.buffer) {
                held += sizes[buffer] - live.insert(buffer, sizes[buffer]).unwrap_or(0);
            }
            peak = peak.max(held);
            for tensor in node.operands().filter(|tensor| dies(tensor.buffer)) {
                held -= live.remove(&tensor.buffer).unwrap_or(0);
            }
        }
        peak
    }
}
