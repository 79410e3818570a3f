//! Builds and runs graphs for the compiler's tests.

#![allow(dead_code)]

use std::sync::Arc;

use tenstow_compiler::{Builder, Graph, Options, Tensor, compile};
use tenstow_core::primitive::{Binary, Reduction, Unary};
use tenstow_core::{DType, Device, DeviceOptions, Result, Scalar, SharedTensor, bytes_of};
use tenstow_cpu::{CpuBackend, Isa};
use tenstow_vm::{Input, Module, RunOptions, Session};

/// Repeatable values between -1 and 1.
pub fn noise(count: usize, seed: usize) -> Vec<f32> {
    let mix =
        |index: usize| (index as u64 + 7919 * seed as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(23);
    (0..count)
        .map(|index| (mix(index).wrapping_mul(0xD6E8_FEB8_6659_FD93) >> 40) as f32 / (1 << 23) as f32 - 1.0)
        .collect()
}

pub fn weight(graph: &mut Builder<'_>, shape: &[usize], seed: usize) -> Result<Tensor> {
    let count: usize = shape.iter().product();
    let scale = (count as f64).powf(-0.25);
    graph.literal(
        DType::F32,
        shape,
        noise(count, seed).into_iter().map(|value| Scalar::Float(f64::from(value) * scale)),
    )
}

pub fn spelt_out_norm(graph: &mut Builder<'_>, x: &Tensor, center: bool) -> Result<Tensor> {
    let last = [x.rank() - 1];
    let mean = graph.reduce(Reduction::Mean, x, &last)?;
    let centered = if center { graph.binary(Binary::Sub, x, &mean)? } else { x.clone() };
    let squares = graph.binary_with(Binary::Pow, &centered, 2.0)?;
    let variance = graph.reduce(Reduction::Mean, &squares, &last)?;
    let variance = graph.binary_with(Binary::Add, &variance, 0.1)?;
    let deviation = graph.unary(Unary::Sqrt, &variance)?;
    graph.binary(Binary::Div, &centered, &deviation)
}

pub fn spelt_out_gelu(graph: &mut Builder<'_>, x: &Tensor) -> Result<Tensor> {
    let scaled = graph.binary_with(Binary::Div, x, std::f64::consts::SQRT_2)?;
    let erf = graph.unary(Unary::Erf, &scaled)?;
    let gate = graph.binary_with(Binary::Add, &erf, 1.0)?;
    let gated = graph.binary(Binary::Mul, x, &gate)?;
    graph.binary_with(Binary::Mul, &gated, 0.5)
}

pub fn spelt_out_attention(graph: &mut Builder<'_>, [q, k, v]: [&Tensor; 3], mask: Option<&Tensor>) -> Result<Tensor> {
    let scores = graph.matmul(q, &k.move_axis(3, 2))?;
    let mut scores = graph.binary_with(Binary::Div, &scores, 4.0)?;
    if let Some(mask) = mask {
        scores = graph.binary(Binary::Add, &scores, mask)?;
    }
    let weights = graph.softmax(&scores, 3, false)?;
    graph.matmul(&weights, v)
}

pub struct Runner {
    pub module: Arc<Module>,
    session: Session,
}

impl Runner {
    pub fn new(graph: Graph, isa: Isa, threads: usize, options: Options) -> Self {
        let device = Device::new(CpuBackend::new(isa, threads).into_hardware(), DeviceOptions::default());
        let devices = (&device).into();
        let module = Arc::new(Module::new(compile(graph, &devices, options), &devices).unwrap());
        Self { session: Session::new(&module).unwrap(), module }
    }

    /// The shape and the values of each output.
    pub fn run(&mut self, inputs: &[(&str, &[usize], Vec<f32>)]) -> Vec<(Vec<usize>, Vec<f32>)> {
        let mut outputs: Vec<_> =
            self.module.executable().outputs.iter().map(|_| SharedTensor::new(DType::F32, &[])).collect();
        let inputs =
            inputs.iter().map(|(name, shape, values)| (*name, Input::Host(DType::F32, bytes_of(values), shape)));
        self.session.run(inputs, &mut outputs, |tensor| tensor, RunOptions::default()).unwrap();
        let place = self.module.devices().all()[0].global();
        outputs
            .iter()
            .map(|output| (output.shape().to_vec(), output.read(place).unwrap().as_slice().unwrap().to_vec()))
            .collect()
    }

    pub fn listing(&self) -> String {
        self.module.executable().to_string()
    }

    /// The operation of each launch, such as `matmul+bias`.
    pub fn launches(&self) -> Vec<String> {
        self.listing()
            .lines()
            .filter_map(|line| Some(line.strip_prefix("launch ")?.split(' ').next()?.to_owned()))
            .collect()
    }
}
