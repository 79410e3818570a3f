//! Ensembles of decision trees, and the writing of their [tables](TreeTables).

use std::sync::Arc;

use tenstow_core::primitive::{Reduction, Routine, TreeTables};
use tenstow_core::{DType, Result, ensure};
use tenstow_ir::dim::Dim;

use super::{Arithmetic, Builder};
use crate::graph::Tensor;

/// Once its tables have this many words, a launch gets no more trees. So a memory limit can stream a large ensemble.
const PART_WORDS: usize = 1 << 20;

/// A leaf, or a branch with all that follows it. It may have any number of parents within its tree.
#[derive(Clone, Copy)]
pub struct Subtree {
    feature: u32,
    /// The row of the first child, which a leaf lacks.
    children: Option<u32>,
    /// The bits of the bounds.
    bounds: [u64; 2],
    depth: u32,
}

/// The tables of the trees of one launch.
#[derive(Default)]
struct Part {
    roots: Vec<u32>,
    nodes: Vec<u32>,
    votes: Vec<u32>,
}

/// Decision trees that are written one after another, each from its leaves up.
pub struct Ensemble {
    dtype: DType,
    op: Reduction,
    width: usize,
    /// One more than the highest feature that is tested.
    features: usize,
    finished: Vec<Part>,
    part: Part,
}

impl Ensemble {
    /// An ensemble with no trees, whose leaves have weights for `width` scores. `dtype` is `float32` or `float64`, and `op`,
    /// which combines the weights, is `Sum`, `Min` or `Max`.
    pub fn new(dtype: DType, op: Reduction, width: usize) -> Result<Self> {
        ensure!((1..1 << 31).contains(&width), InvalidModel, "it cannot have {width} targets");
        Ok(Self { dtype, op, width, features: 1, finished: Vec::new(), part: Part::default() })
    }

    /// The weight that changes no score.
    fn neutral(&self) -> f64 {
        if self.op == Reduction::Sum { 0.0 } else { f64::NAN }
    }

    fn bits(&self, value: f64) -> u64 {
        if self.dtype == DType::F32 { (value as f32).to_bits().into() } else { value.to_bits() }
    }

    fn words(&self, bits: u64) -> impl Iterator<Item = u32> + use<> {
        [bits as u32, (bits >> 32) as u32].into_iter().take(self.dtype.size() / size_of::<u32>())
    }

    /// A leaf with the given weights, each for a column below the width.
    pub fn leaf(&mut self, votes: impl Iterator<Item = (usize, f64)>) -> Subtree {
        let (neutral, row_words) = (self.neutral(), TreeTables::row_words(self.dtype)[2]);
        let lower = if self.width == 1 {
            self.bits(votes.fold(neutral, |score, (_, weight)| match self.op {
                Reduction::Min => score.min(weight),
                Reduction::Max => score.max(weight),
                _ => score + weight,
            }))
        } else {
            let start = self.part.votes.len();
            votes.filter(|&(_, weight)| weight != neutral).for_each(|(column, weight)| self.push_vote(column, weight));
            if self.part.votes.len() == start {
                self.push_vote(0, neutral);
            }
            let last = self.part.votes.len() - row_words;
            self.part.votes[last] |= TreeTables::LAST_VOTE;
            (start / row_words) as u64
        };
        Subtree { feature: 0, children: None, bounds: [lower, self.bits(f64::NAN)], depth: 0 }
    }

    fn push_vote(&mut self, column: usize, weight: f64) {
        let words = self.words(self.bits(weight));
        self.part.votes.extend([column as u32].into_iter().chain(words));
    }

    /// A branch to `inside` if the feature lies within `bounds`, and to `outside` if it does not or is NaN. The bounds are
    /// numbers of the ensemble's type.
    pub fn branch(&mut self, feature: u32, bounds: [f64; 2], inside: Subtree, outside: Subtree) -> Subtree {
        self.features = self.features.max(feature as usize + 1);
        let children = Some(self.push_node(outside));
        self.push_node(inside);
        Subtree {
            feature,
            children,
            bounds: bounds.map(|bound| self.bits(bound)),
            depth: 1 + inside.depth.max(outside.depth),
        }
    }

    fn push_node(&mut self, node: Subtree) -> u32 {
        let row = (self.part.nodes.len() / TreeTables::row_words(self.dtype)[1]) as u32;
        let [lower, upper] = node.bounds.map(|bits| self.words(bits));
        self.part.nodes.extend([node.feature, node.children.unwrap_or(row)].into_iter().chain(lower).chain(upper));
        row
    }

    /// Ends a tree. None of its subtrees may be used again.
    pub fn add_tree(&mut self, root: Subtree) -> Result<()> {
        let row = self.push_node(root);
        self.part.roots.extend([row, root.depth]);
        let words = self.part.nodes.len() + self.part.votes.len();
        ensure!(words < 1 << 32, TooLarge, "one of its trees would take over 16 GiB");
        if words >= PART_WORDS {
            self.finished.push(std::mem::take(&mut self.part));
        }
        Ok(())
    }
}

impl Builder<'_> {
    /// The scores `[N, W]` that the trees give to the rows of the matrix `features`. One that gets no weight is 0.
    pub fn tree_scores(&mut self, features: &Tensor, ensemble: Ensemble) -> Result<Tensor> {
        let (dtype, op, shape) = (ensemble.dtype, ensemble.op, [features.shape()[0].clone(), ensemble.width.into()]);
        let message = "its input has {} features, but its trees need {}";
        self.require_at_least(&features.shape()[1], &Dim::from(ensemble.features), message)?;
        let features = self.cast(features, dtype).and_then(|features| self.with_adjacent_rows(&features))?;
        let mut scores = self.full(dtype, ensemble.neutral(), &shape)?;
        for part in ensemble.finished.into_iter().chain([ensemble.part]).filter(|part| !part.roots.is_empty()) {
            let mut inputs = vec![features.clone(), scores];
            for (words, row) in [part.roots, part.nodes, part.votes].into_iter().zip(TreeTables::row_words(dtype)) {
                let bytes = bytemuck::cast_slice::<u32, u8>(&words).to_vec();
                inputs.push(self.constant(DType::U32, &[words.len() / row, row], Arc::new(bytes))?);
            }
            scores = self.on_host(Routine::Trees(op), inputs, dtype, &shape)?;
        }
        if op == Reduction::Sum { Ok(scores) } else { self.eval(scores.equals(&scores).choose(&scores, 0.0)) }
    }
}
