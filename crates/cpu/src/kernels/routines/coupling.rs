//! The probabilities of classes from those of their pairs, by the second method of Wu, Lin and Weng (2004).
//!
//! It minimises `p' Q p` over the vectors `p` whose sum is 1, one element at a time. It stops where LIBSVM and ONNX Runtime
//! do, which is early enough to show in the third digit.

use tenstow_core::{Launch, Layout, Result};

use super::Batch;
use crate::cells::{Floats, fill};
use crate::context::{Context, CpuKernel};

const MOST_SWEEPS: usize = 100;
/// How far the elements of `Q p` may differ from `p' Q p`, times the number of classes.
const TOLERANCE: f32 = 0.005;

pub struct Coupling {
    pairs: Batch<1>,
    classes: Layout,
}

impl Coupling {
    pub fn new(launch: Launch<'_>) -> Self {
        Self { pairs: Batch::new(&launch.inputs[0].layout), classes: launch.output().layout.clone() }
    }
}

fn dot(a: Floats<'_>, b: Floats<'_>) -> f32 {
    a.iter().zip(b).map(|(a, b)| a.get() * b.get()).sum()
}

/// Overwrites `p` with the minimum for the symmetric matrix `q`. `gradient` is scratch for `Q p`.
fn minimize(q: Floats<'_>, gradient: Floats<'_>, p: Floats<'_>) {
    let count = p.len();
    fill(p, 1.0 / count as f32);
    for _ in 0..MOST_SWEEPS {
        gradient.iter().zip(q.chunks(count)).for_each(|(slope, row)| slope.set(dot(row, p)));
        let mut objective = dot(p, gradient);
        if !gradient.iter().any(|slope| (slope.get() - objective).abs() >= TOLERANCE / count as f32) {
            return;
        }
        for (class, row) in q.chunks(count).enumerate() {
            let (slope, curvature) = (gradient[class].get(), row[class].get());
            let step = (objective - slope) / curvature;
            let total = 1.0 + step;
            objective = (objective + step * (step * curvature + 2.0 * slope)) / total / total;
            p[class].set(p[class].get() + step);
            p.iter().for_each(|share| share.set(share.get() / total));
            gradient.iter().zip(row).for_each(|(slope, entry)| slope.set((slope.get() + step * entry.get()) / total));
        }
    }
}

// SAFETY: a task writes its own rows of the output, and its thread's scratch.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Coupling {
    fn scratch_per_thread(&self) -> usize {
        self.classes.shape[1] * (self.classes.shape[1] + 1) * size_of::<f32>()
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        let (rows, count) = (self.classes.shape[0], self.classes.shape[1]);
        context.parallel_for(rows, 30 * count * count, |context, rows, thread| {
            let (q, gradient) = context.thread_scratch(thread).of::<f32>().split_at(count * count);
            for row in rows {
                let (at, pairs) = (self.pairs.item(row), (0..count).flat_map(|i| (i + 1..count).map(move |j| (i, j))));
                fill(q, 0.0);
                for (pair, (i, j)) in pairs.enumerate() {
                    let wins = context.floats(0)[at([pair])].get();
                    let loses = 1.0 - wins;
                    q[i * count + i].update(|sum| sum + loses * loses);
                    q[j * count + j].update(|sum| sum + wins * wins);
                    q[i * count + j].set(-wins * loses);
                    q[j * count + i].set(-wins * loses);
                }
                minimize(q, &gradient[..count], &context.output().of()[self.classes.offset + row * count..][..count]);
            }
        });
        Ok(())
    }
}
