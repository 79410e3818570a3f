//! The `Loop` operator. A loop becomes a loop in the program, unless it carries sequences and is short enough to
//! unroll. Where its first iteration changes the rank of its state, that iteration comes before the loop (peeling).

use tenstow_compiler::{Builder, Tensor};
use tenstow_core::{DType, Error, ErrorKind, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::fork::{Fork, fork_on_rank};
use super::repeat::{BodyOutputs, MAX_UNROLLED, Repeated, repeat};
use super::subgraph;
use crate::file::proto;
use crate::lower::item::Item;
use crate::lower::walk::{Outcome, Walk};

struct Loop<'m> {
    node: &'m proto::Node,
    body: &'m proto::Graph,
    /// The initial values of the loop-carried state.
    initial: Vec<Item>,
    trips: Dim,
    /// A size that is 1 if the condition holds at the start, and otherwise 0.
    proceeds: Dim,
}

pub(super) fn lower<'m>(
    walk: &mut Walk<'m>,
    builder: &mut Builder<'_>,
    node: &'m proto::Node,
    inputs: Vec<Item>,
) -> Result<Outcome> {
    let (trips, proceeds) = (walk.number(builder, inputs.first(), i64::MAX)?, walk.condition(builder, inputs.get(1))?);
    let initial = inputs.iter().skip(2).cloned().collect();
    let the_loop = Loop { node, body: subgraph(node, "body")?, initial, trips, proceeds };
    let has_sequences = the_loop.initial.iter().any(|item| !matches!(item, Item::Value(_)));
    let counts_only = !matches!(inputs.get(1), Some(Item::Value(_))) || the_loop.passes_its_condition_on();
    if let (Some(count @ 1..=MAX_UNROLLED), true) = (the_loop.trips.fixed(), the_loop.proceeds.is(1))
        && (count == 1 || has_sequences && counts_only)
        && let Some(results) = the_loop.unroll(walk, builder, count)?
    {
        return Ok(Outcome::Results(results));
    }
    let body =
        |walk: &mut _, builder: &mut Builder<'_>, number: &_, state| the_loop.iterate(walk, builder, number, state);
    match repeat(walk, builder, &the_loop.initial, [&the_loop.trips, &the_loop.proceeds], &body) {
        Ok(Repeated::Done { state, stacks }) => Ok(outputs(state, stacks)),
        Ok(Repeated::ChangesForm { rows }) => the_loop.peel(walk, builder, &rows),
        Err(error) => the_loop.skip(walk, builder, error),
    }
}

