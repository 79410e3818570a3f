//! Matmul and convolution of 8-bit integers, which are one primitive.

use bytemuck::Pod;
use tenstow_core::primitive::{IntegerGemm, Quantization};
use tenstow_core::{DType, Launch, Layout, Packing, Result};

use super::conv::{Im2col, Indirect, Origin};
use crate::cells::ByteCells;
use crate::context::{Context, Cpu, CpuKernel};
use crate::elementwise::quantization::{ByteReader, ByteWriter};
use crate::gemm::{Blocking, ByteResidual, GemmShape, Int8Gemm, Int8Method, Int8Output, Int8Rhs, Lhs, QUAD, Task};
use crate::kernels::operands::{MatMulOperands, Outputs, panel_width};
use crate::view::{Grid, Matrices, Matrix, Placement};

/// Where the rows of the LHS come from.
enum LhsSource {
    /// The matrices of a matmul.
    Matrices(Matrices),
    /// The windows of a convolution, unless they are read through an indirection buffer.
    Im2col(Im2col),
    Indirect(Im2col, Indirect),
}

/// An input that holds a zero point or a scale, broadcast to a row for each group and a column for each feature.
struct ParameterInput {
    input: usize,
    placement: Placement,
}

impl ParameterInput {
    /// The row of one group.
    fn get<'a, T: Pod>(&self, context: &Context<'a>, group: usize) -> Matrix<'a, T> {
        self.placement.within(context.inputs[self.input]).of().block(group..group + 1, 0..self.placement.grid.columns)
    }
}

pub struct Int8Product {
    method: Int8Method,
    lhs: LhsSource,
    /// Whether the rows of the LHS are copied to scratch, rather than read where they lie.
    is_staged: bool,
    /// The matrices of the RHS, unless it is packed.
    rhs: Option<Matrices>,
    lhs_zero: ParameterInput,
    rhs_zeros: ParameterInput,
    /// The scales whose product multiplies each sum.
    scales: Vec<ParameterInput>,
    /// The scale of the output and its writer, if it is quantised.
    requantization: Option<(f32, ByteWriter)>,
    /// The position, the scale and the reader of a quantised residual.
    residual: Option<(usize, f32, ByteReader)>,
    outputs: Outputs,
    blocking: Blocking,
    /// The bytes of scratch for staged rows or an indirection buffer.
    lhs_scratch: usize,
}

impl Int8Product {
    pub fn new(cpu: &Cpu, settings: &IntegerGemm, launch: Launch<'_>) -> Result<Self> {
        let (weights, is_signed) = (&launch.inputs[1], [0, 1].map(|input| launch.inputs[input].dtype == DType::I8));
        let method = Int8Method::new(cpu.isa, is_signed, weights.packing != Packing::Strided);
        let (lhs, is_in_place, rhs, outputs, groups, k) = match &settings.window {
            Some(window) => {
                let (im2col, groups) = (Im2col::new(window, launch)?, weights.layout.shape[0]);
                let (outputs, k) = (Outputs::of_window(launch, groups)?, im2col.k());
                let dense = Layout::dense(&[groups, k, outputs.out.grid.columns]);
                let rhs = Matrices::new(&Layout { offset: weights.layout.offset, ..dense });
                let is_matrix = !im2col.are_scattered();
                match Indirect::new::<u8>(&im2col)
                    .filter(|each| !is_matrix && method.reads_in_place(each.length, outputs.out.grid.columns))
                {
                    Some(indirect) => (LhsSource::Indirect(im2col, indirect), true, rhs, outputs, groups, k),
                    None => (LhsSource::Im2col(im2col), is_matrix, rhs, outputs, groups, k),
                }
            }
            None => {
                let MatMulOperands { lhs, rhs, outputs } = MatMulOperands::new(launch)?;
                let Grid { columns: k, column_stride, .. } = lhs.grid;
                (LhsSource::Matrices(lhs), column_stride == 1, rhs, outputs, 1, k)
            }
        };
        let (Grid { rows, columns, .. }, width) = (outputs.out.grid, panel_width(cpu, weights)?);
        let blocking = Blocking::for_int8(cpu, GemmShape { count: outputs.out.count(), rows, k, columns, width });
        let blocking =
            blocking.sharing_rows(cpu, matches!(&lhs, LhsSource::Indirect(_, indirect) if indirect.is_shared()));
        let is_staged = !(is_in_place && method.reads_in_place(k, columns));
        let lhs_scratch = match &lhs {
            LhsSource::Indirect(_, indirect) => indirect.scratch_bytes::<u8>(&blocking),
            _ => usize::from(is_staged) * Int8Method::staging_bytes(&blocking),
        };
        let first = launch.inputs.len() - settings.scales - 2;
        let parameter = |input: usize| {
            let view = launch.inputs[input].layout.broadcast_to(&[groups, columns])?;
            Result::Ok(ParameterInput { input, placement: Placement::of(&view) })
        };
        let writer =
            |output: Quantization| ByteWriter::new(launch.output().dtype, output, settings.epilogue.activation);
        Ok(Self {
            method,
            lhs,
            is_staged,
            rhs: (weights.packing == Packing::Strided).then_some(rhs),
            lhs_zero: parameter(first)?,
            rhs_zeros: parameter(first + 1)?,
            scales: (first + 2..launch.inputs.len()).map(parameter).collect::<Result<_>>()?,
            requantization: settings.output.map(|output| (output.scale, writer(output))),
            residual: settings.epilogue.residual_input().zip(settings.residual).map(
                |(input, Quantization { scale, zero })| {
                    (input, scale, ByteReader::new(launch.inputs[input].dtype, zero))
                },
            ),
            outputs,
            blocking,
            lhs_scratch: lhs_scratch.next_multiple_of(64),
        })
    }

