//! Matmuls of `float64` and the 64-bit integers, without packing or an epilogue.

use std::cell::Cell;

use tenstow_core::primitive::Epilogue;
use tenstow_core::{DType, Launch, Result, ensure};

use crate::cells::as_cells;
use crate::context::{Context, CpuKernel};
use crate::elementwise::{ComputeType, with_compute_type};
use crate::kernels::operands::MatMulOperands;

const CHUNK: usize = 256;

pub struct GenericMatMul {
    operands: MatMulOperands,
    dtype: DType,
}

impl GenericMatMul {
    pub fn new(launch: Launch<'_>) -> Result<Self> {
        let dtype = launch.output().dtype;
        let supported = with_compute_type!(dtype, |C| C::DTYPE == dtype)
            && launch.primitive.epilogue() == Some(Epilogue::default());
        ensure!(supported, Unsupported, "the CPU has no such matmul for {dtype}");
        Ok(Self { operands: MatMulOperands::new(launch)?, dtype })
    }

    fn multiply_row<C: ComputeType>(&self, context: &Context<'_>, matrix: usize, row: usize) {
        let lhs = self.operands.lhs.get(context.inputs[0].of::<C>(), matrix);
        let rhs = self.operands.rhs.get(context.inputs[1].of::<C>(), matrix);
        let out = self.operands.outputs.out.get(context.output().of::<C>(), matrix);
        for (index, out) in out.row(row).chunks(CHUNK).enumerate() {
            let mut sums = [C::zeroed(); CHUNK];
            let sums = &mut sums[..out.len()];
            for k in 0..lhs.grid.columns {
                let scalar = lhs.cells[lhs.position(row, k)].get();
                let factors = rhs.block(k..k + 1, index * CHUNK..index * CHUNK + out.len());
                let add = |(sum, factor): (&mut C, &Cell<C>)| *sum = sum.plus(scalar.times(factor.get()));
                if factors.grid.column_stride == 1 {
                    sums.iter_mut().zip(factors.row(0)).for_each(add);
                } else {
                    sums.iter_mut().zip((0..).map(|column| &factors.cells[factors.position(0, column)])).for_each(add);
                }
            }
            crate::cells::copy(as_cells(sums), out);
        }
    }
}

// SAFETY: a task writes its own rows of the output, which is not an input.
#[allow(unsafe_code)]
unsafe impl CpuKernel for GenericMatMul {
    fn run(&self, context: &Context<'_>) -> Result<()> {
        let (lhs, out) = (&self.operands.lhs, &self.operands.outputs.out);
        let rows = out.grid.rows;
        context.parallel_for(out.count() * rows, lhs.grid.columns * out.grid.columns, |context, items, _| {
            items.for_each(|item| {
                with_compute_type!(self.dtype, |C| self.multiply_row::<C>(context, item / rows, item % rows))
            });
        });
        Ok(())
    }
}
