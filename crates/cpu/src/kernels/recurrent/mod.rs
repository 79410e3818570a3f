//! RNN, GRU and LSTM over a whole sequence: at each step a GEMM for each gate, and then the cell.
//!
//! Directions and sequences are independent, so a task takes some through all the steps. Where they are too few for the
//! threads and a step is long, the threads also share out the hidden units, and meet after each step.

mod cell;

use std::ops::Range;

use tenstow_core::primitive::{Recurrence, RecurrenceInputs, RecurrentCell};
use tenstow_core::{DType, Launch, Layout, Operand, Packing, Result};

use self::cell::Units;
use crate::cells::{self, ByteCells, Floats};
use crate::context::{Context, Cpu, CpuKernel};
use crate::elementwise::convert;
use crate::gemm::{
    Blocking, FloatMicrokernel, Gemm, GemmOutput, GemmShape, Microkernel, Rhs, RhsForm, TILE_ROWS, Task,
};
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

        let (threads, weight_count) = (cpu.threads.count(), recurrence.cell.gates() * hidden * hidden);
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

    /// The part's rows of a plane, with all the hidden units. They are empty if the cell has no use for the plane.
    fn plane<'a>(&self, context: &Context<'a>, plane: Plane, part: &Part) -> Matrix<'a> {
        let index = match plane {
            Plane::Hidden(step) => step % 2,
            Plane::Kept => 2,
            Plane::ResetHidden => 3,
        };
        let first = index * self.plane_len() + (part.direction * self.batch + part.rows.start) * self.pitch;
        let cells = context.shared_scratch.part(0, self.plane_bytes()).of();
        match first < cells.len() {
            true => Grid::rows(part.rows.len(), self.blocking.columns, self.pitch).over(cells, first),
            false => Grid::rows(part.rows.len(), 0, 0).over(cells, 0),
        }
    }

    /// The panels of one gate.
    fn weights<'a>(&self, context: &Context<'a>, direction: usize, gate: usize) -> ByteCells<'a> {
        let bytes = self.blocking.packed_len() * self.weight_dtype.size();
        let start = (direction * self.recurrence.cell.gates() + gate) * bytes;
        match self.unpacked {
            Some(_) => context.shared_scratch.part(self.plane_bytes() + start, bytes),
            None => context.inputs[1].part(start, bytes),
        }
    }

    /// Packs weights that are not constant into the shared scratch.
    fn pack(&self, context: &Context<'_>, matrices: &Matrices, dtype: DType) {
        let (Blocking { k, columns, width, .. }, gates) = (self.blocking, self.recurrence.cell.gates());
        let panels = columns.div_ceil(width);
        context.parallel_for(matrices.count() * panels, k * width, |context, range, _| {
            for (matrix, panel) in range.map(|index| (index / panels, index % panels)) {
                let to = &self.weights(context, matrix / gates, matrix % gates).of()[panel * k * width..][..k * width];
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
        planes.map(move |plane| self.plane(context, plane, part).block(0..part.rows.len(), part.columns.clone()))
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

    /// Whether a sequence reaches the given time.
    fn reaches(&self, context: &Context<'_>, row: usize, time: usize) -> bool {
        self.optional.lengths.is_none_or(|input| {
            let Layout { offset, strides, .. } = &self.inputs[input];
            i64::from(context.inputs[input].of::<i32>()[offset + row * strides[0] as usize].get()) > time as i64
        })
    }

    /// Does one round of a step for a part.
    fn advance(&self, context: &Context<'_>, part: &Part, step: usize, round: usize, thread: usize) {
        let (Part { direction, rows, columns, .. }, cell) = (part, self.recurrence.cell);
        let time = if self.recurrence.backwards[*direction] { self.steps - 1 - step } else { step };
        let [hidden, next_hidden, kept, reset_hidden] =
            [Plane::Hidden(step), Plane::Hidden(step + 1), Plane::Kept, Plane::ResetHidden]
                .map(|plane| self.plane(context, plane, part));
        let [rhs_scratch, sums] = context.thread_scratch(thread).split([self.rhs_scratch, self.sum_bytes()]);
        let (sums, sum_pitch) = (sums.of(), cell.gates() * self.pitch);

        // The sequences that have ended are mostly at one end of the batch.
        let is_going = |&row: &usize| self.reaches(context, rows.start + row, time);
        if let Some((first, last)) = (0..rows.len()).find(is_going).zip((0..rows.len()).rfind(is_going)) {
            let (lhs, gates) = match (cell, round) {
                (RecurrentCell::Gru { resets_last: false }, 0) => (hidden, 0..2),
                (RecurrentCell::Gru { resets_last: false }, _) => (reset_hidden, 2..3),
                _ => (hidden, 0..cell.gates()),
            };
            let lhs = lhs.block(first..last + 1, 0..self.blocking.k);
            let task = Task { gemm: 0, rows: 0..lhs.grid.rows, panels: part.panels.clone(), same_rows: false };
            for gate in gates.clone() {
                // Every other step starts with the weights that the last one left in the cache.
                let gate = if step.is_multiple_of(2) { gate } else { gates.start + gates.end - 1 - gate };
                let out = Grid { row_stride: sum_pitch as isize, ..lhs.grid }
                    .over(sums, first * sum_pitch + gate * self.pitch);
                let gemm = Gemm {
                    isa: context.isa,
                    blocking: &self.blocking,
                    rhs: Rhs::Packed(self.weight_dtype, self.weights(context, *direction, gate)),
                    output: GemmOutput { bias: None, residual: None, activation: None, out },
                    scratch: rhs_scratch,
                };
                gemm.multiply(lhs, &task);
            }
        }

        let first_unit = |layout: &Layout, position: &[usize]| {
            let along = position.iter().zip(&layout.strides).map(|(index, &stride)| index * stride as usize);
            layout.offset + along.sum::<usize>() + columns.start
        };
        let vectors =
            self.optional.vectors.map(|input| &context.floats(input)[first_unit(&self.inputs[input], &[*direction])..]);
        for row in 0..rows.len() {
            let position = [time, *direction, rows.start + row];
            let [hidden, next_hidden, kept, reset_hidden] = [hidden, next_hidden, kept, reset_hidden]
                .map(|plane| plane.row(row).get(columns.clone()).unwrap_or_default());
            let out = &context.output().of()[first_unit(&self.outputs[0], &position)..][..columns.len()];
            if !is_going(&row) {
                cells::copy(hidden, next_hidden);
                cells::fill(out, 0.0);
                continue;
            }
            let units = Units {
                projected: &context.floats(0)[first_unit(&self.inputs[0], &position)..],
                vectors: vectors.unwrap_or_default(),
                gate_stride: self.blocking.columns,
                sums: &sums[row * sum_pitch + columns.start..],
                sum_stride: self.pitch,
                hidden,
                next_hidden,
                kept,
                reset_hidden,
                out,
            };
            cell::advance(context.isa, &self.recurrence, round, &units);
        }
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

    fn shared_scratch(&self) -> usize {
        let matrices = self.unpacked.as_ref().map_or(0, |(matrices, _)| matrices.count());
        self.plane_bytes() + matrices * self.blocking.packed_len() * size_of::<f32>()
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        if let Some((matrices, dtype)) = &self.unpacked {
            self.pack(context, matrices, *dtype);
        }
        let rounds = self.recurrence.cell.rounds();
        let all_rounds = || (0..self.steps).flat_map(|step| (0..rounds).map(move |round| (step, round)));
        let parts = || (0..self.task_count()).map(|task| self.part(task));
        let whole_sequence = |context: &Context<'_>, task, thread| {
            let part = self.part(task);
            self.start(context, &part);
            all_rounds().for_each(|(step, round)| self.advance(context, &part, step, round, thread));
            self.finish(context, &part);
        };
        if self.panel_groups > 1 {
            parts().for_each(|part| self.start(context, &part));
            for (step, round) in all_rounds() {
                context.parallel_tasks(self.task_count(), |context, task, thread| {
                    self.advance(context, &self.part(task), step, round, thread);
                });
            }
            parts().for_each(|part| self.finish(context, &part));
        } else if self.is_threaded {
            context.parallel_tasks(self.task_count(), whole_sequence);
        } else {
            (0..self.task_count()).for_each(|task| whole_sequence(context, task, 0));
        }
        Ok(())
    }
}
