//! Depthwise convolution and pooling, whose windows keep channels apart, on floats or on quantised bytes.
//!
//! Vectors run along the channels, and a tile is some pixels of one line. For the common windows it holds several taps'
//! weights in registers, and reads each input once for all the pixels that it serves. Padding is never read.

#![allow(clippy::needless_range_loop)]

use std::cell::Cell;
use std::ops::Range;

use fearless_simd::prelude::*;
use tenstow_core::primitive::{Activation, Pooling, Requantization, Window, WindowAxis};
use tenstow_core::{Launch, Result};

use super::channels::{Channel, Coding};
use super::geometry::{Axis, Geometry, Line};
use crate::cells::{Floats, Slices, Spacing, load_every};
use crate::context::{Context, Cpu, CpuKernel};
use crate::elementwise::activate;
use crate::elementwise::subnormals::{self, MIN_BIAS, MIN_WEIGHT, flush_vector};
use crate::kernels::operands::Outputs;
use crate::simd::lanes::{load_some, splat};
use crate::simd::{Native, inlined, prefetch, vectorized};
use crate::view::Matrix;

/// The pixels of a tile.
const PIXELS: usize = 8;
/// The number of results that stay in the first-level cache until they are activated.
const HOT_FLOATS: usize = 2048;
/// The floats of input for each thread, above which they come from beyond the second-level cache.
const CACHED_FLOATS: usize = 128 << 10;

// The ways in which the taps of a pixel combine. A const parameter cannot be an enum.
const WEIGHTED: u8 = 0;
const LARGEST: u8 = 1;
const MEAN: u8 = 2;

pub struct DepthwisePool {
    geometry: Geometry,
    /// The kind of pooling, or `None` for a convolution.
    pooling: Option<Pooling>,
    weights_offset: usize,
    outputs: Outputs,
    is_quantized: bool,
    coding: Coding,
    /// The taps along a line that a tile takes at once: all of them, or one.
    taps: usize,
    /// The distance between the pixels of a tile. With dilation, those that share inputs are that far apart.
    spacing: usize,
    /// The pixels that a task takes at a time: a whole number of interleaved tiles.
    chunk: usize,
    prefetches: bool,
}

/// One line of the output.
struct OutputLine<'a, C> {
    kernel: &'a DepthwisePool,
    line: Line,
    input: &'a [Cell<C>],
    weights: Floats<'a>,
    bias: Option<Floats<'a>>,
    residual: Option<Matrix<'a, C>>,
    out: Matrix<'a, C>,
}

/// The parts of a line that no earlier line has brought into the cache. The order of a tile's reads and writes hides
/// from the processor that they go straight on, so they are asked for one tile ahead.
#[derive(Clone, Copy)]
struct Upcoming<C> {
    input: *const Cell<C>,
    output: *const Cell<C>,
    /// The distance in the input between the lines of a window.
    line_step: usize,
    /// The distance between neighbouring columns of the input.
    column_step: usize,
    /// The distance in the input between the windows of neighbouring pixels.
    window_step: usize,
    /// The distance between neighbouring pixels of the output.
    pixel_step: usize,
    spacing: usize,
}

impl<C> Upcoming<C> {
    /// Asks for one vector of channels of the tile after the one at `pixel`.
    #[inline(always)]
    fn request<const STRIDE: usize>(&self, pixel: usize, channel: usize) {
        for pixel in (PIXELS..2 * PIXELS).map(|row| pixel + row * self.spacing) {
            let first = self.input.wrapping_add(pixel * self.window_step + channel);
            for line in (0..STRIDE).map(|back| first.wrapping_sub(back * self.line_step)) {
                (0..STRIDE).for_each(|column| prefetch(line.wrapping_add(column * self.column_step).cast()));
            }
            prefetch(self.output.wrapping_add(pixel * self.pixel_step + channel).cast());
        }
    }
}

