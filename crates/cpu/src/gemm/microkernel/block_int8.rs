//! The microkernel for an LHS that is quantised to 8 bits by block, times block-quantised weights.
//!
//! Integers are summed exactly over a *span* of K, which is a quantisation block or an equal part of one. With `q` for
//! the weights, `z` for their zero point and `a` for the LHS's integers, a span adds this to the output:
//!
//! `(sum(q * a) * lhs_scale - z * sum(a) * lhs_scale) * rhs_scale`

#![allow(unsafe_code)]

use super::operands::{TileWriter, load_vectors, row_starts};
use super::{Microkernel, QuantizedPanel, Tile, TileIsa, TileShapes, VectorOps};
use crate::gemm::GemmOutput;
use crate::gemm::gemv::PREFETCH_DISTANCE;
use crate::simd::{inlined, prefetch};
use crate::view::{Grid, Matrix};

/// Rows of the LHS, quantised. Each span of a row is its scale, its correction, and then its integers as quads.
///
/// The correction is `-sum(a) * lhs_scale`, times the zero point if the weights have only one. The integers are in the
/// order of the weights in a word: for 4-bit weights, the even ones of each eight come before the odd ones.
#[derive(Clone, Copy)]
pub struct QuantizedRows<'a> {
    pub cells: Matrix<'a>,
    pub k: usize,
    /// The length of a span, which is a multiple of 16. Zeros fill the last one.
    pub span: usize,
}

impl QuantizedRows<'_> {
    /// The cells before the integers of a span.
    pub const HEADER: usize = 2;
    /// The longest span whose products by 4-bit weights fit sums of 16 bits.
    pub const MAX_SATURATING_SPAN: usize = 32;

    /// The cells in a row.
    pub fn row_length(k: usize, span: usize) -> usize {
        k.div_ceil(span) * (Self::HEADER + span / 4)
    }
}

/// Multiplies by weights of `BITS` bits, which is 4 or 8, and applies the epilogue but for any function.
#[derive(Clone, Copy)]
pub struct BlockInt8Microkernel<'a, const BITS: usize> {
    pub lhs: QuantizedRows<'a>,
    pub rhs: QuantizedPanel<'a>,
    pub output: GemmOutput<'a>,
}

