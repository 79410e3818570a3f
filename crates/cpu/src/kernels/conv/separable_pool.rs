//! Pooling in two steps: the lines of a window are combined into one, and then the taps along that.
//!
//! Vectors run along a line's memory, over its pixels and channels alike, so any number of channels fills them.

use std::ops::Range;

use fearless_simd::prelude::*;
use tenstow_core::primitive::{Pooling, Window};
use tenstow_core::{DType, Launch, Result};

use super::geometry::{Axis, Geometry};
use crate::cells::{self, Floats, load, load_rows, store};
use crate::context::{Context, Cpu, CpuKernel};
use crate::kernels::operands::Outputs;
use crate::simd::lanes::{load_some, max_or_nan, splat, store_some};
use crate::simd::{MAX_LANES, vectorized};
use crate::view::Matrix;

/// The floats of a patch's combined lines, which stay in the first-level cache.
const FLOATS: usize = 4096;
/// The most floats that a window may span on a line. A patch grows to hold three such windows.
const MAX_REACH: usize = 4096;

pub struct SeparablePool {
    geometry: Geometry,
    pooling: Pooling,
    outputs: Outputs,
    channels: usize,
    /// The outputs of a full patch, down and across.
    lines: usize,
    pixels: usize,
    /// The floats of a combined line.
    pitch: usize,
}

/// The part of one plane of the output that a task computes at a time.
struct Patch<'a> {
    kernel: &'a SeparablePool,
    /// The plane, counted across the whole batch.
    plane: usize,
    lines: Range<usize>,
    pixels: Range<usize>,
    combined: Floats<'a>,
    /// For each element of a line of the output, the taps across that count in its mean.
    divisors: Floats<'a>,
}

impl SeparablePool {
    /// Prepares the kernel, unless the elements are bytes, or vectors along the channels are quicker.
    pub fn new(cpu: &Cpu, window: &Window, pooling: Pooling, launch: Launch<'_>) -> Result<Option<Self>> {
        if [&launch.inputs[0], launch.output()].iter().any(|image| image.dtype != DType::F32 || image.layout.is_empty())
        {
            return Ok(None);
        }
        let (geometry, outputs) = (Geometry::new(window, launch)?, Outputs::of_window(launch, 1)?);
        let ([_, down, across], channels) = (&geometry.axes, outputs.out.grid.columns);
        let (reach, stride) = ((across.window.size - 1) * across.window.dilation + 1, across.window.stride);
        // The other kernel shares inputs between overlapping windows only for the maximum of three.
        let overlaps =
            stride == 1 && down.window.size > 1 && across.window.size > if pooling == Pooling::Max { 3 } else { 1 };
        let fits = across.input_stride == channels && reach <= MAX_REACH / channels;
        if !fits || !overlaps && channels >= cpu.isa.lanes() {
            return Ok(None);
        }
        let most = ((FLOATS / channels).max(3 * reach) - reach) / stride + 1;
        let pixels = across.output_size.div_ceil(across.output_size.div_ceil(most));
        let pitch = (((pixels - 1) * stride + reach) * channels).next_multiple_of(MAX_LANES);
        let lines = (FLOATS / pitch).clamp(1, down.output_size);
        Ok(Some(Self { geometry, pooling, outputs, channels, lines, pixels, pitch }))
    }

    /// The bytes of the combined lines and of the divisors. Vectors may reach beyond each.
    fn scratch_parts(&self) -> [usize; 2] {
        [self.lines * self.pitch, self.pixels * self.channels].map(|floats| (floats + 2 * MAX_LANES) * size_of::<f32>())
    }

    /// The numbers of planes, and of patches down and across each.
    fn patches(&self) -> [usize; 3] {
        let [_, height, width] = self.geometry.axes.map(|axis| axis.output_size);
        [self.outputs.out.grid.rows / (height * width), height.div_ceil(self.lines), width.div_ceil(self.pixels)]
    }

