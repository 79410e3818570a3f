//! Opening devices.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tenstow_core::memory::{Budget, Driver, HostDriver};
use tenstow_core::{
    DeviceOptions, Devices, Hardware, Precision, Result, Traffic, WithContext, bail, ensure, sys, text,
};
use tenstow_cpu::{CpuBackend, Isa, default_thread_count};
use tenstow_gpu::{DRIVERS, GpuDriver, GpuOptions};

use crate::loaded_files::LoadedFiles;
use crate::ops::Caches;
use crate::{MemoryLimit, Place, Pool};

const MAX_THREADS: usize = 1024;

/// An opened device, with its memory budget. Clones share it.
#[derive(Clone)]
pub struct Device {
    pub(crate) core: tenstow_core::Device,
    /// Where host fallbacks run: the device itself, or a CPU that was opened with it.
    pub(crate) host: tenstow_core::Device,
    pub(crate) ops: Arc<Caches>,
    /// The compiled operations of `host`.
    pub(crate) host_ops: Arc<Caches>,
    pub(crate) files: Arc<LoadedFiles>,
    /// Keeps the device within reach of [`DeviceBuilder::open_shared`], which holds it weakly.
    pub(crate) _shared: Option<Arc<Device>>,
}

impl Device {
    /// The CPU, with no memory limit and as many threads as the process may use. Each call opens it anew.
    pub fn cpu() -> Self {
        let isa = Isa::detect().unwrap_or_else(|_| Isa::available()[0]);
        Self::builder("cpu").open_on(CpuBackend::new(isa, default_thread_count()), None, &Budget::new(None))
    }

    /// Starts to open the device called `name`: `cpu`, `opencl:N` or `cuda:N`. Without a number it is the first.
    ///
    /// ```
    /// let device = tenstow::Device::builder("cpu").threads(2).memory_limit(64 << 20).open()?;
    /// assert_eq!(device.memory().limit_bytes, Some(64 << 20));
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    pub fn builder(name: &str) -> DeviceBuilder {
        // Pinned pages cannot be swapped out, so an unbounded amount of them could starve the machine.
        let pinned = if cfg!(feature = "pinned-memory") { HostDriver.limits().total_bytes / 4 } else { 0 };
        DeviceBuilder {
            name: name.into(),
            limit: None,
            threads: None,
            winograd: true,
            gpu: GpuOptions::default(),
            limits: DeviceOptions { pinned: Some(pinned), ..DeviceOptions::default() },
        }
    }

    /// The devices of this machine, and for each back end that has none, an error that says what to install.
    pub fn list() -> Vec<Result<DeviceInfo>> {
        let mut found = vec![CpuBackend::describe()];
        for driver in DRIVERS {
            match (driver.list)().context(|| format!("{} is unavailable", driver.name)) {
                Ok(devices) => found.extend(devices.into_iter().map(Ok)),
                Err(reason) => found.push(Err(reason)),
            }
        }
        let public = |tenstow_core::DeviceInfo { name, description, compute_units, limits }| {
            let (total_bytes, largest_allocation_bytes) = (limits.total_bytes, limits.largest_allocation);
            DeviceInfo { name, description, compute_units, total_bytes, largest_allocation_bytes }
        };
        found.into_iter().map(|device| device.map(public)).collect()
    }

    /// Whether the library that devices of this kind need is installed: `cpu`, `opencl` or `cuda`. Unlike
    /// [`Device::list`] it starts no driver, so it is cheap, and there may still be no such device.
    pub fn has_driver(kind: &str) -> bool {
        kind == "cpu" || DRIVERS.iter().any(|driver| driver.name == kind && (driver.is_installed)())
    }

    /// The name that opens the device.
    pub fn name(&self) -> &str {
        self.core.name()
    }

    /// The CPU that was opened with the device, which loads its weights and runs the nodes that it does not support. A CPU
    /// is its own host.
    pub fn host(&self) -> Self {
        Self { core: self.host.clone(), ops: Arc::clone(&self.host_ops), ..self.clone() }
    }

    /// The pool of the device's own memory.
    pub fn pool(&self) -> Pool<'_> {
        Place::from(self).pool()
    }

    /// What the device's models, sessions, tensors and buffers hold between them, pinned memory and staging included.
    pub fn memory(&self) -> MemoryStats {
        let budget = self.core.pool().budget();
        MemoryStats { reserved_bytes: budget.held(), peak_bytes: budget.peak(), limit_bytes: budget.limit() }
    }

    /// The bytes that have been moved for the device since it was opened.
    pub fn traffic(&self) -> Traffic {
        self.core.traffic()
    }

    /// Waits for all that is [queued](crate#queued-work) on the device. A read waits by itself, so this is for timing,
    /// and for another library or stream that uses the device's memory.
    ///
    /// # Errors
    /// The first error of queued work that no read has given yet. The device works afterwards, unless its driver has
    /// failed.
    pub fn synchronize(&self) -> Result<()> {
        self.core.synchronize()
    }

    /// Gives back all the memory that is only cached, and the arenas of sessions that are not running and have not reserved them.
    pub fn trim(&self) {
        self.ops.clear();
        self.core.trim();
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.core == other.core
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}

