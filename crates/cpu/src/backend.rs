//! The back end as the compiler and the VM see it. Here raw memory becomes bounds-checked cells.

#![allow(unsafe_code)]

use std::sync::Arc;

use tenstow_core::memory::{Driver, HostDriver, LockedDriver, MemoryRange};
use tenstow_core::primitive::{IntegerGemm, Lhs, Primitive};
use tenstow_core::{
    Backend, DType, DeviceInfo, Hardware, Kernel, Launch, Loader, MAX_OPERANDS, Memory, Packing, Result, Weight, sys,
};

use crate::cells::ByteCells;
use crate::context::{Cpu, CpuKernel};
use crate::gemm::{Bf16Microkernel, BlockMethod, FloatMicrokernel, Int8Microkernel, Microkernel};
use crate::kernels;
use crate::load::Load;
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
        let threads = Arc::new(ThreadPool::new(threads));
        Self { cpu: Cpu { isa, thread_count: threads.count(), threads, allows_winograd: true } }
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
    fn packing(&self, primitive: &Primitive, position: usize, dtype: DType, shape: &[usize]) -> Packing {
        let (isa, columns) = (self.cpu.isa, shape[shape.len() - 1]);
        let has_pairs = dtype == DType::BF16 && isa.multiplies_bf16();
        match primitive {
            _ if dtype.size() > 4 || shape.contains(&0) => Packing::Strided,
            Primitive::Conv(.., Lhs::Half) if has_pairs => Bf16Microkernel::packing(isa, columns, 1),
            Primitive::Conv(..) => FloatMicrokernel::packing(isa, columns, 1),
            Primitive::IntegerGemm(IntegerGemm { window: Some(_), .. }) => Int8Microkernel::packing(isa, columns, 1),
            Primitive::Recurrent(_) if shape.len() == 4 => kernels::recurrent_packing(isa, columns),
            _ if shape.len() != 2 => Packing::Strided,
            Primitive::MatMul(_, Lhs::Half) if has_pairs => Bf16Microkernel::packing(isa, columns, 0),
            Primitive::MatMul(..) => FloatMicrokernel::packing(isa, columns, 0),
            Primitive::IntegerGemm(_) => Int8Microkernel::packing(isa, columns, 0),
            &Primitive::BlockQuantMatMul(blocks, _) => match BlockMethod::packing(isa, blocks, columns) {
                Packing::Panels { width, batch_axes, .. } if position != 1 => {
                    Packing::Panels { width, batch_axes, interleaved: false }
                }
                of_weights => of_weights,
            },
            _ => Packing::Strided,
        }
    }

    fn prepare(&self, launch: Launch<'_>) -> Result<Box<dyn Kernel>> {
        Ok(Box::new(Prepared::new(self.cpu.for_launch(launch), launch)?))
    }

    /// Gives up Winograd's method first, and then half of the threads at a time.
    fn prepare_within(&self, launch: Launch<'_>, scratch_bytes: usize) -> Result<Box<dyn Kernel>> {
        let mut best = Prepared::new(self.cpu.for_launch(launch), launch)?;
        let mut cpu = Cpu { allows_winograd: false, ..best.cpu.clone() };
        while best.scratch_bytes() > scratch_bytes && cpu.thread_count > 0 {
            best = std::cmp::min_by_key(best, Prepared::new(cpu.clone(), launch)?, Prepared::scratch_bytes);
            cpu.thread_count /= 2;
        }
        Ok(Box::new(best))
    }

    fn loader(&self) -> Option<&dyn Loader> {
        Some(self)
    }
}

impl Loader for CpuBackend {
    fn share_out(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        self.cpu.threads.split(count, 1 << 16, usize::MAX, |range, _| range.for_each(task));
    }

    fn backend(&self) -> Arc<dyn Backend> {
        Arc::new(self.clone())
    }

    fn staging_within(&self, weights: &[Weight], most: usize) -> usize {
        self.cpu.scratch_bytes(&Load { weights, staging_bytes: most })
    }

    unsafe fn load(&self, weights: &[Weight], ranges: &[MemoryRange], staging: MemoryRange) -> Result<()> {
        // SAFETY: the caller lends the ranges exclusively, and they go only to a `CpuKernel`.
        let bytes = |range: &MemoryRange| unsafe { ByteCells::new(*range) };
        let load = Load { weights, staging_bytes: staging.bytes };
        // Each thread's share must be aligned.
        let staging = staging.part(0, self.cpu.scratch_bytes(&load));
        self.cpu.run(&load, &[], &ranges.iter().map(bytes).collect::<Vec<_>>(), bytes(&staging))
    }
}

/// A [`CpuKernel`] with what it takes to launch it on raw memory.
struct Prepared {
    kernel: Box<dyn CpuKernel>,
    /// How many of the operands are inputs. The others are outputs.
    input_count: usize,
    cpu: Cpu,
}

