//! Non-maximum suppression.

use std::cell::Cell;

use tenstow_core::{Launch, Layout, Result};

use super::Batch;
use crate::cells::sort_first;
use crate::context::{Context, CpuKernel};
use crate::kernels::index::Ranked;
use crate::simd::vectorized;

/// A box as its lower corner and then its upper one.
type Corners = [f32; 4];

pub struct Suppression {
    boxes: Batch<2>,
    scores: Batch<1>,
    thresholds: Layout,
    kept: Batch<1>,
}

#[inline(always)]
fn area([top, left, bottom, right]: Corners) -> f32 {
    (bottom - top).max(0.0) * (right - left).max(0.0)
}

#[inline(always)]
fn overlaps(a: Corners, b: Corners, max_overlap: f32) -> bool {
    let shared = area([a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])]);
    (shared > 0.0) & (shared / (area(a) + area(b) - shared) > max_overlap)
}

/// Whether any of `others` overlaps the box by too much. Those of a group are tried without a branch, as vectors.
#[inline(always)]
fn overlaps_any(others: &[Cell<Corners>], corners: Corners, max_overlap: f32) -> bool {
    let (groups, rest) = others.as_chunks::<16>();
    for group in groups {
        let mut any = false;
        for other in group {
            any |= overlaps(other.get(), corners, max_overlap);
        }
        if any {
            return true;
        }
    }
    rest.iter().any(|other| overlaps(other.get(), corners, max_overlap))
}

impl Suppression {
    pub fn new(launch: Launch<'_>) -> Self {
        let [boxes, scores, thresholds] = [0, 1, 2].map(|input| &launch.inputs[input].layout);
        let kept = Batch::new(&launch.output().layout);
        Self { boxes: Batch::new(boxes), scores: Batch::new(scores), thresholds: thresholds.clone(), kept }
    }

    fn select(&self, context: &Context<'_>, item: usize, thread: usize) {
        let ([count], [room], scratch) = (self.scores.shape, self.kept.shape, context.thread_scratch(thread));
        let (candidates, chosen) = (&scratch.of::<[u64; 2]>()[..count], &scratch.of::<Corners>()[count..][..room]);
        let [min_score, max_overlap] = [0, 1].map(|index| context.floats(2)[self.thresholds.position(index)].get());
        let (box_at, score_at, kept_at) = (self.boxes.item(item), self.scores.item(item), self.kept.item(item));

        let (scores, mut held) = (context.floats(1), 0);
        for index in 0..count {
            // A score that does not pass is overwritten by the next, which saves a branch.
            let score = scores[score_at([index])].get();
            candidates[held].set([!score.key(), index as u64]);
            held += usize::from(score > min_score);
        }

        // Mostly the first few fill the room, so the candidates are sorted in batches that grow.
        let (out, mut taken, mut sorted) = (context.output().of::<i64>(), 0, 0);
        for rank in 0..held {
            if taken == room {
                break;
            } else if rank == sorted {
                sorted = held.min(4 * sorted + 2 * room);
                sort_first(&candidates[rank..held], sorted - rank);
            }
            let index = candidates[rank].get()[1] as usize;
            let [a, b, c, d] = [0, 1, 2, 3].map(|side| context.floats(0)[box_at([index, side])].get());
            let corners = [a.min(c), b.min(d), a.max(c), b.max(d)];
            if !vectorized!(context.isa, |_simd| overlaps_any(&chosen[..taken], corners, max_overlap)) {
                chosen[taken].set(corners);
                out[kept_at([taken])].set(index as i64);
                taken += 1;
            }
        }
        (taken..room).for_each(|unused| out[kept_at([unused])].set(-1));
    }
}

// SAFETY: a task writes its own rows of the output, and its thread's scratch.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Suppression {
    fn max_threads(&self) -> usize {
        self.kept.starts.len()
    }

    fn scratch_per_thread(&self) -> usize {
        self.scores.shape[0] * size_of::<[u64; 2]>() + self.kept.shape[0] * size_of::<Corners>()
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        context.parallel_for(self.kept.starts.len(), 20 * self.scores.shape[0], |context, items, thread| {
            items.for_each(|item| self.select(context, item, thread));
        });
        Ok(())
    }
}
