//! The control-flow operators, whose attributes are subgraphs: `If`, `Loop` and `Scan`.

mod branch;
mod loops;
pub(super) mod scan;

use tenstow_core::{Result, error};

use crate::file::proto;
use crate::lower::operator::{Lowering, Operator};

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("If", Lowering::Subgraphs(branch::lower)),
    Operator::new("Loop", Lowering::Subgraphs(loops::lower)).limits("Its state keeps its rank"),
    Operator::new("Scan", Lowering::Subgraphs(scan::lower))
        .since(8)
        .limits("No `sequence_lens`, which only opset 8 has"),
];

/// The graph in the attribute `name` of `node`.
fn subgraph<'m>(node: &'m proto::Node, name: &str) -> Result<&'m proto::Graph> {
    node.find(name).and_then(|attribute| attribute.g.as_deref()).ok_or_else(|| error!(InvalidModel, "it has no {name}"))
}
