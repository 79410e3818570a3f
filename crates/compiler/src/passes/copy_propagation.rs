//! Copy propagation: lets nodes that take any strides read from the source of a copy, as when a reshape is undone by a
//! later one.

use tenstow_core::primitive::Primitive;

use super::patterns::rewrite_nodes;
use crate::graph::{Graph, Node, Tensor};

pub(super) fn run(graph: &mut Graph) {
    rewrite_nodes(graph, |matcher, node| {
        let original = |input: &Tensor| {
            let copy = matcher.writer(input).filter(|node| node.primitive == Primitive::Copy)?;
            let source = Some(&copy.inputs[0]).filter(|source| !source.view.runs_backwards())?;
            matcher.uses.is_only_read(input).then(|| matcher.carry(source, &copy.output, input))?
        };
        let takes_any_strides = match &node.primitive {
            // The bytes were copied for a window that may yet read them itself.
            Primitive::Map(program) => !program.is_dequantization(),
            other => matches!(other, Primitive::Copy | Primitive::Attention { .. }),
        };
        takes_any_strides.then(|| {
            let inputs = node.inputs.iter().map(|input| original(input).unwrap_or_else(|| input.clone())).collect();
            Node { inputs, ..node.clone() }
        })
    });
}
