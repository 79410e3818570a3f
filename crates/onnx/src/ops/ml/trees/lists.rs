//! Reads a [`Forest`] from the parallel lists that a node has as attributes.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;

use tenstow_core::{Result, bail, ensure, error};

use super::forest::{Branch, Forest, Test, Vote};
use crate::lower::node::Node;
use crate::ops::ml::attributes::{floats, integers};

/// The tests that have a threshold, by their names and in the order of their numbers.
type Comparison = (&'static [u8], fn(f64) -> Test);
const COMPARISONS: [Comparison; 6] = [
    (b"BRANCH_LEQ", Test::AtMost),
    (b"BRANCH_LT", Test::Below),
    (b"BRANCH_GTE", Test::AtLeast),
    (b"BRANCH_GT", Test::Above),
    (b"BRANCH_EQ", Test::Equal),
    (b"BRANCH_NEQ", Test::Unequal),
];

fn require_len(name: &str, found: usize, len: usize) -> Result<()> {
    ensure!(found == len, InvalidModel, "its {name} must have {len} elements, not {found}");
    Ok(())
}

fn integers_of<'a>(node: &mut Node<'a, '_>, name: &str, len: usize) -> Result<Cow<'a, [i64]>> {
    integers(node, name).and_then(|list| require_len(name, list.len(), len).map(|()| list))
}

fn floats_of(node: &mut Node<'_, '_>, name: &str, len: usize) -> Result<Vec<f64>> {
    floats(node, name).and_then(|list| require_len(name, list.len(), len).map(|()| list))
}

fn index(value: i64, count: usize, what: &str) -> Result<usize> {
    usize::try_from(value)
        .ok()
        .filter(|&index| index < count)
        .ok_or_else(|| error!(InvalidModel, "it has no {what} {value}"))
}

/// What both forms of the operators list alike for each node.
struct Features<'a> {
    ids: Cow<'a, [i64]>,
    passes_nan: Cow<'a, [i64]>,
}

impl<'a> Features<'a> {
    fn of(node: &mut Node<'a, '_>) -> Result<Self> {
        Ok(Self {
            ids: integers(node, "nodes_featureids")?,
            passes_nan: integers(node, "nodes_missing_value_tracks_true")?,
        })
    }

    fn branch(&self, node: usize, test: Test, children: [usize; 2]) -> Result<Option<Branch>> {
        let feature = index(self.ids[node], u32::MAX as usize, "feature")? as u32;
        Ok(Some(Branch { feature, test, passes_nan: self.passes_nan.get(node) == Some(&1), children }))
    }
}

/// Finds nodes by the ids of their trees and their own.
struct Ids {
    trees: HashMap<i64, Range<usize>>,
    /// Each node's id and position, sorted within its tree.
    nodes: Vec<(i64, usize)>,
}

impl Ids {
    fn find(&self, tree: &Range<usize>, id: i64) -> Option<usize> {
        let nodes = &self.nodes[tree.clone()];
        // Most converters count from zero.
        let counted = nodes.get(id as usize).filter(|node| node.0 == id);
        counted.or_else(|| Some(&nodes[nodes.binary_search_by_key(&id, |node| node.0).ok()?])).map(|node| node.1)
    }
}