    /// The taps along an axis that count in the mean of an output.
    #[inline(always)]
    fn counted(&self, axis: &Axis, output: usize) -> usize {
        let origin = axis.origin(output);
        match self.pooling {
            Pooling::MeanWithPadding => {
                axis.taps_within(origin, origin, axis.input_size as isize + axis.pad_after).len()
            }
            _ => axis.taps_inside(origin).len(),
        }
    }
}

#[inline(always)]
fn combine<S: Simd, const MAX: bool>(total: S::f32s, value: S::f32s) -> S::f32s {
    if MAX { max_or_nan::<S>(total, value) } else { total + value }
}

impl Patch<'_> {
    #[inline(always)]
    fn run<S: Simd, const MAX: bool>(&self, simd: S, input: Floats<'_>, output: Matrix<'_>) {
        let (kernel, [deep, down, across]) = (self.kernel, &self.kernel.geometry.axes);
        let start = if MAX { f32::NEG_INFINITY } else { 0.0 };
        self.combine_lines::<S, MAX>(simd, input, start);
        if !MAX {
            self.count_taps_across();
        }
        let planes = kernel.counted(deep, self.plane % deep.output_size);
        for (index, line) in self.lines.clone().enumerate() {
            let first = (self.plane * down.output_size + line) * across.output_size;
            let output = output.block(first + self.pixels.start..first + self.pixels.end, 0..kernel.channels);
            let lines = if MAX { 1 } else { planes * kernel.counted(down, line) };
            self.combine_taps::<S, MAX>(simd, &self.combined[index * kernel.pitch..], lines as f32, output);
        }
    }

    /// For each line of the output, combines the lines of its windows. Padding gets `start`, which changes no total.
    #[inline(always)]
    fn combine_lines<S: Simd, const MAX: bool>(&self, simd: S, input: Floats<'_>, start: f32) {
        let (&SeparablePool { ref geometry, channels, pitch, .. }, combined) = (self.kernel, self.combined);
        let ([deep, down, across], top) = (geometry.axes, geometry.line(self.plane * geometry.axes[1].output_size));
        let left = across.origin(self.pixels.start);
        let right =
            across.origin(self.pixels.end - 1) + ((across.window.size - 1) * across.window.dilation + 1) as isize;
        let [first, end] = [left, right].map(|column| column.clamp(0, across.input_size as isize));
        if (first, end) != (left, right) {
            cells::fill(combined, start);
        }
        let (length, planes) = ((end - first) as usize * channels, top.taps[0].clone());
        for (index, line) in self.lines.clone().enumerate().filter(|_| length > 0) {
            let (taps, to) =
                (down.taps_inside(down.origin(line)), &combined[index * pitch + (first - left) as usize * channels..]);
            let moved = line * down.window.stride * down.input_stride + first as usize * channels;
            let origin = top.start.wrapping_add(moved + taps.start * down.tap_stride());
            let (mut done, lanes) = (0, S::f32s::LEN);
            macro_rules! combine_vectors {
                ($count:literal, |$at:ident| $load:expr) => {
                    let mut totals = [splat(simd, start); $count];
                    for plane in planes.clone() {
                        let mut $at = origin.wrapping_add(plane * deep.tap_stride() + done);
                        for _ in 0..taps.len() {
                            for (total, value) in totals.iter_mut().zip($load) {
                                *total = combine::<S, MAX>(*total, value);
                            }
                            $at += down.tap_stride();
                        }
                    }
                    for total in totals {
                        store::<S>(total, &to[done..]);
                        done += lanes;
                    }
                };
            }
            while done + 3 * lanes <= length {
                combine_vectors!(3, |at| load_rows::<S, 1, 3>(simd, &input[at..], 0)[0]);
            }
            // The last vector puts `start` beyond the line, where there is padding or a line that is yet to come.
            while done < length {
                combine_vectors!(1, |at| [load_some(simd, &input[at..][..length - done], start)]);
            }
        }
    }

    #[inline(always)]
    fn count_taps_across(&self) {
        let (across, channels) = (self.kernel.geometry.across(), self.kernel.channels);
        cells::fill(self.divisors, across.window.size as f32);
        // Only the windows at the two ends can lack taps.
        let mend = |pixel: usize| {
            let count = self.kernel.counted(across, pixel);
            cells::fill(&self.divisors[(pixel - self.pixels.start) * channels..][..channels], count as f32);
            count < across.window.size
        };
        if !self.pixels.clone().all(mend) {
            self.pixels.clone().rev().all(mend);
        }
    }

    /// Computes a line of the output from its combined line, in which `lines` count towards a mean.
    #[inline(always)]
    fn combine_taps<S: Simd, const MAX: bool>(&self, simd: S, from: Floats<'_>, lines: f32, output: Matrix<'_>) {
        let (window, channels, lanes) = (self.kernel.geometry.across().window, self.kernel.channels, S::f32s::LEN);
        let (step, divisors, pixels) = (window.dilation * channels, self.divisors, output.grid.rows);
        macro_rules! total {
            ($at:expr) => {{
                let mut total = load(simd, &from[$at..]);
                for tap in 1..window.size {
                    total = combine::<S, MAX>(total, load(simd, &from[$at + tap * step..]));
                }
                total
            }};
        }
        macro_rules! finish {
            ($total:expr, $element:expr, $to:expr) => {
                let total = if MAX { $total } else { $total / (load(simd, &divisors[$element..]) * lines).max(1.0) };
                store_some::<S>(total, $to);
            };
        }
        if output.grid.is_dense() && (window.stride == 1 || (window.stride, channels) == (2, 1)) {
            let to = &output.cells[output.offset..][..pixels * channels];
            for at in (0..to.len()).step_by(lanes) {
                let total =
                    if window.stride == 1 { total!(at) } else { total!(2 * at).unzip_low(total!(2 * at + lanes)) };
                finish!(total, at, &to[at..]);
            }
            return;
        }
        for pixel in 0..pixels {
            for channel in (0..channels).step_by(lanes) {
                let total = total!(pixel * window.stride * channels + channel);
                finish!(total, pixel * channels + channel, &output.row(pixel)[channel..]);
            }
        }
    }
}

