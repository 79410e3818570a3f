//! `If`.
//!
//! A tensor's rank is fixed in a program. Where the arms differ in it, as after PyTorch's `squeeze` of a dynamic axis, all
//! that follows is lowered once in each arm.

use tenstow_compiler::{Arm, Builder};
use tenstow_core::{Error, ErrorKind, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::{Sequence, subgraph};
use crate::proto;
use crate::sizes::Value;
use crate::walk::{Item, Outcome, Scope, Walk};

/// What two arms must agree on about a result.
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

enum Attempt {
    Joined(Vec<Item>),
    Differ(Error),
    /// This arm cannot run at all.
    Impossible(bool, Error),
}

pub(crate) fn lower<'m>(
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

    let alone = attempt(walk, builder, &condition, false, |walk, builder, taken| {
        enter(walk, builder, taken)?;
        walk.lower(builder, walk.scopes.len() - 1)
    });
    let (floor, mut outcome): (_, fn(Vec<Item>) -> Outcome) = (walk.floor, Outcome::Results);
    let mut made = alone?;
    if let Attempt::Differ(_) = made {
        let rest = walk.scopes.split_off(floor);
        let with_rest = attempt(walk, builder, &condition, floor == 0, |walk, builder, taken| {
            walk.spend(rest.iter().map(Scope::weight).sum())?;
            walk.scopes.truncate(floor);
            walk.scopes.extend_from_slice(&rest);
            enter(walk, builder, taken)?;
            walk.lower(builder, floor)
        });
        walk.scopes.truncate(floor);
        walk.scopes.extend(rest);
        (made, outcome) = (with_rest?, Outcome::Finished);
    }
    match made {
        Attempt::Joined(items) => Ok(outcome(items)),
        // A branch around this one can still take in what follows it.
        Attempt::Differ(error) => {
            walk.arms_differ = true;
            Err(error)
        }
        Attempt::Impossible(taken, error) => {
            builder.set_name(node.label());
            let message = format!("its {} cannot run: {error}", if taken { "then_branch" } else { "else_branch" });
            builder.assume(&(&condition - i64::from(!taken)), &message)?;
            enter(walk, builder, !taken).map(|()| Outcome::Entered)
        }
    }
}

/// Tries to make a branch whose arms `lower` gives. If `returns`, their results are the model's outputs.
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
        let own =
            items.iter().map(|item| flatten(walk, builder, item, returns, &mut arm)).collect::<Result<Vec<_>>>()?;
        match own.into_iter().collect::<Option<Vec<Form>>>() {
            Some(own) if forms.as_ref().is_none_or(|first| *first == own) => forms = Some(own),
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
            Ok(Attempt::Impossible(taken, error))
        }
        (Err(error), _) => Err(error),
    }
}

/// Adds `item` to the results of `arm`, if tensors can carry it.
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
        Item::Padded(tensor, rank) => {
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

fn unflatten(arm: Arm, forms: Vec<Form>) -> Vec<Item> {
    let (mut tensors, mut ranks) = (arm.tensors.into_iter(), arm.sizes.into_iter());
    let mut next = || tensors.next().expect("each form has its tensors");
    let item = |form| match form {
        Form::Tensor { .. } => next().into(),
        Form::Output => Item::Padded(next(), ranks.next().expect("each output has its rank")),
        Form::List { ranks } => Item::Sequence(Sequence::List(ranks.iter().map(|_| Value::Tensor(next())).collect())),
        Form::Nothing => Item::Nothing,
    };
    forms.into_iter().map(item).collect()
}
