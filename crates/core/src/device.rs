//! Opened devices, and the places in them.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::memory::transfer::{self, End};
use crate::memory::{Block, Budget, Checks, Driver, DryDriver, HostDriver, ImageLimits, MemoryRange, Pool, Spare};
use crate::{Backend, Result};

/// A device that can be opened.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// The name that opens it.
    pub name: String,
    /// The hardware, in words.
    pub description: String,
    /// Its cores or compute units.
    pub compute_units: usize,
    /// Its memory.
    pub limits: crate::memory::Limits,
}

/// What a back end provides to open a device with.
#[derive(Clone)]
pub struct Hardware {
    /// The device's name, such as `opencl:0`.
    pub name: String,
    /// Its own memory.
    pub memory: Arc<dyn Driver>,
    /// Host memory that it has pinned.
    pub pinned: Arc<dyn Driver>,
    /// Its kernels.
    pub backend: Arc<dyn Backend>,
}

/// What the user allows a device to hold.
#[derive(Clone, Copy, Debug, Default)]
pub struct DeviceOptions {
    /// All its memory together.
    pub total: Option<usize>,
    /// The pinned part of that.
    pub pinned: Option<usize>,
    /// Whether models use textures; by default, if the kind of device suits them.
    pub textures: Option<bool>,
    /// The widest and tallest texture, if that is less than the device allows.
    pub texture_extent: Option<usize>,
    /// Whether weights are read even from a file that could be mapped.
    pub never_maps: bool,
}

/// The bytes that have been moved for a device since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// From the host to the device.
    pub uploaded_bytes: u64,
    /// From the device to the host.
    pub downloaded_bytes: u64,
    /// From another copy in host memory to one of the device's in host memory.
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
    images: Option<ImageLimits>,
    /// The pinned memory that its copies from and to pageable memory go through.
    staging_bytes: usize,
    global: Arc<Pool>,
    pinned: Arc<Pool>,
    pageable: Arc<Pool>,
    backend: Arc<dyn Backend>,
    counters: Counters,
}

/// An opened device: its pools, which share a budget of its own, and its kernels. Clones share them.
#[derive(Clone)]
pub struct Device(Arc<Opened>);

impl Device {
    /// Puts a budget and pools over `hardware`.
    pub fn new(Hardware { name, memory, pinned, backend }: Hardware, limits: DeviceOptions) -> Self {
        let budget = Budget::new(limits.total);
        let pool = |name: &str, driver, cap| Pool::new(name, driver, &budget, cap, Checks::requested());
        let images =
            memory.images().map(|images| images.limits()).filter(|own| limits.textures.unwrap_or(own.preferred));
        let extent = limits.texture_extent.unwrap_or(usize::MAX);
        let is_staged = memory.streams().is_some_and(|streams| streams.needs_pinned_staging());
        Self(Arc::new(Opened {
            images: images.map(|own| ImageLimits {
                width: own.width.min(extent),
                height: own.height.min(extent),
                ..own
            }),
            is_host: memory.streams().is_none(),
            maps_weights: memory.streams().is_none() && !limits.never_maps,
            staging_bytes: if is_staged { transfer::staging_bytes(limits.pinned) } else { 0 },
            global: pool(&name, memory, None),
            pinned: pool(&format!("the pinned memory of {name}"), pinned, limits.pinned),
            pageable: pool(&format!("the staging of {name}"), Arc::new(HostDriver), None),
            backend,
            counters: Counters::default(),
            name,
        }))
    }

    /// The name that opens it, such as `cpu`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The pool of its own memory.
    #[inline]
    pub fn pool(&self) -> &Arc<Pool> {
        &self.0.global
    }

    /// Its kernels.
    pub fn backend(&self) -> &dyn Backend {
        &*self.0.backend
    }

