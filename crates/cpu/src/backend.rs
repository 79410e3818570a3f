//! The boundary at which raw ranges become checked slices.

#![allow(unsafe_code)]

use std::sync::Arc;

use tenstow_core::memory::{Driver, HostDriver, LockedDriver, MemoryRange};
use tenstow_core::primitive::{IntegerGemm, Primitive};
use tenstow_core::{
    Backend, DType, DeviceInfo, Hardware, Kernel, Launch, Loader, MAX_OPERANDS, Memory, Packing, Result, Weight, sys,
};

use crate::kernels::{self, Context, CpuKernel};
use crate::shared::Storage;
use crate::threads::Threads;
use crate::{Isa, default_thread_count, load};

/// The kernels of the CPU, for one instruction set and one set of threads.
#[derive(Clone)]
pub struct CpuBackend {
    pub(crate) isa: Isa,
    pub(crate) threads: Arc<Threads>,
    pub(crate) allows_winograd: bool,
}

impl CpuBackend {
    /// A back end that runs on `threads` threads, the caller's included. The others start when first needed.
    pub fn new(isa: Isa, threads: usize) -> Self {
        Self { isa, threads: Arc::new(Threads::new(threads)), allows_winograd: true }
    }

    /// Whether convolutions may use Winograd's method.
    pub fn with_winograd(self, allowed: bool) -> Self {
        Self { allows_winograd: allowed, ..self }
    }

    /// The device `cpu` over this back end.
    pub fn into_hardware(self) -> Hardware {
        let (memory, pinned) = (Arc::new(HostDriver), Arc::new(LockedDriver));
        Hardware { name: "cpu".into(), memory, pinned, backend: Arc::new(self) }
    }

    /// The CPU as this process finds it.
    pub fn describe() -> Result<DeviceInfo> {
        let processor = sys::processor_name().unwrap_or_else(|| std::env::consts::ARCH.into());
        let description = format!("{processor} ({})", Isa::detect()?.name());
        Ok(DeviceInfo {
            name: "cpu".into(),
            description,
            compute_units: default_thread_count(),
            limits: HostDriver.limits(),
        })
    }
}

impl Backend for CpuBackend {
    fn packing(&self, primitive: &Primitive, dtype: DType, shape: &[usize]) -> Packing {
        let batch_axes = match primitive {
            Primitive::Conv(..) | Primitive::IntegerGemm(IntegerGemm { window: Some(_), .. }) => 1,
            Primitive::MatMul(_) | Primitive::BlockQuantMatMul(..) | Primitive::IntegerGemm(_) if shape.len() == 2 => 0,
            _ => return Packing::Strided,
        };
        if dtype.size() > 4 || shape.contains(&0) {
            return Packing::Strided;
        }
        Packing::Panels { width: self.isa.panel_width_for(shape[shape.len() - 1]), batch_axes }
    }

    fn prepare(&self, launch: Launch<'_>) -> Result<Box<dyn Kernel>> {
        Ok(Box::new(Prepared { kernel: kernels::prepare(self, launch)?, cpu: self.clone() }))
    }

    fn loader(&self) -> Option<&dyn Loader> {
        Some(self)
    }
}

impl Loader for CpuBackend {
    fn share_out(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        self.threads.split(count, 1 << 16, |range, _| range.for_each(task));
    }

    fn backend(&self) -> Arc<dyn Backend> {
        Arc::new(self.clone())
    }

    fn staging_bytes(&self, weights: &[Weight]) -> usize {
        load::staging_per_thread(weights) * self.threads.count()
    }

    unsafe fn load(&self, weights: &[Weight], ranges: &[MemoryRange], staging: MemoryRange) -> Result<()> {
        // SAFETY: the caller lends the ranges exclusively, and the loader's pieces are disjoint.
        let storage = |range: &MemoryRange| unsafe { Storage::new(*range) };
        load::load(self, weights, &ranges.iter().map(storage).collect::<Vec<_>>(), storage(&staging))
    }
}

struct Prepared {
    kernel: Box<dyn CpuKernel>,
    cpu: CpuBackend,
}

impl Kernel for Prepared {
    fn scratch_bytes(&self) -> usize {
        self.kernel.scratch_per_thread().next_multiple_of(64) * self.cpu.threads.count()
    }

    unsafe fn launch(&self, Memory { operands, scratch, .. }: Memory<'_>) -> Result<()> {
        // SAFETY: the ranges are live by this function's contract. Kernels write only their output's view and their
        // scratch, and give each element of those to one task.
        let storage = |range: MemoryRange| unsafe { Storage::new(range) };
        let mut storages = [Storage::EMPTY; MAX_OPERANDS];
        storages.iter_mut().zip(operands).for_each(|(slot, &range)| *slot = storage(range));
        let (&output, inputs) = storages[..operands.len()].split_last().expect("a launch has an output");
        let scratch = storage(scratch).part(0, self.scratch_bytes());
        self.kernel.run(&Context { isa: self.cpu.isa, threads: &self.cpu.threads, inputs, output, scratch })
    }
}
