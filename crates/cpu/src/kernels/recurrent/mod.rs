//! RNN, GRU and LSTM over a whole sequence: at each step a product for each gate, and then the cell.
//!
//! Directions and sequences are independent, so a task takes some through all the steps. Where they are too few for the
//! threads and a step is long, the threads also share out the hidden units, and meet after each step.

mod cell;
mod gemv;
mod steps;

use std::ops::Range;

use tenstow_core::primitive::{Recurrence, RecurrenceInputs};
use tenstow_core::{DType, Launch, Layout, Operand, Packing, Result};

use self::steps::{Sequences, Timeline};
use crate::cells::{self, ByteCells, Floats};
use crate::context::{Context, Cpu, CpuKernel};
use crate::elementwise::convert;
use crate::gemm::{Blocking, FloatMicrokernel, GemmShape, Microkernel, RhsForm, TILE_ROWS};
use crate::simd::{Isa, MAX_LANES};
use crate::threads::even_part;
use crate::view::{Grid, Matrices, Matrix, UntypedMatrix};

/// The most sequences in a task.
const MAX_ROWS: usize = 8 * TILE_ROWS;
/// The bytes of weights that stay in the second-level cache from one step to the next.
const CACHED_BYTES: usize = 512 << 10;

/// The arrangement of weights with `hidden` units. Panels are as even as can be, since a GEMV reads their padding too.
pub fn packing(isa: Isa, hidden: usize) -> Packing {
    FloatMicrokernel::packing(isa, hidden.div_ceil(hidden.div_ceil(isa.panel_width())), 2)
}

/// The matrices of states in the shared scratch, each with a row for each sequence of each direction.
#[derive(Clone, Copy)]
enum Plane {
    /// The hidden state before the given step. Even and odd steps have one each.
    Hidden(usize),
    Kept,
    ResetHidden,
}

pub struct Recurrent {
    recurrence: Recurrence,
    optional: RecurrenceInputs,
    inputs: Vec<Layout>,
    outputs: Vec<Layout>,
    /// The matrix of each gate of each direction, with their type, if the kernel has to pack them.
    unpacked: Option<(Matrices, DType)>,
    /// The type of the weights in panels.
    weight_dtype: DType,
    steps: usize,
    batch: usize,
    /// The distance between rows in scratch, which keeps them in cache lines of their own.
    pitch: usize,
    blocking: Blocking,
    row_blocks: usize,
    /// The number of parts into which the hidden units are cut.
    panel_groups: usize,
    is_threaded: bool,
    rhs_scratch: usize,
}

/// What one task computes.
struct Part {
    direction: usize,
    rows: Range<usize>,
    panels: Range<usize>,
    columns: Range<usize>,
}

impl Recurrent {
    pub fn new(cpu: &Cpu, recurrence: &Recurrence, launch: Launch<'_>) -> Self {
        let (weights, out) = (&launch.inputs[1], &launch.output().layout.shape);
        let [steps, directions, batch, hidden] = [0, 1, 2, 3].map(|axis| out[axis]);
        let is_packed = weights.packing != Packing::Strided;
        let Packing::Panels { width, .. } = (if is_packed { weights.packing } else { packing(cpu.isa, hidden) }) else {
            unreachable!("the weights lie in panels")
        };

        let (threads, weight_count) = (cpu.thread_count, recurrence.cell.gates() * hidden * hidden);
        // Reading a weight takes about as long as using it for a few rows.
        let step_cycles = |rows: usize| (weight_count + 256 * hidden) * rows.max(3) / (2 * cpu.isa.tile_lanes());
        let all_cycles = step_cycles(batch).saturating_mul(steps * directions);
        let is_threaded = cpu.threads.tasks_for(all_cycles) > 1;
        // Each block of rows reads all the weights at every step.
        let least_rows = if weight_count * size_of::<f32>() <= CACHED_BYTES { 2 } else { 4 * TILE_ROWS };
        let wanted = if is_threaded { threads.div_ceil(directions) } else { 1 };
        let row_blocks = wanted.min(batch.div_ceil(least_rows)).max(batch.div_ceil(MAX_ROWS));
        let rows = batch.div_ceil(row_blocks);
        let worth = cpu.threads.tasks_for(step_cycles(rows) / recurrence.cell.rounds());
        let panel_groups = (threads / (directions * row_blocks)).min(worth).clamp(1, hidden.div_ceil(width));

        let blocking = Blocking::new(cpu, GemmShape { count: 1, rows, k: hidden, columns: hidden, width });
        let layouts = |operands: &[Operand]| operands.iter().map(|operand| operand.layout.clone()).collect();
        Self {
            recurrence: recurrence.clone(),
            optional: recurrence.inputs(),
            inputs: layouts(launch.inputs),
            outputs: layouts(launch.outputs),
            unpacked: (!is_packed).then(|| (Matrices::new(&weights.layout), weights.dtype)),
            weight_dtype: if is_packed { weights.dtype } else { DType::F32 },
            steps,
            batch,
            pitch: hidden.next_multiple_of(MAX_LANES),
            blocking,
            row_blocks,
            panel_groups,
            is_threaded,
            rhs_scratch: if is_packed { RhsForm::of(weights).scratch_bytes(&blocking) } else { 0 },
        }
    }

