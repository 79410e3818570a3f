//! Finds KV caches: the outputs that are an input with something appended, such as a decoder's keys and values. A session
//! can keep those and append in place.

use std::collections::HashMap;

use tenstow_core::primitive::{OutputRule, Primitive};
use tenstow_ir::bytecode::{Axis, KvCacheSpec};

use crate::graph::{BufferId, Contents, Graph, Node, View};

pub(crate) fn find(graph: &Graph) -> Vec<KvCacheSpec> {
    let mut users: HashMap<BufferId, Vec<&Node>> = HashMap::new();
    let is_one_region = graph.is_one_region();
    for node in graph.nodes.iter().filter(|_| is_one_region) {
        node.operands().for_each(|tensor| users.entry(tensor.buffer).or_default().push(node));
    }
    let mut kv_caches: Vec<KvCacheSpec> = Vec::new();
    for output in 0..graph.outputs.len() {
        let found = kv_cache(graph, &users, output);
        kv_caches.extend(found.filter(|found| kv_caches.iter().all(|other| other.input != found.input)));
    }
    kv_caches
}

/// The KV cache that ends in `output`, if there is one. `users` lists the nodes that touch each buffer.
fn kv_cache(graph: &Graph, users: &HashMap<BufferId, Vec<&Node>>, output: usize) -> Option<KvCacheSpec> {
    let whole = &graph.outputs[output].tensor;
    let writes_start = |node: &&&Node| node.outputs().any(|part| part.buffer == whole.buffer && part.view.offset.is(0));
    let [first] = users.get(&whole.buffer)?.iter().filter(writes_start).collect::<Vec<_>>()[..] else { return None };
    let past = first.inputs.first()?;
    let Contents::Input(input) = graph.buffers[past.buffer].contents else { return None };
    let (axes, dense) = (&graph.inputs[input].axes, View::dense(&graph.buffers[past.buffer].shape));
    let grows = |&axis: &usize| dense.shape[axis] != whole.shape()[axis];
    let [axis] = (0..whole.rank()).filter(|_| dense.rank() == whole.rank()).filter(grows).collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let as_rows = |view: View| whole.viewed(view).move_axis(axis, whole.rank() - 2).view;
    let is_prefix = match first.primitive {
        Primitive::Copy => past.view == dense && first.output == whole.narrow(axis, &0.into(), &dense.shape[axis]),
        Primitive::KvAppend => past.view == as_rows(dense) && first.output.view == as_rows(whole.view.clone()),
        _ => false,
    };
    // A KV cache has gaps, so whatever touches it must take any strides.
    let is_strided = |node: &&Node| match node.primitive.output_rule() {
        OutputRule::Any | OutputRule::AdjacentRows => {
            graph.place(&node.output) == graph.place(whole) && !node.changes_place
        }
        OutputRule::Matrix | OutputRule::Dense => false,
    };
    let fits = [past, whole].iter().all(|tensor| users[&tensor.buffer].iter().all(is_strided));
    (is_prefix && fits && matches!(axes[axis], Axis::Dynamic { .. })).then_some(KvCacheSpec {
        input,
        output: output.into(),
        axis,
    })
}
