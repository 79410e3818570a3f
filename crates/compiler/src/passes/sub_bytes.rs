//! Keeps constants of 2 or 4 bits at their packed size where no product takes them so. Each run unpacks what it reads:
//! the rows that it looks up, or else the whole constant.

use std::collections::HashMap;

use tenstow_core::DType;
use tenstow_core::primitive::Primitive;
use tenstow_ir::dim::Dim;

use super::patterns::indexed_axes;
use crate::builder::{shifts, unpacking};
use crate::graph::{Graph, Node, SubByte, Tensor, View};

/// The most elements of a constant that is not worth a launch to unpack.
const SMALL: i64 = 1 << 12;

pub(super) fn run(graph: &mut Graph) {
    let mut unpacked = HashMap::new();
    for mut node in std::mem::take(&mut graph.nodes) {
        if look_up(graph, &node).is_some() {
            continue;
        }
        // A product's constants are arranged as they are loaded.
        for position in 0..if node.primitive.epilogue().is_some() { 1 } else { node.inputs.len() } {
            let input = &node.inputs[position];
            let len = Dim::product(&graph.buffers[input.buffer].shape);
            let Some(kind) = graph.sub_byte(input).filter(|_| len.typical() > SMALL) else { continue };
            node.inputs[position].buffer = *unpacked.entry((input.buffer, node.basic_block)).or_insert_with(|| {
                let bytes = graph.packed(&input.viewed(View::dense(&[len])), 0).expect("a whole buffer has no gaps");
                unpack(graph, &node, &bytes, 0, kind).buffer
            });
        }
        graph.nodes.push(node);
    }
}

/// If `node` looks up rows of a sub-byte constant, adds the nodes that look up their bytes and unpack those.
fn look_up(graph: &mut Graph, node: &Node) -> Option<()> {
    let (indexed, table) = (indexed_axes(node)?, &node.inputs[0]);
    let (kind, axis) = (graph.sub_byte(table)?, (indexed..table.rank()).rfind(|&axis| !table.shape()[axis].is(1))?);
    let (bytes, outer) = (graph.packed(table, axis)?, node.output.rank() - (table.rank() - indexed));
    let shape = [&node.output.shape()[..outer], &bytes.shape()[indexed..]].concat();
    let rows = graph.add_node(node, node.primitive.clone(), vec![bytes, node.inputs[1].clone()], DType::U8, &shape);
    let axis = outer + axis - indexed;
    let values = unpack(graph, node, &rows, axis, kind).narrow(axis, &Dim::ZERO, &node.output.shape()[axis]);
    graph.nodes.push(Node { primitive: Primitive::Copy, inputs: vec![values], ..node.clone() });
    Some(())
}

/// Adds a node, on behalf of `reader`, that unpacks `bytes` along `axis` into a dense buffer.
fn unpack(graph: &mut Graph, reader: &Node, bytes: &Tensor, axis: usize, kind: SubByte) -> Tensor {
    let (per_byte, mut shape) = (Dim::from(kind.per_byte()), bytes.shape().to_vec());
    shape[axis] = &shape[axis] * &per_byte;
    let values = graph.add_buffer(None, kind.dtype, &shape);
    let shifts = graph.add_buffer(Some(shifts(kind)), DType::U8, std::slice::from_ref(&per_byte));
    graph.nodes.push(Node {
        primitive: Primitive::Map(unpacking(kind)),
        inputs: vec![bytes.insert_axis(axis + 1), shifts.along(axis + 1, shape.len() + 1)],
        output: values.split_axis(axis, &bytes.shape()[axis], &per_byte),
        more_outputs: Vec::new(),
        dims: Vec::new(),
        ..reader.clone()
    });
    values
}
