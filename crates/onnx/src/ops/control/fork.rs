//! A node that is lowered in two ways, between which each run chooses.
//!
//! A tensor's rank is fixed in a program. Where the arms give different ranks, as after PyTorch's `squeeze` of a
//! dynamic axis, all the nodes after this one are lowered once in each arm (tail duplication).

use tenstow_compiler::Builder;
use tenstow_core::{Error, ErrorKind, Result, bail, error};
use tenstow_ir::dim::Dim;

use super::forms::Forms;
use crate::file::proto;
use crate::lower::item::Item;
use crate::lower::shape_values::Value;
use crate::lower::walk::{Outcome, Scope, Walk};

/// The most times that [`fork_on_rank`] doubles the nodes on one path through a model.
const MAX_FORKS: usize = 3;
/// The most nodes that [`fork_briefly`] lowers twice.
const MAX_BRIEF: usize = 16;

/// What has become of a choice between two arms. Unless they are joined, nothing has been added.
pub(super) enum Fork {
    Joined(Outcome),
    /// The arms give results that differ in rank or in kind.
    Differ(Error),
    /// The arm for the condition `taken` cannot be lowered, so a run must take the other.
    Impossible {
        taken: bool,
        error: Error,
    },
}

/// Lowers one arm, for a value of the condition.
type Arm<'a, 'm, T> = dyn Fn(&mut Walk<'m>, &mut Builder<'_>, bool) -> Result<T> + 'a;

/// Lowers `node` as the subgraph that `enter` opens for `true` where `condition` is 1, and for `false` where that is 0.
pub(super) fn fork<'m>(
    walk: &mut Walk<'m>,
    builder: &mut Builder<'_>,
    node: &'m proto::Node,
    condition: &Dim,
    enter: &Arm<'_, 'm, ()>,
) -> Result<Fork> {
    if let Some(taken) = condition.fixed() {
        return enter(walk, builder, taken != 0).map(|()| Fork::Joined(Outcome::Entered));
    }
    let arms_only = attempt(walk, builder, node, condition, false, Outcome::Results, &|walk, builder, taken| {
        enter(walk, builder, taken)?;
        walk.lower(builder, walk.scopes.len() - 1)
    })?;
    if !matches!(arms_only, Fork::Differ(_)) {
        return Ok(arms_only);
    }
    fork_with_rest(walk, builder, node, condition, &|walk, builder, taken| {
        enter(walk, builder, taken).map(|()| Outcome::Entered)
    })
}

/// Lowers `node`, whose rank depends on `condition`, with all the nodes after it for each value of that. Where too much
/// has been duplicated already, it says that the arms differ.
pub(super) fn fork_on_rank<'m>(
    walk: &mut Walk<'m>,
    builder: &mut Builder<'_>,
    node: &'m proto::Node,
    condition: &Dim,
    arm: &Arm<'_, 'm, Outcome>,
) -> Result<Fork> {
    if let Some(taken) = condition.fixed() {
        return arm(walk, builder, taken != 0).map(Fork::Joined);
    }
    if walk.forks == MAX_FORKS || !walk.has_spare_fuel() {
        return Ok(Fork::Differ(error!(Unsupported, "too many ranks before it depend on the run")));
    }
    walk.forks += 1;
    let made = fork_with_rest(walk, builder, node, condition, arm);
    walk.forks -= 1;
    made
}