/// The settings with which a [`Device`] opens.
#[derive(Clone, Debug)]
#[must_use]
pub struct DeviceBuilder {
    pub(crate) name: String,
    pub(crate) limit: Option<MemoryLimit>,
    threads: Option<usize>,
    winograd: bool,
    gpu: GpuOptions,
    pub(crate) limits: DeviceOptions,
}

impl DeviceBuilder {
    /// The number of threads that compute on the CPU, the caller's included. The default is what the process's
    /// affinity and cgroup allow.
    pub fn threads(self, count: usize) -> Self {
        Self { threads: Some(count), ..self }
    }

    /// The most bytes that the device may hold, its pinned memory and staging included. Weights that don't fit are
    /// streamed from their files, and a run waits for others if that helps. Whatever would still pass the limit fails with
    /// [`OverLimit`](crate::ErrorKind::OverLimit).
    pub fn memory_limit(self, bytes: usize) -> Self {
        self.limit(MemoryLimit::Bytes(bytes))
    }

    /// Sets the [memory limit](Self::memory_limit) to one that may have come from text, and may be automatic.
    pub fn limit(self, limit: MemoryLimit) -> Self {
        Self { limit: Some(limit), ..self }
    }

    /// Whether convolutional layers keep their tensors and weights in textures, if the device has any. By default they do
    /// on GPUs that share the host's memory.
    pub fn textures(mut self, wanted: bool) -> Self {
        self.limits.textures = Some(wanted);
        self
    }

    /// Whether the CPU uses the weights of a `.stow` file where they are mapped, as it does by default. If not, it reads them:
    /// each process then has its own copy, and the file may change once a session has been made.
    pub fn map_weights(mut self, wanted: bool) -> Self {
        self.limits.never_maps = !wanted;
        self
    }

    /// The widest and tallest texture, in texels, if that should be less than the device allows. A larger tensor within
    /// a model is a buffer.
    pub fn texture_limit(mut self, texels: usize) -> Self {
        self.limits.texture_extent = Some(texels);
        self
    }

    /// The precision of the matmuls and convolutions of the ONNX models that are loaded on the device. With
    /// [`Precision::BF16`] or [`Precision::F16`] their `float32` weights take half the memory, and the device may round the
    /// other factor too. A phone's GPU also sums short runs of products in `float16`. A `.stow` file keeps the precision
    /// that it was compiled with.
    ///
    /// ```
    /// let device = tenstow::Device::builder("cpu").precision(tenstow::Precision::F16).open()?;
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    pub fn precision(mut self, precision: Precision) -> Self {
        (self.limits.precision, self.gpu.precision) = (precision, precision);
        self
    }

    /// Whether a CUDA device multiplies float matrices through cuBLAS where that is installed, as it does by default.
    pub fn cublas(mut self, wanted: bool) -> Self {
        self.gpu.cublas = wanted;
        self
    }

    /// Whether cuBLAS may round the factors of a product to TF32, which keeps 10 of their 23 bits of mantissa, so as to
    /// use the tensor cores of Ampere and later cards. By default it may not.
    pub fn tf32(mut self, allowed: bool) -> Self {
        self.gpu.tf32 = allowed;
        self
    }

    /// Whether a CUDA device replays the launches that repeat from run to run as CUDA graphs, as it does by default. While
    /// one is recorded, a wait for the whole card by another thread, such as `cudaDeviceSynchronize`, fails.
    pub fn cuda_graphs(mut self, wanted: bool) -> Self {
        self.gpu.graphs = wanted;
        self
    }

    /// The folder in which a GPU keeps its compiled kernels, so that later processes need not compile them. It is made when
    /// it is first needed, and if it cannot be written, nothing is kept. The default, also for an empty path, is
    /// `TENSTOW_CACHE_DIR`, or else `tenstow` in the user's cache folder. Android has none: pass the app's `getCodeCacheDir()`.
    pub fn cache_folder(mut self, folder: impl AsRef<Path>) -> Self {
        self.gpu.cache_folder = Some(folder.as_ref().into());
        self
    }

    /// Whether the CPU may convolve by Winograd's method, as it does by default. That is faster, but a huge value, an
    /// infinity or NaN can then spoil outputs that lie near its windows.
    pub fn winograd(self, allowed: bool) -> Self {
        Self { winograd: allowed, ..self }
    }

