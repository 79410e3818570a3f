//! The innermost loops of every product: rows times one panel, a tile of registers at a time.

#![allow(unsafe_code)]

use super::Left;
use super::registers::Registers;
use crate::matrix::{Grid, Matrix};
use crate::shared::{self, Floats};
use crate::simd::{Isa, MAX_PANEL_WIDTH, inlined, vectorized};

/// The most rows in a tile.
pub const ROWS: usize = 6;
/// The steps of depth between prefetches.
const UNROLL: usize = 4;

/// `out = clamp(bias + addend + left * right)`, where `out` is at most one panel wide.
#[derive(Clone, Copy)]
pub struct Strip<'a> {
    pub left: Left<'a>,
    /// As many rows as `left` has columns, each readable up to a whole number of vectors.
    pub right: Floats<'a>,
    pub right_stride: usize,
    pub bias: Option<Floats<'a>>,
    /// It may be `out` itself.
    pub addend: Option<Matrix<'a>>,
    pub clamp: Option<(f32, f32)>,
    pub out: Matrix<'a>,
    /// Memory that a later strip needs, to be fetched into cache during this one.
    pub upcoming: &'a [shared::Shared<u8>],
}

impl<'a> Strip<'a> {
    /// `out = left * right`.
    pub fn new(left: impl Into<Left<'a>>, right: Floats<'a>, right_stride: usize, out: Matrix<'a>) -> Self {
        Self { left: left.into(), right, right_stride, bias: None, addend: None, clamp: None, out, upcoming: &[] }
    }

    pub fn run(&self, isa: Isa) {
        self.run_tiles::<false>(isa, &[]);
    }

    /// Multiplies cells that hold the words of [`Native::dot`](crate::simd::Native::dot), into the bits of `i32`s. Only whole vectors will do.
    /// The right factor has a further row for each of the columns in `again`.
    pub fn run_on_words(&self, isa: Isa, again: &[shared::Shared<u32>]) {
        self.run_tiles::<true>(isa, again);
    }