/// Lowers `node`, whose rank depends on `condition`, for each value of that with just the few nodes after it that bring
/// the ranks together again, as a `Reshape` does. `arm` gives its results. Returns `None` if there are no such nodes.
pub(super) fn fork_briefly<'m>(
    walk: &mut Walk<'m>,
    builder: &mut Builder<'_>,
    node: &'m proto::Node,
    condition: &Dim,
    arm: &Arm<'_, 'm, Vec<Item>>,
) -> Result<Option<Outcome>> {
    for (count, name) in walk.narrows(node, MAX_BRIEF) {
        let made = attempt(walk, builder, node, condition, false, Outcome::Results, &|walk, builder, taken| {
            let items = arm(walk, builder, taken)?;
            match walk.look_ahead(builder, (&node.output, items), count, name)? {
                Item::Value(Value::Tensor(tensor)) if builder.values(&tensor)?.is_none() => Ok(vec![tensor.into()]),
                _ => bail!(Unsupported, "later nodes may need to know a constant or a shape"),
            }
        });
        if let Fork::Joined(Outcome::Results(items)) = made? {
            walk.pass(count, name, items);
            return Ok(Some(Outcome::Entered));
        }
    }
    Ok(None)
}

/// Lowers `node`, and all the nodes after it, once for each value of `condition`.
fn fork_with_rest<'m>(
    walk: &mut Walk<'m>,
    builder: &mut Builder<'_>,
    node: &'m proto::Node,
    condition: &Dim,
    arm: &Arm<'_, 'm, Outcome>,
) -> Result<Fork> {
    let base = walk.base;
    let rest = walk.scopes.split_off(base);
    let made = attempt(walk, builder, node, condition, base == 0, Outcome::Finished, &|walk, builder, taken| {
        walk.spend(rest.iter().map(Scope::cost_of_copy).sum())?;
        walk.scopes.truncate(base);
        walk.scopes.extend_from_slice(&rest);
        match arm(walk, builder, taken)? {
            Outcome::Entered => {}
            Outcome::Results(items) => walk.define(&node.output, items),
            Outcome::Finished(items) => return Ok(items),
        }
        walk.lower(builder, base)
    });
    walk.scopes.truncate(base);
    walk.scopes.extend(rest);
    made
}

/// Tries to build a branch, with `lower` giving each arm's results. `returns` is true if those are the model's outputs,
/// which may differ in rank.
fn attempt<'m>(
    walk: &mut Walk<'m>,
    builder: &mut Builder<'_>,
    node: &proto::Node,
    condition: &Dim,
    returns: bool,
    outcome: fn(Vec<Item>) -> Outcome,
    lower: &Arm<'_, 'm, Vec<Item>>,
) -> Result<Fork> {
    let (start, mut forms) = (builder.now(), None::<Forms>);
    // The branch is built again where the second arm's sequences do not suit the forms of the first's.
    loop {
        let (mut failed, mut has_widened) = (None, false);
        let joined = builder.branch(condition, |builder, taken| {
            let items = lower(walk, builder, taken).inspect_err(|_| failed = Some(taken))?;
            if items.iter().any(|item| matches!(item, Item::Strings(_) | Item::Maps(..))) {
                bail!(Unsupported, "strings and maps cannot leave a branch that depends on data");
            }
            let own = Forms::of(builder, &items, start, returns);
            let Some(joined) = own.and_then(|own| forms.as_ref().unwrap_or(&own).join(&own, builder)) else {
                walk.arms_differ = true;
                bail!(Unsupported, "its branches give results that differ in rank or in kind");
            };
            has_widened = !taken && forms.as_ref().is_some_and(|first| !first.flatten_like(&joined));
            let forms = forms.insert(joined);
            match has_widened {
                true => bail!(Unsupported, "its sequences need another form"),
                false => forms.flatten(&walk.sizes, builder, &items),
            }
        });
        builder.set_name(node.label());
        return match (joined, failed) {
            (Ok(arm), _) => Ok(Fork::Joined(outcome(forms.expect("the arms have forms").unflatten(arm)))),
            (Err(_), _) if has_widened => continue,
            (Err(error), _) if std::mem::take(&mut walk.arms_differ) => Ok(Fork::Differ(error)),
            (Err(error), Some(taken)) if matches!(error.kind(), ErrorKind::InvalidModel | ErrorKind::Unsupported) => {
                Ok(Fork::Impossible { taken, error })
            }
            (Err(error), _) => Err(error),
        };
    }
}
