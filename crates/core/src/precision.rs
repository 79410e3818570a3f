//! The precision of a model's products.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result, error};

/// The type to which the factors of a model's `float32` matmuls and convolutions may be rounded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// Nothing is rounded.
    #[default]
    F32,
    /// IEEE half precision, which keeps 10 bits of mantissa and makes whatever passes 65,504 infinite.
    F16,
    /// `bfloat16`, which keeps 7 bits of mantissa and the range of `float32`. Some processors multiply it twice as fast.
    BF16,
}

/// Prints `f32`, `bf16` or `f16`.
impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
        })
    }
}

/// Reads `f32`, `bf16` or `f16`.
impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = [Self::F32, Self::BF16, Self::F16].into_iter().find(|known| known.to_string() == name);
        known.ok_or_else(|| error!(InvalidInput, "the precision must be f32, bf16 or f16, not '{name}'"))
    }
}
