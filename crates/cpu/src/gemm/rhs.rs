//! The forms in which the RHS of a float GEMM is held. All but pairs and packed `f32` become the latter in scratch, a
//! cache block at a time.

use std::cell::Cell;
use std::ops::Range;

use tenstow_core::{DType, Operand, Packing};

use super::{BlockQuantRhs, Blocking, GemmShape};
use crate::cells::{ByteCells, Floats};
use crate::context::Cpu;
use crate::elementwise::convert;
use crate::simd::Isa;
use crate::view::{Grid, Matrix, UntypedMatrix};

/// The right-hand side of a float GEMM.
#[derive(Clone, Copy)]
pub enum Rhs<'a> {
    /// A weight of `float32` or a half float, in panels.
    Packed(DType, ByteCells<'a>),
    /// A weight of `bfloat16` in interleaved panels, whose pairs the processor multiplies. The GEMM's K counts pairs.
    Pairs(ByteCells<'a>),
    /// A block-quantised weight, in panels.
    BlockQuant(&'a BlockQuantRhs<'a>),
    /// A matrix of `f32` that is not packed, such as an activation.
    Strided(Matrix<'a>),
}

/// How an operand of floats is held, which says what kind of [`Rhs`] it gives.
#[derive(Clone, Copy, PartialEq)]
pub enum RhsForm {
    Packed(DType),
    Pairs,
    Strided,
}

impl RhsForm {
    pub fn of(operand: &Operand) -> Self {
        match operand.packing {
            Packing::Strided => Self::Strided,
            Packing::Panels { interleaved: true, .. } if operand.dtype == DType::BF16 => Self::Pairs,
            Packing::Panels { .. } => Self::Packed(operand.dtype),
        }
    }

    /// Cuts GEMMs by pairs, whose LHS each task rounds a cache block at a time.
    pub fn blocking_of_pairs(cpu: &Cpu, shape: GemmShape) -> Blocking {
        Blocking::for_im2col(cpu, GemmShape { k: shape.k.div_ceil(2), ..shape })
    }

    /// The bytes that one thread needs as the scratch of its [`Gemm`](super::Gemm).
    pub fn scratch_bytes(self, blocking: &Blocking) -> usize {
        let lines = match self {
            Self::Packed(DType::F32) => 0,
            Self::Pairs => blocking.max_rows(),
            Self::Packed(_) | Self::Strided => blocking.width,
        };
        lines * blocking.k_block * size_of::<f32>()
    }

    /// The weight at `index` among those in `bytes`, unless they are not packed.
    pub fn packed<'a>(self, blocking: &Blocking, bytes: ByteCells<'a>, index: usize) -> Option<Rhs<'a>> {
        let part = |size: usize| bytes.part(index * blocking.packed_len() * size, blocking.packed_len() * size);
        match self {
            Self::Packed(dtype) => Some(Rhs::Packed(dtype, part(dtype.size()))),
            Self::Pairs => Some(Rhs::Pairs(part(size_of::<f32>()))),
            Self::Strided => None,
        }
    }
}

impl<'a> Rhs<'a> {
    /// The stored bytes of as many of these rows of a panel as exist.
    pub(super) fn stored(self, blocking: &Blocking, panel: usize, rows: Range<usize>) -> &'a [Cell<u8>] {
        let (bytes, range) = match self {
            Self::Packed(dtype, bytes) => {
                let (first, row_bytes) = (panel * blocking.k, blocking.width * dtype.size());
                (bytes, (first + rows.start) * row_bytes..(first + rows.end) * row_bytes)
            }
            Self::Pairs(bytes) => return Self::Packed(DType::F32, bytes).stored(blocking, panel, rows),
            Self::BlockQuant(quantized) => (quantized.weights, quantized.stored(blocking, panel, rows)),
            Self::Strided(_) => return &[],
        };
        let rest = bytes.of::<u8>().get(range.start..).unwrap_or_default();
        &rest[..range.len().min(rest.len())]
    }

    /// The given rows of a panel as packed `f32`s or pairs, made in `scratch` unless they are stored that way.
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
            Self::Packed(DType::F32, bytes) | Self::Pairs(bytes) => return &bytes.of()[first..][..length],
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
