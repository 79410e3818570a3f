//! Convolution by Winograd's method, in a half to a quarter of the multiplications.
//!
//! Transformed weights are up to four times as large, so they are not kept: a task makes them from the ordinary panels,
//! a cache-sized slice at a time, and shares that cost between its tiles.

#![allow(clippy::needless_range_loop)]

mod points;
mod tiling;

use std::ops::Range;

use fearless_simd::prelude::*;
use points::{MAX_OUTPUTS, MAX_TAPS, Points};
use tenstow_core::primitive::Activation;
pub use tiling::Tiling;

use super::patches::Patches;
use crate::gemm::{Blocking, Finish, Product, Strip, Task};
use crate::matrix::Grid;
use crate::shared::{self, Floats, Storage, load, store};
use crate::simd::elementwise::activate;
use crate::simd::lanes::{clamp, load_some, splat, store_some};
use crate::simd::{MAX_LANES, vectorized};

/// The depth of a slice of transformed weights.
const SLICE_DEPTH: usize = 64;

/// One task of a convolution.
pub struct Winograd<'a> {
    tiling: &'a Tiling,
    patches: &'a Patches,
    product: &'a Product<'a>,
    task: &'a Task,
    /// For each point, a row for each tile.
    inputs: Floats<'a>,
    sums: Floats<'a>,
    weights: Floats<'a>,
    zeros: Floats<'a>,
}

/// The distance between the matrices of neighbouring points. The gap keeps them out of each other's cache sets.
fn point_stride(rows: usize, columns: usize) -> usize {
    (rows * columns).next_multiple_of(2 * MAX_LANES) + MAX_LANES
}

impl<'a> Winograd<'a> {
    fn parts(tiling: &Tiling, blocking: &Blocking) -> [usize; 4] {
        let (tiles, width) = (blocking.most_rows(), blocking.width);
        let [inputs, sums] = [tiling.depth, width].map(|columns| tiling.points() * point_stride(tiles, columns));
        let weights = tiling.across.points * point_stride(SLICE_DEPTH, width);
        [inputs, sums, weights, tiling.depth.max(width)].map(|floats| floats.next_multiple_of(16) * size_of::<f32>())
    }

    pub fn scratch_bytes(tiling: &Tiling, blocking: &Blocking) -> usize {
        Self::parts(tiling, blocking).iter().sum()
    }

    pub fn new(
        tiling: &'a Tiling,
        patches: &'a Patches,
        product: &'a Product<'a>,
        task: &'a Task,
        scratch: Storage<'a>,
    ) -> Self {
        let [inputs, sums, weights, zeros] = scratch.split(Self::parts(tiling, product.blocking)).map(Storage::of);
        Self { tiling, patches, product, task, inputs, sums, weights, zeros }
    }

    pub fn run(&self, input: Floats<'_>) {
        let (isa, is_square) = (self.product.isa, self.tiling.down.points > 1);
        shared::fill(self.zeros, 0.0);
        match (self.task.same_rows, is_square) {
            (true, _) => {}
            (false, true) => vectorized!(isa, |simd| self.transform_inputs::<_, 6, 6>(simd, input)),
            (false, false) => vectorized!(isa, |simd| self.transform_inputs::<_, 1, 8>(simd, input)),
        }
        for panel in self.task.panels.clone() {
            self.multiply(panel);
            let finish = self.product.finish;
            let finish = finish.block(0..finish.out.grid.rows, self.product.blocking.panel_columns(panel));
            match (is_square, self.tiling.across.taps) {
                (true, _) => vectorized!(isa, |simd| self.finish::<_, 6, 6, 3>(simd, finish)),
                (false, 3) => vectorized!(isa, |simd| self.finish::<_, 1, 8, 3>(simd, finish)),
                (false, 4) => vectorized!(isa, |simd| self.finish::<_, 1, 8, 4>(simd, finish)),
                (false, _) => vectorized!(isa, |simd| self.finish::<_, 1, 8, MAX_TAPS>(simd, finish)),
            }
        }
    }

