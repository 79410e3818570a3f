//! Reductions. Elements combine lane by lane, a chunk at a time, whichever way the input runs.

use std::ops::Range;

use tenstow_core::primitive::{Binary, Reduction};
use tenstow_core::{DType, Launch, Layout, Result, Scalar, ensure};

use super::{Context, CpuKernel};
use crate::matrix::Grid;
use crate::shared::{self, Shared, Storage};
use crate::strided::Tiles;
use crate::wide::{Wide, with_wide};

const CHUNK: usize = 256;

pub struct Reduce {
    op: Reduction,
    dtype: DType,
    /// The output, and the first input element of each of its elements.
    results: Tiles,
    /// The elements that make one result, from that first one.
    reduced: Layout,
    /// Whether a chunk runs along the reduced elements rather than across neighbouring results.
    along: bool,
}

impl Reduce {
    pub fn new(op: Reduction, axes: usize, launch: Launch<'_>) -> Self {
        let input = &launch.inputs[0];
        let kept_axes = input.layout.rank() - axes;
        let mut reduced = [Layout { offset: 0, ..input.layout.select_axes(kept_axes..input.layout.rank()) }];
        Layout::sort_axes(&mut reduced);
        Layout::merge_axes(&mut reduced, 1);
        let [reduced] = reduced;
        let mut views = [input.layout.select_axes(0..kept_axes), launch.output().layout.clone()];
        let last = reduced.rank() - 1;
        let long_and_adjacent = reduced.strides[last] == 1 && reduced.shape[last] >= 16;
        let is_arg = matches!(op, Reduction::ArgMax | Reduction::ArgMin);
        let along = !reduced.is_empty() && (is_arg || long_and_adjacent || views[0].len() < 4);
        Self { op, dtype: input.dtype, results: Tiles::new(&mut views, if along { 1 } else { CHUNK }), reduced, along }
    }

    /// The elements of `view`, in place if possible and otherwise widened into `buffer`.
    fn fetch<'a, W: Wide>(&self, input: Storage<'a>, view: (Grid, usize), buffer: &'a [Shared<W>]) -> &'a [Shared<W>] {
        let count = view.0.rows * view.0.columns;
        if self.dtype == W::DTYPE && view.0.is_dense() {
            return &input.of()[view.1..][..count];
        }
        W::widen(self.dtype, (input, view), buffer);
        &buffer[..count]
    }

    /// The views of the chunks that make the result whose first element is at `first`.
    fn chunks(&self, first: usize) -> impl Iterator<Item = (Grid, usize)> {
        let last = self.reduced.rank() - 1;
        let (length, column_stride) = (self.reduced.shape[last], self.reduced.strides[last]);
        let starts = (0..self.reduced.len())
            .step_by(length)
            .flat_map(move |row| (0..length).step_by(CHUNK).map(move |at| (row, at)));
        starts.map(move |(row, at)| {
            let grid = Grid { rows: 1, columns: CHUNK.min(length - at), row_stride: 0, column_stride };
            (grid, first + self.reduced.position(row + at))
        })
    }

    fn run_tiles<W: Wide>(&self, context: &Context<'_>, tiles: Range<usize>, scratch: Storage<'_>) {
        let (totals, buffer) = scratch.of::<W>()[..2 * CHUNK].split_at(CHUNK);
        let (op, start) = self.op.combiner(self.dtype);
        let combine = |totals: &[Shared<W>], values: &[Shared<W>]| {
            W::binary(context.isa, op, &totals[..values.len()], values, &totals[..values.len()]);
        };
        for tile in tiles.map(|index| self.results.get(index)) {
            let (grid, first) = tile.of(0);
            let results = &totals[..tile.rows * tile.columns];
            if self.along {
                let mut lanes = self.reduced.shape[self.reduced.rank() - 1].min(CHUNK);
                shared::fill(&totals[..lanes], W::from_scalar(start));
                self.chunks(first).for_each(|view| combine(totals, self.fetch(context.inputs[0], view, buffer)));
                while lanes > 1 {
                    let kept = lanes.next_power_of_two() / 2;
                    combine(totals, &totals[kept..lanes]);
                    lanes = kept;
                }
            } else {
                shared::fill(results, W::from_scalar(start));
                for index in 0..self.reduced.len() {
                    combine(
                        totals,
                        self.fetch(context.inputs[0], (grid, first + self.reduced.position(index)), buffer),
                    );
                }
            }
            if self.op == Reduction::Mean {
                shared::fill(&buffer[..results.len()], W::from_scalar(Scalar::Int(self.reduced.len().max(1) as i128)));
                W::binary(context.isa, Binary::Div, results, &buffer[..results.len()], results);
            }
            W::narrow(self.dtype, results, (context.output, tile.of(1)));
        }
    }

    #[allow(clippy::eq_op)]
    fn find_indices<W: Wide>(&self, context: &Context<'_>, tiles: Range<usize>, scratch: Storage<'_>) {
        for tile in tiles.map(|index| self.results.get(index)) {
            let chunks = self.chunks(tile.of(0).1).map(|view| self.fetch(context.inputs[0], view, scratch.of::<W>()));
            let values = chunks.flatten().map(Shared::get).enumerate();
            // The first NaN beats everything, as in NumPy.
            let best = values.reduce(|best, next| {
                let holds = if self.op == Reduction::ArgMax { best.1 >= next.1 } else { best.1 <= next.1 };
                if holds || best.1 != best.1 { best } else { next }
            });
            context.output.of()[tile.of(1).1].set(best.map_or(0, |(index, _)| index as i64));
        }
    }
}

impl CpuKernel for Reduce {
    fn scratch_per_thread(&self) -> usize {
        2 * CHUNK * with_wide!(self.dtype, |W| size_of::<W>())
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        let is_arg = matches!(self.op, Reduction::ArgMax | Reduction::ArgMin);
        ensure!(!(is_arg && self.reduced.is_empty()), InvalidInput, "an empty axis has no largest or smallest element");
        let cycles = self.results.elements() * self.reduced.len() / 2 + 100;
        context.threads.split(self.results.count(), cycles, |tiles, thread| {
            with_wide!(self.dtype, |W| match is_arg {
                true => self.find_indices::<W>(context, tiles, context.scratch(thread)),
                false => self.run_tiles::<W>(context, tiles, context.scratch(thread)),
            })
        });
        Ok(())
    }
}
