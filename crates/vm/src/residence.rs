//! The weights that are on their devices now.
//!
//! Without a limit that is all of them, from the first session on. Under one it is the first so many chunks of each device:
//! runs fill what room there is, and the budget takes chunks back while no run is using them.

#![allow(unsafe_code)]

use std::sync::{Arc, OnceLock, PoisonError, RwLock, RwLockReadGuard};

use smallvec::SmallVec;
use tenstow_core::memory::{Access, Block, Budget, MemoryRange, Pool, Reclaim, Spare, Turn};
use tenstow_core::{ErrorKind, PROGRESS, Result, Weight, WithContext};

use crate::Module;
use crate::pieces::pieces;
use crate::weights::Chunk;

/// About how much of a weight is arranged on the host before it is uploaded.
const PIECE_BYTES: usize = 4 << 20;

/// Weights that don't all fit leave this part of the limit to the caller's own tensors.
const HEADROOM: usize = 16;

/// A weight that is streamed is read in parts of about this size where memory is short.
pub(crate) const MIN_PART_BYTES: usize = 2 << 20;
/// Elsewhere a part may take this fraction of the limit, since narrow columns of a matrix take a system call for each row.
const PARTS_IN_LIMIT: usize = 5;

/// What a binding takes for granted about the weights.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Supply {
    /// For each device, how many of its chunks are resident.
    pub counts: SmallVec<[usize; 4]>,
    /// The largest part in which any other weight is read.
    pub part_bytes: usize,
}

/// What becomes of the memory for weights.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Filling {
    Real,
    /// It is allocated, and nothing is read.
    Rehearsed,
    /// There is none, so every weight is streamed.
    Never,
}

/// One device's resident chunks.
#[derive(Default)]
pub(crate) struct Stock {
    pub regions: Vec<MemoryRange>,
    /// Under a limit, one for each region. Otherwise as few as can hold them, which suits huge pages.
    blocks: Vec<Block>,
}

struct Shelf {
    pool: Arc<Pool>,
    stock: RwLock<Stock>,
}

impl Reclaim for Shelf {
    fn release(&self) -> bool {
        Budget::releasing([self.pool.budget()], || {
            let Ok(mut stock) = self.stock.try_write() else { return false };
            // A run lets go of the weights between its regions, and does not wait for its kernels first.
            let is_released = self.pool.drain().is_ok() && stock.regions.pop().is_some();
            is_released && stock.blocks.pop().is_some()
        })
    }
}

/// Keeps the resident weights of a device where they are.
pub(crate) type Pin<'a> = RwLockReadGuard<'a, Stock>;

pub(crate) struct Residence {
    pub pools: Vec<Arc<Pool>>,
    shelves: Vec<Arc<Shelf>>,
    filling: Filling,
}

impl Drop for Residence {
    fn drop(&mut self) {
        for shelf in &self.shelves {
            Budget::releasing([shelf.pool.budget()], || {
                let stock = std::mem::take(&mut *shelf.stock.write().unwrap_or_else(PoisonError::into_inner));
                !stock.blocks.is_empty()
            });
        }
    }
}

impl Residence {
    /// `pools` has one for each device.
    pub fn new(pools: Vec<Arc<Pool>>, filling: Filling) -> Self {
        let shelf = |pool: &Arc<Pool>| {
            let shelf = Arc::new(Shelf { pool: Arc::clone(pool), stock: RwLock::default() });
            if pool.budget().limit().is_some() {
                pool.budget().offer(Spare::Weights, &shelf);
            }
            shelf
        };
        Self { shelves: pools.iter().map(shelf).collect(), pools, filling }
    }

