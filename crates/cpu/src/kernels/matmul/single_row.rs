//! Products of one row and a `float32` RHS that is not packed. The RHS is read once, so packing it would double the work.

use fearless_simd::prelude::*;
use tenstow_core::primitive::Binary;
use tenstow_core::{DType, Launch, Packing, Result};

use crate::cells::{self, Floats};
use crate::context::{Context, Cpu, CpuKernel};
use crate::elementwise::{activate, float32};
use crate::kernels::operands::MatMulOperands;
use crate::simd::lanes::map;
use crate::simd::{MAX_PANEL_WIDTH, inlined, vectorized};
use crate::view::Matrix;

/// The most columns that a task takes at a time, whose sums stay in the first-level cache.
const SPAN: usize = 2048;

pub struct SingleRowMatMul {
    operands: MatMulOperands,
    span: usize,
}

impl SingleRowMatMul {
    /// Prepares the kernel for a product of `float32`, if it is of this form and has rows that are worth streaming.
    pub fn new(cpu: &Cpu, launch: Launch<'_>) -> Result<Option<Self>> {
        let (rhs, output) = (&launch.inputs[1], &launch.output().layout);
        if rhs.packing != Packing::Strided || rhs.dtype != DType::F32 || output.shape[output.rank() - 2] > 1 {
            return Ok(None);
        }
        let operands = MatMulOperands::new(launch)?;
        let (out, grid) = (&operands.outputs.out, operands.rhs.grid);
        let parts = cpu.threads.tasks_for(out.count() * grid.rows * grid.columns / 4).div_ceil(out.count());
        let span = grid.columns.div_ceil(parts).next_multiple_of(MAX_PANEL_WIDTH).min(SPAN);
        let suits = out.grid.rows == 1 && grid.column_stride == 1 && grid.columns >= MAX_PANEL_WIDTH;
        Ok(suits.then_some(Self { operands, span }))
    }
}

/// Adds each row of `rhs`, times its element of `lhs`, to `sums`.
#[inline(always)]
fn accumulate<S: Simd>(simd: S, lhs: Matrix<'_>, rhs: Matrix<'_>, sums: Floats<'_>) {
    let (factor, rows) = (|k: usize| lhs.cells[lhs.position(0, k)].get(), rhs.grid.rows);
    for k in (0..rows - rows % 4).step_by(4) {
        let (p, q, r, s) = (factor(k), factor(k + 1), factor(k + 2), factor(k + 3));
        let add = inlined!(|[sum, a, b, c, d]: [S::f32s; 5]| a.mul_add(p, b * q) + c.mul_add(r, d * s) + sum);
        map(simd, [sums, rhs.row(k), rhs.row(k + 1), rhs.row(k + 2), rhs.row(k + 3)], sums, add);
    }
    for k in rows - rows % 4..rows {
        let p = factor(k);
        map(simd, [sums, rhs.row(k)], sums, inlined!(|[sum, a]: [S::f32s; 2]| a.mul_add(p, sum)));
    }
}

// SAFETY: a task writes its own columns of the output, and its thread's scratch. It reads the residual, which may be
// the output, only there.
#[allow(unsafe_code)]
unsafe impl CpuKernel for SingleRowMatMul {
    fn max_threads(&self) -> usize {
        self.operands.outputs.out.count() * self.operands.rhs.grid.columns.div_ceil(self.span)
    }

    fn scratch_per_thread(&self) -> usize {
        self.span * size_of::<f32>()
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        let MatMulOperands { lhs, rhs, outputs } = &self.operands;
        let (spans, k) = (rhs.grid.columns.div_ceil(self.span), rhs.grid.rows);
        context.parallel_for(outputs.out.count() * spans, k * self.span / 4 + 50, |context, items, thread| {
            for (matrix, first) in items.map(|item| (item / spans, item % spans * self.span)) {
                let (columns, isa) = (first..rhs.grid.columns.min(first + self.span), context.isa);
                let sums = &context.thread_scratch(thread).of()[..columns.len()];
                let (lhs, rhs) = (lhs.get(context.floats(0), matrix), rhs.get(context.floats(1), matrix));
                let output = outputs.get(context, matrix).block(0..1, columns.clone());
                cells::fill(sums, 0.0);
                vectorized!(isa, |simd| accumulate(simd, lhs, rhs.block(0..k, columns), sums));
                for addend in output.bias.into_iter().chain(output.residual.map(|residual| residual.row(0))) {
                    float32::binary(isa, Binary::Add, [sums, addend], sums);
                }
                cells::copy(sums, output.out.row(0));
                activate(isa, output.activation, output.out);
            }
        });
        Ok(())
    }
}
