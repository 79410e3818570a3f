//! What gathers and scatters share: the order in which they take their look-ups, and turning indices into positions.
//!
//! The axes of the look-ups and of their slices are walked together, in the memory order of the **values**: the output
//! of a gather, or the updates of a scatter. So a gather along an inner axis still reads and writes row by row.

use std::cell::Cell;
use std::cmp::Reverse;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use bytemuck::Pod;
use tenstow_core::primitive::GatherViews;
use tenstow_core::{BadIndex, DType, Launch, Layout, Result};

use crate::cells::ByteCells;
use crate::context::Context;
use crate::simd::{prefetch, vectorized};
use crate::view::{Walk, copy_runs};

/// The most look-ups in a line.
const MOST_LOOKUPS: usize = 256;
/// The same where they are [picked](pick), which takes no list of positions.
const MOST_PICKED: usize = 1024;
/// The most elements in a line, so that threads can share a few large slices.
const MOST_ELEMENTS: usize = 1 << 14;
/// The length from which an axis is worth a loop of its own.
const LONG: usize = 16;

/// An axis of the look-ups or of their slices.
#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    /// The strides in the values, the indices and the table.
    strides: [usize; 3],
}

impl Axis {
    const SINGLE: Self = Self { size: 1, strides: [1, 0, 1] };

    /// Whether two look-ups along the axis may address one element.
    fn may_collide(&self) -> bool {
        self.strides[2] == 0
    }
}

/// Look-ups whose values are evenly spaced. Each takes a run of elements. Positions count elements.
#[derive(Clone, Copy)]
pub struct Line<'a> {
    /// Where each run starts in the table.
    positions: &'a [usize],
    /// Where the first run starts in the values, and the distance to the next.
    start: usize,
    step: usize,
    pub run: usize,
    /// The distance between the elements of a run, in the values and in the table.
    pub run_steps: [usize; 2],
}

impl Line<'_> {
    /// Where each run starts in the values and in the table.
    #[inline(always)]
    pub fn starts(&self) -> impl Iterator<Item = [usize; 2]> {
        let (start, step) = (self.start, self.step);
        self.positions.iter().enumerate().map(move |(index, &position)| [start + index * step, position])
    }

    /// Calls `visit(value, element)` for each value and its element of the table, in order.
    #[inline(always)]
    pub fn each<T: Pod>(&self, values: ByteCells<'_>, table: ByteCells<'_>, visit: impl Fn(&Cell<T>, &Cell<T>)) {
        let (values, table, Self { run, run_steps: [value_step, table_step], .. }) = (values.of(), table.of(), *self);
        if (run, self.step) == (1, 1) {
            for (value, &position) in values[self.start..][..self.positions.len()].iter().zip(self.positions) {
                visit(value, &table[position]);
            }
        } else if run == 1 {
            self.starts().for_each(|[value, position]| visit(&values[value], &table[position]));
        } else {
            for [value, position] in self.starts() {
                if (value_step, table_step) == (1, 1) {
                    values[value..][..run].iter().zip(&table[position..][..run]).for_each(|(a, b)| visit(a, b));
                } else {
                    (0..run).for_each(|at| visit(&values[value + at * value_step], &table[position + at * table_step]));
                }
            }
        }
    }

    /// Copies elements of `size` bytes from the table to the values if it `GATHERS`, and otherwise the other way.
    pub fn copy<const GATHERS: bool>(&self, size: usize, values: ByteCells<'_>, table: ByteCells<'_>) {
        #[inline(always)]
        fn one<T: Copy, const GATHERS: bool>(value: &Cell<T>, element: &Cell<T>) {
            if GATHERS { value.set(element.get()) } else { element.set(value.get()) }
        }
        match size {
            _ if self.run > 1 && self.run_steps == [1, 1] => {
                let (to, from) = if GATHERS { (values, table) } else { (table, values) };
                let starts =
                    self.starts().map(|[a, b]| if GATHERS { [a * size, b * size] } else { [b * size, a * size] });
                copy_runs(to, from, self.run * size, starts);
            }
            1 => self.each(values, table, one::<u8, GATHERS>),
            2 => self.each(values, table, one::<u16, GATHERS>),
            4 => self.each(values, table, one::<u32, GATHERS>),
            _ => self.each(values, table, one::<u64, GATHERS>),
        }
    }
}