impl DepthwisePool {
    pub fn new(
        cpu: &Cpu,
        window: &Window,
        pooling: Option<Pooling>,
        requantization: Option<Requantization>,
        launch: Launch<'_>,
    ) -> Result<Self> {
        let (geometry, outputs) = (Geometry::new(window, launch)?, Outputs::of_window(launch, 1)?);
        let weights_offset = launch.inputs.get(1).map_or(0, |weights| weights.layout.offset);
        let (across, channels) = (*geometry.across(), outputs.out.grid.columns);
        let WindowAxis { size, stride, dilation } = across.window;
        let fills_tiles = dilation == 1 || stride == 1 && across.output_size / dilation > PIXELS / 2;
        let taps = match (pooling, size, stride) {
            _ if !fills_tiles || channels < cpu.isa.lanes() || geometry.axes[0].window.size > 1 => 1,
            (None | Some(Pooling::Max), 3, 1 | 2) | (None, 5, 1 | 2) | (None, 7, 1) => size,
            _ => 1,
        };
        let spacing = if taps > 1 { dilation } else { 1 };
        let chunk = (HOT_FLOATS / channels).max(1).next_multiple_of(PIXELS * spacing);
        let (is_quantized, coding) = (requantization.is_some(), Coding::new(requantization, launch));
        let prefetches = !is_quantized && launch.inputs[0].layout.len() / cpu.thread_count > CACHED_FLOATS;
        Ok(Self { geometry, pooling, weights_offset, outputs, is_quantized, coding, taps, spacing, chunk, prefetches })
    }

    fn chunks_per_line(&self) -> usize {
        self.geometry.across().output_size.div_ceil(self.chunk)
    }

    /// Whether the weights or the bias hold a number so small that it must be flushed. Asking once for each launch
    /// keeps that work out of the loops of most models.
    fn must_flush(&self, context: &Context<'_>) -> bool {
        if self.pooling.is_some() || self.is_quantized || !subnormals::are_flushed(context.isa) {
            return false;
        }
        let weights = &context.floats(1)[self.weights_offset..][..self.geometry.taps() * self.outputs.out.grid.columns];
        subnormals::any_below(context.isa, MIN_WEIGHT, weights)
            || self.outputs.bias(context, 0).is_some_and(|bias| subnormals::any_below(context.isa, MIN_BIAS, bias))
    }

    fn run_chunks<C: Channel>(&self, context: &Context<'_>, chunks: Range<usize>, flushes: bool) {
        let (Outputs { epilogue, .. }, input, isa) = (&self.outputs, context.inputs[0].of::<C>(), context.isa);
        let (all, bias) = (self.outputs.out.get(context.output().of(), 0), self.outputs.bias(context, 0));
        let residual = epilogue.residual_input().map(|input| self.outputs.residual.get(context.inputs[input].of(), 0));
        let weights = if self.pooling.is_none() { &context.floats(1)[self.weights_offset..] } else { &[] };
        let (across, channels, per_line) = (self.geometry.across(), all.grid.columns, self.chunks_per_line());
        let width = across.output_size;
        for line in chunks.start / per_line..chunks.end.div_ceil(per_line) {
            let rows = line * width..(line + 1) * width;
            let (out, residual) =
                (all.block(rows.clone(), 0..channels), residual.map(|all| all.block(rows, 0..channels)));
            let output_line =
                OutputLine { kernel: self, line: self.geometry.line(line), input, weights, bias, residual, out };
            for chunk in chunks.start.saturating_sub(line * per_line)..per_line.min(chunks.end - line * per_line) {
                let pixels = chunk * self.chunk..width.min((chunk + 1) * self.chunk);
                macro_rules! tiles {
                    (WEIGHTED, $($shape:literal),*) => {
                        if const { C::IS_FLOAT } && flushes {
                            tiles!(@run WEIGHTED, $($shape,)* true)
                        } else {
                            tiles!(@run WEIGHTED, $($shape,)* false)
                        }
                    };
                    ($combine:ident, $($shape:literal),*) => {
                        tiles!(@run $combine, $($shape,)* false)
                    };
                    (@run $combine:ident, $($rest:literal),*) => {
                        vectorized!(isa, |simd| output_line.tiles::<_, $combine, $($rest),*>(simd, pixels.clone()))
                    };
                }
                match (self.pooling, self.taps, across.window.stride, channels < isa.lanes()) {
                    (None, 3, 1, _) => tiles!(WEIGHTED, 3, 1, false),
                    (None, 3, _, _) => tiles!(WEIGHTED, 3, 2, false),
                    (None, 5, 1, _) => tiles!(WEIGHTED, 5, 1, false),
                    (None, 5, _, _) => tiles!(WEIGHTED, 5, 2, false),
                    (None, 7, _, _) => tiles!(WEIGHTED, 7, 1, false),
                    (None, _, _, false) => tiles!(WEIGHTED, 1, 1, false),
                    (None, _, _, true) => tiles!(WEIGHTED, 1, 1, true),
                    (Some(Pooling::Max), 3, 1, _) => tiles!(LARGEST, 3, 1, false),
                    (Some(Pooling::Max), 3, _, _) => tiles!(LARGEST, 3, 2, false),
                    (Some(Pooling::Max), _, _, false) => tiles!(LARGEST, 1, 1, false),
                    (Some(Pooling::Max), _, _, true) => tiles!(LARGEST, 1, 1, true),
                    (_, _, _, false) => tiles!(MEAN, 1, 1, false),
                    (_, _, _, true) => tiles!(MEAN, 1, 1, true),
                }
                if let function @ Some(Activation::Unary(_)) = epilogue.activation {
                    activate(
                        isa,
                        function,
                        out.grid.over(context.output().of(), out.offset).block(pixels, 0..channels),
                    );
                }
            }
        }
    }
}

