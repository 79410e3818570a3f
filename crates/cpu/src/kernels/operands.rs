//! The operands of matmuls and convolutions as matrices, and the checks on layouts that kernels share.

use tenstow_core::primitive::{Epilogue, matmul_views};
use tenstow_core::{DType, Launch, Layout, Operand, Packing, Result, ensure};

use crate::cells::Floats;
use crate::context::{Context, Cpu};
use crate::gemm::GemmOutput;
use crate::view::{Grid, Matrices, Placement};

/// The matrices of a batched matmul.
pub struct MatMulOperands {
    pub lhs: Matrices,
    pub rhs: Matrices,
    pub outputs: Outputs,
}

impl MatMulOperands {
    /// Finds the matrices of a launch. Where the RHS is the same throughout the batch, the other operands' matrices are
    /// stacked into taller ones if their strides allow.
    pub fn new(launch: Launch<'_>) -> Result<Self> {
        let [lhs, mut rhs, out, residual] = matmul_views(launch)?;
        expect_adjacent_rows(&out)?;
        expect_adjacent_rows(&residual)?;

        let (row_axis, rhs_grid) = (out.rank() - 2, Grid::split(&rhs).1);
        (rhs.shape[row_axis], rhs.strides[row_axis]) = (out.shape[row_axis], 0);
        let mut all_rows = [&lhs, &rhs, &out, &residual].map(|view| view.select_axes(0..=row_axis));
        Layout::merge_axes(&mut all_rows, 1);
        let [lhs_rows, rhs_rows, out_rows, residual_rows] = all_rows;
        // With single rows, the last merged axis is a batch axis, and the RHS may vary along it.
        let stacked = rhs_rows.strides.last() == Some(&0);
        let matrices = |view: &Layout, mut starts: Layout| {
            let mut grid = Grid::split(view).1;
            if stacked {
                (grid.rows, grid.row_stride) = (starts.shape.pop().unwrap_or(1), starts.strides.pop().unwrap_or(0));
            }
            Matrices { starts, grid }
        };
        Ok(Self {
            lhs: matrices(&lhs, lhs_rows),
            rhs: Matrices { grid: rhs_grid, ..matrices(&rhs, rhs_rows) },
            outputs: Outputs::new(launch, matrices(&out, out_rows), matrices(&residual, residual_rows)),
        })
    }
}

/// Where the output and the inputs of the epilogue lie, for each GEMM of a matmul or each group of a convolution.
pub struct Outputs {
    pub epilogue: Epilogue,
    pub out: Matrices,
    pub residual: Matrices,
    bias_offset: usize,
    /// The distance between the biases of neighbouring matrices.
    bias_step: usize,
}

impl Outputs {
    fn new(launch: Launch<'_>, out: Matrices, residual: Matrices) -> Self {
        let epilogue = launch.primitive.epilogue().unwrap_or_default();
        let bias_offset = epilogue.bias_input().map_or(0, |input| launch.inputs[input].layout.offset);
        Self { epilogue, out, residual, bias_offset, bias_step: 0 }
    }

    /// Finds the outputs of a convolution or a pooling, with a row for each pixel.
    pub fn of_window(launch: Launch<'_>, groups: usize) -> Result<Self> {
        let grouped = |layout: &Layout| {
            let Placement { grid: Grid { rows, columns, row_stride, .. }, offset } = pixel_rows(layout)?;
            let (shape, strides) = ([groups, rows, columns / groups], [(columns / groups) as isize, row_stride, 1]);
            Result::Ok(Matrices::new(&Layout { shape: shape[..].into(), strides: strides[..].into(), offset }))
        };
        let residual = launch.primitive.epilogue().and_then(|epilogue| epilogue.residual_input());
        let residual = grouped(&residual.map_or(launch.output(), |input| &launch.inputs[input]).layout)?;
        Ok(Self { bias_step: residual.grid.columns, ..Self::new(launch, grouped(&launch.output().layout)?, residual) })
    }

    /// The bias of one GEMM.
    pub fn bias<'a>(&self, context: &Context<'a>, index: usize) -> Option<Floats<'a>> {
        let start = self.bias_offset + index * self.bias_step;
        self.epilogue.bias_input().map(|input| &context.floats(input)[start..][..self.out.grid.columns])
    }

    /// The output and epilogue of one GEMM.
    pub fn get<'a>(&self, context: &Context<'a>, index: usize) -> GemmOutput<'a> {
        let Self { epilogue, out, residual, .. } = self;
        GemmOutput {
            bias: self.bias(context, index),
            residual: epilogue.residual_input().map(|input| residual.get(context.floats(input), index)),
            activation: epilogue.activation,
            out: out.get(context.output().of(), index),
        }
    }
}

/// The columns in each panel of an RHS, whether it is packed already or as it is used.
pub fn panel_width(cpu: &Cpu, rhs: &Operand) -> Result<usize> {
    if let Packing::Panels { width, .. } = rhs.packing {
        return Ok(width);
    }
    ensure!(!matches!(rhs.dtype, DType::F16 | DType::BF16), InvalidModel, "{} weights must be packed", rhs.dtype);
    Ok(cpu.isa.panel_width_for(rhs.layout.shape[rhs.layout.rank() - 1]))
}

/// A channels-last view as a matrix with one row for each pixel.
pub fn pixel_rows(layout: &Layout) -> Result<Placement> {
    expect_adjacent_rows(layout)?;
    let last = layout.rank() - 1;
    let mut pixels = [layout.select_axes(0..last)];
    Layout::merge_axes(&mut pixels, 1);
    ensure!(pixels[0].rank() == 1, InvalidModel, "an operand's pixels must be evenly spaced");
    let grid = Grid::rows(pixels[0].shape[0], layout.shape[last], pixels[0].strides[0] as usize);
    Ok(Placement { grid, offset: layout.offset })
}

/// Refuses a layout that the primitive's contract rules out.
pub fn expect_adjacent_rows(layout: &Layout) -> Result<()> {
    let adjacent = layout.shape.last().is_some_and(|&size| size <= 1) || layout.strides.last() == Some(&1);
    ensure!(adjacent || layout.is_empty(), InvalidModel, "an operand's last axis must be contiguous");
    Ok(())
}
