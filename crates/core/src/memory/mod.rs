//! The layers that every tensor byte passes through, from the bottom up: a [`Driver`] allocates, a [`Budget`] counts and
//! evicts, a [`Pool`] caches, and a [`Block`] is what an owner holds. Runs that share a budget queue for a [`Lease`].

mod block;
mod budget;
mod driver;
mod host;
mod lease;
mod pool;
mod scope;
mod streams;
mod sync;
mod textures;
mod unified;

pub use block::{Access, Block, Raw};
pub use budget::{Budget, Evict, Evictable, LockedBudget};
pub(crate) use driver::DryDriver;
pub use driver::{Allocation, Driver, Limits, MemoryRange};
pub use host::{HostDriver, LockedDriver};
pub use lease::{Cancellation, Lease, LeaseRequest, LimitedBudgets};
pub(crate) use pool::StagingPair;
pub use pool::{POISON, Pool, PoolOptions, PoolStats, RuleGuard, Sizing};
pub use scope::Scope;
pub use streams::{Event, Fence, Stream, Streams, enqueue};
pub use textures::{Image, ImageLimits, Images, Texture};
pub use unified::{Unified, with_mapped};