type Pick = fn(&Context<'_>, [usize; 3], usize, usize) -> bool;

/// Gathers `count` elements from a row of `size`, and returns false at a bad index. The array says where the output, the
/// indices and the row start. Reading all three at once hides their waits for memory behind each other.
fn pick<I: Pod + Into<i64>, T: Pod>(context: &Context<'_>, starts: [usize; 3], count: usize, size: usize) -> bool {
    let out = &context.output().of::<T>()[starts[0]..][..count];
    let row = context.inputs[0].of::<T>().get(starts[2]..starts[2] + size).unwrap_or_default();
    for (to, given) in out.iter().zip(&context.inputs[1].of::<I>()[starts[1]..][..count]) {
        let index = Into::<i64>::into(given.get()) as usize;
        if index < row.len() {
            to.set(row[index].get());
        } else if let Some(from) = index.checked_sub(row.len().wrapping_neg()).and_then(|index| row.get(index)) {
            to.set(from.get());
        } else {
            return false;
        }
    }
    true
}

/// The look-ups of one launch, cut into [lines](Line).
pub struct Lookups {
    views: GatherViews,
    /// Where each line starts: in the values, the indices and the table, and then along `line` and along `run`.
    starts: [Layout; 5],
    line: Axis,
    run: Axis,
    /// The look-ups in a full line.
    most: usize,
    /// How many successive lines may address one element.
    group: usize,
    index_dtype: DType,
    /// The bytes of an element.
    size: usize,
    /// The distance between a panel's columns, if the table is the transpose of a packed matmul weight.
    panel_step: usize,
    /// For a gather of single elements from rows, what takes a whole line in one pass.
    pick: Option<Pick>,
}

impl Lookups {
    pub fn of_gather(batch_axes: usize, launch: Launch<'_>) -> Self {
        Self::new(GatherViews::new(batch_axes, launch), launch, false)
    }

    /// The look-ups of a scatter, in which those that may collide keep their order. There must be some updates.
    pub fn of_scatter(batch_axes: usize, launch: Launch<'_>) -> Self {
        Self::new(GatherViews::of_scatter(batch_axes, launch), launch, true)
    }

    fn new(views: GatherViews, launch: Launch<'_>, scatters: bool) -> Self {
        let is_ordered = |axis: &Axis| scatters && axis.may_collide();
        let mut axes = in_memory_order(&views, is_ordered);
        let is_run = |axis: &mut Axis| {
            axis.strides[1] == 0 && !is_ordered(axis) && (axis.strides == [1, 0, 1] || axis.size >= LONG)
        };
        let run = axes.pop_if(is_run).unwrap_or(Axis::SINGLE);
        // The axis of the lines goes inside all that follow it, which must not change the order of collisions.
        let may_go_inside = |&at: &usize| !is_ordered(&axes[at]) || !axes[at + 1..].iter().any(is_ordered);
        let chosen = (0..axes.len()).filter(may_go_inside).max_by_key(|&at| (axes[at].size * run.size).min(4 * LONG));
        let chosen = chosen.unwrap_or_else(|| {
            axes.push(Axis::SINGLE);
            0
        });
        let (line, is_plain) = (axes[chosen], views.indexed.strides[..] == [1] && views.panel_width.is_none());
        let picks = !scatters && is_plain && run.size == 1 && line.strides == [1, 1, 0];
        let most = (MOST_ELEMENTS / run.size).clamp(1, if picks { MOST_PICKED } else { MOST_LOOKUPS });
        axes.push(run);

        let mut starts: [Layout; 5] = Default::default();
        starts.iter_mut().zip(&views.starts).for_each(|(start, view)| start.offset = view.offset);
        for (at, &Axis { size, strides: [value, index, table] }) in axes.iter().enumerate() {
            let (is_line, is_run) = (at == chosen, at + 1 == axes.len());
            let piece = if is_run { MOST_ELEMENTS } else { [1, most][usize::from(is_line)] }.min(size);
            for (start, stride) in starts.iter_mut().zip([value, index, table, is_line.into(), is_run.into()]) {
                start.shape.push(size.div_ceil(piece));
                start.strides.push((stride * piece) as isize);
            }
        }
        let shape = &starts[0].shape;
        let apart = axes.iter().zip(shape).take_while(|&(axis, &size)| size == 1 || !is_ordered(axis)).count();
        let group = shape[apart..].iter().product();
        Layout::merge_axes(&mut starts, 0);
        let (table, index_dtype) = (&launch.inputs[0], launch.inputs[1].dtype);
        let pick: [Pick; 4] = match index_dtype {
            DType::I32 => [pick::<i32, u8>, pick::<i32, u16>, pick::<i32, u32>, pick::<i32, u64>],
            _ => [pick::<i64, u8>, pick::<i64, u16>, pick::<i64, u32>, pick::<i64, u64>],
        };
        let pick = picks.then_some(pick[table.dtype.size().ilog2() as usize]);
        let panel_step = table.packing.adjacent_rows(table.dtype);
        Self { views, starts, line, run, most, group, index_dtype, size: table.dtype.size(), panel_step, pick }
    }

    /// Calls `work` on every line, in parallel where they cannot collide, unless a gather can [`pick`] its elements. It
    /// skips some lines if an index is out of range.
    pub fn share_out(&self, context: &Context<'_>, work: impl Fn(&Context<'_>, &Line<'_>) + Sync) -> Result<()> {
        let all_valid = AtomicBool::new(true);
        let cycles = self.line.size.min(self.most) * (2 + self.run.size.min(MOST_ELEMENTS) / 2) + 50;
        context.parallel_for(self.starts[0].len() / self.group, self.group * cycles, |context, groups, _| {
            let lines = groups.start * self.group..groups.end * self.group;
            if !self.each_line(context, lines, &|line| work(context, line)) {
                all_valid.store(false, Ordering::Relaxed);
            }
        });
        if all_valid.into_inner() { Ok(()) } else { self.first_error(context) }
    }

    /// Calls `work` on each of `lines`, and returns false at one that has a bad index.
    fn each_line(&self, context: &Context<'_>, lines: Range<usize>, work: &dyn Fn(&Line<'_>)) -> bool {
        let (mut positions, run_steps) = ([0; MOST_LOOKUPS], [self.run.strides[0], self.run.strides[2]]);
        for [start, row, batch, along_line, along_run] in Walk::new(self.starts.each_ref(), lines) {
            let count = self.most.min(self.line.size - along_line);
            if let Some(pick) = self.pick {
                self.prefetch_next_row(context, batch, along_line..along_line + count);
                if pick(context, [start, row, batch], count, self.views.indexed.shape[0]) {
                    continue;
                }
                return false;
            }
            let positions = &mut positions[..count];
            let are_valid = vectorized!(context.isa, |_simd| match self.index_dtype {
                DType::I32 => self.locate::<i32>(&context.inputs[1].of()[row..], batch, positions),
                _ => self.locate::<i64>(&context.inputs[1].of()[row..], batch, positions),
            });
            if !are_valid {
                return false;
            }
            let run = MOST_ELEMENTS.min(self.run.size - along_run);
            work(&Line { positions, start, step: self.line.strides[0], run, run_steps });
        }
        true
    }

    /// Asks for as much of the table's next row as `lookups` are of the look-ups into the row at `start`. Those read it
    /// in no order that the processor could foresee.
    fn prefetch_next_row(&self, context: &Context<'_>, start: usize, lookups: Range<usize>) {
        let next = self.starts[2].strides.iter().rfind(|&&stride| stride != 0).map(|&stride| start + stride as usize);
        let bytes = self.views.indexed.shape[0] * self.size;
        // Few look-ups would not use most of it.
        if let Some(next) = next.filter(|_| bytes <= 16 * self.line.size && bytes <= 1 << 16) {
            let row = context.inputs[0].of::<u8>().as_ptr().wrapping_add(next * self.size);
            let [first, end] = [lookups.start, lookups.end].map(|lookup| lookup * bytes / self.line.size);
            (first..end).step_by(64).for_each(|byte| prefetch(row.wrapping_add(byte).cast()));
        }
    }

    /// Sets the positions in the table of one line, and returns whether all of its indices are in range.
    #[inline(always)]
    fn locate<I: Copy + Into<i64>>(&self, indices: &[Cell<I>], batch: usize, positions: &mut [usize]) -> bool {
        let (GatherViews { indexed, index_stride, panel_width, slice, .. }, [_, step, batch_step]) =
            (&self.views, self.line.strides);
        let mut next = batch;
        for position in positions.iter_mut() {
            (*position, next) = (next, next.wrapping_add(batch_step));
        }
        let mut are_valid = true;
        for (axis, (&size, &stride)) in indexed.shape.iter().zip(&indexed.strides).enumerate() {
            // Without a branch, the loops become vectors.
            let mut resolve = |given: &Cell<I>| {
                let given: i64 = given.get().into();
                let index = given.wrapping_add(given >> 63 & size as i64) as usize;
                are_valid &= index < size;
                index
            };
            let indices = &indices[axis * index_stride..];
            if let Some(width) = *panel_width {
                for (at, position) in positions.iter_mut().enumerate() {
                    let index = resolve(&indices[at * step]).min(size);
                    *position += index / width * width * slice[1].len() + index % width * self.panel_step;
                }
            } else if step == 1 {
                let indices = &indices[..positions.len()];
                for (position, given) in positions.iter_mut().zip(indices) {
                    *position = position.wrapping_add(resolve(given).wrapping_mul(stride as usize));
                }
            } else {
                for (at, position) in positions.iter_mut().enumerate() {
                    *position = position.wrapping_add(resolve(&indices[at * step]).wrapping_mul(stride as usize));
                }
            }
        }
        are_valid
    }

    /// The error of the first bad index, which is the same whichever thread met one.
    #[cold]
    fn first_error(&self, context: &Context<'_>) -> Result<()> {
        let GatherViews { starts, indexed, index_stride, .. } = &self.views;
        for [_, row, _] in Walk::new(starts.each_ref(), 0..starts[0].len()) {
            for (axis, &size) in indexed.shape.iter().enumerate() {
                let given = match self.index_dtype {
                    DType::I32 => context.inputs[1].of::<i32>()[row + axis * index_stride].get().into(),
                    _ => context.inputs[1].of::<i64>()[row + axis * index_stride].get(),
                };
                BadIndex::resolve(given, size)?;
            }
        }
        Ok(())
    }
}

