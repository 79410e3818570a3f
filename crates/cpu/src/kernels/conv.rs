//! Convolution as a matrix product. Its left factor is read where it lies, unless its taps are very short.

use std::ops::Range;

use tenstow_core::primitive::Window;
use tenstow_core::{DType, Launch, Packing, Result};

use super::epilogue::Outputs;
use super::indirect::Indirect;
use super::matmul::panel_width;
use super::patches::Patches;
use super::winograd::{Tiling, Winograd};
use super::{Context, CpuKernel};
use crate::CpuBackend;
use crate::gemm::{Blocking, Left, Product, Right};
use crate::matrix::Grid;

pub struct Conv {
    patches: Patches,
    method: Method,
    blocking: Blocking,
    dtype: DType,
    /// The offset of the weights, if they are dense rather than packed.
    dense_weights: Option<usize>,
    outputs: Outputs,
    /// The scratch for a block of each factor.
    scratch: [usize; 2],
}

/// How the left factor is read.
enum Method {
    Pointwise,
    Winograd(Tiling),
    Indirect(Indirect),
    /// A cache-sized block at a time.
    Gathered,
}

impl Conv {
    pub fn new(cpu: &CpuBackend, window: &Window, launch: Launch<'_>) -> Result<Self> {
        let (patches, weights) = (Patches::new(window, launch)?, &launch.inputs[1]);
        let outputs = Outputs::of_window(launch, weights.layout.shape[0])?;
        let shape = [outputs.out.grid.rows, patches.depth(), outputs.out.grid.columns];
        let (groups, width) = (outputs.out.count(), panel_width(cpu, weights)?);
        let tiling = Tiling::new(&patches.geometry, [shape[0], patches.channels, shape[2]], width);
        let (method, blocking, left_bytes) = if let Some(tiling) = tiling.filter(|_| cpu.allows_winograd) {
            let shape = [tiling.count, shape[1], shape[2]];
            let blocking = Blocking::of_tiles(cpu, groups, shape, width, [tiling.points(), tiling.depth]);
            (Method::Winograd(tiling), blocking, Winograd::scratch_bytes(&tiling, &blocking))
        } else if !patches.are_scattered() {
            (Method::Pointwise, Blocking::new(cpu, groups, shape, width), 0)
        } else if let Some(indirect) = Indirect::new(&patches).filter(|_| shape[0] > 1) {
            let blocking = Blocking::new(cpu, groups, shape, width);
            (Method::Indirect(indirect), blocking, indirect.scratch_bytes(&blocking))
        } else {
            let blocking = Blocking::of_gathered(cpu, groups, shape, width);
            (Method::Gathered, blocking, blocking.most_rows() * blocking.depth_block * size_of::<f32>())
        };
        Ok(Self {
            patches,
            method,
            blocking,
            dtype: weights.dtype,
            dense_weights: (weights.packing == Packing::Strided).then_some(weights.layout.offset),
            outputs,
            scratch: [left_bytes.next_multiple_of(64), Right::scratch_bytes(weights, &blocking)],
        })
    }
}

impl CpuKernel for Conv {
    fn scratch_per_thread(&self) -> usize {
        Blocking::SCRATCH_BYTES + self.scratch.iter().sum::<usize>()
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        let Self { patches, blocking, .. } = self;
        let (Blocking { depth, columns, .. }, isa) = (*blocking, context.isa);
        blocking.run(context.isa, context.threads, context.scratch, &|task, scratch| {
            let (group, [own, scratch]) = (task.product, scratch.split(self.scratch));
            let right = match (self.dense_weights, blocking.packed_len() * self.dtype.size()) {
                (None, bytes) => Right::Packed(self.dtype, context.inputs[1].part(group * bytes, bytes)),
                (Some(offset), _) => Right::Strided(
                    Grid::rows(depth, columns, columns).over(context.floats(1), offset + group * depth * columns),
                ),
            };
            let product =
                Product { isa, blocking, right, finish: self.outputs.get(context, group), scratch: scratch.of() };
            let input = context.floats(0);
            let is_ready = |block: &Range<usize>| task.same_rows && block.len() == depth;
            let gather = |block: Range<usize>| {
                let left = Grid::rows(task.rows.len(), block.len(), block.len()).over(own.of(), 0);
                if !is_ready(&block) {
                    patches.gather(isa, (input, 0.0), group, [task.rows.start, block.start], left);
                }
                left
            };
            let look_up = |indirect: &Indirect, block: Range<usize>| {
                let input = patches.of_group(input, group);
                let pieces = indirect.pieces(blocking, input, task.rows.len(), block.clone(), own);
                if !is_ready(&block) {
                    indirect.fill(patches, [task.rows.start, block.start], &pieces);
                }
                Left::Pieces(pieces)
            };
            match &self.method {
                Method::Pointwise => product.multiply(patches.in_place(input, group).expect("it is pointwise"), task),
                Method::Winograd(tiling) => Winograd::new(tiling, patches, &product, task, own).run(input),
                Method::Indirect(indirect) => product.run(&|block| look_up(indirect, block), task),
                Method::Gathered if blocking.rows == 1 && blocking.depth_block == depth => {
                    product.multiply(gather(0..depth), task);
                }
                Method::Gathered => product.run(&|block| gather(block).into(), task),
            }
        });
        Ok(())
    }
}
