//! Decision trees as ONNX lists them, and their translation to branches that test an interval.

use std::ops::Range;

use tenstow_compiler::{Ensemble, Subtree};
use tenstow_core::primitive::Reduction;
use tenstow_core::{DType, Result, bail, ensure};

/// What a branch asks of its feature.
#[derive(Clone)]
pub(super) enum Test {
    AtMost(f64),
    Below(f64),
    AtLeast(f64),
    Above(f64),
    Equal(f64),
    Unequal(f64),
    /// Whether it is one of these of the forest's members.
    Member(Range<usize>),
}

pub(super) struct Branch {
    pub feature: u32,
    pub test: Test,
    /// Whether NaN passes the test.
    pub passes_nan: bool,
    /// The nodes that follow if the test is passed, and if it is failed.
    pub children: [usize; 2],
}

/// A leaf's weight for one score.
#[derive(Clone, Copy)]
pub(super) struct Vote {
    pub leaf: usize,
    pub column: usize,
    pub weight: f64,
}

/// Trees whose indices are all in range, but which may yet have cycles.
pub(super) struct Forest {
    pub roots: Vec<usize>,
    /// Each node, with `None` for a leaf.
    pub nodes: Vec<Option<Branch>>,
    /// The votes, in the order of their leaves.
    pub votes: Vec<Vote>,
    pub members: Vec<f64>,
}

#[derive(Clone, Copy)]
enum Visit {
    Never,
    /// The node is on the path from the root.
    Open,
    /// The node has been written for the tree at this position.
    Written(usize, Subtree),
}

impl Forest {
    /// The votes of each node.
    pub fn votes_by_node(&self) -> Vec<&[Vote]> {
        let mut by_node = vec![&[][..]; self.nodes.len()];
        self.votes.chunk_by(|a, b| a.leaf == b.leaf).for_each(|votes| by_node[votes[0].leaf] = votes);
        by_node
    }

    /// Writes the trees for features of type `dtype`. A node with several parents is written once.
    pub fn write(&self, dtype: DType, op: Reduction, width: usize) -> Result<Ensemble> {
        let (mut ensemble, votes) = (Ensemble::new(dtype, op, width)?, self.votes_by_node());
        let (mut visits, mut path) = (vec![Visit::Never; self.nodes.len()], Vec::new());
        for (tree, &root) in self.roots.iter().enumerate() {
            path.push(root);
            while let Some(&node) = path.last() {
                let written = |child: usize| match visits[child] {
                    Visit::Written(owner, subtree) if owner == tree => Some(subtree),
                    _ => None,
                };
                let subtree = match &self.nodes[node] {
                    None => ensemble.leaf(votes[node].iter().map(|vote| (vote.column, vote.weight))),
                    Some(_) if matches!(visits[node], Visit::Written(..)) => {
                        bail!(Unsupported, "its tree {tree} shares a branch with an earlier one")
                    }
                    Some(branch) => match branch.children.map(written) {
                        [Some(passed), Some(failed)] => {
                            Writer { ensemble: &mut ensemble, dtype, feature: branch.feature }
                                .test(self, branch, passed, failed)
                        }
                        [passed, _] => {
                            let child = branch.children[usize::from(passed.is_some())];
                            visits[node] = Visit::Open;
                            ensure!(!matches!(visits[child], Visit::Open), InvalidModel, "its tree {tree} has a cycle");
                            path.push(child);
                            continue;
                        }
                    },
                };
                visits[node] = Visit::Written(tree, subtree);
                path.pop();
                if path.is_empty() {
                    ensemble.add_tree(subtree)?;
                }
            }
        }
        Ok(ensemble)
    }
}

/// Writes the tests of one feature.
struct Writer<'a> {
    ensemble: &'a mut Ensemble,
    dtype: DType,
    feature: u32,
}

impl Writer<'_> {
    /// The least number of the features' type that is above `value`. If there is none, it is NaN, which bounds nothing.
    fn above(&self, value: f64) -> f64 {
        match self.dtype {
            _ if value == f64::INFINITY => f64::NAN,
            DType::F32 => (value as f32).next_up().into(),
            _ => value.next_up(),
        }
    }

    fn within(&mut self, bounds: [f64; 2], inside: Subtree, outside: Subtree) -> Subtree {
        self.ensemble.branch(self.feature, bounds, inside, outside)
    }

    fn test(&mut self, forest: &Forest, branch: &Branch, passed: Subtree, failed: Subtree) -> Subtree {
        const ALL: [f64; 2] = [f64::NEG_INFINITY, f64::INFINITY];
        let [up_to, from] = [|bound| [ALL[0], bound], |bound| [bound, ALL[1]]];
        // The numbers that pass, and those that fail.
        let [passing, failing] = match branch.test {
            Test::AtMost(t) | Test::Below(t) | Test::AtLeast(t) | Test::Above(t) if t.is_nan() => [[t; 2], ALL],
            Test::AtMost(t) => [up_to(t), from(self.above(t))],
            Test::Below(t) => [up_to(-self.above(-t)), from(t)],
            Test::AtLeast(t) => [from(t), up_to(-self.above(-t))],
            Test::Above(t) => [from(self.above(t)), up_to(t)],
            Test::Unequal(t) => return self.within([t; 2], failed, passed),
            Test::Equal(_) | Test::Member(_) => {
                let mut members = match &branch.test {
                    Test::Member(range) => forest.members[range.clone()].to_vec(),
                    &Test::Equal(only) if !only.is_nan() => vec![only],
                    _ => Vec::new(),
                };
                members.sort_by(f64::total_cmp);
                let others = if branch.passes_nan { self.within(ALL, failed, passed) } else { failed };
                return self.among(&members, passed, others);
            }
        };
        if branch.passes_nan { self.within(failing, failed, passed) } else { self.within(passing, passed, failed) }
    }

    /// Searches the ascending `members` by bisection.
    fn among(&mut self, members: &[f64], found: Subtree, others: Subtree) -> Subtree {
        match members.split_at(members.len() / 2) {
            (_, []) => others,
            ([], &[only]) => self.within([only; 2], found, others),
            (lower, upper) => {
                let [inside, outside] = [upper, lower].map(|half| self.among(half, found, others));
                self.within([upper[0], f64::INFINITY], inside, outside)
            }
        }
    }
}
