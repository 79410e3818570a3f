//! Keeps convolution, pooling and the elementwise work between them in textures.
//!
//! Kernels that can use a texture can also use a buffer, so a tensor needs a copy only if its readers disagree.

use std::collections::HashMap;

use tenstow_core::index::IndexVec;
use tenstow_core::primitive::Primitive;
use tenstow_core::{DType, Devices, Scope};
use tenstow_ir::bytecode::PlaceId;
use tenstow_ir::dim::Dim;

use crate::analysis::uses::Uses;
use crate::graph::{BufferId, Graph, Node, Tensor, View};

pub(super) fn run(graph: &mut Graph, devices: &Devices) {
    if devices.all().iter().all(|device| device.textures().is_none()) {
        return;
    }
    let shapes = image_shapes(graph);
    // Whether the kernel of `node` could reach this operand in a texture.
    let takes = |graph: &Graph, node: &Node, position: usize| {
        let tensor = node.inputs.get(position).unwrap_or(&node.output);
        shapes.get(tensor.buffer).and_then(Option::as_ref).is_some_and(|shape| match is_elementwise(node) {
            true => walks_with_output(graph, node, tensor) && shapes[node.output.buffer].as_ref() == Some(shape),
            false => is_image_operand(graph, node, position) && tensor.shape() == shape,
        })
    };

    let uses = Uses::of(graph);
    let mut wanted = graph.per_buffer(false);
    for node in &graph.nodes {
        node.inputs
            .iter()
            .enumerate()
            .for_each(|(position, input)| wanted[input.buffer] |= takes(graph, node, position));
    }
    graph.outputs.iter().for_each(|output| wanted[output.tensor.buffer] = false);
    graph
        .terminators
        .iter()
        .flat_map(|terminator| &terminator.arguments)
        .for_each(|argument| wanted[argument.from] = false);
    for index in 0..graph.nodes.len() {
        let (node, output) = (&graph.nodes[index], &graph.nodes[index].output);
        if let Some(shape) = &shapes[output.buffer]
            && let Some(limits) = devices[graph.place(output).device].textures()
            && matches!(output.dtype, DType::F32 | DType::F16)
            && wanted[output.buffer]
            && uses.writer(output).is_some()
            && takes(graph, node, node.inputs.len())
        {
            let buffer = &mut graph.buffers[output.buffer];
            (buffer.place.scope, buffer.shape) = (scope_for(shape, limits.width), shape.clone());
        }
    }

    let mut global_copies: HashMap<BufferId, BufferId> = HashMap::new();
    for mut node in std::mem::take(&mut graph.nodes) {
        for position in 0..node.inputs.len() {
            let (buffer, place) = (node.inputs[position].buffer, graph.place(&node.inputs[position]));
            if place.scope != Scope::Global && !takes(graph, &node, position) {
                node.inputs[position].buffer = *global_copies.entry(buffer).or_insert_with(|| {
                    let (id, copy) = graph.copy_to(buffer, PlaceId::global(place.device), &node.name, node.basic_block);
                    graph.nodes.push(copy);
                    id
                });
            }
        }
        graph.nodes.push(node);
    }
}

/// A line of the picture to each row keeps neighbouring pixels close. Where there are no lines, or they are too long,
/// each pixel gets a row.
fn scope_for(shape: &[Dim], widest: usize) -> Scope {
    let [.., width, channels] = shape else { return Scope::Texture };
    let too_wide = (width * channels.ceil_div(4)).fixed().is_some_and(|texels| texels as usize > widest);
    if shape.len() < 4 || too_wide { Scope::Texture } else { Scope::TextureNhwc }
}

fn is_elementwise(node: &Node) -> bool {
    matches!(node.primitive, Primitive::Map(_) | Primitive::Copy) && !node.changes_place
}

/// Whether `tensor` and the node's output are whole buffers whose elements pair up in memory order.
fn walks_with_output(graph: &Graph, node: &Node, tensor: &Tensor) -> bool {
    tensor.view == node.output.view && graph.is_whole(tensor) && graph.is_whole(&node.output)
}

/// Whether the operand is a whole channels-last tensor of a window that takes its channels in fours.
fn is_image_operand(graph: &Graph, node: &Node, position: usize) -> bool {
    let in_fours = match (&node.primitive, node.inputs.get(1).map(Tensor::shape)) {
        (Primitive::Conv(..), Some([groups, .., channels, features])) => {
            groups.is(1) || [channels, features].iter().all(|count| count.fixed().is_some_and(|count| count % 4 == 0))
        }
        (primitive, _) => matches!(primitive, Primitive::DepthwiseConv(.., None) | Primitive::Pool(.., None)),
    };
    let residual = node.primitive.epilogue().and_then(|epilogue| epilogue.residual_input());
    let tensor = node.inputs.get(position).unwrap_or(&node.output);
    let is_activation = position == 0 || position == node.inputs.len() || Some(position) == residual;
    in_fours && is_activation && tensor.view == View::dense(tensor.shape()) && graph.is_whole(tensor)
}

/// The shape `[N, S.., C]` of each buffer that a window touches, or that elementwise work connects to one.
fn image_shapes(graph: &Graph) -> IndexVec<BufferId, Option<Vec<Dim>>> {
    let mut shapes: IndexVec<BufferId, Option<Vec<Dim>>> = graph.per_buffer(None);
    for node in &graph.nodes {
        for (position, tensor) in node.operands().enumerate() {
            if is_image_operand(graph, node, position) {
                shapes[tensor.buffer].get_or_insert_with(|| tensor.shape().to_vec());
            }
        }
    }
    for node in graph.nodes.iter().chain(graph.nodes.iter().rev()).filter(|node| is_elementwise(node)) {
        let operands = node.operands();
        let aligned: Vec<_> =
            operands.filter(|tensor| walks_with_output(graph, node, tensor)).map(|tensor| tensor.buffer).collect();
        if let Some(shape) = aligned.iter().find_map(|&buffer| shapes[buffer].clone()) {
            aligned.iter().for_each(|&buffer| _ = shapes[buffer].get_or_insert_with(|| shape.clone()));
        }
    }
    shapes
}