/// The axes of the look-ups and of their slices, merged, in the memory order of the values. Those that are ordered stay
/// in their own order.
fn in_memory_order(views: &GatherViews, is_ordered: impl Fn(&Axis) -> bool) -> Vec<Axis> {
    let (GatherViews { starts, slice: [values, table], .. }, mut axes) = (views, Vec::new());
    for (axis, &size) in starts[0].shape.iter().enumerate() {
        axes.push(Axis { size, strides: starts.each_ref().map(|view| view.strides[axis] as usize) });
    }
    for (axis, &size) in values.shape.iter().enumerate().filter(|&(_, &size)| size > 1) {
        axes.push(Axis { size, strides: [values.strides[axis] as usize, 0, table.strides[axis] as usize] });
    }
    let mut ordered = axes.clone().into_iter().filter(&is_ordered);
    axes.sort_by_key(|axis| Reverse(axis.strides[0]));
    axes.iter_mut().filter(|axis| is_ordered(axis)).for_each(|axis| *axis = ordered.next().unwrap_or(*axis));
    axes.dedup_by(|inner, outer| {
        let merges = outer.strides == inner.strides.map(|stride| stride * inner.size);
        if merges {
            *outer = Axis { size: outer.size * inner.size, strides: inner.strides };
        }
        merges
    });
    axes
}
