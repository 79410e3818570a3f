//! Ensembles of decision trees.
//!
//! Which way a branch goes cannot be predicted, so a step is arithmetic, and several paths take their steps together to
//! hide each other's loads. They are rows in one tree or, where there are few rows, one row in several trees. Either way a
//! score gets its weights in the order of the trees, so it does not depend on the number of rows or of threads.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::{Add, Range};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytemuck::Pod;
use tenstow_core::primitive::{Reduction, TreeTables};
use tenstow_core::{DType, Launch, Layout, Result, ensure};

use super::Batch;
use crate::context::{Context, CpuKernel};
use crate::threads::even_part;

/// The paths that are followed together.
const LANES: usize = 8;
/// Up to this many rows, threads share out the trees instead of the rows.
const FEW_ROWS: usize = 15;
/// The bytes of the rows that go through one tree before the next. Large trees take more, so that they are fetched less often.
const BLOCK_BYTES: Range<usize> = 24 << 10..512 << 10;
const CYCLES_PER_STEP: usize = 3;

pub fn prepare(op: Reduction, launch: Launch<'_>) -> Box<dyn CpuKernel> {
    match launch.output().dtype {
        DType::F32 => Box::new(Trees::<f32, 4, 2>::new(op, launch)),
        _ => Box::new(Trees::<f64, 6, 3>::new(op, launch)),
    }
}

trait Float: Pod + PartialOrd + Add<Output = Self> + Send + Sync {
    /// The float at `index` among those that `words` hold.
    fn read(words: &[Cell<u32>], index: usize) -> Self;

    /// The row of the votes that a leaf's lower bound stands for.
    fn first_vote(self) -> usize;
}

impl Float for f32 {
    #[inline(always)]
    fn read(words: &[Cell<u32>], index: usize) -> Self {
        Self::from_bits(words[index].get())
    }

    #[inline(always)]
    fn first_vote(self) -> usize {
        self.to_bits() as usize
    }
}

impl Float for f64 {
    #[inline(always)]
    fn read(words: &[Cell<u32>], index: usize) -> Self {
        Self::from_bits(u64::from(words[2 * index].get()) | u64::from(words[2 * index + 1].get()) << 32)
    }

    #[inline(always)]
    fn first_vote(self) -> usize {
        self.to_bits() as usize
    }
}

/// `NODE` and `VOTE` are the words in a row of those tables.
struct Trees<F, const NODE: usize, const VOTE: usize> {
    op: Reduction,
    features: Batch<1>,
    initial: Batch<1>,
    /// Where the roots, the nodes and the votes lie.
    tables: [Range<usize>; 3],
    scores: Layout,
    float: PhantomData<F>,
}

/// The operands of a launch. Its methods give `None` if a table points outside another, or outside a row.
struct Operands<'a, F, const NODE: usize, const VOTE: usize> {
    op: Reduction,
    roots: &'a [[Cell<u32>; 2]],
    nodes: &'a [[Cell<u32>; NODE]],
    votes: &'a [[Cell<u32>; VOTE]],
    features: &'a [Cell<F>],
    feature_count: usize,
    row_stride: usize,
    scores: &'a [Cell<F>],
    width: usize,
}