    /// Opens the device.
    pub fn open(self) -> Result<Device> {
        self.open_within(None)
    }

    /// Opens the device on `budget`, or else on a new one.
    pub(crate) fn open_within(&self, budget: Option<Arc<Budget>>) -> Result<Device> {
        let threads = self.threads.unwrap_or_else(|| default_thread_count().min(MAX_THREADS));
        ensure!(
            (1..=MAX_THREADS).contains(&threads),
            InvalidInput,
            "expected 1 to {MAX_THREADS} threads, but got {threads}"
        );
        let gpu = self.on_gpu(|driver, index| (driver.open)(index, &self.gpu))?;
        let budget = match budget {
            Some(budget) => budget,
            // A GPU is open by now, so the memory of its context is not taken for free.
            None => Budget::new(self.limit.map(|limit| limit.bytes(|| self.free_bytes())).transpose()?),
        };
        Ok(self.open_on(CpuBackend::new(Isa::detect()?, threads).with_winograd(self.winograd), gpu, &budget))
    }

    fn free_bytes(&self) -> Result<usize> {
        let on_host = || sys::available_memory().unwrap_or_else(|| HostDriver.limits().total_bytes);
        Ok(self.on_gpu(|driver, index| (driver.free_bytes)(index))?.unwrap_or_else(on_host))
    }

    /// The same settings, with the one name that the device has: `cuda:0` for `cuda`.
    pub(crate) fn with_full_name(self) -> Result<Self> {
        let name = self.on_gpu(|driver, index| Ok(format!("{}:{index}", driver.name)))?;
        Ok(Self { name: name.unwrap_or(self.name), ..self })
    }

    /// Whether all the settings are equal.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        let Self { name, limit, threads, winograd, gpu, limits } = self;
        (name, limit, threads, winograd, gpu, limits)
            == (&other.name, &other.limit, &other.threads, &other.winograd, &other.gpu, &other.limits)
    }

    /// Calls `work` with the device's driver and its index there, unless it is the CPU.
    fn on_gpu<T>(&self, work: impl FnOnce(&GpuDriver, usize) -> Result<T>) -> Result<Option<T>> {
        let outcome =
            (self.name != "cpu").then(|| find_gpu(&self.name).and_then(|(driver, index)| work(driver, index)));
        outcome.transpose().context(|| format!("cannot open device '{}'", self.name))
    }

    fn open_on(&self, cpu: CpuBackend, gpu: Option<Hardware>, budget: &Arc<Budget>) -> Device {
        let open = |hardware| tenstow_core::Device::on_budget(hardware, self.limits, budget);
        let host = match gpu {
            Some(_) => tenstow_core::Device::new(cpu.into_hardware(), Device::builder("cpu").limits),
            None => open(cpu.into_hardware()),
        };
        let cpu_ops = Arc::<Caches>::default();
        let (core, ops) = match gpu {
            Some(gpu) => (open(gpu), Arc::default()),
            None => (host.clone(), Arc::clone(&cpu_ops)),
        };
        Device { core, host, ops, host_ops: cpu_ops, files: Arc::default(), _shared: None }
    }
}

/// The devices of a program that runs on `named`, which is not empty.
pub(crate) fn with_host(named: &[&Device]) -> Devices {
    Devices::new(named.iter().map(|device| device.core.clone()).collect(), || named[0].host.clone())
}

fn find_gpu(name: &str) -> Result<(&'static GpuDriver, usize)> {
    let (kind, number) = name.split_once(':').unwrap_or((name, "0"));
    let Some(driver) = DRIVERS.iter().find(|driver| driver.name == kind) else {
        let kinds = DRIVERS.iter().map(|driver| format!("{}[:N]", driver.name));
        bail!(Device, "this build has {}", text::list(["cpu".into()].into_iter().chain(kinds)));
    };
    let devices = (driver.list)()?;
    match number.parse().ok().filter(|&index| index < devices.len()) {
        Some(index) => Ok((driver, index)),
        None => bail!(Device, "this machine has {}", text::list(devices.iter().map(|device| &device.name))),
    }
}

/// A device that can be opened.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The name that [`Device::builder`] takes.
    pub name: String,
    /// The hardware, in words.
    pub description: String,
    /// The number of the device's compute units; for the CPU, the cores that this process may use.
    pub compute_units: usize,
    /// The size of all the device's memory.
    pub total_bytes: usize,
    /// The size of the device's largest single allocation.
    pub largest_allocation_bytes: usize,
}

/// A device's budget at one moment. [`Pool::stats`] has the details.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// What the device holds, with padding and cached blocks. The limit bounds this.
    pub reserved_bytes: usize,
    /// The most bytes that the device has ever held.
    pub peak_bytes: usize,
    /// The limit, if one was set.
    pub limit_bytes: Option<usize>,
}
