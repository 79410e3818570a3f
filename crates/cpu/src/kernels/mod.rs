//! One kernel for each primitive. A kernel is prepared once for a set of shapes, and then runs without allocating.

mod attention;
mod blend;
mod conv;
mod copy;
mod epilogue;
mod float_reduce;
mod gather;
mod indirect;
mod integer_product;
mod map;
mod matmul;
mod patches;
mod plain_matmul;
mod reduce;
mod routines;
mod rowwise;
mod scatter;
mod sequence;
mod shortcuts;
mod sliding;
mod sort;
mod window;
mod winograd;

use tenstow_core::primitive::Primitive;
use tenstow_core::{DType, Launch, Layout, Result, ensure};

use crate::CpuBackend;
use crate::shared::{Floats, Storage};
use crate::simd::Isa;
use crate::threads::Threads;

/// What a kernel runs on.
pub struct Context<'a> {
    pub isa: Isa,
    pub threads: &'a Threads,
    pub inputs: &'a [Storage<'a>],
    pub output: Storage<'a>,
    pub scratch: Storage<'a>,
}

impl<'a> Context<'a> {
    /// The scratch of one thread.
    fn scratch(&self, thread: usize) -> Storage<'a> {
        self.scratch.share_of(thread, self.threads.count())
    }

    fn floats(&self, input: usize) -> Floats<'a> {
        self.inputs[input].of()
    }
}

pub trait CpuKernel: Send + Sync {
    fn scratch_per_thread(&self) -> usize {
        0
    }

    fn run(&self, context: &Context<'_>) -> Result<()>;
}

pub fn prepare(cpu: &CpuBackend, launch: Launch<'_>) -> Result<Box<dyn CpuKernel>> {
    let is_f32 = launch.output().dtype == DType::F32;
    Ok(match launch.primitive {
        Primitive::Map(program) => Box::new(map::Map::new(program, launch)?),
        Primitive::Copy => Box::new(copy::Copy::new(launch)?),
        Primitive::Dims | Primitive::Iota => Box::new(sequence::Sequence::new(launch)),
        &Primitive::Reduce { op, axes } => match float_reduce::FloatReduce::new(cpu, op, axes, launch) {
            Some(kernel) => Box::new(kernel),
            None => Box::new(reduce::Reduce::new(op, axes, launch)),
        },
        &Primitive::Cumulative { op, exclusive } => Box::new(rowwise::Cumulative::new(op, exclusive, launch)),
        Primitive::Random(stream) => Box::new(sequence::Random::new(stream, launch)),
        &Primitive::Sort { descending } => Box::new(sort::Sort::new(descending, launch)),
        &Primitive::Scatter { batch_axes, combine } => Box::new(scatter::Scatter::new(batch_axes, combine, launch)?),
        Primitive::Blend => Box::new(blend::Blend::new(launch)),
        &Primitive::Host(routine) => routines::prepare(routine, launch)?,
        &Primitive::Gather { batch_axes } => Box::new(gather::Gather::new(batch_axes, launch)),
        Primitive::IntegerGemm(settings) => Box::new(integer_product::Integers::new(cpu, settings, launch)?),
        Primitive::MatMul(_) if !is_f32 => Box::new(plain_matmul::PlainMatMul::new(launch)?),
        primitive if !is_f32 => {
            tenstow_core::bail!(Unsupported, "the CPU has no {} for {}", primitive.name(), launch.output().dtype)
        }
        Primitive::MatMul(_) => Box::new(matmul::MatMul::new(cpu, None, launch)?),
        &Primitive::BlockQuantMatMul(blocks, _) => Box::new(matmul::MatMul::new(cpu, Some(blocks), launch)?),
        Primitive::Conv(window, _) => Box::new(conv::Conv::new(cpu, window, launch)?),
        Primitive::DepthwiseConv(window, _) => Box::new(sliding::Sliding::new(cpu, window, None, launch)?),
        Primitive::Pool(window, pooling) => Box::new(sliding::Sliding::new(cpu, window, Some(*pooling), launch)?),
        &Primitive::Softmax { log } => Box::new(rowwise::Softmax::new(log, launch)?),
        &Primitive::Normalize(settings) => Box::new(rowwise::Normalize::new(settings, launch)?),
        &Primitive::Attention { scale, zero_nan_rows } => {
            Box::new(attention::Attention::new(cpu, scale, zero_nan_rows, launch)?)
        }
    })
}

/// Refuses a layout that the primitive's contract rules out.
fn expect_adjacent_rows(layout: &Layout) -> Result<()> {
    let adjacent = layout.shape.last().is_some_and(|&size| size <= 1) || layout.strides.last() == Some(&1);
    ensure!(adjacent || layout.is_empty(), InvalidModel, "an operand's last axis must be contiguous");
    Ok(())
}
