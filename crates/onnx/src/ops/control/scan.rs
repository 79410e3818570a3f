//! The `Scan` operator, which loops over the slices of its inputs.

use tenstow_compiler::{Arithmetic, Builder, Iteration, Tensor};
use tenstow_core::{Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::subgraph;
use crate::file::proto;
use crate::lower::item::Item;
use crate::lower::node::resolve_axis;
use crate::lower::walk::{Outcome, Walk};

/// The slice of `table` along its first axis that iteration `number` takes.
pub(crate) fn row_at(builder: &mut Builder<'_>, table: &Tensor, number: &Tensor, backwards: bool) -> Result<Tensor> {
    let index = if backwards { builder.eval(-1.0 - number.formula())? } else { number.clone() };
    builder.gather(table, &index, 0)
}

/// The size that the first axes of `tables` share.
fn common_length(builder: &mut Builder<'_>, tables: &[Tensor]) -> Result<Dim> {
    ensure!(!tables.is_empty() && tables.iter().all(|table| table.rank() > 0), InvalidModel, "it has nothing to scan");
    tables.iter().try_fold(tables[0].shape()[0].clone(), |length, table| {
        builder.require_equal(&length, &table.shape()[0], "it scans inputs of lengths {} and {}")
    })
}

pub(super) fn lower<'m>(
    walk: &mut Walk<'m>,
    builder: &mut Builder<'_>,
    node: &'m proto::Node,
    inputs: Vec<Item>,
) -> Result<Outcome> {
    let results = if walk.opset >= 9 {
        walk.tensors(builder, &inputs)
            .and_then(|inputs| scan(walk, builder, node, &inputs, "scan_input_directions", None))
    } else {
        scan_batches(walk, builder, node, &inputs)
    };
    Ok(Outcome::Results(results?.into_iter().map(Item::from).collect()))
}

/// Lowers the `Scan` of opset 8, whose inputs and outputs all have a leading batch axis, as a loop of scans.
fn scan_batches<'m>(
    walk: &mut Walk<'m>,
    builder: &mut Builder<'_>,
    node: &'m proto::Node,
    inputs: &[Item],
) -> Result<Vec<Tensor>> {
    let Some((lengths, inputs)) = inputs.split_first() else { bail!(InvalidModel, "it has nothing to scan") };
    let lengths = (!matches!(lengths, Item::Nothing)).then(|| walk.tensor(builder, lengths)).transpose()?;
    let inputs = walk.tensors(builder, inputs)?;
    let batch = common_length(builder, &[&inputs[..], lengths.as_slice()].concat())?;
    let results = builder.repeat(&[], &batch, &Dim::ONE, |builder, number, _| {
        let sample = inputs.iter().map(|input| row_at(builder, input, number, false)).collect::<Result<Vec<_>>>()?;
        let length = lengths.as_ref().map(|lengths| row_at(builder, lengths, number, false)).transpose()?;
        let rows = scan(walk, builder, node, &sample, "directions", length.as_ref())?;
        Ok(Iteration { state: Vec::new(), rows, proceeds: Dim::ONE })
    });
    Ok(results?.1)
}

/// Builds the loop of one scan. `directions` names the attribute that says which inputs are read backwards. With
/// a `given_length` it takes only so many slices, and pads its stacks with zeros.
fn scan<'m>(
    walk: &mut Walk<'m>,
    builder: &mut Builder<'_>,
    node: &'m proto::Node,
    inputs: &[Tensor],
    directions: &str,
    given_length: Option<&Tensor>,
) -> Result<Vec<Tensor>> {
    let setting = |name: &str, index: usize| {
        node.find(name).and_then(|attribute| attribute.ints.get(index)).copied().unwrap_or(0)
    };
    let (body, scanned) =
        (subgraph(node, "body")?, node.find("num_scan_inputs").map_or(0, |attribute| attribute.i) as usize);
    ensure!(scanned <= inputs.len(), InvalidModel, "it scans more inputs than the {} that it has", inputs.len());
    let (initial, tables) = inputs.split_at(inputs.len() - scanned);
    let leading = |(index, table): (usize, &Tensor)| {
        Ok(table.move_axis(resolve_axis(setting("scan_input_axes", index), table.rank())?, 0))
    };
    let mut tables = tables.iter().enumerate().map(leading).collect::<Result<Vec<_>>>()?;
    let longest = common_length(builder, &tables)?;
    let length = given_length.map_or(Ok(longest.clone()), |length| builder.read_bounded(length, &longest))?;
    let outside = length.less_than(&Dim::ZERO) + longest.less_than(&length);
    builder.require_zero(&outside, "it cannot take {} of {} slices", &[length.clone(), longest.clone()])?;
    let length = length.at_least(&Dim::ZERO);
    tables.iter_mut().for_each(|table| *table = table.narrow(0, &Dim::ZERO, &length));

    let (mut results, stacks) = builder.repeat(initial, &length, &Dim::ONE, |builder, number, state| {
        let mut arguments: Vec<Item> = state.iter().cloned().map(Item::from).collect();
        for (index, table) in tables.iter().enumerate() {
            arguments.push(row_at(builder, table, number, setting(directions, index) != 0)?.into());
        }
        let mut state = walk.apply(builder, body, arguments).and_then(|items| walk.tensors(builder, &items))?;
        ensure!(state.len() >= initial.len(), InvalidModel, "its body gives less state than it takes");
        Ok(Iteration { rows: state.split_off(initial.len()), state, proceeds: Dim::ONE })
    })?;
    for (index, stack) in stacks.iter().enumerate() {
        let backwards = setting("scan_output_directions", index) != 0;
        let stack = if backwards { builder.slice(stack, 0, &(&length - 1), &length, -1)? } else { stack.clone() };
        let (mut margins, zero) = (vec![[Dim::ZERO; 2]; stack.rank()], builder.scalar(stack.dtype(), 0)?);
        margins[0][1] = &longest - &length;
        let stack = builder.pad(&stack, &margins, &zero)?;
        results.push(stack.move_axis(0, resolve_axis(setting("scan_output_axes", index), stack.rank())?));
    }
    Ok(results)
}
