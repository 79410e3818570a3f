//! Opened devices, the places in them, and the copies between those.

mod backlog;
mod list;
pub(crate) mod routes;
mod textures;
pub(crate) mod transfer;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use self::backlog::Backlog;
pub use self::backlog::{Report, Reports};
pub use self::list::{DeviceId, Devices, PerDevice, RunEnd};
pub use self::textures::TextureForm;
use self::transfer::{End, Urgency};
use crate::Precision;
use crate::memory::{Block, Budget, Driver, DryDriver, Evictable, HostDriver, ImageLimits, MemoryRange};
use crate::memory::{Event, Pool, PoolOptions, Scope, Stream, Unified};
use crate::{Backend, BadIndex, Error, Result};

/// A device that can be opened.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// The name that opens the device.
    pub name: String,
    /// The hardware, in words.
    pub description: String,
    /// The number of cores or compute units.
    pub compute_units: usize,
    /// The size of the device's memory.
    pub limits: crate::memory::Limits,
}

/// What a back end provides to open a device with.
#[derive(Clone)]
pub struct Hardware {
    /// The device's name, such as `opencl:0`.
    pub name: String,
    /// The driver of the device's own memory.
    pub memory: Arc<dyn Driver>,
    /// The driver of host memory that the device has pinned.
    pub pinned: Arc<dyn Driver>,
    /// The device's kernels.
    pub backend: Arc<dyn Backend>,
}

/// The user's settings for a device that is being opened.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DeviceOptions {
    /// The limit on the device's pinned memory, which also counts towards its budget.
    pub pinned: Option<usize>,
    /// Whether models use textures; by default, if the kind of device suits them.
    pub textures: Option<bool>,
    /// The widest and tallest texture, if that is less than the device allows.
    pub texture_extent: Option<usize>,
    /// Whether weights are read even from a file that could be mapped.
    pub never_maps: bool,
    /// What the weights of products are rounded to as a model is compiled.
    pub precision: Precision,
}

/// The bytes that have been moved for a device since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// The bytes copied from the host to the device.
    pub uploaded_bytes: u64,
    /// The bytes copied from the device to the host.
    pub downloaded_bytes: u64,
    /// The bytes copied within host memory, from another copy of a tensor to one that belongs to the device.
    pub host_copied_bytes: u64,
    /// The number of transfers that went through pageable memory because pinning was refused.
    pub pageable_stagings: u64,
}

#[derive(Default)]
pub(crate) struct Counters {
    pub uploaded: AtomicU64,
    pub downloaded: AtomicU64,
    pub host_copied: AtomicU64,
    pub pageable_stagings: AtomicU64,
}

struct Opened {
    name: String,
    is_host: bool,
    maps_weights: bool,
    precision: Precision,
    images: Option<ImageLimits>,
    models_use_textures: bool,
    backlog: Arc<Backlog>,
    /// The pinned memory that the device's copies from and to pageable memory go through.
    staging_bytes: usize,
    global: Arc<Pool>,
    pinned: Arc<Pool>,
    pageable: Arc<Pool>,
    backend: Arc<dyn Backend>,
    counters: Counters,
}

/// An opened device: its pools, which share a budget, and its kernels. Clones share them.
#[derive(Clone)]
pub struct Device(Arc<Opened>);

impl Device {
    /// Puts pools over `hardware`, with a budget of their own that has no limit.
    pub fn new(hardware: Hardware, options: DeviceOptions) -> Self {
        Self::on_budget(hardware, options, &Budget::new(None))
    }

