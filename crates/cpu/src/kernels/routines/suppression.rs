//! Non-maximum suppression.

use tenstow_core::{Launch, Layout, Result};

use super::Batch;
use crate::cells::sort_first;
use crate::context::{Context, CpuKernel};
use crate::kernels::index::Ranked;

/// A box as its lower corner and then its upper one.
type Corners = [f32; 4];

pub struct Suppression {
    boxes: Batch<2>,
    scores: Batch<1>,
    thresholds: Layout,
    kept: Batch<1>,
}

fn area([top, left, bottom, right]: Corners) -> f32 {
    (bottom - top).max(0.0) * (right - left).max(0.0)
}

fn overlaps(a: Corners, b: Corners, max_overlap: f32) -> bool {
    let shared = area([a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])]);
    shared > 0.0 && shared / (area(a) + area(b) - shared) > max_overlap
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

        let scores = (0..count).map(|index| (context.floats(1)[score_at([index])].get(), index as u64));
        let passing = scores.filter(|&(score, _)| score > min_score).zip(candidates);
        let held = passing.fold(0, |held, ((score, index), candidate)| {
            candidate.set([!score.key(), index]);
            held + 1
        });
        sort_first(&candidates[..held], held);

        let (out, mut taken) = (context.output().of::<i64>(), 0);
        for index in candidates[..held].iter().map(|candidate| candidate.get()[1] as usize) {
            let [a, b, c, d] = [0, 1, 2, 3].map(|side| context.floats(0)[box_at([index, side])].get());
            let corners = [a.min(c), b.min(d), a.max(c), b.max(d)];
            if taken < room && !chosen[..taken].iter().any(|better| overlaps(better.get(), corners, max_overlap)) {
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
