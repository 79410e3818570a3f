//! The `SequenceMap` operator, which applies a subgraph to each piece of some sequences.

use tenstow_compiler::Builder;
use tenstow_core::{Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::repeat::{BodyOutputs, MAX_UNROLLED, Repeated, repeat};
use super::subgraph;
use crate::file::proto;
use crate::lower::item::Item;
use crate::lower::sequence::Sequence;
use crate::lower::walk::{Outcome, Walk};

pub(super) fn lower<'m>(
    walk: &mut Walk<'m>,
    builder: &mut Builder<'_>,
    node: &'m proto::Node,
    inputs: Vec<Item>,
) -> Result<Outcome> {
    let Some(Item::Sequence(first)) = inputs.first() else { bail!(InvalidModel, "its first input must be a sequence") };
    let (body, mut len) = (subgraph(node, "body")?, first.len());
    for input in &inputs {
        if let Item::Sequence(other) = input {
            len = builder.require_equal(&len, &other.len(), "its sequences have lengths {} and {}")?;
        }
    }
    let step = |walk: &mut Walk<'m>, builder: &mut Builder<'_>, position: &Dim, made: Vec<Item>| {
        let argument = |input: &Item| match input {
            Item::Sequence(sequence) => sequence.at(&walk.sizes, builder, position).map(Item::Value),
            other => Ok(other.clone()),
        };
        let arguments = inputs.iter().map(argument).collect::<Result<_>>()?;
        let results = walk.apply(builder, body, arguments)?;
        builder.set_name(node.label());
        let append = |pair| {
            let (Item::Sequence(made), Item::Value(piece)) = pair else {
                bail!(InvalidModel, "its body must give tensors")
            };
            made.insert(&walk.sizes, builder, &made.len(), piece).map(Item::Sequence)
        };
        made.into_iter().zip(results).map(append).collect::<Result<Vec<_>>>()
    };
    ensure!(body.output.len() >= node.output.len(), InvalidModel, "its body has fewer outputs than it has");
    let empty = vec![Item::Sequence(Sequence::List(Vec::new())); body.output.len()];
    if let Some(count @ ..=MAX_UNROLLED) = len.fixed() {
        let made = (0..count).try_fold(empty, |made, position| step(walk, builder, &Dim::of(position), made));
        return made.map(Outcome::Results);
    }
    let made = repeat(walk, builder, &empty, [&len, &Dim::ONE], &|walk, builder, number, made| {
        let position = builder.read_size(number)?;
        Ok(BodyOutputs { state: step(walk, builder, &position, made)?, rows: Vec::new(), proceeds: Dim::ONE })
    });
    let Repeated::Done { state, .. } = made? else {
        bail!(Unsupported, "the rank of its body's results must be fixed")
    };
    Ok(Outcome::Results(state))
}
