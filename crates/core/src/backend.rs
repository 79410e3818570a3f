//! What the compiler and the VM know of a back end.

#![allow(unsafe_code)]

use std::sync::Arc;

use crate::memory::{MemoryRange, Stream};
use crate::primitive::{Launch, Packing, Primitive};
use crate::{DType, Error, Layout, Result, Source, byte_size, error};

/// A constant as a device will hold it: a view of a source, made dense and then packed.
#[derive(Clone)]
pub struct Weight {
    /// Where the bytes come from.
    pub source: Arc<dyn Source>,
    /// The type of the weight's elements.
    pub dtype: DType,
    /// The view of the source.
    pub layout: Layout,
    /// The arrangement on the device.
    pub packing: Packing,
}

impl Weight {
    /// The bytes that the weight takes on the device.
    pub fn bytes(&self) -> Result<usize> {
        let mut shape = self.layout.shape.clone();
        if let Packing::Panels { width, batch_axes, .. } = self.packing
            && let Some((columns, rows)) = shape.get_mut(batch_axes..).and_then(<[_]>::split_last_mut)
        {
            *columns = columns.next_multiple_of(width);
            let depth = byte_size(DType::U8, rows)?.next_multiple_of(self.packing.adjacent_rows(self.dtype));
            rows.fill(1);
            shape.push(depth);
        }
        byte_size(self.dtype, &shape)
    }
}

/// The kernels of one device.
pub trait Backend: Send + Sync {
    /// The arrangement that suits a constant of this type and shape as the input of `primitive` at `position`. That is
    /// its weights, or the scales or zero points of block-quantised ones.
    fn packing(&self, primitive: &Primitive, position: usize, dtype: DType, shape: &[usize]) -> Packing;

    /// Why the device cannot run `primitive` on operands of these types and up to this rank, if it cannot.
    fn declines(&self, _primitive: &Primitive, _dtypes: &[DType], _rank: usize) -> Option<String> {
        None
    }

    /// Does all the work for a launch that depends only on shapes. It touches no device memory.
    fn prepare(&self, launch: Launch<'_>) -> Result<Box<dyn Kernel>>;

    /// [Prepares](Backend::prepare) a launch with at most `scratch_bytes` of scratch, or as little as it can, however much
    /// slower that is.
    fn prepare_within(&self, launch: Launch<'_>, _scratch_bytes: usize) -> Result<Box<dyn Kernel>> {
        self.prepare(launch)
    }

    /// The weight loader, if this is a host's back end.
    fn loader(&self) -> Option<&dyn Loader> {
        None
    }

    /// What records launches, if the device can replay many for the price of one.
    fn recorder(&self) -> Option<&dyn Recorder> {
        None
    }
}

/// Records launches, as a CUDA graph does.
pub trait Recorder {
    /// Records what `launches` puts on [`Stream::Recording`]. Nothing runs, and so nothing is lost by a failure.
    fn record(&self, launches: &mut dyn FnMut() -> Result<()>) -> Result<Box<dyn Recording>>;
}

/// Launches with the memory that they were given.
pub trait Recording: Send {
    /// Queues the launches on the compute stream, in their order.
    ///
    /// # Safety
    /// The kernels still exist, and each launch meets the contract of [`Kernel::launch`] with the same memory.
    unsafe fn replay(&self) -> Result<()>;
}

/// Arranges weights in host memory.
pub trait Loader {
    /// Calls `task` for each number below `count`, on the host's threads.
    fn share_out(&self, count: usize, task: &(dyn Fn(usize) + Sync));

    /// The host's kernels, for weights that are computed as they are read.
    fn backend(&self) -> Arc<dyn Backend>;

    /// The staging that [`Loader::load`] can use for these weights. It is over `most` only if less would not do.
    fn staging_within(&self, weights: &[Weight], most: usize) -> usize;

