//! The kinds of memory that a device has.

use std::fmt;

/// A kind of memory within a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    /// The device's own buffers.
    Global,
    /// Host memory that the device has pinned.
    Pinned,
    /// An image that holds `[a, b, c, d, 4]` as `abc` rows of `d` texels.
    Texture,
    /// An image that holds `[a, b, c, d, 4]` as `ab` rows of `cd` texels.
    TextureNhwc,
    /// An image that holds `[a, b, c, d, 4]` as `a` rows of `bcd` texels.
    TextureWeight,
}

impl Scope {
    /// Whether the memory is an image.
    #[inline]
    pub fn is_texture(self) -> bool {
        !matches!(self, Self::Global | Self::Pinned)
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Global => "global",
            Self::Pinned => "pinned",
            Self::Texture => "texture",
            Self::TextureNhwc => "texture-nhwc",
            Self::TextureWeight => "texture-weight",
        })
    }
}