    /// Puts pools over `hardware` that take from `budget`, as those of other devices may too.
    pub fn on_budget(hardware: Hardware, options: DeviceOptions, budget: &Arc<Budget>) -> Self {
        let Hardware { name, memory, pinned, backend } = hardware;
        let pool = |name: &str, driver, cap| Pool::new(name, driver, budget, cap, PoolOptions::from_environment());
        let (images, backlog) = (memory.images().map(|images| images.limits()), Arc::<Backlog>::default());
        budget.register(Evictable::Arenas, &backlog);
        let extent = options.texture_extent.unwrap_or(usize::MAX);
        let is_staged = memory.streams().is_some_and(|streams| streams.needs_pinned_staging());
        Self(Arc::new(Opened {
            images: images.map(|limits| ImageLimits {
                width: limits.width.min(extent),
                height: limits.height.min(extent),
                ..limits
            }),
            models_use_textures: images.is_some_and(|limits| options.textures.unwrap_or(limits.preferred)),
            backlog,
            is_host: memory.streams().is_none(),
            maps_weights: memory.streams().is_none() && !options.never_maps,
            precision: options.precision,
            staging_bytes: if is_staged { transfer::staging_bytes(options.pinned) } else { 0 },
            global: pool(&name, memory, None),
            pinned: pool(&format!("the pinned memory of {name}"), pinned, options.pinned),
            pageable: pool(&format!("the staging of {name}"), Arc::new(HostDriver), None),
            backend,
            counters: Counters::default(),
            name,
        }))
    }

    /// The name that opens the device, such as `cpu`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The pool of the device's own memory.
    #[inline]
    pub fn pool(&self) -> &Arc<Pool> {
        &self.0.global
    }

    /// The device's kernels.
    pub fn backend(&self) -> &dyn Backend {
        &*self.0.backend
    }

