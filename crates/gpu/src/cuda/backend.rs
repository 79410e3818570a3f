//! The CUDA back end: cuBLAS for the GEMMs that it can do, and the shared kernels for all else.

use std::sync::{Arc, OnceLock};

use tenstow_core::primitive::{Activation, Binary, Epilogue, Op, Primitive, Program, Step, matmul_views};
use tenstow_core::{Backend, DType, Kernel, Launch, Memory, Packing, Result};

use super::compiler::CudaCompiler;
use super::cublas::{CachedAlgorithm, Cublas, Operands, PerMatrix};
use super::device::CudaDevice;
use super::gemm::Gemm;
use super::memory::address;
use crate::Arithmetic;
use crate::kernels::GpuBackend;

pub(super) struct CudaBackend {
    kernels: GpuBackend,
    device: Arc<CudaDevice>,
    arithmetic: Arithmetic,
    /// cuBLAS, if it is installed. The library is huge, so it is loaded only for a program that has a GEMM.
    cublas: OnceLock<Option<Arc<Cublas>>>,
}

impl CudaBackend {
    pub fn new(device: &Arc<CudaDevice>, arithmetic: Arithmetic) -> Self {
        let kernels = GpuBackend::new(CudaCompiler::new(Arc::clone(device)));
        Self { kernels, device: Arc::clone(device), arithmetic, cublas: OnceLock::new() }
    }

    /// cuBLAS, if it is allowed, is installed, and computes this primitive in this type.
    fn cublas_for(&self, primitive: &Primitive, dtype: DType) -> Option<&Arc<Cublas>> {
        let is_wanted = self.arithmetic.cublas && matches!(primitive, Primitive::MatMul(_)) && dtype == DType::F32;
        let find = || Cublas::find(&self.device, self.arithmetic.tf32).map(Arc::new);
        is_wanted.then(|| self.cublas.get_or_init(find).as_ref()).flatten()
    }
}

impl Backend for CudaBackend {
    fn packing(&self, primitive: &Primitive, position: usize, dtype: DType, shape: &[usize]) -> Packing {
        match self.cublas_for(primitive, dtype) {
            // cuBLAS reads a weight as the file has it, by rows or by columns, and so can the fallback kernel.
            Some(_) => Packing::Strided,
            None => self.kernels.packing(primitive, position, dtype, shape),
        }
    }

    fn declines(&self, primitive: &Primitive, dtypes: &[DType], rank: usize) -> Option<String> {
        self.kernels.declines(primitive, dtypes, rank)
    }

    fn prepare(&self, launch: Launch<'_>) -> Result<Box<dyn Kernel>> {
        let fallback = self.kernels.prepare(launch)?;
        let is_plain = launch.inputs.iter().all(|input| (input.dtype, input.packing) == (DType::F32, Packing::Strided));
        let cublas = self.cublas_for(launch.primitive, launch.output().dtype).filter(|_| is_plain);
        let Some((cublas, epilogue)) = cublas.zip(launch.primitive.epilogue()) else { return Ok(fallback) };
        let Some(gemm) = Gemm::new(&matmul_views(launch)?) else { return Ok(fallback) };

        // cuBLAS has activations too, but its GELU is only the approximation and its ReLU promises nothing for NaN.
        let in_place = |activation| {
            let (primitive, inputs) = (&Primitive::Map(program(activation)), std::slice::from_ref(launch.output()));
            self.kernels.prepare(Launch { primitive, inputs, ..launch })
        };
        Ok(Box::new(CublasKernel {
            cublas: Arc::clone(cublas),
            gemm,
            epilogue,
            bias_offset: epilogue.bias_input().map_or(0, |bias| launch.inputs[bias].layout.offset),
            algorithm: CachedAlgorithm::default(),
            activation: epilogue.activation.map(in_place).transpose()?,
            fallback,
        }))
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
    gemm: Gemm,
    epilogue: Epilogue,
    bias_offset: usize,
    algorithm: CachedAlgorithm,
    activation: Option<Box<dyn Kernel>>,
    /// The shared kernel, which is compiled and run only if cuBLAS turns out to have no algorithm.
    fallback: Box<dyn Kernel>,
}

impl Kernel for CublasKernel {
    fn scratch_bytes(&self) -> usize {
        self.cublas.workspace_bytes(&self.gemm).max(self.fallback.scratch_bytes())
    }

    unsafe fn launch(&self, memory: Memory<'_>) -> Result<()> {
        let (out, residual) = (memory.operands.len() - 1, self.epilogue.residual_input());
        let element = |operand: usize, offset: usize| address(memory.operands[operand]) + size_of::<f32>() * offset;
        let Gemm { a, b, c, d, .. } = self.gemm;
        let operands = Operands {
            addresses: PerMatrix {
                a: element(1, a.offset),
                b: element(0, b.offset),
                c: element(residual.unwrap_or(out), c.offset),
                d: element(out, d.offset),
            },
            adds_c: residual.is_some(),
            bias: self.epilogue.bias_input().map(|bias| element(bias, self.bias_offset)),
            workspace: memory.scratch,
        };
        // SAFETY: the matrices are the launch's views, of which only the residual may be the output, and then exactly.
        // The activation overwrites its input, which an elementwise program may.
        unsafe {
            if !self.cublas.multiply(&self.gemm, &operands, &self.algorithm)? {
                return self.fallback.launch(memory);
            }
            let operands = &[memory.operands[out]; 2];
            self.activation.iter().try_for_each(|activation| activation.launch(Memory { operands, ..memory }))
        }
    }
}
