//! Copies between any two places. Every byte that crosses to or from a device goes through here.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Device, Place};
use crate::Result;
use crate::memory::{Access, Block, MemoryRange, Pool, StagingPair, Stream, Streams, enqueue};

/// Staging alternates between two blocks, so that filling one overlaps with emptying the other. Their size does not
/// depend on the copy, so a device needs one pair, which a plan can count.
const STAGING_BYTES: usize = 1 << 20;
/// Staging shrinks down to this when memory is short.
const MIN_STAGING_BYTES: usize = 64 << 10;

/// When the host needs a copy to be done.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Urgency {
    /// The host is about to wait for the copy. So it waits for what the copy depends on too, and the copy goes on a
    /// stream where nothing else is held up.
    Now,
    /// The copy is queued behind what it depends on.
    Later,
}

/// Where a copy starts or ends.
#[derive(Clone, Copy)]
pub(crate) enum End<'a> {
    Block(Place<'a>, &'a Block),
    /// The caller's host memory.
    Borrowed(MemoryRange),
    /// Memory of a device whose work is ordered by the compute stream alone, such as a part of an arena.
    InUse(&'a Device, MemoryRange),
}

impl<'a> End<'a> {
    fn range(self) -> MemoryRange {
        match self {
            Self::Block(_, block) => block.range(),
            Self::Borrowed(range) | Self::InUse(_, range) => range,
        }
    }

    /// The device and its streams, unless the host reaches this end directly.
    fn on_device(self) -> Option<(&'a Device, &'a dyn Streams)> {
        match self {
            Self::Block(place, block) => Some((place.device, block.streams()?)),
            Self::InUse(device, _) => Some((device, device.pool().streams()?)),
            Self::Borrowed(_) => None,
        }
    }

    fn is_pinned_by(self, device: &Device) -> bool {
        matches!(self, Self::Block(place, _) if place == device.pinned())
    }

    fn block(self, access: Access) -> Option<(&'a Block, Access)> {
        if let Self::Block(_, block) = self { Some((block, access)) } else { None }
    }
}

/// Starts to copy `from` over `to`, which is as long. What is left to do when it returns is pending on their blocks,
/// and borrowed memory is finished with. If an end is [`End::InUse`], all that holds once the compute stream is drained.
///
/// # Safety
/// Both are live, and `from` is initialised, or will be by its pending write. No reference to the bytes of `to` exists,
/// and the host touches neither block afterwards without waiting for it.
pub(crate) unsafe fn copy(from: End<'_>, to: End<'_>, urgency: Urgency) -> Result<()> {
    assert_eq!(from.range().bytes, to.range().bytes);
    // SAFETY: the contract is the same.
    unsafe { copy_at(from, to, 0, urgency) }
}

/// Starts to [`copy`] `from` over the part of `to` that starts at `offset`.
///
/// # Safety
/// As for [`copy`].
pub(crate) unsafe fn copy_at(from: End<'_>, to: End<'_>, offset: usize, urgency: Urgency) -> Result<()> {
    let bytes = from.range().bytes;
    let staging = match (from.on_device(), to.on_device()) {
        _ if bytes == 0 => return Ok(()),
        (Some((source, _)), Some((target, _))) => Some(Staging::between(source, target)?),
        (Some((device, streams)), None) | (None, Some((device, streams))) => {
            let is_wanted = streams.needs_pinned_staging() && !from.is_pinned_by(device) && !to.is_pinned_by(device);
            is_wanted.then(|| Staging::pinned_or_none(device)).flatten()
        }
        (None, None) => {
            if let (End::Block(..), End::Block(place, _)) = (from, to) {
                place.device.counters().host_copied.fetch_add(bytes as u64, Relaxed);
            }
            None
        }
    };
    let mut blocks = [from.block(Access::Read), to.block(Access::Write)].into_iter().flatten();
    let stream = match (from, to) {
        (End::InUse(..), _) | (_, End::InUse(..)) => Stream::Compute,
        (End::Block(..), End::Block(..)) if urgency == Urgency::Later && staging.is_none() => {
            if blocks.any(|(block, access)| block.is_held_up(access)) { Stream::Deferred } else { Stream::Copy }
        }
        // The host takes part in a copy of borrowed or staged memory, so that cannot be left for later.
        _ => blocks.try_for_each(|(block, access)| block.wait(access)).map(|()| Stream::Direct)?,
    };
    // SAFETY: this function's contract is the same, and staging blocks are ours alone.
    let step = |from, to, offsets, bytes| unsafe { copy_directly(from, to, offsets, bytes, stream) };
    let Some(Staging { place, pair: StagingPair { blocks, .. } }) = &staging else {
        return step(from, to, [0, offset], bytes);
    };

    let size = blocks[0].range().bytes;
    let stage = |piece: usize| End::Block(*place, &blocks[piece % 2]);
    let range = |piece: usize| -> Range<usize> { piece * size..bytes.min((piece + 1) * size) };
    // Whichever half of the way the device does is queued before the host starts on the other half of its piece.
    let (pieces, lead) = (bytes.div_ceil(size), usize::from(from.on_device().is_some()));
    for round in 0..pieces + lead {
        if round < pieces {
            step(from, stage(round), [range(round).start, 0], range(round).len())?;
        }
        if let Some(piece) = round.checked_sub(lead) {
            step(stage(piece), to, [0, offset + range(piece).start], range(piece).len())?;
        }
    }
    Ok(())
}

