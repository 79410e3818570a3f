//! Batched matrix products that are summed in `f32`.

use tenstow_core::primitive::{BlockQuant, matmul_views};
use tenstow_core::{DType, Launch, Layout, Operand, Packing, Result, ensure};

use super::epilogue::Outputs;
use super::{Context, CpuKernel, expect_adjacent_rows};
use crate::CpuBackend;
use crate::gemm::{Blocked, Blocking, Product, Right};
use crate::matrix::{Grid, Matrix};
use crate::shared::Shared;

/// A batch of matrices in one operand.
pub struct Matrices {
    starts: Layout,
    pub grid: Grid,
}

impl Matrices {
    pub fn new(layout: &Layout) -> Self {
        let (starts, grid) = Grid::split(layout);
        Self { starts, grid }
    }

    pub fn count(&self) -> usize {
        self.starts.len()
    }

    pub fn get<'a, T>(&self, cells: &'a [Shared<T>], index: usize) -> Matrix<'a, T> {
        self.grid.over(cells, self.starts.position(index))
    }

    /// The two factors and the output of a matmul, then its residual (or the output again). Where the right factor is the
    /// same throughout the batch, the other operands' matrices are stacked into taller ones if their strides allow.
    pub fn of_matmul(launch: Launch<'_>) -> Result<[Self; 4]> {
        let mut views = matmul_views(launch)?;
        expect_adjacent_rows(&views[2])?;
        expect_adjacent_rows(&views[3])?;

        let row_axis = views[2].rank() - 2;
        let right = Grid::split(&views[1]).1;
        views[1].shape[row_axis] = views[2].shape[row_axis];
        views[1].strides[row_axis] = 0;
        let grids = views.each_ref().map(|view| Grid::split(view).1);
        let mut all_rows = views.map(|view| view.select_axes(0..=row_axis));
        Layout::merge_axes(&mut all_rows, 1);
        // With single rows, the last merged axis is a batch axis, and the right factor may vary along it.
        let stacked = all_rows[1].strides.last() == Some(&0);
        Ok(std::array::from_fn(|index| {
            let mut starts = all_rows[index].clone();
            let mut grid = grids[index];
            if stacked {
                (grid.rows, grid.row_stride) = (starts.shape.pop().unwrap_or(1), starts.strides.pop().unwrap_or(0));
            }
            Self { starts, grid: if index == 1 { right } else { grid } }
        }))
    }
}

/// The columns in each panel of a right factor, be it packed already or as it is used.
pub fn panel_width(cpu: &CpuBackend, right: &Operand) -> Result<usize> {
    if let Packing::Panels { width, .. } = right.packing {
        return Ok(width);
    }
    ensure!(!matches!(right.dtype, DType::F16 | DType::BF16), InvalidModel, "{} weights must be packed", right.dtype);
    Ok(cpu.isa.panel_width_for(right.layout.shape[right.layout.rank() - 1]))
}

enum Weights {
    Packed,
    Strided(Matrices),
    /// With the scales and the zero points.
    Blocked(BlockQuant, [(DType, (Grid, usize)); 2]),
}

pub struct MatMul {
    left: Matrices,
    right: Weights,
    dtype: DType,
    outputs: Outputs,
    blocking: Blocking,
    scratch: usize,
}

impl MatMul {
    pub fn new(cpu: &CpuBackend, blocks: Option<BlockQuant>, launch: Launch<'_>) -> Result<Self> {
        let ([left, right, out, residual], weights) = (Matrices::of_matmul(launch)?, &launch.inputs[1]);
        let shape @ [_, depth, columns] = [out.grid.rows, left.grid.columns, out.grid.columns];
        let blocking = Blocking::new(cpu, out.count(), shape, panel_width(cpu, weights)?);
        let (right, scratch) = match (blocks, weights.packing, launch.inputs) {
            (Some(blocks), packing, [.., scales, zeros]) => {
                ensure!(packing != Packing::Strided, InvalidModel, "blocked weights must be packed");
                let parameter = |operand: &Operand, per_element: usize| {
                    let view = operand.layout.broadcast_to(&[depth.div_ceil(blocks.rows * per_element), columns])?;
                    Result::Ok((operand.dtype, (Grid::split(&view).1, view.offset)))
                };
                let parameters = [parameter(scales, 1)?, parameter(zeros, blocks.zeros_per_element(zeros))?];
                (Weights::Blocked(blocks, parameters), Blocked::scratch_bytes(blocks, &blocking))
            }
            (_, Packing::Strided, _) => (Weights::Strided(right), Right::scratch_bytes(weights, &blocking)),
            _ => (Weights::Packed, Right::scratch_bytes(weights, &blocking)),
        };
        let outputs = Outputs::of_matmul(launch, out, residual);
        Ok(Self { left, right, dtype: weights.dtype, outputs, blocking, scratch })
    }
}

impl CpuKernel for MatMul {
    fn scratch_per_thread(&self) -> usize {
        Blocking::SCRATCH_BYTES + self.scratch
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        let (Self { blocking, dtype, .. }, weights) = (self, context.inputs[1]);
        blocking.run(context.isa, context.threads, context.scratch, &|task, scratch| {
            let blocked;
            let right = match &self.right {
                Weights::Packed => Right::Packed(*dtype, weights),
                Weights::Strided(matrices) => Right::Strided(matrices.get(weights.of(), task.product)),
                Weights::Blocked(blocks, parameters) => {
                    let [scales, zeros] = [0, 1].map(|index| {
                        let (dtype, view) = parameters[index];
                        (dtype, (context.inputs[context.inputs.len() - 2 + index], view))
                    });
                    blocked = Blocked { blocks: *blocks, signed: *dtype == DType::I8, weights, scales, zeros };
                    Right::Blocked(&blocked)
                }
            };
            let finish = self.outputs.get(context, task.product);
            let product = Product { isa: context.isa, blocking, right, finish, scratch: scratch.of() };
            product.multiply(self.left.get(context.floats(0), task.product), task);
        });
        Ok(())
    }
}