    /// The GEMM at `index` in the batch.
    fn gemm<'a>(&'a self, context: &Context<'a>, index: usize, scratch: ByteCells<'a>) -> Int8Gemm<'a> {
        let Blocking { k, columns, width, .. } = self.blocking;
        let group = if matches!(self.lhs, LhsSource::Matrices(_)) { 0 } else { index };
        let (zero, group_bytes) =
            (self.lhs_zero.get(context, 0), k.next_multiple_of(QUAD) * columns.next_multiple_of(width));
        Int8Gemm {
            isa: context.isa,
            method: self.method,
            blocking: &self.blocking,
            rhs: match &self.rhs {
                None => Int8Rhs::Packed(context.inputs[1].part(group * group_bytes, group_bytes)),
                Some(matrices) => Int8Rhs::Strided(matrices.get(context.inputs[1].of(), index)),
            },
            lhs_zero: zero.cells[zero.offset].get(),
            rhs_zeros: self.rhs_zeros.get(context, group),
            scales: [0, 1].map(|which| self.scales.get(which).map(|scales| scales.get(context, group))),
            bias: self.outputs.bias(context, index),
            unit: self.requantization.map_or(1.0, |(scale, _)| scale),
            output: match self.requantization {
                Some((unit, writer)) => {
                    let residual = self.residual.map(|(input, scale, reader)| {
                        let bytes = self.outputs.residual.get(context.inputs[input].of(), index);
                        ByteResidual { bytes, reader, factor: scale / unit }
                    });
                    Int8Output::Bytes(self.outputs.out.get(context.output().of(), index), writer, residual)
                }
                None if self.scales.is_empty() => Int8Output::Sums(self.outputs.get(context, index).out),
                None => Int8Output::Floats(self.outputs.get(context, index)),
            },
            scratch,
        }
    }

    fn run_task(&self, context: &Context<'_>, task: &Task, scratch: ByteCells<'_>) {
        let [lhs_scratch, scratch] = scratch.split([self.lhs_scratch, self.method.scratch_bytes(&self.blocking)]);
        let (gemm, input, k) = (self.gemm(context, task.gemm, scratch), context.inputs[0].of::<u8>(), self.blocking.k);
        let origin = Origin { pixel: task.rows.start, element: 0 };
        let of_matrix = |matrix: Matrix<'_, u8>| {
            let rows = matrix.block(task.rows.clone(), 0..k);
            match self.is_staged {
                true => gemm.run_staged(task, lhs_scratch, |to| rows.copy_bytes(gemm.isa, to)),
                false => gemm.run_in_place(Lhs::Strided(rows), task),
            }
        };
        match &self.lhs {
            LhsSource::Matrices(matrices) => of_matrix(matrices.get(input, task.gemm)),
            LhsSource::Im2col(im2col) => match im2col.in_place(input, task.gemm) {
                Some(matrix) => of_matrix(matrix),
                None => {
                    let gather = |to| im2col.gather(gemm.isa, input, gemm.lhs_zero, task.gemm, origin, to);
                    gemm.run_staged(task, lhs_scratch, gather);
                }
            },
            LhsSource::Indirect(im2col, indirect) => {
                let lhs =
                    indirect.lhs(&self.blocking, im2col.of_group(input, task.gemm), task.rows.len(), 0..k, lhs_scratch);
                if !task.same_rows {
                    indirect.fill(im2col, gemm.lhs_zero, origin, &lhs);
                }
                gemm.run_in_place(Lhs::Indirect(lhs), task);
            }
        }
    }
}

// SAFETY: a task writes its own rows and panels of the output, and its thread's scratch. It reads the residual, which
// may be the output, only there.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Int8Product {
    fn max_threads(&self) -> usize {
        self.blocking.max_threads()
    }

    fn scratch_per_thread(&self) -> usize {
        Blocking::SCRATCH_BYTES + self.lhs_scratch + self.method.scratch_bytes(&self.blocking)
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        self.blocking.run(context, &|context, task, scratch| self.run_task(context, task, scratch));
        Ok(())
    }
}
