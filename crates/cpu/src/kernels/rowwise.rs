//! Primitives that turn each row along the last axis into another.

use tenstow_core::primitive::{Binary, Normalization, Reduction};
use tenstow_core::{DType, Launch, Layout, Result};

use super::{Context, CpuKernel, expect_adjacent_rows};
use crate::matrix::Grid;
use crate::shared::{self, Floats, share};
use crate::simd::rows;
use crate::wide::{Wide, with_wide};

/// Where the rows of the input and of the output start.
struct Rows {
    starts: [Layout; 2],
    length: usize,
}

impl Rows {
    fn new(launch: Launch<'_>) -> Self {
        let last = launch.output().layout.rank() - 1;
        let mut starts = [&launch.inputs[0], launch.output()].map(|operand| operand.layout.select_axes(0..last));
        Layout::merge_axes(&mut starts, 0);
        Self { starts, length: launch.output().layout.shape[last] }
    }

    fn adjacent(launch: Launch<'_>) -> Result<Self> {
        launch.inputs.iter().chain([launch.output()]).try_for_each(|operand| expect_adjacent_rows(&operand.layout))?;
        Ok(Self::new(launch))
    }

    fn each(&self, context: &Context<'_>, function: impl Fn(Floats<'_>, Floats<'_>) + Sync) {
        let (input, output) = (context.floats(0), context.output.of());
        context.threads.split(self.starts[0].len(), self.length + 100, |rows, _| {
            for row in rows {
                let [from, to] = self.starts.each_ref().map(|starts| starts.position(row));
                function(&input[from..][..self.length], &output[to..][..self.length]);
            }
        });
    }
}

pub struct Softmax {
    rows: Rows,
    log: bool,
}

impl Softmax {
    pub fn new(log: bool, launch: Launch<'_>) -> Result<Self> {
        Ok(Self { rows: Rows::adjacent(launch)?, log })
    }
}

impl CpuKernel for Softmax {
    fn run(&self, context: &Context<'_>) -> Result<()> {
        self.rows.each(context, |row, to| rows::softmax(context.isa, row, to, self.log));
        Ok(())
    }
}

pub struct Normalize {
    rows: Rows,
    settings: Normalization,
    vector_offsets: Vec<usize>,
}

impl Normalize {
    pub fn new(settings: Normalization, launch: Launch<'_>) -> Result<Self> {
        let vector_offsets = launch.inputs[1..].iter().map(|vector| vector.layout.offset).collect();
        Ok(Self { rows: Rows::adjacent(launch)?, settings, vector_offsets })
    }
}

impl CpuKernel for Normalize {
    fn run(&self, context: &Context<'_>) -> Result<()> {
        let vector =
            |index: usize| self.vector_offsets.get(index).map_or(&[][..], |&at| &context.floats(index + 1)[at..]);
        let vectors = [vector(0), vector(1)];
        self.rows.each(context, |row, to| rows::normalize(context.isa, self.settings, row, vectors, to));
        Ok(())
    }
}

pub struct Cumulative {
    rows: Rows,
    strides: [isize; 2],
    dtype: DType,
    op: Reduction,
    exclusive: bool,
}

impl Cumulative {
    pub fn new(op: Reduction, exclusive: bool, launch: Launch<'_>) -> Self {
        let strides =
            [&launch.inputs[0], launch.output()].map(|operand| operand.layout.strides[operand.layout.rank() - 1]);
        Self { rows: Rows::new(launch), strides, dtype: launch.output().dtype, op, exclusive }
    }

    fn total_row<W: Wide>(&self, context: &Context<'_>, row: usize) {
        const CHUNK: usize = 128;
        let (op, identity) = self.op.combiner(self.dtype);
        // The first cell carries the total of the chunks before.
        let mut sums = [W::from_scalar(identity); CHUNK + 1];
        let sums = share(&mut sums);
        for start in (0..self.rows.length).step_by(CHUNK) {
            let columns = CHUNK.min(self.rows.length - start);
            let view = |operand: usize| {
                let column_stride = self.strides[operand];
                let offset =
                    self.rows.starts[operand].position(row).wrapping_add_signed(start as isize * column_stride);
                (Grid { rows: 1, columns, row_stride: 0, column_stride }, offset)
            };
            W::widen(self.dtype, (context.inputs[0], view(0)), &sums[1..]);
            let pairs = sums[..=columns].windows(2);
            match op {
                Binary::Add => pairs.for_each(|pair| pair[1].set(pair[0].get().plus(pair[1].get()))),
                _ => pairs.for_each(|pair| W::binary(context.isa, op, &pair[..1], &pair[1..], &pair[1..])),
            }
            W::narrow(self.dtype, &sums[usize::from(!self.exclusive)..], (context.output, view(1)));
            shared::copy(&sums[columns..=columns], &sums[..1]);
        }
    }
}

impl CpuKernel for Cumulative {
    fn run(&self, context: &Context<'_>) -> Result<()> {
        context.threads.split(self.rows.starts[0].len(), self.rows.length * 4, |rows, _| {
            rows.for_each(|row| with_wide!(self.dtype, |W| self.total_row::<W>(context, row)));
        });
        Ok(())
    }
}