fn outputs(state: Vec<Item>, stacks: Vec<Tensor>) -> Outcome {
    Outcome::Results(state.into_iter().chain(stacks.into_iter().map(Item::from)).collect())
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
        let arguments = counters.map(Item::from).chain(state).collect();
        let mut results = walk.apply(builder, self.body, arguments)?;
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

    /// Lowers the body up to `trips` times in a row, and returns the loop's outputs. It gives up, with `None`, where the
    /// model's inputs decide whether the loop stops early.
    fn unroll(&self, walk: &mut Walk<'m>, builder: &mut Builder<'_>, trips: i64) -> Result<Option<Vec<Item>>> {
        let (mut state, mut stacks) = (self.initial.clone(), Vec::<Vec<Tensor>>::new());
        for count in 0..trips {
            let number = builder.scalar(DType::I64, count)?;
            let BodyOutputs { proceeds, state: next, rows } = self.iterate(walk, builder, &number, state)?;
            stacks.resize(rows.len(), Vec::new());
            stacks.iter_mut().zip(rows).for_each(|(stack, row)| stack.push(row.insert_axis(0)));
            state = next;
            match proceeds.fixed() {
                Some(0) => break,
                None if count + 1 < trips => return Ok(None),
                _ => {}
            }
        }
        stacks.iter().try_for_each(|stack| builder.concat(stack, 0).map(|whole| state.push(whole.into())))?;
        Ok(Some(state))
    }

    /// A size that is 1 if there is a first iteration, and otherwise 0.
    fn runs(&self) -> Dim {
        Dim::ZERO.less_than(&self.trips).at_most(&self.proceeds)
    }

    /// Lowers a loop whose body is invalid, as `error` says, for runs that never enter it. An enclosing loop is first
    /// lowered for its initial state, in which a sequence that this body reads may still be empty.
    fn skip(&self, walk: &Walk<'m>, builder: &mut Builder<'_>, error: Error) -> Result<Outcome> {
        let may_skip = self.runs().fixed().map_or(walk.loops > 0, |runs| runs == 0);
        if !may_skip || error.kind() != ErrorKind::InvalidModel || self.node.output.len() > self.initial.len() {
            return Err(error);
        }
        builder.set_name(self.node.label());
        builder.assume(&self.runs(), &format!("its body cannot run: {error}"))?;
        Ok(Outcome::Results(self.initial.clone()))
    }

    /// Lowers a loop whose first iteration changes the form of its state, and gives rows like `rows`. Its outputs then
    /// have other ranks if it never runs.
    fn peel(&self, walk: &mut Walk<'m>, builder: &mut Builder<'_>, rows: &[Tensor]) -> Result<Outcome> {
        let arm = |walk: &mut Walk<'m>, builder: &mut Builder<'_>, runs: bool| {
            if runs {
                return self.run_at_least_once(walk, builder);
            }
            let no_rows = |row: &Tensor| {
                let sizes = row.shape().iter().map(|size| Dim::of(size.fixed().unwrap_or(0)));
                builder.full(row.dtype(), 0, &[Dim::ZERO].into_iter().chain(sizes).collect::<Vec<_>>())
            };
            Ok(outputs(self.initial.clone(), rows.iter().map(no_rows).collect::<Result<_>>()?))
        };
        let runs = self.runs();
        match fork_on_rank(walk, builder, self.node, &runs, &arm)? {
            Fork::Joined(outcome) => Ok(outcome),
            Fork::Impossible { taken: true, error } => Err(error),
            Fork::Impossible { error, .. } | Fork::Differ(error) => {
                let message = format!("it must run at least once, since that changes the rank of its state: {error}");
                builder.assume(&(runs - 1), &message)?;
                self.run_at_least_once(walk, builder)
            }
        }
    }

    /// Lowers the first iteration, and then a loop of the others.
    fn run_at_least_once(&self, walk: &mut Walk<'m>, builder: &mut Builder<'_>) -> Result<Outcome> {
        let zero = builder.scalar(DType::I64, 0)?;
        let first = self.iterate(walk, builder, &zero, self.initial.clone())?;
        builder.set_name(self.node.label());
        let others = repeat(
            walk,
            builder,
            &first.state,
            [&(&self.trips - 1), &first.proceeds],
            &|walk, builder, number, state| {
                let number = builder.eval(number + 1)?;
                self.iterate(walk, builder, &number, state)
            },
        );
        let Repeated::Done { state, stacks } = others? else {
            let or = "or a sequence in it whose length changes holds tensors of several ranks or types";
            bail!(Unsupported, "the rank or the kind of its state changes in more than its first iteration, {or}")
        };
        let stack = |(row, others): (&Tensor, &Tensor)| {
            let (count, sizes) = others.shape().split_first().expect("a stack has an axis");
            ensure!(
                sizes.len() == row.rank(),
                InvalidModel,
                "it stacks tensors of rank {} and {}",
                row.rank(),
                sizes.len()
            );
            for (a, b) in row.shape().iter().zip(sizes) {
                let message = "it stacks tensors whose sizes along one axis are {} and {}";
                builder.require_zero(&(count.at_most(&Dim::ONE) * (a - b)), message, &[a.clone(), b.clone()])?;
            }
            let others = builder.reshape(others, &[std::slice::from_ref(count), row.shape()].concat())?;
            builder.concat(&[row.insert_axis(0), others], 0)
        };
        Ok(outputs(state, first.rows.iter().zip(&stacks).map(stack).collect::<Result<_>>()?))
    }
}
