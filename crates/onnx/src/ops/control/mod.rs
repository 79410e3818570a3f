//! The control-flow operators, whose attributes are subgraphs: `If`, `Loop`, `Scan` and `SequenceMap`. `Squeeze`
//! is here because it may branch too.

mod branch;
mod fork;
mod forms;
mod loops;
mod repeat;
pub(super) mod scan;
mod sequence_map;
mod squeeze;

use tenstow_core::{Result, error};

use crate::file::proto;
use crate::lower::operator::{Lowering, Operator};

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("If", Lowering::Subgraphs(branch::lower)),
    Operator::new("Loop", Lowering::Subgraphs(loops::lower))
        .limits("Only its first iteration may change the rank of its state"),
    Operator::new("Scan", Lowering::Subgraphs(scan::lower)).since(8),
    Operator::new("SequenceMap", Lowering::Subgraphs(sequence_map::lower)).since(17),
    Operator::new("Squeeze", Lowering::Subgraphs(squeeze::lower)).limits(
        "Without `axes`, the data may decide three ranks in a model, besides those that the next few nodes undo",
    ),
];

/// The graph in the attribute `name` of `node`.
fn subgraph<'m>(node: &'m proto::Node, name: &str) -> Result<&'m proto::Graph> {
    node.find(name).and_then(|attribute| attribute.g.as_deref()).ok_or_else(|| error!(InvalidModel, "it has no {name}"))
}
