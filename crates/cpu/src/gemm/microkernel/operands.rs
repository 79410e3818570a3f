//! The operands that microkernels share, whose bounds are checked once for many tiles.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ops::Range;

use tenstow_core::primitive::Activation;

use super::vector_ops::VectorOps;
use crate::cells::Floats;
use crate::gemm::GemmOutput;
use crate::simd::prefetch;
use crate::view::{Grid, Matrix};

/// Part of one panel of block-quantised weights. Each of its rows, of whatever kind, is `width` long.
#[derive(Clone, Copy)]
pub struct QuantizedPanel<'a> {
    pub width: usize,
    /// The rows of weights that share a scale and a zero point.
    pub block_rows: usize,
    /// Rows of 32-bit words. A word holds weights of one column, from its lowest bits up.
    pub words: Floats<'a>,
    /// The bits to flip in each word, so that bytes are signed or not as their reader wants.
    pub flip: u32,
    /// A row for each quantisation block.
    pub scales: Floats<'a>,
    /// A row for each quantisation block, unless all zero points are the same.
    pub zeros: Option<Floats<'a>>,
    /// What every zero point has beside its element of `zeros`.
    pub common_zero: f32,
    /// The next panel's scales and zero points as they are stored, for prefetching.
    pub upcoming: [&'a [Cell<u8>]; 2],
}

impl QuantizedPanel<'_> {
    /// The addresses of the words, the scales and the zero points, once each is known to have `columns` columns for
    /// `words` rows of words and for `k` rows of weights.
    #[inline(always)]
    pub(super) fn first_cells(&self, words: usize, k: usize, columns: usize) -> (*mut f32, *mut f32, Option<*mut f32>) {
        let first = |cells, rows| Grid::rows(rows, columns, self.width).over(cells, 0).first_cell();
        let blocks = k.div_ceil(self.block_rows);
        (first(self.words, words), first(self.scales, blocks), self.zeros.map(|zeros| first(zeros, blocks)))
    }

    /// Prefetches the part of `upcoming` that belongs to one quantisation block, given the `steps` between blocks.
    #[inline(always)]
    pub(super) fn prefetch_parameters(&self, block: usize, steps: [usize; 2]) {
        for (bytes, step) in self.upcoming.into_iter().zip(steps) {
            let mut line = 0;
            while line < step {
                prefetch(bytes.as_ptr().cast::<u8>().wrapping_add(block.wrapping_mul(step)).wrapping_add(line));
                line += 64;
            }
        }
    }

    /// The bytes of each of `upcoming` for one quantisation block, of `k` rows of weights in all.
    #[inline(always)]
    pub(super) fn parameter_steps(&self, k: usize) -> [usize; 2] {
        let blocks = k.div_ceil(self.block_rows).max(1);
        [self.upcoming[0].len() / blocks, self.upcoming[1].len() / blocks]
    }
}

/// Finishes tiles of `V` vectors, and stores them one below another.
pub(super) struct TileWriter<'a, S, const V: usize> {
    simd: S,
    bias: Option<Floats<'a>>,
    clamp: Option<(f32, f32)>,
    /// The next row of the output and of the residual, each with its stride.
    out: (*mut f32, isize),
    residual: Option<(*mut f32, isize)>,
    rows_left: usize,
    columns: usize,
}

