//! Residency: which weights are on their devices now, and when they are loaded and evicted.
//!
//! Without a limit all are resident, from the first session on. Under one, the first so many chunks of each device are:
//! runs fill what room there is, and the budget evicts the last chunk while no run has the weights pinned.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use smallvec::SmallVec;
use tenstow_core::memory::{Block, Evict, Evictable, MemoryRange, Pool};
use tenstow_core::{DeviceId, ErrorKind, PerDevice, Result, sys};
use tenstow_ir::bytecode::Executable;

use super::layout::{Chunk, ChunkId};
use super::load::{ChunkLoader, LoadedChunks, Loading};
use super::store::Weights;
use crate::pools::Pools;

/// Weights that don't all fit leave one part in this many of the limit to the caller's own tensors.
const HEADROOM: usize = 16;

/// The size of a [`SliceSize::Minimal`] slice.
pub(crate) const MIN_SLICE_BYTES: usize = 2 << 20;
/// A [`SliceSize::Large`] slice takes one part in this many of the limit.
const SLICES_IN_LIMIT: usize = 5;

/// How large the slices are in which a weight that is not resident is streamed.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum SliceSize {
    /// Slices grow with the limit, since narrow columns of a matrix take a system call for each row.
    #[default]
    Large,
    /// Slices are as small as is worthwhile, for a run that has no room for large ones.
    Minimal,
}

/// How many of a device's missing chunks [`Residency::fill`] loads.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fill {
    /// All are loaded if they fit, and otherwise none. Only these chunks are mapped: a model that is streamed must
    /// survive its file being cut short.
    AllOrNone,
    /// As many are loaded as fit.
    WhatFits,
}

/// What a binding takes for granted about the weights.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct ResidencySnapshot {
    /// For each device, how many of its chunks are resident. It is empty if there are no weights.
    counts: SmallVec<[usize; 4]>,
    /// The largest slice in which any other weight is streamed.
    pub slice_bytes: usize,
}

impl ResidencySnapshot {
    /// The same with no weight resident.
    pub fn without_chunks(mut self) -> Self {
        self.counts.fill(0);
        self
    }

    /// How many of a device's chunks are resident.
    pub fn resident_chunks(&self, device: DeviceId) -> usize {
        self.counts.get(device.index()).copied().unwrap_or(0)
    }
}

/// The resident chunks of one device.
struct ResidentChunks {
    pool: Arc<Pool>,
    chunks: RwLock<LoadedChunks>,
    /// How many of the first chunks are not evicted.
    reserved: AtomicUsize,
}

impl ResidentChunks {
    fn read(&self) -> RwLockReadGuard<'_, LoadedChunks> {
        self.chunks.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, LoadedChunks> {
        self.chunks.write().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Evict for ResidentChunks {
    /// Evicts the last chunk, which deserves the memory least.
    fn evict(&self) -> bool {
        let Ok(mut chunks) = self.chunks.try_write() else { return false };
        // A run unpins the weights between its regions, and does not wait for its kernels first.
        let is_evicted = chunks.ranges.len() > self.reserved.load(Relaxed) && self.pool.drain().is_ok();
        is_evicted && chunks.ranges.pop().is_some() && chunks.blocks.pop().is_some()
    }
}

/// Keeps the resident weights from being evicted.
pub(crate) struct PinnedWeights<'a>(SmallVec<[RwLockReadGuard<'a, LoadedChunks>; 2]>);

impl PinnedWeights<'_> {
    /// The memory of a resident chunk.
    pub fn chunk(&self, device: DeviceId, chunk: ChunkId) -> MemoryRange {
        self.0[device.index()].ranges[chunk.index()]
    }

    /// The blocks of all the resident chunks.
    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.0.iter().flat_map(|chunks| &chunks.blocks)
    }
}

/// The weights of one model that are resident in some pools. All its variants and sessions share them.
pub(crate) struct Residency {
    pub pools: Pools,
    devices: PerDevice<Arc<ResidentChunks>>,
    loading: Loading,
    /// Whether there is any weight. If not, as for an eager operation, a run takes none of the locks.
    has_weights: bool,
    /// The most weights that any variant which has been [preloaded](Residency::preload) has.
    preloaded: AtomicUsize,
}

impl Residency {
    /// A residency in which no weight is resident yet.
    pub fn new(program: &Executable, pools: Pools, loading: Loading) -> Self {
        let empty = |pool: &Arc<Pool>| {
            let resident =
                Arc::new(ResidentChunks { pool: Arc::clone(pool), chunks: RwLock::default(), reserved: 0.into() });
            if pool.budget().limit().is_some() {
                pool.budget().register(Evictable::Weights, &resident);
            }
            resident
        };
        let (devices, has_weights) = (pools.all.iter().map(empty).collect(), !program.weights.is_empty());
        Self { devices, pools, loading, has_weights, preloaded: 0.into() }
    }

