//! A tensor's copy in unified memory, mapped so that the CPUs read it where it lies.
//!
//! The mapping stands in for a copy on a CPU. It is only for reading, so kernels may go on reading the buffer, and it ends
//! before anything can write that, which takes `&mut` on the tensor.

use super::{Replica, SharedTensor};
use crate::device::transfer::Urgency;
use crate::memory::{Access, Block, Stream, enqueue};
use crate::{Device, Result, Scope};

pub(super) struct Mapping {
    /// The index of the replica that is mapped, which is current.
    pub source: usize,
    /// The same memory, as a copy on the CPU that first read it. No budget counts it a second time.
    pub on_host: Replica,
}

/// The stream for work that the host does not wait for, and that must follow what `access` to `block` would.
fn stream_behind(block: &Block, access: Access) -> Stream {
    if block.is_held_up(access) { Stream::Deferred } else { Stream::Copy }
}

impl SharedTensor {
    /// Has the CPUs read copies from now on, since others may write the tensor's memory unannounced.
    pub fn expose(&mut self) {
        self.unmap();
        self.is_exposed = true;
    }

    /// Starts to map a current copy for `cpu`, if there is one in unified memory. The tensor has no mapping yet, and the
    /// caller holds `filling`.
    pub(super) fn map_for(&self, cpu: &Device, urgency: Urgency) -> Result<Option<(usize, &Replica)>> {
        let mut buffers = self.current_replicas().filter(|(_, replica)| replica.block.range().bytes > 0);
        let found = buffers.find_map(|(index, replica)| Some((index, &replica.block, replica.place().unified()?)));
        let Some((source, block, unified)) = found.filter(|_| !self.is_exposed) else { return Ok(None) };
        let stream = match urgency {
            Urgency::Now => block.wait(Access::Read).map(|()| Stream::Direct)?,
            Urgency::Later => stream_behind(block, Access::Read),
        };
        let mut mapped = None;
        // SAFETY: the block is a buffer, and `enqueue` orders this after its write. Readers wait for its event, and
        // `unmap` comes before the next write.
        let map = || unsafe { unified.map(stream, block.range(), Access::Read) }.map(|range| mapped = Some(range));
        let queued = enqueue(unified, stream, [(block, Access::Read)], map);
        let Some(range) = mapped else { return queued.map(|_| None) };
        // SAFETY: the range is host memory until `end` has been called, after which this block is dropped.
        let on_host = Replica { device: cpu.clone(), scope: Scope::Global, block: unsafe { cpu.pool().borrow(range) } };
        let mapping = Box::new(Mapping { source, on_host });
        mapping.on_host.block.add_pending(Access::Write, queued.inspect_err(|_| self.end(&mapping))?);
        Ok(Some((source, &self.mapping.get_or_init(|| mapping).on_host)))
    }

    /// Ends the mapping, if there is one, without waiting. Later writes of the buffer follow that.
    #[inline]
    pub(super) fn unmap(&mut self) {
        if let Some(mapping) = self.mapping.take() {
            self.end(&mapping);
        }
    }

    #[cold]
    fn end(&self, Mapping { source, on_host }: &Mapping) {
        let source = self.replicas.get(*source).expect("a mapped replica is not dropped");
        let (unified, (block, mapped)) =
            (source.place().unified().expect("the replica was mapped"), (&source.block, &on_host.block));
        let stream = stream_behind(mapped, Access::Write);
        // SAFETY: no guard outlives the mapping, and `enqueue` orders this after its start.
        let unmap = || unsafe { unified.unmap(stream, block.range(), mapped.range()) };
        // Only a driver that has failed refuses this, and its next call says so.
        let _ = enqueue(unified, stream, [(block, Access::Read), (mapped, Access::Write)], unmap);
    }
}

impl Drop for SharedTensor {
    #[inline]
    fn drop(&mut self) {
        self.unmap();
    }
}