    /// Its own memory.
    #[inline]
    pub fn global(&self) -> Place<'_> {
        Place { device: self, scope: Scope::Global }
    }

    /// Host memory that it has pinned.
    pub fn pinned(&self) -> Place<'_> {
        Place { device: self, scope: Scope::Pinned }
    }

    /// The limits of the textures that models use here, if they use any.
    pub fn textures(&self) -> Option<ImageLimits> {
        self.0.images
    }

    /// Whether it uses packed weights where their file is mapped.
    pub fn maps_weights(&self) -> bool {
        self.0.maps_weights
    }

    /// Blocks until its kernels have finished.
    pub fn finish(&self) -> Result<()> {
        self.pool().drain()
    }

    /// Copies between `range` of this device and host memory, after the kernels so far, and waits for that.
    ///
    /// # Safety
    /// Both are live, as long as each other, and used by nothing else meanwhile; the source is initialised.
    #[allow(unsafe_code)]
    pub unsafe fn exchange(&self, range: MemoryRange, host: MemoryRange, uploads: bool) -> Result<()> {
        let (own, host) = (End::InUse(self, range), End::Borrowed(host));
        // SAFETY: by the contract above; the stream is drained before either is let go.
        let queued = unsafe { if uploads { transfer::copy(host, own) } else { transfer::copy(own, host) } };
        self.finish().and(queued)
    }

    /// A block of its own memory with `bytes` on their way into it. A large one is filled on the copy stream, beside
    /// whatever kernels are running.
    #[allow(unsafe_code)]
    pub fn upload(&self, bytes: &[u8]) -> Result<Block> {
        let block = self.pool().reserve(bytes.len())?;
        // SAFETY: the slice is initialised, and the block is new, so nothing refers to its bytes.
        unsafe { transfer::copy(End::Borrowed(MemoryRange::of_host(bytes)), End::Block(self.global(), &block)) }?;
        Ok(block)
    }

    /// What has been moved so far.
    pub fn traffic(&self) -> Traffic {
        let counters = self.counters();
        Traffic {
            uploaded_bytes: counters.uploaded.load(Relaxed),
            downloaded_bytes: counters.downloaded.load(Relaxed),
            host_copied_bytes: counters.host_copied.load(Relaxed),
            pageable_stagings: counters.pageable_stagings.load(Relaxed),
        }
    }

    /// Gives back what its pools have cached, and the arenas of sessions that are not running.
    pub fn trim(&self) {
        while self.pool().budget().reclaim(Spare::Arenas) {}
    }

    /// An empty pool that behaves as this device's would, but has no memory behind it and has this limit. Its budget
    /// starts with the staging, which a real run takes at its first copy and then keeps.
    pub fn rehearsal_pool(&self, limit: Option<usize>, checks: Checks) -> Arc<Pool> {
        let mut limits = self.pool().driver().limits();
        limits.largest_allocation = isize::MAX as usize;
        let budget = Budget::new(limit);
        budget.try_take(self.0.staging_bytes);
        Pool::new(self.name(), Arc::new(DryDriver(limits)), &budget, None, checks)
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

/// A kind of memory within a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    /// The device's own buffers.
    Global,
    /// Host memory that the device has pinned.
    Pinned,
    /// An image that holds `[a, b, c, d, 4]` as `abc` rows of `d` texels.
    Texture,
    /// An image that holds `[a, b, c, d, 4]` as `ab` rows of `cd` texels.
    TextureNhwc,
    /// An image that holds `[a, b, c, d, 4]` as `a` rows of `bcd` texels.
    TextureWeight,
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Global => "global",
            Self::Pinned => "pinned",
            Self::Texture => "texture",
            Self::TextureNhwc => "texture-nhwc",
            Self::TextureWeight => "texture-weight",
        })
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
    /// The pool that its blocks come from.
    #[inline]
    pub fn pool(self) -> &'a Arc<Pool> {
        match self.scope {
            Scope::Pinned => &self.device.0.pinned,
            _ => &self.device.0.global,
        }
    }

    /// Whether the host reads and writes it directly.
    #[inline]
    pub fn is_host(self) -> bool {
        self.scope == Scope::Pinned || self.device.0.is_host
    }
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.scope == Scope::Pinned { "the pinned memory of " } else { "" }, self.device.name())
    }
}
