//! The operators that look categories up. Strings are integers here: their positions in the model's table.

use tenstow_compiler::{Arithmetic, Builder, Tensor};
use tenstow_core::{DType, Result, Scalar, ensure};
use tenstow_ir::dim::Dim;

use super::attributes::List;
use crate::file::strings::DEFAULT_STRING;
use crate::lower::item::Item;
use crate::lower::node::Node;

/// Integers index a table if that has no more entries than this for each key. Other keys are searched for.
const ENTRIES_PER_KEY: i128 = 16;

/// The value that `entries` pair with each element of `x`, or else `default`. Of equal keys the first counts, and NaN is
/// equal to NaN.
fn look_up(
    graph: &mut Builder<'_>,
    x: &Tensor,
    mut entries: Vec<(Scalar, Scalar)>,
    (dtype, default): (DType, Scalar),
) -> Result<Tensor> {
    let for_nan = entries.iter().find(|(key, _)| key.as_f64().is_nan()).map(|&(_, value)| value);
    entries.retain(|(key, _)| !key.as_f64().is_nan());
    // Adding zero gives both zeros one sign.
    let order =
        |a: &Scalar, b: &Scalar| (a.as_f64() + 0.0).total_cmp(&(b.as_f64() + 0.0)).then(a.as_i128().cmp(&b.as_i128()));
    entries.sort_by(|(a, _), (b, _)| order(a, b));
    entries.dedup_by(|(a, _), (b, _)| order(a, b).is_eq());
    let found = match (entries.first(), entries.last()) {
        (Some(&(first, _)), Some(&(last, _))) => {
            let (start, count) = (first.as_i128(), entries.len());
            if !x.dtype().is_float() && last.as_i128() - start < ENTRIES_PER_KEY * count as i128 {
                let mut table = vec![default; (last.as_i128() - start) as usize + 2];
                entries.iter().for_each(|&(key, value)| table[(key.as_i128() - start) as usize + 1] = value);
                let rows = graph.eval(x.within(first, last).choose(x.to(DType::I64) - first + 1, 0))?;
                graph.literal(dtype, &[table.len()], table).and_then(|table| graph.gather(&table, &rows, 0))?
            } else {
                let keys = graph.literal(x.dtype(), &[count], entries.iter().map(|&(key, _)| key))?;
                let rows = search(graph, x, &keys, count)?;
                let rows = graph
                    .gather(&keys, &rows, 0)
                    .and_then(|keys| graph.eval(keys.equals(x).choose(rows, count as i64)))?;
                let values =
                    graph.literal(dtype, &[count + 1], entries.iter().map(|&(_, value)| value).chain([default]))?;
                graph.gather(&values, &rows, 0)?
            }
        }
        _ => graph.full(dtype, default, x.shape())?,
    };
    match for_nan {
        Some(value) => graph.eval(x.equals(x).choose(found, value)),
        None => Ok(found),
    }
}

/// By bisection, the only position at which the `count` ascending `keys` can hold each element of `x`.
fn search(graph: &mut Builder<'_>, x: &Tensor, keys: &Tensor, mut count: usize) -> Result<Tensor> {
    let mut low = graph.scalar(DType::I64, 0)?;
    while count > 1 {
        let middle = graph.eval(&low + (count / 2) as i64)?;
        low = graph.gather(keys, &middle, 0).and_then(|key| graph.eval(x.below(key).choose(low, middle)))?;
        count -= count / 2;
    }
    Ok(low)
}

fn encode(node: &mut Node<'_, '_>, keys: List, values: List) -> Result<Item> {
    let (x, counts) = (node.input(0)?, (keys.values.len(), values.values.len()));
    ensure!(counts.0 == counts.1, InvalidModel, "it has {} keys, but {} values", counts.0, counts.1);
    ensure!(x.dtype() == keys.dtype, InvalidModel, "its input is {}, but its keys are {}", x.dtype(), keys.dtype);
    let default = match (List::first_of(node, &["default_tensor"])?, values.are_strings) {
        (Some(list), _) => list.values[0],
        (None, true) => {
            let string = node.attribute("default_string").map_or(DEFAULT_STRING, |default| &default.s);
            node.origin.strings.position(string)?.into()
        }
        (None, _) if values.dtype.is_float() => node.float("default_float", -0.0).into(),
        (None, _) => node.int("default_int64", -1).into(),
    };
    look_up(node.graph, &x, keys.values.into_iter().zip(values.values).collect(), (values.dtype, default))
        .map(Item::from)
}

pub(super) fn encode_labels(node: &mut Node<'_, '_>, inputs: &[Item]) -> Result<Item> {
    if let Some(strings) = List::first_of(node, &["classes_strings"])? {
        let integers = List::numbers(DType::I64, (0..strings.values.len() as i64).map(Scalar::from));
        return either_way(node, inputs, strings, integers);
    }
    let keys = List::required(node, &["keys_strings", "keys_int64s", "keys_floats", "keys_tensor"])?;
    let values = List::required(node, &["values_strings", "values_int64s", "values_floats", "values_tensor"])?;
    encode(node, keys, values)
}

pub(super) fn map_categories(node: &mut Node<'_, '_>, inputs: &[Item]) -> Result<Item> {
    let (strings, integers) = (List::required(node, &["cats_strings"])?, List::required(node, &["cats_int64s"])?);
    either_way(node, inputs, strings, integers)
}

/// Maps strings to integers, or integers to strings. Of equal keys the last counts.
fn either_way(node: &mut Node<'_, '_>, inputs: &[Item], mut strings: List, mut integers: List) -> Result<Item> {
    strings.values.reverse();
    integers.values.reverse();
    if matches!(inputs, [Item::Strings(_)]) { encode(node, strings, integers) } else { encode(node, integers, strings) }
}

pub(super) fn one_hot(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let categories = List::required(node, &["cats_strings", "cats_int64s"])?.values;
    let (x, count) = (node.input(0).and_then(|x| node.graph.cast(&x, DType::I64))?, categories.len() as i64);
    let entries = categories.into_iter().enumerate().rev().map(|(column, key)| (key, Scalar::from(column as i64)));
    let mut columns = look_up(node.graph, &x, entries.collect(), (DType::I64, count.into()))?;
    let all = node.graph.iota(&Dim::of(count))?;
    if node.int("zeros", 1) == 0 {
        // Only a gather can refuse data, and it does so under this name.
        node.graph.set_name(format!("{}, given an unknown category", node.proto.label()));
        columns = node.graph.gather(&all, &columns, 0)?;
        node.graph.set_name(node.proto.label());
    }
    node.graph.eval(columns.insert_axis(x.rank()).equals(all).to(DType::F32))
}