    #[inline(always)]
    fn transform_inputs<S: Simd, const H: usize, const W: usize>(&self, simd: S, input: Floats<'_>) {
        let (Tiling { down, across, depth, .. }, channels) = (self.tiling, self.patches.channels);
        let (lanes, stride) = (S::f32s::LEN, point_stride(self.task.rows.len(), *depth));
        for (tile, [image, line, column]) in self.tiling.corners(self.task.rows.clone()).enumerate() {
            let first = self.patches.geometry.image_start(image) + self.task.product * channels;
            for part in 0..across.parts() {
                let mut pixels = [[&self.zeros[..channels]; W]; H];
                for y in 0..H {
                    let Some(line) = down.input(line, y) else { continue };
                    for x in 0..W {
                        if let Some(column) = across.input(column, part * across.taps + x) {
                            pixels[y][x] = &input[first + line + column..][..channels];
                        }
                    }
                }
                for vector in 0..channels.div_ceil(lanes) {
                    // The last vector overlaps the one before it.
                    let channel = (vector * lanes).min(channels - lanes);
                    let mut lines = [[splat(simd, 0.0); H]; W];
                    for y in 0..H {
                        let mut data = [splat(simd, 0.0); W];
                        for x in 0..W {
                            data[x] = load(simd, &pixels[y][x][..channels][channel..]);
                        }
                        let data = Points::of_data::<S>(data);
                        for x in 0..W {
                            lines[x][y] = data[x];
                        }
                    }
                    let to = &self.inputs[tile * depth + part * channels + channel..];
                    for x in 0..W {
                        shared::store_every::<S, H>(Points::of_data::<S>(lines[x]), &to[x * stride..], W * stride);
                    }
                }
            }
        }
    }

    /// Sets the sums of every point for one panel.
    fn multiply(&self, panel: usize) {
        let (Tiling { down, across, depth, .. }, channels) = (self.tiling, self.patches.channels);
        let (Product { isa, blocking, .. }, tiles) = (*self.product, self.task.rows.len());
        let (filters, width) = (self.product.right_block(panel, 0..blocking.depth), blocking.width);
        let used = blocking.panel_columns(panel).len().next_multiple_of(isa.tile_lanes());
        let slices = channels.div_ceil(SLICE_DEPTH);
        let upcoming = self.product.stored(panel + 1, 0..blocking.depth);
        let mut upcoming =
            upcoming.chunks(upcoming.len().div_ceil(self.tiling.points() * across.parts() * slices).max(1));
        for (part, slice) in (0..across.parts()).flat_map(|part| (0..slices).map(move |slice| (part, slice))) {
            for y in 0..down.points {
                let own = crate::threads::even_part(channels, slice, slices);
                let at = (y, part, own.clone(), used);
                match (down.points, across.taps) {
                    (6, _) if y % 5 == 0 => {
                        vectorized!(isa, |simd| self.transform_weights::<_, 1, 6, 3>(simd, filters, at))
                    }
                    (6, _) => vectorized!(isa, |simd| self.transform_weights::<_, 3, 6, 3>(simd, filters, at)),
                    (_, 3) => vectorized!(isa, |simd| self.transform_weights::<_, 1, 8, 3>(simd, filters, at)),
                    (_, 4) => vectorized!(isa, |simd| self.transform_weights::<_, 1, 8, 4>(simd, filters, at)),
                    _ => vectorized!(isa, |simd| self.transform_weights::<_, 1, 8, MAX_TAPS>(simd, filters, at)),
                }
                for x in 0..across.points {
                    let point = y * across.points + x;
                    let first = point * point_stride(tiles, *depth) + part * channels + own.start;
                    let left = Grid::rows(tiles, own.len(), *depth).over(self.inputs, first);
                    let out = Grid::rows(tiles, used, width).over(self.sums, point * point_stride(tiles, width));
                    let strip = Strip {
                        addend: (part + slice > 0).then_some(out),
                        upcoming: upcoming.next().unwrap_or_default(),
                        ..Strip::new(left, &self.weights[x * point_stride(SLICE_DEPTH, width)..], used, out)
                    };
                    strip.run(isa);
                }
            }
        }
    }

