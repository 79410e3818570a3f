//! The operators on sequences and optional values, which are resolved as the model is compiled.

use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use crate::lower::item::{Cut, Item, Sequence};
use crate::lower::node::Node;
use crate::lower::operator::{Lowering, Operator};
use crate::lower::shape_values::Value;

/// The most parts that `SplitToSequence` lists one by one. A tensor with more stays a [`Cut`].
const MAX_LIST_LEN: i64 = 1024;

const INSIDE: &str = "Sequences and optional values cannot be a model's inputs or outputs";

const fn items(name: &'static str, since: i64, lower: fn(&mut Node<'_, '_>, &[Item]) -> Result<Item>) -> Operator {
    Operator::new(name, Lowering::Items(lower)).since(since).limits(INSIDE)
}

pub(super) const OPERATORS: &[Operator] = &[
    items("ConcatFromSequence", 11, concat),
    items("Optional", 15, |_, items| Ok(items.first().cloned().unwrap_or(Item::Nothing))),
    items("OptionalGetElement", 15, element),
    items("OptionalHasElement", 15, |node, items| {
        let is_empty = matches!(items.first(), None | Some(Item::Nothing));
        Ok(node.graph.scalar(DType::Bool, i64::from(!is_empty))?.into())
    }),
    items("SequenceAt", 11, at),
    items("SequenceConstruct", 11, |node, items| list((0..items.len()).map(|index| node.value(index)))),
    items("SequenceEmpty", 11, |_, _| list([])),
    items("SequenceErase", 11, erase),
    items("SequenceInsert", 11, insert),
    items("SequenceLength", 11, |node, items| {
        node.sizes.value(node.graph, vec![sequence(items)?.len()?], &[], DType::I64).map(Item::Value)
    }),
    items("SplitToSequence", 11, split),
];

fn list(values: impl IntoIterator<Item = Result<Value>>) -> Result<Item> {
    Ok(Item::Sequence(Sequence::List(values.into_iter().collect::<Result<_>>()?)))
}

fn sequence(items: &[Item]) -> Result<&Sequence> {
    let Some(Item::Sequence(sequence)) = items.first() else {
        bail!(InvalidModel, "its first input must be a sequence")
    };
    Ok(sequence)
}

fn element(_: &mut Node<'_, '_>, items: &[Item]) -> Result<Item> {
    ensure!(!matches!(items.first(), None | Some(Item::Nothing)), InvalidModel, "its input is empty");
    Ok(items[0].clone())
}

/// Reads input `index` as a position in a sequence of `len`, counted from the start. `past_end` is 1 if `len` itself is
/// allowed, as for an insertion, and otherwise 0.
fn position(node: &mut Node<'_, '_>, index: usize, len: &Dim, past_end: i64) -> Result<Dim> {
    let [given] = &node.dims(index)?[..] else { bail!(InvalidModel, "its position must be a single integer") };
    let position = given + given.less_than(&Dim::ZERO) * len;
    let outside = position.less_than(&Dim::ZERO) + (len + past_end - 1).less_than(&position);
    node.graph.require_zero(&outside, "there is no position {} in a sequence of {}", &[given.clone(), len.clone()])?;
    Ok(position)
}

/// Reads input `index` as a constant [`position`]. Without that input, it gives the last allowed position.
fn fixed_position(node: &mut Node<'_, '_>, index: usize, len: usize, past_end: i64) -> Result<usize> {
    let position = if node.has_input(index) {
        position(node, index, &len.into(), past_end)?
    } else {
        Dim::from(len) + past_end - 1
    };
    let Some(position) = position.fixed() else { bail!(Unsupported, "its position must be a constant") };
    ensure!(position >= 0, InvalidModel, "its sequence is empty");
    Ok(position as usize)
}

fn at(node: &mut Node<'_, '_>, items: &[Item]) -> Result<Item> {
    let sequence = sequence(items)?;
    let position = position(node, 1, &sequence.len()?, 0)?;
    Ok(match (sequence, position.fixed()) {
        (Sequence::Cut(cut), _) => cut.part(&position).into(),
        (_, Some(position)) => Item::Value(sequence.values()?[position as usize].clone()),
        _ => sequence.stacked(node.sizes, node.graph)?.narrow(0, &position, &Dim::ONE).remove_axis(0).into(),
    })
}

fn insert(node: &mut Node<'_, '_>, items: &[Item]) -> Result<Item> {
    if let (Sequence::Growing(added), false) = (sequence(items)?, node.has_input(2)) {
        return Ok(Item::Sequence(Sequence::Growing([&added[..], &[node.value(1)?]].concat())));
    }
    let mut values = sequence(items)?.values()?.to_vec();
    values.insert(fixed_position(node, 2, values.len(), 1)?, node.value(1)?);
    Ok(Item::Sequence(Sequence::List(values)))
}

fn erase(node: &mut Node<'_, '_>, items: &[Item]) -> Result<Item> {
    let mut values = sequence(items)?.values()?.to_vec();
    values.remove(fixed_position(node, 1, values.len(), 0)?);
    Ok(Item::Sequence(Sequence::List(values)))
}

fn split(node: &mut Node<'_, '_>, _: &[Item]) -> Result<Item> {
    let whole = node.input(0)?;
    let axis = node.axis(0, whole.rank())?;
    let size = match node.has_input(1).then(|| node.bounds(1)).transpose()? {
        None => (node.int("keepdims", 1) != 0).then_some(Dim::ONE),
        Some(sizes) if node.value(1)?.shape().is_empty() => {
            node.graph.require_at_least(&sizes[0], &Dim::ONE, "its parts have size {}, which is less than {}")?;
            Some(sizes[0].clone())
        }
        Some(sizes) => return list(node.graph.split(&whole, axis, &sizes)?.into_iter().map(Value::Tensor).map(Ok)),
    };
    let cut = Cut { whole, axis, size };
    match cut.len().fixed() {
        Some(len @ ..=MAX_LIST_LEN) => list((0..len).map(|index| Ok(Value::Tensor(cut.part(&Dim::of(index)))))),
        _ => Ok(Item::Sequence(Sequence::Cut(cut))),
    }
}

fn concat(node: &mut Node<'_, '_>, items: &[Item]) -> Result<Item> {
    let (sequence, stacks) = (sequence(items)?, node.flag("new_axis"));
    if let (Sequence::List(_), false) = (sequence, stacks) {
        let parts = sequence.tensors(node.sizes, node.graph)?;
        return Ok(node.graph.concat(&parts, node.axis(0, parts[0].rank())?)?.into());
    }
    if let Sequence::Cut(Cut { whole, axis, size: Some(_) }) = sequence
        && !stacks
        && node.axis(0, whole.rank())? == *axis
    {
        return Ok(whole.clone().into());
    }
    let stacked = sequence.stacked(node.sizes, node.graph)?;
    let axis = node.axis(0, stacked.rank() - usize::from(!stacks))?;
    let stacked = stacked.move_axis(0, axis);
    if stacks {
        return Ok(stacked.into());
    }
    let mut shape = stacked.shape().to_vec();
    shape[axis] = shape.remove(axis) * &shape[axis];
    Ok(node.graph.reshape(&stacked, &shape)?.into())
}