    pub fn turn(&self) -> Turn<'_> {
        Turn::take(self.pools.iter().map(|pool| pool.budget()))
    }

    pub fn pin(&self) -> SmallVec<[Pin<'_>; 2]> {
        self.shelves.iter().map(|shelf| shelf.stock.read().unwrap_or_else(PoisonError::into_inner)).collect()
    }

    /// `is_lean` asks for the smallest parts.
    pub fn supply(&self, is_lean: bool) -> Supply {
        let limit = self.pools.iter().filter_map(|pool| pool.budget().limit()).min().filter(|_| !is_lean);
        Supply { counts: self.counts(), part_bytes: MIN_PART_BYTES.max(limit.unwrap_or(0) / PARTS_IN_LIMIT) }
    }

    fn counts(&self) -> SmallVec<[usize; 4]> {
        self.pin().iter().map(|stock| stock.regions.len()).collect()
    }

    /// Loads the weights of each device that has room for all of them, and if `partly`, what fits on the others. Says
    /// whether it loaded any.
    pub fn fill(&self, module: &Module, partly: bool) -> Result<bool> {
        let mut has_grown = false;
        for (device, (shelf, count)) in self.shelves.iter().zip(self.counts()).enumerate() {
            let chunks = module.weights().chunks(device);
            if count == chunks.len() || self.filling == Filling::Never {
                continue;
            }
            let is_limited = shelf.pool.budget().limit().is_some();
            let stock = match is_limited {
                true => shelf.stock.try_write().ok(),
                false => Some(shelf.stock.write().unwrap_or_else(PoisonError::into_inner)),
            };
            let Some(mut stock) = stock else { continue };
            if is_limited && !partly {
                shelf.pool.trim();
            }
            let missing = &chunks[stock.regions.len()..];
            let wanted = &missing[..self.affordable(module, device, missing, partly)];
            match self.load(module, device, wanted, !partly) {
                Ok(Stock { regions, blocks }) => {
                    has_grown |= !regions.is_empty();
                    stock.regions.extend(regions);
                    stock.blocks.extend(blocks);
                }
                // Another thread has taken the room.
                Err(error) if is_limited && error.kind() == ErrorKind::OverLimit => {}
                Err(error) => return Err(error),
            }
        }
        Ok(has_grown)
    }

    /// How many of `chunks` fit without anything making way.
    fn affordable(&self, module: &Module, device: usize, chunks: &[Chunk], partly: bool) -> usize {
        let budget = self.pools[device].budget();
        let Some(limit) = budget.limit() else { return chunks.len() };
        let free = limit.saturating_sub(budget.held());
        let fitting = |mut room: usize| {
            let fits = |chunk: &&Chunk| room.checked_sub(chunk.bytes).map(|left| room = left).is_some();
            chunks.iter().take_while(fits).count()
        };
        let count = |staging: usize| match free.checked_sub(staging) {
            Some(room) if fitting(room) == chunks.len() => chunks.len(),
            Some(room) if partly => fitting(room.saturating_sub(limit / HEADROOM)),
            _ => 0,
        };
        match count(0) {
            most @ 1.. if device == module.devices().host() => {
                let read = chunks[..most].iter().filter(|chunk| partly || chunk.in_file.is_none());
                count(module.loader().staging_bytes(&weights_of(module, read)))
            }
            most => most,
        }
    }

    /// Only a model that fits is mapped. One that is streamed must survive its file being cut short.
    fn load(&self, module: &Module, device: usize, chunks: &[Chunk], maps: bool) -> Result<Stock> {
        let (pool, is_mapped) = (&self.pools[device], |chunk: &Chunk| maps && chunk.in_file.is_some());
        let map = |chunk: &Chunk| match module.section(chunk.weights[0]).filter(|_| self.filling == Filling::Real) {
            Some(first) => pool.adopt(chunk.bytes, &|| first.map(chunk.bytes)),
            None => pool.alloc(chunk.bytes),
        };
        let stock = allocate(pool, chunks, is_mapped, map).context(|| "no room for the weights")?;
        let (weights, host) =
            (weights_of(module, chunks.iter().filter(|own| !is_mapped(own))), module.devices().host());
        let uploaded = weights.iter().filter(|_| device != host);
        let largest = uploaded.filter_map(|weight| pieces(weight, PIECE_BYTES).first()?.bytes().ok()).max();
        let on_host = |bytes| self.pools[host].alloc(bytes).context(|| "no room to load the weights");
        let (staging, arranged) = (on_host(module.loader().staging_bytes(&weights))?, on_host(largest.unwrap_or(0))?);
        if self.filling == Filling::Rehearsed {
            return Ok(stock);
        }

        let bytes: usize = chunks.iter().map(|chunk| chunk.bytes).sum();
        let _span = (bytes > 0)
            .then(|| tracing::info_span!("weights", device = module.devices()[device].name(), bytes).entered());
        stock.blocks.iter().try_for_each(|block| block.wait(Access::Write))?;
        let (mapped, read): (Vec<_>, Vec<_>) =
            chunks.iter().zip(&stock.regions).partition(|(chunk, _)| is_mapped(chunk));
        verify(module, &mapped)?;
        let targets = read.into_iter().flat_map(|(chunk, region)| {
            let storages = chunk.weights.iter().map(|&weight| module.weights().storage(weight));
            storages.map(|storage| (region.part(storage.offset, storage.bytes), chunk.image))
        });
        if device == host {
            let regions: Vec<_> = targets.map(|(region, _)| region).collect();
            // SAFETY: the blocks are fresh and ours alone, and the regions are disjoint.
            return unsafe { module.loader().load(&weights, &regions, staging.range()) }.map(|()| stock);
        }
        let device = &module.devices()[device];
        for (weight, (region, image)) in weights.iter().zip(targets) {
            let mut done = 0;
            for piece in pieces(weight, PIECE_BYTES) {
                let from: MemoryRange = arranged.range().part(0, piece.bytes()?);
                // SAFETY: all the blocks are fresh and ours alone. A weight's pieces follow each other without gaps, each
                // in whole panels and so in whole rows of an image, and each upload has finished when it returns.
                unsafe {
                    module.loader().load(&[piece], &[from], staging.range())?;
                    match image.zip(device.pool().driver().images()) {
                        Some((image, images)) => {
                            images.write(region, image, done / (image.bytes() / image.height), &*from.host_bytes())
                        }
                        None => device.exchange(region.part(done, from.bytes), from, true),
                    }?;
                }
                done += from.bytes;
            }
        }
        Ok(stock)
    }
}