// SAFETY: a task writes its own patches of the output, and its thread's scratch.
#[allow(unsafe_code)]
unsafe impl CpuKernel for SeparablePool {
    fn max_threads(&self) -> usize {
        self.patches().iter().product()
    }

    fn scratch_per_thread(&self) -> usize {
        self.scratch_parts().iter().sum()
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        let [_, height, width] = self.geometry.axes.map(|axis| axis.output_size);
        let [planes, bands, spans] = self.patches();
        let patches = planes * bands * spans;
        let taps: usize = self.geometry.axes.iter().map(|axis| axis.window.size).sum();
        context.parallel_for(
            patches,
            self.lines * self.pitch * taps / context.isa.lanes() + 100,
            |context, patches, thread| {
                let [combined, divisors] =
                    context.thread_scratch(thread).split(self.scratch_parts()).map(|part| part.of());
                let (input, output) = (context.floats(0), self.outputs.get(context, 0).out);
                for index in patches {
                    let (line, pixel) = (index / spans % bands * self.lines, index % spans * self.pixels);
                    let (lines, pixels) = (line..height.min(line + self.lines), pixel..width.min(pixel + self.pixels));
                    let patch = Patch { kernel: self, plane: index / spans / bands, lines, pixels, combined, divisors };
                    match self.pooling {
                        Pooling::Max => vectorized!(context.isa, |simd| patch.run::<_, true>(simd, input, output)),
                        _ => vectorized!(context.isa, |simd| patch.run::<_, false>(simd, input, output)),
                    }
                }
            },
        );
        Ok(())
    }
}
