//! Matmul and convolution of 8-bit integers, which are one primitive.

use std::cell::Cell;
use std::ops::Range;

use tenstow_core::primitive::IntegerGemm;
use tenstow_core::{DType, Launch, Layout, Packing, Result};

use super::conv::{Im2col, Origin};
use crate::cells::ByteCells;
use crate::context::{Context, Cpu, CpuKernel};
use crate::gemm::{Blocking, GemmShape, Int8Gemm, Int8Matrix, Scaling, Task};
use crate::kernels::operands::{MatMulOperands, Outputs, panel_width};
use crate::simd::MAX_PANEL_WIDTH;
use crate::view::{Grid, Matrices, Placement};

/// The rows of a convolution that are gathered before they are packed.
const GATHERED_ROWS: usize = 8;

/// Where the rows of the LHS come from.
enum LhsLayout {
    Matrices(Matrices),
    Im2col(Im2col),
}

/// An input that holds a zero point or a scale, broadcast to a row for each group and a column for each feature.
struct ParameterInput {
    input: usize,
    placement: Placement,
}

impl ParameterInput {
    /// The elements for some columns of a group.
    fn get<'a, T: bytemuck::Pod>(
        &self,
        context: &Context<'a>,
        group: usize,
        columns: Range<usize>,
    ) -> impl Iterator<Item = T> + use<'a, T> {
        let matrix = self.placement.within(context.inputs[self.input]).of::<T>();
        columns.map(move |column| matrix.cells[matrix.position(group, column)].get())
    }
}

pub struct Int8Product {
    lhs: LhsLayout,
    /// The matrices of the RHS, unless it is packed.
    rhs: Option<Matrices>,
    lhs_signed: bool,
    rhs_signed: bool,
    lhs_zero: ParameterInput,
    rhs_zeros: ParameterInput,
    /// The scales whose product multiplies each sum.
    scales: Vec<ParameterInput>,
    outputs: Outputs,
    blocking: Blocking,
    /// The bytes of scratch for gathered rows of a convolution.
    im2col_scratch: usize,
    /// The bytes of scratch for a panel of an RHS that is not packed.
    panel_scratch: usize,
    gemm_scratch: usize,
}

impl Int8Product {
    pub fn new(cpu: &Cpu, settings: &IntegerGemm, launch: Launch<'_>) -> Result<Self> {
        let weights = &launch.inputs[1];
        let (lhs, rhs, outputs, groups, k) = match &settings.window {
            Some(window) => {
                let (im2col, groups) = (Im2col::new(window, launch)?, weights.layout.shape[0]);
                let (outputs, k) = (Outputs::of_window(launch, groups)?, im2col.k());
                let dense = Layout::dense(&[groups, k, outputs.out.grid.columns]);
                let rhs = Matrices::new(&Layout { offset: weights.layout.offset, ..dense });
                (LhsLayout::Im2col(im2col), rhs, outputs, groups, k)
            }
            None => {
                let MatMulOperands { lhs, rhs, outputs } = MatMulOperands::new(launch)?;
                let k = lhs.grid.columns;
                (LhsLayout::Matrices(lhs), rhs, outputs, 1, k)
            }
        };
        let (Grid { rows, columns, .. }, width) = (outputs.out.grid, panel_width(cpu, weights)?);
        let blocking = Blocking::for_int8(cpu, GemmShape { count: outputs.out.count(), rows, k, columns, width });
        let rhs = (weights.packing == Packing::Strided).then_some(rhs);
        let first = launch.inputs.len() - settings.scales - 2;
        let parameter = |input: usize| {
            let view = launch.inputs[input].layout.broadcast_to(&[groups, columns])?;
            Result::Ok(ParameterInput { input, placement: Placement::of(&view) })
        };
        let scattered = matches!(&lhs, LhsLayout::Im2col(im2col) if im2col.are_scattered());
        let [im2col_scratch, panel_scratch] =
            [usize::from(scattered) * GATHERED_ROWS, usize::from(rhs.is_some()) * width]
                .map(|count| (count * k).next_multiple_of(64));
        Ok(Self {
            lhs,
            rhs,
            lhs_signed: launch.inputs[0].dtype == DType::I8,
            rhs_signed: weights.dtype == DType::I8,
            lhs_zero: parameter(first)?,
            rhs_zeros: parameter(first + 1)?,
            scales: (first + 2..launch.inputs.len()).map(parameter).collect::<Result<_>>()?,
            outputs,
            blocking,
            im2col_scratch,
            panel_scratch,
            gemm_scratch: Int8Gemm::scratch_bytes(&blocking),
        })
    }

