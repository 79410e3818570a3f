//! The `TfIdfVectorizer` operator, which counts n-grams of tokens.

use tenstow_compiler::{Arithmetic, Tensor};
use tenstow_core::primitive::{Binary, Reduction};
use tenstow_core::{DType, Result, Scalar, bail, ensure};
use tenstow_ir::dim::Dim;

use crate::lower::node::Node;
use crate::lower::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] =
    &[one("TfIdfVectorizer", vectorize).since(9).limits("Integer tokens; compares each position with the whole pool")];

const MAX_SKIPPED: i64 = 64;

/// Counts how often each row of `grams` occurs in each row of `tokens`, with its tokens `distance` apart.
fn occurrences(node: &mut Node<'_, '_>, tokens: &Tensor, grams: &Tensor, distance: i64) -> Result<Tensor> {
    let length = &grams.shape()[1];
    let starts = (&tokens.shape()[1] - (length - 1) * distance).at_least(&Dim::ZERO);
    let windows = tokens.windows(1, &starts, &Dim::ONE, length, &Dim::of(distance));
    let equal = node.graph.eval(windows.insert_axis(2).to(DType::I64).equals(grams))?;
    let matches = node.graph.reduce(Reduction::Min, &equal, &[3]).and_then(|all| node.graph.cast(&all, DType::F32))?;
    Ok(node.graph.reduce(Reduction::Sum, &matches, &[1, 3])?.permute([0, 2]))
}

fn vectorize(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let (x, skips) = (node.input(0)?, node.int("max_skip_count", 0));
    ensure!(matches!(x.rank(), 1 | 2), InvalidModel, "its input must have rank 1 or 2, not {}", x.rank());
    ensure!((0..=MAX_SKIPPED).contains(&skips), Unsupported, "it may skip up to {MAX_SKIPPED} tokens, not {skips}");
    let [pool, starts, mut slots] =
        ["pool_int64s", "ngram_counts", "ngram_indexes"].map(|name| node.ints(name).unwrap_or_default());
    let (tokens, width) = (
        if x.rank() == 1 { x.insert_axis(0) } else { x.clone() },
        slots.iter().max().map_or(0, |most| most.saturating_add(1)),
    );
    let mut counts = node.graph.full(DType::F32, 0, &[tokens.shape()[0].clone(), Dim::of(width)])?;
    let ends = starts.iter().skip(1).copied().chain([pool.len() as i64]);
    for ((&start, end), length) in starts.iter().zip(ends).zip(1..) {
        let items = pool.get(start as usize..end as usize).filter(|items| items.len() % length == 0);
        let Some((items, gram_slots)) = items.and_then(|items| Some((items, slots.split_off(..items.len() / length)?)))
        else {
            bail!(InvalidModel, "its pool, ngram_counts and ngram_indexes do not agree");
        };
        if items.is_empty()
            || !(node.int("min_gram_length", 1)..=node.int("max_gram_length", 1)).contains(&(length as i64))
        {
            continue;
        }
        let grams =
            node.graph.literal(DType::I64, &[gram_slots.len(), length], items.iter().map(|&item| item.into()))?;
        let targets =
            node.graph.literal(DType::I64, &[gram_slots.len()], gram_slots.iter().map(|&slot| slot.into()))?;
        for distance in 1..=if length == 1 { 1 } else { skips + 1 } {
            let found = occurrences(node, &tokens, &grams, distance)?;
            let targets = node.graph.broadcast_to(&targets, found.shape())?;
            counts = node.graph.scatter_elements([&counts, &targets, &found], 1, Some(Binary::Add))?;
        }
    }
    let weights = match node.attribute("weights").map(|weights| &weights.floats).filter(|weights| !weights.is_empty()) {
        Some(weights) => {
            node.graph.literal(DType::F32, &[weights.len()], weights.iter().map(|&one| Scalar::Float(one.into())))?
        }
        None => node.graph.scalar(DType::F32, 1)?,
    };
    let result = node.graph.eval(match node.string("mode", "") {
        "TF" => counts.formula(),
        "IDF" => counts.at_most(1) * weights,
        "TFIDF" => counts * weights,
        other => bail!(InvalidModel, "its mode is '{other}'"),
    })?;
    Ok(if x.rank() == 1 { result.remove_axis(0) } else { result })
}
