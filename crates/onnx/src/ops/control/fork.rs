//! A node that is lowered in two ways, between which each run chooses.
//!
//! A tensor's rank is fixed in a program. Where the arms give different ranks, as after PyTorch's `squeeze` of a
//! dynamic axis, all the nodes after this one are lowered once in each arm (tail duplication).

use tenstow_compiler::Builder;
use tenstow_core::{Error, ErrorKind, Result, bail};
use tenstow_ir::dim::Dim;

use super::forms::Forms;
use crate::file::proto;
use crate::lower::item::Item;
use crate::lower::walk::{Outcome, Scope, Walk};

/// What has become of a choice between two arms. Unless they are joined, nothing has been added.
pub(super) enum Fork<T> {
    Joined(T),
    /// The arms give results that differ in rank or in kind.
    Differ(Error),
    /// The arm for the condition `taken` cannot be lowered, so a run must take the other.
    Impossible {
        taken: bool,
        error: Error,
    },
}

/// Lowers `node` as `arm` does for `true` where `condition` is 1, and as it does for `false` where that is 0. An arm
/// gives results or enters a subgraph.
pub(super) fn fork<'m>(
    walk: &mut Walk<'m>,
    builder: &mut Builder<'_>,
    node: &'m proto::Node,
    condition: &Dim,
    arm: &dyn Fn(&mut Walk<'m>, &mut Builder<'_>, bool) -> Result<Outcome>,
) -> Result<Fork<Outcome>> {
    if let Some(taken) = condition.fixed() {
        return arm(walk, builder, taken != 0).map(Fork::Joined);
    }
    let (base, depth) = (walk.base, walk.scopes.len());
    let mut outcome: fn(Vec<Item>) -> Outcome = Outcome::Results;
    let mut made =
        attempt(walk, builder, condition, false, &mut |walk, builder, taken| match arm(walk, builder, taken)? {
            Outcome::Entered => walk.lower(builder, depth),
            Outcome::Results(items) => Ok(items),
            Outcome::Finished(_) => unreachable!("an arm lowers one node"),
        })?;
    if let Fork::Differ(_) = made {
        let rest = walk.scopes.split_off(base);
        let with_rest = attempt(walk, builder, condition, base == 0, &mut |walk, builder, taken| {
            walk.spend(rest.iter().map(Scope::cost_of_copy).sum())?;
            walk.scopes.truncate(base);
            walk.scopes.extend_from_slice(&rest);
            match arm(walk, builder, taken)? {
                Outcome::Entered => {}
                Outcome::Results(items) => walk.define(&node.output, items),
                Outcome::Finished(_) => unreachable!("an arm lowers one node"),
            }
            walk.lower(builder, base)
        });
        walk.scopes.truncate(base);
        walk.scopes.extend(rest);
        (made, outcome) = (with_rest?, Outcome::Finished);
    }
    builder.set_name(node.label());
    Ok(match made {
        Fork::Joined(items) => Fork::Joined(outcome(items)),
        Fork::Differ(error) => Fork::Differ(error),
        Fork::Impossible { taken, error } => Fork::Impossible { taken, error },
    })
}

/// Tries to build a branch, with `lower` giving each arm's results. `returns` is true if those are the model's outputs,
/// which may differ in rank.
fn attempt<'m>(
    walk: &mut Walk<'m>,
    builder: &mut Builder<'_>,
    condition: &Dim,
    returns: bool,
    lower: &mut dyn FnMut(&mut Walk<'m>, &mut Builder<'_>, bool) -> Result<Vec<Item>>,
) -> Result<Fork<Vec<Item>>> {
    let (start, mut forms) = (builder.now(), None::<Forms>);
    // The branch is built again where the second arm's sequences do not suit the forms of the first's.
    loop {
        let (mut failed, mut has_widened) = (None, false);
        let joined = builder.branch(condition, |builder, taken| {
            let items = lower(walk, builder, taken).inspect_err(|_| failed = Some(taken))?;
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
        return match (joined, failed) {
            (Ok(arm), _) => Ok(Fork::Joined(forms.expect("the arms have forms").unflatten(arm))),
            (Err(_), _) if has_widened => continue,
            (Err(error), _) if std::mem::take(&mut walk.arms_differ) => Ok(Fork::Differ(error)),
            (Err(error), Some(taken)) if matches!(error.kind(), ErrorKind::InvalidModel | ErrorKind::Unsupported) => {
                Ok(Fork::Impossible { taken, error })
            }
            (Err(error), _) => Err(error),
        };
    }
}
