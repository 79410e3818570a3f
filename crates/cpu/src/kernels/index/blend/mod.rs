//! Weighted sums of a table's rows, along one axis or two. A **line** is the results along the last such axis.

mod columns;
mod staged;
mod taps;

use std::cell::Cell;
use std::ops::Range;

use columns::{TOGETHER, blend_columns};
use fearless_simd::prelude::*;
use staged::{COLUMNS, blend_staged};
use taps::{Element, Taps, Term, Terms, blend_rows};
use tenstow_core::primitive::{BlendAxis, BlendViews};
use tenstow_core::{DType, Launch, Layout, Result};

use crate::cells::{ByteCells, copy, fill};
use crate::context::{Context, CpuKernel};
use crate::simd::{MAX_LANES, Native, vectorized};
use crate::view::{Grid, Walk};

/// The most results of a line in one item of work.
const PIECE: usize = 512;
/// The most elements in a line of the table or of the output that is staged in scratch.
const MOST_STAGED: usize = 1 << 14;

#[derive(Clone, Copy, PartialEq)]
enum Method {
    /// Each result is made from all of its terms, with vectors along its row if that is long enough.
    Rows,
    /// One axis is blended, a few columns at a time.
    Columns,
    /// The outer axis is blended into scratch with vectors, and the inner one from there. So an image with few channels
    /// is read once, and nothing of its size is written.
    Staged,
    /// Each result is one element of a dense line, with one weight for all, as when the nearest pixel is taken.
    Single,
}

pub struct Blend {
    views: BlendViews,
    /// Where each line starts, in the order of [`BlendViews::starts`].
    lines: [Layout; 6],
    /// The results in a line, and the distance between them in each view.
    length: usize,
    advance: [usize; 6],
    /// How many lines of one column are blended together, as if they were the columns of one.
    together: usize,
    method: Method,
    of_bytes: bool,
    largest: bool,
}

impl Blend {
    pub fn new(largest: bool, launch: Launch<'_>) -> Self {
        let (mut views, of_bytes) = (BlendViews::new(launch), launch.inputs[0].dtype == DType::U8);
        let (BlendViews { starts, outer, inner, width, steps }, last) = (&views, views.starts[0].rank() - 1);
        let (length, advance) = (starts[0].shape[last], starts.each_ref().map(|view| view.strides[last] as usize));
        let mut lines = starts.each_ref().map(|view| view.select_axes(0..last));
        Layout::merge_axes(&mut lines, 1);
        // The table's rows are adjacent, and most of them are needed.
        let is_plain_line = (*width == 1 || steps[0] == 1)
            && inner.stride == *width
            && inner.size * width >= MAX_LANES
            && inner.size <= 16 * length * inner.taps;
        let last = lines[0].rank() - 1;
        let shares_taps = *width == 1 && lines[4..].iter().all(|view| view.strides[last] == 0);
        let has_neighbours = shares_taps && lines[0].shape[last] >= COLUMNS / 2;
        let fits = inner.size.max(length) * width <= MOST_STAGED;
        let is_single = [*width, inner.taps, outer.map_or(1, |axis| axis.taps), inner.stride] == [1; 4]
            && [advance[1], advance[4], advance[5]] == [1, 1, 0];
        let method = match outer {
            _ if largest || *steps == [1, 1] && *width >= MAX_LANES => Method::Rows,
            _ if is_single && !of_bytes => Method::Single,
            _ if is_plain_line && fits && (outer.is_some() || has_neighbours || *width > 2) => Method::Staged,
            None if !of_bytes => Method::Columns,
            _ => Method::Rows,
        };
        let together = if has_neighbours && method == Method::Staged { COLUMNS } else { 1 };
        if shares_taps && method == Method::Columns {
            (views.width, views.steps) = (lines[0].shape[last], [0, 1].map(|view| lines[view].strides[last] as usize));
            lines = lines.map(|view| view.select_axes(0..last));
        }
        Self { views, lines, length, advance, together, method, of_bytes, largest }
    }

    /// The number of taps along each axis.
    fn tap_counts(&self) -> [usize; 2] {
        [self.views.outer.map_or(1, |axis| axis.taps), self.views.inner.taps]
    }

    /// How many items of work a line has along its results, and along its columns.
    fn pieces(&self) -> [usize; 2] {
        match self.method {
            Method::Rows => [self.length.div_ceil(self.results_in_piece()), 1],
            Method::Columns => [self.length.div_ceil(PIECE), self.views.width.div_ceil(TOGETHER)],
            Method::Staged | Method::Single => [1, 1],
        }
    }

    fn results_in_piece(&self) -> usize {
        (MAX_LANES * PIECE / self.views.width).clamp(1, PIECE)
    }