    /// The staging to load these weights with, which is in proportion to them.
    fn staging_bytes(&self, weights: &[Weight]) -> usize {
        let bytes = weights.iter().map(|weight| weight.bytes().unwrap_or(usize::MAX)).fold(0, usize::saturating_add);
        self.staging_within(weights, bytes.saturating_mul(2))
    }

    /// Reads each weight from its source into its range.
    ///
    /// # Safety
    /// All ranges are live, disjoint host memory that nothing else uses during the call.
    unsafe fn load(&self, weights: &[Weight], ranges: &[MemoryRange], staging: MemoryRange) -> Result<()>;
}

/// The memory of one launch.
#[derive(Clone, Copy, Debug, Default)]
pub struct Memory<'a> {
    /// The storages of the launch's inputs and then of its outputs.
    pub operands: &'a [MemoryRange],
    /// The kernel's working memory.
    pub scratch: MemoryRange,
    /// Where a kernel that runs later reports a [`BadIndex`], if [`Kernel::reports_later`].
    pub report: MemoryRange,
    /// The number by which that report names the launch.
    pub step: u32,
    /// The stream of the launch. That is the compute stream, unless the launch is a copy or is being recorded.
    pub stream: Stream,
}

/// An index that was out of range. On a device it is four `u32`s, all zero while there is none.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct BadIndex {
    /// One more than the launch's number.
    pub step: u32,
    /// The size of the axis, or [`BadIndex::START`] plus the last start at which new rows fit a KV cache.
    pub size: u32,
    /// The index.
    pub index: i64,
}

impl BadIndex {
    /// The bit of `size` which says that the index is the start of new rows in a KV cache.
    pub const START: u32 = 1 << 31;

    /// The position that `index` means on an axis of `size`, where a negative one counts from the end.
    #[inline]
    pub fn resolve(index: i64, size: usize) -> Result<usize> {
        let from_start = if index < 0 { index + size as i64 } else { index } as usize;
        if from_start < size { Ok(from_start) } else { Err(Self::error(index, size)) }
    }

    /// The error for `index` on an axis of `size`.
    pub fn error(index: i64, size: usize) -> Error {
        let range = if size == 0 { "none".into() } else { format!("0 to {}, or -{size} to -1", size - 1) };
        error!(InvalidInput, "index {index} is out of range for an axis of size {size} (expected {range})")
    }

    /// The error for new rows of a KV cache that start at `start`, where they fit up to a start of `last`.
    pub fn start_error(start: i64, last: usize) -> Error {
        error!(InvalidInput, "new rows cannot start at position {start} of the KV cache (expected 0 to {last})")
    }

    /// The error that a device has reported.
    pub fn to_error(self) -> Error {
        match self.size.checked_sub(Self::START) {
            Some(last) => Self::start_error(self.index, last as usize),
            None => Self::error(self.index, self.size as usize),
        }
    }
}

/// A prepared launch.
pub trait Kernel: Send + Sync {
    /// The working memory that [`Kernel::launch`] needs.
    fn scratch_bytes(&self) -> usize;

    /// Whether the kernel can find a bad index after its launch has returned.
    fn reports_later(&self) -> bool {
        false
    }

    /// Whether the launch may go into a [`Recording`]: it is queued, and does the same each time.
    fn can_be_recorded(&self) -> bool {
        false
    }

    /// Compiles what the first launch would otherwise have to. Threads may do that for many kernels at once.
    fn compile_ahead(&self) {}

    /// Runs the launch, or queues it on the compute stream. On the CPU it allocates nothing unless it fails.
    ///
    /// # Safety
    /// Until it has finished, all ranges are live memory of the kernel's device, aligned for their elements. The
    /// inputs' views are initialised and nothing writes them. Nothing else uses the outputs' views or the scratch, which
    /// overlap neither each other nor an input, except as [`Primitive::may_overwrite`] allows.
    unsafe fn launch(&self, memory: Memory<'_>) -> Result<()>;
}
