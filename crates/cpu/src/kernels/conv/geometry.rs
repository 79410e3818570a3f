//! The geometry that convolution and pooling share.

use std::ops::Range;

use tenstow_core::primitive::{Window, WindowAxis};
use tenstow_core::{Launch, Result, ensure};

use crate::kernels::operands::expect_adjacent_rows;

/// One spatial axis.
#[derive(Clone, Copy)]
pub struct Axis {
    pub window: WindowAxis,
    pub input_size: usize,
    pub input_stride: usize,
    pub output_size: usize,
    pub pad_before: isize,
    pub pad_after: isize,
}

impl Axis {
    /// Where the window of an output starts, which may be in the padding.
    #[inline]
    pub fn origin(&self, output: usize) -> isize {
        (output * self.window.stride) as isize - self.pad_before
    }

    /// Whether the window has one tap and no padding, and moves one input at a time.
    pub fn is_pointwise(&self) -> bool {
        (self.window.size, self.window.stride, self.pad_before, self.pad_after) == (1, 1, 0, 0)
    }

    /// Whether any window reaches outside the input.
    pub fn is_padded(&self) -> bool {
        let inside = |output| self.taps_inside(self.origin(output)).len();
        inside(0).min(inside(self.output_size - 1)) < self.window.size
    }

    /// The taps of the window that starts at `origin` which are not padding.
    #[inline]
    pub fn taps_inside(&self, origin: isize) -> Range<usize> {
        self.taps_within(origin, 0, self.input_size as isize)
    }

    /// The taps of the window that starts at `origin` which fall in `low..high`.
    #[inline]
    pub fn taps_within(&self, origin: isize, low: isize, high: isize) -> Range<usize> {
        let taps_before = |bound: isize| match (bound - origin).max(0) as usize {
            distance if self.window.dilation == 1 => distance.min(self.window.size),
            distance => distance.div_ceil(self.window.dilation).min(self.window.size),
        };
        taps_before(low)..taps_before(high)
    }

    /// The distance between neighbouring taps, in elements.
    #[inline]
    pub fn tap_stride(&self) -> usize {
        self.window.dilation * self.input_stride
    }
}

/// A window over `[N, D, H, W, C]`; tensors with fewer spatial axes get leading ones of size 1.
pub struct Geometry {
    /// The axes D, H and W.
    pub axes: [Axis; 3],
    batch_stride: usize,
    offset: usize,
}

/// Neighbouring output pixels on one line, whose windows have the same taps inside the input.
pub struct Run {
    pub pixels: Range<usize>,
    /// Where the first window's first tap would be in the input, were it not padding. The sum wraps.
    pub start: usize,
    /// On each axis, the taps that lie inside the input.
    pub taps: [Range<usize>; 3],
}

impl Run {
    /// Whether a tap lies inside the input.
    #[inline(always)]
    pub fn holds(&self, tap: [usize; 3]) -> bool {
        self.taps[0].contains(&tap[0]) && self.taps[1].contains(&tap[1]) && self.taps[2].contains(&tap[2])
    }
}

/// The windows of one line of output pixels, on the two outer axes.
pub struct Line {
    /// Where the line of the windows' first taps would be in the input, were it not padding. The sum wraps.
    pub start: usize,
    /// On each of the two axes, where the windows start.
    pub origin: [isize; 2],
    /// On each of the two axes, the taps that lie inside the input.
    pub taps: [Range<usize>; 2],
}

impl Geometry {
    pub fn new(window: &Window, launch: Launch<'_>) -> Result<Self> {
        let (input, output, spatial) = (&launch.inputs[0].layout, &launch.output().layout, window.axes.len());
        ensure!(spatial <= 3, Unsupported, "windows have at most 3 spatial axes, not {spatial}");
        expect_adjacent_rows(input)?;
        let point = WindowAxis { size: 1, stride: 1, dilation: 1 };
        let mut axes =
            [Axis { window: point, input_size: 1, input_stride: 0, output_size: 1, pad_before: 0, pad_after: 0 }; 3];
        for (index, axis) in axes[3 - spatial..].iter_mut().enumerate() {
            *axis = Axis {
                window: window.axes[index],
                input_size: input.shape[index + 1],
                input_stride: input.strides[index + 1] as usize,
                output_size: output.shape[index + 1],
                pad_before: launch.dims[index] as isize,
                pad_after: launch.dims[spatial + index] as isize,
            };
        }
        Ok(Self { axes, batch_stride: input.strides[0] as usize, offset: input.offset })
    }

