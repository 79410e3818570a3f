//! Block-quantised weights: a few bits each, with a scale and a zero point for each quantisation block of rows.
//! They are decoded as they are used.

use std::cell::Cell;
use std::ops::Range;

use fearless_simd::prelude::*;
use tenstow_core::DType;
use tenstow_core::primitive::BlockQuant;

use super::Blocking;
use super::gemv::{PREFETCH_DISTANCE, by_vectors, rows_of_sums};
use crate::cells::{ByteCells, Floats, load, store};
use crate::elementwise::{convert, subnormals};
use crate::simd::lanes::splat;
use crate::simd::{Isa, Native, inlined, prefetch, vectorized};
use crate::view::{Grid, UntypedMatrix};

/// A block-quantised weight as the RHS of a GEMM.
pub struct BlockQuantRhs<'a> {
    pub blocks: BlockQuant,
    pub signed: bool,
    /// The quantised values, in panels.
    pub weights: ByteCells<'a>,
    pub scales: Parameter<'a>,
    pub zeros: Parameter<'a>,
}

/// The scales or the zero points of a weight, with a row for each quantisation block. Zero points of fewer than 8 bits
/// share their bytes.
#[derive(Clone, Copy)]
pub struct Parameter<'a> {
    pub dtype: DType,
    pub matrix: UntypedMatrix<'a>,
}

/// The scales and zero points of some quantisation blocks of a panel, as a row of floats for each.
#[derive(Clone, Copy)]
struct DecodedParameters<'a> {
    scales: Floats<'a>,
    zeros: Floats<'a>,
}