    /// What is resident now. Until the weights are [pinned](Residency::pin), any allocation may evict some.
    #[inline]
    pub fn snapshot(&self, slices: SliceSize) -> ResidencySnapshot {
        if !self.has_weights {
            return ResidencySnapshot::default();
        }
        let limit = self.pools.all.iter().filter_map(|pool| pool.budget().limit()).min();
        let large = limit.filter(|_| slices == SliceSize::Large).map_or(0, |limit| limit / SLICES_IN_LIMIT);
        let counts = self.devices.iter().map(|resident| resident.read().ranges.len()).collect();
        ResidencySnapshot { counts, slice_bytes: MIN_SLICE_BYTES.max(large) }
    }

    /// Pins the weights, unless a chunk of `snapshot` has been evicted since it was taken.
    #[inline]
    pub fn pin(&self, snapshot: &ResidencySnapshot) -> Option<PinnedWeights<'_>> {
        if !self.has_weights {
            return Some(PinnedWeights(SmallVec::new()));
        }
        let pinned = PinnedWeights(self.devices.iter().map(|resident| resident.read()).collect());
        pinned.0.iter().zip(&snapshot.counts).all(|(chunks, &count)| chunks.ranges.len() >= count).then_some(pinned)
    }

    /// Keeps the chunks that are resident now from being evicted, or else lets all be evicted again.
    pub fn set_reserved(&self, is_reserved: bool) {
        for resident in &self.devices {
            let chunks = resident.read();
            resident.reserved.store(if is_reserved { chunks.ranges.len() } else { 0 }, Relaxed);
        }
    }

    /// Loads the weights for a new session, if they all fit.
    ///
    /// Under a limit only a variant's first session does that. Runs load whatever fits anyway, and unlike this they can be
    /// cancelled while they wait.
    pub fn preload(&self, weights: &Weights) -> Result<()> {
        let is_first = self.preloaded.load(Relaxed) < weights.count();
        if !is_first && !self.pools.limited.is_empty() {
            return Ok(());
        }
        if is_first {
            // What compiling and planning have freed would stay resident beside the weights.
            sys::trim_heap();
        }
        // Loading takes a lease, so that a run which falls short meanwhile waits until it can evict these weights.
        self.pools.limited.request().run(|lease| {
            lease.start();
            self.fill(weights, Fill::AllOrNone)
        })?;
        self.preloaded.fetch_max(weights.count(), Relaxed);
        Ok(())
    }

    /// Loads missing chunks into the room that is free, and says whether it loaded any.
    pub fn fill(&self, weights: &Weights, fill: Fill) -> Result<bool> {
        let mut has_grown = false;
        for (device, resident) in self.devices.iter_enumerated() {
            let (chunks, is_limited) = (weights.chunks(device), resident.pool.budget().limit().is_some());
            if resident.read().ranges.len() >= chunks.len() || self.loading == Loading::Never {
                continue;
            }
            // Under a limit, a run streams rather than wait for the runs that have the weights pinned.
            let Some(mut loaded) = (if is_limited { resident.chunks.try_write().ok() } else { Some(resident.write()) })
            else {
                continue;
            };
            if is_limited && fill == Fill::AllOrNone {
                resident.pool.trim();
            }
            let maps = fill == Fill::AllOrNone;
            let loader = ChunkLoader { weights, pools: &self.pools, device, loading: self.loading, maps };
            let missing = chunks.get(loaded.ranges.len()..).unwrap_or_default();
            // Each variant's chunks are loaded apart, so that they take the same memory whenever that happens.
            for added in missing.chunk_by(|_, next| !next.starts_variant) {
                let count = affordable(&loader, added, fill);
                match loader.load(&added[..count]) {
                    Ok(LoadedChunks { ranges, blocks }) => {
                        has_grown |= !ranges.is_empty();
                        loaded.ranges.extend(ranges);
                        loaded.blocks.extend(blocks);
                    }
                    // Another thread has taken the room.
                    Err(error) if is_limited && error.kind() == ErrorKind::OverLimit => break,
                    Err(error) => return Err(error),
                }
                if count < added.len() {
                    break;
                }
            }
        }
        Ok(has_grown)
    }
}

impl Drop for Residency {
    fn drop(&mut self) {
        for resident in &self.devices {
            let _budget = resident.pool.budget().lock();
            *resident.write() = LoadedChunks::default();
            resident.pool.driver().finish_frees();
        }
    }
}

/// How many of `chunks` fit without anything being evicted.
fn affordable(loader: &ChunkLoader<'_>, chunks: &[Chunk], fill: Fill) -> usize {
    let budget = loader.pools[loader.device].budget();
    let Some(limit) = budget.limit() else { return chunks.len() };
    let free = limit.saturating_sub(budget.held());
    let fitting = |mut room: usize| {
        let fits = |chunk: &&Chunk| room.checked_sub(chunk.bytes).map(|left| room = left).is_some();
        chunks.iter().take_while(fits).count()
    };
    let count_beside = |staging: usize| match free.checked_sub(staging) {
        Some(room) if fitting(room) == chunks.len() => chunks.len(),
        Some(room) if fill == Fill::WhatFits => fitting(room.saturating_sub(limit / HEADROOM)),
        _ => 0,
    };
    match count_beside(0) {
        // The loader's staging is on the host, so it takes from the same room.
        most @ 1.. if loader.device == loader.weights.devices.host() => {
            count_beside(loader.weights.loader().staging_bytes(&loader.weights_to_read(&chunks[..most])))
        }
        most => most,
    }
}
