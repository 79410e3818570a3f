//! Determinants, by Gaussian elimination with partial pivoting.

use std::cell::Cell;

use tenstow_core::{Launch, Layout, Result};

use super::Batch;
use crate::context::{Context, CpuKernel};
use crate::simd::vectorized;

/// The elements of a row that are updated together.
const BLOCK: usize = 8;
type Block = [f64; BLOCK];

pub struct Determinant {
    matrices: Batch<2>,
    results: Layout,
}

impl Determinant {
    pub fn new(launch: Launch<'_>) -> Self {
        Self { matrices: Batch::new(&launch.inputs[0].layout), results: launch.output().layout.clone() }
    }
}

/// The determinant of a matrix whose rows are padded to whole blocks, and which is overwritten.
#[inline(always)]
fn eliminate(matrix: &[Cell<Block>], size: usize) -> f64 {
    let (blocks, mut product) = (size.div_ceil(BLOCK), 1.0);
    for column in 0..size {
        // What lies before the column in its block changes too, but is not read again.
        let rest_of = |row: usize| &matrix[row * blocks..][column / BLOCK..blocks];
        let leading = |row: usize| Cell::as_array_of_cells(&rest_of(row)[0])[column % BLOCK].get();
        let best = (column..size).max_by_key(|&row| leading(row).abs().to_bits()).unwrap_or(column);
        rest_of(column).iter().zip(rest_of(best)).for_each(|(upper, lower)| upper.set(lower.replace(upper.get())));
        let pivot = leading(column);
        if pivot == 0.0 {
            return 0.0;
        }
        product *= if best == column { pivot } else { -pivot };
        for row in column + 1..size {
            let factor = leading(row) / pivot;
            for (block, above) in rest_of(row).iter().zip(rest_of(column)) {
                let (mut values, above) = (block.get(), above.get());
                for (value, above) in values.iter_mut().zip(above) {
                    *value -= factor * above;
                }
                block.set(values);
            }
        }
    }
    product
}

// SAFETY: a task writes its own matrices' results, and its thread's scratch.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Determinant {
    fn max_threads(&self) -> usize {
        self.results.len()
    }

    fn scratch_per_thread(&self) -> usize {
        let size = self.matrices.shape[0];
        size * size.div_ceil(BLOCK) * size_of::<Block>()
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        let size = self.matrices.shape[0];
        context.parallel_for(self.results.len(), size.saturating_pow(3) + 50, |context, items, thread| {
            let (scratch, padded) = (context.thread_scratch(thread), size.next_multiple_of(BLOCK));
            for item in items {
                let at = self.matrices.item(item);
                for row in 0..size {
                    for (column, cell) in scratch.of::<f64>()[row * padded..][..padded].iter().enumerate() {
                        cell.set(if column < size { context.inputs[0].of()[at([row, column])].get() } else { 0.0 });
                    }
                }
                let determinant = vectorized!(context.isa, |_simd| eliminate(scratch.of(), size));
                context.output().of()[self.results.position(item)].set(determinant);
            }
        });
        Ok(())
    }
}