impl<'a, S: VectorOps, const V: usize> TileWriter<'a, S, V> {
    /// A writer of the given rows. Of the activations it applies only a clamp.
    #[inline(always)]
    pub fn new(simd: S, GemmOutput { bias, residual, activation, out }: GemmOutput<'a>, rows: Range<usize>) -> Self {
        let columns = out.grid.columns;
        assert!((V - 1) * S::LANES < columns && columns <= V * S::LANES);
        let first = crate::simd::inlined!(|matrix: Matrix<'_>| {
            assert!(matrix.grid.column_stride == 1);
            (matrix.block(rows.clone(), 0..columns).first_cell(), matrix.grid.row_stride)
        });
        let clamp = if let Some(Activation::Clamp(low, high)) = activation { Some((low, high)) } else { None };
        Self { simd, bias, clamp, out: first(out), residual: residual.map(first), rows_left: rows.len(), columns }
    }

    /// The values from which each row of sums starts.
    #[inline(always)]
    pub fn bias(&self) -> [S::Vector; V] {
        match self.bias {
            Some(bias) => self.load_row(bias),
            None => [self.simd.splat(0.0); V],
        }
    }

    /// Loads as many of `cells` as the output has columns.
    #[inline(always)]
    pub fn load_row(&self, cells: Floats<'_>) -> [S::Vector; V] {
        // SAFETY: the slice has that many.
        unsafe { self.load(cells[..self.columns].as_ptr().cast()) }
    }

    /// # Safety
    /// As many floats as the output has columns can be read at `row`.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn load(&self, row: *const f32) -> [S::Vector; V] {
        let last = (V - 1) * S::LANES;
        // SAFETY: by the contract, and `new` checked that only the last vector is partial.
        unsafe {
            let mut vectors = [self.simd.load_partial(row.add(last), self.columns - last); V];
            for vector in 0..V - 1 {
                vectors[vector] = self.simd.load(row.add(vector * S::LANES));
            }
            vectors
        }
    }

    /// Adds the residual to the next `R` rows, clamps them and stores them.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    pub fn write<const R: usize>(&mut self, mut sums: [[S::Vector; V]; R]) {
        let (simd, last) = (self.simd, (V - 1) * S::LANES);
        self.rows_left = self.rows_left.checked_sub(R).expect("the tile lies in the output");
        if let Some((mut residual, stride)) = self.residual {
            for row in 0..R {
                // SAFETY: `new` checked this row of the residual.
                let addends = unsafe { self.load(residual) };
                for vector in 0..V {
                    sums[row][vector] = simd.add(sums[row][vector], addends[vector]);
                }
                residual = residual.wrapping_offset(stride);
            }
            self.residual = Some((residual, stride));
        }
        if let Some((low, high)) = self.clamp {
            for sum in sums.as_flattened_mut() {
                *sum = simd.clamp(*sum, low, high);
            }
        }
        let (out, stride) = &mut self.out;
        for row in 0..R {
            // SAFETY: `new` checked this row of the output, and cells may be written.
            unsafe {
                for vector in 0..V - 1 {
                    simd.store(sums[row][vector], out.add(vector * S::LANES));
                }
                simd.store_partial(sums[row][V - 1], out.add(last), self.columns - last);
            }
            *out = out.wrapping_offset(*stride);
        }
    }
}

/// Loads `V` vectors that lie one after another.
///
/// # Safety
/// So many can be read at `from`.
#[inline(always)]
pub(super) unsafe fn load_vectors<S: VectorOps, const V: usize>(simd: S, from: *const f32) -> [S::Vector; V] {
    let mut vectors = [simd.splat(0.0); V];
    for (index, vector) in vectors.iter_mut().enumerate() {
        // SAFETY: by the contract.
        *vector = unsafe { simd.load(from.add(index * S::LANES)) };
    }
    vectors
}

impl<T> Matrix<'_, T> {
    /// The address of the first element, once every element is known to be in bounds.
    #[inline(always)]
    pub(super) fn first_cell(self) -> *mut T {
        let Grid { rows, columns, row_stride, column_stride } = self.grid;
        if rows > 0 && columns > 0 {
            let reach = |count: usize, stride: isize| (count - 1).checked_mul(usize::try_from(stride).ok()?);
            let last =
                || self.offset.checked_add(reach(rows, row_stride)?)?.checked_add(reach(columns, column_stride)?);
            assert!(last().is_some_and(|last| last < self.cells.len()));
        }
        self.cells.as_ptr().wrapping_add(self.offset).cast::<T>().cast_mut()
    }
}

/// The addresses of `R` rows that are `stride` apart, from row `first` of the matrix at `start` on.
#[inline(always)]
pub(super) fn row_starts<const R: usize>(start: *mut f32, first: usize, stride: isize) -> [*mut f32; R] {
    std::array::from_fn(|row| start.wrapping_offset((first + row) as isize * stride))
}
