//! The mean of whole images of quantised bytes. It has a single pixel to make, so its tiles run along the channels.

use std::cell::Cell;

use fearless_simd::prelude::*;
use tenstow_core::primitive::{Pooling, Requantization, Window};
use tenstow_core::{DType, Launch, Result};

use crate::context::{Context, CpuKernel};
use crate::elementwise::quantization::ByteWriter;
use crate::kernels::operands::pixel_rows;
use crate::simd::bytes::{load_some_bytes, sum_bytes};
use crate::simd::{Native, vectorized};
use crate::view::{Matrix, Placement};

/// The vectors of channels in a tile.
const VECTORS: usize = 4;
/// The most pixels whose bytes an `i32` can sum.
const MAX_PIXELS: usize = i32::MAX as usize / 256;

pub struct GlobalMean {
    /// The pixels of all the images, and one for each in the output.
    input: Placement,
    output: Placement,
    pixels: usize,
    /// The bit that makes a byte unsigned, and the zero point after that.
    flip: i32,
    zero: i32,
    /// The steps of the output in one of the input.
    factor: f32,
    writer: ByteWriter,
}

impl GlobalMean {
    /// The kernel for a pooling, if it is such a mean.
    pub fn new(window: &Window, pooling: Pooling, bytes: Option<Requantization>, launch: Launch<'_>) -> Option<Self> {
        let (Requantization { input: from, output: to }, image) = (bytes?, &launch.inputs[0]);
        let sizes = &image.layout.shape[1..=window.axes.len()];
        let is_whole = window.axes.iter().zip(sizes).all(|(axis, &size)| (axis.size, axis.dilation) == (size, 1));
        let [input, output] = [image, launch.output()].map(|operand| pixel_rows(&operand.layout).ok());
        let (input, output, pixels) = (input?, output?, sizes.iter().product());
        let is_plain = launch.dims.iter().all(|&padding| padding == 0) && output.grid.rows == image.layout.shape[0];
        let flip = if image.dtype == DType::I8 { 0x80 } else { 0 };
        (pooling != Pooling::Max && is_whole && is_plain && pixels <= MAX_PIXELS).then(|| Self {
            input,
            output,
            pixels,
            flip,
            zero: from.zero + flip,
            factor: from.scale / to.scale,
            writer: ByteWriter::new(launch.output().dtype, to, None),
        })
    }

    /// Sets `to` to the means of the columns of `from`, of which there are at most a tile's.
    #[inline(always)]
    fn average<S: Native>(&self, simd: S, from: Matrix<'_, u8>, to: &[Cell<u8>]) {
        let (lanes, flip) = (S::i32s::LEN, self.flip);
        if (from.grid.columns, from.grid.row_stride) == (1, 1) {
            // An image of one channel is a run of bytes.
            let total = sum_bytes(simd, from.transposed().row(0), flip as u8) - self.zero * self.pixels as i32;
            return self.writer.store(simd, S::f32s::splat(simd, total as f32) / self.pixels as f32 * self.factor, to);
        }
        let mut sums = [S::i32s::splat(simd, -self.zero * self.pixels as i32); VECTORS];
        for pixel in 0..from.grid.rows {
            let bytes = from.row(pixel);
            for (vector, sum) in sums.iter_mut().enumerate() {
                if let Some(bytes @ [_, ..]) = bytes.get(vector * lanes..) {
                    *sum += load_some_bytes(simd, bytes) ^ flip;
                }
            }
        }
        for (sum, to) in sums.into_iter().zip(to.chunks(lanes)) {
            self.writer.store(simd, sum.to_float::<S::f32s>() / self.pixels as f32 * self.factor, to);
        }
    }
}

// SAFETY: a task writes its own channels of its own images.
#[allow(unsafe_code)]
unsafe impl CpuKernel for GlobalMean {
    fn run(&self, context: &Context<'_>) -> Result<()> {
        let (width, channels) = (VECTORS * context.isa.lanes(), self.output.grid.columns);
        let tiles = channels.div_ceil(width);
        context.parallel_for(self.output.grid.rows * tiles, VECTORS * (self.pixels + 8), |context, items, _| {
            let (input, output) =
                (self.input.within(context.inputs[0]).of(), self.output.within(context.output()).of());
            for (image, first) in items.map(|item| (item / tiles, item % tiles * width)) {
                let columns = first..channels.min(first + width);
                let from = input.block(image * self.pixels..(image + 1) * self.pixels, columns.clone());
                vectorized!(context.isa, |simd| self.average(simd, from, &output.row(image)[columns]));
            }
        });
        Ok(())
    }
}
