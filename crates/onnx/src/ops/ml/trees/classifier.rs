//! `TreeEnsembleClassifier`: the labels and the scores that follow from the sums of the trees' votes.

use tenstow_compiler::{Arithmetic, Tensor};
use tenstow_core::primitive::Reduction;
use tenstow_core::{DType, Result, bail};
use tenstow_ir::dim::Dim;

use super::forest::{Forest, Vote};
use super::{lists, scores, with_base};
use crate::lower::node::Node;
use crate::ops::ml::attributes::floats;
use crate::ops::ml::scores::{Labels, Transform, best};

/// The sums of a forest's votes.
struct Tally {
    sums: Tensor,
    /// Whether a row has any vote for a class, which is not the same as a sum other than zero. It broadcasts to the sums.
    has_votes: Tensor,
    /// How many of the classes any leaf votes for.
    named: usize,
    /// Whether no weight is negative, so that the sums are taken for probabilities.
    are_shares: bool,
}

/// For each class, whether some tree has a vote for it in every leaf.
fn always_voted(forest: &Forest, classes: usize) -> Vec<bool> {
    let (votes, mut always) = (forest.votes_by_node(), vec![false; classes]);
    // For each class, the last leaf of the present tree up to which all have voted for it.
    let mut reached = vec![None; classes];
    let ends = forest.roots.iter().skip(1).copied().chain([forest.nodes.len()]);
    for (&root, end) in forest.roots.iter().zip(ends) {
        let mut last = None;
        for leaf in (root..end).filter(|&node| forest.nodes[node].is_none()) {
            for vote in votes[leaf] {
                if last.is_none() || reached[vote.column] == last {
                    reached[vote.column] = Some(leaf);
                }
            }
            last = Some(leaf);
        }
        last.iter().flat_map(|&leaf| votes[leaf]).for_each(|vote| always[vote.column] |= reached[vote.column] == last);
    }
    always
}

fn tally(node: &mut Node<'_, '_>, classes: usize) -> Result<Tally> {
    let mut forest = lists::by_ids(node, "class", classes)?;
    let (always, mut ever) = (always_voted(&forest, classes), vec![false; classes]);
    forest.votes.iter().for_each(|vote| ever[vote.column] = true);
    let (named, are_shares) =
        (ever.iter().filter(|&&ever| ever).count(), forest.votes.iter().all(|vote| vote.weight >= 0.0));
    let (sums, has_votes) = if always == ever {
        let flags =
            node.graph.literal(DType::Bool, &[1, classes], always.into_iter().map(|flag| i64::from(flag).into()))?;
        (scores(node, &forest, Reduction::Sum, classes)?, flags)
    } else if forest.votes.iter().all(|vote| vote.weight > 0.0) {
        let sums = scores(node, &forest, Reduction::Sum, classes)?;
        (sums.clone(), node.graph.eval(sums.above(0.0))?)
    } else {
        // Further scores count the votes.
        let counted = |&vote: &Vote| [vote, Vote { column: classes + vote.column, weight: 1.0, ..vote }];
        forest.votes = forest.votes.iter().flat_map(counted).collect();
        let both = scores(node, &forest, Reduction::Sum, 2 * classes)?;
        let [sums, counts] = [0, classes].map(|start| both.narrow(1, &start.into(), &classes.into()));
        (sums, node.graph.eval(counts.above(0.0))?)
    };
    Ok(Tally { sums, has_votes, named, are_shares })
}

pub(in crate::ops::ml) fn classify(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    let (labels, transform) = (Labels::of(node)?, Transform::of(node)?);
    let tally = tally(node, labels.len())?;
    if labels.len() == 2 {
        return decide(node, &labels, transform, tally);
    }
    let scores = with_base(node, tally.sums, labels.len())?;
    let flags = node.graph.values(&tally.has_votes)?;
    let all_compete = flags.is_some_and(|flags| flags.iter().all(|flag| flag.as_i128() == 1))
        || !floats(node, "base_values")?.is_empty();
    let competing = if all_compete {
        scores.clone()
    } else {
        node.graph.eval(tally.has_votes.choose(&scores, f64::NEG_INFINITY))?
    };
    let (classes, scores) = (best(node.graph, &competing)?, node.graph.cast(&scores, DType::F32)?);
    Ok(vec![labels.pick(node, classes)?, transform.apply(node.graph, &scores)?])
}

/// Decides between two classes. Converters mostly have all leaves vote for the first, and mean the score of the second.
fn decide(node: &mut Node<'_, '_>, labels: &Labels, transform: Transform, tally: Tally) -> Result<Vec<Tensor>> {
    let columns = |both: &Tensor| [0, 1].map(|column| both.narrow(1, &Dim::of(column), &Dim::ONE));
    let ([first, second], [has_first, has_second]) = (columns(&tally.sums), columns(&tally.has_votes));
    let base = floats(node, "base_values")?;
    let (first, second) = match base[..] {
        [] => (first.formula(), second.formula()),
        [only] => (first + only, second.formula()),
        [own, other] => (has_second.choose(-(&first + other), &first + own), has_second.choose(&first, second) + other),
        _ => bail!(InvalidModel, "it has {} base_values for 2 classes", base.len()),
    };
    let (first, second) =
        (node.graph.eval(has_first.choose(first, 0.0))?, node.graph.eval(has_second.choose(second, 0.0))?);
    let is_share = tally.named == 1 && tally.are_shares;
    let wins = has_second.choose(&second, &first).above(if is_share { 0.5 } else { 0.0 });
    let wins = node.graph.eval(wins.to(DType::I64))?.remove_axis(1);
    // Where both classes have votes, ONNX Runtime gives 0 or 1, whatever the integer labels are.
    let chosen = if tally.named == 1 || labels.are_strings() { labels.pick(node, wins)? } else { wins };

    let both = node.graph.concat(&[first.clone(), second], 1).and_then(|both| node.graph.cast(&both, DType::F32))?;
    let mut scores = transform.apply(node.graph, &both)?;
    if base.len() < 2 {
        let spread = transform.apply_to_second(node.graph, &first, if is_share { 1.0 } else { 0.0 })?;
        scores = node.graph.select(&has_second, &scores, &spread)?;
    }
    Ok(vec![chosen, scores])
}
