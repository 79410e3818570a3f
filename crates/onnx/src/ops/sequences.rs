//! The operators on sequences and optional values.

use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::bytecode::MAX_READ;
use tenstow_ir::dim::Dim;

use crate::lower::item::Item;
use crate::lower::node::{Node, resolve_axis};
use crate::lower::operator::{Lowering, Operator};
use crate::lower::sequence::{Cut, Sequence};
use crate::lower::shape_values::Value;

const INSIDE: &str = "Sequences and optional values cannot be a model's inputs, and [few](classical-models.md#strings-maps-and-sequences) can be outputs";
const ALIKE: &str = "Where a position or a length depends on the run, the tensors must have one rank";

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
    items("SequenceAt", 11, at).limits(ALIKE),
    items("SequenceConstruct", 11, |node, items| list((0..items.len()).map(|index| node.value(index)))),
    items("SequenceEmpty", 11, |_, _| list([])),
    items("SequenceErase", 11, erase).limits(ALIKE),
    items("SequenceInsert", 11, insert).limits(ALIKE),
    items("SequenceLength", 11, |node, items| {
        node.sizes.value(node.graph, vec![sequence(items)?.len()], &[], DType::I64).map(Item::Value)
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

/// Reads input `index` as a position in `sequence`, counted from the start. `past_end` is 1 if its length is allowed, as
/// for an insertion, and otherwise 0. Without that input, it gives the last allowed position.
fn position(node: &mut Node<'_, '_>, index: usize, sequence: &Sequence, past_end: i64) -> Result<Dim> {
    let len = sequence.len();
    let last = &len + past_end - 1;
    let given = if node.has_input(index) { node.dim(index)? } else { last.clone() };
    if given == last {
        node.graph.require_zero(&last.less_than(&Dim::ZERO), "its sequence is empty", &[])?;
        return Ok(node.graph.simplify(&last));
    }
    let position = &given + given.less_than(&Dim::ZERO) * &len;
    let outside = position.less_than(&Dim::ZERO) + last.less_than(&position);
    node.graph.require_zero(&outside, "there is no position {} in a sequence of {}", &[given, len])?;
    Ok(position)
}

fn at(node: &mut Node<'_, '_>, items: &[Item]) -> Result<Item> {
    ensure!(node.has_input(1), InvalidModel, "it needs a position");
    let position = position(node, 1, sequence(items)?, 0)?;
    sequence(items)?.at(node.sizes, node.graph, &position).map(Item::Value)
}

fn insert(node: &mut Node<'_, '_>, items: &[Item]) -> Result<Item> {
    let (position, piece) = (position(node, 2, sequence(items)?, 1)?, node.value(1)?);
    sequence(items)?.insert(node.sizes, node.graph, &position, piece).map(Item::Sequence)
}

fn erase(node: &mut Node<'_, '_>, items: &[Item]) -> Result<Item> {
    let position = position(node, 1, sequence(items)?, 0)?;
    sequence(items)?.erase(node.sizes, node.graph, &position).map(Item::Sequence)
}

fn split(node: &mut Node<'_, '_>, _: &[Item]) -> Result<Item> {
    let (whole, keeps_axis) = (node.input(0)?, node.int("keepdims", 1) != 0);
    let axis = node.axis(0, whole.rank())?;
    let size = match node.has_input(1).then(|| node.value(1)).transpose()? {
        None => Dim::ONE,
        Some(size) if size.shape().is_empty() => node.bounds(1)?.remove(0),
        Some(_) if node.fixed_len(1).is_some_and(|len| len <= MAX_READ) => {
            let sizes = node.bounds(1)?;
            return list(node.graph.split(&whole, axis, &sizes)?.into_iter().map(Value::Tensor).map(Ok));
        }
        Some(sizes) => {
            let is_valid = sizes.shape().len() == 1 && sizes.dtype().is_integer();
            ensure!(is_valid, InvalidModel, "the sizes of its parts must be a scalar or a vector of integers");
            let sizes = node.input(1)?;
            return Ok(Item::Sequence(Sequence::Cut(Cut::of_sizes(node.graph, whole, axis, &sizes)?)));
        }
    };
    node.graph.require_at_least(&size, &Dim::ONE, "its parts have size {}, which is less than {}")?;
    // The standard ignores `keepdims` beside a size. ONNX Runtime does not, and PyTorch's `unbind` relies on that.
    let keeps_axis = keeps_axis || size.fixed().is_some_and(|size| size > 1);
    if !keeps_axis {
        node.graph.require_equal(&size, &Dim::ONE, "its parts lose their axis, but have size {} and not {}")?;
    }
    let cut = if keeps_axis { Cut::of_size(whole, axis, size) } else { Cut::slices(whole, axis) };
    Ok(Item::Sequence(Sequence::Cut(cut)))
}

fn concat(node: &mut Node<'_, '_>, items: &[Item]) -> Result<Item> {
    let (axis, stacks) = (node.int("axis", 0), node.flag("new_axis"));
    if let Sequence::List(values) = sequence(items)?
        && let Some(first) = values.first()
    {
        let mut parts = Vec::new();
        for value in values {
            let part = node.sizes.tensor(node.graph, value)?;
            ensure!(part.rank() == first.shape().len(), InvalidModel, "the tensors of its sequence differ in rank");
            parts.push(if stacks { part.insert_axis(resolve_axis(axis, part.rank() + 1)?) } else { part });
        }
        return super::concat::join(node, parts).map(Item::from);
    }
    sequence(items)?.concat(node.sizes, node.graph, |rank| resolve_axis(axis, rank), stacks).map(Item::from)
}
