//! The recurrence of linear attention. Each head's state stays in the place where it is returned.

use fearless_simd::prelude::*;
use tenstow_core::{Launch, Result};

use super::Batch;
use crate::cells::{Floats, fill};
use crate::context::{Context, CpuKernel};
use crate::kernels::operands::expect_adjacent_rows;
use crate::simd::lanes::map;
use crate::simd::{inlined, vectorized};

pub struct LinearAttention {
    queries: Batch<3>,
    /// The keys, values, first state and decays.
    matrices: [Batch<2>; 4],
    rates: Option<Batch<1>>,
    out: Batch<2>,
}

/// Computes `to = to * keep + from * weight`.
#[inline(always)]
fn mix<S: Simd>(simd: S, to: Floats<'_>, keep: f32, from: Floats<'_>, weight: f32) {
    map(simd, [to, from], to, inlined!(|[old, new]: [S::f32s; 2]| new.mul_add(weight, old * keep)));
}

impl LinearAttention {
    pub fn new(launch: Launch<'_>) -> Result<Self> {
        expect_adjacent_rows(&launch.output().layout)?;
        Ok(Self {
            queries: Batch::new(&launch.inputs[0].layout),
            matrices: [1, 2, 3, 4].map(|input| Batch::new(&launch.inputs[input].layout)),
            rates: launch.inputs.get(5).map(|rates| Batch::new(&rates.layout)),
            out: Batch::new(&launch.output().layout),
        })
    }

    #[inline(always)]
    fn run_head<S: Simd>(&self, simd: S, context: &Context<'_>, head: usize, update: Floats<'_>) {
        let ([steps, group, depth], query_at) = (self.queries.shape, self.queries.item(head));
        let [key, value, first_state, decay] = [0, 1, 2, 3].map(|matrix| {
            let (cells, at) = (context.floats(matrix + 1), self.matrices[matrix].item(head));
            move |row: usize, column: usize| cells[at([row, column])].get()
        });
        let out_at = self.out.item(head);
        let out = |row: usize| &context.output().of::<f32>()[out_at([row, 0])..][..update.len()];
        let state = |row: usize| out(steps * group + row);
        for row in 0..depth {
            state(row).iter().enumerate().for_each(|(column, cell)| cell.set(first_state(row, column)));
        }
        for step in 0..steps {
            update.iter().enumerate().for_each(|(column, cell)| cell.set(value(step, column)));
            let mut rate = 1.0;
            if let Some(rates) = &self.rates {
                rate = context.floats(5)[rates.item(head)([step])].get();
                for row in 0..depth {
                    mix(simd, update, 1.0, state(row), -key(step, row) * decay(step, row));
                }
            }
            (0..group).for_each(|query| fill(out(step * group + query), 0.0));
            for row in 0..depth {
                mix(simd, state(row), decay(step, row), update, rate * key(step, row));
                for query in 0..group {
                    let weight = context.floats(0)[query_at([step, query, row])].get();
                    mix(simd, out(step * group + query), 1.0, state(row), weight);
                }
            }
        }
    }
}

// SAFETY: a task writes the results and the state of its own heads, and its thread's scratch.
#[allow(unsafe_code)]
unsafe impl CpuKernel for LinearAttention {
    fn scratch_per_thread(&self) -> usize {
        self.out.shape[1] * size_of::<f32>()
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        let ([rows, width], depth) = (self.out.shape, self.queries.shape[2]);
        context.parallel_for(self.out.starts.len(), rows * width * depth / 4, |context, heads, thread| {
            let update = &context.thread_scratch(thread).of()[..width];
            heads.for_each(|head| vectorized!(context.isa, |simd| self.run_head(simd, context, head, update)));
        });
        Ok(())
    }
}
