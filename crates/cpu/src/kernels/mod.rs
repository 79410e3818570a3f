//! One kernel for each primitive. A kernel is prepared once for a set of shapes, and then runs without allocating.
//!
//! A new kernel is a type that implements [`CpuKernel`], in the folder of its family, with an arm in [`prepare`]. It
//! works out where its operands lie and how to share the work; loops that several kernels need belong in
//! [`crate::gemm`] or [`crate::elementwise`].

mod attention;
mod conv;
mod copy;
mod generate;
mod index;
mod int8_gemm;
mod map;
mod matmul;
mod operands;
mod quantized_map;
mod recurrent;
mod reduce;
mod routines;

use tenstow_core::primitive::Primitive;
use tenstow_core::{DType, Launch, Result};

pub use self::recurrent::packing as recurrent_packing;
use crate::context::{Cpu, CpuKernel};

/// Chooses the kernel for a launch, and does all the work that depends only on shapes.
pub fn prepare(cpu: &Cpu, launch: Launch<'_>) -> Result<Box<dyn CpuKernel>> {
    let is_f32 = launch.output().dtype == DType::F32;
    Ok(match launch.primitive {
        Primitive::Map(program) => match quantized_map::QuantizedMap::new(cpu, program, launch) {
            Some(kernel) => Box::new(kernel),
            None => Box::new(map::Map::new(program, launch)?),
        },
        Primitive::Copy => Box::new(copy::Copy::new(launch)?),
        Primitive::Dims | Primitive::Iota => Box::new(generate::Sequence::new(launch)),
        &Primitive::Reduce { op, axes } => match reduce::FloatReduce::new(cpu, op, axes, launch) {
            Some(kernel) => Box::new(kernel),
            None => Box::new(reduce::GenericReduce::new(op, axes, launch)),
        },
        &Primitive::Cumulative { op, exclusive } => Box::new(reduce::Cumulative::new(op, exclusive, launch)),
        Primitive::Random(stream) => Box::new(generate::Random::new(stream, launch)),
        &Primitive::Sort { descending } => Box::new(index::Sort::new(descending, launch)),
        &Primitive::Scatter { batch_axes, combine } => Box::new(index::Scatter::new(batch_axes, combine, launch)?),
        &Primitive::Blend { largest } => Box::new(index::Blend::new(largest, launch)),
        &Primitive::Host(routine) => routines::prepare(routine, launch)?,
        &Primitive::Gather { batch_axes } => Box::new(index::Gather::new(batch_axes, launch)),
        Primitive::IntegerGemm(settings) => Box::new(int8_gemm::Int8Product::new(cpu, settings, launch)?),
        Primitive::MatMul(..) if !is_f32 => Box::new(matmul::GenericMatMul::new(launch)?),
        Primitive::KvAppend => Box::new(attention::KvAppend::new(launch)?),
        Primitive::DepthwiseConv(window, _, bytes) => match conv::Planar::new(cpu, window, launch)? {
            Some(kernel) => Box::new(kernel),
            None => Box::new(conv::DepthwisePool::new(cpu, window, None, *bytes, launch)?),
        },
        Primitive::Pool(window, pooling, bytes) => match conv::SeparablePool::new(cpu, window, *pooling, launch)? {
            Some(kernel) => Box::new(kernel),
            None => match conv::GlobalMean::new(window, *pooling, *bytes, launch) {
                Some(kernel) => Box::new(kernel),
                None => Box::new(conv::DepthwisePool::new(cpu, window, Some(*pooling), *bytes, launch)?),
            },
        },
        primitive if !is_f32 => {
            tenstow_core::bail!(Unsupported, "the CPU has no {} for {}", primitive.name(), launch.output().dtype)
        }
        Primitive::MatMul(..) => match matmul::SingleRowMatMul::new(cpu, launch)? {
            Some(kernel) => Box::new(kernel),
            None => Box::new(matmul::MatMul::new(cpu, launch)?),
        },
        &Primitive::BlockQuantMatMul(blocks, _) => Box::new(matmul::BlockQuantMatMul::new(cpu, blocks, launch)?),
        Primitive::Conv(window, ..) => match conv::Planar::new(cpu, window, launch)? {
            Some(kernel) => Box::new(kernel),
            None => Box::new(conv::Conv::new(cpu, window, launch)?),
        },
        Primitive::Recurrent(recurrence) => Box::new(recurrent::Recurrent::new(cpu, recurrence, launch)),
        &Primitive::Softmax { log } => Box::new(reduce::Softmax::new(log, launch)?),
        &Primitive::Normalize(settings) => Box::new(reduce::Normalize::new(settings, launch)?),
        &Primitive::Attention { scale, zero_nan_rows, softcap, masking, allows_bf16 } => {
            attention::prepare(cpu, attention::Scoring { scale, zero_nan_rows, softcap, masking }, allows_bf16, launch)?
        }
    })
}