    fn run_tiles<const WORDS: bool>(&self, isa: Isa, again: &[shared::Shared<u32>]) {
        let rows = self.out.grid.rows;
        let (whole, rest) = (rows / ROWS, rows % ROWS);
        // A short tile waits on its own sums, so it shares the rows of the tile before it.
        let runs = match rest {
            1..=3 if whole > 0 => [(ROWS, whole - 1), ((ROWS + rest).div_ceil(2), 1), ((ROWS + rest) / 2, 1)],
            _ => [(ROWS, whole), (rest, 1), (0, 0)],
        };
        let (vectors, mut first) = ((self.out.grid.columns + isa.tile_lanes() - 1) >> isa.tile_lanes().ilog2(), 0);
        for (height, count) in runs.into_iter().filter(|&(height, count)| height * count > 0) {
            macro_rules! by_shape {
                ($($rows:literal)*; $vectors:tt) => {
                    match height {
                        $($rows => by_shape!(@vectors $rows $vectors),)*
                        _ => unreachable!("a tile has 1 to {ROWS} rows"),
                    }
                };
                (@vectors $rows:literal [$($vectors:literal)*]) => {
                    match vectors {
                        $($vectors => match isa {
                            #[cfg(target_arch = "x86_64")]
                            Isa::Avx512F(_, wide) => {
                                wide.run(#[inline(always)] || self.tiles::<_, $rows, $vectors, WORDS>(wide, first, count, again))
                            }
                            _ => vectorized!(isa, |simd| self.tiles::<_, $rows, $vectors, WORDS>(simd, first, count, again)),
                        },)*
                        _ => unreachable!("a tile is at most one panel wide"),
                    }
                };
            }
            by_shape!(1 2 3 4 5 6; [1 2 3 4]);
            first += height * count;
        }
    }

    /// Computes `count` tiles of `R` rows by `V` vectors, from row `first` on.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    fn tiles<S: Registers, const R: usize, const V: usize, const WORDS: bool>(
        &self,
        simd: S,
        first: usize,
        count: usize,
        again: &[shared::Shared<u32>],
    ) {
        if const { V > S::ACROSS } {
            unreachable!("a tile is at most one panel wide");
        }
        let (lanes, depth, columns) = (S::LANES, self.left.depth(), self.out.grid.columns);
        let (width, rows, last) = (V * lanes, first..first + count * R, (V - 1) * lanes);
        assert!(self.addend.iter().chain([&self.out]).all(|matrix| matrix.grid.column_stride == 1));
        assert!(last < columns && columns <= width);
        let (all_left, row_stride, column_stride) = match self.left {
            Left::Whole(matrix) => {
                (matrix.block(rows.clone(), 0..depth).first_cell(), matrix.grid.row_stride, matrix.grid.column_stride)
            }
            Left::Pieces(_) if WORDS => unreachable!("words are packed"),
            Left::Pieces(_) => (std::ptr::null_mut(), 0, 1),
        };
        let all_right = Grid::rows(depth + again.len(), width, self.right_stride).over(self.right, 0).first_cell();
        let mut out = self.out.block(rows.clone(), 0..columns).first_cell();
        let mut addend =
            self.addend.map(|addend| (addend.block(rows, 0..columns).first_cell(), addend.grid.row_stride));
        // SAFETY: it is called only on rows of the bias or of `fused_sums`, and of the matrices that `first_cell` checked.
        let load_columns = inlined!(|row: *mut f32, vector: usize| unsafe {
            if vector + 1 < V {
                simd.read(row.add(vector * lanes))
            } else {
                simd.read_some(row.add(last), columns - last)
            }
        });
        let mut start = [simd.spread(0.0); V];
        if let Some(bias) = self.bias {
            for vector in 0..V {
                start[vector] = load_columns(bias[..columns].as_ptr().cast::<f32>().cast_mut(), vector);
            }
        }
        // The tiles share out the prefetching, so that weights arrive from memory while the arithmetic goes on.
        let steps = (self.out.grid.rows.div_ceil(ROWS) * depth).max(1);
        let upcoming_step = self.upcoming.len().div_ceil(steps).min(64);
        let upcoming = if self.upcoming.is_empty() { all_right.cast_const().cast() } else { self.upcoming.as_ptr() };
        let mut upcoming = upcoming.cast::<u8>().wrapping_add(first.div_ceil(ROWS) * depth * upcoming_step);
        // Integer sums may be reordered, so if they were unrolled the compiler would keep products in memory.
        // With few tiles, every step has to prefetch.
        let can_unroll = !WORDS && R > 2 && upcoming_step <= 16 * V.div_ceil(2);
        let can_unroll = can_unroll && (column_stride, self.right_stride) == (1, width);

        for tile in 0..count {
            let mut sums = [start; R];
            let mut step = inlined!(|left: &[*mut f32; R], along: usize, right: *mut f32| {
                let mut factors = start;
                for vector in 0..V {
                    // SAFETY: each step is of a row of the right factor, and a column of the left.
                    factors[vector] = unsafe { simd.read(right.add(vector * lanes)) };
                }
                for row in 0..R {
                    // SAFETY: as above.
                    let scalar = simd.spread(unsafe { *left[row].add(along) });
                    for vector in 0..V {
                        sums[row][vector] = simd.accumulate::<WORDS>(sums[row][vector], scalar, factors[vector]);
                    }
                }
            });
            let whole: [*mut f32; R] =
                std::array::from_fn(|row| all_left.wrapping_offset((tile * R + row) as isize * row_stride));
            let (mut done, mut piece) = (0, 0);
            while done < depth {
                let (mut left, mut length) = (whole, depth);
                if let (false, Left::Pieces(pieces)) = (WORDS, self.left) {
                    length = pieces.length_of(piece).min(depth - done);
                    let starts = &pieces.starts_of(piece)[first + tile * R..][..R];
                    for row in 0..R {
                        left[row] = pieces.cells_from(starts[row].get())[..length].as_ptr().cast::<f32>().cast_mut();
                    }
                }
                let right = all_right.wrapping_add(done * self.right_stride);
                let unrolled = if can_unroll { length / UNROLL } else { 0 };
                for group in 0..unrolled {
                    for index in 0..UNROLL {
                        if index % (UNROLL / V.div_ceil(2)) == 0 {
                            prefetch(upcoming.wrapping_add(index * upcoming_step));
                        }
                        step(&left, group * UNROLL + index, right.wrapping_add((group * UNROLL + index) * width));
                    }
                    upcoming = upcoming.wrapping_add(UNROLL * upcoming_step);
                }
                for index in unrolled * UNROLL..length {
                    prefetch(upcoming);
                    step(&left, index * column_stride as usize, right.wrapping_add(index * self.right_stride));
                    upcoming = upcoming.wrapping_add(upcoming_step);
                }
                (done, piece) = (done + length, piece + 1);
            }
            for (index, column) in again.iter().enumerate().filter(|_| WORDS && S::SATURATES && depth > 0) {
                let along = (column.get() as usize).min(depth - 1) * column_stride as usize;
                step(&whole, along, all_right.wrapping_add((depth + index) * self.right_stride));
            }

            if const { !S::HAS_FMA && !WORDS } {
                let mut floats = [0.0; MAX_PANEL_WIDTH];
                let total = sums.as_flattened().iter().fold(simd.spread(0.0), |total, &sum| simd.plus(total, sum));
                // SAFETY: a panel is at least one vector wide.
                unsafe { simd.write(total, floats.as_mut_ptr()) };
                for row in (0..R).filter(|_| !floats[..lanes].iter().all(|total| total.is_finite())) {
                    let mut fused = self.fused_sums(first + tile * R + row);
                    sums[row] = std::array::from_fn(|vector| load_columns(fused.as_mut_ptr(), vector));
                }
            }
            if let Some((addend, stride)) = addend.as_mut().filter(|_| !WORDS) {
                for row in 0..R {
                    for vector in 0..V {
                        sums[row][vector] = simd.plus(sums[row][vector], load_columns(*addend, vector));
                    }
                    *addend = addend.wrapping_offset(*stride);
                }
            }
            if let Some((low, high)) = self.clamp.filter(|_| !WORDS) {
                for sum in sums.as_flattened_mut() {
                    *sum = simd.within(*sum, low, high);
                }
            }
            for row in 0..R {
                // SAFETY: as for `load_columns`; cells may be written.
                unsafe {
                    for vector in 0..V - 1 {
                        simd.write(sums[row][vector], out.add(vector * lanes));
                    }
                    simd.write_some(sums[row][V - 1], out.add(last), columns - last);
                }
                out = out.wrapping_offset(self.out.grid.row_stride);
            }
        }
    }
}

