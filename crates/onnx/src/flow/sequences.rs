//! Sequences and optional values. They exist only while a model is compiled, as the tensors that they hold.

use tenstow_compiler::{Builder, Tensor};
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use crate::call::Call;
use crate::ops::{Lowering, Operator};
use crate::sizes::{SizeTable, Value};
use crate::walk::Item;

/// A tensor that is cut into more parts than this stays whole.
const LONGEST_LIST: i64 = 1024;

const INSIDE: &str = "Sequences and optional values cannot be a model's inputs or outputs";

const fn items(name: &'static str, since: i64, lower: fn(&mut Call<'_, '_>, &[Item]) -> Result<Item>) -> Operator {
    Operator::new(name, Lowering::Items(lower)).since(since).limits(INSIDE)
}

pub(crate) const OPERATORS: &[Operator] = &[
    items("ConcatFromSequence", 11, concat),
    items("Optional", 15, |_, items| Ok(items.first().cloned().unwrap_or(Item::Nothing))),
    items("OptionalGetElement", 15, element),
    items("OptionalHasElement", 15, |call, items| {
        let is_empty = matches!(items.first(), None | Some(Item::Nothing));
        Ok(call.graph.scalar(DType::Bool, i64::from(!is_empty))?.into())
    }),
    items("SequenceAt", 11, at),
    items("SequenceConstruct", 11, |call, items| list((0..items.len()).map(|index| call.value(index)))),
    items("SequenceEmpty", 11, |_, _| list([])),
    items("SequenceErase", 11, erase),
    items("SequenceInsert", 11, insert),
    items("SequenceLength", 11, |call, items| {
        call.sizes.value(call.graph, vec![sequence(items)?.len()?], &[], DType::I64).map(Item::Value)
    }),
    items("SplitToSequence", 11, split),
];

#[derive(Clone)]
pub(crate) enum Sequence {
    List(Vec<Value>),
    /// The parts of a tensor, whose number may differ from run to run.
    Cut(Cut),
    /// Inside a loop: whatever earlier iterations have added, and then these.
    Growing(Vec<Value>),
}

#[derive(Clone)]
pub(crate) struct Cut {
    whole: Tensor,
    axis: usize,
    /// The size of each part but the last, or `None` for single slices that lose the axis.
    size: Option<Dim>,
}

impl Cut {
    fn len(&self) -> Dim {
        let whole = &self.whole.shape()[self.axis];
        self.size.as_ref().map_or(whole.clone(), |size| (whole + size - 1).floor_div(size))
    }

    fn part(&self, index: &Dim) -> Tensor {
        let Some(size) = &self.size else {
            return self.whole.narrow(self.axis, index, &Dim::ONE).remove_axis(self.axis);
        };
        let start = index * size;
        self.whole.narrow(self.axis, &start, &(&self.whole.shape()[self.axis] - &start).at_most(size))
    }
}

impl Sequence {
    /// The slices of `whole` along its first axis.
    pub fn rows(whole: Tensor) -> Self {
        Self::Cut(Cut { whole, axis: 0, size: None })
    }

    /// All of its tensors, along a new first axis.
    pub fn stacked(&self, sizes: &SizeTable, builder: &mut Builder<'_>) -> Result<Tensor> {
        match self {
            Self::Cut(Cut { whole, axis, size: None }) => Ok(whole.move_axis(*axis, 0)),
            Self::Cut(cut @ Cut { whole, axis, size: Some(size) }) => {
                builder.require_equal(
                    &whole.shape()[*axis],
                    &(cut.len() * size),
                    "{} elements are not {} in equal parts",
                )?;
                Ok(whole.split_axis(*axis, &cut.len(), size).move_axis(*axis, 0))
            }
            _ => {
                let rows: Vec<_> = self.tensors(sizes, builder)?.iter().map(|row| row.insert_axis(0)).collect();
                builder.concat(&rows, 0)
            }
        }
    }

    fn len(&self) -> Result<Dim> {
        if let Self::Cut(cut) = self { Ok(cut.len()) } else { Ok(self.values()?.len().into()) }
    }

    fn values(&self) -> Result<&[Value]> {
        let Self::List(values) = self else { bail!(Unsupported, "it needs a sequence of a fixed length") };
        Ok(values)
    }

    /// Its tensors, of which there is at least one.
    fn tensors(&self, sizes: &SizeTable, builder: &mut Builder<'_>) -> Result<Vec<Tensor>> {
        ensure!(!self.values()?.is_empty(), Unsupported, "its sequence is empty");
        self.values()?.iter().map(|value| sizes.tensor(builder, value)).collect()
    }
}

fn list(values: impl IntoIterator<Item = Result<Value>>) -> Result<Item> {
    Ok(Item::Sequence(Sequence::List(values.into_iter().collect::<Result<_>>()?)))
}

fn sequence(items: &[Item]) -> Result<&Sequence> {
    let Some(Item::Sequence(sequence)) = items.first() else {
        bail!(InvalidModel, "its first input must be a sequence")
    };
    Ok(sequence)
}

