//! The layers that every tensor byte passes through (driver, budget and pool), and the movement of bytes between them.

mod block;
mod budget;
mod driver;
mod host;
mod pool;
mod releases;
mod streams;
mod textures;
pub(crate) mod transfer;
mod turn;

pub use block::{Access, Block, Raw};
pub use budget::{Budget, Reclaim, Spare};
pub(crate) use driver::DryDriver;
pub use driver::{Allocation, Driver, Limits, MemoryRange};
pub use host::{HostDriver, LockedDriver};
pub use pool::{Pool, PoolStats};
pub use streams::{Event, Fence, Stream, Streams, enqueue};
pub use textures::{Image, ImageLimits, Images, Texture};
pub use turn::Turn;

/// The byte that `TENSTOW_POISON=1` fills fresh memory with: NaN as any float, -1 as any signed integer.
pub const POISON: u8 = 0xFF;

/// Switches for finding faults and for measuring.
#[derive(Clone, Copy, Debug, Default)]
pub struct Checks {
    /// `TENSTOW_POISON`: fill memory with poison before each use.
    pub poison: bool,
    /// `TENSTOW_NO_POOL`: give each block an allocation of exactly its size, so that a checking driver sees overruns.
    pub no_pool: bool,
    /// Release every cached page before growing, so that the peak is the least that a limit could be.
    pub no_cache: bool,
}

impl Checks {
    /// Those that are set.
    pub fn requested() -> Self {
        let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty() && value != "0");
        Self { poison: is_set("TENSTOW_POISON"), no_pool: is_set("TENSTOW_NO_POOL"), no_cache: false }
    }
}