impl<F: Float, const NODE: usize, const VOTE: usize> Operands<'_, F, NODE, VOTE> {
    #[inline(always)]
    fn row(&self, row: usize) -> &[Cell<F>] {
        &self.features[row * self.row_stride..][..self.feature_count]
    }

    /// Follows each row from its node to a leaf, and returns the lower bounds of those.
    #[inline(always)]
    fn descend(&self, rows: [&[Cell<F>]; LANES], mut nodes: [usize; LANES], depth: u32) -> Option<[F; LANES]> {
        let mut before = u64::MAX;
        for _ in 0..depth {
            let mut total = 0u64;
            for (at, row) in nodes.iter_mut().zip(rows) {
                let node = self.nodes.get(*at)?;
                let x = row.get(node[0].get() as usize)?.get();
                let is_within = (F::read(&node[2..], 0) <= x) & (x <= F::read(&node[2..], 1));
                *at = node[1].get().wrapping_add(is_within.into()) as usize;
                total = total.wrapping_add(*at as u64);
            }
            // Children come before their parents, so this holds once all have reached leaves. It ends a cycle too.
            if total >= before {
                break;
            }
            before = total;
        }
        let mut leaves = [F::zeroed(); LANES];
        for (leaf, at) in leaves.iter_mut().zip(nodes) {
            *leaf = F::read(&self.nodes.get(at)?[2..], 0);
        }
        Some(leaves)
    }

    #[inline(always)]
    fn combine(&self, score: &Cell<F>, weight: F) {
        #[allow(clippy::eq_op)]
        let (old, is_unset) = (score.get(), score.get() != score.get());
        score.set(match self.op {
            Reduction::Sum => old + weight,
            Reduction::Min if is_unset || weight < old => weight,
            Reduction::Max if is_unset || weight > old => weight,
            _ => old,
        });
    }

    /// Combines the scores of one row with the votes of a leaf.
    #[inline(always)]
    fn vote(&self, scores: &[Cell<F>], leaf: F) -> Option<()> {
        for vote in self.votes.get(leaf.first_vote()..)? {
            let column = vote[0].get();
            self.combine(scores.get((column & !TreeTables::LAST_VOTE) as usize)?, F::read(&vote[1..], 0));
            if column & TreeTables::LAST_VOTE != 0 {
                return Some(());
            }
        }
        None
    }

    /// Takes `rows` through each tree in turn.
    fn score_block(&self, rows: Range<usize>) -> Option<()> {
        for [root, depth] in self.roots {
            for first in rows.clone().step_by(LANES) {
                let mut lanes = [self.row(first); LANES];
                for (lane, row) in lanes.iter_mut().enumerate() {
                    *row = self.row((first + lane).min(rows.end - 1));
                }
                let leaves = self.descend(lanes, [root.get() as usize; LANES], depth.get())?;
                let scores = &self.scores[first * self.width..rows.end * self.width];
                if self.width == 1 {
                    scores.iter().zip(leaves).for_each(|(score, weight)| self.combine(score, weight));
                } else {
                    for (lane, &leaf) in leaves.iter().enumerate().take(rows.end - first) {
                        self.vote(&scores[lane * self.width..][..self.width], leaf)?;
                    }
                }
            }
        }
        Some(())
    }

    /// Writes to `leaves`, which has a row for each row of features, where those end in the given groups of trees.
    fn find_leaves(&self, groups: Range<usize>, leaves: &[Cell<[F; LANES]>], rows: usize) -> Option<()> {
        let (last, row_len) = (self.roots.len() - 1, self.roots.len().div_ceil(LANES));
        for group in groups {
            let (mut roots, mut depth) = ([0; LANES], 0);
            for (lane, root) in roots.iter_mut().enumerate() {
                let tree = &self.roots[(group * LANES + lane).min(last)];
                (*root, depth) = (tree[0].get() as usize, depth.max(tree[1].get()));
            }
            for row in 0..rows {
                leaves[row * row_len + group].set(self.descend([self.row(row); LANES], roots, depth)?);
            }
        }
        Some(())
    }

    fn score_leaves(&self, row: usize, leaves: &[Cell<F>]) -> Option<()> {
        let scores = &self.scores[row * self.width..][..self.width];
        match scores {
            [score] if self.op == Reduction::Sum => {
                score.set(leaves.iter().fold(score.get(), |sum, leaf| sum + leaf.get()));
            }
            [score] => leaves.iter().for_each(|leaf| self.combine(score, leaf.get())),
            _ => leaves.iter().try_for_each(|leaf| self.vote(scores, leaf.get()))?,
        }
        Some(())
    }
}

