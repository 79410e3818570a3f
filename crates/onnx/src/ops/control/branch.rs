//! The `If` operator.
//!
//! A tensor's rank is fixed in a program. Where the arms give different ranks, as after PyTorch's `squeeze` of a
//! dynamic axis, all the nodes after the `If` are lowered once in each arm (tail duplication).

use tenstow_compiler::{Arm, Builder};
use tenstow_core::{Error, ErrorKind, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::subgraph;
use crate::file::proto;
use crate::lower::item::{Item, Sequence};
use crate::lower::shape_values::Value;
use crate::lower::walk::{Outcome, Scope, Walk};

/// The kind and the rank of one result, on which the two arms must agree.
#[derive(PartialEq)]
enum Form {
    Tensor {
        rank: usize,
    },
    /// An output of the model, of any rank.
    Output,
    List {
        ranks: Vec<usize>,
    },
    Nothing,
}

/// The outcome of an attempt to lower both arms into one branch.
enum Attempt {
    /// The results of the branch, whose arms agree.
    Joined(Vec<Item>),
    /// The arms give results that differ in rank or in kind.
    Differ(Error),
    /// The arm for the condition `taken` cannot be lowered, so a run must take the other.
    Impossible { taken: bool, error: Error },
}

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
    if let Some(taken) = condition.fixed() {
        return enter(walk, builder, taken != 0).map(|()| Outcome::Entered);
    }

    let arms_only = attempt(walk, builder, &condition, false, |walk, builder, taken| {
        enter(walk, builder, taken)?;
        walk.lower(builder, walk.scopes.len() - 1)
    });
    let (base, mut outcome): (_, fn(Vec<Item>) -> Outcome) = (walk.base, Outcome::Results);
    let mut made = arms_only?;
    if let Attempt::Differ(_) = made {
        let rest = walk.scopes.split_off(base);
        let with_rest = attempt(walk, builder, &condition, base == 0, |walk, builder, taken| {
            walk.spend(rest.iter().map(Scope::cost_of_copy).sum())?;
            walk.scopes.truncate(base);
            walk.scopes.extend_from_slice(&rest);
            enter(walk, builder, taken)?;
            walk.lower(builder, base)
        });
        walk.scopes.truncate(base);
        walk.scopes.extend(rest);
        (made, outcome) = (with_rest?, Outcome::Finished);
    }
    match made {
        Attempt::Joined(items) => Ok(outcome(items)),
        // An enclosing `If` can still recover, by duplicating the nodes that follow it.
        Attempt::Differ(error) => {
            walk.arms_differ = true;
            Err(error)
        }
        Attempt::Impossible { taken, error } => {
            builder.set_name(node.label());
            let message = format!("its {} cannot run: {error}", if taken { "then_branch" } else { "else_branch" });
            builder.assume(&(&condition - i64::from(!taken)), &message)?;
            enter(walk, builder, !taken).map(|()| Outcome::Entered)
        }
    }
}

/// Tries to build a branch, with `lower` giving each arm's results. `returns` is true if those are the model's outputs,
/// which may differ in rank.
fn attempt<'m>(
    walk: &mut Walk<'m>,
    builder: &mut Builder<'_>,
    condition: &Dim,
    returns: bool,
    mut lower: impl FnMut(&mut Walk<'m>, &mut Builder<'_>, bool) -> Result<Vec<Item>>,
) -> Result<Attempt> {
    let (mut forms, mut failed) = (None, None);
    let joined = builder.branch(condition, |builder, taken| {
        let items = lower(walk, builder, taken).inspect_err(|_| failed = Some(taken))?;
        let mut arm = Arm::default();
        let arm_forms =
            items.iter().map(|item| flatten(walk, builder, item, returns, &mut arm)).collect::<Result<Vec<_>>>()?;
        match arm_forms.into_iter().collect::<Option<Vec<Form>>>() {
            Some(arm_forms) if forms.as_ref().is_none_or(|first| *first == arm_forms) => forms = Some(arm_forms),
            _ => {
                walk.arms_differ = true;
                bail!(Unsupported, "its branches give results that differ in rank or in kind");
            }
        }
        Ok(arm)
    });
    match (joined, failed) {
        (Ok(arm), _) => Ok(Attempt::Joined(unflatten(arm, forms.unwrap_or_default()))),
        (Err(error), _) if std::mem::take(&mut walk.arms_differ) => Ok(Attempt::Differ(error)),
        (Err(error), Some(taken)) if matches!(error.kind(), ErrorKind::InvalidModel | ErrorKind::Unsupported) => {
            Ok(Attempt::Impossible { taken, error })
        }
        (Err(error), _) => Err(error),
    }
}

/// Adds the tensors of `item` to the results of `arm`, and returns its form, or `None` if tensors cannot carry it.
fn flatten(
    walk: &Walk<'_>,
    builder: &mut Builder<'_>,
    item: &Item,
    returns: bool,
    arm: &mut Arm,
) -> Result<Option<Form>> {
    let mut add = |value: &Value| {
        arm.tensors.push(walk.sizes.tensor(builder, value)?);
        Ok(value.shape().len())
    };
    Ok(Some(match item {
        Item::Value(value) if returns => {
            arm.sizes.push(add(value)?.into());
            Form::Output
        }
        Item::Padded { tensor, rank } => {
            arm.tensors.push(tensor.clone());
            arm.sizes.push(rank.clone());
            Form::Output
        }
        Item::Value(value) => Form::Tensor { rank: add(value)? },
        Item::Sequence(Sequence::List(values)) => Form::List { ranks: values.iter().map(add).collect::<Result<_>>()? },
        Item::Nothing => Form::Nothing,
        _ => return Ok(None),
    }))
}

/// Rebuilds items of the given `forms` from a branch's results, which reverses [`flatten`].
fn unflatten(arm: Arm, forms: Vec<Form>) -> Vec<Item> {
    let (mut tensors, mut ranks) = (arm.tensors.into_iter(), arm.sizes.into_iter());
    let mut next = || tensors.next().expect("each form has its tensors");
    let item = |form| match form {
        Form::Tensor { .. } => next().into(),
        Form::Output => Item::Padded { tensor: next(), rank: ranks.next().expect("each output has its rank") },
        Form::List { ranks } => Item::Sequence(Sequence::List(ranks.iter().map(|_| Value::Tensor(next())).collect())),
        Form::Nothing => Item::Nothing,
    };
    forms.into_iter().map(item).collect()
}
