//! Indirect convolution, which reads windows where they lie. An indirection buffer says where each segment of a row
//! starts: a tap, or a line of taps.

use std::cell::Cell;
use std::ops::Range;

use bytemuck::Pod;

use super::im2col::{Im2col, Origin, copy_rows};
use crate::cells::{self, ByteCells};
use crate::gemm::{Blocking, IndirectLhs};
use crate::view::Grid;

/// The bytes of the shortest segment that is quicker to look up than to gather.
const MIN_SEGMENT: usize = 32;
/// The elements of the shortest one where groups share the indirection buffer.
const MIN_SHARED_SEGMENT: usize = 8;
/// The bytes of channels from which a segment for each tap costs less than gathering the windows at the ends of lines.
const LONG_TAP: usize = 128;

/// How the rows of an im2col matrix are cut into segments.
#[derive(Clone, Copy)]
pub struct Indirect {
    /// The taps in a segment: one, or a line of them.
    taps: usize,
    /// The elements in a segment.
    pub length: usize,
    /// Whether padding cuts through the segments of some windows, which are then gathered.
    gathers: bool,
}

impl Indirect {
    /// Chooses the segments for elements of `T`, unless it is better to gather the whole matrix.
    pub fn new<T>(im2col: &Im2col) -> Option<Self> {
        let across = im2col.geometry.across();
        let by_lines = im2col.taps_adjoin() && (im2col.channels * size_of::<T>() < LONG_TAP || !across.is_padded());
        let taps = if by_lines { across.window.size } else { 1 };
        let (length, gathers) = (taps * im2col.channels, taps > 1 && across.is_padded());
        (length * size_of::<T>() >= MIN_SEGMENT || im2col.groups > 1 && length >= MIN_SHARED_SEGMENT).then_some(Self {
            taps,
            length,
            gathers,
        })
    }

    /// Whether one indirection buffer serves every group.
    pub fn is_shared(&self) -> bool {
        !self.gathers
    }

    /// The bytes of the indirection buffer, and of padding followed by gathered rows.
    fn parts<T>(&self, blocking: &Blocking) -> [usize; 2] {
        let (rows, k) = (blocking.max_rows(), blocking.k_block);
        let spare = self.length.min(k) + if self.gathers { rows * k } else { 0 };
        [rows * (k / self.length + 2) * size_of::<usize>(), spare * size_of::<T>()]
    }

    pub fn scratch_bytes<T>(&self, blocking: &Blocking) -> usize {
        self.parts::<T>(blocking).iter().sum()
    }

    /// A cache block of the LHS, whose indirection buffer is in `scratch` once it is [filled](Indirect::fill). `input`
    /// starts at a group's first channel.
    pub fn lhs<'a, T: Pod>(
        &self,
        blocking: &Blocking,
        input: &'a [Cell<T>],
        rows: usize,
        k: Range<usize>,
        scratch: ByteCells<'a>,
    ) -> IndirectLhs<'a, T> {
        let [starts, spare] = scratch.split(self.parts::<T>(blocking));
        let (first_length, length) = (self.length - k.start % self.length, self.length);
        IndirectLhs { rows, k: k.len(), first_length, length, starts: starts.of(), cells: input, spare: spare.of() }
    }

    /// Fills the indirection buffer of `lhs`, for the block of the im2col matrix that starts at `first`. Taps outside
    /// the input get `padding`.
    pub fn fill<T: Pod>(&self, im2col: &Im2col, padding: T, first: Origin, lhs: &IndirectLhs<'_, T>) {
        let (geometry, k) = (&im2col.geometry, first.element..first.element + lhs.k);
        let (outside, gathered) = lhs.spare.split_at(self.length.min(lhs.k));
        cells::fill(outside, padding);
        let (first_tap, skipped) = (geometry.tap(k.start / self.length * self.taps), k.start % self.length);
        for run in geometry.runs(first.pixel..first.pixel + lhs.rows) {
            let rows = run.pixels.start - first.pixel..run.pixels.end - first.pixel;
            let is_cut = self.gathers && run.taps[2].len() < self.taps;
            if is_cut {
                let to = Grid::rows(rows.len(), k.len(), k.len()).over(gathered, rows.start * k.len());
                im2col.gather_run(lhs.cells, padding, &run, im2col.locate(k.start), to, copy_rows);
            }
            let (mut tap, mut within, mut done, mut segment) = (first_tap, skipped, 0, 0);
            while done < k.len() {
                let (start, step) = if is_cut {
                    (lhs.cells.len() + outside.len() + rows.start * k.len() + done, k.len())
                } else if run.holds(tap) {
                    (run.start.wrapping_add(geometry.tap_offset(tap) + within), geometry.pixel_step())
                } else {
                    (lhs.cells.len(), 0)
                };
                for (row, cell) in lhs.starts_of(segment)[rows.clone()].iter().enumerate() {
                    cell.set(start + row * step);
                }
                (tap, within, done) = (geometry.tap_after(tap, self.taps), 0, done + lhs.length_of(segment));
                segment += 1;
            }
        }
    }
}