    fn directions(&self) -> usize {
        self.recurrence.backwards.len()
    }

    fn task_count(&self) -> usize {
        self.directions() * self.row_blocks * self.panel_groups
    }

    fn part(&self, task: usize) -> Part {
        let (block, Blocking { columns, width, .. }) = (task / self.panel_groups, self.blocking);
        let panels = even_part(columns.div_ceil(width), task % self.panel_groups, self.panel_groups);
        Part {
            direction: block / self.row_blocks,
            rows: even_part(self.batch, block % self.row_blocks, self.row_blocks),
            columns: panels.start * width..columns.min(panels.end * width),
            panels,
        }
    }

    fn plane_len(&self) -> usize {
        self.directions() * self.batch * self.pitch
    }

    /// The bytes of all the planes, after which the shared scratch has the weights that the kernel packs.
    fn plane_bytes(&self) -> usize {
        let cell = self.recurrence.cell;
        (1 + cell.states()).max(2 * cell.rounds()) * self.plane_len() * size_of::<f32>()
    }

    /// A plane from the part's first row on. It is empty if the cell has no use for it.
    fn plane<'a>(&self, context: &Context<'a>, plane: Plane, part: &Part) -> Floats<'a> {
        let index = match plane {
            Plane::Hidden(step) => step % 2,
            Plane::Kept => 2,
            Plane::ResetHidden => 3,
        };
        let first = index * self.plane_len() + (part.direction * self.batch + part.rows.start) * self.pitch;
        context.shared_scratch.part(0, self.plane_bytes()).of().get(first..).unwrap_or_default()
    }

    /// The panels of some gates, counted through the directions.
    fn weights<'a>(&self, context: &Context<'a>, first: usize, count: usize) -> ByteCells<'a> {
        let bytes = self.blocking.packed_len() * self.weight_dtype.size();
        match self.unpacked {
            Some(_) => context.shared_scratch.part(self.plane_bytes() + first * bytes, count * bytes),
            None => context.inputs[1].part(first * bytes, count * bytes),
        }
    }

    /// Packs weights that are not constant into the shared scratch.
    fn pack(&self, context: &Context<'_>, matrices: &Matrices, dtype: DType) {
        let Blocking { k, columns, width, .. } = self.blocking;
        let panels = columns.div_ceil(width);
        context.parallel_for(matrices.count() * panels, k * width, |context, range, _| {
            for (matrix, panel) in range.map(|index| (index / panels, index % panels)) {
                let to = &self.weights(context, matrix, 1).of()[panel * k * width..][..k * width];
                let used = self.blocking.panel_columns(panel).len();
                if used < width {
                    cells::fill(to, 0.0);
                }
                let Matrix::<u8> { grid, offset, .. } =
                    matrices.get(&[], matrix).block(0..k, self.blocking.panel_columns(panel));
                let from = UntypedMatrix { bytes: context.inputs[1], grid, offset };
                convert::widen(context.isa, dtype, from, Grid::rows(k, used, width).over(to, 0));
            }
        });
    }

    /// The part's rows and columns of a first or last state.
    fn state<'a>(layout: &Layout, cells: Floats<'a>, part: &Part) -> Matrix<'a> {
        let (rows, columns) = (layout.shape[1], layout.shape[2]);
        let grid = Grid { rows, columns, row_stride: layout.strides[1], column_stride: layout.strides[2] };
        let first = layout.offset + part.direction * layout.strides[0] as usize;
        grid.over(cells, first).block(part.rows.clone(), part.columns.clone())
    }

    /// The part's own elements of each state before the given step.
    fn states<'a>(&self, context: &Context<'a>, part: &Part, step: usize) -> impl Iterator<Item = Matrix<'a>> {
        let planes = [Plane::Hidden(step), Plane::Kept].into_iter().take(self.recurrence.cell.states());
        let grid = Grid::rows(part.rows.len(), part.columns.len(), self.pitch);
        planes.map(move |plane| grid.over(self.plane(context, plane, part), part.columns.start))
    }

    fn start(&self, context: &Context<'_>, part: &Part) {
        for (state, input) in self.states(context, part, 0).zip(Recurrence::FIRST_STATE..) {
            Self::state(&self.inputs[input], context.floats(input), part).copy_to(context.isa, state);
        }
    }

    fn finish(&self, context: &Context<'_>, part: &Part) {
        for (state, output) in self.states(context, part, self.steps).zip(1..) {
            state.copy_to(context.isa, Self::state(&self.outputs[output], context.outputs[output].of(), part));
        }
    }

    /// Does the given rounds for a part.
    fn advance(&self, context: &Context<'_>, part: &Part, rounds: Range<usize>, thread: usize) {
        let (Part { direction, rows, .. }, gates) = (part, self.recurrence.cell.gates());
        let timeline = |layout: &Layout, cells| {
            let [time_stride, direction_stride, row_stride] = [0, 1, 2].map(|axis| layout.strides[axis] as usize);
            let first = layout.offset + direction * direction_stride + rows.start * row_stride;
            Timeline { cells, first, time_stride, row_stride }
        };
        let stride = |input: usize| self.inputs[input].strides[0] as usize;
        let position = |input: usize, index: usize| self.inputs[input].offset + index * stride(input);
        let vectors = self.optional.vectors.map(|input| &context.floats(input)[position(input, *direction)..]);
        let lengths = |input: usize| (&context.inputs[input].of()[position(input, rows.start)..], stride(input));
        let [rhs_scratch, sums] = context.thread_scratch(thread).split([self.rhs_scratch, self.sum_bytes()]);
        let sequences = Sequences {
            isa: context.isa,
            recurrence: &self.recurrence,
            blocking: &self.blocking,
            steps: self.steps,
            is_backwards: self.recurrence.backwards[*direction],
            rows: rows.len(),
            panels: part.panels.clone(),
            projected: timeline(&self.inputs[0], context.floats(0)),
            out: timeline(&self.outputs[0], context.output().of()),
            weights: self.weights(context, direction * gates, gates),
            weight_dtype: self.weight_dtype,
            vectors: vectors.unwrap_or_default(),
            lengths: self.optional.lengths.map(lengths),
            pitch: self.pitch,
            hidden: [0, 1].map(|step| self.plane(context, Plane::Hidden(step), part)),
            kept: self.plane(context, Plane::Kept, part),
            reset_hidden: self.plane(context, Plane::ResetHidden, part),
            sums: sums.of(),
            rhs_scratch,
        };
        sequences.advance(rounds);
    }

    fn sum_bytes(&self) -> usize {
        self.blocking.rows * self.recurrence.cell.gates() * self.pitch * size_of::<f32>()
    }
}

