//! Scans. Rows that lie side by side, or are short, advance together, a step at a time; others are taken one by one.

use std::cell::Cell;
use std::ops::Range;

use tenstow_core::primitive::{Binary, Reduction};
use tenstow_core::{DType, Launch, Layout, Result};

use crate::cells::{self, ByteCells};
use crate::context::{Context, CpuKernel};
use crate::elementwise::{ComputeType, dense, with_compute_type};
use crate::view::{Grid, Placement, Tiles, Walk};

/// The most elements that are combined at once.
const CHUNK: usize = 1024;

/// Where the rows start, in the output and in the input.
enum Rows {
    OneByOne(Box<[Layout; 2]>),
    Together(Box<Tiles>),
}

pub struct Cumulative {
    rows: Rows,
    /// The distance between the elements of a row, in the output and in the input.
    steps: [isize; 2],
    length: usize,
    dtype: DType,
    op: Reduction,
    exclusive: bool,
}

impl Cumulative {
    pub fn new(op: Reduction, exclusive: bool, launch: Launch<'_>) -> Self {
        let (views, dtype) = ([&launch.output().layout, &launch.inputs[0].layout], launch.output().dtype);
        let last = views[0].rank() - 1;
        let (length, steps) = (views[0].shape[last], views.map(|view| view.strides[last]));
        let mut starts = views.map(|view| view.select_axes(0..last));
        let (count, is_plain) = (starts[0].len(), matches!(op.combiner(dtype).0, Binary::Add | Binary::Mul));
        let rows = if count >= 8 && (steps[0].abs() >= 8 || length < 16 || !is_plain) {
            // Long lines of memory are read fastest, but threads need several tiles.
            Rows::Together(Box::new(Tiles::new(&mut starts, (count / 2).clamp(CHUNK / 4, CHUNK))))
        } else {
            Layout::merge_axes(&mut starts, 0);
            Rows::OneByOne(Box::new(starts))
        };
        Self { rows, steps, length, dtype, op, exclusive }
    }

