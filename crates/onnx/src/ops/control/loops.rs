//! The `Loop` operator. A loop becomes a loop in the program, unless it carries sequences and is short enough to
//! unroll.

use tenstow_compiler::{Builder, Iteration, Tensor};
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::subgraph;
use crate::file::proto;
use crate::lower::item::{Item, Sequence};
use crate::lower::shape_values::Value;
use crate::lower::walk::{Outcome, Walk};

/// The most iterations for which a loop that carries sequences is unrolled.
const MAX_UNROLLED: i64 = 256;

struct Loop<'m> {
    body: &'m proto::Graph,
    /// The initial values of the loop-carried state.
    initial: Vec<Item>,
}

/// What unrolling does where the model's inputs decide whether the loop stops early.
#[derive(Clone, Copy, PartialEq)]
enum EarlyExit {
    /// The loop is not unrolled.
    GiveUp,
    /// The loop is unrolled in full, with a check that refuses any run in which it would stop early.
    RefuseRun,
}

/// The outputs of one iteration of a loop's body.
struct BodyOutputs {
    /// A size that is 1 if the loop goes on, and otherwise 0.
    proceeds: Dim,
    state: Vec<Item>,
    /// This iteration's row of each scan output.
    rows: Vec<Tensor>,
}

pub(super) fn lower<'m>(
    walk: &mut Walk<'m>,
    builder: &mut Builder<'_>,
    node: &'m proto::Node,
    inputs: Vec<Item>,
) -> Result<Outcome> {
    let (trips, proceeds) = (walk.number(builder, inputs.first(), i64::MAX)?, walk.condition(builder, inputs.get(1))?);
    let the_loop = Loop { body: subgraph(node, "body")?, initial: inputs.iter().skip(2).cloned().collect() };
    let has_sequences = the_loop.initial.iter().any(|item| !matches!(item, Item::Value(_)));
    let counts_only = !matches!(inputs.get(1), Some(Item::Value(_))) || the_loop.passes_its_condition_on();
    let results = match trips.fixed() {
        Some(count @ 1..=MAX_UNROLLED) if has_sequences && proceeds.is(1) && counts_only => {
            match the_loop.unroll(walk, builder, count, EarlyExit::GiveUp).transpose() {
                Some(results) => results,
                // A loop that does more than append to a sequence must be unrolled, and then may not stop early.
                None => the_loop
                    .repeat(walk, builder, &trips, &proceeds)
                    .or_else(|error| the_loop.unroll(walk, builder, count, EarlyExit::RefuseRun)?.ok_or(error)),
            }
        }
        _ => the_loop.repeat(walk, builder, &trips, &proceeds),
    };
    // Tail duplication cannot cross the end of a loop's body, so no enclosing `If` can recover.
    walk.arms_differ = false;
    results.map(Outcome::Results)
}

impl<'m> Loop<'m> {
    /// Whether the body's condition output is its condition input, so that only the trip count ends the loop.
    fn passes_its_condition_on(&self) -> bool {
        let (Some(given), Some(result)) = (self.body.input.get(1), self.body.output.first()) else { return false };
        let passes = |node: &proto::Node| {
            node.op_type == "Identity" && node.input == [&*given.name] && node.output == [&*result.name]
        };
        given.name == result.name || self.body.node.iter().any(passes)
    }

    /// Lowers the body once, for the iteration `number`.
    fn iterate(
        &self,
        walk: &mut Walk<'m>,
        builder: &mut Builder<'_>,
        number: &Tensor,
        state: Vec<Item>,
    ) -> Result<BodyOutputs> {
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
        // The standard ignores the body's condition if the loop has no `cond` input. ONNX Runtime does not, and
        // onnxscript's `break` relies on that.
        let proceeds = walk.condition(builder, results.first())?;
        let rows = walk.tensors(builder, &results.split_off(1 + carried))?;
        Ok(BodyOutputs { proceeds, state: results.split_off(1), rows })
    }

    /// Lowers the body up to `trips` times in a row, and returns the loop's outputs, or `None` if it gives up.
    fn unroll(
        &self,
        walk: &mut Walk<'m>,
        builder: &mut Builder<'_>,
        trips: i64,
        early_exit: EarlyExit,
    ) -> Result<Option<Vec<Item>>> {
        let (mut state, mut stacks) = (self.initial.clone(), Vec::<Vec<Tensor>>::new());
        for count in 0..trips {
            let number = builder.scalar(DType::I64, count)?;
            let BodyOutputs { proceeds, state: next, rows } = self.iterate(walk, builder, &number, state)?;
            stacks.resize(rows.len(), Vec::new());
            stacks.iter_mut().zip(rows).for_each(|(stack, row)| stack.push(row.insert_axis(0)));
            state = next;
            match proceeds.fixed() {
                Some(0) => break,
                None if count + 1 < trips && early_exit == EarlyExit::RefuseRun => builder
                    .assume(&(proceeds - 1), "a loop that may stop early can only add to the end of a sequence")?,
                None if count + 1 < trips => return Ok(None),
                _ => {}
            }
        }
        stacks.iter().try_for_each(|stack| builder.concat(stack, 0).map(|whole| state.push(whole.into())))?;
        Ok(Some(state))
    }

    /// Builds a loop in the program. The body may only append to a sequence in its state, and what it appends is
    /// stacked like a scan output.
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
            let BodyOutputs { proceeds, state: items, mut rows } =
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