impl<const BITS: usize> Microkernel for BlockInt8Microkernel<'_, BITS> {
    /// Each element has a sum of integers and one of floats. Narrow panels also share a GEMV evenly between threads.
    const TILES: TileShapes = TileShapes {
        avx512: Tile { rows: 6, vectors: 2 },
        neon: Tile { rows: 4, vectors: 4 },
        sixteen: Tile { rows: 4, vectors: 2 },
    };
    const INTERLEAVED: bool = true;
    const MULTIPLIES_BYTES: bool = true;

    fn output(&self) -> Grid {
        self.output.out.grid
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    fn tiles<I: TileIsa, const R: usize, const V: usize>(&self, isa: I, first: usize, count: usize) {
        let (simd, columns, quads_per_word) = (isa.vectors(), V * I::Vectors::LANES, 8 / BITS);
        let (QuantizedRows { cells, k, span }, rhs, rows) = (self.lhs, &self.rhs, first..first + count * R);
        assert!(cells.grid.column_stride == 1 && span.is_multiple_of(16) && rhs.block_rows.is_multiple_of(span));
        let (words, span_words, block_spans) = (k.div_ceil(32 / BITS), span / (32 / BITS), rhs.block_rows / span);
        let all_lhs = cells.block(rows.clone(), 0..QuantizedRows::row_length(k, span)).first_cell();
        let (all_words, scales, zeros) = rhs.first_cells(words, k, columns);
        let (mut writer, steps) = (TileWriter::<_, V>::new(simd, self.output, rows), rhs.parameter_steps(k));
        // A lone tile prefetches just ahead of itself. Several share out the next panel.
        let (tile_rows, row_bytes) = (const { Self::TILES.of(I::REGISTERS).rows }, 4 * rhs.width);
        let tiles = self.output.out.grid.rows.div_ceil(tile_rows);
        let upcoming_step = row_bytes.div_ceil(tiles);
        let ahead = if tiles == 1 { PREFETCH_DISTANCE } else { words * row_bytes };
        let mut upcoming =
            all_words.cast::<u8>().wrapping_add(ahead + first.div_ceil(tile_rows) * words * upcoming_step);

        for tile in 0..count {
            let (lhs, mut totals) = (row_starts::<R>(all_lhs, tile * R, cells.grid.row_stride), [writer.bias(); R]);
            // SAFETY: it is called only for cells of spans that have words, and the bounds of those were checked.
            let splat = inlined!(|row: usize, along: usize| simd.splat(unsafe { *lhs[row].add(along) }));
            let (mut next_words, mut words_left, mut along) = (all_words, words, 0usize);
            let (mut block, mut spans_left) = (0usize, block_spans);
            while words_left > 0 {
                let (header, length) = (along, span_words.min(words_left));
                let mut sums = [[simd.splat(0.0); V]; R];
                along = along.wrapping_add(QuantizedRows::HEADER);
                for _ in 0..length {
                    prefetch(upcoming);
                    if columns > 16 {
                        prefetch(upcoming.wrapping_add(64));
                    }
                    // SAFETY: the bounds of this row of words were checked.
                    let loaded = unsafe { load_vectors::<_, V>(simd, next_words) };
                    for quad in 0..quads_per_word {
                        let mut weights = loaded;
                        for weight in &mut weights {
                            *weight = match BITS {
                                4 => simd.and(simd.shift_right(*weight, 4 * quad as u32), 0x0F0F_0F0F),
                                _ => simd.xor(*weight, rhs.flip),
                            };
                        }
                        for row in 0..R {
                            let values = splat(row, along.wrapping_add(quad));
                            for vector in 0..V {
                                sums[row][vector] = match BITS {
                                    4 => isa.dot_nibbles(sums[row][vector], weights[vector], values),
                                    _ => isa.dot_bytes(sums[row][vector], weights[vector], values),
                                };
                            }
                        }
                    }
                    (next_words, along) = (next_words.wrapping_add(rhs.width), along.wrapping_add(quads_per_word));
                    upcoming = upcoming.wrapping_add(upcoming_step);
                }

                let parameters = block.wrapping_mul(rhs.width);
                // SAFETY: the scales were checked to have this block.
                let scale = unsafe { load_vectors::<_, V>(simd, scales.add(parameters)) };
                let mut add_span = inlined!(|zero: Option<[_; V]>| {
                    for row in 0..R {
                        let (lhs_scale, correction) = (splat(row, header), splat(row, header.wrapping_add(1)));
                        for vector in 0..V {
                            let sum = if BITS == 4 { isa.nibble_sums(sums[row][vector]) } else { sums[row][vector] };
                            let correction = match zero {
                                Some(zero) => simd.mul(correction, zero[vector]),
                                None => correction,
                            };
                            let sum = simd.mul_add(simd.to_float(sum), lhs_scale, correction);
                            totals[row][vector] = simd.mul_add(sum, scale[vector], totals[row][vector]);
                        }
                    }
                });
                if let Some(zeros) = zeros {
                    // SAFETY: the zero points were checked to have this block.
                    let mut own = unsafe { load_vectors::<_, V>(simd, zeros.add(parameters)) };
                    for zero in own.iter_mut().take(if BITS == 8 { V } else { 0 }) {
                        *zero = simd.add(*zero, simd.splat(rhs.common_zero));
                    }
                    add_span(Some(own));
                } else {
                    add_span(None);
                }
                if first + tile == 0 {
                    rhs.prefetch_parameters(block, steps);
                }
                (words_left, spans_left) = (words_left.wrapping_sub(length), spans_left.wrapping_sub(1));
                if spans_left == 0 {
                    (block, spans_left) = (block.wrapping_add(1), block_spans);
                }
            }
            writer.write(totals);
        }
    }
}
