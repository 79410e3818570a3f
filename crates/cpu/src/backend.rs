//! The back end as the compiler and the VM see it. Here raw memory becomes bounds-checked cells.

#![allow(unsafe_code)]

use std::sync::Arc;

use tenstow_core::memory::{Driver, HostDriver, LockedDriver, MemoryRange};
use tenstow_core::primitive::{IntegerGemm, Primitive};
use tenstow_core::{
    Backend, DType, DeviceInfo, Hardware, Kernel, Launch, Loader, MAX_OPERANDS, Memory, Packing, Result, Weight, sys,
};

use crate::cells::ByteCells;
use crate::context::{Cpu, CpuKernel};
use crate::kernels;
use crate::load::{self, Load};
use crate::simd::Isa;
use crate::threads::{ThreadPool, default_thread_count};

/// The kernels of the CPU, for one instruction set and one set of threads.
#[derive(Clone)]
pub struct CpuBackend {
    cpu: Cpu,
}

impl CpuBackend {
    /// A back end that runs on `threads` threads, the caller's included. The others start when first needed.
    pub fn new(isa: Isa, threads: usize) -> Self {
        Self { cpu: Cpu { isa, threads: Arc::new(ThreadPool::new(threads)), allows_winograd: true } }
    }

    /// Sets whether convolutions may use Winograd's method.
    pub fn with_winograd(self, allowed: bool) -> Self {
        Self { cpu: Cpu { allows_winograd: allowed, ..self.cpu } }
    }

    /// The device `cpu` over this back end.
    pub fn into_hardware(self) -> Hardware {
        let (memory, pinned) = (Arc::new(HostDriver), Arc::new(LockedDriver));
        Hardware { name: "cpu".into(), memory, pinned, backend: Arc::new(self) }
    }

    /// Describes the CPU as this process finds it.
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
        Packing::Panels { width: self.cpu.isa.panel_width_for(shape[shape.len() - 1]), batch_axes }
    }

    fn prepare(&self, launch: Launch<'_>) -> Result<Box<dyn Kernel>> {
        let kernel = kernels::prepare(&self.cpu, launch)?;
        Ok(Box::new(Prepared { kernel, input_count: launch.inputs.len(), cpu: self.cpu.clone() }))
    }

    fn loader(&self) -> Option<&dyn Loader> {
        Some(self)
    }
}

impl Loader for CpuBackend {
    fn share_out(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        self.cpu.threads.split(count, 1 << 16, |range, _| range.for_each(task));
    }

    fn backend(&self) -> Arc<dyn Backend> {
        Arc::new(self.clone())
    }

    fn staging_bytes(&self, weights: &[Weight]) -> usize {
        load::staging_per_thread(weights) * self.cpu.threads.count()
    }

    unsafe fn load(&self, weights: &[Weight], ranges: &[MemoryRange], staging: MemoryRange) -> Result<()> {
        // SAFETY: the caller lends the ranges exclusively, and they go only to a `CpuKernel`.
        let bytes = |range: &MemoryRange| unsafe { ByteCells::new(*range) };
        self.cpu.run(&Load(weights), &[], &ranges.iter().map(bytes).collect::<Vec<_>>(), bytes(&staging))
    }
}

/// A [`CpuKernel`] with what it takes to launch it on raw memory.
struct Prepared {
    kernel: Box<dyn CpuKernel>,
    /// How many of the operands are inputs. The others are outputs.
    input_count: usize,
    cpu: Cpu,
}

impl Kernel for Prepared {
    fn scratch_bytes(&self) -> usize {
        self.kernel.scratch_per_thread().next_multiple_of(64) * self.cpu.threads.count()
    }

    unsafe fn launch(&self, Memory { operands, scratch, .. }: Memory<'_>) -> Result<()> {
        // SAFETY: by this function's contract the ranges are live, and nothing else uses the outputs' views or the
        // scratch or writes the inputs. They go only to a `CpuKernel`, which writes nothing but those views and the scratch.
        let bytes = |range: MemoryRange| unsafe { ByteCells::new(range) };
        let mut all = [ByteCells::EMPTY; MAX_OPERANDS];
        all.iter_mut().zip(operands).for_each(|(slot, &range)| *slot = bytes(range));
        let (inputs, outputs) = all[..operands.len()].split_at(self.input_count);
        self.cpu.run(&*self.kernel, inputs, outputs, bytes(scratch).part(0, self.scratch_bytes()))
    }
}
