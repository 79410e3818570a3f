//! Two-dimensional images of four-lane texels.

#![allow(unsafe_code)]

use super::{Allocation, MemoryRange, Scope};
use crate::{DType, Result};

/// The size and the format of an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Image {
    /// The width in texels.
    pub width: usize,
    /// The height in texels.
    pub height: usize,
    /// The type of each lane: `F32` or `F16`.
    pub dtype: DType,
}

impl Image {
    /// The size of one texel.
    pub fn texel_bytes(self) -> usize {
        4 * self.dtype.size()
    }

    /// The size of all the texels.
    pub fn bytes(self) -> usize {
        self.width * self.height * self.texel_bytes()
    }
}

/// How a dense tensor `[.., channels]` lies in an image. Each pixel takes whole texels, with zeros in the spare lanes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Texture {
    /// The size of the tensor's last axis.
    pub channels: usize,
    /// How many pixels lie side by side.
    pub pixels_per_row: usize,
    /// Whether a pixel's texels lie below each other, so that each row is a panel of four channels, and not side by
    /// side.
    pub in_panels: bool,
}

impl Texture {
    /// How an activation of this shape is folded in `scope`, and the image that it needs; `None` if that is no texture.
    pub fn of(scope: Scope, dtype: DType, shape: &[usize]) -> Option<(Self, Image)> {
        let (&channels, pixels) = shape.split_last()?;
        let pixels_per_row = match scope {
            Scope::Texture => 1,
            Scope::TextureNhwc => *pixels.last()?,
            _ => return None,
        };
        let height = pixels.iter().product::<usize>().checked_div(pixels_per_row)?;
        let image = Image { width: pixels_per_row * channels.div_ceil(4), height, dtype };
        Some((Self { channels, pixels_per_row, in_panels: false }, image))
    }

    /// How a weight `[.., features]` is folded in [`Scope::TextureWeight`], and the image that it needs.
    pub fn of_weight(dtype: DType, shape: &[usize]) -> (Self, Image) {
        let (&channels, pixels) = shape.split_last().expect("a weight has axes");
        let width = pixels.iter().product();
        (
            Self { channels, pixels_per_row: width, in_panels: true },
            Image { width, height: channels.div_ceil(4), dtype },
        )
    }
}

/// What images a device can have.
#[derive(Clone, Copy, Debug)]
pub struct ImageLimits {
    /// The widest image, in texels.
    pub width: usize,
    /// The tallest image, in texels.
    pub height: usize,
    /// If an image can lie over a buffer: what its rows and its start must be aligned to, in texels.
    pub buffer_alignment: Option<[usize; 2]>,
    /// Whether this kind of device reads images faster than buffers.
    pub preferred: bool,
}

impl ImageLimits {
    /// Whether the device can have `image`.
    pub fn allow(&self, image: Image) -> bool {
        (1..=self.width).contains(&image.width) && (1..=self.height).contains(&image.height)
    }
}

/// The images of a device. An image's range has its handle, and is never cut into parts.
pub trait Images: Send + Sync {
    /// The device's limits.
    fn limits(&self) -> ImageLimits;

    /// An image with memory of its own and arbitrary contents.
    fn allocate(&self, image: Image) -> Result<Allocation>;

    /// An image over part of a buffer, whose rows are `pitch` bytes apart.
    ///
    /// # Safety
    /// The range is live memory of this device, holds all the rows, and is aligned as the limits say, as is the pitch.
    unsafe fn over(&self, image: Image, range: MemoryRange, pitch: usize) -> Result<Allocation>;

    /// Overwrites whole rows from `first_row` on, and waits for that.
    ///
    /// # Safety
    /// `to` is a live image of this device with the given size, which holds those rows and which nothing else is using.
    unsafe fn write(&self, to: MemoryRange, image: Image, first_row: usize, rows: &[u8]) -> Result<()>;

    /// Sets every lane to NaN, on the compute stream.
    ///
    /// # Safety
    /// `to` is a live image of this device with the given size, which nothing else is using.
    unsafe fn poison(&self, to: MemoryRange, image: Image) -> Result<()>;
}
