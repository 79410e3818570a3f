//! Block-quantised weights: a few bits each, with a scale and a zero point for each quantisation block of rows.
//!
//! They lie in interleaved panels, so a lane holds a word of one column. Scales and zero points that vary both ways lie
//! in panels of the same width, and so are read in the same order.

use std::cell::Cell;
use std::ops::Range;

use fearless_simd::prelude::*;
use tenstow_core::DType;
use tenstow_core::primitive::BlockQuant;

use super::Blocking;
use super::microkernel::QuantizedPanel;
use crate::cells::{ByteCells, Floats, as_cells, fill, load, store};
use crate::elementwise::{convert, subnormals};
use crate::simd::lanes::splat;
use crate::simd::{Isa, Native, vectorized};
use crate::view::{Grid, UntypedMatrix};

/// A block-quantised weight as the RHS of a GEMM.
pub struct BlockQuantRhs<'a> {
    pub blocks: BlockQuant,
    pub signed: bool,
    /// The quantised values, in interleaved panels.
    pub weights: ByteCells<'a>,
    pub scales: Parameter<'a>,
    pub zeros: Parameter<'a>,
    /// The thread's scratch for the scales and zero points of a panel.
    pub scratch: Floats<'a>,
}

/// The scales or the zero points of a weight, with a row for each quantisation block. Zero points of fewer than 8 bits
/// share their bytes.
#[derive(Clone, Copy)]
pub struct Parameter<'a> {
    pub dtype: DType,
    /// The view, of which only the shape applies if the parameter is packed.
    pub matrix: UntypedMatrix<'a>,
    /// Whether it lies in panels as wide as those of the weights.
    pub is_packed: bool,
}

impl<'a> Parameter<'a> {
    /// The stored bytes of a panel, if it is packed and has that panel.
    fn stored(self, blocking: &Blocking, panel: usize) -> &'a [Cell<u8>] {
        let bytes = self.matrix.grid.rows * blocking.width * self.dtype.size();
        let all = if self.is_packed { self.matrix.bytes.of() } else { &[] };
        all.get(panel * bytes..(panel + 1) * bytes).unwrap_or_default()
    }

    /// Some rows of a panel as floats, which are made in `scratch` unless they are stored that way.
    fn widened(
        self,
        isa: Isa,
        blocking: &Blocking,
        panel: usize,
        rows: Range<usize>,
        scratch: Floats<'a>,
    ) -> Floats<'a> {
        let (Self { dtype, matrix, .. }, width) = (self, blocking.width);
        let to = &scratch[..rows.len() * width];
        if self.is_packed {
            let (offset, grid) = ((panel * matrix.grid.rows + rows.start) * width, Grid::rows(1, to.len(), 0));
            if dtype == DType::F32 {
                return &matrix.bytes.of()[offset..][..to.len()];
            }
            convert::widen(isa, dtype, UntypedMatrix { grid, offset, ..matrix }, grid.over(to, 0));
            return to;
        }
        let part = matrix.of::<u8>().block(rows, blocking.panel_columns(panel));
        if part.grid.columns < width {
            // Stale bits could be subnormal, and slow.
            fill(to, 0.0);
        }
        let from = UntypedMatrix { grid: part.grid, offset: part.offset, ..matrix };
        convert::widen(isa, dtype, from, Grid::rows(part.grid.rows, part.grid.columns, width).over(to, 0));
        if matches!(dtype, DType::F32 | DType::BF16) && subnormals::are_flushed(isa) {
            subnormals::flush(isa, subnormals::MIN_WEIGHT, to, to);
        }
        to
    }
}

impl<'a> BlockQuantRhs<'a> {
    /// The scratch that one thread needs.
    pub fn scratch_bytes(blocks: BlockQuant, blocking: &Blocking) -> usize {
        (2 * blocking.k.div_ceil(blocks.rows) * blocking.width * size_of::<f32>()).next_multiple_of(64)
    }

    /// The range of `weights` that holds the given rows of a panel.
    pub(super) fn stored(&self, blocking: &Blocking, panel: usize, rows: Range<usize>) -> Range<usize> {
        let (bits, row_bytes) = (self.blocks.bits, 4 * blocking.width);
        let (first, end) = (rows.start * bits / 32, (rows.end * bits).div_ceil(32));
        let before = panel * (blocking.k * bits).div_ceil(32);
        (before + first) * row_bytes..(before + end) * row_bytes
    }

    /// The stored bytes of a panel's scales and zero points, as far as they are packed.
    pub(super) fn stored_parameters(&self, blocking: &Blocking, panel: usize) -> [&'a [Cell<u8>]; 2] {
        [self.scales.stored(blocking, panel), self.zeros.stored(blocking, panel)]
    }

    /// Whether zero points share their bytes.
    fn has_narrow_zeros(&self) -> bool {
        !self.zeros.dtype.is_float() && self.blocks.bits < 8
    }

    /// The zero point, if all the weights have the same.
    fn only_zero(&self, isa: Isa) -> Option<f32> {
        let (Parameter { dtype, matrix, .. }, one) = (self.zeros, Grid::rows(1, 1, 0));
        let Grid { rows, columns, row_stride, column_stride } = matrix.grid;
        let is_single = (rows == 1 || row_stride == 0) && (columns == 1 || column_stride == 0);
        (is_single && !self.has_narrow_zeros()).then(|| {
            let mut zero = [0.0];
            convert::widen(isa, dtype, UntypedMatrix { grid: one, ..matrix }, one.over(as_cells(&mut zero), 0));
            zero[0]
        })
    }

