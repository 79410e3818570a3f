//! Widens or dequantises only the rows that are looked up in a constant table.

use tenstow_core::primitive::{Binary, Op, Primitive, Program};
use tenstow_core::{DType, Scalar};
use tenstow_ir::dim::Dim;

use super::stored::{Blocks, Stored};
use crate::analysis::uses::Uses;
use crate::builder::dequantization;
use crate::graph::{Graph, Node, Tensor};
use crate::passes::patterns::{Matcher, indexed_axes};

pub(super) fn run(graph: &mut Graph) {
    let uses = Uses::of(graph);
    let tables = graph.nodes.iter().map(|node| {
        let indexed = indexed_axes(node)?;
        let table = Stored::of(Matcher { graph, uses: &uses }, &node.inputs[0])?;
        let is_by_one_index = node.primitive == Primitive::Gather { batch_axes: 0 } && indexed == 1;
        let finds_blocks = is_by_one_index || table.blocks.is_none_or(|blocks| blocks.axis >= indexed);
        let is_weight = graph.source(&table.values).is_some() && table.values.view.fixed().is_some();
        (is_weight && finds_blocks).then_some((table, indexed))
    });
    let tables: Vec<_> = tables.collect();
    for (node, table) in std::mem::take(&mut graph.nodes).into_iter().zip(tables) {
        match table {
            Some((table, indexed)) => look_up(graph, &node, table, indexed),
            None => graph.nodes.push(node),
        }
    }
}

/// Adds the nodes that replace the look-up `node`, which addresses the first `indexed` axes of `table`.
fn look_up(graph: &mut Graph, node: &Node, table: Stored, indexed: usize) {
    let (rank, program) = (table.values.rank(), widening(&table, node.output.dtype));
    let outer = node.output.rank() - (rank - indexed);
    let gather = |graph: &mut Graph, table: Tensor, indices: &Tensor| {
        let shape = [&node.output.shape()[..outer], &table.shape()[indexed..]].concat();
        graph.add_node(node, node.primitive.clone(), vec![table.clone(), indices.clone()], table.dtype, &shape)
    };
    // The values go first, so that a bad index is reported with the size of their axis.
    let mut inputs = vec![gather(graph, table.values.clone(), &node.inputs[1])];
    let mut indices = node.inputs[1].clone();
    if let Some(Blocks { size, .. }) = table.blocks.filter(|blocks| blocks.axis < indexed) {
        let program = block_index(indices.dtype, table.values.shape()[0].typical(), size as i64);
        indices = graph.add_node(node, Primitive::Map(program), vec![indices.clone()], DType::I64, indices.shape());
    }
    for parameter in table.parameters.into_iter().flatten() {
        let repeats = |axis: &usize| parameter.view.strides[*axis].is(0) && !parameter.shape()[*axis].is(0);
        let narrowed =
            (indexed..rank).filter(repeats).fold(parameter.clone(), |t, axis| t.narrow(axis, &Dim::ZERO, &Dim::ONE));
        let rows = match (0..indexed).all(|axis| repeats(&axis)) {
            true => narrowed.permute(indexed..rank),
            false => gather(graph, narrowed, &indices),
        };
        let shape = [&node.output.shape()[..outer], &parameter.shape()[indexed..]].concat();
        inputs.push(rows.viewed(rows.view.expand(&shape)));
    }

    let primitive = Primitive::Map(program);
    let Some(Blocks { axis, size }) = table.blocks.filter(|blocks| blocks.axis >= indexed) else {
        return graph.nodes.push(Node { primitive, inputs, ..node.clone() });
    };
    let (len, axis) = (table.values.shape()[axis].typical() as usize, outer + axis - indexed);
    // The full blocks, and then a short one.
    for (first, count, width) in [(0, len / size, size), (len / size, 1, len % size)] {
        if count * width > 0 {
            let [start, first, count, width] = [first * size, first, count, width].map(Dim::from);
            let split = |x: &Tensor| x.narrow(axis, &start, &(&count * &width)).split_axis(axis, &count, &width);
            let parameters = inputs[1..].iter().map(|each| each.narrow(axis, &first, &count).insert_axis(axis + 1));
            let inputs = [split(&inputs[0])].into_iter().chain(parameters).collect();
            graph.nodes.push(Node {
                primitive: primitive.clone(),
                inputs,
                output: split(&node.output),
                ..node.clone()
            });
        }
    }
}

/// The program that makes `dtype` of the values and the parameters of `table`.
fn widening(table: &Stored, dtype: DType) -> Program {
    let mut program = Program::default();
    match &table.parameters {
        Some([zeros, scales]) => program = dequantization([table.values.dtype, zeros.dtype, scales.dtype]),
        None => _ = program.push(Op::Input(0), table.values.dtype),
    }
    for dtype in table.rounding.map(|rounding| rounding.dtype).into_iter().chain([dtype]) {
        let last = program.steps.len() - 1;
        if program.steps[last].dtype != dtype {
            program.push(Op::Cast(last), dtype);
        }
    }
    program
}

/// The program that gives the block of `size` elements in which an index lies, along an axis of length `len`.
fn block_index(dtype: DType, len: i64, size: i64) -> Program {
    let mut program = Program::default();
    let given = program.push(Op::Input(0), dtype);
    let index = program.push(Op::Cast(given), DType::I64);
    let [len, size] = [len, size].map(|value| program.push(Op::Constant(Scalar::from(value)), DType::I64));
    let from_start = program.push(Op::Binary(Binary::Mod, index, len), DType::I64);
    program.push(Op::Binary(Binary::Div, from_start, size), DType::I64);
    program
}
