//! The back end that both drivers share. It picks the kernels for each launch.

use std::sync::Arc;

use tenstow_core::primitive::{IntegerGemm, Primitive};
use tenstow_core::{Backend, DType, Kernel, Launch, Packing, Result, bail, ensure};

use super::cache::KernelCache;
use super::call::KernelCall;
use super::compiler::Compiler;
use super::prepared::Prepared;
use super::target::Target;
use super::{attention, elementwise, gemm, indexing, kv_append, recurrent, reduce, rows, scatter, sort, windows};

/// The most axes that a kernel takes. With more, its arguments could pass the 1 KiB that every device allows.
const MAX_AXES: usize = 12;

/// The back end that runs the shared kernels through one driver's [`Compiler`].
pub struct GpuBackend {
    target: Target,
    cache: Arc<KernelCache>,
}

impl GpuBackend {
    pub fn new(target: Target, compiler: impl Compiler + 'static) -> Self {
        Self { target, cache: Arc::new(KernelCache::new(compiler)) }
    }

    /// The calls that a launch makes, one after another.
    fn calls(&self, launch: Launch<'_>) -> Result<Vec<KernelCall>> {
        let target = self.target;
        Ok(match launch.primitive {
            Primitive::Map(program) => vec![elementwise::map(target, program, launch)?],
            Primitive::Copy => vec![elementwise::copy(target, launch)?],
            Primitive::Dims | Primitive::Iota => vec![indexing::sequence(launch)],
            &Primitive::Gather { batch_axes } => vec![indexing::gather(batch_axes, launch)],
            &Primitive::Reduce { op, axes } => reduce::reduce(target, op, axes, launch)?,
            &Primitive::Cumulative { op, exclusive } => vec![rows::cumulative(op, exclusive, launch)],
            Primitive::Random(stream) => vec![indexing::random(stream, launch)],
            &Primitive::Blend { largest } => vec![indexing::blend(largest, launch)],
            &Primitive::Sort { descending } => sort::sort(descending, launch),
            &Primitive::Scatter { batch_axes, combine } => scatter::scatter(batch_axes, combine, launch),
            Primitive::Host(routine) => bail!(Unsupported, "a GPU cannot run {routine:?}"),
            &Primitive::Softmax { log } => vec![rows::softmax(target, log, launch)],
            &Primitive::Normalize(settings) => vec![rows::normalize(target, settings, launch)],
            Primitive::Conv(window, epilogue, _) if gemm::stays_in_registers(target, launch) => {
                vec![windows::conv(target, window, *epilogue, launch)]
            }
            Primitive::MatMul(..)
            | Primitive::BlockQuantMatMul(..)
            | Primitive::IntegerGemm(_)
            | Primitive::Conv(..) => gemm::product(target, launch)?,
            Primitive::DepthwiseConv(window, epilogue, _) => vec![windows::depthwise(window, *epilogue, launch)],
            Primitive::Pool(window, pooling, _) => vec![windows::pool(window, *pooling, launch)],
            Primitive::KvAppend => kv_append::kv_append(launch)?,
            Primitive::Recurrent(recurrence) => vec![recurrent::recurrent(target, recurrence, launch)],
            Primitive::Attention { .. } => attention::attention(target, launch)?,
        })
    }
}

/// Whether the kernel of `primitive` on these types has 64-bit integers, as all arithmetic on integers does.
fn needs_int64(primitive: &Primitive, mut dtypes: impl Iterator<Item = DType>) -> bool {
    match primitive {
        Primitive::Attention { .. } | Primitive::KvAppend | Primitive::Random(_) => true,
        Primitive::Copy
        | Primitive::Blend { .. }
        | Primitive::DepthwiseConv(..)
        | Primitive::Pool(..)
        | Primitive::Recurrent(_)
        | Primitive::BlockQuantMatMul(..)
        | Primitive::IntegerGemm(_) => dtypes.any(|dtype| dtype.size() > 4),
        _ => dtypes.any(|dtype| dtype.size() > 4 || !dtype.is_float()),
    }
}

impl Backend for GpuBackend {
    fn packing(&self, primitive: &Primitive, _position: usize, dtype: DType, shape: &[usize]) -> Packing {
        let is_conv =
            matches!(primitive, Primitive::Conv(..) | Primitive::IntegerGemm(IntegerGemm { window: Some(_), .. }));
        let panels = |width| Packing::Panels { width, batch_axes: usize::from(is_conv), interleaved: false };
        match primitive {
            _ if dtype.size() > 4 || shape.contains(&0) => Packing::Strided,
            // Neighbouring work-items take neighbouring channels.
            Primitive::DepthwiseConv(..) if self.target.is_discrete() && dtype == DType::F32 => Packing::Strided,
            Primitive::DepthwiseConv(..) => panels(4),
            _ if !is_conv && shape.len() != 2 => Packing::Strided,
            Primitive::MatMul(..) | Primitive::Conv(..) if !self.target.is_discrete() => panels(4),
            // Columns that are not whole quads would be read unaligned, and rows can be read as they are.
            Primitive::Conv(..)
                if dtype == DType::F32 && shape[1..shape.len() - 1].iter().product::<usize>() % 4 != 0 =>
            {
                Packing::Strided
            }
            // Each column is then contiguous.
            _ => panels(1),
        }
    }

    fn declines(&self, primitive: &Primitive, dtypes: &[DType], rank: usize) -> Option<String> {
        let steps = if let Primitive::Map(program) = primitive { &program.steps[..] } else { &[] };
        let computed = || dtypes.iter().copied().chain(steps.iter().map(|step| step.dtype));
        let moves_bits = matches!(primitive, Primitive::Copy | Primitive::Gather { .. } | Primitive::Dims);
        let needs_float64 = !moves_bits && computed().any(|dtype| dtype == DType::F64);
        match rank {
            _ if matches!(primitive, Primitive::Host(_)) => Some("only the CPU has this rare operation".into()),
            _ if needs_float64 && !self.target.has_float64 => Some("the device has no float64".into()),
            _ if !self.target.has_int64 && needs_int64(primitive, computed()) => {
                Some("the device has no 64-bit integers".into())
            }
            ..=MAX_AXES => None,
            _ => Some(format!("GPU kernels take up to {MAX_AXES} axes, and this has {rank}")),
        }
    }

    fn prepare(&self, launch: Launch<'_>) -> Result<Box<dyn Kernel>> {
        // The margin leaves room for the rounding up of tiles and work-groups.
        let reach = |operand: &tenstow_core::Operand| {
            operand.layout.span().map_or(usize::MAX, |span| span.end).max(operand.layout.len())
        };
        let largest = launch.inputs.iter().chain([launch.output()]).map(reach).max().unwrap_or(0);
        ensure!(
            largest < (1 << 31) - (1 << 20),
            TooLarge,
            "GPU kernels index up to 2^31 elements, but a tensor has {largest}"
        );
        let mut calls = self.calls(launch)?;
        let mut operands = launch.inputs.iter().chain([launch.output()]).enumerate();
        let agrees = operands.all(|(position, operand)| operand.texture.is_some() == calls[0].takes_image(position));
        ensure!(agrees, InvalidModel, "{} cannot take this operand as a texture", launch.primitive.name());
        for call in calls.iter_mut().filter(|call| call.work_group_size == 0) {
            call.work_group_size = self.target.usual_work_group();
        }
        Ok(Box::new(Prepared::new(calls, &self.cache)))
    }
}