impl Strip<'_> {
    /// A row of `bias + left * right`, in which no product overflows by itself. Without FMA one can, although its sum
    /// fits, as it does on every other instruction set.
    #[cold]
    fn fused_sums(&self, row: usize) -> [f32; MAX_PANEL_WIDTH] {
        let mut sums = [0.0; MAX_PANEL_WIDTH];
        let used = &mut sums[..self.out.grid.columns];
        used.iter_mut().zip(self.bias.unwrap_or_default()).for_each(|(sum, bias)| *sum = bias.get());
        for index in 0..self.left.depth() {
            let left = f64::from(self.left.get(row, index));
            for (sum, right) in used.iter_mut().zip(&self.right[index * self.right_stride..]) {
                *sum = (f64::from(*sum) + left * f64::from(right.get())) as f32;
            }
        }
        sums
    }
}

impl Matrix<'_> {
    /// The address of the first element, once every element is known to be in bounds.
    #[inline(always)]
    fn first_cell(self) -> *mut f32 {
        let Grid { rows, columns, row_stride, column_stride } = self.grid;
        if rows > 0 && columns > 0 {
            let reach = |count: usize, stride: isize| (count - 1).checked_mul(usize::try_from(stride).ok()?);
            let last =
                || self.offset.checked_add(reach(rows, row_stride)?)?.checked_add(reach(columns, column_stride)?);
            assert!(last().is_some_and(|last| last < self.cells.len()));
        }
        self.cells.as_ptr().wrapping_add(self.offset).cast::<f32>().cast_mut()
    }
}

/// Asks for the cache line at `address` to be brought to the second level. Any address is allowed.
#[inline(always)]
#[allow(unused_variables)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the instruction is a hint that changes no state and never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}
