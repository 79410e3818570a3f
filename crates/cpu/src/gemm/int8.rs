//! The loops of an exact GEMM of 8-bit integers around the microkernel.
//!
//! The weights lie in interleaved panels, and are multiplied as they lie if they are signed. Zero points are taken off
//! through the sums of rows and of columns, each of which is worked out only where the other side has one.
//!
//! AVX2's fastest product saturates on pairs of large weights. A row of quads that has such a pair is split into two
//! halves, which cannot. The second half is a *fix-up row*.

use std::cell::Cell;
use std::ops::Range;

use fearless_simd::prelude::*;
use tenstow_core::primitive::Activation;

use super::gemv::{PREFETCH_DISTANCE, by_vectors};
use super::interleave::{interleave, interleave_bytes};
use super::microkernel::{ByteProducts, ColumnTerms, Int8Output, Int8Panel, MAX_FLIPPED_COLUMNS, QUAD};
use super::{Blocking, Int8Microkernel, Lhs, Microkernel, Task};
use crate::cells::{self, ByteCells, Floats, as_cells, load_rows, store};
use crate::elementwise::activate;
use crate::simd::bytes::sum_bytes;
use crate::simd::{Isa, MAX_PANEL_WIDTH, Native, inlined, prefetch, vectorized};
use crate::view::{Grid, Matrix};

const ONES: i32 = 0x0101_0101;
/// The bit whose flipping makes a signed byte unsigned, or the reverse, and moves its value by 128.
const SIGN: u8 = 0x80;

/// What an 8-bit GEMM does that depends only on its types and its instruction set.
#[derive(Clone, Copy)]
pub struct Int8Method {
    products: ByteProducts,
    /// The bits to flip in the bytes of each side, to give them the sign that the instruction takes.
    lhs_flip: u8,
    rhs_flip: u8,
    is_rhs_packed: bool,
}

impl Int8Method {
    pub fn new(isa: Isa, [lhs_signed, rhs_signed]: [bool; 2], is_rhs_packed: bool) -> Self {
        let (products, flip_if) = (ByteProducts::of(isa), |differs| if differs { SIGN } else { 0 });
        Self {
            products,
            lhs_flip: flip_if(lhs_signed != products.signed_lhs),
            rhs_flip: flip_if(!rhs_signed),
            is_rhs_packed,
        }
    }

    /// Whether an LHS whose adjacent bytes come in runs of `length` can be read where it lies, for so many `columns`.
    pub fn reads_in_place(self, length: usize, columns: usize) -> bool {
        (self.lhs_flip == 0 || columns <= MAX_FLIPPED_COLUMNS) && length.is_multiple_of(QUAD)
    }

    /// The bytes of scratch for the rows of a task that does not read them in place.
    pub fn staging_bytes(blocking: &Blocking) -> usize {
        blocking.max_rows() * blocking.k.next_multiple_of(QUAD)
    }

    /// The bytes of scratch for the sums of rows, a rewritten panel, its fix-up rows, and their quads.
    fn parts(self, blocking: &Blocking) -> [usize; 4] {
        let quads = blocking.k.div_ceil(QUAD);
        let rewritten = if self.rewrites_panels() || !self.is_rhs_packed { quads } else { 0 };
        let fixups = if self.products.saturate { quads } else { 0 };
        [blocking.max_rows(), rewritten * blocking.width, fixups * blocking.width, fixups]
            .map(|words| (4 * words).next_multiple_of(64))
    }

    /// The bytes that one thread needs as the scratch of its [`Int8Gemm`].
    pub fn scratch_bytes(self, blocking: &Blocking) -> usize {
        self.parts(blocking).iter().sum()
    }

    fn rewrites_panels(self) -> bool {
        self.rhs_flip != 0 || self.products.saturate
    }
}