    /// The innermost spatial axis, along which a line runs.
    #[inline(always)]
    pub fn across(&self) -> &Axis {
        &self.axes[2]
    }

    /// The number of taps in a window.
    pub fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.window.size).product()
    }

    pub fn image_start(&self, image: usize) -> usize {
        self.offset + image * self.batch_stride
    }

    /// The distance in the input between the windows of a run.
    #[inline]
    pub fn pixel_step(&self) -> usize {
        self.across().window.stride * self.across().input_stride
    }

    /// A line of the output, counted across the whole batch.
    pub fn line(&self, index: usize) -> Line {
        let [deep, down, across] = &self.axes;
        let plane = index / down.output_size;
        let origin = [deep.origin(plane % deep.output_size), down.origin(index % down.output_size)];
        let offset = origin[0] * deep.input_stride as isize + origin[1] * down.input_stride as isize;
        let within = |axis: &Axis, origin| match across.input_size {
            0 => 0..0,
            _ => axis.taps_inside(origin),
        };
        let start = self.image_start(plane / deep.output_size).wrapping_add_signed(offset);
        Line { start, origin, taps: [within(deep, origin[0]), within(down, origin[1])] }
    }

    /// The runs of consecutive output pixels, counted across the whole batch.
    #[inline]
    pub fn runs(&self, mut pixels: Range<usize>) -> impl Iterator<Item = Run> {
        let (mut image, mut at, last) = (pixels.start, [0; 3], self.across());
        for (at, axis) in at.iter_mut().zip(&self.axes).rev() {
            (image, *at) = (image / axis.output_size, image % axis.output_size);
        }
        let room =
            last.input_size as isize + last.pad_before - ((last.window.size - 1) * last.window.dilation) as isize;
        let whole_until = (room.max(0) as usize).div_ceil(last.window.stride).min(last.output_size);
        std::iter::from_fn(move || {
            if pixels.is_empty() {
                return None;
            }
            let mut run = Run { pixels: pixels.clone(), start: self.image_start(image), taps: Default::default() };
            for (index, axis) in self.axes.iter().enumerate() {
                let origin = axis.origin(at[index]);
                run.start = run.start.wrapping_add_signed(origin * axis.input_stride as isize);
                run.taps[index] = axis.taps_inside(origin);
            }
            let count = if run.taps[2].len() == last.window.size { pixels.len().min(whole_until - at[2]) } else { 1 };
            pixels.start += count;
            (run.pixels.end, at[2]) = (pixels.start, at[2] + count - 1);
            let wrapped = at.iter_mut().zip(&self.axes).rev().all(|(at, axis)| {
                *at = if *at + 1 == axis.output_size { 0 } else { *at + 1 };
                *at == 0
            });
            image += usize::from(wrapped);
            Some(run)
        })
    }

    /// The coordinates in the window of the tap at `index`.
    #[inline]
    pub fn tap(&self, index: usize) -> [usize; 3] {
        let (height, width) = (self.axes[1].window.size, self.across().window.size);
        [index / width / height, index / width % height, index % width]
    }

    /// The tap that is `count` further on, which is at most the first of the next line.
    #[inline(always)]
    pub fn tap_after(&self, [plane, line, column]: [usize; 3], count: usize) -> [usize; 3] {
        match (column + count < self.across().window.size, line + 1 < self.axes[1].window.size) {
            (true, _) => [plane, line, column + count],
            (false, true) => [plane, line + 1, 0],
            (false, false) => [plane + 1, 0, 0],
        }
    }

    /// The distance of a tap from the start of its window.
    #[inline]
    pub fn tap_offset(&self, tap: [usize; 3]) -> usize {
        tap.iter().zip(&self.axes).map(|(tap, axis)| tap * axis.tap_stride()).sum()
    }
}
