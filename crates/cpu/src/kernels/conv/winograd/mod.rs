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

use super::im2col::Im2col;
use crate::cells::{self, ByteCells, Floats, load, store};
use crate::elementwise::activate;
use crate::gemm::{Blocking, FloatMicrokernel, Gemm, GemmOutput, Microkernel, Task};
use crate::simd::lanes::{clamp, load_some, splat, store_some};
use crate::simd::{MAX_LANES, MAX_PANEL_WIDTH, vectorized};
use crate::view::Grid;

/// The channels in a slice of transformed weights.
const SLICE_K: usize = 64;

/// One task of a convolution.
pub struct Winograd<'a> {
    tiling: &'a Tiling,
    im2col: &'a Im2col,
    gemm: &'a Gemm<'a>,
    task: &'a Task,
    /// The transformed inputs: for each point, a row for each tile.
    inputs: Floats<'a>,
    sums: Floats<'a>,
    weights: Floats<'a>,
    zeros: Floats<'a>,
}

/// The transformed weights that are made at one time.
struct WeightSlice {
    /// The line of points.
    y: usize,
    /// The part of a long filter.
    part: usize,
    channels: Range<usize>,
    /// The columns of the panel that are in use, as a whole number of vectors.
    used: usize,
}

/// The distance between the matrices of neighbouring points. The gap keeps them out of each other's cache sets.
fn point_stride(rows: usize, columns: usize) -> usize {
    (rows * columns).next_multiple_of(2 * MAX_LANES) + MAX_LANES
}

impl<'a> Winograd<'a> {
    fn parts(tiling: &Tiling, blocking: &Blocking) -> [usize; 4] {
        let (tiles, width) = (blocking.max_rows(), blocking.width);
        let [inputs, sums] = [tiling.k, width].map(|columns| tiling.points() * point_stride(tiles, columns));
        let weights = tiling.across.points * point_stride(SLICE_K, width);
        [inputs, sums, weights, tiling.k.max(width)].map(|floats| floats.next_multiple_of(16) * size_of::<f32>())
    }

    pub fn scratch_bytes(tiling: &Tiling, blocking: &Blocking) -> usize {
        Self::parts(tiling, blocking).iter().sum()
    }

    pub fn new(
        tiling: &'a Tiling,
        im2col: &'a Im2col,
        gemm: &'a Gemm<'a>,
        task: &'a Task,
        scratch: ByteCells<'a>,
    ) -> Self {
        let [inputs, sums, weights, zeros] = scratch.split(Self::parts(tiling, gemm.blocking)).map(ByteCells::of);
        Self { tiling, im2col, gemm, task, inputs, sums, weights, zeros }
    }

    pub fn run(&self, input: Floats<'_>) {
        let (isa, is_square) = (self.gemm.isa, self.tiling.down.points > 1);
        cells::fill(self.zeros, 0.0);
        match (self.task.same_rows, is_square) {
            (true, _) => {}
            (false, true) => vectorized!(isa, |simd| self.transform_inputs::<_, 6, 6>(simd, input)),
            (false, false) => vectorized!(isa, |simd| self.transform_inputs::<_, 1, 8>(simd, input)),
        }
        let mut bias_buffer = [0.0; MAX_PANEL_WIDTH];
        for panel in self.task.panels.clone() {
            self.multiply(panel);
            let output = self.gemm.panel_output(0..self.gemm.output.out.grid.rows, panel, &mut bias_buffer);
            match (is_square, self.tiling.across.taps) {
                (true, _) => vectorized!(isa, |simd| self.transform_outputs::<_, 6, 6, 3>(simd, output)),
                (false, 3) => vectorized!(isa, |simd| self.transform_outputs::<_, 1, 8, 3>(simd, output)),
                (false, 4) => vectorized!(isa, |simd| self.transform_outputs::<_, 1, 8, 4>(simd, output)),
                (false, _) => vectorized!(isa, |simd| self.transform_outputs::<_, 1, 8, MAX_TAPS>(simd, output)),
            }
        }
    }

