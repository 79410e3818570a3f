//! Compiles and launches kernels.

#![allow(unsafe_code)]

use std::ptr::null;
use std::sync::{Arc, Mutex};

use opencl3::kernel::{Kernel, set_kernel_arg};
use opencl3::program::Program;
use tenstow_core::memory::Stream;
use tenstow_core::{Result, error, lock};

use super::{During, Shared};
use crate::cache::Entry;
use crate::kernels::{Argument, Compiled, Compiler, TEAM};

pub(super) struct Programs {
    pub device: Arc<Shared>,
    /// The device and its driver, as far as a binary depends on them.
    pub identity: String,
    pub has_doubles: bool,
}

impl Programs {
    /// No option names a version, since drivers disagree on those. Warnings are off, since some print them.
    fn build(&self, source: &str) -> Result<Kernel> {
        let images = if source.contains("_IMAGE ") { "#define USES_IMAGES\n" } else { "" };
        let text =
            format!("// {}\n#define TEAM {TEAM}\n{images}{}{source}", self.identity, include_str!("preamble.cl"));
        let (context, entry) = (&self.device.context, Entry::new(&text));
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

impl Compiler for Programs {
    fn has_doubles(&self) -> bool {
        self.has_doubles
    }

    fn compile(&self, source: &str) -> Result<Arc<dyn Compiled>> {
        super::OWNER.check()?;
        Ok(Arc::new(Launcher { kernel: Mutex::new(self.build(source)?), device: Arc::clone(&self.device) }))
    }
}

struct Launcher {
    /// Setting arguments is not thread-safe. They are captured when the launch is queued.
    kernel: Mutex<Kernel>,
    device: Arc<Shared>,
}

impl Compiled for Launcher {
    unsafe fn launch(&self, arguments: &[Argument<'_>], groups: usize) -> Result<()> {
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
            self.device.queue(Stream::Compute)?.enqueue_nd_range_kernel(
                kernel.get(),
                1,
                null(),
                &(groups * TEAM),
                &TEAM,
                &[],
            )
        };
        queued.map(drop).during("clEnqueueNDRangeKernel")
    }
}
