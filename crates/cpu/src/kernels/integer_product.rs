//! Matmul and convolution of 8-bit integers.

use std::ops::Range;

use tenstow_core::primitive::IntegerGemm;
use tenstow_core::{DType, Launch, Layout, Operand, Packing, Result};

use super::epilogue::Outputs;
use super::matmul::{Matrices, panel_width};
use super::patches::Patches;
use super::{Context, CpuKernel};
use crate::CpuBackend;
use crate::gemm::{Blocking, IntegerSums, Octets, Scaling, Task};
use crate::matrix::Grid;
use crate::shared::{Shared, Storage};
use crate::simd::MAX_PANEL_WIDTH;

/// The rows of a convolution that are gathered before they are packed.
const GATHERED_ROWS: usize = 8;

enum Left {
    Matrices(Matrices),
    Patches(Patches),
}

pub struct Integers {
    left: Left,
    /// Unless the right factor is packed.
    right: Option<Matrices>,
    signed: [bool; 2],
    /// The position of the left zero point among the inputs, and the views of the inputs from there on.
    parameters: (usize, Vec<Layout>),
    outputs: Outputs,
    blocking: Blocking,
    /// For gathered rows, for a panel of a strided factor, and for the sums.
    scratch: [usize; 3],
}

impl Integers {
    pub fn new(cpu: &CpuBackend, settings: &IntegerGemm, launch: Launch<'_>) -> Result<Self> {
        let weights = &launch.inputs[1];
        let (left, right, outputs, groups, depth) = match &settings.window {
            Some(window) => {
                let (patches, groups) = (Patches::new(window, launch)?, weights.layout.shape[0]);
                let (outputs, depth) = (Outputs::of_window(launch, groups)?, patches.depth());
                let dense = Layout::dense(&[groups, depth, outputs.out.grid.columns]);
                let right = Matrices::new(&Layout { offset: weights.layout.offset, ..dense });
                (Left::Patches(patches), right, outputs, groups, depth)
            }
            None => {
                let [left, right, out, residual] = Matrices::of_matmul(launch)?;
                let depth = left.grid.columns;
                (Left::Matrices(left), right, Outputs::of_matmul(launch, out, residual), 1, depth)
            }
        };
        let (Grid { rows, columns, .. }, width) = (outputs.out.grid, panel_width(cpu, weights)?);
        let blocking = Blocking::of_integers(cpu, outputs.out.count(), [rows, depth, columns], width);
        let right = (weights.packing == Packing::Strided).then_some(right);
        let first = launch.inputs.len() - settings.scales - 2;
        let per_column = |input: &Operand| input.layout.broadcast_to(&[groups, columns]);
        let scattered = matches!(&left, Left::Patches(patches) if patches.are_scattered());
        let [gathered, panel] = [usize::from(scattered) * GATHERED_ROWS, usize::from(right.is_some()) * width]
            .map(|count| (count * depth).next_multiple_of(64));
        Ok(Self {
            left,
            right,
            signed: [0, 1].map(|input| launch.inputs[input].dtype == DType::I8),
            parameters: (first, launch.inputs[first..].iter().map(per_column).collect::<Result<_>>()?),
            outputs,
            blocking,
            scratch: [gathered, panel, IntegerSums::scratch_bytes(&blocking)],
        })
    }

    /// The elements of one parameter for some columns of a group.
    fn parameter<'a, T: bytemuck::Pod>(
        &self,
        context: &Context<'a>,
        index: usize,
        (group, columns): (usize, Range<usize>),
    ) -> impl Iterator<Item = T> + use<'a, T> {
        let (view, cells) = (&self.parameters.1[index], context.inputs[self.parameters.0 + index].of::<T>());
        let row = Grid::split(view).1.over(cells, view.offset);
        columns.map(move |column| cells[row.position(group, column)].get())
    }

    fn scaling(&self, context: &Context<'_>, left_zero: u8, at: (usize, Range<usize>)) -> Scaling {
        let value = |byte: u8, factor: usize| if self.signed[factor] { i32::from(byte as i8) } else { byte.into() };
        let mut scaling = Scaling { left_zero: value(left_zero, 0), right_zeros: [0; MAX_PANEL_WIDTH], scales: None };
        let zeros = scaling.right_zeros.iter_mut().zip(self.parameter(context, 1, at.clone()));
        zeros.for_each(|(zero, byte)| *zero = value(byte, 1));
        for index in 2..self.parameters.1.len() {
            let scales = scaling.scales.get_or_insert([1.0; MAX_PANEL_WIDTH]).iter_mut();
            scales.zip(self.parameter::<f32>(context, index, at.clone())).for_each(|(scale, own)| *scale *= own);
        }
        scaling
    }

    fn pack_left(&self, context: &Context<'_>, task: &Task, zero: u8, sums: &IntegerSums<'_>, gathered: &[Shared<u8>]) {
        let (input, depth, signed) = (context.inputs[0].of::<u8>(), self.blocking.depth, self.signed[0]);
        let in_place = match &self.left {
            Left::Matrices(matrices) => matrices.get(input, task.product),
            Left::Patches(patches) => match patches.in_place(input, task.product) {
                Some(matrix) => matrix,
                None => {
                    for first in task.rows.clone().step_by(GATHERED_ROWS) {
                        let matrix =
                            Grid::rows(GATHERED_ROWS.min(task.rows.end - first), depth, depth).over(gathered, 0);
                        patches.gather(context.isa, (input, zero), task.product, [first, 0], matrix);
                        sums.pack_left(first - task.rows.start, Octets { matrix, signed });
                    }
                    return;
                }
            },
        };
        sums.pack_left(0, Octets { matrix: in_place.block(task.rows.clone(), 0..depth), signed });
    }

    fn run_task(&self, context: &Context<'_>, task: &Task, scratch: Storage<'_>) {
        let (Blocking { depth, width, .. }, weights) = (self.blocking, context.inputs[1].of::<u8>());
        let [gathered, copied, scratch] = scratch.split(self.scratch);
        let sums = IntegerSums::new(context.isa, &self.blocking, scratch);
        let group = if matches!(self.left, Left::Patches(_)) { task.product } else { 0 };
        let left_zero = self.parameter(context, 0, (0, 0..1)).next().unwrap_or_default();
        if !task.same_rows {
            self.pack_left(context, task, left_zero, &sums, gathered.of());
        }
        let (finish, whole) = (self.outputs.get(context, task.product), Grid::rows(depth, width, width));
        for panel in task.panels.clone() {
            let columns = self.blocking.panel_columns(panel);
            let matrix = match &self.right {
                None => whole.over(weights, group * self.blocking.packed_len() + panel * depth * width),
                Some(right) => {
                    let (from, to) = (right.get(weights, task.product), whole.over(copied.of(), 0));
                    from.block(0..depth, columns.clone()).copy_plainly(to.block(0..depth, 0..columns.len()));
                    to
                }
            };
            let scaling = self.scaling(context, left_zero, (group, columns.clone()));
            let panel = Octets { matrix, signed: self.signed[1] };
            sums.multiply(panel, self.signed[0], scaling, finish.block(task.rows.clone(), columns));
        }
    }
}

impl CpuKernel for Integers {
    fn scratch_per_thread(&self) -> usize {
        Blocking::SCRATCH_BYTES + self.scratch.iter().sum::<usize>()
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        self.blocking
            .run(context.isa, context.threads, context.scratch, &|task, scratch| self.run_task(context, task, scratch));
        Ok(())
    }
}
