//! The microkernel for exact sums of products of bytes, which it scales and may requantise before they leave registers.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ops::Range;

use super::operands::{TileWriter, load_vectors};
use super::{FloatMicrokernel, Microkernel, TILE_ROWS, TileIsa, TileShapes, VectorOps};
use crate::cells::Floats;
use crate::elementwise::quantization::{ByteReader, ByteWriter};
use crate::gemm::gemv::PREFETCH_DISTANCE;
use crate::gemm::{GemmOutput, Lhs};
use crate::simd::math::ROUNDER;
use crate::simd::{MAX_PANEL_WIDTH, inlined, prefetch};
use crate::view::{Grid, Matrix};

/// The bytes in a *quad*: neighbours along K that are multiplied in one lane.
pub const QUAD: usize = 4;

/// The most columns for which it costs less to flip the sign of the LHS in registers than in a copy.
pub const MAX_FLIPPED_COLUMNS: usize = 32;

/// What turns the raw sums of each column of a panel into results.
#[repr(align(64))]
pub struct ColumnTerms {
    /// The value from which the sum starts, which takes off the zero point of the LHS.
    pub starts: [i32; MAX_PANEL_WIDTH],
    /// The factor with which the sum of a row of the LHS is added, which takes off the zero point of the RHS.
    pub row_factors: [i32; MAX_PANEL_WIDTH],
    pub scales: [f32; MAX_PANEL_WIDTH],
    /// What is added after scaling.
    pub bias: [f32; MAX_PANEL_WIDTH],
}

/// The destination of an 8-bit GEMM.
#[derive(Clone, Copy)]
pub enum Int8Output<'a> {
    /// The sums themselves, as the bits of `i32`s.
    Sums(Matrix<'a>),
    /// The scaled sums plus the bias, with the rest of an epilogue.
    Floats(GemmOutput<'a>),
    /// The scaled sums plus the bias, as steps of a quantised tensor, with any residual.
    Bytes(Matrix<'a, u8>, ByteWriter, Option<ByteResidual<'a>>),
}

/// A quantised residual, which may be the output itself.
#[derive(Clone, Copy)]
pub struct ByteResidual<'a> {
    pub bytes: Matrix<'a, u8>,
    pub reader: ByteReader,
    /// The steps of the output in one of the residual.
    pub factor: f32,
}

impl Int8Output<'_> {
    /// The given rows and columns.
    pub fn block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        match self {
            Self::Sums(out) => Self::Sums(out.block(rows, columns)),
            Self::Floats(output) => Self::Floats(output.block(rows, columns)),
            Self::Bytes(out, writer, residual) => {
                let residual =
                    residual.map(|all| ByteResidual { bytes: all.bytes.block(rows.clone(), columns.clone()), ..all });
                Self::Bytes(out.block(rows, columns), writer, residual)
            }
        }
    }
}

/// One panel of signed quads.
#[derive(Clone, Copy)]
pub struct Int8Panel<'a> {
    pub width: usize,
    /// A row for each quad of a row of the LHS.
    pub quads: Floats<'a>,
    /// Further rows, for instruction sets whose products saturate.
    pub fixups: Floats<'a>,
    /// For each fix-up row, the quad of the LHS that it multiplies. They ascend.
    pub fixup_quads: &'a [Cell<u32>],
}

#[derive(Clone, Copy)]
pub struct Int8Microkernel<'a> {
    /// Bytes that, after any flip, are signed if the instruction set [says so](super::ByteProducts::signed_lhs). Columns
    /// are adjacent, and each segment is whole quads.
    pub lhs: Lhs<'a, u8>,
    /// Whether the top bit of each byte is flipped as it is read. The output then has at most [`MAX_FLIPPED_COLUMNS`].
    pub flips_lhs: bool,
    pub rhs: Int8Panel<'a>,
    pub terms: &'a ColumnTerms,
    /// The sum of each row of the LHS, or none if the RHS has no zero point.
    pub row_sums: &'a [Cell<i32>],
    pub output: Int8Output<'a>,
    /// Memory that a later call needs, to be prefetched during this one.
    pub upcoming: &'a [Cell<u8>],
}

