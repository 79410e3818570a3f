//! Batched matmuls that are summed in `f32`, with an RHS of floats or of block-quantised weights.

use tenstow_core::primitive::BlockQuant;
use tenstow_core::{DType, Launch, Operand, Packing, Result, ensure};

use crate::context::{Context, Cpu, CpuKernel};
use crate::gemm::{BlockQuantRhs, Blocking, Gemm, GemmShape, Parameter, Rhs};
use crate::kernels::operands::{MatMulOperands, Outputs, panel_width};
use crate::view::{Grid, Matrices, Placement};

/// How the RHS lies in its storage.
enum RhsLayout {
    Packed,
    Strided(Matrices),
    BlockQuant { blocks: BlockQuant, scales: ParameterInput, zeros: ParameterInput },
}

/// The input that holds the scales or the zero points of a block-quantised weight.
struct ParameterInput {
    input: usize,
    dtype: DType,
    placement: Placement,
}

impl ParameterInput {
    fn get<'a>(&self, context: &Context<'a>) -> Parameter<'a> {
        Parameter { dtype: self.dtype, matrix: self.placement.within(context.inputs[self.input]) }
    }
}

pub struct MatMul {
    lhs: Matrices,
    rhs: RhsLayout,
    rhs_dtype: DType,
    outputs: Outputs,
    blocking: Blocking,
    rhs_scratch: usize,
}

impl MatMul {
    pub fn new(cpu: &Cpu, blocks: Option<BlockQuant>, launch: Launch<'_>) -> Result<Self> {
        let (MatMulOperands { lhs, rhs, outputs }, weights) = (MatMulOperands::new(launch)?, &launch.inputs[1]);
        let (Grid { rows, columns, .. }, k) = (outputs.out.grid, lhs.grid.columns);
        let shape = GemmShape { count: outputs.out.count(), rows, k, columns, width: panel_width(cpu, weights)? };
        let blocking = Blocking::new(cpu, shape);
        let (rhs, rhs_scratch) = match (blocks, weights.packing, launch.inputs) {
            (Some(blocks), packing, [before @ .., scales, zeros]) => {
                ensure!(packing != Packing::Strided, InvalidModel, "blocked weights must be packed");
                let parameter = |input: usize, operand: &Operand, per_element: usize| {
                    let view = operand.layout.broadcast_to(&[k.div_ceil(blocks.rows * per_element), columns])?;
                    Result::Ok(ParameterInput { input, dtype: operand.dtype, placement: Placement::of(&view) })
                };
                let scales = parameter(before.len(), scales, 1)?;
                let zeros = parameter(before.len() + 1, zeros, blocks.zeros_per_element(zeros))?;
                (RhsLayout::BlockQuant { blocks, scales, zeros }, BlockQuantRhs::scratch_bytes(blocks, &blocking))
            }
            (_, Packing::Strided, _) => (RhsLayout::Strided(rhs), Rhs::scratch_bytes(weights, &blocking)),
            _ => (RhsLayout::Packed, Rhs::scratch_bytes(weights, &blocking)),
        };
        Ok(Self { lhs, rhs, rhs_dtype: weights.dtype, outputs, blocking, rhs_scratch })
    }
}

// SAFETY: a task writes its own rows and panels of the output, and its thread's scratch. It reads the residual, which
// may be the output, only there.
#[allow(unsafe_code)]
unsafe impl CpuKernel for MatMul {
    fn scratch_per_thread(&self) -> usize {
        Blocking::SCRATCH_BYTES + self.rhs_scratch
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        self.blocking.run(context, &|context, task, scratch| {
            let weights = context.inputs[1];
            let quantized;
            let rhs = match &self.rhs {
                RhsLayout::Packed => Rhs::Packed(self.rhs_dtype, weights),
                RhsLayout::Strided(matrices) => Rhs::Strided(matrices.get(weights.of(), task.gemm)),
                RhsLayout::BlockQuant { blocks, scales, zeros } => {
                    let (signed, scales, zeros) =
                        (self.rhs_dtype == DType::I8, scales.get(context), zeros.get(context));
                    quantized = BlockQuantRhs { blocks: *blocks, signed, weights, scales, zeros };
                    Rhs::BlockQuant(&quantized)
                }
            };
            let output = self.outputs.get(context, task.gemm);
            let gemm = Gemm { isa: context.isa, blocking: &self.blocking, rhs, output, scratch: scratch.of() };
            gemm.multiply(self.lhs.get(context.floats(0), task.gemm), task);
        });
        Ok(())
    }
}