fn element(_: &mut Call<'_, '_>, items: &[Item]) -> Result<Item> {
    ensure!(!matches!(items.first(), None | Some(Item::Nothing)), InvalidModel, "its input is empty");
    Ok(items[0].clone())
}

/// Input `index` as a position among `len`, from the start. `spare` is 1 if it may be the end.
fn position(call: &mut Call<'_, '_>, index: usize, len: &Dim, spare: i64) -> Result<Dim> {
    let [given] = &call.dims(index)?[..] else { bail!(InvalidModel, "its position must be a single integer") };
    let position = given + given.less_than(&Dim::ZERO) * len;
    let outside = position.less_than(&Dim::ZERO) + (len + spare - 1).less_than(&position);
    call.graph.require_zero(&outside, "there is no position {} in a sequence of {}", &[given.clone(), len.clone()])?;
    Ok(position)
}

fn fixed_position(call: &mut Call<'_, '_>, index: usize, len: usize, spare: i64) -> Result<usize> {
    let position =
        if call.has_input(index) { position(call, index, &len.into(), spare)? } else { Dim::from(len) + spare - 1 };
    let Some(position) = position.fixed() else { bail!(Unsupported, "its position must be a constant") };
    ensure!(position >= 0, InvalidModel, "its sequence is empty");
    Ok(position as usize)
}

fn at(call: &mut Call<'_, '_>, items: &[Item]) -> Result<Item> {
    let sequence = sequence(items)?;
    let position = position(call, 1, &sequence.len()?, 0)?;
    Ok(match (sequence, position.fixed()) {
        (Sequence::Cut(cut), _) => cut.part(&position).into(),
        (_, Some(position)) => Item::Value(sequence.values()?[position as usize].clone()),
        _ => sequence.stacked(call.sizes, call.graph)?.narrow(0, &position, &Dim::ONE).remove_axis(0).into(),
    })
}

fn insert(call: &mut Call<'_, '_>, items: &[Item]) -> Result<Item> {
    if let (Sequence::Growing(added), false) = (sequence(items)?, call.has_input(2)) {
        return Ok(Item::Sequence(Sequence::Growing([&added[..], &[call.value(1)?]].concat())));
    }
    let mut values = sequence(items)?.values()?.to_vec();
    values.insert(fixed_position(call, 2, values.len(), 1)?, call.value(1)?);
    Ok(Item::Sequence(Sequence::List(values)))
}

fn erase(call: &mut Call<'_, '_>, items: &[Item]) -> Result<Item> {
    let mut values = sequence(items)?.values()?.to_vec();
    values.remove(fixed_position(call, 1, values.len(), 0)?);
    Ok(Item::Sequence(Sequence::List(values)))
}

fn split(call: &mut Call<'_, '_>, _: &[Item]) -> Result<Item> {
    let whole = call.input(0)?;
    let axis = call.axis(0, whole.rank())?;
    let size = match call.has_input(1).then(|| call.bounds(1)).transpose()? {
        None => (call.int("keepdims", 1) != 0).then_some(Dim::ONE),
        Some(sizes) if call.value(1)?.shape().is_empty() => {
            call.graph.require_at_least(&sizes[0], &Dim::ONE, "its parts have size {}, which is less than {}")?;
            Some(sizes[0].clone())
        }
        Some(sizes) => return list(call.graph.split(&whole, axis, &sizes)?.into_iter().map(Value::Tensor).map(Ok)),
    };
    let cut = Cut { whole, axis, size };
    match cut.len().fixed() {
        Some(len @ ..=LONGEST_LIST) => list((0..len).map(|index| Ok(Value::Tensor(cut.part(&Dim::of(index)))))),
        _ => Ok(Item::Sequence(Sequence::Cut(cut))),
    }
}

fn concat(call: &mut Call<'_, '_>, items: &[Item]) -> Result<Item> {
    let (sequence, stacks) = (sequence(items)?, call.flag("new_axis"));
    if let (Sequence::List(_), false) = (sequence, stacks) {
        let parts = sequence.tensors(call.sizes, call.graph)?;
        return Ok(call.graph.concat(&parts, call.axis(0, parts[0].rank())?)?.into());
    }
    if let Sequence::Cut(Cut { whole, axis, size: Some(_) }) = sequence
        && !stacks
        && call.axis(0, whole.rank())? == *axis
    {
        return Ok(whole.clone().into());
    }
    let stacked = sequence.stacked(call.sizes, call.graph)?;
    let axis = call.axis(0, stacked.rank() - usize::from(!stacks))?;
    let stacked = stacked.move_axis(0, axis);
    if stacks {
        return Ok(stacked.into());
    }
    let mut shape = stacked.shape().to_vec();
    shape[axis] = shape.remove(axis) * &shape[axis];
    Ok(call.graph.reshape(&stacked, &shape)?.into())
}
