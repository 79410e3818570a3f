//! Matrix products of `float64` and the integers, without packing or an epilogue.

use tenstow_core::primitive::Epilogue;
use tenstow_core::{DType, Launch, Result, ensure};

use super::matmul::Matrices;
use super::{Context, CpuKernel};
use crate::shared::share;
use crate::wide::{Wide, with_wide};

const CHUNK: usize = 256;

pub struct PlainMatMul {
    operands: [Matrices; 4],
    dtype: DType,
}

impl PlainMatMul {
    pub fn new(launch: Launch<'_>) -> Result<Self> {
        let dtype = launch.output().dtype;
        let supported =
            with_wide!(dtype, |W| W::DTYPE == dtype) && launch.primitive.epilogue() == Some(Epilogue::default());
        ensure!(supported, Unsupported, "the CPU has no such matmul for {dtype}");
        Ok(Self { operands: Matrices::of_matmul(launch)?, dtype })
    }

    fn multiply_row<W: Wide>(&self, context: &Context<'_>, product: usize, row: usize) {
        let left = self.operands[0].get(context.inputs[0].of::<W>(), product);
        let right = self.operands[1].get(context.inputs[1].of::<W>(), product);
        let out = self.operands[2].get(context.output.of::<W>(), product);
        for (index, out) in out.row(row).chunks(CHUNK).enumerate() {
            let mut sums = [W::zeroed(); CHUNK];
            let sums = &mut sums[..out.len()];
            for depth in 0..left.grid.columns {
                let scalar = left.cells[left.position(row, depth)].get();
                let factors = right.block(depth..depth + 1, index * CHUNK..index * CHUNK + out.len());
                let add =
                    |(sum, factor): (&mut W, &crate::shared::Shared<W>)| *sum = sum.plus(scalar.times(factor.get()));
                if factors.grid.column_stride == 1 {
                    sums.iter_mut().zip(factors.row(0)).for_each(add);
                } else {
                    sums.iter_mut().zip((0..).map(|column| &factors.cells[factors.position(0, column)])).for_each(add);
                }
            }
            crate::shared::copy(share(sums), out);
        }
    }
}

impl CpuKernel for PlainMatMul {
    fn run(&self, context: &Context<'_>) -> Result<()> {
        let [left, _, out, _] = &self.operands;
        let rows = out.grid.rows;
        context.threads.split(out.count() * rows, left.grid.columns * out.grid.columns, |items, _| {
            items
                .for_each(|item| with_wide!(self.dtype, |W| self.multiply_row::<W>(context, item / rows, item % rows)));
        });
        Ok(())
    }
}
