//! Compiles and launches kernels.

#![allow(unsafe_code)]

use std::ptr::null;
use std::sync::{Arc, Mutex};

use opencl3::kernel::{Kernel, set_kernel_arg};
use opencl3::program::Program;
use tenstow_core::memory::Stream;
use tenstow_core::{Result, error, lock};

use super::device::{ClDevice, During, FORK_GUARD};
use crate::disk_cache::CacheEntry;
use crate::kernels::{Argument, Compiled, Compiler, WORK_GROUP_SIZE};

pub(super) struct ClCompiler {
    pub device: Arc<ClDevice>,
    /// A description of the device and its driver, as far as a binary depends on them. It keys the kernel cache.
    pub identity: String,
    pub has_doubles: bool,
}

impl ClCompiler {
    /// Builds the kernel, from the kernel cache if it is there. No option names a version of OpenCL C, since drivers
    /// disagree on those. Warnings are off, since some drivers print them.
    fn build(&self, source: &str) -> Result<Kernel> {
        let images = if source.contains("_IMAGE ") { "#define USES_IMAGES\n" } else { "" };
        let text = format!(
            "// {}\n#define WORK_GROUP_SIZE {WORK_GROUP_SIZE}\n{images}{}{source}",
            self.identity,
            include_str!("preamble.cl")
        );
        let (context, entry) = (&self.device.context, CacheEntry::new(&text));
        let cached =
            entry.read().and_then(|binary| Program::create_and_build_from_binary(context, &[&binary], "").ok());
        if let Some(kernel) = cached.and_then(|program| Kernel::create(&program, "run").ok()) {
            return Ok(kernel);
        }
        let program = Program::create_and_build_from_source(context, &text, "-w");
        let program = program
            .map_err(|log| error!(Device, "the OpenCL driver cannot compile a kernel:").with_lines(log.lines()))?;
        program.get_binaries().ok().and_then(|binaries| entry.write(binaries.first()?));
        Kernel::create(&program, "run").during("clCreateKernel")
    }
}

impl Compiler for ClCompiler {
    fn has_doubles(&self) -> bool {
        self.has_doubles
    }

    fn compile(&self, source: &str) -> Result<Arc<dyn Compiled>> {
        FORK_GUARD.check()?;
        Ok(Arc::new(ClKernel { kernel: Mutex::new(self.build(source)?), device: Arc::clone(&self.device) }))
    }
}

struct ClKernel {
    /// The kernel, behind a lock because setting its arguments is not thread-safe. Queuing a launch captures them.
    kernel: Mutex<Kernel>,
    device: Arc<ClDevice>,
}

impl Compiled for ClKernel {
    unsafe fn launch(&self, arguments: &[Argument<'_>], groups: usize, stream: Stream) -> Result<()> {
        let (kernel, mut index) = (lock(&self.kernel), 0..);
        // SAFETY: each value matches its parameter, by this function's contract, and the driver copies it.
        let mut set = |bytes: &[u8]| unsafe {
            set_kernel_arg(kernel.get(), index.next().unwrap_or(0), bytes.len(), bytes.as_ptr().cast())
        };
        for argument in arguments {
            match argument {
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
                &(groups * WORK_GROUP_SIZE),
                &WORK_GROUP_SIZE,
                &[],
            )
        };
        queued.map(drop).during("clEnqueueNDRangeKernel")
    }
}
