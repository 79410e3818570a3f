//! Where the output of a product and the inputs of its epilogue lie.

use tenstow_core::primitive::Epilogue;
use tenstow_core::{Launch, Layout, Result};

use super::Context;
use super::matmul::Matrices;
use super::window::pixel_rows;
use crate::gemm::Finish;
use crate::matrix::Grid;

/// One matrix for each product of a matmul, or each group of a convolution.
pub struct Outputs {
    epilogue: Epilogue,
    pub out: Matrices,
    residual: Matrices,
    bias_offset: usize,
    /// The distance between the biases of neighbouring matrices.
    bias_step: usize,
}

impl Outputs {
    pub fn of_matmul(launch: Launch<'_>, out: Matrices, residual: Matrices) -> Self {
        let epilogue = launch.primitive.epilogue().unwrap_or_default();
        let bias_offset = epilogue.bias_input().map_or(0, |input| launch.inputs[input].layout.offset);
        Self { epilogue, out, residual, bias_offset, bias_step: 0 }
    }

    pub fn of_window(launch: Launch<'_>, groups: usize) -> Result<Self> {
        let grouped = |layout: &Layout| {
            let (Grid { rows, columns, row_stride, .. }, offset) = pixel_rows(layout)?;
            let (shape, strides) = ([groups, rows, columns / groups], [(columns / groups) as isize, row_stride, 1]);
            Result::Ok(Matrices::new(&Layout { shape: shape[..].into(), strides: strides[..].into(), offset }))
        };
        let residual = launch.primitive.epilogue().and_then(|epilogue| epilogue.residual_input());
        let residual = grouped(&residual.map_or(launch.output(), |input| &launch.inputs[input]).layout)?;
        Ok(Self {
            bias_step: residual.grid.columns,
            ..Self::of_matmul(launch, grouped(&launch.output().layout)?, residual)
        })
    }

    pub fn get<'a>(&self, context: &Context<'a>, index: usize) -> Finish<'a> {
        let Self { epilogue, out, residual, .. } = self;
        let bias = |input| &context.floats(input)[self.bias_offset + index * self.bias_step..][..out.grid.columns];
        Finish {
            bias: epilogue.bias_input().map(bias),
            residual: epilogue.residual_input().map(|input| residual.get(context.floats(input), index)),
            activation: epilogue.activation,
            out: out.get(context.output.of(), index),
        }
    }
}
