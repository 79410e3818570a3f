//! A prepared launch: its calls, and for each the kernel that suits the memory that it is given.

#![allow(unsafe_code)]

use std::sync::{Arc, OnceLock};

use tenstow_core::primitive::RandomStream;
use tenstow_core::{Kernel, Memory, Result, ensure};

use super::cache::KernelCache;
use super::call::KernelCall;
use super::compiler::{Compiled, Grid};

/// The smallest work-group that a kernel is shrunk to.
const SMALLEST_WORK_GROUP: usize = 8;

struct Call {
    call: KernelCall,
    /// The kernel for memory that is not aligned for wide loads, and for memory that is. A kernel is compiled when it
    /// is first needed, so that a plan compiles nothing.
    kernels: [OnceLock<(Arc<dyn Compiled>, Grid)>; 2],
}

/// One or more calls, which run one after another.
pub struct Prepared {
    calls: Vec<Call>,
    cache: Arc<KernelCache>,
}

impl Prepared {
    pub fn new(calls: Vec<KernelCall>, cache: &Arc<KernelCache>) -> Self {
        let calls = calls.into_iter().map(|call| Call { call, kernels: Default::default() }).collect();
        Self { calls, cache: Arc::clone(cache) }
    }

    /// Compiles a call, with a smaller work-group if the device cannot give this kernel the one that it asks for.
    fn build(&self, call: &KernelCall, is_aligned: bool) -> Result<(Arc<dyn Compiled>, Grid)> {
        let mut size = call.work_group_size;
        loop {
            let kernel = self.cache.get(&call.source(size, is_aligned))?;
            let allowed = kernel.largest_work_group();
            if size <= allowed {
                return Ok((kernel, call.grid(size)));
            }
            ensure!(
                !call.needs_its_work_group && allowed >= SMALLEST_WORK_GROUP,
                Unsupported,
                "its kernel needs work-groups of {size}, but the device gives it no more than {allowed}"
            );
            size = 1 << allowed.ilog2();
        }
    }
}

impl Kernel for Prepared {
    fn scratch_bytes(&self) -> usize {
        self.calls.iter().map(|Call { call, .. }| call.scratch_bytes).max().unwrap_or(0)
    }

    fn reports_later(&self) -> bool {
        self.calls.iter().any(|Call { call, .. }| call.reports)
    }

    fn can_be_recorded(&self) -> bool {
        self.calls.iter().all(|Call { call, .. }| call.stream.is_none())
    }

    fn compile_ahead(&self) {
        for Call { call, kernels } in self.calls.iter().filter(|_| self.cache.compiler.gains_from_threads()) {
            // Memory is nearly always aligned. A thread that waited for another's kernel would compile nothing.
            let source = kernels[1].get().is_none().then(|| call.source(call.work_group_size, true));
            if let Some(source) = source.filter(|source| !self.cache.knows(source)) {
                // The launch tries again, and reports the failure.
                let _ = self.cache.get(&source);
            }
        }
    }

    unsafe fn launch(&self, memory: Memory<'_>) -> Result<()> {
        for Call { call, kernels } in self.calls.iter().filter(|each| !each.call.copies_onto_itself(&memory)) {
            let is_aligned = call.is_aligned(&memory, |range| self.cache.compiler.address(range));
            let cached = &kernels[usize::from(is_aligned)];
            let (kernel, grid) = match cached.get() {
                Some(built) => built,
                None => self.build(call, is_aligned).map(|built| cached.get_or_init(|| built))?,
            };
            let key = call.stream.as_ref().map(RandomStream::draw);
            for round in 0..call.rounds.unwrap_or(1) as u32 {
                // SAFETY: the call writes both the signature and the arguments, and its kernel keeps to the operands' views.
                unsafe { kernel.launch(&call.arguments(&memory, &round, key.as_ref()), *grid, memory.stream) }?;
            }
        }
        Ok(())
    }
}
