//! The CUDA back end: cuBLAS for the GEMMs that it can do, and the shared kernels for all else.

use std::sync::{Arc, OnceLock};

use tenstow_core::primitive::{Activation, Binary, Epilogue, Lhs, Op, Primitive, Program, Step};
use tenstow_core::{Backend, DType, Kernel, Launch, Layout, Memory, Operand, Packing, Recorder, Recording, Result};

use super::compiler::CudaCompiler;
use super::cublas::{Cublas, Operands, PerMatrix, Plan};
use super::device::CudaDevice;
use super::gemm::Gemm;
use super::graph::Graph;
use super::memory::address;
use crate::GpuOptions;
use crate::kernels::{GpuBackend, MOST_GEMV_ROWS, Matrices, Target};

pub(super) struct CudaBackend {
    kernels: GpuBackend,
    device: Arc<CudaDevice>,
    options: GpuOptions,
    /// cuBLAS, if it is installed. The library is huge, so it is loaded only for a program that has a GEMM.
    cublas: OnceLock<Option<Arc<Cublas>>>,
}

impl CudaBackend {
    pub fn new(device: &Arc<CudaDevice>, target: Target, options: &GpuOptions) -> Self {
        let kernels = GpuBackend::new(target, CudaCompiler::new(Arc::clone(device), options.cache_folder.clone()));
        Self { kernels, device: Arc::clone(device), options: options.clone(), cublas: OnceLock::new() }
    }

    /// cuBLAS, if it is allowed and is installed.
    fn cublas(&self) -> Option<&Arc<Cublas>> {
        let find = || Cublas::find(&self.device, self.options.tf32).map(Arc::new);
        self.options.cublas.then(|| self.cublas.get_or_init(find).as_ref()).flatten()
    }

    /// The call of cuBLAS that computes a launch, if there is one and it is worth making. Where the weights are half
    /// floats, it comes with the dense layout to which the LHS must first be rounded.
    fn gemm_for(&self, launch: Launch<'_>) -> Result<Option<(Gemm, Option<Layout>)>> {
        let (&Primitive::MatMul(_, lhs) | &Primitive::Conv(_, _, lhs)) = launch.primitive else { return Ok(None) };
        let (weights, is_conv) = (&launch.inputs[1], matches!(launch.primitive, Primitive::Conv(..)));
        // Half floats pay on the tensor cores, which take `float16` from sm_70 on and `bfloat16` from sm_80.
        let has_type = match weights.dtype {
            DType::F32 => true,
            DType::F16 => lhs == Lhs::Half && self.device.architecture >= 70,
            DType::BF16 => lhs == Lhs::Half && self.device.architecture >= 80,
            _ => false,
        };
        if !has_type || matches!(weights.packing, Packing::Panels { width: 2.., .. }) {
            return Ok(None);
        }
        let Matrices { mut views, window: None, groups: 1 } = Matrices::new(launch)? else { return Ok(None) };
        let rounded = weights.dtype.is_half().then(|| Layout::dense(&views[0].shape));
        views[0] = rounded.clone().unwrap_or(views[0].clone());
        // A GEMV is as fast on contiguous columns, in one launch. A strided convolution would be many small matrices.
        let is_worthwhile = |gemm: &Gemm| {
            (gemm.d.columns > MOST_GEMV_ROWS || weights.packing == Packing::Strided)
                && (!is_conv || gemm.batch_count == 1)
        };
        Ok(Gemm::new(&views).filter(is_worthwhile).map(|gemm| (gemm, rounded)))
    }

    /// An elementwise program from one operand to another.
    fn map(&self, program: Program, from: Operand, to: Operand) -> Result<Box<dyn Kernel>> {
        self.kernels.prepare(Launch { primitive: &Primitive::Map(program), inputs: &[from], outputs: &[to], dims: &[] })
    }
}

impl Backend for CudaBackend {
    fn packing(&self, primitive: &Primitive, position: usize, dtype: DType, shape: &[usize]) -> Packing {
        match primitive {
            // cuBLAS reads a weight as the file has it, by rows or by columns, and so can the fallback kernel.
            Primitive::MatMul(..) if dtype == DType::F32 && self.cublas().is_some() => Packing::Strided,
            _ => self.kernels.packing(primitive, position, dtype, shape),
        }
    }

    fn declines(&self, primitive: &Primitive, dtypes: &[DType], rank: usize) -> Option<String> {
        self.kernels.declines(primitive, dtypes, rank)
    }

