//! A `Squeeze` that names no axes, where a size depends on data, as after `NonZero`. The rank of its result does too.

use tenstow_compiler::Builder;
use tenstow_core::{Result, error};
use tenstow_ir::dim::Dim;

use super::fork::{Fork, fork_briefly, fork_on_rank};
use crate::file::proto;
use crate::lower::item::Item;
use crate::lower::lengths::with_full_slices;
use crate::lower::walk::{Outcome, Walk};
use crate::ops::reshaping::SQUEEZE;

pub(super) fn lower<'m>(
    walk: &mut Walk<'m>,
    builder: &mut Builder<'_>,
    node: &'m proto::Node,
    inputs: Vec<Item>,
) -> Result<Outcome> {
    let names_axes = node.find("axes").is_some_and(|axes| !axes.ints.is_empty())
        || matches!(inputs.get(1), Some(Item::Value(axes)) if !Dim::product(axes.shape()).is(0));
    let sizes = match inputs.first() {
        Some(Item::Value(x)) if !names_axes => x.shape(),
        _ => &[],
    };
    let mut undecided: Vec<_> = sizes.iter().map(|size| builder.simplify(&size.equals(&Dim::ONE))).collect();
    undecided.retain(|is_one| builder.specialize(is_one).is_none());
    let Some(is_one) = undecided.pop() else { return walk.lower_as(builder, node, &SQUEEZE, inputs) };
    let results = |walk: &mut Walk<'m>, builder: &mut Builder<'_>, _| {
        let Outcome::Results(items) = walk.lower_as(builder, node, &SQUEEZE, inputs.clone())? else {
            unreachable!("it does not branch")
        };
        Ok(items)
    };
    if undecided.is_empty()
        && let Some(outcome) = fork_briefly(walk, builder, node, &is_one, &results)?
    {
        return Ok(outcome);
    }
    let arm = |walk: &mut Walk<'m>, builder: &mut Builder<'_>, _| lower(walk, builder, node, inputs.clone());
    let (is_removed, error) = match fork_on_rank(walk, builder, node, &is_one, &arm)? {
        Fork::Joined(outcome) => return Ok(outcome),
        // A loop that takes one row at a time cannot prove that its slice is within the axis.
        Fork::Differ(_) => {
            let error = error!(Unsupported, "what follows would have another rank, which cannot be here");
            (with_full_slices(builder, &walk.sizes.slices, &is_one) == Some(1), error)
        }
        Fork::Impossible { taken, error } => (!taken, error),
    };
    let fate = if is_removed { "stay" } else { "go" };
    let message = format!("it names no axes, so one whose size depends on data would {fate}, and then: {error}");
    builder.assume(&(is_one - i64::from(is_removed)), &message)?;
    walk.lower_as(builder, node, &SQUEEZE, inputs)
}