impl Microkernel for Int8Microkernel<'_> {
    const TILES: TileShapes = FloatMicrokernel::TILES;
    const INTERLEAVED: bool = true;
    const MULTIPLIES_BYTES: bool = true;

    fn output(&self) -> Grid {
        match self.output {
            Int8Output::Sums(out) | Int8Output::Floats(GemmOutput { out, .. }) => out.grid,
            Int8Output::Bytes(out, ..) => out.grid,
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    fn tiles<I: TileIsa, const R: usize, const V: usize>(&self, isa: I, first: usize, count: usize) {
        let (simd, lanes, Self { lhs: all_lhs, rhs: panel, terms, row_sums, output, .. }) =
            (isa.vectors(), I::Vectors::LANES, *self);
        let (k, rows, Grid { rows: all_rows, columns, .. }) = (all_lhs.k(), first..first + count * R, self.output());
        let (width, last) = (panel.width, (V - 1) * lanes);
        assert!(last < columns && columns <= V * lanes && V * lanes <= MAX_PANEL_WIDTH);
        assert!(!self.flips_lhs || V * lanes <= MAX_FLIPPED_COLUMNS);
        let flips = V * lanes <= MAX_FLIPPED_COLUMNS && self.flips_lhs;
        let (whole_rows, row_stride) = match all_lhs {
            Lhs::Strided(matrix) => {
                assert!(matrix.grid.column_stride == 1);
                (matrix.block(rows.clone(), 0..k).first_cell(), matrix.grid.row_stride)
            }
            Lhs::Indirect(_) => (std::ptr::null_mut(), 0),
        };
        let [all_rhs, all_fixups] = [(panel.quads, k / QUAD), (panel.fixups, panel.fixup_quads.len())]
            .map(|(cells, rows)| Grid::rows(rows, V * lanes, width).over(cells, 0).first_cell());
        let (mut floats, [mut bytes, mut addends]) = (None, [std::ptr::null_mut(); 2]);
        match output {
            Int8Output::Sums(out) => {
                let plain = GemmOutput { bias: None, residual: None, activation: None, out };
                floats = Some(TileWriter::<_, V>::new(simd, plain, rows));
            }
            Int8Output::Floats(output) => floats = Some(TileWriter::new(simd, output, rows)),
            Int8Output::Bytes(out, _, residual) => {
                [bytes, addends] = [out, residual.map_or(out, |residual| residual.bytes)].map(|matrix| {
                    assert!(matrix.grid.column_stride == 1);
                    matrix.block(rows.clone(), 0..columns).first_cell()
                });
            }
        }
        // SAFETY: each of the terms is as long as the widest panel.
        let term =
            inlined!(|of_columns: *const f32, vector: usize| unsafe { simd.load(of_columns.add(vector * lanes)) });
        // The tiles share out the prefetching, so that weights arrive from memory while the arithmetic goes on.
        let steps = (all_rows.div_ceil(TILE_ROWS) * (k / QUAD)).max(1);
        let upcoming_step = self.upcoming.len().div_ceil(steps).min(64);
        let upcoming = if self.upcoming.is_empty() { all_rhs.cast_const().cast() } else { self.upcoming.as_ptr() };
        let mut upcoming = upcoming.cast::<u8>().wrapping_add(first.div_ceil(TILE_ROWS) * (k / QUAD) * upcoming_step);

        for tile in 0..count {
            let mut sums = [[simd.splat(0.0); V]; R];
            for vector in 0..V {
                let start = term(terms.starts.as_ptr().cast(), vector);
                (0..R).for_each(inlined!(|row: usize| sums[row][vector] = start));
            }
            let mut step = inlined!(|lhs: &[*const u8; R], quad: usize, rhs: *mut f32, flips: bool| {
                // SAFETY: each step is of a row of the RHS, whose bounds were checked.
                let weights = unsafe { load_vectors::<_, V>(simd, rhs) };
                for row in 0..R {
                    // SAFETY: the quad lies in this row's segment, whose bounds were checked.
                    let bytes = simd.splat(unsafe { lhs[row].add(quad * QUAD).cast::<f32>().read_unaligned() });
                    let bytes = if flips { simd.xor(bytes, 0x8080_8080) } else { bytes };
                    for vector in 0..V {
                        sums[row][vector] = isa.dot(sums[row][vector], bytes, weights[vector]);
                    }
                }
            });
            let (mut done, mut segment, mut fixup) = (0, 0, 0);
            while done < k {
                let (mut lhs, mut length) = ([whole_rows.cast_const(); R], k);
                if let Lhs::Indirect(indirect) = all_lhs {
                    length = indirect.length_of(segment).min(k - done);
                    let starts = &indirect.starts_of(segment)[first + tile * R..][..R];
                    for row in 0..R {
                        lhs[row] = indirect.cells_from(starts[row].get())[..length].as_ptr().cast();
                    }
                } else {
                    for row in 0..R {
                        lhs[row] = lhs[row].wrapping_offset((tile * R + row) as isize * row_stride);
                    }
                }
                let (quads, rhs) = (length / QUAD, all_rhs.wrapping_add(done / QUAD * width));
                // Integer sums may be reordered, so if this were unrolled the compiler would keep products in memory.
                let mut sweep = inlined!(|flips: bool| for quad in 0..quads {
                    let rhs = rhs.wrapping_add(quad * width);
                    if R > 2 {
                        prefetch(upcoming);
                        upcoming = upcoming.wrapping_add(upcoming_step);
                    }
                    // So few rows outrun the memory.
                    for line in (0..(V * lanes).div_ceil(16)).filter(|_| R <= 2) {
                        prefetch(rhs.cast::<u8>().wrapping_add(PREFETCH_DISTANCE + 64 * line));
                    }
                    step(&lhs, quad, rhs, flips);
                });
                // Each call is a loop with no test in it.
                if flips {
                    sweep(true)
                } else {
                    sweep(false)
                }
                while let Some(quad) = panel.fixup_quads.get(fixup).filter(|_| I::BYTES.saturate)
                    && let quad = (quad.get() as usize).wrapping_sub(done / QUAD)
                    && quad < quads
                {
                    step(&lhs, quad, all_fixups.wrapping_add(fixup * width), flips);
                    fixup += 1;
                }
                (done, segment) = (done + length, segment + 1);
            }

            if let Some(row_sums) = row_sums.get(first + tile * R..).and_then(<[_]>::first_chunk::<R>) {
                for row in 0..R {
                    let row_sum = simd.splat(f32::from_bits(row_sums[row].get() as u32));
                    for vector in 0..V {
                        let factor = term(terms.row_factors.as_ptr().cast(), vector);
                        sums[row][vector] = simd.integer_mul_add(row_sum, factor, sums[row][vector]);
                    }
                }
            }
            if !matches!(output, Int8Output::Sums(_)) {
                for vector in 0..V {
                    let (scale, bias) = (term(terms.scales.as_ptr(), vector), term(terms.bias.as_ptr(), vector));
                    for row in 0..R {
                        sums[row][vector] = simd.mul_add(simd.to_float(sums[row][vector]), scale, bias);
                    }
                }
            }
            let count_of = inlined!(|vector: usize| if vector + 1 < V { lanes } else { columns - last });
            if let Int8Output::Bytes(.., Some(ByteResidual { bytes, reader, factor })) = output {
                for row in 0..R {
                    for vector in 0..V {
                        // SAFETY: these columns of this row of the residual were checked.
                        let loaded = unsafe { simd.load_bytes(addends.add(vector * lanes), count_of(vector)) };
                        let steps = simd.sub(simd.xor(loaded, reader.bits as u32), simd.splat(reader.zero));
                        sums[row][vector] = simd.mul_add(steps, simd.splat(factor), sums[row][vector]);
                    }
                    addends = addends.wrapping_offset(bytes.grid.row_stride);
                }
            }
            if let Int8Output::Bytes(out, ByteWriter { low, high, zero }, _) = output {
                for row in 0..R {
                    for vector in 0..V {
                        let rounded = simd.add(simd.clamp(sums[row][vector], low, high), simd.splat(ROUNDER));
                        let shifted = simd.add(rounded, simd.splat(zero));
                        // SAFETY: these columns of this row of the output were checked, and cells may be written.
                        unsafe { simd.store_bytes(shifted, bytes.add(vector * lanes), count_of(vector)) };
                    }
                    bytes = bytes.wrapping_offset(out.grid.row_stride);
                }
            } else if let Some(writer) = &mut floats {
                writer.write(sums);
            }
        }
    }
}
