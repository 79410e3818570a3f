//! The microkernel for a few rows of `f32` times block-quantised weights, which become `f32` in registers.

#![allow(unsafe_code)]

use super::operands::{TileWriter, load_vectors, row_starts};
use super::{Microkernel, QuantizedPanel, Tile, TileIsa, TileShapes, VectorOps};
use crate::gemm::GemmOutput;
use crate::gemm::gemv::PREFETCH_DISTANCE;
use crate::simd::prefetch;
use crate::view::{Grid, Matrix};

/// Multiplies by unsigned weights of `BITS` bits, and applies the epilogue but for any function.
#[derive(Clone, Copy)]
pub struct DequantMicrokernel<'a, const BITS: usize> {
    pub lhs: Matrix<'a>,
    pub rhs: QuantizedPanel<'a>,
    pub output: GemmOutput<'a>,
}

impl<const BITS: usize> Microkernel for DequantMicrokernel<'_, BITS> {
    /// They are as wide as those of floats, which take the same panels when there are many rows.
    const TILES: TileShapes = TileShapes {
        avx512: Tile { rows: 4, vectors: 4 },
        neon: Tile { rows: 4, vectors: 4 },
        sixteen: Tile { rows: 4, vectors: 2 },
    };
    const INTERLEAVED: bool = true;
    const MULTIPLIES_BYTES: bool = false;

    fn output(&self) -> Grid {
        self.output.out.grid
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    fn tiles<I: TileIsa, const R: usize, const V: usize>(&self, isa: I, first: usize, count: usize) {
        let (simd, columns, per_word) = (isa.vectors(), V * I::Vectors::LANES, 32 / BITS);
        let (Grid { columns: k, row_stride, column_stride, .. }, rhs) = (self.lhs.grid, &self.rhs);
        let rows = first..first + count * R;
        let all_lhs = self.lhs.block(rows.clone(), 0..k).first_cell();
        let (all_words, scales, zeros) = rhs.first_cells(k.div_ceil(per_word), k, columns);
        let (mut writer, steps) = (TileWriter::<_, V>::new(simd, self.output, rows), rhs.parameter_steps(k));

        for tile in 0..count {
            let (lhs, mut totals) = (row_starts::<R>(all_lhs, tile * R, row_stride), [writer.bias(); R]);
            let (mut words, mut next_words, mut along) = ([simd.splat(0.0); V], all_words, 0isize);
            for block in 0..k.div_ceil(rhs.block_rows) {
                rhs.prefetch_parameters(block, steps);
                let (mut sums, mut zero) = ([[simd.splat(0.0); V]; R], [simd.splat(rhs.common_zero); V]);
                if let Some(zeros) = zeros {
                    // SAFETY: the zero points were checked to have this block.
                    let own = unsafe { load_vectors::<_, V>(simd, zeros.add(block * rhs.width)) };
                    for vector in 0..V {
                        zero[vector] = simd.add(zero[vector], own[vector]);
                    }
                }
                let start = block * rhs.block_rows;
                for index in start..k.min(start.saturating_add(rhs.block_rows)) {
                    if index % per_word == 0 {
                        for line in 0..columns.div_ceil(16) {
                            prefetch(next_words.cast::<u8>().wrapping_add(PREFETCH_DISTANCE + 64 * line));
                        }
                        // SAFETY: the words were checked to have this row of weights.
                        words = unsafe { load_vectors(simd, next_words) };
                        for word in words.iter_mut().take(if BITS == 8 { V } else { 0 }) {
                            *word = simd.xor(*word, rhs.flip);
                        }
                        next_words = next_words.wrapping_add(rhs.width);
                    }
                    let mut weights = words;
                    for vector in 0..V {
                        let value = simd.to_float(simd.and(words[vector], (1 << BITS) - 1));
                        weights[vector] = simd.sub(value, zero[vector]);
                        words[vector] = simd.shift_right(words[vector], BITS as u32);
                    }
                    for row in 0..R {
                        // SAFETY: `along` is a column of this row of the LHS, whose bounds were checked.
                        let scalar = simd.splat(unsafe { *lhs[row].offset(along) });
                        for vector in 0..V {
                            sums[row][vector] = simd.mul_add(scalar, weights[vector], sums[row][vector]);
                        }
                    }
                    along = along.wrapping_add(column_stride);
                }
                // SAFETY: the scales were checked to have this block.
                let scale = unsafe { load_vectors::<_, V>(simd, scales.add(block * rhs.width)) };
                for row in 0..R {
                    for vector in 0..V {
                        totals[row][vector] = simd.mul_add(sums[row][vector], scale[vector], totals[row][vector]);
                    }
                }
            }
            writer.write(totals);
        }
    }
}
