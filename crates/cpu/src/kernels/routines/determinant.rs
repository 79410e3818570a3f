//! Determinants, by Gaussian elimination with partial pivoting.

use std::cell::Cell;

use tenstow_core::{Launch, Layout, Result};

use super::Batch;
use crate::context::{Context, CpuKernel};

pub struct Determinant {
    matrices: Batch<2>,
    results: Layout,
}

impl Determinant {
    pub fn new(launch: Launch<'_>) -> Self {
        Self { matrices: Batch::new(&launch.inputs[0].layout), results: launch.output().layout.clone() }
    }
}

/// The determinant of a dense matrix, which is overwritten.
fn eliminate(matrix: &[Cell<f64>], size: usize) -> f64 {
    let mut product = 1.0;
    for column in 0..size {
        let rest_of = |row: usize| &matrix[row * size..][column..size];
        let magnitude = |row: &usize| rest_of(*row)[0].get().abs();
        let best = (column..size).max_by(|a, b| magnitude(a).total_cmp(&magnitude(b))).unwrap_or(column);
        for (upper, lower) in rest_of(column).iter().zip(rest_of(best)) {
            let held = upper.get();
            upper.set(lower.get());
            lower.set(held);
        }
        let pivot = rest_of(column)[0].get();
        if pivot == 0.0 {
            return 0.0;
        }
        product *= if best == column { pivot } else { -pivot };
        for row in (column + 1..size).map(rest_of) {
            let factor = row[0].get() / pivot;
            row.iter().zip(rest_of(column)).for_each(|(cell, above)| cell.set(cell.get() - factor * above.get()));
        }
    }
    product
}

// SAFETY: a task writes its own matrices' results, and its thread's scratch.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Determinant {
    fn scratch_per_thread(&self) -> usize {
        self.matrices.shape[0].pow(2) * size_of::<f64>()
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        let size = self.matrices.shape[0];
        context.parallel_for(self.results.len(), size.saturating_pow(3) + 50, |context, items, thread| {
            let matrix = &context.thread_scratch(thread).of::<f64>()[..size * size];
            for item in items {
                let at = self.matrices.item(item);
                for (index, cell) in matrix.iter().enumerate() {
                    cell.set(context.inputs[0].of()[at([index / size, index % size])].get());
                }
                context.output().of()[self.results.position(item)].set(eliminate(matrix, size));
            }
        });
        Ok(())
    }
}