    /// A panel with all the words of its columns, and the parameters of the given quantisation blocks. Weights of 8 bits
    /// are read as signed if `as_signed`.
    pub(super) fn panel(
        &self,
        isa: Isa,
        blocking: &Blocking,
        panel: usize,
        blocks: Range<usize>,
        as_signed: bool,
    ) -> QuantizedPanel<'a> {
        let (flip, moved) = match (self.blocks.bits, self.signed, as_signed) {
            (8, true, false) => (0x8080_8080, 128.0),
            (8, false, true) => (0x8080_8080, -128.0),
            _ => (0, 0.0),
        };
        let (stored, only_zero) = (self.stored(blocking, panel, 0..blocking.k), self.only_zero(isa));
        let (scales, zeros) = self.scratch.split_at(self.scratch.len() / 2);
        let zeros = only_zero.is_none().then(|| match self.has_narrow_zeros() {
            true => self.narrow_zeros(isa, blocking, panel, blocks.clone(), zeros),
            false => self.zeros.widened(isa, blocking, panel, blocks.clone(), zeros),
        });
        QuantizedPanel {
            width: blocking.width,
            block_rows: self.blocks.rows,
            words: self.weights.part(stored.start, stored.len()).of(),
            flip,
            scales: self.scales.widened(isa, blocking, panel, blocks, scales),
            zeros,
            common_zero: only_zero.unwrap_or(0.0) + moved,
            upcoming: self.stored_parameters(blocking, panel + 1),
        }
    }

    /// Unpacks zero points that share their bytes into `scratch`.
    fn narrow_zeros(
        &self,
        isa: Isa,
        blocking: &Blocking,
        panel: usize,
        blocks: Range<usize>,
        scratch: Floats<'a>,
    ) -> Floats<'a> {
        let (bits, width) = (self.blocks.bits, blocking.width);
        let (to, columns) = (&scratch[..blocks.len() * width], blocking.panel_columns(panel));
        if self.zeros.is_packed {
            vectorized!(isa, |simd| unpack(simd, self.zeros.stored(blocking, panel), bits, blocks.start, width, to));
            return to;
        }
        fill(to, 0.0);
        for (block, to) in blocks.zip(to.chunks_exact(width)) {
            let (row, shift) = (block * bits / 8, block * bits % 8);
            let from = self.zeros.matrix.of::<u8>().block(row..row + 1, columns.clone());
            from.convert(from.grid.dense().over(to, 0), |byte| f32::from(byte >> shift & ((1 << bits) - 1)));
        }
        to
    }

    /// Writes the given rows of a panel to `to`, as floats.
    pub(super) fn decode(&self, isa: Isa, blocking: &Blocking, to: Floats<'_>, panel: usize, rows: Range<usize>) {
        let blocks = rows.start / self.blocks.rows..rows.end.div_ceil(self.blocks.rows);
        let (panel, width) = (self.panel(isa, blocking, panel, blocks.clone(), false), blocking.width);
        for (index, block) in blocks.enumerate() {
            let block_rows = (block * self.blocks.rows).max(rows.start)..((block + 1) * self.blocks.rows).min(rows.end);
            let to = &to[(block_rows.start - rows.start) * width..][..block_rows.len() * width];
            vectorized!(isa, |simd| decode_block(simd, &panel, self.blocks.bits, index, block_rows, to));
        }
    }
}

/// Fills `to` with the values of a panel of `bytes` from row `first` on, where a byte holds several rows of one column.
#[inline(always)]
fn unpack<S: Native>(simd: S, bytes: &[Cell<u8>], bits: usize, first: usize, width: usize, to: Floats<'_>) {
    for (row, to) in (first..).zip(to.chunks_exact(width)) {
        let bytes = bytes[row * bits / 8 * width..][..width].chunks_exact(S::f32s::LEN);
        for (bytes, to) in bytes.zip(to.chunks_exact(S::f32s::LEN)) {
            store::<S>((simd.load_bytes(bytes) >> (row * bits % 8) as u32 & ((1 << bits) - 1)).to_float(), to);
        }
    }
}

/// Decodes some rows of one quantisation block, whose parameters are row `block` of the panel's.
#[inline(always)]
fn decode_block<S: Native>(
    simd: S,
    panel: &QuantizedPanel<'_>,
    bits: usize,
    block: usize,
    rows: Range<usize>,
    to: Floats<'_>,
) {
    let width = panel.width;
    for lane in (0..width).step_by(S::f32s::LEN) {
        let (scale, mut zero) = (load(simd, &panel.scales[block * width + lane..]), splat(simd, panel.common_zero));
        if let Some(zeros) = panel.zeros {
            zero += load(simd, &zeros[block * width + lane..]);
        }
        for (row, to) in rows.clone().zip(to.chunks_exact(width)) {
            let word: S::i32s = load(simd, &panel.words[row * bits / 32 * width + lane..]).bitcast();
            let value = (word ^ panel.flip as i32) >> (row * bits % 32) as u32 & ((1 << bits) - 1);
            store::<S>((value.to_float::<S::f32s>() - zero) * scale, &to[lane..]);
        }
    }
}