impl<C: Channel> OutputLine<'_, C> {
    /// Computes `pixels`, `TAPS` taps at a time, for a window that moves by `STRIDE` of them. A single tap serves any
    /// window. `SHORT` is for less than a vector of channels, and `FLUSH` zeroes subnormal weights as they are read.
    #[inline(always)]
    fn tiles<
        S: Native,
        const COMBINE: u8,
        const TAPS: usize,
        const STRIDE: usize,
        const SHORT: bool,
        const FLUSH: bool,
    >(
        &self,
        simd: S,
        pixels: Range<usize>,
    ) {
        // Locals, since any store to a cell could change what lies behind a reference.
        let Self { kernel, input, weights, bias, out, line: Line { start, taps: [planes, lines], .. }, .. } = self;
        let ([deep, down, across], spacing, coding) = (kernel.geometry.axes, kernel.spacing, kernel.coding);
        let (input, weights, bias, out, planes, lines) = (*input, *weights, *bias, *out, planes.clone(), lines.clone());
        let (size, channels) = (if TAPS == 1 { across.window.size } else { TAPS }, out.grid.columns);
        let width = if SHORT { channels } else { S::f32s::LEN };
        let start = start.wrapping_add(planes.start * deep.tap_stride() + lines.start * down.tap_stride());
        let (first_tap, line_count) = ((planes.start * down.window.size + lines.start) * size, lines.len());
        let (plane_count, line_count) = match TAPS {
            1 => (planes.len(), line_count),
            _ => (1, planes.len() * line_count),
        };
        let upcoming = (C::IS_FLOAT && kernel.prefetches).then(|| self.upcoming(start, line_count));
        let flush = inlined!(|x: S::f32s, min: f32| if FLUSH { flush_vector(simd, x, min) } else { x });
        let (mut pixel, mut phase) = (pixels.start, 0);
        while pixel < pixels.end {
            let divisors = if COMBINE == MEAN { self.divisors(pixel) } else { [1.0; PIXELS] };
            let (mut inputs, outputs) =
                (Self::inputs::<TAPS, STRIDE>(&across, pixel, 0, width), self.outputs(pixel, width));
            let mut done = 0;
            while done < channels {
                // The last vector overlaps the one before it.
                let channel = done.min(channels - width);
                let mut totals = [match bias {
                    Some(bias) => {
                        C::start::<S>(&coding, flush(load_some(simd, &bias[channel..][..width], 0.0), MIN_BIAS))
                    }
                    None => splat(simd, if COMBINE == LARGEST { f32::NEG_INFINITY } else { 0.0 }),
                }; PIXELS];
                if let Some(upcoming) = upcoming {
                    upcoming.request::<STRIDE>(pixel, channel);
                }
                for column in 0..size / TAPS {
                    if TAPS == 1 {
                        inputs = Self::inputs::<TAPS, STRIDE>(&across, pixel, column, width);
                    }
                    for plane in 0..plane_count {
                        let mut from = start.wrapping_add(plane * deep.tap_stride() + channel);
                        let mut at = (first_tap + plane * down.window.size * size + column) * channels + channel;
                        for _ in 0..line_count {
                            let mut weights = match (COMBINE, TAPS) {
                                (WEIGHTED, 1) => [load_some(simd, &weights[at..][..width], 0.0); TAPS],
                                (WEIGHTED, _) => load_every::<S, TAPS>(simd, &weights[at..], channels),
                                _ => [totals[0]; TAPS],
                            };
                            for tap in (0..TAPS).filter(|_| FLUSH) {
                                weights[tap] = flush(weights[tap], MIN_WEIGHT);
                            }
                            let line = inputs.1.over(input, from.wrapping_add(inputs.0));
                            take_line::<S, C, COMBINE, TAPS, STRIDE>(simd, &coding, line, weights, &mut totals);
                            (from, at) = (from.wrapping_add(down.tap_stride()), at + size * channels);
                        }
                    }
                }
                for row in (0..PIXELS).filter(|_| COMBINE == MEAN) {
                    totals[row] /= divisors[row];
                }
                if COMBINE == WEIGHTED && C::IS_FLOAT && self.residual.is_some() {
                    self.add_residual(simd, &mut totals, pixel, channel..channel + width, done);
                }
                let cells = outputs.over(out.cells, out.position(pixel, channel));
                for row in 0..PIXELS {
                    if let Some(to) = cells.get(row) {
                        C::store(simd, &coding, totals[row], to);
                    }
                }
                done += width;
            }
            (pixel, phase) =
                if phase + 1 < spacing { (pixel + 1, phase + 1) } else { (pixel - phase + PIXELS * spacing, 0) };
        }
    }

    /// What the next tile will touch first, for windows whose `line_count` lines in the input begin at `start`.
    #[inline(always)]
    fn upcoming(&self, start: usize, line_count: usize) -> Upcoming<C> {
        let ([_, down, across], out) = (&self.kernel.geometry.axes, self.out);
        let newest = start.wrapping_add(line_count.saturating_sub(1) * down.tap_stride());
        Upcoming {
            input: self.input.as_ptr().wrapping_add(newest.wrapping_add(across.window.size / 2 * across.input_stride)),
            output: out.cells.as_ptr().wrapping_add(out.offset),
            line_step: down.tap_stride(),
            column_step: across.input_stride,
            window_step: self.kernel.geometry.pixel_step(),
            pixel_step: out.grid.row_stride as usize,
            spacing: self.kernel.spacing,
        }
    }

    /// Where a tile's inputs start on each line, for the taps from `column` on, and which of them are not padding.
    #[inline(always)]
    fn inputs<const TAPS: usize, const STRIDE: usize>(
        across: &Axis,
        pixel: usize,
        column: usize,
        width: usize,
    ) -> (usize, Spacing) {
        let WindowAxis { stride, dilation, .. } = across.window;
        let (first, step) = (
            (across.origin(pixel) as usize).wrapping_add(column * dilation),
            if TAPS == 1 { stride } else { dilation },
        );
        let mut inside = 0;
        for index in 0..(PIXELS - 1) * STRIDE + TAPS {
            inside |= u32::from(first.wrapping_add(index * step) < across.input_size) << index;
        }
        (first.wrapping_mul(across.input_stride), Spacing::new(inside, step * across.input_stride, width))
    }

    /// The pixels of the tile at `first` that are in the output.
    #[inline(always)]
    fn outputs(&self, first: usize, width: usize) -> Spacing {
        let (grid, spacing, mut inside) = (self.out.grid, self.kernel.spacing, 0);
        for row in 0..PIXELS {
            inside |= u32::from(first + row * spacing < grid.rows) << row;
        }
        Spacing::new(inside, spacing * grid.row_stride as usize, width)
    }

    /// The taps that count in the mean of each pixel of a tile.
    #[inline(always)]
    fn divisors(&self, pixel: usize) -> [f32; PIXELS] {
        let ([deep, down, across], Line { origin, .. }) = (&self.kernel.geometry.axes, &self.line);
        let count = |axis: &Axis, origin: isize| match self.kernel.pooling {
            Some(Pooling::MeanWithPadding) => {
                axis.taps_within(origin, origin, axis.input_size as isize + axis.pad_after).len()
            }
            _ => axis.taps_inside(origin).len(),
        };
        let lines = count(deep, origin[0]) * count(down, origin[1]);
        std::array::from_fn(|row| (lines * count(across, across.origin(pixel + row))).max(1) as f32)
    }

    /// Adds the residual to the channels from `done` on. The others take their finished values, since the residual may
    /// be the output.
    #[inline(always)]
    fn add_residual<S: Native>(
        &self,
        simd: S,
        totals: &mut [S::f32s; PIXELS],
        first: usize,
        channels: Range<usize>,
        done: usize,
    ) {
        let (Self { residual: Some(residual), out, .. }, coding) = (self, &self.kernel.coding) else { return };
        let is_done = S::f32s::from_fn(simd, |lane| lane as f32).simd_lt((done - channels.start) as f32);
        for row in 0..PIXELS {
            let pixel = first + row * self.kernel.spacing;
            if pixel < out.grid.rows {
                totals[row] += C::load(simd, coding, &residual.row(pixel)[channels.clone()]);
                if done > channels.start {
                    totals[row] = is_done.select(C::load(simd, coding, &out.row(pixel)[channels.start..]), totals[row]);
                }
            }
        }
    }
}