impl Prepared {
    fn new(cpu: Cpu, launch: Launch<'_>) -> Result<Self> {
        Ok(Self { kernel: kernels::prepare(&cpu, launch)?, input_count: launch.inputs.len(), cpu })
    }
}

impl Kernel for Prepared {
    fn scratch_bytes(&self) -> usize {
        self.cpu.scratch_bytes(&*self.kernel)
    }

    unsafe fn launch(&self, Memory { operands, scratch, .. }: Memory<'_>) -> Result<()> {
        // SAFETY: by this function's contract the ranges are live, and nothing else uses the outputs' views or the
        // scratch or writes the inputs. They go only to a `CpuKernel`, which writes nothing but those views and the
        // scratch.
        let bytes = |range: MemoryRange| unsafe { ByteCells::new(range) };
        let mut all = [ByteCells::EMPTY; MAX_OPERANDS];
        all.iter_mut().zip(operands).for_each(|(slot, &range)| *slot = bytes(range));
        let (inputs, outputs) = all[..operands.len()].split_at(self.input_count);
        self.cpu.run(&*self.kernel, inputs, outputs, bytes(scratch).part(0, self.scratch_bytes()))
    }
}

#[cfg(test)]
mod tests {
    use tenstow_core::Layout;

    use super::*;
    use crate::context::Context;
    use crate::elementwise::subnormals;

    fn range_of<T>(values: &mut [T]) -> MemoryRange {
        MemoryRange::of_host(std::ptr::slice_from_raw_parts_mut(values.as_mut_ptr().cast(), size_of_val(values)))
    }

    /// Loads three rows of 64 copies of an element, and returns the distinct elements of the result.
    fn load<T: bytemuck::Pod + PartialEq>(isa: Isa, dtype: DType, element: T, packing: Packing) -> Vec<T> {
        let source = Arc::new(bytemuck::cast_slice::<T, u8>(&[element; 3 * 64]).to_vec());
        let weight = Weight { source, dtype, layout: Layout::dense(&[3, 64]), packing };
        let (mut loaded, mut staging) = (vec![T::zeroed(); 3 * 64], [0u32; 3 * 64]);
        // SAFETY: both ranges are locals that nothing else uses during the call.
        unsafe { CpuBackend::new(isa, 1).load(&[weight], &[range_of(&mut loaded)], range_of(&mut staging)) }.unwrap();
        loaded.dedup();
        loaded
    }

    #[test]
    fn only_subnormal_weights_in_the_panels_of_the_cpu_are_flushed() {
        let panels = |width| Packing::Panels { width, batch_axes: 0, interleaved: false };
        for isa in Isa::available() {
            let kept = !subnormals::are_flushed(isa);
            // A single panel is read straight into its place, and several through the staging.
            for packing in [panels(64), panels(16)] {
                assert_eq!(load(isa, DType::F32, 1u32, packing), [u32::from(kept)]);
                assert_eq!(load(isa, DType::BF16, 1u16, packing), [u16::from(kept)]);
                assert_eq!(load(isa, DType::F32, f32::MIN_POSITIVE, packing), [f32::MIN_POSITIVE]);
                assert_eq!(load(isa, DType::F16, 1u16, packing), [1]);
                assert_eq!(load(isa, DType::U8, 1u8, packing), [1]);
            }
            assert_eq!(load(isa, DType::F32, 1u32, Packing::Strided), [1]);
            assert_eq!(load(isa, DType::F32, 1u32, panels(4)), [1]);
        }
    }

    #[test]
    fn a_kernel_is_given_every_output() {
        struct SumAndProduct;

        // SAFETY: it writes only its outputs, and starts no tasks.
        unsafe impl CpuKernel for SumAndProduct {
            fn run(&self, context: &Context<'_>) -> Result<()> {
                assert_eq!((context.inputs.len(), context.outputs.len()), (2, 2));
                let (a, b) = (context.floats(0)[0].get(), context.floats(1)[0].get());
                context.output().of()[0].set(a + b);
                context.outputs[1].of()[0].set(a * b);
                Ok(())
            }
        }

        let cpu = CpuBackend::new(Isa::available()[0], 1).cpu;
        let (kernel, mut values) =
            (Prepared { kernel: Box::new(SumAndProduct), input_count: 2, cpu }, [3f32, 4.0, 0.0, 0.0]);
        let operands: Vec<_> = values.chunks_mut(1).map(range_of).collect();
        // SAFETY: the ranges are disjoint parts of a local that nothing else uses during the call.
        unsafe { kernel.launch(Memory { operands: &operands, ..Memory::default() }) }.unwrap();
        assert_eq!(values, [3.0, 4.0, 7.0, 12.0]);
    }
}
