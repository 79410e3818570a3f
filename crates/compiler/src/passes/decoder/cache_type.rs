//! Changes the type in which KV caches are stored. `KvAppend` converts the new rows, and attention reads them as they are.

use tenstow_core::DType;
use tenstow_core::primitive::{KV_SCALE_BYTES, Primitive};
use tenstow_ir::bytecode::{Axis, KvCacheSpec};
use tenstow_ir::decoder::CacheType;
use tenstow_ir::dim::Dim;

use super::assumptions::{require_zero, substitute};
use crate::graph::{BufferId, Graph, Node, Tensor, View};

/// The nodes that write one KV cache, as positions in the graph.
enum Writers {
    /// The cache is written by a `KvAppend`.
    Append,
    /// The cache is a concatenation, with one copy of the past rows and one of the new ones.
    Concat { past: usize, new: usize },
}

/// A KV cache whose type can change.
struct Convertible {
    spec: KvCacheSpec,
    /// The buffers of the input and of the output.
    buffers: [BufferId; 2],
    writers: Writers,
    /// The length of the last axis.
    features: i64,
}

/// Converts all the KV caches, or else none if one of them cannot be.
pub(super) fn convert(graph: &mut Graph, kv_caches: &[KvCacheSpec], to: CacheType) {
    let differing = kv_caches.iter().filter(|spec| graph.inputs[spec.input].dtype != to.dtype());
    let Some(caches) = differing.map(|&spec| convertible(graph, spec, to)).collect::<Option<Vec<_>>>() else {
        return;
    };
    let mut replaced: Vec<Vec<Node>> = graph.nodes.iter().map(|node| vec![node.clone()]).collect();
    for cache in &caches {
        if let Writers::Concat { past, new } = cache.writers {
            (replaced[past], replaced[new]) = (Vec::new(), append_for_concat(graph, cache, past, new));
        }
    }
    graph.nodes = replaced.concat();

    if to == CacheType::Int8 {
        make_room_for_scales(graph, &caches);
    }
    for cache in &caches {
        graph.inputs[cache.spec.input].dtype = to.dtype();
        cache.buffers.iter().for_each(|&buffer| graph.buffers[buffer].dtype = to.dtype());
    }
    let dtypes: Vec<_> = graph.buffers.iter().map(|buffer| buffer.dtype).collect();
    graph.tensors_mut().for_each(|tensor| tensor.dtype = dtypes[tensor.buffer.index()]);
}

fn convertible(graph: &Graph, spec: KvCacheSpec, to: CacheType) -> Option<Convertible> {
    let whole = &graph.outputs[spec.output.index()].tensor;
    let past = graph.input_buffer(spec.input);
    let writes = |(_, node): &(usize, &Node)| node.outputs().any(|output| output.buffer == whole.buffer);
    let writers = match graph.nodes.iter().enumerate().filter(writes).collect::<Vec<_>>()[..] {
        [(_, Node { primitive: Primitive::KvAppend, .. })] => Writers::Append,
        [(past, _), (new, Node { primitive: Primitive::Copy, inputs, .. })] if !inputs[0].view.runs_backwards() => {
            Writers::Concat { past, new }
        }
        _ => return None,
    };
    (graph.buffers[whole.buffer].shape == whole.shape()).then_some(())?;
    let is_last = spec.axis + 1 == whole.rank();
    let features = whole.shape()[whole.rank() - 1 - usize::from(is_last)].fixed()?;
    let may_read = |node: &Node, position: usize, input: &Tensor| match node.primitive {
        _ if input.buffer == past => node.output.buffer == whole.buffer && position == 0,
        _ if input.buffer != whole.buffer => true,
        Primitive::Attention { .. } => {
            matches!(position, 1 | 2) && (to != CacheType::Int8 || with_scales(&input.view, features).is_some())
        }
        _ => false,
    };
    let has_readers =
        |node: &Node| node.inputs.iter().enumerate().all(|(position, input)| may_read(node, position, input));
    let has_rows = matches!(whole.dtype, DType::F32 | DType::F16) && !(is_last && to == CacheType::Int8);
    (has_rows && graph.nodes.iter().all(has_readers)).then_some(Convertible {
        spec,
        buffers: [past, whole.buffer],
        writers,
        features,
    })
}

/// The nodes that replace the two copies of a concatenation.
fn append_for_concat(graph: &mut Graph, cache: &Convertible, past: usize, new: usize) -> Vec<Node> {
    let (past, copy) = (graph.nodes[past].inputs[0].clone(), graph.nodes[new].clone());
    let (mut rows, mut nodes) = (copy.inputs[0].viewed(copy.inputs[0].view.expand(copy.output.shape())), Vec::new());
    if rows.dtype != DType::F32 {
        nodes.push(graph.cast_to_f32(rows, &copy.name, copy.basic_block));
        rows = nodes[0].output.clone();
    }
    let as_rows = |tensor: &Tensor| tensor.move_axis(cache.spec.axis, tensor.rank() - 2);
    let output = as_rows(&graph.outputs[cache.spec.output.index()].tensor);
    nodes.push(Node { primitive: Primitive::KvAppend, inputs: vec![as_rows(&past), as_rows(&rows)], output, ..copy });
    nodes
}

/// Lengthens each row of the caches by the scale that `int8` values need.
fn make_room_for_scales(graph: &mut Graph, caches: &[Convertible]) {
    // A model may leave the head size of its inputs dynamic. That symbol is about to stand for the longer row.
    let symbol =
        |graph: &Graph, cache: &Convertible| graph.inputs[cache.spec.input].axes.last()?.symbol().map(Dim::symbol);
    let zeros: Vec<_> = caches.iter().filter_map(|cache| Some(symbol(graph, cache)? - cache.features)).collect();
    substitute(graph, &zeros);
    for cache in caches {
        let (width, last) = (cache.features + KV_SCALE_BYTES as i64, graph.inputs[cache.spec.input].axes.len() - 1);
        match symbol(graph, cache) {
            Some(size) => require_zero(graph, size - width, "a row of its int8 KV cache has the wrong length"),
            None => graph.inputs[cache.spec.input].axes[last] = Axis::Fixed(width as usize),
        }
        for &buffer in &cache.buffers {
            graph.buffers[buffer].shape[last] = Dim::of(width);
        }
        for tensor in graph.tensors_mut().filter(|tensor| cache.buffers.contains(&tensor.buffer)) {
            tensor.view = with_scales(&tensor.view, cache.features).expect("each view is of whole rows");
        }
    }
}

/// The view of the same rows once each ends in a scale, if `view` is of whole rows of so many `features`.
fn with_scales(view: &View, features: i64) -> Option<View> {
    let (last, width) = (view.rank() - 1, features + KV_SCALE_BYTES as i64);
    (view.shape[last].is(features) && view.has_adjacent_rows()).then_some(())?;
    let stretched = |distance: &Dim| Some(distance.divide_exactly(&Dim::of(features))? * width);
    let strides = view.strides[..last].iter().map(stretched).chain([Some(Dim::ONE)]).collect::<Option<_>>()?;
    Some(View::new([&view.shape[..last], &[Dim::of(width)]].concat(), strides, stretched(&view.offset)?))
}
