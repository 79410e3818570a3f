//! Batched matmuls of floats that are summed in `f32`.

use tenstow_core::{Launch, Result};

use crate::context::{Context, Cpu, CpuKernel};
use crate::gemm::{Blocking, Gemm, GemmShape, Rhs, RhsForm};
use crate::kernels::operands::{MatMulOperands, Outputs, panel_width};
use crate::view::{Grid, Matrices};

pub struct MatMul {
    lhs: Matrices,
    /// The matrices of the RHS, which count only if it is not packed.
    rhs: Matrices,
    rhs_form: RhsForm,
    outputs: Outputs,
    blocking: Blocking,
}

impl MatMul {
    pub fn new(cpu: &Cpu, launch: Launch<'_>) -> Result<Self> {
        let (MatMulOperands { lhs, rhs, outputs }, weights) = (MatMulOperands::new(launch)?, &launch.inputs[1]);
        let (Grid { rows, columns, .. }, k) = (outputs.out.grid, lhs.grid.columns);
        let shape = GemmShape { count: outputs.out.count(), rows, k, columns, width: panel_width(cpu, weights)? };
        let rhs_form = RhsForm::of(weights);
        let blocking =
            if rhs_form == RhsForm::Pairs { RhsForm::blocking_of_pairs(cpu, shape) } else { Blocking::new(cpu, shape) };
        Ok(Self { lhs, rhs, rhs_form, outputs, blocking })
    }
}

// SAFETY: a task writes its own rows and panels of the output, and its thread's scratch. It reads the residual, which
// may be the output, only there.
#[allow(unsafe_code)]
unsafe impl CpuKernel for MatMul {
    fn max_threads(&self) -> usize {
        self.blocking.max_threads()
    }

    fn scratch_per_thread(&self) -> usize {
        Blocking::SCRATCH_BYTES + self.rhs_form.scratch_bytes(&self.blocking)
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        self.blocking.run(context, &|context, task, scratch| {
            let packed = self.rhs_form.packed(&self.blocking, context.inputs[1], 0);
            let rhs = packed.unwrap_or_else(|| Rhs::Strided(self.rhs.get(context.floats(1), task.gemm)));
            let output = self.outputs.get(context, task.gemm);
            let gemm = Gemm { isa: context.isa, blocking: &self.blocking, rhs, output, scratch };
            gemm.multiply(self.lhs.get(context.floats(0), task.gemm), task);
        });
        Ok(())
    }
}