    #[inline(always)]
    fn transform_inputs<S: Simd, const H: usize, const W: usize>(&self, simd: S, input: Floats<'_>) {
        let (Tiling { down, across, k, .. }, channels) = (self.tiling, self.im2col.channels);
        let (lanes, stride) = (S::f32s::LEN, point_stride(self.task.rows.len(), *k));
        for (tile, [image, line, column]) in self.tiling.corners(self.task.rows.clone()).enumerate() {
            let first = self.im2col.geometry.image_start(image) + self.task.gemm * channels;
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
                    let to = &self.inputs[tile * k + part * channels + channel..];
                    for x in 0..W {
                        cells::store_every::<S, H>(Points::of_data::<S>(lines[x]), &to[x * stride..], W * stride);
                    }
                }
            }
        }
    }

    /// Sets the sums of every point for one panel.
    fn multiply(&self, panel: usize) {
        let (Tiling { down, across, k, .. }, channels) = (self.tiling, self.im2col.channels);
        let (Gemm { isa, blocking, .. }, tiles) = (*self.gemm, self.task.rows.len());
        let (filters, width) = (self.gemm.rhs_block(panel, 0..blocking.k), blocking.width);
        let used = blocking.panel_columns(panel).len().next_multiple_of(isa.tile_lanes());
        let slices = channels.div_ceil(SLICE_K);
        let upcoming = self.gemm.stored(panel + 1, 0..blocking.k);
        let mut upcoming =
            upcoming.chunks(upcoming.len().div_ceil(self.tiling.points() * across.parts() * slices).max(1));
        for (part, slice) in (0..across.parts()).flat_map(|part| (0..slices).map(move |slice| (part, slice))) {
            for y in 0..down.points {
                let slice_channels = crate::threads::even_part(channels, slice, slices);
                let at = WeightSlice { y, part, channels: slice_channels.clone(), used };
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
                    let first = point * point_stride(tiles, *k) + part * channels + slice_channels.start;
                    let lhs = Grid::rows(tiles, slice_channels.len(), *k).over(self.inputs, first);
                    let out = Grid::rows(tiles, used, width).over(self.sums, point * point_stride(tiles, width));
                    let microkernel = FloatMicrokernel {
                        addend: (part + slice > 0).then_some(out),
                        upcoming: upcoming.next().unwrap_or_default(),
                        ..FloatMicrokernel::new(lhs, &self.weights[x * point_stride(SLICE_K, width)..], used, out)
                    };
                    microkernel.run(isa);
                }
            }
        }
    }

    /// Transforms one slice of the weights. Each point draws on `LINES` lines of the filter.
    #[inline(always)]
    fn transform_weights<S: Simd, const LINES: usize, const W: usize, const TAPS: usize>(
        &self,
        simd: S,
        filters: Floats<'_>,
        WeightSlice { y, part, channels, used }: WeightSlice,
    ) {
        let (width, size) = (self.gemm.blocking.width, self.tiling.across.axis.window.size);
        let (tap_stride, stride) = (self.im2col.channels * width, point_stride(SLICE_K, width));
        // The first and the last line of a square's points each take only one line of its filter.
        let first_line = if LINES == 1 { y.min(2) } else { 0 };
        let factors: [f32; LINES] = std::array::from_fn(|line| Points::<6>::weight(y, first_line + line, TAPS));
        for (row, channel) in channels.enumerate() {
            for lane in (0..used / S::f32s::LEN).map(|vector| vector * S::f32s::LEN) {
                let (from, mut taps) = (&filters[channel * width + lane..], [splat(simd, 0.0); TAPS]);
                if W == 6 {
                    for line in 0..LINES {
                        let from = &from[(first_line + line) * TAPS * tap_stride..];
                        let line_taps = cells::load_every::<S, TAPS>(simd, from, tap_stride);
                        for tap in 0..TAPS {
                            taps[tap] = line_taps[tap].mul_add(factors[line], taps[tap]);
                        }
                    }
                }
                for tap in (0..TAPS).filter(|tap| W != 6 && part * TAPS + tap < size) {
                    taps[tap] = load(simd, &from[(part * TAPS + tap) * tap_stride..]);
                }
                cells::store_every::<S, W>(
                    Points::of_weights::<S, TAPS>(taps),
                    &self.weights[row * used + lane..],
                    stride,
                );
            }
        }
    }

    /// Turns the sums of one panel into outputs, and applies the epilogue.
    #[inline(always)]
    fn transform_outputs<S: Simd, const H: usize, const W: usize, const TAPS: usize>(
        &self,
        simd: S,
        output: GemmOutput<'_>,
    ) {
        let (Tiling { down, across, .. }, GemmOutput { bias, residual, out, .. }) = (self.tiling, output);
        let (width, columns, lanes) = (self.gemm.blocking.width, out.grid.columns, S::f32s::LEN);
        let (stride, bias) = (point_stride(self.task.rows.len(), width), bias.unwrap_or(self.zeros));
        let (height, length) = (if H > 1 { H + 1 - TAPS } else { 1 }, W + 1 - TAPS);
        let (line_step, step) = (down.axis.window.dilation * across.axis.output_size, across.axis.window.dilation);
        let (low, high, function) = match output.activation {
            Some(Activation::Clamp(low, high)) => (low, high, None),
            other => (f32::NEG_INFINITY, f32::INFINITY, other),
        };
        for (tile, [image, line, column]) in self.tiling.corners(self.task.rows.clone()).enumerate() {
            let corner = (image * down.axis.output_size + line) * across.axis.output_size + column;
            let (output_lines, output_columns) = (down.outputs_from(line), across.outputs_from(column));
            for lane in (0..columns.div_ceil(lanes)).map(|vector| vector * lanes) {
                let (from, bias) = (&self.sums[tile * width + lane..], load_some(simd, &bias[lane..], 0.0));
                let mut lines = [[splat(simd, 0.0); W]; MAX_OUTPUTS];
                for x in 0..W {
                    let outputs = Points::to_outputs(
                        simd,
                        cells::load_every::<S, H>(simd, &from[x * stride..], W * stride),
                        height,
                    );
                    for y in 0..height {
                        lines[y][x] = outputs[y];
                    }
                }
                for y in 0..height.min(output_lines) {
                    let outputs = Points::to_outputs(simd, lines[y], length);
                    for x in (0..length).filter(|&x| x < output_columns) {
                        let (pixel, mut sum) = (corner + y * line_step + x * step, outputs[x] + bias);
                        if let Some(residual) = residual {
                            // What lies past the panel may be another task's output.
                            sum += load_some(
                                simd,
                                &residual.cells[residual.position(pixel, 0) + lane..][..columns - lane],
                                0.0,
                            );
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
            for y in (0..output_lines).filter(|_| function.is_some()) {
                let grid = Grid { rows: output_columns, row_stride: out.grid.row_stride * step as isize, ..out.grid };
                activate(self.gemm.isa, function, grid.over(out.cells, out.position(corner + y * line_step, 0)));
            }
        }
    }
}
