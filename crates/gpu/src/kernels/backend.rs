//! The back end that both drivers share. It picks the kernels for each launch, and compiles them on first use.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use tenstow_core::primitive::{Primitive, RandomStream};
use tenstow_core::{Backend, DType, Kernel, Launch, Memory, Packing, Result, bail, ensure, lock};

use super::call::KernelCall;
use super::compiler::{Compiled, Compiler};
use super::{attention, elementwise, gemm, indexing, kv_append, rows, scatter, sort, windows};

/// The most axes that a kernel takes. With more, its arguments could pass the 1 KiB that every device allows.
const MAX_AXES: usize = 12;

/// A device's compiler, and the kernels that it has compiled, by their source.
struct KernelCache {
    compiler: Box<dyn Compiler>,
    compiled: Mutex<HashMap<String, Arc<dyn Compiled>>>,
}

impl KernelCache {
    fn get(&self, source: String) -> Result<Arc<dyn Compiled>> {
        let mut compiled = lock(&self.compiled);
        let build =
            || tracing::info_span!("build", kernel = compiled.len() + 1).in_scope(|| self.compiler.compile(&source));
        let kernel = compiled.get(&source).cloned().map_or_else(build, Ok)?;
        Ok(Arc::clone(compiled.entry(source).or_insert(kernel)))
    }
}

/// The back end that runs the shared kernels through one driver's [`Compiler`].
pub struct GpuBackend(Arc<KernelCache>);

impl GpuBackend {
    pub fn new(compiler: impl Compiler + 'static) -> Self {
        Self(Arc::new(KernelCache { compiler: Box::new(compiler), compiled: Mutex::default() }))
    }

    /// Prepares a launch that makes `calls` one after another.
    fn sequence_of(&self, calls: Vec<KernelCall>, launch: Launch<'_>) -> Result<Box<dyn Kernel>> {
        let mut operands = launch.inputs.iter().chain([launch.output()]).enumerate();
        let agrees = operands.all(|(position, operand)| operand.texture.is_some() == calls[0].takes_image(position));
        ensure!(agrees, InvalidModel, "{} cannot take this operand as a texture", launch.primitive.name());
        let calls = calls.into_iter().map(|call| (call, OnceLock::new())).collect();
        Ok(Box::new(Prepared { calls, kernel_cache: Arc::clone(&self.0) }))
    }
}

impl Backend for GpuBackend {
    fn packing(&self, primitive: &Primitive, position: usize, dtype: DType, shape: &[usize]) -> Packing {
        match primitive {
            _ if position != 1 || dtype.size() > 4 || shape.contains(&0) => Packing::Strided,
            Primitive::MatMul(_) if shape.len() != 2 => Packing::Strided,
            _ => Packing::Panels {
                width: 4,
                batch_axes: usize::from(matches!(primitive, Primitive::Conv(..))),
                interleaved: false,
            },
        }
    }

    fn declines(&self, primitive: &Primitive, dtypes: &[DType], rank: usize) -> Option<String> {
        let steps = if let Primitive::Map(program) = primitive { &program.steps[..] } else { &[] };
        let moves_bits = matches!(primitive, Primitive::Copy | Primitive::Gather { .. } | Primitive::Dims);
        let computes_doubles = !moves_bits
            && dtypes.iter().copied().chain(steps.iter().map(|step| step.dtype)).any(|dtype| dtype == DType::F64);
        match rank {
            _ if matches!(primitive, Primitive::Host(_)) => Some("only the CPU has this rare operation".into()),
            _ if matches!(primitive, Primitive::IntegerGemm(_)) => {
                Some("only the CPU multiplies 8-bit integers".into())
            }
            _ if computes_doubles && !self.0.compiler.has_doubles() => Some("the device has no float64".into()),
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
        let call = match launch.primitive {
            Primitive::Map(program) => elementwise::map(program, launch)?,
            Primitive::Copy => elementwise::copy(launch)?,
            Primitive::Dims | Primitive::Iota => indexing::sequence(launch),
            &Primitive::Gather { batch_axes } => indexing::gather(batch_axes, launch),
            &Primitive::Reduce { op, axes } => rows::reduce(op, axes, launch)?,
            &Primitive::Cumulative { op, exclusive } => rows::cumulative(op, exclusive, launch),
            Primitive::Random(stream) => indexing::random(stream, launch),
            Primitive::Blend => indexing::blend(launch),
            &Primitive::Sort { descending } => return self.sequence_of(sort::sort(descending, launch), launch),
            &Primitive::Scatter { batch_axes, combine } => {
                return self.sequence_of(scatter::scatter(batch_axes, combine, launch), launch);
            }
            Primitive::Host(routine) => bail!(Unsupported, "a GPU cannot run {routine:?}"),
            &Primitive::Softmax { log } => rows::softmax(log, launch),
            &Primitive::Normalize(settings) => rows::normalize(settings, launch),
            Primitive::IntegerGemm(_) => bail!(Unsupported, "a GPU cannot multiply 8-bit integers"),
            &Primitive::MatMul(epilogue) | &Primitive::BlockQuantMatMul(_, epilogue) => gemm::matmul(epilogue, launch)?,
            Primitive::Conv(window, epilogue) => windows::conv(window, *epilogue, launch),
            Primitive::DepthwiseConv(window, epilogue) => windows::depthwise(window, *epilogue, launch),
            Primitive::Pool(window, pooling) => windows::pool(window, *pooling, launch),
            Primitive::KvAppend => return self.sequence_of(kv_append::kv_append(launch)?, launch),
            Primitive::Attention { scale, zero_nan_rows, softcap, masking } => {
                attention::attention(*scale, *zero_nan_rows, *softcap, masking, launch)?
            }
        };
        self.sequence_of(vec![call], launch)
    }
}

/// A prepared launch, which is one or more calls of kernels.
struct Prepared {
    /// The calls, each with its kernel. A kernel is compiled at its first launch, so that a plan compiles nothing.
    calls: Vec<(KernelCall, OnceLock<Arc<dyn Compiled>>)>,
    kernel_cache: Arc<KernelCache>,
}

impl Kernel for Prepared {
    fn scratch_bytes(&self) -> usize {
        self.calls.iter().map(|(call, _)| call.scratch_bytes).max().unwrap_or(0)
    }

    fn reports_later(&self) -> bool {
        self.calls.iter().any(|(call, _)| call.reports)
    }

    unsafe fn launch(&self, memory: Memory<'_>) -> Result<()> {
        for (call, cached) in self.calls.iter().filter(|(call, _)| !call.copies_onto_itself(&memory)) {
            let compiled = match cached.get() {
                Some(compiled) => compiled,
                None => self.kernel_cache.get(call.source()).map(|compiled| cached.get_or_init(|| compiled))?,
            };
            let key = call.stream.as_ref().map(RandomStream::draw);
            // SAFETY: the call writes both the signature and the arguments, and its kernel keeps to the operands' views.
            unsafe { compiled.launch(&call.arguments(&memory, key.as_ref()), call.groups, memory.stream) }?;
        }
        Ok(())
    }
}
