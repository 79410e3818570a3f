//! Compiles and launches kernels.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::path::PathBuf;
use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use opencl_sys as cl;
use tenstow_core::memory::{MemoryRange, Stream};
use tenstow_core::{Result, error, lock};

use super::api::{Kernel, Program, call, create, info, text};
use super::device::{ClDevice, FORK_GUARD};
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
        let quirks = self.device.quirks.definitions();
        let text = format!("// {}\n{quirks}{images}{}{source}", self.identity, include_str!("preamble.cl"));
        let entry = CacheEntry::new(self.cache_folder.as_deref(), &text);
        if let Some(kernel) = entry.read().and_then(|binary| self.kernel_of(&self.load(&binary).ok()?).ok()) {
            return Ok(kernel);
        }
        // SAFETY: the lists have one text and its length.
        let program = unsafe {
            let (context, mut start) = (self.device.context.get(), text.as_ptr().cast());
            Program::own(create!(clCreateProgramWithSource(context, 1, &mut start, &text.len()))?)
        };
        let kernel = self.kernel_of(&program)?;
        binary_of(&program).ok().and_then(|binary| entry.write(&binary));
        Ok(kernel)
    }

    fn load(&self, binary: &[u8]) -> Result<Program> {
        let (context, device) = (self.device.context.get(), self.device.id.get());
        // SAFETY: the lists have the context's device, and one binary and its length.
        unsafe {
            create!(clCreateProgramWithBinary(context, 1, &device, &binary.len(), &mut binary.as_ptr(), null_mut()))
                .map(|program| Program::own(program))
        }
    }

    /// Builds `program`, and returns its one kernel.
    fn kernel_of(&self, program: &Program) -> Result<Kernel> {
        let options = CString::new(self.device.quirks.build_options()).expect("the options have no NUL");
        let (program, device) = (program.get(), self.device.id.get());
        // SAFETY: the program is live and is this thread's alone, and without a callback the build blocks.
        unsafe {
            if let Err(cause) = call!(clBuildProgram(program, 1, &device, options.as_ptr(), None, null_mut())) {
                let log = text!(clGetProgramBuildInfo(program, device, cl::CL_PROGRAM_BUILD_LOG)).unwrap_or_default();
                let log = format!("{cause}\n{log}");
                return Err(error!(Device, "the OpenCL driver cannot compile a kernel:").with_lines(log.lines()));
            }
            Ok(Kernel::own(create!(clCreateKernel(program, c"run".as_ptr()))?))
        }
    }
}

/// The binary of a program that has been built for one device.
fn binary_of(program: &Program) -> Result<Vec<u8>> {
    // SAFETY: with one device each query has one entry, and the binary gets the room that the first asks for.
    unsafe {
        let mut binary = vec![0u8; info!(clGetProgramInfo(program.get(), cl::CL_PROGRAM_BINARY_SIZES) -> usize)?];
        let mut list = [binary.as_mut_ptr()];
        let (bytes, to) = (size_of_val(&list), list.as_mut_ptr().cast());
        call!(clGetProgramInfo(program.get(), cl::CL_PROGRAM_BINARIES, bytes, to, null_mut())).map(|()| binary)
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
        // SAFETY: the kernel is live, and was built for this device.
        let own_limit = unsafe {
            info!(clGetKernelWorkGroupInfo(kernel.get(), self.device.id.get(), cl::CL_KERNEL_WORK_GROUP_SIZE) -> usize)
        }?;
        let largest_work_group = own_limit.min(self.device.quirks.largest_work_group);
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
            call!(clSetKernelArg(kernel.get(), index.next().unwrap_or(0), bytes.len(), bytes.as_ptr().cast()))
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
            }?;
        }
        let (queue, local) = (self.device.queue(stream)?, grid.work_group_size);
        let global = grid.work_groups * local;
        // SAFETY: every argument is set, and the global size is a multiple of the local one.
        unsafe {
            call!(clEnqueueNDRangeKernel(queue.get(), kernel.get(), 1, null(), &global, &local, 0, null(), null_mut()))
        }?;
        if self.device.quirks.waits_for_flush && self.device.launches.fetch_add(1, Relaxed).is_multiple_of(FLUSH_PERIOD)
        {
            tracing::trace!("flush");
            queue.flush()?;
        }
        Ok(())
    }
}
