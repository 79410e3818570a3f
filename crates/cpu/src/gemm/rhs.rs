//! The forms in which the RHS of a float GEMM is held. All but packed `f32` become that in scratch, a cache block at a
//! time.

use std::cell::Cell;
use std::ops::Range;

use tenstow_core::{DType, Operand, Packing};

use super::{BlockQuantRhs, Blocking};
use crate::cells::{ByteCells, Floats};
use crate::elementwise::convert;
use crate::simd::Isa;
use crate::view::{Grid, Matrix, UntypedMatrix};

/// The right-hand side of a float GEMM.
#[derive(Clone, Copy)]
pub enum Rhs<'a> {
    /// A weight of `float32` or a half float, in panels.
    Packed(DType, ByteCells<'a>),
    /// A block-quantised weight, in panels.
    BlockQuant(&'a BlockQuantRhs<'a>),
    /// A matrix of `f32` that is not packed, such as an activation.
    Strided(Matrix<'a>),
}

impl<'a> Rhs<'a> {
    /// The scratch that one thread needs for an RHS of floats.
    pub fn scratch_bytes(operand: &Operand, blocking: &Blocking) -> usize {
        let ready = operand.packing != Packing::Strided && operand.dtype == DType::F32;
        if ready { 0 } else { blocking.k_block * blocking.width * size_of::<f32>() }
    }

    /// The stored bytes of as many of these rows of a panel as exist.
    pub(super) fn stored(self, blocking: &Blocking, panel: usize, rows: Range<usize>) -> &'a [Cell<u8>] {
        let (bytes, range) = match self {
            Self::Packed(dtype, bytes) => {
                let (first, row_bytes) = (panel * blocking.k, blocking.width * dtype.size());
                (bytes, (first + rows.start) * row_bytes..(first + rows.end) * row_bytes)
            }
            Self::BlockQuant(quantized) => (quantized.weights, quantized.stored(blocking, panel, rows)),
            Self::Strided(_) => return &[],
        };
        let rest = bytes.of::<u8>().get(range.start..).unwrap_or_default();
        &rest[..range.len().min(rest.len())]
    }

    /// The given rows of a panel as packed `f32`s, made in `scratch` unless they are stored that way.
    pub(super) fn block(
        self,
        isa: Isa,
        blocking: &Blocking,
        scratch: Floats<'a>,
        panel: usize,
        rows: Range<usize>,
    ) -> Floats<'a> {
        let (first, length) = ((panel * blocking.k + rows.start) * blocking.width, rows.len() * blocking.width);
        match self {
            Self::Packed(DType::F32, bytes) => return &bytes.of()[first..][..length],
            Self::Packed(dtype, bytes) => {
                let all = Grid::rows(1, length, length);
                convert::widen(isa, dtype, UntypedMatrix { bytes, grid: all, offset: first }, all.over(scratch, 0));
            }
            Self::BlockQuant(quantized) => quantized.decode(isa, blocking, scratch, panel, rows),
            Self::Strided(matrix) => {
                matrix.block(rows, blocking.panel_columns(panel)).pack(isa, scratch, blocking.width);
            }
        }
        scratch
    }
}
