//! The output of a GEMM, with the epilogue that is applied before it is stored.

use std::ops::Range;

use tenstow_core::primitive::Activation;

use crate::cells::Floats;
use crate::view::Matrix;

/// The destination of a GEMM and its epilogue: `out = activation(lhs * rhs + bias + residual)`.
#[derive(Clone, Copy)]
pub struct GemmOutput<'a> {
    /// One addend for each column.
    pub bias: Option<Floats<'a>>,
    /// One addend for each element. It may be `out` itself.
    pub residual: Option<Matrix<'a>>,
    pub activation: Option<Activation>,
    pub out: Matrix<'a>,
}

impl GemmOutput<'_> {
    /// The output and epilogue of the given rows and columns.
    #[inline]
    pub fn block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        Self {
            bias: self.bias.map(|bias| &bias[columns.clone()]),
            residual: self.residual.map(|residual| residual.block(rows.clone(), columns.clone())),
            activation: self.activation,
            out: self.out.block(rows, columns),
        }
    }
}
