//! The `If` operator.

use tenstow_compiler::Builder;
use tenstow_core::{Result, ensure};

use super::fork::{Fork, fork};
use super::subgraph;
use crate::file::proto;
use crate::lower::item::Item;
use crate::lower::walk::{Outcome, Walk};

pub(super) fn lower<'m>(
    walk: &mut Walk<'m>,
    builder: &mut Builder<'_>,
    node: &'m proto::Node,
    inputs: Vec<Item>,
) -> Result<Outcome> {
    ensure!(matches!(inputs[..], [Item::Value(_)]), InvalidModel, "it needs one condition");
    let condition = walk.condition(builder, inputs.first())?;
    let arms = [subgraph(node, "else_branch")?, subgraph(node, "then_branch")?];
    let enter = |walk: &mut Walk<'m>, builder: &mut Builder<'_>, taken: bool| {
        walk.enter(builder, arms[usize::from(taken)], [], &node.output)
    };
    match fork(walk, builder, node, &condition, &enter)? {
        Fork::Joined(outcome) => Ok(outcome),
        // An enclosing `If` can still recover, by duplicating the nodes that follow it.
        Fork::Differ(error) => {
            walk.arms_differ = true;
            Err(error)
        }
        Fork::Impossible { taken, error } => {
            let message = format!("its {} cannot run: {error}", if taken { "then_branch" } else { "else_branch" });
            builder.assume(&(&condition - i64::from(!taken)), &message)?;
            enter(walk, builder, !taken).map(|()| Outcome::Entered)
        }
    }
}