fn weights_of<'a>(module: &Module, chunks: impl Iterator<Item = &'a Chunk>) -> Vec<Weight> {
    chunks.flat_map(|chunk| &chunk.weights).map(|&weight| module.readable(weight)).collect()
}

/// Compares the weights of mapped chunks with their checksums.
fn verify(module: &Module, mapped: &[(&Chunk, &MemoryRange)]) -> Result<()> {
    let mut blocks = Vec::new();
    for (weight, region) in
        mapped.iter().flat_map(|(chunk, region)| chunk.weights.iter().map(move |&own| (own, region)))
    {
        let (section, offset) =
            (module.section(weight).expect("it is mapped"), module.weights().storage(weight).offset);
        let block =
            |range: std::ops::Range<usize>| (section, range.start, region.part(offset + range.start, range.len()));
        blocks.extend(section.blocks(0, section.bytes).map(block));
    }
    let failure = OnceLock::new();
    module.loader().share_out(blocks.len(), &|index| {
        let (section, offset, region) = blocks[index];
        // SAFETY: the region is part of a live mapping of a file, which nothing writes.
        if let Err(error) = section.verify(offset, unsafe { &*region.host_bytes() }) {
            let _ = failure.set(error);
        }
        tracing::trace!(target: PROGRESS, bytes = region.bytes);
    });
    failure.into_inner().map_or(Ok(()), Err)
}

fn allocate(
    pool: &Arc<Pool>,
    mut chunks: &[Chunk],
    is_mapped: impl Fn(&Chunk) -> bool,
    map: impl Fn(&Chunk) -> Result<Block>,
) -> Result<Stock> {
    let is_alone = |chunk: &Chunk| chunk.image.is_some() || is_mapped(chunk);
    let largest = if pool.budget().limit().is_some() { 0 } else { pool.driver().limits().largest_allocation };
    let mut stock = Stock::default();
    while let Some((first, rest)) = chunks.split_first() {
        let mut bytes = first.bytes;
        let joins = |next: &&Chunk| {
            let has_room = !is_alone(first) && !is_alone(next) && bytes + next.bytes < largest;
            bytes += if has_room { next.bytes } else { 0 };
            has_room
        };
        let (together, later) = chunks.split_at(1 + rest.iter().take_while(joins).count());
        let block = match first.image {
            Some(image) => pool.reserve_image(image)?,
            None if is_mapped(first) => map(first)?,
            None => pool.alloc(bytes)?,
        };
        let mut offset = 0;
        for chunk in together {
            stock.regions.push(block.range().part(offset, chunk.bytes));
            offset += chunk.bytes;
        }
        stock.blocks.push(block);
        chunks = later;
    }
    Ok(stock)
}
