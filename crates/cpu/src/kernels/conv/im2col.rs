//! The im2col matrix of a convolution: the LHS of its GEMM, with one row of taps for each output pixel.

use std::cell::Cell;

use bytemuck::Pod;
use tenstow_core::primitive::Window;
use tenstow_core::{Launch, Result};

use super::geometry::{Geometry, Run};
use crate::cells::{self, ByteCells};
use crate::kernels::operands::pixel_rows;
use crate::simd::{Isa, inlined, vectorized};
use crate::view::{Grid, Matrix, Placement, copy_runs};

/// The first element of a block of the im2col matrix.
#[derive(Clone, Copy)]
pub struct Origin {
    /// The row, which is an output pixel counted across the whole batch.
    pub pixel: usize,
    /// The position along K.
    pub element: usize,
}

/// The im2col matrix of each group. It is never made whole: tasks gather blocks of it, or read it in place.
pub struct Im2col {
    pub geometry: Geometry,
    pub groups: usize,
    /// The input channels of one group.
    pub channels: usize,
    /// Where the matrix lies in the input, if each row is contiguous there and the rows are evenly spaced.
    in_place: Option<Placement>,
}

impl Im2col {
    pub fn new(window: &Window, launch: Launch<'_>) -> Result<Self> {
        let (geometry, weights) = (Geometry::new(window, launch)?, &launch.inputs[1].layout);
        let is_pointwise = geometry.axes.iter().all(|axis| axis.is_pointwise());
        let in_place = is_pointwise.then(|| pixel_rows(&launch.inputs[0].layout).ok()).flatten();
        Ok(Self { geometry, groups: weights.shape[0], channels: weights.shape[weights.rank() - 2], in_place })
    }

    pub fn k(&self) -> usize {
        self.geometry.taps() * self.channels
    }

    /// Whether the rows do not already form a matrix.
    pub fn are_scattered(&self) -> bool {
        self.in_place.is_none()
    }

    /// All the rows of one group, unless they are scattered.
    pub fn in_place<'a, T: Copy>(&self, input: &'a [Cell<T>], group: usize) -> Option<Matrix<'a, T>> {
        let Placement { grid, offset } = self.in_place?;
        Some(Grid { columns: self.channels, ..grid }.over(input, offset + group * self.channels))
    }

    /// Whether neighbouring taps are neighbours in memory, and so can go together. That matters with few channels.
    pub fn taps_adjoin(&self) -> bool {
        self.geometry.across().tap_stride() == self.channels
    }

    /// The tap and the channel of an element of a row.
    #[inline]
    pub fn locate(&self, element: usize) -> ([usize; 3], usize) {
        (self.geometry.tap(element / self.channels), element % self.channels)
    }

    /// Fills `to` with the block of one group's matrix that starts at `first`. Taps outside the input get `padding`.
    pub fn gather<T: Pod>(
        &self,
        isa: Isa,
        input: &[Cell<T>],
        padding: T,
        group: usize,
        first: Origin,
        to: Matrix<'_, T>,
    ) {
        vectorized!(isa, |_simd| self.gather_by(input, padding, group, first, to, copy_rows));
    }

    /// [Gathers](Im2col::gather) with `copy`, which moves the same segment of some rows and may convert it.
    #[inline(always)]
    pub fn gather_by<T: Copy, U: Copy>(
        &self,
        input: &[Cell<T>],
        padding: U,
        group: usize,
        first: Origin,
        to: Matrix<'_, U>,
        copy: impl Fn(Matrix<'_, T>, Matrix<'_, U>) + Copy,
    ) {
        if to.grid.columns == 0 {
            return;
        }
        let (input, start) = (self.of_group(input, group), self.locate(first.element));
        for run in self.geometry.runs(first.pixel..first.pixel + to.grid.rows) {
            let rows = run.pixels.start - first.pixel..run.pixels.end - first.pixel;
            self.gather_run(input, padding, &run, start, to.block(rows, 0..to.grid.columns), copy);
        }
    }

    /// The input from a group's first channel on. It is as long for every group, so positions in it serve them all.
    pub fn of_group<'a, T>(&self, input: &'a [Cell<T>], group: usize) -> &'a [Cell<T>] {
        input
            .get(group * self.channels..input.len().saturating_sub((self.groups - 1 - group) * self.channels))
            .unwrap_or_default()
    }

    /// Fills `to` with the rows of a run, from the given tap and channel on.
    #[inline(always)]
    pub fn gather_run<T: Copy, U: Copy>(
        &self,
        input: &[Cell<T>],
        padding: U,
        run: &Run,
        (mut tap, mut within): ([usize; 3], usize),
        to: Matrix<'_, U>,
        copy: impl Fn(Matrix<'_, T>, Matrix<'_, U>),
    ) {
        let (Self { geometry, channels, .. }, mut done) = (self, 0);
        while done < to.grid.columns {
            let inside = run.holds(tap);
            let taps = if inside && self.taps_adjoin() { run.taps[2].end - tap[2] } else { 1 };
            let length = (to.grid.columns - done).min(taps * channels - within);
            let segment = to.block(0..to.grid.rows, done..done + length);
            let position = run.start.wrapping_add(geometry.tap_offset(tap) + within);
            if inside {
                copy(Grid::rows(to.grid.rows, length, geometry.pixel_step()).over(input, position), segment);
            } else {
                (0..to.grid.rows).for_each(inlined!(|row| cells::fill(segment.row(row), padding)));
            }
            (tap, within, done) = (geometry.tap_after(tap, taps), 0, done + length);
        }
    }
}

/// Copies short rows whose columns are adjacent.
#[inline(always)]
pub fn copy_rows<T: Pod>(from: Matrix<'_, T>, to: Matrix<'_, T>) {
    let (Grid { rows, columns, .. }, size) = (to.grid, size_of::<T>());
    if columns * size <= 64 {
        let starts = (0..rows).map(|row| [to.position(row, 0) * size, from.position(row, 0) * size]);
        return copy_runs(ByteCells::of_cells(to.cells), ByteCells::of_cells(from.cells), columns * size, starts);
    }
    for row in 0..rows {
        cells::copy_short(from.row(row), to.row(row));
    }
}