    /// The place that is the device's own memory.
    #[inline]
    pub fn global(&self) -> Place<'_> {
        Place { device: self, scope: Scope::Global }
    }

    /// The place that is host memory pinned by the device.
    pub fn pinned(&self) -> Place<'_> {
        Place { device: self, scope: Scope::Pinned }
    }

    /// The limits of the textures that models use here, if they use any.
    #[inline]
    pub fn textures(&self) -> Option<ImageLimits> {
        self.0.images.filter(|_| self.0.models_use_textures)
    }

    /// Whether the device uses packed weights where their file is mapped.
    pub fn maps_weights(&self) -> bool {
        self.0.maps_weights
    }

    /// What the weights of products are rounded to as a model is compiled.
    pub fn precision(&self) -> Precision {
        self.0.precision
    }

    /// Blocks until the device's kernels have finished.
    #[inline]
    pub fn finish(&self) -> Result<()> {
        self.pool().drain()
    }

    /// Blocks until all that is queued on the device has finished, and fails with an error of a queued run that no read
    /// has given yet.
    pub fn synchronize(&self) -> Result<()> {
        let Some(streams) = self.pool().streams() else { return Ok(()) };
        [Stream::Compute, Stream::Copy, Stream::Deferred, Stream::Direct]
            .into_iter()
            .try_for_each(|stream| streams.finish(stream))?;
        self.0.backlog.settle(self.pool().budget())
    }

    /// Marks the end of a run that is queued on the device, unless that is a host.
    fn mark_run_end(&self) -> Result<Option<Event>> {
        let Some(streams) = self.pool().streams() else { return Ok(None) };
        let end = Event::record(streams, Stream::Compute)?;
        self.0.backlog.add_run(end.clone()).map(|()| Some(end))
    }

    /// Takes over the `block` in which a queued run reports a bad index, and on which that run is pending. `explain`
    /// must not hold the device.
    pub fn add_report(&self, block: Block, explain: impl Fn(BadIndex) -> Error + Send + 'static) -> Arc<Report> {
        self.0.backlog.add_report(block, Box::new(explain))
    }

    /// Copies `from`, which is host memory, to `to` on this device. It follows the kernels so far, and blocks until done.
    ///
    /// # Safety
    /// Both ranges are live, equally long, and used by nothing else meanwhile. The source is initialised.
    #[allow(unsafe_code)]
    pub unsafe fn copy_from_host(&self, from: MemoryRange, to: MemoryRange) -> Result<()> {
        // SAFETY: by the contract above; the stream is drained before either range is let go.
        let queued = unsafe { transfer::copy(End::Borrowed(from), End::InUse(self, to), Urgency::Now) };
        self.finish().and(queued)
    }

    /// Copies `from` on this device to `to`, which is host memory. It follows the kernels so far, and blocks until done.
    ///
    /// # Safety
    /// Both ranges are live, equally long, and used by nothing else meanwhile. The source is initialised.
    #[allow(unsafe_code)]
    pub unsafe fn copy_to_host(&self, from: MemoryRange, to: MemoryRange) -> Result<()> {
        // SAFETY: by the contract above; the stream is drained before either range is let go.
        let queued = unsafe { transfer::copy(End::InUse(self, from), End::Borrowed(to), Urgency::Now) };
        self.finish().and(queued)
    }

    /// A block of the device's memory with `bytes` on their way into it. It is filled beside whatever kernels are
    /// running.
    #[allow(unsafe_code)]
    pub fn upload(&self, bytes: &[u8]) -> Result<Block> {
        let mut block = self.pool().reserve(bytes.len())?;
        block.swap_for_idle();
        // SAFETY: the slice is initialised, and the block is new, so nothing refers to its bytes.
        unsafe {
            transfer::copy(End::Borrowed(MemoryRange::of_host(bytes)), End::Block(self.global(), &block), Urgency::Now)
        }?;
        Ok(block)
    }

    /// The bytes that have been moved so far.
    pub fn traffic(&self) -> Traffic {
        let counters = self.counters();
        Traffic {
            uploaded_bytes: counters.uploaded.load(Relaxed),
            downloaded_bytes: counters.downloaded.load(Relaxed),
            host_copied_bytes: counters.host_copied.load(Relaxed),
            pageable_stagings: counters.pageable_stagings.load(Relaxed),
        }
    }

    /// Gives back what the device's pools have cached, and the arenas of sessions that are not running.
    pub fn trim(&self) {
        let budget = self.pool().budget().lock();
        while budget.evict(Evictable::Arenas) {}
        self.pool().driver().finish_frees();
    }

    /// An empty pool for a dry run, which behaves as this device's would under `limit` but has no memory behind it. Its
    /// budget starts with the staging, which a real run takes at its first copy and then keeps.
    pub fn dry_run_pool(&self, limit: Option<usize>, options: PoolOptions) -> Arc<Pool> {
        let mut limits = self.pool().driver().limits();
        limits.largest_allocation = isize::MAX as usize;
        let budget = Budget::new(limit);
        budget.lock().take(self.0.staging_bytes);
        Pool::new(self.name(), Arc::new(DryDriver(limits)), &budget, None, options)
    }

    /// Under a limit, takes the staging that a plan counts, so that what is allocated meanwhile leaves room for it.
    pub fn hold_staging(&self) -> Option<[Block; 2]> {
        let (pool, bytes) = (&self.0.pinned, self.0.staging_bytes / 2);
        pool.budget().limit().filter(|_| bytes > 0)?;
        // Only the blocks are kept, since the run goes on to ask this pool for more.
        pool.reserve_staging(bytes).ok().map(|pair| pair.blocks)
    }

    pub(crate) fn pageable_pool(&self) -> &Arc<Pool> {
        &self.0.pageable
    }

    pub(crate) fn counters(&self) -> &Counters {
        &self.0.counters
    }
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Somewhere that a tensor can be: a device and a scope.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place<'a> {
    /// The device.
    pub device: &'a Device,
    /// The kind of memory.
    pub scope: Scope,
}

impl<'a> Place<'a> {
    /// The pool that the place's blocks come from.
    #[inline]
    pub fn pool(self) -> &'a Arc<Pool> {
        match self.scope {
            Scope::Pinned => &self.device.0.pinned,
            _ => &self.device.0.global,
        }
    }

    /// Whether the host reads and writes the place directly.
    #[inline]
    pub fn is_host(self) -> bool {
        self.scope == Scope::Pinned || self.device.0.is_host && !self.scope.is_texture()
    }

    /// What maps the place's memory for the host, if it is a device's unified memory.
    pub fn unified(self) -> Option<&'a dyn Unified> {
        self.pool().streams().filter(|_| self.scope == Scope::Global)?.unified()
    }

    /// Whether the place is a CPU's own memory, for which any host memory can stand in.
    #[inline]
    pub fn is_cpu(self) -> bool {
        self.scope == Scope::Global && self.device.0.is_host
    }
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.scope {
            Scope::Global => f.write_str(self.device.name()),
            Scope::Pinned => write!(f, "the pinned memory of {}", self.device.name()),
            texture => write!(f, "the {texture} scope of {}", self.device.name()),
        }
    }
}
