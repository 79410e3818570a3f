//! Reductions of every type and layout. Elements combine a chunk at a time, whichever way the input runs.

use std::cell::Cell;
use std::ops::Range;

use tenstow_core::primitive::{Binary, Reduction};
use tenstow_core::{DType, Launch, Layout, Result, Scalar, ensure};

use crate::cells::{self, ByteCells};
use crate::context::{Context, CpuKernel};
use crate::elementwise::{ComputeType, with_compute_type};
use crate::view::{Grid, Placement, Tiles};

const CHUNK: usize = 256;

pub struct GenericReduce {
    op: Reduction,
    dtype: DType,
    /// The tiles of two views: the first input element of each result, and the output.
    results: Tiles,
    /// The elements that make one result, relative to the first of them.
    reduced: Layout,
    /// Whether a chunk runs along the reduced elements rather than across neighbouring results.
    along: bool,
}

impl GenericReduce {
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
    fn fetch<'a, C: ComputeType>(&self, input: ByteCells<'a>, view: Placement, buffer: &'a [Cell<C>]) -> &'a [Cell<C>] {
        let count = view.grid.rows * view.grid.columns;
        if self.dtype == C::DTYPE && view.grid.is_dense() {
            return &input.of()[view.offset..][..count];
        }
        C::widen(self.dtype, view.within(input), buffer);
        &buffer[..count]
    }

    /// The views of the chunks that make the result whose first element is at `first`.
    fn chunks(&self, first: usize) -> impl Iterator<Item = Placement> {
        let last = self.reduced.rank() - 1;
        let (length, column_stride) = (self.reduced.shape[last], self.reduced.strides[last]);
        let starts = (0..self.reduced.len())
            .step_by(length)
            .flat_map(move |row| (0..length).step_by(CHUNK).map(move |at| (row, at)));
        starts.map(move |(row, at)| {
            let grid = Grid { rows: 1, columns: CHUNK.min(length - at), row_stride: 0, column_stride };
            Placement { grid, offset: first + self.reduced.position(row + at) }
        })
    }

    fn run_tiles<C: ComputeType>(&self, context: &Context<'_>, tiles: Range<usize>, scratch: ByteCells<'_>) {
        let (totals, buffer) = scratch.of::<C>()[..2 * CHUNK].split_at(CHUNK);
        let (op, start) = self.op.combiner(self.dtype);
        let combine = |totals: &[Cell<C>], values: &[Cell<C>]| {
            C::binary(context.isa, op, &totals[..values.len()], values, &totals[..values.len()]);
        };
        for tile in tiles.map(|index| self.results.get(index)) {
            let first = tile.of(0);
            let results = &totals[..tile.rows * tile.columns];
            if self.along {
                let mut live = self.reduced.shape[self.reduced.rank() - 1].min(CHUNK);
                cells::fill(&totals[..live], C::from_scalar(start));
                self.chunks(first.offset).for_each(|view| combine(totals, self.fetch(context.inputs[0], view, buffer)));
                while live > 1 {
                    let kept = live.next_power_of_two() / 2;
                    combine(totals, &totals[kept..live]);
                    live = kept;
                }
            } else {
                cells::fill(results, C::from_scalar(start));
                for index in 0..self.reduced.len() {
                    combine(
                        totals,
                        self.fetch(context.inputs[0], first.moved_by(self.reduced.position(index)), buffer),
                    );
                }
            }
            if self.op == Reduction::Mean {
                cells::fill(&buffer[..results.len()], C::from_scalar(Scalar::Int(self.reduced.len().max(1) as i128)));
                C::binary(context.isa, Binary::Div, results, &buffer[..results.len()], results);
            }
            C::narrow(self.dtype, results, tile.of(1).within(context.output()));
        }
    }

    #[allow(clippy::eq_op)]
    fn find_indices<C: ComputeType>(&self, context: &Context<'_>, tiles: Range<usize>, scratch: ByteCells<'_>) {
        for tile in tiles.map(|index| self.results.get(index)) {
            let chunks =
                self.chunks(tile.of(0).offset).map(|view| self.fetch(context.inputs[0], view, scratch.of::<C>()));
            let values = chunks.flatten().map(Cell::get).enumerate();
            // The first NaN beats everything, as in NumPy.
            let best = values.reduce(|best, next| {
                let holds = if self.op == Reduction::ArgMax { best.1 >= next.1 } else { best.1 <= next.1 };
                if holds || best.1 != best.1 { best } else { next }
            });
            context.output().of()[tile.of(1).offset].set(best.map_or(0, |(index, _)| index as i64));
        }
    }
}

// SAFETY: a task writes its own tiles of the output, and its thread's scratch.
#[allow(unsafe_code)]
unsafe impl CpuKernel for GenericReduce {
    fn scratch_per_thread(&self) -> usize {
        2 * CHUNK * with_compute_type!(self.dtype, |C| size_of::<C>())
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        let is_arg = matches!(self.op, Reduction::ArgMax | Reduction::ArgMin);
        ensure!(!(is_arg && self.reduced.is_empty()), InvalidInput, "an empty axis has no largest or smallest element");
        let cycles = self.results.elements() * self.reduced.len() / 2 + 100;
        context.parallel_for(self.results.count(), cycles, |context, tiles, thread| {
            with_compute_type!(self.dtype, |C| match is_arg {
                true => self.find_indices::<C>(context, tiles, context.thread_scratch(thread)),
                false => self.run_tiles::<C>(context, tiles, context.thread_scratch(thread)),
            })
        });
        Ok(())
    }
}
