//! Quantises the LHS of a GEMM to 8 bits, as ONNX Runtime does for `accuracy_level` 4.
//!
//! The values that meet one quantisation block of the weights share a scale, which makes their largest magnitude 127.

use fearless_simd::prelude::*;
use fearless_simd::{f32x4, f32x16, i32x16, u8x16};
use tenstow_core::primitive::BlockQuant;

use super::microkernel::{ByteProducts, QuantizedRows};
use crate::cells::{self, Floats, as_cells, load_as};
use crate::simd::math::ROUNDER;
use crate::simd::{Isa, inlined, vectorized};
use crate::view::{Grid, Matrix};

/// The values that are quantised at a time.
const STEP: usize = 16;
/// The longest block whose sums of products a float holds exactly.
const MAX_BLOCK_ROWS: usize = 512;
/// The order of the nibbles in two words of weights, where the low one of each byte comes first.
const NIBBLE_ORDER: [u8; STEP] = [0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15];

/// How an LHS is quantised for some weights.
#[derive(Clone, Copy)]
pub struct LhsQuantizer {
    isa: Isa,
    blocks: BlockQuant,
    span: usize,
}

impl LhsQuantizer {
    /// The quantiser for such weights, if they allow one and a microkernel takes them.
    pub fn new(isa: Isa, blocks: BlockQuant) -> Option<Self> {
        let BlockQuant { bits, rows, int8_lhs } = blocks;
        let fits = matches!(bits, 4 | 8) && (1..=MAX_BLOCK_ROWS).contains(&rows) && rows.is_multiple_of(STEP);
        let span = match bits == 4 && ByteProducts::of(isa).saturate {
            true if rows.is_multiple_of(QuantizedRows::MAX_SATURATING_SPAN) => QuantizedRows::MAX_SATURATING_SPAN,
            true => STEP,
            false => rows,
        };
        (int8_lhs && fits).then_some(Self { isa, blocks, span })
    }

    /// The cells that one quantised row takes.
    pub fn row_length(self, k: usize) -> usize {
        QuantizedRows::row_length(k, self.span)
    }

    /// The place in `scratch` for the quantised rows of `lhs`.
    pub(super) fn rows_in<'a>(self, lhs: Grid, scratch: Floats<'a>) -> QuantizedRows<'a> {
        let length = self.row_length(lhs.columns);
        QuantizedRows { cells: Grid::rows(lhs.rows, length, length).over(scratch, 0), k: lhs.columns, span: self.span }
    }

    /// Fills `to` from `lhs`. `zero` is the factor of the corrections.
    pub(super) fn quantize(self, lhs: Matrix<'_>, zero: f32, to: QuantizedRows<'_>) {
        vectorized!(self.isa, |simd| for row in 0..lhs.grid.rows {
            self.quantize_row(simd, lhs.block(row..row + 1, 0..to.k), zero, to.cells.row(row));
        })
    }

    #[inline(always)]
    fn quantize_row<S: Simd>(self, simd: S, row: Matrix<'_>, zero: f32, to: Floats<'_>) {
        let (k, span_cells) = (row.grid.columns, QuantizedRows::HEADER + self.span / 4);
        let adjacent = if row.grid.column_stride == 1 { row.row(0) } else { &[] };
        let load = inlined!(|start: usize| match adjacent.get(start..start + STEP) {
            Some(cells) => load_as::<S, f32x16<S>>(simd, cells),
            None => f32x16::from_slice(simd, &padded(row, start)),
        });
        let (mut spans, order) = (to.chunks_exact(span_cells), u8x16::from_slice(simd, &NIBBLE_ORDER));
        let mut start = 0;
        while start < k {
            // As integers, the bits of NaN exceed those of every number.
            let (end, mut largest) = (k.min(start + self.blocks.rows), i32x16::splat(simd, 0));
            for at in (start..end).step_by(STEP) {
                largest = largest.max(load(at).bitcast::<i32x16<S>>() & i32::MAX);
            }
            let (scale, inverse) = scale_for(f32::from_bits(largest.reduce_max() as u32));
            while start < end {
                let (header, quads) = spans.next().expect("the row has room").split_at(QuantizedRows::HEADER);
                let mut sums = i32x16::splat(simd, 0);
                for quads in quads.chunks_exact(STEP / 4) {
                    let rounded = (load(start) * inverse + ROUNDER).bitcast::<i32x16<S>>() - ROUNDER.to_bits() as i32;
                    sums += rounded;
                    let (low, high) = rounded.split();
                    let (low, high) = low.narrow(high).split();
                    let bytes = low.narrow(high);
                    let bytes = if self.blocks.bits == 4 { bytes.swizzle_dyn_within_blocks(order) } else { bytes };
                    cells::copy(as_cells(bytes.bitcast::<f32x4<S>>().as_mut_slice()), quads);
                    start += STEP;
                }
                header[0].set(scale);
                header[1].set(-zero * sums.reduce_sum() as f32 * scale);
            }
        }
    }
}

/// The values of a row from `start` on, with zeros past its end.
#[inline(never)]
fn padded(row: Matrix<'_>, start: usize) -> [f32; STEP] {
    let value = |column| if column < row.grid.columns { row.cells[row.position(0, column)].get() } else { 0.0 };
    std::array::from_fn(|index| value(start + index))
}

/// The scale of a block with this largest magnitude, and its inverse. A block that holds NaN or infinity makes its
/// products NaN, and one whose scale would be subnormal counts as zeros.
#[inline(always)]
fn scale_for(largest: f32) -> (f32, f32) {
    if !largest.is_finite() {
        (f32::NAN, 0.0)
    } else if largest < 127.0 * f32::MIN_POSITIVE {
        (0.0, 0.0)
    } else {
        (largest / 127.0, 127.0 / largest)
    }
}
