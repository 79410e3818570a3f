//! Softmax and normalisation, which turn each row along the last axis into another.

use std::ops::Range;

use tenstow_core::primitive::Normalization;
use tenstow_core::{Launch, Layout, Result};

use crate::cells::Floats;
use crate::context::{Context, CpuKernel};
use crate::elementwise::rows;
use crate::kernels::operands::expect_adjacent_rows;
use crate::view::Grid;

/// The rows of the input and of the output.
struct Rows {
    input_starts: Layout,
    output_starts: Layout,
    length: usize,
}

impl Rows {
    fn new(launch: Launch<'_>) -> Self {
        let last = launch.output().layout.rank() - 1;
        let mut starts = [&launch.inputs[0], launch.output()].map(|operand| operand.layout.select_axes(0..last));
        Layout::merge_axes(&mut starts, 0);
        let [input_starts, output_starts] = starts;
        Self { input_starts, output_starts, length: launch.output().layout.shape[last] }
    }

    fn adjacent(launch: Launch<'_>) -> Result<Self> {
        launch.inputs.iter().chain([launch.output()]).try_for_each(|operand| expect_adjacent_rows(&operand.layout))?;
        Ok(Self::new(launch))
    }

    /// Calls `work(context, rows)` in parallel, on disjoint ranges that cover the rows.
    fn share_out(&self, context: &Context<'_>, work: impl Fn(&Context<'_>, Range<usize>) + Sync) {
        context.parallel_for(self.input_starts.len(), self.length + 100, |context, rows, _| work(context, rows));
    }

    /// Calls `function(input_row, output_row)` for each of the given rows.
    #[inline]
    fn each(&self, context: &Context<'_>, rows: Range<usize>, function: impl Fn(Floats<'_>, Floats<'_>)) {
        let (input, output) = (context.floats(0), context.output().of());
        for row in rows {
            let (from, to) = (self.input_starts.position(row), self.output_starts.position(row));
            function(&input[from..][..self.length], &output[to..][..self.length]);
        }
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

// SAFETY: a task writes its own rows of the output, and reads the input, which may be the output, only in those rows.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Softmax {
    fn run(&self, context: &Context<'_>) -> Result<()> {
        self.rows.share_out(context, |context, range| {
            let Rows { input_starts, output_starts, length } = &self.rows;
            if *length > rows::SHORT || input_starts.rank() != 1 || input_starts.len() < rows::SHORT_ROWS / 8 {
                return self.rows.each(context, range, |row, to| rows::softmax(context.isa, row, to, self.log));
            }
            for first in range.clone().step_by(rows::SHORT_ROWS) {
                let count = rows::SHORT_ROWS.min(range.end - first);
                let [from, to] =
                    [(input_starts, context.inputs[0]), (output_starts, context.output())].map(|(starts, bytes)| {
                        Grid::rows(count, *length, starts.strides[0] as usize).over(bytes.of(), starts.position(first))
                    });
                rows::softmax_of_short_rows(context.isa, from, to, self.log);
            }
        });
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

// SAFETY: a task writes its own rows of the output, and reads the input, which may be the output, only in those rows.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Normalize {
    fn run(&self, context: &Context<'_>) -> Result<()> {
        self.rows.share_out(context, |context, range| {
            let vector =
                |index: usize| self.vector_offsets.get(index).map_or(&[][..], |&at| &context.floats(index + 1)[at..]);
            let vectors = [vector(0), vector(1)];
            self.rows.each(context, range, |row, to| rows::normalize(context.isa, self.settings, row, vectors, to));
        });
        Ok(())
    }
}