    fn prepare(&self, launch: Launch<'_>) -> Result<Box<dyn Kernel>> {
        let fallback = self.kernels.prepare(launch)?;
        let Some((gemm, rounded)) = self.gemm_for(launch)? else { return Ok(fallback) };
        let Some((cublas, epilogue)) = self.cublas().zip(launch.primitive.epilogue()) else { return Ok(fallback) };

        let factors = launch.inputs[1].dtype;
        let rounding = |rounded: Layout| {
            let steps = vec![Step { op: Op::Input(0), dtype: DType::F32 }, Step { op: Op::Cast(0), dtype: factors }];
            let ([lhs, ..], bytes) = (Matrices::new(launch)?.views, rounded.len() * factors.size());
            let kernel =
                self.map(Program { steps }, Operand::strided(DType::F32, lhs), Operand::strided(factors, rounded));
            kernel.map(|kernel| (kernel, bytes))
        };
        // cuBLAS has activations too, but its GELU is only the approximation and its ReLU promises nothing for NaN.
        let in_place = |activation| self.map(program(activation), launch.output().clone(), launch.output().clone());
        Ok(Box::new(CublasKernel {
            cublas: Arc::clone(cublas),
            plan: Plan::new(gemm, factors),
            epilogue,
            bias_offset: epilogue.bias_input().map_or(0, |bias| launch.inputs[bias].layout.offset),
            rounding: rounded.map(rounding).transpose()?,
            activation: epilogue.activation.map(in_place).transpose()?,
            fallback,
        }))
    }

    fn recorder(&self) -> Option<&dyn Recorder> {
        self.options.graphs.then_some(self)
    }
}

impl Recorder for CudaBackend {
    fn record(&self, launches: &mut dyn FnMut() -> Result<()>) -> Result<Box<dyn Recording>> {
        Ok(Box::new(Graph::capture(&self.device, launches)?))
    }
}

/// The elementwise program that applies `activation`.
fn program(activation: Activation) -> Program {
    let ops = match activation {
        Activation::Unary(op) => vec![Op::Input(0), Op::Unary(op, 0)],
        Activation::Clamp(low, high) => {
            let [low, high] = [low, high].map(|bound| Op::Constant(f64::from(bound).into()));
            vec![Op::Input(0), low, high, Op::Binary(Binary::Max, 0, 1), Op::Binary(Binary::Min, 3, 2)]
        }
    };
    Program { steps: ops.into_iter().map(|op| Step { op, dtype: DType::F32 }).collect() }
}

/// A GEMM with its bias and residual in one call of cuBLAS, followed by its activation.
struct CublasKernel {
    cublas: Arc<Cublas>,
    plan: Plan,
    epilogue: Epilogue,
    bias_offset: usize,
    /// The kernel that first rounds the LHS to the type of the weights, and the bytes that it writes after the workspace.
    rounding: Option<(Box<dyn Kernel>, usize)>,
    activation: Option<Box<dyn Kernel>>,
    /// The shared kernel, which is compiled and run only if cuBLAS turns out to have no algorithm.
    fallback: Box<dyn Kernel>,
}

impl Kernel for CublasKernel {
    fn scratch_bytes(&self) -> usize {
        let rounded = self.rounding.as_ref().map_or(0, |&(_, bytes)| bytes);
        (self.cublas.workspace_bytes(&self.plan) + rounded).max(self.fallback.scratch_bytes())
    }

    fn can_be_recorded(&self) -> bool {
        true
    }

    fn compile_ahead(&self) {
        self.rounding
            .iter()
            .map(|(kernel, _)| kernel)
            .chain(&self.activation)
            .for_each(|kernel| kernel.compile_ahead());
    }

    unsafe fn launch(&self, memory: Memory<'_>) -> Result<()> {
        let (out, residual) = (memory.operands.len() - 1, self.epilogue.residual_input());
        let workspace = memory.scratch.part(0, self.cublas.workspace_bytes(&self.plan));
        let lhs = match &self.rounding {
            Some((kernel, bytes)) => {
                let rounded = memory.scratch.part(workspace.bytes, *bytes);
                // SAFETY: the kernel reads the LHS's view, and writes that part of the scratch.
                unsafe { kernel.launch(Memory { operands: &[memory.operands[0], rounded], ..memory }) }
                    .map(|()| rounded)?
            }
            None => memory.operands[0],
        };
        let float = |operand: usize, offset: usize| address(memory.operands[operand]) + size_of::<f32>() * offset;
        let (Gemm { a, b, c, d, .. }, size) = (self.plan.gemm, self.plan.factors.size());
        let operands = Operands {
            addresses: PerMatrix {
                a: address(memory.operands[1]) + size * a.offset,
                b: address(lhs) + size * b.offset,
                c: float(residual.unwrap_or(out), c.offset),
                d: float(out, d.offset),
            },
            adds_c: residual.is_some(),
            bias: self.epilogue.bias_input().map(|bias| float(bias, self.bias_offset)),
            workspace,
            stream: memory.stream,
        };
        // SAFETY: the matrices are the launch's views, of which only the residual may be the output, and then exactly.
        // The activation overwrites its input, which an elementwise program may.
        unsafe {
            if !self.cublas.multiply(&self.plan, &operands)? {
                return self.fallback.launch(memory);
            }
            let operands = &[memory.operands[out]; 2];
            self.activation.iter().try_for_each(|activation| activation.launch(Memory { operands, ..memory }))
        }
    }
}