/// The trees of a `TreeEnsembleClassifier` or a `TreeEnsembleRegressor`. The names of the votes' lists start with `prefix`.
/// The nodes of each tree follow its root.
pub(super) fn by_ids(node: &mut Node<'_, '_>, prefix: &str, width: usize) -> Result<Forest> {
    let features = Features::of(node)?;
    let count = features.ids.len();
    let mut list = |name: &str| integers_of(node, &format!("nodes_{name}ids"), count);
    let [trees, own, passed, failed] = [list("tree")?, list("node")?, list("truenode")?, list("falsenode")?];
    let thresholds = floats_of(node, "nodes_values", count)?;
    let modes = node.attribute("nodes_modes").map_or(&[][..], |modes| &modes.strings);
    require_len("nodes_modes", modes.len(), count)?;

    let mut ids = Ids { trees: HashMap::new(), nodes: own.iter().copied().zip(0..).collect() };
    let (mut roots, mut nodes) = (Vec::new(), Vec::with_capacity(count));
    for listed in trees.chunk_by(|a, b| a == b) {
        let (tree, range) = (listed[0], nodes.len()..nodes.len() + listed.len());
        ensure!(
            ids.trees.insert(tree, range.clone()).is_none(),
            InvalidModel,
            "the nodes of its tree {tree} are not listed together"
        );
        ids.nodes[range.clone()].sort_unstable();
        if let Some(twins) = ids.nodes[range.clone()].windows(2).find(|pair| pair[0].0 == pair[1].0) {
            bail!(InvalidModel, "its tree {tree} has two nodes {}", twins[0].0);
        }
        roots.push(range.start);
        let child =
            |id: i64| ids.find(&range, id).ok_or_else(|| error!(InvalidModel, "its tree {tree} has no node {id}"));
        for at in range.clone() {
            nodes.push(match COMPARISONS.iter().find(|(name, _)| *name == modes[at]) {
                Some((_, test)) => {
                    features.branch(at, test(thresholds[at]), [child(passed[at])?, child(failed[at])?])?
                }
                None if modes[at] == b"LEAF" => None,
                None => bail!(InvalidModel, "one of its nodes has the mode '{}'", String::from_utf8_lossy(&modes[at])),
            });
        }
    }

    let weights = floats(node, &format!("{prefix}_weights"))?;
    let mut list = |name: &str| integers_of(node, &format!("{prefix}_{name}"), weights.len());
    let [trees, leaves, columns] = [list("treeids")?, list("nodeids")?, list("ids")?];
    let mut votes = Vec::with_capacity(weights.len());
    for listed in trees.chunk_by(|a, b| a == b) {
        let (tree, range) = (listed[0], ids.trees.get(&listed[0]));
        for at in votes.len()..votes.len() + listed.len() {
            let leaf = range.and_then(|range| ids.find(range, leaves[at]));
            let leaf = leaf.ok_or_else(|| error!(InvalidModel, "its tree {tree} has no node {}", leaves[at]))?;
            votes.push(Vote { leaf, column: index(columns[at], width, prefix)?, weight: weights[at] });
        }
    }
    votes.sort_by_key(|vote| vote.leaf);
    Ok(Forest { roots, nodes, votes, members: Vec::new() })
}

/// The trees of a `TreeEnsemble`, whose leaves are listed apart from its branches.
pub(super) fn by_positions(node: &mut Node<'_, '_>, width: usize) -> Result<Forest> {
    let (features, weights) = (Features::of(node)?, floats(node, "leaf_weights")?);
    let (branches, leaves) = (features.ids.len(), weights.len());
    let mut list = |name: &str| integers_of(node, &format!("nodes_{name}"), branches);
    let sides = [(list("truenodeids")?, list("trueleafs")?), (list("falsenodeids")?, list("falseleafs")?)];
    let (modes, thresholds) = (list("modes")?, floats_of(node, "nodes_splits", branches)?);
    let members = floats(node, "membership_values")?;

    let (mut nodes, mut sets, mut next_member) = (Vec::new(), members.split(|member| member.is_nan()), 0);
    for at in 0..branches {
        let [passed, failed] = sides.each_ref().map(|(ids, are_leaves)| match are_leaves[at] {
            0 => index(ids[at], branches, "node"),
            _ => index(ids[at], leaves, "leaf").map(|leaf| branches + leaf),
        });
        let test = match COMPARISONS.get(index(modes[at], COMPARISONS.len() + 1, "mode")?) {
            Some((_, test)) => test(thresholds[at]),
            None => {
                let Some(set) = sets.next() else { bail!(InvalidModel, "its membership_values have too few sets") };
                let start = next_member;
                next_member += set.len() + 1;
                Test::Member(start..start + set.len())
            }
        };
        nodes.push(features.branch(at, test, [passed?, failed?])?);
    }
    nodes.resize_with(branches + leaves, || None);

    let columns = integers_of(node, "leaf_targetids", leaves)?;
    let vote =
        |at: usize| Ok(Vote { leaf: branches + at, column: index(columns[at], width, "target")?, weight: weights[at] });
    let roots =
        integers(node, "tree_roots")?.iter().map(|&root| index(root, branches, "node")).collect::<Result<_>>()?;
    Ok(Forest { roots, nodes, votes: (0..leaves).map(vote).collect::<Result<_>>()?, members })
}