    /// The elements of `view` where they lie, if they are dense and of their compute type.
    fn in_place<'a, C: ComputeType>(&self, bytes: ByteCells<'a>, view: Placement) -> Option<&'a [Cell<C>]> {
        let Placement { grid, offset } = view;
        (self.dtype == C::DTYPE && grid.is_dense()).then(|| &bytes.of()[offset..][..grid.rows * grid.columns])
    }

    /// The elements of a view of the input, in place or widened into `buffer`.
    fn read<'a, C: ComputeType>(&self, context: &Context<'a>, view: Placement, buffer: &'a [Cell<C>]) -> &'a [Cell<C>] {
        self.in_place(context.inputs[0], view).unwrap_or_else(|| {
            C::widen(self.dtype, view.within(context.inputs[0]), buffer);
            &buffer[..view.grid.rows * view.grid.columns]
        })
    }

    /// A view that lies `count` elements further along the rows.
    fn moved(&self, view: usize, Placement { grid, offset }: Placement, count: usize) -> Placement {
        Placement { grid, offset: offset.wrapping_add_signed(count as isize * self.steps[view]) }
    }

    /// Scans rows that lie side by side. Each step combines the output of the one before with the input, where they lie.
    fn scan_dense(&self, context: &Context<'_>, starts: [Placement; 2]) {
        let ((op, identity), size) = (self.op.combiner(self.dtype), self.dtype.size());
        let (bytes, skipped) = (starts[0].grid.rows * starts[0].grid.columns * size, usize::from(self.exclusive));
        let at = |view: usize, step: usize| {
            [context.output(), context.inputs[0]][view].part(self.moved(view, starts[view], step).offset * size, bytes)
        };
        dense::fill(self.dtype, identity.cast(self.dtype).to_bits(self.dtype), at(0, 0));
        for step in skipped..self.length {
            let arguments = [at(0, step.saturating_sub(1)), at(1, step - skipped)];
            dense::binary(context.isa, op, self.dtype, arguments, at(0, step));
        }
    }

    fn scan_together<C: ComputeType>(&self, context: &Context<'_>, starts: [Placement; 2], scratch: ByteCells<'_>) {
        // Half floats would be rounded at every step.
        if !self.dtype.is_half() && starts.iter().all(|view| view.grid.is_dense()) {
            return self.scan_dense(context, starts);
        }
        let ((op, identity), count) = (self.op.combiner(self.dtype), starts[0].grid.rows * starts[0].grid.columns);
        let (totals, buffer) = (&scratch.of::<C>()[..count], &scratch.of::<C>()[CHUNK..]);
        cells::fill(totals, C::from_scalar(identity));
        for step in 0..self.length {
            if let Some(taken) = step.checked_sub(self.exclusive.into()) {
                C::binary(context.isa, op, totals, self.read(context, self.moved(1, starts[1], taken), buffer), totals);
            }
            C::narrow(self.dtype, totals, self.moved(0, starts[0], step).within(context.output()));
        }
    }

    fn scan_row<C: ComputeType>(&self, context: &Context<'_>, starts: [usize; 2], scratch: ByteCells<'_>) {
        let ((op, identity), buffer) = (self.op.combiner(self.dtype), scratch.of::<C>());
        let mut total = C::from_scalar(identity);
        for start in (0..self.length).step_by(CHUNK) {
            let columns = CHUNK.min(self.length - start);
            let [target, source] = [0, 1].map(|view| {
                let grid = Grid { rows: 1, columns, row_stride: 0, column_stride: self.steps[view] };
                self.moved(view, Placement { grid, offset: starts[view] }, start)
            });
            let (values, direct) = (self.read(context, source, buffer), self.in_place(context.output(), target));
            let totals = direct.unwrap_or(&buffer[CHUNK..]);
            total = match op {
                Binary::Add => self.scan(total, values, totals, C::plus),
                Binary::Mul => self.scan(total, values, totals, C::times),
                _ => self.scan(total, values, totals, |total, value| {
                    let total = [Cell::new(total)];
                    C::binary(context.isa, op, &total, &[Cell::new(value)], &total);
                    total[0].get()
                }),
            };
            if direct.is_none() {
                C::narrow(self.dtype, totals, target.within(context.output()));
            }
        }
    }

    /// Writes the totals of `values` that follow `total`, and returns the total of all.
    #[inline(always)]
    fn scan<C: Copy>(&self, total: C, values: &[Cell<C>], to: &[Cell<C>], combine: impl Fn(C, C) -> C) -> C {
        let exclusive = self.exclusive;
        values.iter().zip(to).fold(total, |before, (value, to)| {
            let after = combine(before, value.get());
            to.set(if exclusive { before } else { after });
            after
        })
    }

    fn scan_some<C: ComputeType>(&self, context: &Context<'_>, items: Range<usize>, scratch: ByteCells<'_>) {
        match &self.rows {
            Rows::OneByOne(starts) => {
                Walk::new(starts.each_ref(), items).for_each(|row| self.scan_row::<C>(context, row, scratch))
            }
            Rows::Together(tiles) => {
                for tile in items.map(|index| tiles.get(index)) {
                    self.scan_together::<C>(context, [tile.of(0), tile.of(1)], scratch);
                }
            }
        }
    }
}

// SAFETY: a task writes its own rows of the output, and reads only those of it; and it writes its thread's scratch.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Cumulative {
    fn max_threads(&self) -> usize {
        match &self.rows {
            Rows::OneByOne(starts) => starts[0].len(),
            Rows::Together(tiles) => tiles.count(),
        }
    }

    fn scratch_per_thread(&self) -> usize {
        let used = match &self.rows {
            Rows::OneByOne(_) => self.length.min(CHUNK),
            Rows::Together(tiles) => tiles.elements(),
        };
        (CHUNK + used) * with_compute_type!(self.dtype, |C| size_of::<C>())
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        let (items, cycles) = match &self.rows {
            Rows::OneByOne(starts) => (starts[0].len(), 3 * self.length + 50),
            Rows::Together(tiles) => (tiles.count(), self.length * (tiles.elements() / 2 + 50)),
        };
        context.parallel_for(items, cycles, |context, items, thread| {
            with_compute_type!(self.dtype, |C| self.scan_some::<C>(context, items, context.thread_scratch(thread)))
        });
        Ok(())
    }
}
