//! Float convolution as a GEMM for each group, and the choice of its algorithm.

use std::ops::Range;

use tenstow_core::primitive::Window;
use tenstow_core::{DType, Launch, Packing, Result};

use super::im2col::{Im2col, Origin};
use super::indirect::Indirect;
use super::winograd::{Tiling, Winograd};
use crate::cells::ByteCells;
use crate::context::{Context, Cpu, CpuKernel};
use crate::gemm::{Blocking, Gemm, GemmShape, Lhs, Rhs, Task};
use crate::kernels::operands::{Outputs, panel_width};
use crate::view::Grid;

pub struct Conv {
    im2col: Im2col,
    algorithm: Algorithm,
    blocking: Blocking,
    weights_dtype: DType,
    /// The offset of the weights, if they are dense rather than packed.
    dense_weights: Option<usize>,
    outputs: Outputs,
    lhs_scratch: usize,
    rhs_scratch: usize,
}

/// How a convolution gets the LHS of its GEMM.
enum Algorithm {
    /// The input already is that matrix.
    Pointwise,
    /// The input is transformed, tile by tile.
    Winograd(Tiling),
    /// The input is read where it lies, through an indirection buffer.
    Indirect(Indirect),
    /// The im2col matrix is gathered, a cache block at a time.
    Im2col,
}

impl Algorithm {
    fn choose(cpu: &Cpu, im2col: &Im2col, shape: GemmShape) -> Self {
        if let Some(tiling) = Tiling::new(im2col, shape).filter(|_| cpu.allows_winograd) {
            Self::Winograd(tiling)
        } else if !im2col.are_scattered() {
            Self::Pointwise
        } else if let Some(indirect) = Indirect::new(im2col).filter(|_| shape.rows > 1) {
            Self::Indirect(indirect)
        } else {
            Self::Im2col
        }
    }

    fn blocking(&self, cpu: &Cpu, shape: GemmShape) -> Blocking {
        match self {
            Self::Pointwise | Self::Indirect(_) => Blocking::new(cpu, shape),
            Self::Winograd(tiling) => {
                Blocking::for_winograd(cpu, GemmShape { rows: tiling.count, ..shape }, tiling.points(), tiling.k)
            }
            Self::Im2col => Blocking::for_im2col(cpu, shape),
        }
    }

    fn scratch_bytes(&self, blocking: &Blocking) -> usize {
        match self {
            Self::Pointwise => 0,
            Self::Winograd(tiling) => Winograd::scratch_bytes(tiling, blocking),
            Self::Indirect(indirect) => indirect.scratch_bytes(blocking),
            Self::Im2col => blocking.max_rows() * blocking.k_block * size_of::<f32>(),
        }
    }
}

impl Conv {
    pub fn new(cpu: &Cpu, window: &Window, launch: Launch<'_>) -> Result<Self> {
        let (im2col, weights) = (Im2col::new(window, launch)?, &launch.inputs[1]);
        let outputs = Outputs::of_window(launch, weights.layout.shape[0])?;
        let (Grid { rows, columns, .. }, width) = (outputs.out.grid, panel_width(cpu, weights)?);
        let shape = GemmShape { count: outputs.out.count(), rows, k: im2col.k(), columns, width };
        let algorithm = Algorithm::choose(cpu, &im2col, shape);
        let blocking = algorithm.blocking(cpu, shape);
        Ok(Self {
            lhs_scratch: algorithm.scratch_bytes(&blocking).next_multiple_of(64),
            rhs_scratch: Rhs::scratch_bytes(weights, &blocking),
            im2col,
            algorithm,
            blocking,
            weights_dtype: weights.dtype,
            dense_weights: (weights.packing == Packing::Strided).then_some(weights.layout.offset),
            outputs,
        })
    }

    /// The weights of one group.
    fn rhs<'a>(&self, context: &Context<'a>, group: usize) -> Rhs<'a> {
        let Blocking { k, columns, .. } = self.blocking;
        match (self.dense_weights, self.blocking.packed_len() * self.weights_dtype.size()) {
            (None, bytes) => Rhs::Packed(self.weights_dtype, context.inputs[1].part(group * bytes, bytes)),
            (Some(offset), _) => {
                Rhs::Strided(Grid::rows(k, columns, columns).over(context.floats(1), offset + group * k * columns))
            }
        }
    }

    fn run_task(&self, context: &Context<'_>, task: &Task, scratch: ByteCells<'_>) {
        let (Self { im2col, blocking, .. }, isa, group) = (self, context.isa, task.gemm);
        let [lhs_scratch, rhs_scratch] = scratch.split([self.lhs_scratch, self.rhs_scratch]);
        let (input, rhs, output) = (context.floats(0), self.rhs(context, group), self.outputs.get(context, group));
        let gemm = Gemm { isa, blocking, rhs, output, scratch: rhs_scratch.of() };
        let is_ready = |ks: &Range<usize>| task.same_rows && ks.len() == blocking.k;
        let origin = |ks: &Range<usize>| Origin { pixel: task.rows.start, element: ks.start };
        let gather = |ks: Range<usize>| {
            let lhs = Grid::rows(task.rows.len(), ks.len(), ks.len()).over(lhs_scratch.of(), 0);
            if !is_ready(&ks) {
                im2col.gather(isa, input, 0.0, group, origin(&ks), lhs);
            }
            lhs
        };
        let look_up = |indirect: &Indirect, ks: Range<usize>| {
            let lhs = indirect.lhs(blocking, im2col.of_group(input, group), task.rows.len(), ks.clone(), lhs_scratch);
            if !is_ready(&ks) {
                indirect.fill(im2col, origin(&ks), &lhs);
            }
            Lhs::Indirect(lhs)
        };
        match &self.algorithm {
            Algorithm::Pointwise => gemm.multiply(im2col.in_place(input, group).expect("it is pointwise"), task),
            Algorithm::Winograd(tiling) => Winograd::new(tiling, im2col, &gemm, task, lhs_scratch).run(input),
            Algorithm::Indirect(indirect) => gemm.run(&|ks| look_up(indirect, ks), task),
            Algorithm::Im2col if blocking.rows == 1 && blocking.k_block == blocking.k => {
                gemm.multiply(gather(0..blocking.k), task);
            }
            Algorithm::Im2col => gemm.run(&|ks| gather(ks).into(), task),
        }
    }
}

// SAFETY: a task writes its own pixels (Winograd's tiles share none) and panels of the output, and its thread's
// scratch. It reads the residual, which may be the output, only there.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Conv {
    fn scratch_per_thread(&self) -> usize {
        Blocking::SCRATCH_BYTES + self.lhs_scratch + self.rhs_scratch
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        self.blocking.run(context, &|context, task, scratch| self.run_task(context, task, scratch));
        Ok(())
    }
}