    /// The terms of a line along the outer axis.
    #[inline(always)]
    fn outer_terms<'a>(&self, context: &Context<'_>, line: &[usize; 6], room: Terms<'a>) -> Terms<'a> {
        let Some(axis) = self.views.outer else {
            room[0].set(Term::WHOLE);
            return room;
        };
        Taps::new(context, axis).list([line[2], line[3]], room)
    }

    #[inline(always)]
    fn by_rows<S: Native, T: Element, const LARGEST: bool>(
        &self,
        simd: S,
        context: &Context<'_>,
        items: Range<usize>,
        scratch: ByteCells<'_>,
    ) {
        let (BlendViews { inner, width, steps, .. }, piece) = (&self.views, self.results_in_piece());
        let (taps, ([outer_room, room], _)) = (Taps::new(context, *inner), Term::rooms(scratch, self.tap_counts()));
        let (table, out, [pieces, _]) = (context.inputs[0].of::<T>(), context.output().of::<f32>(), self.pieces());
        let lines = items.start / pieces..items.end.div_ceil(pieces);
        for (index, line) in lines.clone().zip(Walk::new(self.lines.each_ref(), lines)) {
            let [first, end] = [items.start, items.end].map(|item| item.saturating_sub(index * pieces) * piece);
            let (table, outer) =
                (table.get(line[0]..).unwrap_or_default(), self.outer_terms(context, &line, outer_room));
            for result in first..end.min(self.length) {
                let [to, indices, weights] = [1, 4, 5].map(|view| line[view] + result * self.advance[view]);
                let terms = [outer, taps.list([indices, weights], room)];
                if *steps == [1, 1] && *width >= S::f32s::LEN {
                    blend_rows::<S, T, LARGEST>(simd, table, terms, &out[to..][..*width]);
                } else {
                    for column in 0..*width {
                        out[to + column * steps[1]].set(blend_one::<T, LARGEST>(table, column * steps[0], terms));
                    }
                }
            }
        }
    }

    fn singly(&self, context: &Context<'_>, lines: Range<usize>, scratch: ByteCells<'_>) {
        let (([room, _], _), inner) = (Term::rooms(scratch, self.tap_counts()), self.views.inner);
        for line in Walk::new(self.lines.each_ref(), lines) {
            let (mut from, mut weight) = (&[][..], 0.0);
            if let Some(term) = self.outer_terms(context, &line, room).first().map(Cell::get) {
                from = context.floats(0).get(line[0] + term.at..line[0] + term.at + inner.size).unwrap_or_default();
                weight = term.weight * context.floats(inner.input + 1)[line[5]].get();
            }
            let indices = &context.inputs[inner.input].of::<i32>()[line[4]..][..self.length];
            for (to, index) in context.output().of()[line[1]..][..self.length].iter().zip(indices) {
                to.set(from.get(index.get() as usize).map_or(0.0, |from| weight * from.get()));
            }
        }
    }

    fn by_columns(&self, context: &Context<'_>, items: Range<usize>) {
        let (BlendViews { inner, width, steps, .. }, [down, across]) = (&self.views, self.pieces());
        for item in items {
            let (first, column) = (item % down * PIECE, item / down % across * TOGETHER);
            let start = |view: usize| self.lines[view].position(item / down / across) + first * self.advance[view];
            let grid = self.results(PIECE.min(self.length - first), TOGETHER.min(width - column), steps[1]);
            let to = grid.over(context.output().of(), start(1) + column * steps[1]);
            let table = context.floats(0).get(start(0) + column * steps[0]..).unwrap_or_default();
            blend_columns(
                Taps::new(context, *inner),
                [4, 5].map(start),
                [self.advance[4], self.advance[5]],
                table,
                steps[0],
                to,
            );
        }
    }

    /// Some results of a line in the output, whose columns are `step` apart.
    fn results(&self, rows: usize, columns: usize, step: usize) -> Grid {
        Grid { rows, columns, row_stride: self.advance[1] as isize, column_stride: step as isize }
    }

    /// The floats of scratch for lines after the outer blend, for the same side by side, and for their results.
    fn stages(&self) -> [usize; 3] {
        let (columns, size) = (self.together * self.views.width, self.views.inner.size);
        [if self.together > 1 { size } else { 0 }, size, self.length].map(|rows| rows * columns + COLUMNS)
    }

