//! Memory limits as people write them.

use std::str::FromStr;

use tenstow_core::{Error, Result, WithContext, error, text};

const VARIABLE: &str = "TENSTOW_MEMORY_LIMIT";

/// An automatic limit leaves one part in this many of the free memory to the rest of the program.
const MARGIN_PARTS: usize = 10;
/// It leaves at least this much, unless that is over half.
const MIN_MARGIN_BYTES: usize = 64 << 20;

/// A limit on a device's memory, for [`DeviceBuilder::limit`](crate::DeviceBuilder::limit).
///
/// ```
/// use tenstow::MemoryLimit;
///
/// assert_eq!("64MiB".parse::<MemoryLimit>()?, MemoryLimit::Bytes(64 << 20));
/// assert_eq!("auto".parse::<MemoryLimit>()?, MemoryLimit::Auto);
/// # Ok::<(), tenstow::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryLimit {
    /// So many bytes.
    Bytes(usize),
    /// What is free as the device opens, less a margin for the rest of the program: a tenth, and at least 64 MiB unless
    /// that is over half.
    ///
    /// For the CPU, free is the least of the machine's available memory and the room in each of the process's cgroups.
    /// CUDA says what is free on a card. OpenCL does not, so there all the device's memory counts.
    Auto,
}

impl MemoryLimit {
    /// The limit in `TENSTOW_MEMORY_LIMIT`, unless that is unset or empty. No device takes it unasked; see
    /// [`DeviceBuilder::open_shared`](crate::DeviceBuilder::open_shared).
    pub fn from_environment() -> Result<Option<Self>> {
        let value = std::env::var_os(VARIABLE).filter(|value| !value.is_empty());
        value.map(|value| value.to_string_lossy().parse::<Self>()).transpose().context(|| VARIABLE)
    }

    /// The limit in bytes, on a device that has `free_bytes`.
    pub(crate) fn bytes(self, free_bytes: impl FnOnce() -> Result<usize>) -> Result<usize> {
        match self {
            Self::Bytes(bytes) => Ok(bytes),
            Self::Auto => free_bytes().map(|free| free - (free / MARGIN_PARTS).max(MIN_MARGIN_BYTES.min(free / 2))),
        }
    }
}

impl FromStr for MemoryLimit {
    type Err = Error;

    fn from_str(given: &str) -> Result<Self> {
        if given.eq_ignore_ascii_case("auto") {
            return Ok(Self::Auto);
        }
        let bytes = text::byte_count(given);
        bytes.map(Self::Bytes).map_err(|wanted| error!(InvalidInput, "{wanted}, or auto, but got '{given}'"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_automatic_limit_leaves_a_margin() {
        for (free, limit) in [(1000, 900), (200, 136), (100, 50), (0, 0)] {
            assert_eq!(MemoryLimit::Auto.bytes(|| Ok(free << 20)).unwrap(), limit << 20);
        }
    }
}
