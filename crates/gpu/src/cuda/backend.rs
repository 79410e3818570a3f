//! The shared kernels, with cuBLAS in front of them for the products that it can do.

use std::sync::{Arc, OnceLock};

use tenstow_core::primitive::{Activation, Binary, Epilogue, Op, Primitive, Program, Step, matmul_views};
use tenstow_core::{Backend, DType, Kernel, Launch, Memory, Packing, Result};

use super::Shared;
use super::compiler::Modules;
use super::cublas::{Choice, Cublas, Operands};
use super::gemm::Gemm;
use super::memory::address;
use crate::Arithmetic;
use crate::kernels::GpuBackend;

pub(super) struct CudaBackend {
    kernels: GpuBackend,
    device: Arc<Shared>,
    arithmetic: Arithmetic,
    /// The library is huge, so it is loaded only for a program that has a product.
    cublas: OnceLock<Option<Arc<Cublas>>>,
}

impl CudaBackend {
    pub fn new(device: &Arc<Shared>, arithmetic: Arithmetic) -> Self {
        let kernels = GpuBackend::new(Modules::new(Arc::clone(device)));
        Self { kernels, device: Arc::clone(device), arithmetic, cublas: OnceLock::new() }
    }

    fn cublas_for(&self, primitive: &Primitive, dtype: DType) -> Option<&Arc<Cublas>> {
        let is_wanted = self.arithmetic.cublas && matches!(primitive, Primitive::MatMul(_)) && dtype == DType::F32;
        let find = || Cublas::find(&self.device, self.arithmetic.tf32).map(Arc::new);
        is_wanted.then(|| self.cublas.get_or_init(find).as_ref()).flatten()
    }
}

impl Backend for CudaBackend {
    fn packing(&self, primitive: &Primitive, dtype: DType, shape: &[usize]) -> Packing {
        match self.cublas_for(primitive, dtype) {
            // cuBLAS reads a weight as the file has it, by rows or by columns, and so can the kernel that stands in for it.
            Some(_) => Packing::Strided,
            None => self.kernels.packing(primitive, dtype, shape),
        }
    }

    fn declines(&self, primitive: &Primitive, dtypes: &[DType], rank: usize) -> Option<String> {
        self.kernels.declines(primitive, dtypes, rank)
    }

    fn prepare(&self, launch: Launch<'_>) -> Result<Box<dyn Kernel>> {
        let own = self.kernels.prepare(launch)?;
        let is_plain = launch.inputs.iter().all(|input| (input.dtype, input.packing) == (DType::F32, Packing::Strided));
        let cublas = self.cublas_for(launch.primitive, launch.output().dtype).filter(|_| is_plain);
        let Some((cublas, epilogue)) = cublas.zip(launch.primitive.epilogue()) else { return Ok(own) };
        let Some(gemm) = Gemm::new(&matmul_views(launch)?) else { return Ok(own) };

        // cuBLAS has activations too, but its GELU is only the approximation and its ReLU promises nothing for NaN.
        let in_place = |activation| {
            let (primitive, inputs) = (&Primitive::Map(program(activation)), std::slice::from_ref(launch.output()));
            self.kernels.prepare(Launch { primitive, inputs, ..launch })
        };
        Ok(Box::new(Product {
            cublas: Arc::clone(cublas),
            gemm,
            epilogue,
            bias_offset: epilogue.bias_input().map_or(0, |bias| launch.inputs[bias].layout.offset),
            choice: Choice::default(),
            activation: epilogue.activation.map(in_place).transpose()?,
            own,
        }))
    }
}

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

/// A product with its bias and residual in one call of cuBLAS, and then its activation.
struct Product {
    cublas: Arc<Cublas>,
    gemm: Gemm,
    epilogue: Epilogue,
    bias_offset: usize,
    choice: Choice,
    activation: Option<Box<dyn Kernel>>,
    /// For when cuBLAS turns out to have no kernel. It is compiled only then.
    own: Box<dyn Kernel>,
}

impl Kernel for Product {
    fn scratch_bytes(&self) -> usize {
        self.cublas.workspace_bytes(&self.gemm).max(self.own.scratch_bytes())
    }

    unsafe fn launch(&self, memory: Memory<'_>) -> Result<()> {
        let (out, residual) = (memory.operands.len() - 1, self.epilogue.residual_input());
        let element = |operand: usize, offset: usize| address(memory.operands[operand]) + size_of::<f32>() * offset;
        let positions = [1, 0, residual.unwrap_or(out), out];
        let operands = Operands {
            matrices: std::array::from_fn(|index| element(positions[index], self.gemm.matrices[index].offset)),
            adds_c: residual.is_some(),
            bias: self.epilogue.bias_input().map(|bias| element(bias, self.bias_offset)),
            workspace: memory.scratch,
        };
        // SAFETY: the matrices are the launch's views, of which only the residual may be the output, and then exactly.
        // The activation overwrites its own input, which an elementwise program may.
        unsafe {
            if !self.cublas.multiply(&self.gemm, &operands, &self.choice)? {
                return self.own.launch(memory);
            }
            let operands = &[memory.operands[out]; 2];
            self.activation.iter().try_for_each(|activation| activation.launch(Memory { operands, ..memory }))
        }
    }
}
