//! The `TfIdfVectorizer` operator, which counts n-grams of tokens.

use tenstow_compiler::{Arithmetic, Tensor};
use tenstow_core::primitive::{Binary, Reduction};
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::selection::row_order;
use crate::lower::node::Node;
use crate::lower::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[one("TfIdfVectorizer", vectorize).since(9).limits("Integer tokens")];

const MAX_SKIPPED: i64 = 64;

/// Up to this many n-grams of one length are each compared with every position, which is quicker than sorting.
const MOST_COMPARED: i64 = 16;

/// The n-grams `[rows, count, length]` of each row of `tokens`, with their tokens up to `farthest` apart.
fn ngrams(node: &mut Node<'_, '_>, tokens: &Tensor, length: &Dim, farthest: i64) -> Result<Tensor> {
    let windows = |distance: i64| {
        let starts = (&tokens.shape()[1] - (length - 1) * distance).at_least(&Dim::ZERO);
        tokens.windows(1, &starts, &Dim::ONE, length, &Dim::of(distance))
    };
    node.graph.concat(&(1..=farthest).map(windows).collect::<Vec<_>>(), 1)
}

/// The occurrences among `found` of the n-grams of `pool`, as `[rows, count]` slots and the numbers to add to those.
fn occurrences(node: &mut Node<'_, '_>, pool: &Tensor, slots: &Tensor, found: &Tensor) -> Result<[Tensor; 2]> {
    if pool.shape()[0].fixed().is_some_and(|size| size > MOST_COMPARED) {
        let [nearest, is_same] = look_up(node, pool, found)?;
        return Ok([node.graph.gather(slots, &nearest, 0)?, node.graph.cast(&is_same, DType::F32)?]);
    }
    let equal = node.graph.eval(found.insert_axis(2).equals(pool))?;
    let matches = node.graph.reduce(Reduction::Min, &equal, &[3]).and_then(|all| node.graph.cast(&all, DType::F32))?;
    let counts = node.graph.reduce(Reduction::Sum, &matches, &[1, 3])?.permute([0, 2]);
    Ok([node.graph.broadcast_to(slots, counts.shape())?, counts])
}

/// For each of the n-grams `found`, a row of `pool`, and whether that is the same n-gram. When the two are sorted together,
/// an n-gram follows the row that it equals.
fn look_up(node: &mut Node<'_, '_>, pool: &Tensor, found: &Tensor) -> Result<[Tensor; 2]> {
    let ([size, length], outer) = (pool.shape(), &found.shape()[..2]) else { unreachable!("a pool is a matrix") };
    let count = Dim::product(outer);
    let rows = node.graph.reshape(found, &[count.clone(), length.clone()])?;
    let both = node.graph.concat(&[pool.clone(), rows], 0)?;
    let order = row_order(node, &both)?;
    let graph = &mut *node.graph;

    let ranks = graph.iota(&both.shape()[0])?;
    let pooled = graph.eval(order.below(size).choose(&ranks, 0))?;
    let latest = graph.cumulative(Reduction::Max, &pooled, 0, false, false)?;
    let nearest = graph.gather(&order, &latest, 0).and_then(|nearest| graph.eval(nearest.at_most(size - 1)))?;
    let nearest = graph.scatter_elements([&ranks, &order, &nearest], 0, None)?.narrow(0, size, &count);
    let nearest = graph.reshape(&nearest, outer)?;
    let equal = graph.gather(pool, &nearest, 0).and_then(|rows| graph.eval(rows.equals(found)))?;
    Ok([nearest, graph.reduce(Reduction::Min, &equal, &[2])?.remove_axis(2)])
}

/// The numbers of the attribute `name` as a constant, which is empty if there is no such attribute.
fn vector(node: &mut Node<'_, '_>, name: &str, dtype: DType) -> Result<Tensor> {
    match node.attribute(name) {
        Some(attribute) => node.origin.vector(node.graph, attribute, dtype),
        None => node.graph.literal(dtype, &[0], []),
    }
}

fn vectorize(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let (x, skips) = (node.input(0)?, node.int("max_skip_count", 0));
    ensure!(matches!(x.rank(), 1 | 2), InvalidModel, "its input must have rank 1 or 2, not {}", x.rank());
    ensure!((0..=MAX_SKIPPED).contains(&skips), Unsupported, "it may skip up to {MAX_SKIPPED} tokens, not {skips}");
    let (pool, slots) = (vector(node, "pool_int64s", DType::I64)?, vector(node, "ngram_indexes", DType::I64)?);
    let [pool_len, slots_len] = [&pool, &slots].map(|vector| vector.shape()[0].fixed().expect("it is a constant"));
    let last_slot = node.attribute("ngram_indexes").and_then(|slots| slots.all_ints().max());
    let width = last_slot.map_or(0, |last| last.saturating_add(1));
    let tokens = node.graph.cast(&if x.rank() == 1 { x.insert_axis(0) } else { x.clone() }, DType::I64)?;
    let mut counts = node.graph.full(DType::F32, 0, &[tokens.shape()[0].clone(), Dim::of(width)])?;
    let (starts, mut used_slots) = (node.ints("ngram_counts").unwrap_or_default(), 0);
    let ends = starts.iter().skip(1).copied().chain([pool_len]);
    for ((&start, end), length) in starts.iter().zip(ends).zip(1..) {
        let items = (0 <= start && start <= end && end <= pool_len).then(|| end - start);
        let Some(items) = items.filter(|items| items % length == 0 && used_slots + items / length <= slots_len) else {
            bail!(InvalidModel, "its pool, ngram_counts and ngram_indexes do not agree");
        };
        let size = Dim::of(items / length);
        let slots = slots.narrow(0, &Dim::of(used_slots), &size);
        used_slots += items / length;
        if items == 0 || !(node.int("min_gram_length", 1)..=node.int("max_gram_length", 1)).contains(&length) {
            continue;
        }
        let grams = pool.narrow(0, &Dim::of(start), &Dim::of(items)).split_axis(0, &size, &Dim::of(length));
        let found = ngrams(node, &tokens, &Dim::of(length), if length == 1 { 1 } else { skips + 1 })?;
        let [targets, numbers] = occurrences(node, &grams, &slots, &found)?;
        counts = node.graph.scatter_elements([&counts, &targets, &numbers], 1, Some(Binary::Add))?;
    }
    let weights = match vector(node, "weights", DType::F32)? {
        none if none.shape()[0].is(0) => node.graph.scalar(DType::F32, 1)?,
        weights => weights,
    };
    let result = node.graph.eval(match node.string("mode", "") {
        "TF" => counts.formula(),
        "IDF" => counts.at_most(1) * weights,
        "TFIDF" => counts * weights,
        other => bail!(InvalidModel, "its mode is '{other}'"),
    })?;
    Ok(if x.rank() == 1 { result.remove_axis(0) } else { result })
}
