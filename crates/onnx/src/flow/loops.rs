//! `Loop`.

use tenstow_compiler::{Builder, Iteration, Tensor};
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::{Sequence, subgraph};
use crate::proto;
use crate::sizes::Value;
use crate::walk::{Item, Outcome, Walk};

/// A loop that carries sequences is unrolled if it has at most so many iterations.
const MAX_UNROLLED: i64 = 256;

struct Loop<'m> {
    body: &'m proto::Graph,
    initial: Vec<Item>,
}

pub(crate) fn lower<'m>(
    walk: &mut Walk<'m>,
    builder: &mut Builder<'_>,
    node: &'m proto::Node,
    inputs: Vec<Item>,
) -> Result<Outcome> {
    let (trips, proceeds) = (walk.number(builder, inputs.first(), i64::MAX)?, walk.condition(builder, inputs.get(1))?);
    let own = Loop { body: subgraph(node, "body")?, initial: inputs.iter().skip(2).cloned().collect() };
    let has_sequences = own.initial.iter().any(|item| !matches!(item, Item::Value(_)));
    let counts_only = !matches!(inputs.get(1), Some(Item::Value(_))) || own.passes_its_condition_on();
    let results = match trips.fixed() {
        Some(count @ 1..=MAX_UNROLLED) if has_sequences && proceeds.is(1) && counts_only => {
            match own.unroll(walk, builder, count, false).transpose() {
                Some(results) => results,
                // Only unrolled can a loop do more than add to a sequence. It then runs as long as it does not stop early.
                None => own
                    .repeat(walk, builder, &trips, &proceeds)
                    .or_else(|error| own.unroll(walk, builder, count, true)?.ok_or(error)),
            }
        }
        _ => own.repeat(walk, builder, &trips, &proceeds),
    };
    // No branch outside the loop can take in the rest of its body.
    walk.arms_differ = false;
    results.map(Outcome::Results)
}

impl<'m> Loop<'m> {
    fn passes_its_condition_on(&self) -> bool {
        let (Some(given), Some(result)) = (self.body.input.get(1), self.body.output.first()) else { return false };
        let passes = |node: &proto::Node| {
            node.op_type == "Identity" && node.input == [&*given.name] && node.output == [&*result.name]
        };
        given.name == result.name || self.body.node.iter().any(passes)
    }

    /// The condition, the state and the rows that one iteration gives.
    fn iterate(
        &self,
        walk: &mut Walk<'m>,
        builder: &mut Builder<'_>,
        number: &Tensor,
        state: Vec<Item>,
    ) -> Result<(Dim, Vec<Item>, Vec<Tensor>)> {
        let counters = [number.clone(), builder.scalar(DType::Bool, 1)?].into_iter().zip(&self.body.input);
        let counters =
            counters.map(|(scalar, info)| if info.rank() == Some(1) { scalar.insert_axis(0) } else { scalar });
        let mut results = walk.apply(builder, self.body, counters.map(Item::from).chain(state).collect())?;
        let (given, carried) = (results.len(), self.initial.len());
        ensure!(
            given > carried,
            InvalidModel,
            "its body has {given} outputs, but needs a condition and {carried} more"
        );
        // The standard ignores this if the loop has no `cond` input. ONNX Runtime does not, and onnxscript's `break` needs it.
        let proceeds = walk.condition(builder, results.first())?;
        let rows = walk.tensors(builder, &results.split_off(1 + carried))?;
        Ok((proceeds, results.split_off(1), rows))
    }

    /// The results, unless it depends on the inputs when the body stops. If it `insists`, a run in which that happens
    /// early is refused instead.
    fn unroll(
        &self,
        walk: &mut Walk<'m>,
        builder: &mut Builder<'_>,
        trips: i64,
        insists: bool,
    ) -> Result<Option<Vec<Item>>> {
        let (mut state, mut stacks) = (self.initial.clone(), Vec::<Vec<Tensor>>::new());
        for count in 0..trips {
            let number = builder.scalar(DType::I64, count)?;
            let (proceeds, next, rows) = self.iterate(walk, builder, &number, state)?;
            stacks.resize(rows.len(), Vec::new());
            stacks.iter_mut().zip(rows).for_each(|(stack, row)| stack.push(row.insert_axis(0)));
            state = next;
            match proceeds.fixed() {
                Some(0) => break,
                None if count + 1 < trips && insists => builder
                    .assume(&(proceeds - 1), "a loop that may stop early can only add to the end of a sequence")?,
                None if count + 1 < trips => return Ok(None),
                _ => {}
            }
        }
        stacks.iter().try_for_each(|stack| builder.concat(stack, 0).map(|whole| state.push(whole.into())))?;
        Ok(Some(state))
    }

    /// A sequence in the state may only be added to. What is added is stacked like the rows.
    fn repeat(&self, walk: &mut Walk<'m>, builder: &mut Builder<'_>, trips: &Dim, proceeds: &Dim) -> Result<Vec<Item>> {
        let is_tensor = |item: &Item| matches!(item, Item::Value(_));
        let tensors: Vec<Item> = self.initial.iter().filter(|item| is_tensor(item)).cloned().collect();
        let tensors = walk.tensors(builder, &tensors)?;
        let (state, mut stacks) = builder.repeat(&tensors, trips, proceeds, |builder, number, state| {
            let mut state = state.iter().cloned();
            let argument = |item| match is_tensor(item) {
                true => state.next().expect("there is a tensor for each").into(),
                false => Item::Sequence(Sequence::Growing(Vec::new())),
            };
            let (proceeds, items, mut rows) =
                self.iterate(walk, builder, number, self.initial.iter().map(argument).collect())?;
            let mut state = Vec::new();
            for (before, after) in self.initial.iter().zip(items) {
                match (before, after) {
                    (Item::Value(_), after) => state.push(walk.tensor(builder, &after)?),
                    (Item::Sequence(_), Item::Sequence(Sequence::Growing(added))) => {
                        rows.push(Sequence::List(added).stacked(&walk.sizes, builder)?)
                    }
                    _ => bail!(Unsupported, "a loop of unknown length can only add to the end of a sequence"),
                }
            }
            Ok(Iteration { state, rows, proceeds })
        })?;

        let (mut state, mut results) = (state.into_iter(), Vec::new());
        let mut added = stacks.split_off(stacks.len() - (self.initial.len() - tensors.len())).into_iter();
        for before in &self.initial {
            results.push(match before {
                Item::Sequence(before) => {
                    let added = added.next().expect("there is a stack for each");
                    let shape = [&[&added.shape()[0] * &added.shape()[1]], &added.shape()[2..]].concat();
                    let mut whole = builder.reshape(&added, &shape)?;
                    if !matches!(before, Sequence::List(values) if values.is_empty()) {
                        let before = before.stacked(&walk.sizes, builder)?;
                        whole = builder.concat(&[before, whole], 0)?;
                    }
                    Item::Sequence(Sequence::rows(whole))
                }
                _ => Item::Value(Value::Tensor(state.next().expect("there is a tensor for each"))),
            });
        }
        Ok(results.into_iter().chain(stacks.into_iter().map(Item::from)).collect())
    }
}