impl<F: Float, const NODE: usize, const VOTE: usize> Trees<F, NODE, VOTE> {
    fn new(op: Reduction, launch: Launch<'_>) -> Self {
        let layout = |input: usize| &launch.inputs[input].layout;
        Self {
            op,
            features: Batch::new(layout(0)),
            initial: Batch::new(layout(1)),
            tables: [2, 3, 4].map(|input| layout(input).offset..layout(input).offset + layout(input).len()),
            scores: launch.output().layout.clone(),
            float: PhantomData,
        }
    }

    fn tree_count(&self) -> usize {
        self.tables[0].len() / 2
    }

    fn operands<'a>(&self, context: &Context<'a>) -> Operands<'a, F, NODE, VOTE> {
        let table = |index: usize| &context.inputs[2 + index].of::<u32>()[self.tables[index].clone()];
        Operands {
            op: self.op,
            roots: table(0).as_chunks().0,
            nodes: table(1).as_chunks().0,
            votes: table(2).as_chunks().0,
            features: &context.inputs[0].of()[self.features.starts.offset..],
            feature_count: self.features.shape[0],
            row_stride: self.features.starts.strides[0] as usize,
            scores: &context.output().of()[self.scores.offset..],
            width: self.scores.shape[1],
        }
    }

    fn start_scores(&self, context: &Context<'_>, rows: Range<usize>) {
        let (initial, width) = (context.inputs[1].of::<F>(), self.scores.shape[1]);
        for row in rows {
            let (at, scores) = (self.initial.item(row), &context.output().of()[self.scores.offset + row * width..]);
            scores[..width].iter().enumerate().for_each(|(column, score)| score.set(initial[at([column])].get()));
        }
    }
}

// SAFETY: a task writes its own rows of the output, or its own groups of trees in the scratch. Those are read only once all
// the tasks that write them have ended.
#[allow(unsafe_code)]
unsafe impl<F: Float, const NODE: usize, const VOTE: usize> CpuKernel for Trees<F, NODE, VOTE> {
    /// More rows need none, but get it too, so that no smaller input takes more memory than a larger one.
    fn shared_scratch(&self) -> usize {
        self.scores.shape[0].min(FEW_ROWS) * self.tree_count().next_multiple_of(LANES) * size_of::<F>()
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        if self.scores.is_empty() {
            return Ok(());
        }
        let (rows, trees, is_damaged) = (self.scores.shape[0], self.tree_count(), AtomicBool::new(false));
        let note = |outcome: Option<()>| outcome.unwrap_or_else(|| is_damaged.store(true, Relaxed));
        let tree_nodes = self.tables[1].len() / NODE / trees + 1;
        let path_cycles = CYCLES_PER_STEP * (tree_nodes.ilog2() as usize + 1);
        if rows <= FEW_ROWS {
            context.parallel_for(trees.div_ceil(LANES), rows * LANES * path_cycles, |context, groups, _| {
                note(self.operands(context).find_leaves(groups, context.shared_scratch.of(), rows));
            });
            self.start_scores(context, 0..rows);
            let (operands, leaves) = (self.operands(context), context.shared_scratch.of());
            for row in 0..rows {
                note(operands.score_leaves(row, &leaves[row * trees.next_multiple_of(LANES)..][..trees]));
            }
        } else {
            let block_bytes = (16 * tree_nodes * size_of::<[u32; NODE]>()).clamp(BLOCK_BYTES.start, BLOCK_BYTES.end);
            let (groups, row_bytes) = (rows.div_ceil(LANES), (self.features.shape[0] + 1) * size_of::<F>());
            let wanted = groups.div_ceil((block_bytes / (LANES * row_bytes)).max(2));
            let blocks = wanted.next_multiple_of(context.thread_count()).min(groups);
            context.parallel_for(blocks, (rows / blocks * path_cycles).saturating_mul(trees), |context, taken, _| {
                for groups in taken.map(|block| even_part(groups, block, blocks)) {
                    let block = groups.start * LANES..rows.min(groups.end * LANES);
                    self.start_scores(context, block.clone());
                    note(self.operands(context).score_block(block));
                }
            });
        }
        ensure!(!is_damaged.into_inner(), InvalidModel, "the tables of its trees are damaged");
        Ok(())
    }
}
