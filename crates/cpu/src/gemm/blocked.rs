//! Weights of a few bits each, with a scale and a zero point for each block of rows. They are decoded as they are used.

use std::ops::Range;

use fearless_simd::prelude::*;
use tenstow_core::DType;
use tenstow_core::primitive::BlockQuant;

use super::vector::{AHEAD, by_vectors, rows_of_sums};
use super::{Blocking, Product, prefetch};
use crate::matrix::Grid;
use crate::shared::{Floats, Shared, Storage, load, store};
use crate::simd::lanes::splat;
use crate::simd::{Native, convert, vectorized};
use crate::wide::Patch;

pub struct Blocked<'a> {
    pub blocks: BlockQuant,
    pub signed: bool,
    /// In panels.
    pub weights: Storage<'a>,
    pub scales: (DType, Patch<'a>),
    pub zeros: (DType, Patch<'a>),
}

/// The scales and zero points of some blocks of a panel, a row of floats for each block.
#[derive(Clone, Copy)]
struct Parameters<'a> {
    scales: Floats<'a>,
    zeros: Floats<'a>,
}

impl Blocked<'_> {
    /// The scratch that one thread needs.
    pub fn scratch_bytes(blocks: BlockQuant, blocking: &Blocking) -> usize {
        (blocking.depth_block + 2 * blocking.depth.div_ceil(blocks.rows)) * blocking.width * size_of::<f32>()
    }

    /// The position and the length of the bytes that hold the given rows of a panel.
    pub(super) fn stored(&self, blocking: &Blocking, panel: usize, rows: Range<usize>) -> [usize; 2] {
        let per_byte = self.blocks.per_byte();
        let (first, end) = (rows.start / per_byte, rows.end.div_ceil(per_byte));
        [panel * blocking.depth.div_ceil(per_byte) + first, end - first].map(|rows| rows * blocking.width)
    }

    fn panel(&self, blocking: &Blocking, panel: usize) -> &[Shared<u8>] {
        let [start, length] = self.stored(blocking, panel, 0..blocking.depth);
        self.weights.part(start, length).of()
    }

    /// What makes a signed value unsigned, when it is flipped in or added.
    fn bias(&self) -> i32 {
        if self.signed { 128 } else { 0 }
    }

    fn parameters<'s>(&self, product: &Product<'s>, panel: usize, blocks: Range<usize>) -> Parameters<'s> {
        let Product { isa, blocking, scratch, .. } = *product;
        let (columns, width) = (blocking.panel_columns(panel), blocking.width);
        let (scales, zeros) = scratch[blocking.depth_block * width..].split_at(blocks.len() * width);
        if columns.len() < width {
            // Stale bits could be subnormal, and slow.
            [scales, &zeros[..scales.len()]].iter().for_each(|cells| crate::shared::fill(cells, 0.0));
        }
        for ((dtype, (storage, (grid, offset))), to) in [(self.scales, scales), (self.zeros, zeros)] {
            let (from, to) =
                (grid.over(storage.of::<u8>(), offset), Grid::rows(blocks.len(), columns.len(), width).over(to, 0));
            if dtype.is_float() || self.blocks.bits == 8 {
                let part = from.block(blocks.clone(), columns.clone());
                convert::widen(isa, dtype, (storage, (part.grid, part.offset)), to);
                continue;
            }
            let (BlockQuant { bits, .. }, per_byte) = (self.blocks, self.blocks.per_byte());
            for (row, block) in blocks.clone().enumerate() {
                let (bytes, shift) = (block / per_byte..block / per_byte + 1, block % per_byte * bits);
                let unpack = |byte: u8| f32::from(byte >> shift & ((1 << bits) - 1));
                from.block(bytes, columns.clone()).convert(to.block(row..row + 1, 0..columns.len()), unpack);
            }
        }
        Parameters { scales, zeros }
    }

    /// Writes the given rows of a panel to the start of the scratch.
    pub(super) fn decode(&self, product: &Product<'_>, panel: usize, rows: Range<usize>) {
        let blocks = rows.start / self.blocks.rows..rows.end.div_ceil(self.blocks.rows);
        let parameters = self.parameters(product, panel, blocks.clone());
        let (bytes, width) = (self.panel(product.blocking, panel), product.blocking.width);
        for (index, block) in blocks.enumerate() {
            let own = (block * self.blocks.rows).max(rows.start)..((block + 1) * self.blocks.rows).min(rows.end);
            let to = &product.scratch[(own.start - rows.start) * width..][..own.len() * width];
            let [scales, zeros] = [parameters.scales, parameters.zeros].map(|all| &all[index * width..][..width]);
            vectorized!(product.isa, |simd| self.decode_block(simd, bytes, own, Parameters { scales, zeros }, to));
        }
    }

    #[inline(always)]
    fn decode_block<S: Native>(
        &self,
        simd: S,
        bytes: &[Shared<u8>],
        rows: Range<usize>,
        Parameters { scales, zeros }: Parameters<'_>,
        to: Floats<'_>,
    ) {
        let (bits, width) = (self.blocks.bits, scales.len());
        for lane in (0..width).step_by(S::f32s::LEN) {
            let (scale, zero) = (load(simd, &scales[lane..]), load(simd, &zeros[lane..]) + self.bias() as f32);
            for (row, to) in rows.clone().zip(to.chunks_exact(width)) {
                let byte = simd.load_bytes(&bytes[row * bits / 8 * width + lane..]) ^ self.bias();
                let value: S::f32s = (byte >> (row * bits % 8) as u32 & ((1 << bits) - 1)).to_float();
                store::<S>((value - zero) * scale, &to[lane..]);
            }
        }
    }

    /// Sets `sums`, which is as wide as a panel, to `row` times that panel.
    pub(super) fn multiply_row(&self, product: &Product<'_>, panel: usize, row: Floats<'_>, sums: Floats<'_>) {
        let parameters = self.parameters(product, panel, 0..row.len().div_ceil(self.blocks.rows));
        let bytes = self.panel(product.blocking, panel);
        by_vectors!(product.isa, sums.len() / product.isa.lanes(), |simd, V| match self.blocks.bits {
            2 => self.multiply_on::<_, V, 4>(simd, row, bytes, parameters, sums),
            4 => self.multiply_on::<_, V, 2>(simd, row, bytes, parameters, sums),
            _ => self.multiply_on::<_, V, 1>(simd, row, bytes, parameters, sums),
        })
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    fn multiply_on<S: Native, const V: usize, const PER_BYTE: usize>(
        &self,
        simd: S,
        row: Floats<'_>,
        bytes: &[Shared<u8>],
        Parameters { scales, zeros }: Parameters<'_>,
        out: Floats<'_>,
    ) {
        /// Rows that are summed apart, so that the additions don't wait for each other. They fill whole bytes.
        const APART: usize = 4;
        let (lanes, bits, nothing) = (S::f32s::LEN, 8 / PER_BYTE, [splat(simd, 0.0); V]);
        let (width, mut totals) = (V * lanes, nothing);
        for (block, row) in row.chunks(self.blocks.rows).enumerate() {
            let bytes = &bytes[block * self.blocks.rows / PER_BYTE * width..];
            let (mut sums, mut zero) = ([nothing; APART], nothing);
            for vector in 0..V {
                zero[vector] = load(simd, &zeros[block * width + vector * lanes..]) + self.bias() as f32;
            }
            let accumulate = crate::simd::inlined!(|x: f32, bytes: &[Shared<u8>], index: usize, sums: &mut [_; V]| {
                for vector in 0..V {
                    let byte = simd.load_bytes(&bytes[index / PER_BYTE * width + vector * lanes..]);
                    let value = match PER_BYTE {
                        1 => byte ^ self.bias(),
                        _ => byte >> (index % PER_BYTE * bits) as u32 & ((1 << bits) - 1),
                    };
                    sums[vector] = (value.to_float::<S::f32s>() - zero[vector]).mul_add(x, sums[vector]);
                }
            });
            for (row, bytes) in row.chunks_exact(APART).zip(bytes.chunks_exact(APART / PER_BYTE * width)) {
                for line in (0..bytes.len()).step_by(64) {
                    prefetch(bytes.as_ptr().cast::<u8>().wrapping_add(AHEAD + line));
                }
                for index in 0..APART {
                    accumulate(row[index].get(), bytes, index, &mut sums[index % rows_of_sums::<S>(V)]);
                }
            }
            for index in row.len() - row.len() % APART..row.len() {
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