/// The sizes of staging block to try, the best first.
fn staging_sizes() -> impl Iterator<Item = usize> {
    std::iter::successors(Some(STAGING_BYTES), |size| Some(size / 2)).take_while(|&size| size >= MIN_STAGING_BYTES)
}

/// The pinned memory that staging holds on a device that needs it, and that may pin `cap` bytes.
pub(crate) fn staging_bytes(cap: Option<usize>) -> usize {
    staging_sizes().map(|size| 2 * size).find(|&bytes| cap.is_none_or(|cap| bytes <= cap)).unwrap_or(0)
}

struct Staging<'a> {
    place: Place<'a>,
    pair: StagingPair<'a>,
}

impl<'a> Staging<'a> {
    /// Reserves a pair of blocks from `pool`, which is one of `device`'s. They are smaller if room is short.
    fn reserve(device: &'a Device, pool: &'a Arc<Pool>) -> Result<Self> {
        let pair = |size| Ok(Self { place: device.pinned(), pair: pool.reserve_staging(size)? });
        staging_sizes().skip(1).fold(pair(STAGING_BYTES), |outcome, size| outcome.or_else(|_| pair(size)))
    }

    /// Reserves pinned staging if there is room. Without any, the driver copies from and to pageable memory,
    /// which is slower. So a full device still lets data out.
    fn pinned_or_none(device: &'a Device) -> Option<Self> {
        let staging = Self::reserve(device, device.pinned().pool()).ok();
        device.counters().pageable_stagings.fetch_add(staging.is_none().into(), Relaxed);
        staging
    }

    /// Reserves the staging for a copy between two devices, from either of them.
    fn between(source: &'a Device, target: &'a Device) -> Result<Self> {
        let lent_by = |device: &'a Device| {
            Self::reserve(device, device.pinned().pool()).or_else(|_| {
                let pageable = Self::reserve(device, device.pageable_pool())?;
                device.counters().pageable_stagings.fetch_add(1, Relaxed);
                Ok(pageable)
            })
        };
        lent_by(source).or_else(|refusal| lent_by(target).map_err(|_| refusal))
    }
}

/// Copies `bytes` bytes between the given offsets of two ends, at most one of which is memory of the device
/// whose `stream` does the copy.
///
/// # Safety
/// As for [`copy`].
unsafe fn copy_directly(
    from: End<'_>,
    to: End<'_>,
    [from_offset, to_offset]: [usize; 2],
    bytes: usize,
    stream: Stream,
) -> Result<()> {
    let (source, target) = (from.range().part(from_offset, bytes), to.range().part(to_offset, bytes));
    let mut blocks = [from.block(Access::Read), to.block(Access::Write)].into_iter().flatten();
    let uploads = to.on_device().is_some();
    let (remote, local) = if uploads { (to, from) } else { (from, to) };
    let Some((device, streams)) = remote.on_device() else {
        blocks.try_for_each(|(block, access)| block.wait(access))?;
        // SAFETY: both ranges are in bounds and belong to different owners, and nothing is pending on them.
        unsafe { target.host_bytes().cast::<u8>().copy_from_nonoverlapping(source.host_bytes().cast(), bytes) };
        return Ok(());
    };
    // SAFETY: the ranges are in bounds. `enqueue` orders the copy after other work on the blocks and makes it pending
    // on them, which keeps their memory. Other ends are waited for: below, or by the caller, who drains the stream.
    let queue = || unsafe {
        match uploads {
            true => streams.upload(stream, source.host_bytes().cast(), target),
            false => streams.download(stream, source, target.host_bytes().cast()),
        }
    };
    match (remote, local) {
        (End::InUse(..), End::Borrowed(_)) => queue()?,
        (_, End::Borrowed(_)) => {
            enqueue(streams, stream, blocks, queue).and_then(|event| event.wait()).inspect_err(|_| {
                // The copy may have been queued all the same.
                let _ = streams.finish(stream);
            })?
        }
        _ => drop(enqueue(streams, stream, blocks, queue)?),
    }
    let counters = device.counters();
    (if uploads { &counters.uploaded } else { &counters.downloaded }).fetch_add(bytes as u64, Relaxed);
    Ok(())
}