    /// Makes the weights of the points in line `y`, for some channels of one part of the filters and `used` columns.
    /// Each draws on `LINES` lines of the filter.
    #[inline(always)]
    fn transform_weights<S: Simd, const LINES: usize, const W: usize, const TAPS: usize>(
        &self,
        simd: S,
        filters: Floats<'_>,
        (y, part, channels, used): (usize, usize, Range<usize>, usize),
    ) {
        let (width, size) = (self.product.blocking.width, self.tiling.across.axis.window.size);
        let (tap_stride, stride) = (self.patches.channels * width, point_stride(SLICE_DEPTH, width));
        // The first and the last line of a square's points each take only one line of its filter.
        let first_line = if LINES == 1 { y.min(2) } else { 0 };
        let factors: [f32; LINES] = std::array::from_fn(|line| Points::<6>::weight(y, first_line + line, TAPS));
        for (row, channel) in channels.enumerate() {
            for lane in (0..used / S::f32s::LEN).map(|vector| vector * S::f32s::LEN) {
                let (from, mut taps) = (&filters[channel * width + lane..], [splat(simd, 0.0); TAPS]);
                if W == 6 {
                    for line in 0..LINES {
                        let from = &from[(first_line + line) * TAPS * tap_stride..];
                        let own = shared::load_every::<S, TAPS>(simd, from, tap_stride);
                        for tap in 0..TAPS {
                            taps[tap] = own[tap].mul_add(factors[line], taps[tap]);
                        }
                    }
                }
                for tap in (0..TAPS).filter(|tap| W != 6 && part * TAPS + tap < size) {
                    taps[tap] = load(simd, &from[(part * TAPS + tap) * tap_stride..]);
                }
                shared::store_every::<S, W>(
                    Points::of_weights::<S, TAPS>(taps),
                    &self.weights[row * used + lane..],
                    stride,
                );
            }
        }
    }

    /// Turns the sums of one panel into outputs.
    #[inline(always)]
    fn finish<S: Simd, const H: usize, const W: usize, const TAPS: usize>(&self, simd: S, finish: Finish<'_>) {
        let (Tiling { down, across, .. }, Finish { bias, residual, out, .. }) = (self.tiling, finish);
        let (width, columns, lanes) = (self.product.blocking.width, out.grid.columns, S::f32s::LEN);
        let (stride, bias) = (point_stride(self.task.rows.len(), width), bias.unwrap_or(self.zeros));
        let (height, length) = (if H > 1 { H + 1 - TAPS } else { 1 }, W + 1 - TAPS);
        let (line_step, step) = (down.axis.window.dilation * across.axis.output_size, across.axis.window.dilation);
        let (low, high, function) = match finish.activation {
            Some(Activation::Clamp(low, high)) => (low, high, None),
            other => (f32::NEG_INFINITY, f32::INFINITY, other),
        };
        for (tile, [image, line, column]) in self.tiling.corners(self.task.rows.clone()).enumerate() {
            let corner = (image * down.axis.output_size + line) * across.axis.output_size + column;
            let exist = [down.outputs_from(line), across.outputs_from(column)];
            for lane in (0..columns.div_ceil(lanes)).map(|vector| vector * lanes) {
                let (from, bias) = (&self.sums[tile * width + lane..], load_some(simd, &bias[lane..], 0.0));
                let mut lines = [[splat(simd, 0.0); W]; MAX_OUTPUTS];
                for x in 0..W {
                    let outputs = Points::to_outputs(
                        simd,
                        shared::load_every::<S, H>(simd, &from[x * stride..], W * stride),
                        height,
                    );
                    for y in 0..height {
                        lines[y][x] = outputs[y];
                    }
                }
                for y in 0..height.min(exist[0]) {
                    let outputs = Points::to_outputs(simd, lines[y], length);
                    for x in (0..length).filter(|&x| x < exist[1]) {
                        let (pixel, mut sum) = (corner + y * line_step + x * step, outputs[x] + bias);
                        if let Some(residual) = residual {
                            sum += load_some(simd, &residual.cells[residual.position(pixel, 0) + lane..], 0.0);
                        }
                        let (sum, to) = (clamp(simd, sum, low, high), &out.cells[out.position(pixel, 0) + lane..]);
                        if lane + lanes <= columns {
                            store::<S>(sum, to)
                        } else {
                            store_some::<S>(sum, &to[..columns - lane])
                        }
                    }
                }
            }
            for y in (0..exist[0]).filter(|_| function.is_some()) {
                let grid = Grid { rows: exist[1], row_stride: out.grid.row_stride * step as isize, ..out.grid };
                activate(self.product.isa, function, grid.over(out.cells, out.position(corner + y * line_step, 0)));
            }
        }
    }
}
