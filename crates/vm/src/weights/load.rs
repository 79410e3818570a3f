//! Allocates chunks on a device and fills them: by mapping their file, by reading it into them, or by reading and uploading.

#![allow(unsafe_code)]

use std::sync::OnceLock;

use tenstow_core::memory::{Access, Block, Image, MemoryRange, Stream, Unified, with_mapped};
use tenstow_core::{DeviceId, PROGRESS, Result, Weight, WithContext};

use super::layout::Chunk;
use super::slices::slices;
use super::store::Weights;
use crate::pools::Pools;

/// About how much of a weight is packed on the host before it is uploaded.
const UPLOAD_BYTES: usize = 4 << 20;

/// What loading a chunk does.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Loading {
    /// The chunk is allocated and filled.
    Real,
    /// The chunk is allocated, and nothing is read.
    DryRun,
    /// No chunk is ever loaded, so every weight is streamed.
    Never,
}

/// The memory of consecutive chunks of one device.
#[derive(Default)]
pub(super) struct LoadedChunks {
    /// The range of each chunk.
    pub ranges: Vec<MemoryRange>,
    /// Under a limit there is one block for each chunk. Otherwise there are as few as can hold them, for huge pages.
    pub blocks: Vec<Block>,
}

/// One load of some chunks of one device.
pub(super) struct ChunkLoader<'a> {
    pub weights: &'a Weights,
    pub pools: &'a Pools,
    pub device: DeviceId,
    pub loading: Loading,
    /// Whether chunks are mapped from their file where they can be.
    pub maps: bool,
}