// SAFETY: a task writes its own rows and units of the outputs and of the planes, and its thread's scratch. It reads other
// tasks' units only from a plane that nothing writes in that round, and such tasks all end before the next round starts.
// Each panel is packed by one task, before any is read.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Recurrent {
    fn scratch_per_thread(&self) -> usize {
        self.rhs_scratch + self.sum_bytes()
    }

    fn max_threads(&self) -> usize {
        if self.is_threaded { self.task_count() } else { 1 }
    }

    fn shared_scratch(&self) -> usize {
        let matrices = self.unpacked.as_ref().map_or(0, |(matrices, _)| matrices.count());
        self.plane_bytes() + matrices * self.blocking.packed_len() * size_of::<f32>()
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        if let Some((matrices, dtype)) = &self.unpacked {
            self.pack(context, matrices, *dtype);
        }
        let rounds = self.steps * self.recurrence.cell.rounds();
        let parts = || (0..self.task_count()).map(|task| self.part(task));
        let whole_sequence = |context: &Context<'_>, task, thread| {
            let part = self.part(task);
            self.start(context, &part);
            self.advance(context, &part, 0..rounds, thread);
            self.finish(context, &part);
        };
        if self.panel_groups > 1 {
            parts().for_each(|part| self.start(context, &part));
            for round in 0..rounds {
                context.parallel_tasks(self.task_count(), |context, task, thread| {
                    self.advance(context, &self.part(task), round..round + 1, thread);
                });
            }
            parts().for_each(|part| self.finish(context, &part));
        } else {
            context.parallel_tasks(self.task_count(), whole_sequence);
        }
        Ok(())
    }
}
