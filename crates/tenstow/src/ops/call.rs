//! Runs one operation as a tiny model, which is compiled once for each set of shapes.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tenstow_compiler::{Builder, Options, Tensor, compile};
use tenstow_core::{DType, Error, ErrorKind, Layout, Result, Scalar, Shape, byte_size, ensure, lock, text};
use tenstow_cpu::{CpuBackend, Isa};
use tenstow_ir::bytecode::Axis;
use tenstow_vm::{Input, Module, Session};

use super::View;
use crate::{Device, SharedTensor};

const MAX_COMPILED: usize = 256;
const NAMES: [&str; 5] = ["first", "second", "third", "fourth", "fifth"];

/// The operation, its settings, and for each argument its type, its tensor's shape and its view.
type Key = (&'static str, Vec<u64>, Vec<(DType, Shape, Layout)>);

/// A device's compiled operations.
#[derive(Default)]
pub(crate) struct Compiled(Mutex<HashMap<Key, Arc<Module>>>);

impl Compiled {
    pub fn clear(&self) {
        lock(&self.0).clear();
    }
}

/// One number, aligned for any type.
#[repr(align(8))]
pub(super) struct Number([u8; 8]);

pub(super) enum Argument<'a> {
    View(View<'a>),
    /// A number that is an argument rather than a setting, so that a new value compiles nothing.
    Number(DType, Number),
    /// The present data of the result.
    Result,
}

impl Argument<'_> {
    /// A factor for tensors of `dtype`, in the type that they compute in.
    pub fn factor(dtype: DType, value: f64) -> Self {
        Self::number(if dtype == DType::F64 { dtype } else { DType::F32 }, value)
    }

    pub fn number(dtype: DType, value: impl Into<Scalar>) -> Self {
        let mut bytes = Vec::new();
        value.into().write(dtype, &mut bytes);
        Self::Number(dtype, Number(std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))))
    }
}

pub(super) struct Call<'a, const N: usize> {
    pub name: &'static str,
    /// All that the body depends on besides its arguments.
    pub settings: Vec<u64>,
    pub arguments: [Argument<'a>; N],
}

impl<'a, const N: usize> Call<'a, N> {
    pub fn new(name: &'static str, views: [View<'a>; N]) -> Self {
        Self::of(name, views.map(Argument::View))
    }

    pub fn of(name: &'static str, arguments: [Argument<'a>; N]) -> Self {
        Self { name, settings: Vec::new(), arguments }
    }

    pub fn with(mut self, settings: &[usize]) -> Self {
        self.settings.extend([settings.len()].iter().chain(settings).map(|&setting| setting as u64));
        self
    }

    pub fn run(
        self,
        device: &Device,
        body: impl FnOnce(&mut Builder<'_>, [Tensor; N]) -> Result<Tensor>,
    ) -> Result<SharedTensor> {
        let mut result = SharedTensor::new(DType::F32, &[]);
        self.run_into(device, &mut result, body).map(|()| result)
    }

    pub fn run_into(
        self,
        device: &Device,
        result: &mut SharedTensor,
        body: impl FnOnce(&mut Builder<'_>, [Tensor; N]) -> Result<Tensor>,
    ) -> Result<()> {
        let run = || {
            let module = self.module(device, result, body)?;
            let inputs = NAMES.into_iter().zip(&self.arguments).map(|(name, argument)| match argument {
                Argument::View(view) => (name, Input::Tensor(&view.tensor.0)),
                Argument::Number(dtype, number) => (name, Input::Host(*dtype, &number.0[..dtype.size()], &[])),
                Argument::Result => (name, Input::Output),
            });
            let mut session = Session::for_one_run(&module)?;
            session.run(inputs, std::slice::from_mut(result), |tensor| &mut tensor.0, None)
        };
        run().map_err(|error| {
            // What would be a fault of a model is here a fault of the arguments.
            let kind = if error.kind() == ErrorKind::InvalidModel { ErrorKind::InvalidInput } else { error.kind() };
            Error::new(kind, format!("{}: {error}", self.name))
        })
    }

    fn module(
        &self,
        device: &Device,
        result: &SharedTensor,
        body: impl FnOnce(&mut Builder<'_>, [Tensor; N]) -> Result<Tensor>,
    ) -> Result<Arc<Module>> {
        let of_view = |view: &View<'_>| (view.tensor.dtype(), view.tensor.shape().into(), view.layout.clone());
        let signature = self.arguments.iter().map(|argument| match argument {
            Argument::View(view) => of_view(view),
            Argument::Number(dtype, _) => (*dtype, Shape::new(), Layout::default()),
            Argument::Result => of_view(&result.view()),
        });
        let key: Key = (self.name, self.settings.clone(), signature.collect());
        if let Some(module) = lock(&device.ops.0).get(&key) {
            return Ok(Arc::clone(module));
        }

        let evaluator = CpuBackend::new(Isa::available()[0], 1);
        let mut graph = Builder::new(&evaluator);
        graph.set_name(self.name);
        let mut inputs = Vec::new();
        for (name, (dtype, shape, layout)) in NAMES.into_iter().zip(&key.2) {
            byte_size(*dtype, shape)?;
            let whole = graph.input(name, *dtype, shape.iter().map(|&size| Axis::Fixed(size)).collect())?;
            inputs.push(graph.strided(&whole, layout)?);
        }
        let output = body(&mut graph, inputs.try_into().expect("there is an input for each argument"))?;
        let updates = self.arguments.iter().any(|argument| matches!(argument, Argument::Result));
        let (made, held) = (text::shape(output.shape()), text::shape(result.shape()));
        ensure!(
            !updates || made == held,
            InvalidInput,
            "the result has shape {made}, but the tensor to update has {held}"
        );
        graph.output("result", &output)?;
        // Reuse could have an earlier launch write the result while its present data is still needed.
        let options = Options { reuse: !updates, ..Options::default() };
        let devices = crate::device::with_host(&[device]);
        let module = Arc::new(Module::new(compile(graph.finish(), &devices, options), &devices)?);
        // A cached operation must hold no memory of the device.
        if !module.executable().weights.is_empty() {
            return Ok(module);
        }

        let mut compiled = lock(&device.ops.0);
        if compiled.len() >= MAX_COMPILED {
            compiled.clear();
        }
        compiled.insert(key, Arc::clone(&module));
        Ok(module)
    }
}
