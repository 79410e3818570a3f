//! A device's textures as places.

use tenstow_core::Scope;

use crate::{Device, Place};

/// How a tensor of four axes lies in an RGBA image. Below, `texels` is `ceil(C / 4)`.
///
/// Lanes past the last channel are spare. Tenstow writes zeros there, and ignores what it finds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TextureScope {
    /// `texture-nhwc`, with a row for each line of the picture. Element `[n, c, h, w]` is lane `c % 4` of the texel
    /// `(w * texels + c / 4, n * H + h)`. So an RGB or RGBA picture is an ordinary image.
    #[default]
    Nhwc,
    /// `texture`, with a row for each pixel, for lines that are too wide. Element `[n, c, h, w]` is lane `c % 4` of the
    /// texel `(c / 4, (n * H + h) * W + w)`.
    Pixels,
    /// `texture-weight`, with a row for each four features of a convolution's weights `[M, C, KH, KW]`. Element
    /// `[m, c, kh, kw]` is lane `m % 4` of the texel `((kh * KW + kw) * C + c, m / 4)`.
    Weight,
}

impl Device {
    /// The place where a `float32` or `float16` tensor `[N, C, H, W]` is an image of this device, in the scope
    /// [`Nhwc`](TextureScope::Nhwc). The device itself converts from and to it.
    ///
    /// ```no_run
    /// use tenstow::{Device, SharedTensor};
    ///
    /// let gpu = Device::builder("opencl").open()?;
    /// let picture = SharedTensor::from_slice(gpu.texture(), &[0.5f32; 3 * 48 * 64], &[1, 3, 48, 64])?;
    /// // SAFETY: the closure touches no memory.
    /// assert_eq!(unsafe { picture.read(gpu.texture())?.with_raw(|raw| raw.extent) }?, Some([64, 48]));
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    ///
    /// # Errors
    /// Using the place fails with [`Unsupported`](crate::ErrorKind::Unsupported) on a device without images, such as
    /// the CPU or CUDA; with [`TooLarge`](crate::ErrorKind::TooLarge) if the image would be too wide or tall; and with
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a tensor of another rank or type.
    pub fn texture(&self) -> Place<'_> {
        self.texture_in(TextureScope::Nhwc)
    }

    /// The place that is a [texture](Device::texture) of this device in the given scope.
    pub fn texture_in(&self, scope: TextureScope) -> Place<'_> {
        let scope = match scope {
            TextureScope::Nhwc => Scope::TextureNhwc,
            TextureScope::Pixels => Scope::Texture,
            TextureScope::Weight => Scope::TextureWeight,
        };
        Place(tenstow_core::Place { device: &self.core, scope })
    }
}
