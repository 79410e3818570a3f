//! Batched matmuls by block-quantised weights.

use tenstow_core::primitive::BlockQuant;
use tenstow_core::{DType, Launch, Packing, Result, bail, ensure};

use crate::context::{Context, Cpu, CpuKernel};
use crate::gemm::{BlockMethod, BlockQuantRhs, Blocking, Gemm, GemmShape, Parameter, Rhs};
use crate::kernels::operands::{MatMulOperands, Outputs};
use crate::view::{Grid, Matrices, Placement};

/// The input that holds the scales or the zero points.
struct ParameterInput {
    input: usize,
    dtype: DType,
    placement: Placement,
    is_packed: bool,
}

impl ParameterInput {
    fn get<'a>(&self, context: &Context<'a>) -> Parameter<'a> {
        let matrix = self.placement.within(context.inputs[self.input]);
        Parameter { dtype: self.dtype, matrix, is_packed: self.is_packed }
    }
}

pub struct BlockQuantMatMul {
    lhs: Matrices,
    blocks: BlockQuant,
    signed: bool,
    scales: ParameterInput,
    zeros: ParameterInput,
    outputs: Outputs,
    method: BlockMethod,
    blocking: Blocking,
    /// The bytes of scratch for the RHS's parameters, and for the method.
    scratch: [usize; 2],
}

impl BlockQuantMatMul {
    pub fn new(cpu: &Cpu, blocks: BlockQuant, launch: Launch<'_>) -> Result<Self> {
        let (MatMulOperands { lhs, outputs, .. }, weights) = (MatMulOperands::new(launch)?, &launch.inputs[1]);
        let Packing::Panels { width, interleaved: true, .. } = weights.packing else {
            bail!(InvalidModel, "block-quantised weights must be packed");
        };
        let (Grid { rows, columns, .. }, k) = (outputs.out.grid, lhs.grid.columns);
        let shape = GemmShape { count: outputs.out.count(), rows, k, columns, width };
        let (method, blocking) = BlockMethod::choose(cpu, blocks, shape);
        let parameter = |input: usize, per_element: usize| {
            let operand = &launch.inputs[input];
            let view = operand.layout.broadcast_to(&[k.div_ceil(blocks.rows).div_ceil(per_element), columns])?;
            let is_packed = operand.packing != Packing::Strided;
            let in_panels = Packing::Panels { width, batch_axes: 0, interleaved: false };
            let fits = !is_packed || operand.packing == in_panels && operand.layout.shape == view.shape;
            ensure!(fits, InvalidModel, "scales and zero points must be packed as their weights are");
            Ok(ParameterInput { input, dtype: operand.dtype, placement: Placement::of(&view), is_packed })
        };
        let last = launch.inputs.len() - 1;
        Ok(Self {
            lhs,
            blocks,
            signed: weights.dtype == DType::I8,
            scales: parameter(last - 1, 1)?,
            zeros: parameter(last, blocks.zeros_per_element(&launch.inputs[last]))?,
            outputs,
            method,
            blocking,
            scratch: [BlockQuantRhs::scratch_bytes(blocks, &blocking), method.scratch_bytes(&blocking)],
        })
    }
}

// SAFETY: a task writes its own rows and panels of the output, and its thread's scratch. It reads the residual, which
// may be the output, only there.
#[allow(unsafe_code)]
unsafe impl CpuKernel for BlockQuantMatMul {
    fn max_threads(&self) -> usize {
        self.blocking.max_threads()
    }

    fn scratch_per_thread(&self) -> usize {
        Blocking::SCRATCH_BYTES + self.scratch.iter().sum::<usize>()
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        let Self { blocks, signed, ref blocking, .. } = *self;
        blocking.run(context, &|context, task, scratch| {
            let [for_parameters, scratch] = scratch.split(self.scratch);
            let (weights, scales, zeros) = (context.inputs[1], self.scales.get(context), self.zeros.get(context));
            let rhs = BlockQuantRhs { blocks, signed, weights, scales, zeros, scratch: for_parameters.of() };
            let output = self.outputs.get(context, task.gemm);
            let gemm = Gemm { isa: context.isa, blocking, rhs: Rhs::BlockQuant(&rhs), output, scratch };
            self.method.multiply(&gemm, self.lhs.get(context.floats(0), task.gemm), &rhs, task);
        });
        Ok(())
    }
}
