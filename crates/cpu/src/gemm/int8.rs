//! Exact GEMM of 8-bit integers.
//!
//! Both sides are packed into *quads*, the four bytes along K that [`Native::dot`] takes in a lane, the LHS unsigned
//! and the RHS signed. Zero points are taken off afterwards, through the sums of rows and columns.
//!
//! AVX2's fastest product saturates on pairs of large weights. A row of quads that has such a pair is split into two
//! halves, which cannot. The second half is a *fix-up row*, and goes after the other rows.

use std::cell::Cell;

use fearless_simd::prelude::*;

use super::gemv::{PREFETCH_DISTANCE, by_vectors};
use super::microkernel::ByteProducts;
use super::{Blocking, GemmOutput, Int8Microkernel, Microkernel};
use crate::cells::{ByteCells, Floats, load, load_rows, store};
use crate::elementwise::activate;
use crate::simd::lanes::{load_some, splat, store_some};
use crate::simd::{Isa, MAX_PANEL_WIDTH, Native, inlined, prefetch, vectorized};
use crate::view::{Grid, Matrix};

/// The bytes in a quad.
const QUAD: usize = 4;
const ONES: i32 = 0x0101_0101;

/// A matrix of 8-bit integers.
#[derive(Clone, Copy)]
pub struct Int8Matrix<'a> {
    pub matrix: Matrix<'a, u8>,
    pub signed: bool,
}

/// The zero points and scales that turn the raw sums of one panel into results.
pub struct Scaling {
    pub lhs_zero: i32,
    pub rhs_zeros: [i32; MAX_PANEL_WIDTH],
    /// The scale of each column. Without scales, results are the bits of `i32`s.
    pub scales: Option<[f32; MAX_PANEL_WIDTH]>,
}

/// One thread's working memory for an 8-bit GEMM.
pub struct Int8Gemm<'a> {
    isa: Isa,
    k: usize,
    /// The quads along K.
    quads: usize,
    lhs: ByteCells<'a>,
    row_sums: &'a [Cell<i32>],
    /// One packed panel: the sums of its columns, its rows of quads, and then its fix-up rows.
    rhs: Floats<'a>,
    /// For each fix-up row, the column of quads in the LHS that it multiplies.
    fixup_columns: &'a [Cell<u32>],
    sums: Floats<'a>,
}

impl<'a> Int8Gemm<'a> {
    /// The bytes of each part of the scratch.
    fn parts(blocking: &Blocking) -> [usize; 5] {
        let (rows, quads, width) = (blocking.max_rows(), blocking.k.div_ceil(QUAD), blocking.width);
        [rows * quads, rows, (2 * quads + 1) * width, quads, rows * width].map(|quads| (4 * quads).next_multiple_of(64))
    }

    pub fn scratch_bytes(blocking: &Blocking) -> usize {
        Self::parts(blocking).iter().sum()
    }

    pub fn new(isa: Isa, blocking: &Blocking, scratch: ByteCells<'a>) -> Self {
        let ([lhs, row_sums, rhs, fixup_columns, sums], k) = (scratch.split(Self::parts(blocking)), blocking.k);
        let (row_sums, rhs, fixup_columns, sums) = (row_sums.of(), rhs.of(), fixup_columns.of(), sums.of());
        Self { isa, k, quads: k.div_ceil(QUAD), lhs, row_sums, rhs, fixup_columns, sums }
    }

    /// Packs `lhs` as the rows of the task from `first` on.
    pub fn pack_lhs(&self, first: usize, lhs: Int8Matrix<'_>) {
        vectorized!(self.isa, |simd| self.pack_rows(simd, first, lhs));
    }

    #[inline(always)]
    fn pack_rows<S: Native>(&self, simd: S, first: usize, Int8Matrix { matrix, signed }: Int8Matrix<'_>) {
        let flip = if signed { 0x80 } else { 0 };
        for row in 0..matrix.grid.rows {
            let quads = self.lhs.part((first + row) * self.quads * QUAD, self.quads * QUAD);
            if let Some(last) = quads.of::<i32>().last() {
                last.set(0);
            }
            let to = Grid::rows(1, self.k, 0).over(quads.of::<u8>(), 0);
            matrix.block(row..row + 1, 0..self.k).convert(to, inlined!(|byte: u8| byte ^ flip));
            let mut sums = S::i32s::splat(simd, 0);
            for quads in quads.of::<f32>().chunks(S::f32s::LEN) {
                sums = simd.dot(sums, load_some(simd, quads, 0.0).bitcast(), S::i32s::splat(simd, ONES));
            }
            self.row_sums[first + row].set(sums.reduce_sum());
        }
    }

    /// Multiplies the packed LHS by `panel`, whose rows are dense and whole vectors wide. `lhs_signed` says whether the
    /// LHS was signed before it was packed.
    pub fn multiply(&self, panel: Int8Matrix<'_>, lhs_signed: bool, mut scaling: Scaling, output: GemmOutput<'_>) {
        let (isa, rows, width) = (self.isa, output.out.grid.rows, panel.matrix.grid.columns);
        let mut fixups = 0;
        by_vectors!(isa, width / isa.lanes(), |simd, V| fixups = self.pack_rhs::<_, V>(simd, panel));
        let lhs = Grid::rows(rows, self.quads, self.quads).over(self.lhs.of(), 0);
        let sums = Grid::rows(rows, width, width).over(self.sums, 0);
        let next = panel.matrix.cells.get(panel.matrix.offset + self.k * width..).unwrap_or_default();
        let upcoming = &next[..next.len().min(self.k * width)];
        let fixup_columns = &self.fixup_columns[..fixups];
        Int8Microkernel { lhs, rhs: &self.rhs[width..], fixup_columns, out: sums, upcoming }.run(isa);

        scaling.lhs_zero += if lhs_signed { 128 } else { 0 };
        scaling.rhs_zeros.iter_mut().for_each(|zero| *zero -= if panel.signed { 0 } else { 128 });
        by_vectors!(isa, width / isa.lanes(), |simd, V| self.apply_epilogue::<_, V>(simd, sums, &scaling, output));
        activate(isa, output.activation, output.out);
    }

