//! Copies between matrices of any strides. They only move bits, so one type serves for each size of element.

use std::cell::Cell;

use bytemuck::Pod;
use fearless_simd::prelude::*;
use fearless_simd::{u8x16, u16x8, u64x2};

use super::{Grid, Matrix, UntypedMatrix};
use crate::cells::{self, ByteCells, load_as, store_as};
use crate::simd::lanes::shuffle;
use crate::simd::{Isa, MAX_LANES, vectorized};

/// For each matrix of a batch, where it starts in the destination and in the source.
type Starts<'a> = &'a mut dyn Iterator<Item = [usize; 2]>;

/// Copies `bytes` bytes for each pair of a start in `to` and a start in `from`.
#[inline(always)]
pub fn copy_runs(to: ByteCells<'_>, from: ByteCells<'_>, bytes: usize, starts: impl Iterator<Item = [usize; 2]>) {
    let (to, from) = (to.of::<u8>(), from.of::<u8>());
    // A call would cost more than a short copy, so that is two moves of a fixed size, which may overlap.
    macro_rules! both_ends {
        ($size:literal) => {
            for [to_start, from_start] in starts {
                let (to, from) = (&to[to_start..][..bytes], &from[from_start..][..bytes]);
                cells::copy(&from[..$size], &to[..$size]);
                cells::copy(&from[bytes - $size..][..$size], &to[bytes - $size..][..$size]);
            }
        };
    }
    match bytes {
        2..=4 => both_ends!(2),
        5..=8 => both_ends!(4),
        9..=16 => both_ends!(8),
        17..=32 => both_ends!(16),
        33..=64 => both_ends!(32),
        _ => {
            for [to_start, from_start] in starts {
                cells::copy(&from[from_start..][..bytes], &to[to_start..][..bytes]);
            }
        }
    }
}

/// The starts of pieces of `size` that cover `0..len`. The last overlaps the one before it.
#[inline(always)]
fn pieces(len: usize, size: usize) -> impl Iterator<Item = usize> {
    (0..len.div_ceil(size)).map(move |piece| (piece * size).min(len - size))
}

impl UntypedMatrix<'_> {
    /// Copies a batch of matrices, whose elements have `size` bytes. `starts` stand for the offsets.
    pub fn copy_batch(self, isa: Isa, size: usize, to: Self, starts: Starts<'_>) {
        match size {
            1 => self.of().copy_octets(isa, to.of(), starts),
            2 => vectorized!(isa, |simd| self.of().copy_each::<_, u16x8<_>>(simd, to.of(), starts)),
            4 => self.of().copy_words(isa, to.of(), starts),
            _ => vectorized!(isa, |simd| self.of().copy_each::<_, u64x2<_>>(simd, to.of(), starts)),
        }
    }
}

impl Matrix<'_, u8> {
    /// Copies into `to`, which has the same shape.
    pub fn copy_bytes(self, isa: Isa, to: Self) {
        self.copy_octets(isa, to, &mut std::iter::once([to.offset, self.offset]));
    }

    fn copy_octets(self, isa: Isa, to: Self, starts: Starts<'_>) {
        vectorized!(isa, |simd| self.copy_each::<_, u8x16<_>>(simd, to, starts))
    }
}

impl Matrix<'_> {
    /// Copies into `to`, which has the same shape.
    pub fn copy_to(self, isa: Isa, to: Self) {
        self.copy_words(isa, to, &mut std::iter::once([to.offset, self.offset]));
    }

    /// Copies into `panel` as rows of `width`, with zeros after the last column.
    pub fn pack(self, isa: Isa, panel: &[Cell<f32>], width: usize) {
        let Grid { rows, columns, .. } = self.grid;
        if columns < width {
            cells::fill(&panel[..rows * width], 0.0);
        }
        self.copy_to(isa, Grid::rows(rows, columns, width).over(panel, 0));
    }

    fn copy_words(self, isa: Isa, to: Self, starts: Starts<'_>) {
        #[inline(always)]
        fn on<S: Simd>(simd: S, from: Matrix<'_>, to: Matrix<'_>, starts: Starts<'_>) {
            from.copy_each::<S, S::f32s>(simd, to, starts)
        }
        vectorized!(isa, |simd| on(simd, self, to, starts))
    }
}

impl<T: Copy> Matrix<'_, T> {
    /// Copies into `to`, which has the same shape, without choosing an instruction set.
    pub fn copy_scalar(self, to: Self) {
        // Short rows are copied down their columns, unless they lie so far apart that they would not stay in the cache.
        if self.grid.columns < self.grid.rows.min(8) && to.grid.row_stride.unsigned_abs() * size_of::<T>() < 2048 {
            self.transposed().convert(to.transposed(), |value| value);
        } else if (self.grid.column_stride, to.grid.column_stride) == (1, 1) {
            (0..self.grid.rows).for_each(|row| cells::copy(self.row(row), to.row(row)));
        } else {
            self.convert(to, |value| value);
        }
    }
}

