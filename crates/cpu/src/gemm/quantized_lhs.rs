//! Quantises the LHS of a GEMM to 8 bits, as ONNX Runtime does for `accuracy_level` 4.
//!
//! The values that meet one quantisation block of the weights share a scale, which makes their largest magnitude 127.

use fearless_simd::prelude::*;
use fearless_simd::{f32x4, f32x16, i32x16, u8x16};
use tenstow_core::primitive::BlockQuant;

use super::microkernel::{ByteProducts, QuantizedRows};
use crate::cells::{self, Floats, as_cells, load_as};
use crate::simd::math::ROUNDER;
use crate::simd::{Isa, vectorized};
use crate::view::{Grid, Matrix};

/// The values that are quantised at a time.
const STEP: usize = 16;
/// The longest block. A float holds its sums of products exactly.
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
        // With constant lengths, the loops over short blocks are unrolled.
        vectorized!(self.isa, |simd| match (self.blocks.rows, self.span) {
            (32, 32) => self.quantize_rows(simd, [32, 32], lhs, zero, to),
            (rows, span) => self.quantize_rows(simd, [rows, span], lhs, zero, to),
        })
    }

    #[inline(always)]
    fn quantize_rows<S: Simd>(
        self,
        simd: S,
        [block, span]: [usize; 2],
        lhs: Matrix<'_>,
        zero: f32,
        to: QuantizedRows<'_>,
    ) {
        let (span_cells, mut buffer) = (QuantizedRows::HEADER + span / 4, [0.0; MAX_BLOCK_ROWS]);
        let (block_cells, buffer) = (block / span * span_cells, &as_cells(&mut buffer)[..block]);
        let order = if self.blocks.bits == 4 { NIBBLE_ORDER } else { std::array::from_fn(|index| index as u8) };
        let order = u8x16::from_slice(simd, &order);
        for row in 0..lhs.grid.rows {
            let adjacent = if lhs.grid.column_stride == 1 { lhs.row(row) } else { &[] };
            for (index, to) in to.cells.row(row).chunks(block_cells).enumerate() {
                let values = adjacent.get(index * block..(index + 1) * block).unwrap_or_else(|| {
                    gather(lhs.block(row..row + 1, index * block..lhs.grid.columns.min((index + 1) * block)), buffer);
                    buffer
                });
                // As integers, the bits of NaN exceed those of every number.
                let mut largest = i32x16::splat(simd, 0);
                for values in values.chunks_exact(STEP) {
                    largest = largest.max(load_as::<S, f32x16<S>>(simd, values).bitcast::<i32x16<S>>() & i32::MAX);
                }
                let (scale, inverse) = scale_for(f32::from_bits(largest.reduce_max() as u32));
                for (values, to) in values.chunks_exact(span).zip(to.chunks_exact(span_cells)) {
                    let sum = round(simd, values, inverse, order, &to[QuantizedRows::HEADER..]);
                    to[0].set(scale);
                    to[1].set(-zero * sum as f32 * scale);
                }
            }
        }
    }
}

/// Rounds `values` times `factor` to bytes, stores each sixteen in the given order, and returns their sum.
#[inline(always)]
fn round<S: Simd>(simd: S, values: Floats<'_>, factor: f32, order: u8x16<S>, quads: Floats<'_>) -> i32 {
    let mut sums = i32x16::splat(simd, 0);
    for (values, quads) in values.chunks_exact(STEP).zip(quads.chunks_exact(STEP / 4)) {
        let moved = load_as::<S, f32x16<S>>(simd, values) * factor + ROUNDER;
        let rounded = moved.bitcast::<i32x16<S>>() - ROUNDER.to_bits() as i32;
        sums += rounded;
        let (low, high) = rounded.split();
        let (low, high) = low.saturating_narrow(high).split();
        let bytes = low.saturating_narrow(high).swizzle_dyn_within_blocks(order);
        cells::copy(as_cells(bytes.bitcast::<f32x4<S>>().as_mut_slice()), quads);
    }
    sums.reduce_sum()
}

/// Copies part of a row to `buffer`, with zeros after it.
#[inline(never)]
fn gather(part: Matrix<'_>, buffer: Floats<'_>) {
    cells::fill(&buffer[part.grid.columns..], 0.0);
    part.convert(part.grid.dense().over(buffer, 0), |value| value);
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
