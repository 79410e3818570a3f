//! Batched matmuls of floats that are summed in `f32`.

use tenstow_core::{DType, Launch, Packing, Result};

use crate::context::{Context, Cpu, CpuKernel};
use crate::gemm::{Blocking, Gemm, GemmShape, Rhs};
use crate::kernels::operands::{MatMulOperands, Outputs, panel_width};
use crate::view::{Grid, Matrices};

pub struct MatMul {
    lhs: Matrices,
    /// The matrices of the RHS, unless it is packed.
    rhs: Option<Matrices>,
    rhs_dtype: DType,
    outputs: Outputs,
    blocking: Blocking,
    rhs_scratch: usize,
}

impl MatMul {
    pub fn new(cpu: &Cpu, launch: Launch<'_>) -> Result<Self> {
        let (MatMulOperands { lhs, rhs, outputs }, weights) = (MatMulOperands::new(launch)?, &launch.inputs[1]);
        let (Grid { rows, columns, .. }, k) = (outputs.out.grid, lhs.grid.columns);
        let shape = GemmShape { count: outputs.out.count(), rows, k, columns, width: panel_width(cpu, weights)? };
        let (blocking, rhs) = (Blocking::new(cpu, shape), (weights.packing == Packing::Strided).then_some(rhs));
        let rhs_scratch = Rhs::scratch_bytes(weights, &blocking);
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
            let rhs = match &self.rhs {
                None => Rhs::Packed(self.rhs_dtype, context.inputs[1]),
                Some(matrices) => Rhs::Strided(matrices.get(context.floats(1), task.gemm)),
            };
            let output = self.outputs.get(context, task.gemm);
            let gemm = Gemm { isa: context.isa, blocking: &self.blocking, rhs, output, scratch: scratch.of() };
            gemm.multiply(self.lhs.get(context.floats(0), task.gemm), task);
        });
        Ok(())
    }
}