/// Takes each input on one line into the totals of the pixels that it serves.
#[inline(always)]
fn take_line<S: Native, C: Channel, const COMBINE: u8, const TAPS: usize, const STRIDE: usize>(
    simd: S,
    coding: &Coding,
    line: Slices<'_, C>,
    weights: [S::f32s; TAPS],
    totals: &mut [S::f32s; PIXELS],
) {
    let mut take = inlined!(|index: usize| {
        let Some(cells) = line.get(index) else { return };
        let value = C::load(simd, coding, cells);
        for tap in 0..TAPS {
            if index >= tap && (index - tap).is_multiple_of(STRIDE) && (index - tap) / STRIDE < PIXELS {
                let total = &mut totals[(index - tap) / STRIDE];
                *total = match COMBINE {
                    WEIGHTED => value.mul_add(weights[tap], *total),
                    LARGEST => C::larger::<S>(*total, value),
                    _ => *total + value,
                };
            }
        }
    });
    // Spelt out, since the totals stay in registers only if every index is a constant.
    macro_rules! take_each {
        ($($index:literal)*) => {
            $(if const { $index < (PIXELS - 1) * STRIDE + TAPS } { take($index) })*
        };
    }
    take_each!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18);
}

// SAFETY: a task writes its own chunks of output pixels, and no tile crosses a chunk's end. It reads the residual,
// which may be the output, only there.
#[allow(unsafe_code)]
unsafe impl CpuKernel for DepthwisePool {
    fn run(&self, context: &Context<'_>) -> Result<()> {
        let (grid, width) = (self.outputs.out.grid, self.geometry.across().output_size);
        let cycles = self.chunk.min(width) * (self.geometry.taps() + 4) * grid.columns.div_ceil(context.isa.lanes());
        let chunks = grid.rows / width * self.chunks_per_line();
        let flushes = self.must_flush(context);
        context.parallel_for(chunks, cycles, |context, chunks, _| match self.is_quantized {
            true => self.run_chunks::<u8>(context, chunks, flushes),
            false => self.run_chunks::<f32>(context, chunks, flushes),
        });
        Ok(())
    }
}