    fn scaling(&self, context: &Context<'_>, lhs_zero: u8, group: usize, columns: Range<usize>) -> Scaling {
        let value = |byte: u8, signed: bool| if signed { i32::from(byte as i8) } else { byte.into() };
        let mut scaling =
            Scaling { lhs_zero: value(lhs_zero, self.lhs_signed), rhs_zeros: [0; MAX_PANEL_WIDTH], scales: None };
        let zeros = scaling.rhs_zeros.iter_mut().zip(self.rhs_zeros.get(context, group, columns.clone()));
        zeros.for_each(|(zero, byte)| *zero = value(byte, self.rhs_signed));
        for input in &self.scales {
            let scales = scaling.scales.get_or_insert([1.0; MAX_PANEL_WIDTH]).iter_mut();
            scales.zip(input.get::<f32>(context, group, columns.clone())).for_each(|(scale, factor)| *scale *= factor);
        }
        scaling
    }

    fn pack_lhs(&self, context: &Context<'_>, task: &Task, zero: u8, gemm: &Int8Gemm<'_>, gathered: &[Cell<u8>]) {
        let (input, k, signed) = (context.inputs[0].of::<u8>(), self.blocking.k, self.lhs_signed);
        let in_place = match &self.lhs {
            LhsLayout::Matrices(matrices) => matrices.get(input, task.gemm),
            LhsLayout::Im2col(im2col) => match im2col.in_place(input, task.gemm) {
                Some(matrix) => matrix,
                None => {
                    for first in task.rows.clone().step_by(GATHERED_ROWS) {
                        let matrix = Grid::rows(GATHERED_ROWS.min(task.rows.end - first), k, k).over(gathered, 0);
                        im2col.gather(context.isa, input, zero, task.gemm, Origin { pixel: first, element: 0 }, matrix);
                        gemm.pack_lhs(first - task.rows.start, Int8Matrix { matrix, signed });
                    }
                    return;
                }
            },
        };
        gemm.pack_lhs(0, Int8Matrix { matrix: in_place.block(task.rows.clone(), 0..k), signed });
    }

    fn run_task(&self, context: &Context<'_>, task: &Task, scratch: ByteCells<'_>) {
        let (Blocking { k, width, .. }, weights) = (self.blocking, context.inputs[1].of::<u8>());
        let [gathered, copied, scratch] = scratch.split([self.im2col_scratch, self.panel_scratch, self.gemm_scratch]);
        let gemm = Int8Gemm::new(context.isa, &self.blocking, scratch);
        let group = if matches!(self.lhs, LhsLayout::Im2col(_)) { task.gemm } else { 0 };
        let lhs_zero = self.lhs_zero.get(context, 0, 0..1).next().unwrap_or_default();
        if !task.same_rows {
            self.pack_lhs(context, task, lhs_zero, &gemm, gathered.of());
        }
        let (output, whole) = (self.outputs.get(context, task.gemm), Grid::rows(k, width, width));
        for panel in task.panels.clone() {
            let columns = self.blocking.panel_columns(panel);
            let matrix = match &self.rhs {
                None => whole.over(weights, group * self.blocking.packed_len() + panel * k * width),
                Some(rhs) => {
                    let (from, to) = (rhs.get(weights, task.gemm), whole.over(copied.of(), 0));
                    from.block(0..k, columns.clone()).copy_scalar(to.block(0..k, 0..columns.len()));
                    to
                }
            };
            let scaling = self.scaling(context, lhs_zero, group, columns.clone());
            let panel = Int8Matrix { matrix, signed: self.rhs_signed };
            gemm.multiply(panel, self.lhs_signed, scaling, output.block(task.rows.clone(), columns));
        }
    }
}

// SAFETY: a task writes its own rows and panels of the output, and its thread's scratch. It reads the residual, which
// may be the output, only there.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Int8Product {
    fn scratch_per_thread(&self) -> usize {
        Blocking::SCRATCH_BYTES + self.im2col_scratch + self.panel_scratch + self.gemm_scratch
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        self.blocking.run(context, &|context, task, scratch| self.run_task(context, task, scratch));
        Ok(())
    }
}