    fn staged<T: Element>(&self, context: &Context<'_>, items: Range<usize>, scratch: ByteCells<'_>) {
        let (BlendViews { inner, width, steps, .. }, last, isa) = (&self.views, self.lines[0].rank() - 1, context.isa);
        let (([room, _], stages), whole) = (Term::rooms(scratch, self.tap_counts()), [Cell::new(Term::WHOLE)]);
        let [apart, table, results] =
            stages.split(self.stages().map(|len| len * size_of::<f32>())).map(ByteCells::of::<f32>);
        // Vectors reach into these, and whatever lay there might be slow to multiply.
        fill(apart, 0.0);
        fill(&table[table.len() - COLUMNS..], 0.0);
        let (columns, neighbours) = (self.together * width, self.lines[0].shape[last]);
        let (taps, groups) =
            (Taps::new(context, BlendAxis { stride: columns, ..*inner }), neighbours.div_ceil(self.together));
        for item in items {
            let (start, along) = (item / groups * neighbours, item % groups * self.together);
            let (count, first) =
                (self.together.min(neighbours - along), self.lines.each_ref().map(|view| view.position(start + along)));
            let blended = if self.together > 1 { apart } else { table };
            for (index, to) in blended.chunks_exact(inner.size * width).take(count).enumerate() {
                let line = std::array::from_fn(|view| first[view] + index * self.lines[view].strides[last] as usize);
                let from = context.inputs[0].of::<T>().get(line[0]..).unwrap_or_default();
                let terms = [&whole[..], self.outer_terms(context, &line, room)];
                vectorized!(isa, |simd| blend_rows::<_, T, false>(simd, from, terms, to));
            }
            let mut to = self.results(self.length, *width, steps[1]);
            if self.together > 1 {
                let lines = Grid::rows(COLUMNS, inner.size, inner.size).over(apart, 0);
                lines.transposed().copy_to(isa, Grid::rows(inner.size, COLUMNS, COLUMNS).over(table, 0));
                (to.columns, to.column_stride) = (count, self.lines[1].strides[last]);
            }
            let starts = [[first[4], first[5]], [self.advance[4], self.advance[5]]];
            vectorized!(isa, |simd| blend_staged(simd, taps, starts, table, self.length, results));
            let (from, to) = (
                Grid::rows(self.length, to.columns, columns).over(results, 0),
                to.over(context.output().of(), first[1]),
            );
            if from.grid.is_dense() && to.grid.is_dense() {
                let len = self.length * to.grid.columns;
                copy(&results[..len], &to.cells[to.offset..][..len]);
            } else {
                from.copy_to(isa, to);
            }
        }
    }
}

/// What [`blend_rows`] gives in one column.
fn blend_one<T: Element, const LARGEST: bool>(table: &[Cell<T>], column: usize, [outer, inner]: [Terms<'_>; 2]) -> f32 {
    let mut total = if LARGEST { f32::NEG_INFINITY } else { 0.0 };
    for outer in outer.iter().map(Cell::get) {
        for inner in inner.iter().map(Cell::get) {
            let term = outer.weight * inner.weight * table[outer.at + inner.at + column].get().into();
            total = match LARGEST {
                true if term > total || term.is_nan() => term,
                true => total,
                false => total + term,
            };
        }
    }
    total
}

// SAFETY: a task writes its own results of the output, or its own columns of them, and its thread's scratch.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Blend {
    fn scratch_per_thread(&self) -> usize {
        let terms = self.tap_counts().iter().sum::<usize>() * size_of::<Term>();
        match self.method {
            Method::Rows | Method::Single => terms,
            Method::Columns => 0,
            Method::Staged => terms + self.stages().iter().sum::<usize>() * size_of::<f32>(),
        }
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        let ([outer, inner], pieces, width) =
            (self.tap_counts(), self.pieces().iter().product::<usize>(), self.views.width);
        let line_cycles = match self.method {
            Method::Rows => self.length * (outer.saturating_mul(inner).min(1 << 10) + 1) * (width / 8 + 4),
            Method::Columns | Method::Single => self.length * (inner + 1) * width,
            Method::Staged => (self.length * (inner + 1) + self.views.inner.size * outer) * width / 2,
        };
        let neighbours = self.lines[0].shape.last().copied().unwrap_or(1);
        let groups = self.lines[0].len() / neighbours * neighbours.div_ceil(self.together);
        context.parallel_for(groups * pieces, line_cycles * self.together / pieces, |context, items, thread| {
            let (isa, scratch) = (context.isa, context.thread_scratch(thread));
            match (self.method, self.of_bytes, self.largest) {
                (Method::Single, ..) => self.singly(context, items, scratch),
                (Method::Columns, ..) => self.by_columns(context, items),
                (Method::Staged, true, _) => self.staged::<u8>(context, items, scratch),
                (Method::Staged, false, _) => self.staged::<f32>(context, items, scratch),
                (_, true, _) => vectorized!(isa, |simd| self.by_rows::<_, u8, false>(simd, context, items, scratch)),
                (.., true) => vectorized!(isa, |simd| self.by_rows::<_, f32, true>(simd, context, items, scratch)),
                _ => vectorized!(isa, |simd| self.by_rows::<_, f32, false>(simd, context, items, scratch)),
            }
        });
        Ok(())
    }
}