impl ChunkLoader<'_> {
    pub fn load(&self, chunks: &[Chunk]) -> Result<LoadedChunks> {
        let loaded = self.allocate(chunks).context(|| "no room for the weights")?;
        let (to_read, host) = (self.weights_to_read(chunks), self.weights.devices.host());
        let uploaded = chunks.iter().filter(|chunk| self.device != host && self.unified(chunk).is_none());
        let first_slice = |&weight| slices(self.weights.readable(weight), UPLOAD_BYTES).first()?.bytes().ok();
        let largest = uploaded.flat_map(|chunk| &chunk.weights).filter_map(first_slice).max();
        let on_host = |bytes| self.pools[host].alloc(bytes).context(|| "no room to load the weights");
        let staging = on_host(self.weights.loader().staging_bytes(&to_read))?;
        let packed = on_host(largest.unwrap_or(0))?;
        if self.loading == Loading::DryRun {
            return Ok(loaded);
        }

        let bytes: usize = chunks.iter().map(|chunk| chunk.bytes).sum();
        let name = self.weights.devices[self.device].name();
        let _span = (bytes > 0).then(|| tracing::info_span!("weights", device = name, bytes).entered());
        loaded.blocks.iter().try_for_each(|block| block.wait(Access::Write))?;
        let (mapped, read): (Vec<_>, Vec<_>) =
            chunks.iter().zip(&loaded.ranges).partition(|(chunk, _)| self.is_mapped(chunk));
        self.verify(&mapped)?;
        if self.device == host {
            let ranges: Vec<_> = read.into_iter().flat_map(|(chunk, &range)| self.targets(chunk, range)).collect();
            // SAFETY: the blocks are fresh and ours alone, and the ranges are disjoint.
            unsafe { self.weights.loader().load(&to_read, &ranges, staging.range()) }?;
        } else {
            // SAFETY: all the blocks are fresh and ours alone, and `packed` holds the largest slice.
            let fill = |(chunk, &range)| unsafe { self.fill(chunk, range, packed.range(), staging.range()) };
            let filled = read.into_iter().try_for_each(fill);
            // The end of the last mapping may still be queued. With nothing to load, no kernel is worth waiting for.
            if bytes > 0 { filled.and(self.weights.devices[self.device].finish()) } else { filled }?;
        }
        Ok(loaded)
    }

    /// What maps the chunk's memory, if that is unified. How an image lies in memory is known only to its driver.
    fn unified(&self, chunk: &Chunk) -> Option<&dyn Unified> {
        self.weights.devices[self.device].global().unified().filter(|_| chunk.image.is_none())
    }

    /// The part of a chunk's `range` that each of its weights takes.
    fn targets(&self, chunk: &Chunk, range: MemoryRange) -> impl Iterator<Item = MemoryRange> {
        let slots = chunk.weights.iter().map(|&weight| self.weights.slot(weight));
        slots.map(move |slot| range.part(slot.offset, slot.bytes))
    }

    /// Fills a chunk of a device other than the host: where it lies, or by way of `packed`.
    ///
    /// # Safety
    /// As for [`Self::upload`], for each weight of the chunk.
    unsafe fn fill(&self, chunk: &Chunk, range: MemoryRange, packed: MemoryRange, staging: MemoryRange) -> Result<()> {
        let weights = self.weights_to_read(std::slice::from_ref(chunk));
        // SAFETY: by the contract above; the weights' parts of the chunk are disjoint.
        unsafe {
            match self.unified(chunk) {
                Some(unified) => with_mapped(unified, Stream::Compute, (range, Access::Write), |on_host| {
                    self.weights.loader().load(&weights, &self.targets(chunk, on_host).collect::<Vec<_>>(), staging)
                }),
                None => std::iter::zip(&weights, self.targets(chunk, range))
                    .try_for_each(|(weight, target)| self.upload(weight, target, chunk.image, packed, staging)),
            }
        }
    }

    /// The weights of those `chunks` that are not mapped.
    pub fn weights_to_read(&self, chunks: &[Chunk]) -> Vec<Weight> {
        let ids = chunks.iter().filter(|chunk| !self.is_mapped(chunk)).flat_map(|chunk| &chunk.weights);
        ids.map(|&weight| self.weights.readable(weight).clone()).collect()
    }

    fn is_mapped(&self, chunk: &Chunk) -> bool {
        self.maps && chunk.file_offset.is_some()
    }

    fn allocate(&self, mut chunks: &[Chunk]) -> Result<LoadedChunks> {
        let (pool, mut loaded) = (&self.pools[self.device], LoadedChunks::default());
        let is_alone = |chunk: &Chunk| chunk.image.is_some() || self.is_mapped(chunk);
        let largest = if pool.budget().limit().is_some() { 0 } else { pool.driver().limits().largest_allocation };
        while let Some((first, rest)) = chunks.split_first() {
            let mut bytes = first.bytes;
            let joins = |next: &&Chunk| {
                let has_room = !is_alone(first) && !is_alone(next) && bytes + next.bytes < largest;
                bytes += if has_room { next.bytes } else { 0 };
                has_room
            };
            let (together, later) = chunks.split_at(1 + rest.iter().take_while(joins).count());
            let is_mapped = self.is_mapped(first) && self.loading == Loading::Real;
            let block = match (first.image, self.weights.section(first.weights[0]).filter(|_| is_mapped)) {
                (Some(image), _) => pool.reserve_image(image)?,
                // SAFETY: only a host's chunks are mapped, and the verifier lets no instruction write a weight.
                (None, Some(section)) => unsafe { pool.adopt(bytes, &|| section.map(bytes)) }?,
                (None, None) => pool.alloc(bytes)?,
            };
            let mut offset = 0;
            for chunk in together {
                loaded.ranges.push(block.range().part(offset, chunk.bytes));
                offset += chunk.bytes;
            }
            loaded.blocks.push(block);
            chunks = later;
        }
        Ok(loaded)
    }

    /// Packs `weight` on the host, a slice at a time, and copies it to `target`, which may be an image.
    ///
    /// # Safety
    /// The three ranges are live and unused. `target` is as large as the weight, and `packed` as its first slice.
    unsafe fn upload(
        &self,
        weight: &Weight,
        target: MemoryRange,
        image: Option<Image>,
        packed: MemoryRange,
        staging: MemoryRange,
    ) -> Result<()> {
        let (device, mut done) = (&self.weights.devices[self.device], 0);
        for slice in slices(weight, UPLOAD_BYTES) {
            let from = packed.part(0, slice.bytes()?);
            // SAFETY: a weight's slices follow each other without gaps, each in whole panels and so in whole rows of an
            // image, and each upload has finished when it returns.
            unsafe {
                self.weights.loader().load(&[slice], &[from], staging)?;
                match image.zip(device.pool().driver().images()) {
                    Some((image, images)) => {
                        images.write(target, image, done / (image.bytes() / image.height), &*from.host_bytes())
                    }
                    None => device.copy_from_host(from, target.part(done, from.bytes)),
                }?;
            }
            done += from.bytes;
        }
        Ok(())
    }

    /// Compares the weights of mapped chunks with their checksums, on the host's threads.
    fn verify(&self, mapped: &[(&Chunk, &MemoryRange)]) -> Result<()> {
        let mut units = Vec::new();
        for (chunk, range) in mapped {
            for &weight in &chunk.weights {
                let section = self.weights.section(weight).expect("a mapped weight has a section");
                let whole = range.part(self.weights.slot(weight).offset, section.bytes);
                let checksummed = section.checksum_units(0..section.bytes);
                units.extend(checksummed.map(|unit| (section, unit.start, whole.part(unit.start, unit.len()))));
            }
        }
        let failure = OnceLock::new();
        self.weights.loader().share_out(units.len(), &|index| {
            let (section, offset, range) = units[index];
            // SAFETY: the range is part of a live mapping of a file, which nothing writes.
            if let Err(error) = section.verify(offset, unsafe { &*range.host_bytes() }) {
                let _ = failure.set(error);
            }
            tracing::trace!(target: PROGRESS, bytes = range.bytes);
        });
        failure.into_inner().map_or(Ok(()), Err)
    }
}
