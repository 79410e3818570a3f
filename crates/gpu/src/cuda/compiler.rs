//! Compiles kernels to cubins, which any driver of the same major version loads, and launches them.

use std::ffi::c_void;
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use tenstow_core::memory::{MemoryRange, Stream};
use tenstow_core::{Result, ensure, error};

use super::device::CudaDevice;
use super::libraries::{call, fetch};
use super::memory::address;
use super::nvrtc::{Binary, Nvrtc};
use crate::disk_cache::CacheEntry;
use crate::kernels::{Argument, Compiled, Compiler, Grid};

/// `CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK`.
const MAX_THREADS_PER_BLOCK: u32 = 0;

pub(super) struct CudaCompiler {
    device: Arc<CudaDevice>,
    cache_folder: Option<PathBuf>,
    /// NVRTC, which is looked for only when a kernel is not in the kernel cache.
    nvrtc: OnceLock<Result<Nvrtc>>,
}

/// The size of each parameter of the kernel in `ptx`, from declarations such as `.param .align 4 .b8 run_param_2[96]`.
fn parameter_sizes(ptx: &[u8]) -> Option<Vec<usize>> {
    let (list, _) = str::from_utf8(ptx).ok()?.split_once(".entry run(")?.1.split_once(')')?;
    let size = |declaration: &str| {
        let bits = |word: &str| word.strip_prefix('.')?.strip_prefix(['b', 'u', 's', 'f'])?.parse::<usize>().ok();
        let count =
            declaration.trim().strip_suffix(']').map_or(Some(1), |rest| rest.rsplit_once('[')?.1.parse().ok())?;
        Some(declaration.split_whitespace().find_map(bits)? / 8 * count)
    };
    list.split(',').map(size).collect()
}

impl CudaCompiler {
    pub fn new(device: Arc<CudaDevice>, cache_folder: Option<PathBuf>) -> Self {
        Self { device, cache_folder, nvrtc: OnceLock::new() }
    }

    /// Loads a cache entry: a line of parameter sizes, and then the cubin.
    fn load(&self, entry: &[u8]) -> Result<CudaKernel> {
        let (line, cubin) = entry.split_at(entry.iter().position(|&byte| byte == b'\n').map_or(0, |end| end + 1));
        let sizes = String::from_utf8_lossy(line).split_whitespace().filter_map(|size| size.parse().ok()).collect();
        // A separate copy gives the image the alignment of an ELF file.
        let cubin = cubin.to_vec();
        // SAFETY: the image is a whole cubin, which the driver has finished with when the call returns. The module is
        // unloaded on drop.
        self.device.enter(|cuda| unsafe {
            let module = fetch!(cuda, cuModuleLoadData(cubin.as_ptr().cast()))?;
            let mut kernel =
                CudaKernel { module, function: 0, largest_block: 0, sizes, device: Arc::clone(&self.device) };
            kernel.function = fetch!(cuda, cuModuleGetFunction(module, c"run".as_ptr()))?;
            kernel.largest_block = fetch!(cuda, cuFuncGetAttribute(MAX_THREADS_PER_BLOCK, kernel.function))? as usize;
            Ok(kernel)
        })
    }
}

impl Compiler for CudaCompiler {
    fn gains_from_threads(&self) -> bool {
        true
    }

    fn address(&self, range: MemoryRange) -> usize {
        address(range)
    }

    fn compile(&self, source: &str) -> Result<Arc<dyn Compiled>> {
        let architecture = self.device.architecture;
        let text = format!("// sm_{architecture}\n{}{source}", include_str!("preamble.cu"));
        let entry = CacheEntry::new(self.cache_folder.as_deref(), &text);
        if let Some(kernel) = entry.read().and_then(|cached| self.load(&cached).ok()) {
            return Ok(Arc::new(kernel));
        }
        let nvrtc = self.nvrtc.get_or_init(|| Nvrtc::find(self.device.cuda.version, architecture));
        let Binary { cubin, ptx } = nvrtc.as_ref().map_err(Clone::clone)?.compile(&text)?;
        let sizes =
            parameter_sizes(&ptx).ok_or_else(|| error!(Device, "the signature of a compiled kernel cannot be read"))?;
        let line: String = sizes.iter().map(|size| format!("{size} ")).collect();
        let contents = [line.as_bytes(), b"\n", &cubin].concat();
        let kernel = self.load(&contents)?;
        entry.write(&contents);
        Ok(Arc::new(kernel))
    }
}

/// A kernel that is loaded on a card.
struct CudaKernel {
    module: usize,
    function: usize,
    largest_block: usize,
    /// The size of each parameter, as it was compiled.
    sizes: Vec<usize>,
    device: Arc<CudaDevice>,
}

impl Compiled for CudaKernel {
    fn largest_work_group(&self) -> usize {
        self.largest_block
    }

    unsafe fn launch(&self, arguments: &[Argument<'_>], grid: Grid, stream: Stream) -> Result<()> {
        let groups = grid.work_groups;
        let values = arguments.iter().flat_map(|argument| match argument {
            Argument::Buffer(range) => [&range.handle, &range.offset].map(|word| Some(bytemuck::bytes_of(word))),
            Argument::Plain(bytes) => [Some(*bytes), None],
            Argument::Image(_) => unreachable!("a CUDA device has no images"),
        });
        let values = values.flatten();
        // The driver takes the sizes from the cubin, and would read past an argument that is too short.
        let given = values.clone().map(<[u8]>::len);
        ensure!(
            given.clone().eq(self.sizes.iter().copied()),
            Device,
            "a kernel takes arguments of {:?} bytes, but was given {:?}",
            self.sizes,
            given.collect::<Vec<_>>()
        );
        ensure!(i32::try_from(groups).is_ok(), TooLarge, "a launch of {groups} blocks is more than CUDA allows");
        if groups == 0 {
            return Ok(());
        }
        let mut pointers: Vec<*mut c_void> = values.map(|value| value.as_ptr().cast_mut().cast()).collect();
        let (pointers, stream) = (pointers.as_mut_ptr(), self.device.stream(stream));
        let (function, blocks, threads) = (self.function, groups as u32, grid.work_group_size as u32);
        // SAFETY: there is one pointer for each parameter, to as many bytes as it has, which the driver only reads and
        // has copied when it returns. A grid's first axis takes 1 to 2^31 - 1 blocks; no shared memory is dynamic.
        self.device.enter(|cuda| unsafe {
            call!(cuda, cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, pointers, null_mut()))
        })
    }
}

impl Drop for CudaKernel {
    fn drop(&mut self) {
        // SAFETY: the module is live, and once the compute stream is drained none of its kernels is queued.
        self.device.destroy_after_kernels(|cuda| unsafe { call!(cuda, cuModuleUnload(self.module)) });
    }
}
