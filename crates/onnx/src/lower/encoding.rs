//! Turns the inputs and outputs that are strings, maps or sequences into tensors of numbers.

use std::collections::HashSet;

use tenstow_compiler::{Builder, Tensor};
use tenstow_core::{Encoding, Result, bail, ensure};
use tenstow_ir::bytecode;

use super::inputs::holds_strings;
use super::item::{Item, Strings};
use super::sequence::Sequence;
use super::walk::Walk;
use crate::file::proto;
use crate::file::strings::StringTable;

/// Marks those of `inputs` that `graph` declares as strings, and returns what a caller needs to encode them.
pub(super) fn strings(graph: &proto::Graph, table: &StringTable, inputs: &mut [(&str, Item)]) -> bytecode::Strings {
    let declared = graph.input.iter().filter(|info| holds_strings(info));
    let (declared, mut names): (HashSet<_>, _) = (declared.map(|info| &info.name[..]).collect(), Vec::new());
    for (name, item) in inputs.iter_mut().filter(|(name, _)| declared.contains(name)) {
        if let Item::Value(positions) = item {
            *item = Item::Strings(Strings { positions: positions.clone(), are_given: true });
            names.push(name.to_string());
        }
    }
    bytecode::Strings { table: table.to_vec(), inputs: names }
}

/// The tensor that the program returns for the output `item`, and what its numbers stand for.
pub(super) fn encode(builder: &mut Builder<'_>, walk: &Walk<'_>, item: &Item) -> Result<(Tensor, Option<Encoding>)> {
    Ok(match item {
        Item::Strings(strings) => {
            ensure!(!strings.are_given, Unsupported, "an input's strings cannot be returned, only the model's own");
            (walk.sizes.tensor(builder, &strings.positions)?, Some(Encoding::Strings))
        }
        Item::Maps(values, keys) => (values.clone(), Some(keys.clone())),
        Item::Sequence(Sequence::List(values)) if !values.is_empty() => {
            let parts = values.iter().map(|value| walk.sizes.tensor(builder, value).map(|part| builder.refresh(&part)));
            let parts = parts.collect::<Result<Vec<_>>>()?;
            let rows = parts[0].shape().split_last().map(|(_, rows)| rows);
            let width = |part: &Tensor| {
                let (last, others) = part.shape().split_last()?;
                Some(last.fixed().filter(|_| Some(others) == rows)? as usize)
            };
            let Some(widths) = parts.iter().map(width).collect() else {
                bail!(
                    Unsupported,
                    "a sequence can be returned only if its tensors differ in no more than a fixed last axis"
                )
            };
            (builder.concat(&parts, parts[0].rank() - 1)?, Some(Encoding::Sequence(widths)))
        }
        Item::Sequence(_) => bail!(Unsupported, "a sequence can be returned only if its length is fixed, and not 0"),
        _ => (walk.tensor(builder, item)?, None),
    })
}
