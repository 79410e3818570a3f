//! Interleaves the rows of a panel, so that neighbours along K share a word of 32 bits.

use std::cell::Cell;

use bytemuck::Pod;

use crate::cells::{self, ByteCells, as_cells};
use crate::simd::{Isa, MAX_PANEL_WIDTH, vectorized};

/// Interleaves rows of `width` elements of `size` bytes in place. There are enough of them to fill whole words.
pub fn interleave(isa: Isa, size: usize, width: usize, rows: ByteCells<'_>) {
    match size {
        1 => vectorized!(isa, |_simd| interleave_as::<u8, 4>(width, rows)),
        _ => vectorized!(isa, |_simd| interleave_as::<u16, 2>(width, rows)),
    }
}

#[inline(always)]
fn interleave_as<T: Pod + Into<u32>, const PER_WORD: usize>(width: usize, all: ByteCells<'_>) {
    let mut words = [0u32; MAX_PANEL_WIDTH];
    let words = &mut words[..width];
    let groups = all.of::<T>().chunks_exact(PER_WORD * width).zip(all.of::<u32>().chunks_exact(width));
    for (group, to) in groups {
        let rows: [&[Cell<T>]; PER_WORD] = std::array::from_fn(|row| &group[row * width..][..width]);
        for column in 0..width {
            words[column] =
                (0..PER_WORD).fold(0, |word, row| word | rows[row][column].get().into() << (32 / PER_WORD * row));
        }
        cells::copy(as_cells(words), to);
    }
}