#[allow(clippy::needless_range_loop)]
impl<T: Pod> Matrix<'_, T> {
    /// Copies a batch. It transposes in squares whose side is a `V`.
    #[inline(always)]
    fn copy_each<S: Simd, V: SimdBase<S, Element = T>>(self, simd: S, to: Self, starts: Starts<'_>) {
        if self.grid.rows == 0 || self.grid.columns == 0 {
            return;
        }
        let (mut from, mut to) = (Self { offset: 0, ..self }, Self { offset: 0, ..to });
        if to.grid.column_stride != 1 && to.grid.row_stride == 1 {
            (from, to) = (from.transposed(), to.transposed());
        }
        if from.grid.row_stride == -1 && from.grid.column_stride.abs() > 1 {
            (from, to) = (from.upside_down(), to.upside_down());
        }
        macro_rules! each {
            (|$from:ident, $to:ident| $copy:expr) => {
                for [to_start, from_start] in starts {
                    let $from = Self { offset: from.offset.wrapping_add(from_start), ..from };
                    let $to = Self { offset: to.offset.wrapping_add(to_start), ..to };
                    $copy
                }
            };
        }
        let Grid { rows, columns, row_stride, column_stride } = from.grid;
        // Shuffles gain nothing on the widest elements.
        let is_transposed = row_stride == 1 && size_of::<T>() < 8;
        let interleaves = is_transposed && to.grid.row_stride == columns as isize && rows >= MAX_LANES;
        let deinterleaves = is_transposed && column_stride == rows as isize && columns >= MAX_LANES;
        let is_short = columns >= 8 && (size_of::<T>() >= 4 || columns * size_of::<T>() <= 256);
        let has_squares = is_transposed && rows.min(columns) >= V::LEN;
        match (rows, columns, column_stride) {
            _ if to.grid.column_stride != 1 => each!(|from, to| from.copy_scalar(to)),
            (_, 2, _) if interleaves => each!(|from, to| from.interleave::<S, V, 2>(simd, to)),
            (_, 3, _) if interleaves => each!(|from, to| from.interleave_three(to)),
            (_, 4, _) if interleaves => each!(|from, to| from.interleave::<S, V, 4>(simd, to)),
            (_, 8, _) if interleaves && V::LEN > 8 => each!(|from, to| from.interleave::<S, V, 8>(simd, to)),
            (2, ..) if deinterleaves => each!(|from, to| from.deinterleave::<S, V, 2>(simd, to)),
            (3, ..) if deinterleaves => each!(|from, to| from.deinterleave_three(to)),
            (4, ..) if deinterleaves => each!(|from, to| from.deinterleave::<S, V, 4>(simd, to)),
            (8, ..) if deinterleaves && V::LEN > 8 => each!(|from, to| from.deinterleave::<S, V, 8>(simd, to)),
            (16.., ..16, _) if row_stride == 0 && to.grid.is_dense() => each!(|from, to| from.repeat_row(to)),
            (.., 1) if is_short => each!(|from, to| for row in 0..rows {
                cells::copy_short(from.row(row), to.row(row));
            }),
            (_, 8.., 0) => each!(|from, to| for row in 0..rows {
                cells::fill(to.row(row), from.cells[from.position(row, 0)].get());
            }),
            (_, 8.., -1) => each!(|from, to| for row in 0..rows {
                let from = &from.cells[from.position(row, columns - 1)..][..columns];
                for (from, to) in from.iter().rev().zip(to.row(row)) {
                    to.set(from.get());
                }
            }),
            _ if has_squares => each!(|from, to| from.transpose_squares::<S, V>(simd, to)),
            _ if interleaves && columns > 4 || deinterleaves && rows > 4 => {
                each!(|from, to| from.transpose_narrow::<S, V>(simd, to))
            }
            _ => each!(|from, to| from.copy_scalar(to)),
        }
    }

    #[inline(always)]
    fn upside_down(self) -> Self {
        Grid { row_stride: -self.grid.row_stride, ..self.grid }.over(self.cells, self.position(self.grid.rows - 1, 0))
    }

    /// Copies a column-major matrix to a row-major one, in squares that overlap at the edges.
    #[inline(always)]
    fn transpose_squares<S: Simd, V: SimdBase<S, Element = T>>(self, simd: S, to: Self) {
        let (side, Grid { rows, columns, .. }) = (V::LEN, self.grid);
        // One comparison with these stands for the two of each slice.
        let (last_read, last_written) = (self.cells[side..].len(), to.cells[side..].len());
        // Squares follow each other along the lines that lie further apart, so that only a few of those are open at once.
        let goes_down = self.grid.column_stride.abs() > to.grid.row_stride.abs();
        for outer in pieces(if goes_down { columns } else { rows }, side) {
            for inner in pieces(if goes_down { rows } else { columns }, side) {
                let (row, column) = if goes_down { (inner, outer) } else { (outer, inner) };
                let mut square = [V::splat(simd, T::zeroed()); MAX_LANES];
                let mut at = self.position(row, column);
                for index in 0..side {
                    assert!(at <= last_read);
                    square[index] = load_as(simd, &self.cells[at..at + side]);
                    at = at.wrapping_add_signed(self.grid.column_stride);
                }
                shuffle(&mut square[..side]);
                let mut at = to.position(row, column);
                for index in 0..side {
                    assert!(at <= last_written);
                    store_as(square[index], &to.cells[at..at + side]);
                    at = at.wrapping_add_signed(to.grid.row_stride);
                }
            }
        }
    }

    /// Transposes a matrix whose short side is less than a vector, and dense where it is adjacent. A vector on that side
    /// runs on into the lines after its own, which a store leaves to be overwritten.
    #[inline(always)]
    fn transpose_narrow<S: Simd, V: SimdBase<S, Element = T>>(self, simd: S, to: Self) {
        let (side, Grid { rows, columns, .. }) = (V::LEN, self.grid);
        let (height, width) = (rows.min(side), columns.min(side));
        let source = &self.cells[..=self.position(rows - 1, columns - 1).max(self.position(rows - 1, 0))];
        let target = &to.cells[..=to.position(rows - 1, columns - 1).max(to.position(0, columns - 1))];
        for start in pieces(rows.max(columns), side) {
            let (row, column) = if rows < side { (0, start) } else { (start, 0) };
            let mut square = [V::splat(simd, T::zeroed()); MAX_LANES];
            for index in 0..width {
                match &source[self.position(row, column + index)..] {
                    from if from.len() >= side => square[index] = load_as(simd, from),
                    from => cells::copy(from, cells::as_cells(&mut square[index].as_mut_slice()[..from.len()])),
                }
            }
            shuffle(&mut square[..side]);
            for index in 0..height {
                match &target[to.position(row + index, column)..] {
                    to if to.len() >= side => store_as(square[index], to),
                    to => cells::copy(cells::as_cells(&mut square[index].as_mut_slice()[..to.len()]), to),
                }
            }
        }
    }

    /// Fills a dense matrix with one short row, by copies that double.
    fn repeat_row(self, to: Self) {
        let Grid { rows, columns, .. } = self.grid;
        self.block(0..1, 0..columns).copy_scalar(to.block(0..1, 0..columns));
        let (all, mut done) = (&to.cells[to.offset..][..rows * columns], columns);
        while done < all.len() {
            let count = done.min(all.len() - done);
            cells::copy(&all[..count], &all[done..][..count]);
            done += count;
        }
    }

    /// Transposes `N` long columns into dense rows. `N` is a power of two.
    #[inline(always)]
    fn interleave<S: Simd, V: SimdBase<S, Element = T>, const N: usize>(self, simd: S, to: Self) {
        for row in pieces(self.grid.rows, V::LEN) {
            let (mut vectors, to) = ([V::splat(simd, T::zeroed()); N], &to.cells[to.offset + row * N..][..N * V::LEN]);
            for column in 0..N {
                vectors[column] = load_as(simd, &self.cells[self.position(0, column) + row..]);
            }
            shuffle(&mut vectors);
            for index in 0..N {
                store_as(vectors[index], &to[index * V::LEN..]);
            }
        }
    }

    /// Transposes dense columns of `N` elements into `N` long rows. `N` is a power of two.
    #[inline(always)]
    fn deinterleave<S: Simd, V: SimdBase<S, Element = T>, const N: usize>(self, simd: S, to: Self) {
        for column in pieces(self.grid.columns, V::LEN) {
            let (mut vectors, from) =
                ([V::splat(simd, T::zeroed()); N], &self.cells[self.offset + column * N..][..N * V::LEN]);
            for index in 0..N {
                vectors[index] = load_as(simd, &from[index * V::LEN..]);
            }
            for _ in 0..N.ilog2() {
                let before = vectors;
                for pair in 0..N / 2 {
                    (vectors[pair], vectors[pair + N / 2]) = before[2 * pair].deinterleave(before[2 * pair + 1]);
                }
            }
            for row in 0..N {
                store_as(vectors[row], &to.cells[to.position(row, 0) + column..]);
            }
        }
    }

    /// Transposes three long columns into dense rows, as when a picture's colours go last.
    #[inline(always)]
    fn interleave_three(self, to: Self) {
        let [first, second, third] = [0, 1, 2].map(|column| &self.cells[self.position(0, column)..][..self.grid.rows]);
        let rows = to.cells[to.offset..].as_chunks::<3>().0;
        for (((row, first), second), third) in rows.iter().zip(first).zip(second).zip(third) {
            let values = [first.get(), second.get(), third.get()];
            for column in 0..3 {
                row[column].set(values[column]);
            }
        }
    }

    /// Transposes dense columns of three elements into long rows, as when a picture's colours go first.
    #[inline(always)]
    fn deinterleave_three(self, to: Self) {
        let columns = self.cells[self.offset..].as_chunks::<3>().0;
        for (((column, first), second), third) in columns.iter().zip(to.row(0)).zip(to.row(1)).zip(to.row(2)) {
            let values = [column[0].get(), column[1].get(), column[2].get()];
            first.set(values[0]);
            second.set(values[1]);
            third.set(values[2]);
        }
    }
}