impl BlockQuantRhs<'_> {
    /// The scratch that one thread needs.
    pub fn scratch_bytes(blocks: BlockQuant, blocking: &Blocking) -> usize {
        (blocking.k_block + 2 * blocking.k.div_ceil(blocks.rows)) * blocking.width * size_of::<f32>()
    }

    /// The range of `weights` that holds the given rows of a panel.
    pub(super) fn stored(&self, blocking: &Blocking, panel: usize, rows: Range<usize>) -> Range<usize> {
        let per_byte = self.blocks.per_byte();
        let (first, end) = (rows.start / per_byte, rows.end.div_ceil(per_byte));
        let before = panel * blocking.k.div_ceil(per_byte);
        (before + first) * blocking.width..(before + end) * blocking.width
    }

    fn panel(&self, blocking: &Blocking, panel: usize) -> &[Cell<u8>] {
        let range = self.stored(blocking, panel, 0..blocking.k);
        self.weights.part(range.start, range.len()).of()
    }

    /// The offset that makes a signed value unsigned, whether it is added or flipped in.
    fn sign_offset(&self) -> i32 {
        if self.signed { 128 } else { 0 }
    }

    /// Decodes the parameters of some quantisation blocks of a panel into the scratch, after the room for its weights.
    fn parameters<'s>(
        &self,
        isa: Isa,
        blocking: &Blocking,
        scratch: Floats<'s>,
        panel: usize,
        blocks: Range<usize>,
    ) -> DecodedParameters<'s> {
        let (columns, width) = (blocking.panel_columns(panel), blocking.width);
        let (scales, zeros) = scratch[blocking.k_block * width..].split_at(blocks.len() * width);
        if columns.len() < width {
            // Stale bits could be subnormal, and slow.
            [scales, &zeros[..scales.len()]].iter().for_each(|cells| crate::cells::fill(cells, 0.0));
        }
        for (Parameter { dtype, matrix }, to) in [(self.scales, scales), (self.zeros, zeros)] {
            let (from, to) = (matrix.of::<u8>(), Grid::rows(blocks.len(), columns.len(), width).over(to, 0));
            if dtype.is_float() || self.blocks.bits == 8 {
                let part = from.block(blocks.clone(), columns.clone());
                convert::widen(isa, dtype, UntypedMatrix { grid: part.grid, offset: part.offset, ..matrix }, to);
                continue;
            }
            let (BlockQuant { bits, .. }, per_byte) = (self.blocks, self.blocks.per_byte());
            for (row, block) in blocks.clone().enumerate() {
                let (bytes, shift) = (block / per_byte..block / per_byte + 1, block % per_byte * bits);
                let unpack = |byte: u8| f32::from(byte >> shift & ((1 << bits) - 1));
                from.block(bytes, columns.clone()).convert(to.block(row..row + 1, 0..columns.len()), unpack);
            }
        }
        if self.scales.dtype != DType::F16 && subnormals::are_flushed(isa) {
            subnormals::flush(isa, subnormals::MIN_WEIGHT, scales, scales);
        }
        DecodedParameters { scales, zeros }
    }

    /// Writes the given rows of a panel to the start of the scratch.
    pub(super) fn decode(&self, isa: Isa, blocking: &Blocking, scratch: Floats<'_>, panel: usize, rows: Range<usize>) {
        let blocks = rows.start / self.blocks.rows..rows.end.div_ceil(self.blocks.rows);
        let parameters = self.parameters(isa, blocking, scratch, panel, blocks.clone());
        let (bytes, width) = (self.panel(blocking, panel), blocking.width);
        for (index, block) in blocks.enumerate() {
            let block_rows = (block * self.blocks.rows).max(rows.start)..((block + 1) * self.blocks.rows).min(rows.end);
            let to = &scratch[(block_rows.start - rows.start) * width..][..block_rows.len() * width];
            let [scales, zeros] = [parameters.scales, parameters.zeros].map(|all| &all[index * width..][..width]);
            vectorized!(isa, |simd| self.decode_block(
                simd,
                bytes,
                block_rows,
                DecodedParameters { scales, zeros },
                to
            ));
        }
    }

    #[inline(always)]
    fn decode_block<S: Native>(
        &self,
        simd: S,
        bytes: &[Cell<u8>],
        rows: Range<usize>,
        DecodedParameters { scales, zeros }: DecodedParameters<'_>,
        to: Floats<'_>,
    ) {
        let (bits, width) = (self.blocks.bits, scales.len());
        for lane in (0..width).step_by(S::f32s::LEN) {
            let (scale, zero) = (load(simd, &scales[lane..]), load(simd, &zeros[lane..]) + self.sign_offset() as f32);
            for (row, to) in rows.clone().zip(to.chunks_exact(width)) {
                let byte = simd.load_bytes(&bytes[row * bits / 8 * width + lane..]) ^ self.sign_offset();
                let value: S::f32s = (byte >> (row * bits % 8) as u32 & ((1 << bits) - 1)).to_float();
                store::<S>((value - zero) * scale, &to[lane..]);
            }
        }
    }

    /// Sets `sums`, which is as wide as a panel, to `row` times that panel.
    pub(super) fn gemv(
        &self,
        isa: Isa,
        blocking: &Blocking,
        scratch: Floats<'_>,
        panel: usize,
        row: Floats<'_>,
        sums: Floats<'_>,
    ) {
        let parameters = self.parameters(isa, blocking, scratch, panel, 0..row.len().div_ceil(self.blocks.rows));
        let bytes = self.panel(blocking, panel);
        by_vectors!(isa, sums.len() / isa.lanes(), |simd, V| match self.blocks.bits {
            2 => self.gemv_on::<_, V, 4>(simd, row, bytes, parameters, sums),
            4 => self.gemv_on::<_, V, 2>(simd, row, bytes, parameters, sums),
            _ => self.gemv_on::<_, V, 1>(simd, row, bytes, parameters, sums),
        })
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    fn gemv_on<S: Native, const V: usize, const PER_BYTE: usize>(
        &self,
        simd: S,
        row: Floats<'_>,
        bytes: &[Cell<u8>],
        DecodedParameters { scales, zeros }: DecodedParameters<'_>,
        out: Floats<'_>,
    ) {
        /// The number of rows that are summed apart, so that the additions don't wait for each other. They fill whole
        /// bytes.
        const PARTIAL_SUMS: usize = 4;
        let (lanes, bits, zeroed) = (S::f32s::LEN, 8 / PER_BYTE, [splat(simd, 0.0); V]);
        let (width, mut totals) = (V * lanes, zeroed);
        for (block, row) in row.chunks(self.blocks.rows).enumerate() {
            let bytes = &bytes[block * self.blocks.rows / PER_BYTE * width..];
            let (mut sums, mut zero) = ([zeroed; PARTIAL_SUMS], zeroed);
            for vector in 0..V {
                zero[vector] = load(simd, &zeros[block * width + vector * lanes..]) + self.sign_offset() as f32;
            }
            let accumulate = inlined!(|x: f32, bytes: &[Cell<u8>], index: usize, sums: &mut [_; V]| {
                for vector in 0..V {
                    let byte = simd.load_bytes(&bytes[index / PER_BYTE * width + vector * lanes..]);
                    let value = match PER_BYTE {
                        1 => byte ^ self.sign_offset(),
                        _ => byte >> (index % PER_BYTE * bits) as u32 & ((1 << bits) - 1),
                    };
                    sums[vector] = (value.to_float::<S::f32s>() - zero[vector]).mul_add(x, sums[vector]);
                }
            });
            for (row, bytes) in row.chunks_exact(PARTIAL_SUMS).zip(bytes.chunks_exact(PARTIAL_SUMS / PER_BYTE * width))
            {
                for line in (0..bytes.len()).step_by(64) {
                    prefetch(bytes.as_ptr().cast::<u8>().wrapping_add(PREFETCH_DISTANCE + line));
                }
                for index in 0..PARTIAL_SUMS {
                    accumulate(row[index].get(), bytes, index, &mut sums[index % rows_of_sums::<S>(V)]);
                }
            }
            for index in row.len() - row.len() % PARTIAL_SUMS..row.len() {
                accumulate(row[index].get(), bytes, index, &mut sums[0]);
            }
            for vector in 0..V {
                let sum = (sums[0][vector] + sums[1][vector]) + (sums[2][vector] + sums[3][vector]);
                totals[vector] = sum.mul_add(load(simd, &scales[block * width + vector * lanes..]), totals[vector]);
            }
        }
        for vector in 0..V {
            store::<S>(totals[vector], &out[vector * lanes..]);
        }
    }
}