/// The right-hand side of an 8-bit GEMM.
#[derive(Clone, Copy)]
pub enum Int8Rhs<'a> {
    /// A weight, in interleaved panels.
    Packed(ByteCells<'a>),
    /// A matrix that is not packed, such as an activation.
    Strided(Matrix<'a, u8>),
}

/// One 8-bit GEMM, without its LHS, which each kernel finds in its own way.
pub struct Int8Gemm<'a> {
    pub isa: Isa,
    pub method: Int8Method,
    pub blocking: &'a Blocking,
    pub rhs: Int8Rhs<'a>,
    pub lhs_zero: u8,
    /// One row of zero points.
    pub rhs_zeros: Matrix<'a, u8>,
    /// Rows whose product scales the sums.
    pub scales: [Option<Matrix<'a>>; 2],
    pub bias: Option<Floats<'a>>,
    /// The value of a step of the output, or 1 if that is not quantised.
    pub unit: f32,
    pub output: Int8Output<'a>,
    pub scratch: ByteCells<'a>,
}

impl<'a> Int8Gemm<'a> {
    /// Computes the task's part of the output from its rows of the LHS, where they lie.
    pub fn run_in_place(&self, lhs: Lhs<'_, u8>, task: &Task) {
        self.run(lhs, self.method.lhs_flip, task);
    }

    /// The same from a copy of the rows in `staging`. Unless they are there already, `fill` is asked to write them.
    pub fn run_staged(&self, task: &Task, staging: ByteCells<'a>, fill: impl FnOnce(Matrix<'a, u8>)) {
        let (rows, k, flip) = (task.rows.len(), self.blocking.k, self.method.lhs_flip);
        let padded = k.next_multiple_of(QUAD);
        let staged = Grid::rows(rows, padded, padded).over(staging.of(), 0);
        if !task.same_rows {
            fill(staged.block(0..rows, 0..k));
            if flip != 0 {
                vectorized!(self.isa, |_simd| for byte in &staged.cells[..rows * padded] {
                    byte.set(byte.get() ^ flip);
                });
            }
            (k..padded).for_each(|column| (0..rows).for_each(|row| staged.cells[row * padded + column].set(0)));
        }
        self.run(Lhs::Strided(staged), 0, task);
    }

    /// Multiplies rows whose bytes have yet to have the bits of `flip` flipped.
    fn run(&self, lhs: Lhs<'_, u8>, flip: u8, task: &Task) {
        let (&Self { isa, method, blocking, .. }, width) = (self, self.blocking.width);
        let [row_sums, rewritten, fixups, fixup_quads] = self.scratch.split(method.parts(blocking));
        let (row_sums, mut has_row_sums) = (&row_sums.of()[..task.rows.len()], false);
        let zero_byte = self.lhs_zero ^ method.lhs_flip;
        let lhs_zero = if method.products.signed_lhs { i32::from(zero_byte as i8) } else { zero_byte.into() };
        let (integers, floats) = ([0; MAX_PANEL_WIDTH], [0.0; MAX_PANEL_WIDTH]);
        let mut terms = ColumnTerms { starts: integers, row_factors: integers, scales: floats, bias: floats };
        for panel in task.panels.clone() {
            let (columns, (stored, upcoming)) = (blocking.panel_columns(panel), self.stored(panel, rewritten));
            let mut rhs = Int8Panel { width, quads: stored, fixups: fixups.of(), fixup_quads: &[] };
            if method.rewrites_panels() {
                (rhs.quads, rhs.fixup_quads) = (rewritten.of(), fixup_quads.of());
            }
            if method.rewrites_panels() || lhs_zero != 0 {
                by_vectors!(isa, width / isa.lanes(), |simd, V| self.scan::<_, V>(simd, stored, &mut rhs, &mut terms));
            }
            let has_rhs_zeros = vectorized!(isa, |_simd| self.complete(&mut terms, lhs_zero, columns.clone()));
            if has_rhs_zeros && !std::mem::replace(&mut has_row_sums, true) {
                vectorized!(isa, |simd| sum_rows(simd, lhs, flip, method.products.signed_lhs, row_sums));
            }
            let (row_sums, output) =
                (if has_rhs_zeros { row_sums } else { &[] }, self.output.block(task.rows.clone(), columns));
            Int8Microkernel { lhs, flips_lhs: flip != 0, rhs, terms: &terms, row_sums, output, upcoming }.run(isa);
            if let Int8Output::Floats(output) = output {
                activate(isa, output.activation.filter(|each| !matches!(each, Activation::Clamp(..))), output.out);
            }
        }
    }

    /// The quads of a panel, which are made in `scratch` unless the RHS is packed, and the bytes of the next one.
    fn stored(&self, panel: usize, scratch: ByteCells<'a>) -> (Floats<'a>, &'a [Cell<u8>]) {
        let Blocking { k, width, .. } = *self.blocking;
        let bytes = k.next_multiple_of(QUAD) * width;
        match self.rhs {
            Int8Rhs::Packed(panels) => {
                let later = &panels.of()[(panel + 1) * bytes..];
                (panels.part(panel * bytes, bytes).of(), &later[..bytes.min(later.len())])
            }
            Int8Rhs::Strided(matrix) => {
                let (from, to) = (matrix.block(0..k, self.blocking.panel_columns(panel)), scratch.part(0, bytes));
                // Rows that fill whole quads of the whole panel are interleaved straight from where they lie.
                let whole = if (from.grid.columns, from.grid.column_stride) == (width, 1) { k - k % QUAD } else { 0 };
                let [first, rest] = to.split([whole * width, bytes - whole * width]);
                interleave_bytes(self.isa, from.block(0..whole, 0..width), first.of());
                cells::fill(&rest.of::<u8>()[(k - whole) * width..], 0);
                let others = from.block(whole..k, 0..from.grid.columns);
                others.copy_bytes(
                    self.isa,
                    Grid { row_stride: width as isize, column_stride: 1, ..others.grid }.over(rest.of(), 0),
                );
                interleave(self.isa, 1, width, rest);
                (to.of(), &[])
            }
        }
    }

    /// Sums the columns of `stored` into the starts of `terms`, and writes `panel` if the method rewrites panels.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    fn scan<S: Native, const V: usize>(
        &self,
        simd: S,
        stored: Floats<'_>,
        panel: &mut Int8Panel<'_>,
        terms: &mut ColumnTerms,
    ) {
        let (lanes, width, method) = (S::f32s::LEN, V * S::f32s::LEN, self.method);
        let (flip, rewrites, Int8Panel { quads: rewritten, fixups, fixup_quads, .. }) =
            (i32::from_le_bytes([method.rhs_flip; QUAD]), method.rewrites_panels(), *panel);
        let (mut sums, mut count) = ([S::i32s::splat(simd, 0); V], 0);
        for (index, row) in stored.chunks_exact(width).enumerate() {
            for line in (0..width).step_by(16) {
                prefetch(row.as_ptr().wrapping_add(line).cast::<u8>().wrapping_add(PREFETCH_DISTANCE));
            }
            let ([words], mut quads) = (load_rows::<S, 1, V>(simd, row, 0), sums);
            for vector in 0..V {
                quads[vector] = words[vector].bitcast::<S::i32s>() ^ flip;
                sums[vector] = simd.dot(sums[vector], S::i32s::splat(simd, ONES), quads[vector]);
            }
            if method.products.saturate {
                let mut largest = S::i16s::splat(simd, 0);
                for vector in 0..V {
                    largest = largest.max(quads[vector].bitcast::<S::i8s>().pairwise_widening_add().abs());
                }
                if largest.simd_gt(128).any_true() {
                    for vector in 0..V {
                        let bytes = quads[vector].bitcast::<S::i8s>();
                        store::<S>((bytes >> 1).bitcast(), &fixups[count * width..][..width][vector * lanes..]);
                        quads[vector] = (bytes - (bytes >> 1)).bitcast();
                    }
                    fixup_quads[count].set(index as u32);
                    count += 1;
                }
            }
            if rewrites {
                for vector in 0..V {
                    store::<S>(quads[vector].bitcast(), &rewritten[index * width..][..width][vector * lanes..]);
                }
            }
        }
        panel.fixup_quads = &fixup_quads[..count];
        for vector in 0..V {
            sums[vector].store_slice(&mut terms.starts[vector * lanes..][..lanes]);
        }
    }

    /// Works out the terms of some columns, whose starts hold their sums unless `lhs_zero` is 0. Returns whether any of
    /// them has a zero point.
    #[inline(always)]
    fn complete(&self, terms: &mut ColumnTerms, lhs_zero: i32, columns: Range<usize>) -> bool {
        let (k, flip, row) = (self.blocking.k, self.method.rhs_flip, Grid::rows(1, columns.len(), 0));
        let factors = row.over(as_cells(&mut terms.row_factors), 0);
        self.rhs_zeros
            .block(0..1, columns.clone())
            .convert(factors, inlined!(|zero: u8| -i32::from((zero ^ flip) as i8)));
        // The padding after the last row is flipped too, and so has found its way into the sums.
        let (padding, mut any) = (i32::from(flip as i8) * (k.next_multiple_of(QUAD) - k) as i32, 0);
        for (start, factor) in terms.starts.iter_mut().zip(&terms.row_factors) {
            *start = start.wrapping_sub(padding).wrapping_add(factor.wrapping_mul(k as i32)).wrapping_mul(-lhs_zero);
            any |= factor;
        }

        terms.scales.fill(1.0);
        for scales in self.scales.iter().flatten() {
            let mut factors = [0.0; MAX_PANEL_WIDTH];
            scales.block(0..1, columns.clone()).convert(row.over(as_cells(&mut factors), 0), inlined!(|x: f32| x));
            for (scale, factor) in terms.scales.iter_mut().zip(factors) {
                *scale *= factor;
            }
        }
        if let Some(bias) = self.bias {
            cells::copy(&bias[columns.clone()], &as_cells(&mut terms.bias)[..columns.len()]);
        }
        for (scale, bias) in terms.scales.iter_mut().zip(&mut terms.bias) {
            (*scale, *bias) = (*scale / self.unit, *bias / self.unit);
        }
        any != 0
    }
}

/// Sets `sums` to the sum of each row, whose bytes are `signed` or not once the bits of `flip` are flipped.
#[inline(always)]
fn sum_rows<S: Native>(simd: S, lhs: Lhs<'_, u8>, flip: u8, signed: bool, sums: &[Cell<i32>]) {
    let excess = if signed { SIGN } else { 0 };
    for (row, sum) in sums.iter().enumerate() {
        let mut total = (lhs.k() as i32).wrapping_mul(-i32::from(excess));
        for segment in lhs.segments(row) {
            total = total.wrapping_add(sum_bytes(simd, segment, flip ^ excess));
        }
        sum.set(total);
    }
}
