//! Strided views of any rank as sequences of small matrices.

use std::ops::Range;

use smallvec::SmallVec;
use tenstow_core::Layout;

use super::{Grid, Matrices, Placement, Walk};
use crate::cells::ByteCells;
use crate::simd::Isa;

/// Views of one shape, cut into tiles that can be processed in any order.
pub struct Tiles {
    views: SmallVec<[Matrices; 3]>,
    /// The shape of a full tile.
    rows: usize,
    columns: usize,
    /// The number of tiles along each side of one matrix.
    down: usize,
    across: usize,
}

/// One tile of each view of a [`Tiles`].
pub struct Tile<'a> {
    views: &'a [Matrices],
    outer: usize,
    row: usize,
    column: usize,
    pub rows: usize,
    pub columns: usize,
}

impl Tiles {
    /// Tiles of up to `elements` elements, in the memory order of the first view. Where another view runs along another
    /// axis, they span both. The views must not be empty.
    pub fn new(views: &mut [Layout], elements: usize) -> Self {
        Layout::sort_axes(views);
        Layout::merge_axes(views, 2);
        let last = views[0].rank() - 1;
        let mut strided = views[1..].iter().filter(|view| view.strides[last].abs() > 1);
        let Some(adjacent) = strided.find_map(|view| view.strides[..last].iter().position(|stride| stride.abs() == 1))
        else {
            return Self::cut(views, elements, elements);
        };
        // Tiles of very few columns, as in a pixel shuffle, would be mostly overhead, so a longer axis makes them instead.
        let shape = &views[0].shape;
        let is_narrow = shape[last] < 8 && adjacent + 1 < last && shape[adjacent] * shape[last] < 256;
        let across = if is_narrow && shape[last - 1] >= 8 { last - 1 } else { last };
        let order = (0..=last).filter(|&axis| axis != adjacent && axis != across).chain([adjacent, across]);
        let widest = (elements / views[0].shape[adjacent]).max(64).min(elements);
        views.iter_mut().for_each(|view| *view = view.select_axes(order.clone()));
        Self::cut(views, elements, widest)
    }

    /// Tiles for copying `from` to `to`, whose elements have `size` bytes.
    pub fn for_copy(to: Layout, from: Layout, size: usize) -> Self {
        // A transposition beyond the second-level cache needs long runs on both sides, for the processor to prefetch.
        let bytes = if to.len() * size > 1 << 20 { 64 << 10 } else { 16 << 10 };
        Self::new(&mut [to, from], bytes / size)
    }

    fn cut(views: &[Layout], elements: usize, widest: usize) -> Self {
        // Tiny matrices, as in a pixel shuffle, would be mostly overhead, so a longer axis makes the rows instead.
        let (shape, row_axis) = (&views[0].shape, views[0].rank() - 2);
        let is_tiny = shape[row_axis] < 8 && shape[row_axis] * shape[row_axis + 1] < 256;
        let long = shape[..row_axis].iter().rposition(|&size| is_tiny && size >= 8).unwrap_or(row_axis);
        let order = (0..=row_axis).filter(|&axis| axis != long).chain([long, row_axis + 1]);
        let views: SmallVec<[Matrices; 3]> =
            views.iter().map(|view| Matrices::new(&view.select_axes(order.clone()))).collect();
        let whole = views[0].grid;
        let columns = whole.columns.min(widest);
        let rows = (elements / columns).clamp(1, whole.rows);
        Self { views, rows, columns, down: whole.rows.div_ceil(rows), across: whole.columns.div_ceil(columns) }
    }

    pub fn count(&self) -> usize {
        self.views[0].count() * self.down * self.across
    }

    /// The number of elements in a full tile.
    pub fn elements(&self) -> usize {
        self.rows * self.columns
    }

    #[inline]
    pub fn get(&self, index: usize) -> Tile<'_> {
        let (band, column) = (index / self.across, index % self.across * self.columns);
        let (outer, row) = (band / self.down, band % self.down * self.rows);
        let whole = self.views[0].grid;
        let (rows, columns) = (self.rows.min(whole.rows - row), self.columns.min(whole.columns - column));
        Tile { views: &self.views, outer, row, column, rows, columns }
    }

    /// Copies some tiles of a [`Tiles::for_copy`], with elements of `size` bytes.
    pub fn copy(&self, isa: Isa, tiles: Range<usize>, size: usize, to: ByteCells<'_>, from: ByteCells<'_>) {
        let copy = |tile: Tile<'_>, starts: &mut dyn Iterator<Item = [usize; 2]>| {
            tile.of(1).within(from).copy_batch(isa, size, tile.of(0).within(to), starts)
        };
        // Small matrices are all alike, and too quickly copied to be found one by one.
        if self.down * self.across == 1 {
            return copy(self.get(0), &mut Walk::new([0, 1].map(|view| &self.views[view].starts), tiles));
        }
        for tile in tiles.map(|index| self.get(index)) {
            let starts = [0, 1].map(|view| tile.of(view).offset);
            copy(tile, &mut std::iter::once(starts));
        }
    }
}

impl Tile<'_> {
    /// Where the tile lies in one view.
    #[inline]
    pub fn of(&self, view: usize) -> Placement {
        let Matrices { starts, grid } = &self.views[view];
        let within = self.row as isize * grid.row_stride + self.column as isize * grid.column_stride;
        Placement {
            grid: Grid { rows: self.rows, columns: self.columns, ..*grid },
            offset: starts.position(self.outer).wrapping_add_signed(within),
        }
    }
}
