//! Compiles and launches kernels.

#![allow(unsafe_code)]

use std::path::PathBuf;
use std::ptr::null;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use opencl3::kernel::{Kernel, set_kernel_arg};
use opencl3::program::Program;
use tenstow_core::memory::{MemoryRange, Stream};
use tenstow_core::{Result, error, lock};

use super::device::{ClDevice, During, FORK_GUARD};
use crate::disk_cache::CacheEntry;
use crate::kernels::{Argument, Compiled, Compiler, Grid};

/// The kernels from one flush to the next, where a device needs them. TensorFlow Lite takes as many on Mali.
const FLUSH_PERIOD: usize = 24;

pub(super) struct ClCompiler {
    pub device: Arc<ClDevice>,
    /// A description of the device and its driver, as far as a binary depends on them. It keys the kernel cache.
    pub identity: String,
    pub cache_folder: Option<PathBuf>,
}

impl ClCompiler {
    /// Builds the kernel, from the kernel cache if it is there.
    fn build(&self, source: &str) -> Result<Kernel> {
        let images = if source.contains("_IMAGE ") { "#define USES_IMAGES\n" } else { "" };
        let (quirks, options) = (self.device.quirks.definitions(), self.device.quirks.build_options());
        let text = format!("// {}\n{quirks}{images}{}{source}", self.identity, include_str!("preamble.cl"));
        let (context, entry) = (&self.device.context, CacheEntry::new(self.cache_folder.as_deref(), &text));
        let cached =
            entry.read().and_then(|binary| Program::create_and_build_from_binary(context, &[&binary], options).ok());
        if let Some(kernel) = cached.and_then(|program| Kernel::create(&program, "run").ok()) {
            return Ok(kernel);
        }
        let program = Program::create_and_build_from_source(context, &text, options);
        let program = program
            .map_err(|log| error!(Device, "the OpenCL driver cannot compile a kernel:").with_lines(log.lines()))?;
        program.get_binaries().ok().and_then(|binaries| entry.write(binaries.first()?));
        Kernel::create(&program, "run").during("clCreateKernel")
    }
}

impl Compiler for ClCompiler {
    fn gains_from_threads(&self) -> bool {
        false
    }

    fn address(&self, range: MemoryRange) -> usize {
        // A buffer itself is aligned for every type.
        range.offset
    }

    fn compile(&self, source: &str) -> Result<Arc<dyn Compiled>> {
        FORK_GUARD.check()?;
        let kernel = self.build(source)?;
        let own_limit = kernel.get_work_group_size(self.device.context.default_device());
        let largest_work_group =
            own_limit.during("clGetKernelWorkGroupInfo")?.min(self.device.quirks.largest_work_group);
        Ok(Arc::new(ClKernel { kernel: Mutex::new(kernel), largest_work_group, device: Arc::clone(&self.device) }))
    }
}

struct ClKernel {
    /// The kernel, behind a lock because setting its arguments is not thread-safe. Queuing a launch captures them.
    kernel: Mutex<Kernel>,
    largest_work_group: usize,
    device: Arc<ClDevice>,
}

impl Compiled for ClKernel {
    fn largest_work_group(&self) -> usize {
        self.largest_work_group
    }

    unsafe fn launch(&self, arguments: &[Argument<'_>], grid: Grid, stream: Stream) -> Result<()> {
        let (kernel, mut index) = (lock(&self.kernel), 0..);
        // SAFETY: each value matches its parameter, by this function's contract, and the driver copies it.
        let mut set = |bytes: &[u8]| unsafe {
            set_kernel_arg(kernel.get(), index.next().unwrap_or(0), bytes.len(), bytes.as_ptr().cast())
        };
        for argument in arguments {
            match argument {
                Argument::Buffer(range) if !self.device.quirks.has_int64 => {
                    let offset = u32::try_from(range.offset)
                        .map_err(|_| error!(TooLarge, "a device without 64-bit integers cannot reach past 4 GiB"))?;
                    set(&range.handle.to_ne_bytes()).and_then(|()| set(&offset.to_ne_bytes()))
                }
                Argument::Buffer(range) => {
                    set(&range.handle.to_ne_bytes()).and_then(|()| set(&(range.offset as u64).to_ne_bytes()))
                }
                Argument::Image(range) => set(&range.handle.to_ne_bytes()),
                Argument::Plain(bytes) => set(bytes),
            }
            .during("clSetKernelArg")?;
        }
        // SAFETY: every argument is set, and the global size is a multiple of the local one.
        let queued = unsafe {
            self.device.queue(stream)?.enqueue_nd_range_kernel(
                kernel.get(),
                1,
                null(),
                &(grid.work_groups * grid.work_group_size),
                &grid.work_group_size,
                &[],
            )
        };
        queued.during("clEnqueueNDRangeKernel")?;
        if self.device.quirks.waits_for_flush && self.device.launches.fetch_add(1, Relaxed).is_multiple_of(FLUSH_PERIOD)
        {
            tracing::trace!("flush");
            self.device.queue(stream)?.flush().during("clFlush")?;
        }
        Ok(())
    }
}