    /// Packs a panel, and returns the number of its fix-up rows.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    fn pack_rhs<S: Native, const V: usize>(&self, simd: S, Int8Matrix { matrix, signed }: Int8Matrix<'_>) -> usize {
        let (lanes, width) = (S::f32s::LEN, V * S::f32s::LEN);
        let ((column_sums, packed), saturates) = (self.rhs.split_at(width), ByteProducts::of(self.isa).saturate);
        let (mut sums, mut fixups) = ([S::i32s::splat(simd, 0); V], 0);
        let mut pack = inlined!(|rows: &[Cell<u8>], index: usize| {
            // Parts past the last row stay zero.
            let flip = if signed { 0 } else { (0x8080_8080u32 >> (8 * (QUAD - rows.len() / width))) as i32 };
            let (mut quads, mut largest) = (sums, S::i16s::splat(simd, 0));
            for vector in 0..V {
                let mut word = simd.load_bytes(&rows[vector * lanes..]);
                for row in 1..rows.len() / width {
                    word |= simd.load_bytes(&rows[row * width + vector * lanes..]) << (8 * row as u32);
                }
                quads[vector] = word ^ flip;
                sums[vector] = simd.dot(sums[vector], S::i32s::splat(simd, ONES), quads[vector]);
                if saturates {
                    largest = largest.max(quads[vector].bitcast::<S::i8s>().pairwise_widening_add().abs());
                }
            }
            if saturates && largest.simd_gt(128).any_true() {
                for vector in 0..V {
                    let bytes = quads[vector].bitcast::<S::i8s>();
                    store::<S>((bytes >> 1).bitcast(), &packed[(self.quads + fixups) * width + vector * lanes..]);
                    quads[vector] = (bytes - (bytes >> 1)).bitcast();
                }
                self.fixup_columns[fixups].set(index as u32);
                fixups += 1;
            }
            for vector in 0..V {
                store::<S>(quads[vector].bitcast(), &packed[index * width..][..width][vector * lanes..]);
            }
        });
        let groups = matrix.cells[matrix.offset..][..self.k * width].chunks_exact(QUAD * width);
        let rest = groups.remainder();
        for (index, rows) in groups.enumerate() {
            for line in (0..rows.len()).step_by(64) {
                prefetch(rows.as_ptr().cast::<u8>().wrapping_add(PREFETCH_DISTANCE + line));
            }
            pack(rows, index);
        }
        if !rest.is_empty() {
            pack(rest, self.quads - 1);
        }
        for (vector, sum) in sums.into_iter().enumerate() {
            store::<S>(sum.bitcast(), &column_sums[vector * lanes..]);
        }
        fixups
    }

    /// Takes off the zero points, scales, adds the bias and the residual, and stores.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    fn apply_epilogue<S: Simd, const V: usize>(
        &self,
        simd: S,
        sums: Matrix<'_>,
        scaling: &Scaling,
        output: GemmOutput<'_>,
    ) {
        let (lanes, Grid { rows, columns, .. }) = (S::f32s::LEN, output.out.grid);
        let ([mut zeros, mut of_columns], [mut scales, mut bias]) =
            ([[S::i32s::splat(simd, 0); V]; 2], [[splat(simd, 0.0); V]; 2]);
        for vector in 0..V {
            let lane_range = vector * lanes..(vector + 1) * lanes;
            zeros[vector] = S::i32s::from_slice(simd, &scaling.rhs_zeros[lane_range.clone()]);
            let column_sums: S::i32s = load(simd, &self.rhs[lane_range.clone()]).bitcast();
            of_columns[vector] = (column_sums - zeros[vector] * self.k as i32) * scaling.lhs_zero;
            bias[vector] =
                load_some(simd, output.bias.and_then(|bias| bias.get(lane_range.start..)).unwrap_or_default(), 0.0);
            if let Some(all) = &scaling.scales {
                scales[vector] = S::f32s::from_slice(simd, &all[lane_range]);
            }
        }
        for (row, row_sum) in self.row_sums[..rows].iter().enumerate() {
            let ([raw], out) = (load_rows::<S, 1, V>(simd, sums.row(row), 0), output.out.row(row));
            for vector in (0..V).filter(|vector| vector * lanes < columns) {
                let exact = raw[vector].bitcast::<S::i32s>() - of_columns[vector] - zeros[vector] * row_sum.get();
                let mut result = match scaling.scales {
                    Some(_) => exact.to_float::<S::f32s>().mul_add(scales[vector], bias[vector]),
                    None => exact.bitcast(),
                };
                if let Some(residual) = output.residual {
                    result += load_some(simd, &residual.row(row)[vector * lanes..], 0.0);
                }
                store_some::<S>(result, &out[vector * lanes..]);
            }
        }
    }
}
