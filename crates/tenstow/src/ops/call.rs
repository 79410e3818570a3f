//! Runs one operation as a tiny model, which is compiled once for each set of shapes and strides.

use std::sync::Arc;

use smallvec::SmallVec;
use tenstow_compiler::{Builder, Options, Tensor, compile};
use tenstow_core::{DType, Error, ErrorKind, Layout, Result, WithContext, byte_size};
use tenstow_ir::bytecode::Axis;
use tenstow_vm::{Input, Module, RunOptions, Session, Target};

use super::cache::{Cache, Entry};
use super::number::Number;
use super::view::View;
use crate::{Device, Output, SharedTensor};

/// What messages call the first arguments.
const NAMES: [&str; 5] = ["first", "second", "third", "fourth", "fifth"];

/// One input of an operation.
#[derive(Clone, Copy)]
pub(super) enum Argument<'a> {
    View(&'a View<'a>),
    Number(Number),
    /// The present data of the only result, whose type and shape stay.
    Result,
}

/// Adds an operation to a graph, from a tensor for each argument, and returns its results.
type Body<'a> = &'a dyn Fn(&mut Builder<'_>, Vec<Tensor>) -> Result<Vec<Tensor>>;

/// One call of an operation.
pub(super) struct Call<'c, 'r> {
    device: &'c Device,
    cache: &'c mut Cache,
    results: &'c mut [&'c mut SharedTensor],
    targets: &'c mut [Target<'r>],
}

impl<'r> Call<'_, 'r> {
    /// Has `operation` run a call, and puts `name` before its errors.
    #[inline]
    pub fn make<const N: usize>(
        name: &'static str,
        device: &Device,
        mut outputs: [Output<'r>; N],
        operation: impl FnOnce(Call<'_, 'r>) -> Result<()>,
    ) -> Result<()> {
        let targets = &mut outputs.each_mut().map(|output| std::mem::take(&mut output.target));
        // A result on its way to a slice may pass through a tensor.
        let mut passages = [const { None }; N];
        let mut passages = passages.iter_mut();
        let results = &mut outputs.map(|output| match output.tensor {
            Some(tensor) => tensor,
            None => passages.next().expect("there is one for each output").insert(SharedTensor::new(DType::F32, &[])),
        });
        let mut cache = device.ops.take();
        cache.key.start(name);
        operation(Call { device, cache: &mut cache, results, targets }).map_err(blame_arguments).context(|| name)
    }

    /// Adds a list of settings. The body may depend on nothing else but its arguments.
    #[inline]
    pub fn with(self, settings: &[usize]) -> Self {
        self.cache.key.add_list(settings.iter().map(|&setting| setting as u64));
        self
    }

    /// Adds a list of settings that are floats.
    pub fn with_floats(self, settings: &[f64]) -> Self {
        self.cache.key.add_list(settings.iter().map(|setting| setting.to_bits()));
        self
    }

    /// Runs an operation on views.
    pub fn on<const N: usize>(
        self,
        views: [&View<'_>; N],
        body: impl Fn(&mut Builder<'_>, [Tensor; N]) -> Result<Tensor>,
    ) -> Result<()> {
        self.run(views.map(Argument::View), body)
    }

    /// Runs an operation that has one result.
    pub fn run<const N: usize>(
        self,
        arguments: [Argument<'_>; N],
        body: impl Fn(&mut Builder<'_>, [Tensor; N]) -> Result<Tensor>,
    ) -> Result<()> {
        self.run_any(&arguments, &|graph, inputs| {
            Ok(vec![body(graph, inputs.try_into().expect("there is an input for each argument"))?])
        })
    }

    /// Runs an operation with any number of arguments and results.
    pub fn run_any(self, arguments: &[Argument<'_>], body: Body<'_>) -> Result<()> {
        let Self { device, cache, results, targets } = self;
        let mut inputs = SmallVec::<[Input<'_>; NAMES.len()]>::new();
        for argument in arguments {
            match argument {
                Argument::View(view @ View { tensor, layout }) => {
                    let part = view.part();
                    // The size of a part follows from the view, so a size that no tensor with data has stands for it.
                    cache.key.add_tensor(
                        tensor.dtype(),
                        if part.is_some() { &[usize::MAX] } else { tensor.shape() },
                        layout.as_ref(),
                    );
                    inputs.push(
                        part.map_or(Input::Tensor(&tensor.0), |part| Input::Part(&tensor.0, part.start, part.len())),
                    );
                }
                Argument::Number(number) => {
                    cache.key.add_tensor(number.dtype, &[], None);
                    inputs.push(Input::Host(number.dtype, number.bytes(), &[]));
                }
                Argument::Result => {
                    cache.key.add_tensor(results[0].dtype(), results[0].shape(), None);
                    inputs.push(Input::Output);
                }
            }
        }
        let Entry { module, session } = match cache.get() {
            Some(entry) => entry,
            None => cache.insert(build(cache.key.name, device, arguments, results[0], body)?),
        };
        let names = module.executable().inputs.iter().map(|spec| &*spec.name);
        let options = RunOptions { targets, queues: true, timings: None };
        session.run(names.zip(inputs.iter().copied()), results, |tensor| &mut tensor.0, options)
    }
}

/// Adds the input for a view. It is only the part of the tensor that the view reaches, so the program holds no offset.
fn add_view(graph: &mut Builder<'_>, name: &str, view: &View<'_>) -> Result<Tensor> {
    let dtype = view.tensor.dtype();
    byte_size(dtype, view.tensor.shape())?;
    let (start, axes) = match view.part() {
        Some(part) => (part.start, vec![Axis::Fixed(part.len())]),
        None => (0, view.tensor.shape().iter().map(|&size| Axis::Fixed(size)).collect()),
    };
    let input = graph.input(name, dtype, axes)?;
    let Some(layout) = &view.layout else { return Ok(input) };
    graph.strided(
        &input,
        &Layout { offset: if layout.is_empty() { 0 } else { layout.offset - start }, ..layout.clone() },
    )
}

#[cold]
fn build(
    name: &str,
    device: &Device,
    arguments: &[Argument<'_>],
    result: &SharedTensor,
    body: Body<'_>,
) -> Result<Entry> {
    // Folded constants would be weights, which hold memory, and which a GPU is waited for to load and to free.
    let mut graph = Builder::without_folding();
    graph.set_name(name);
    let mut inputs = Vec::new();
    for (position, argument) in arguments.iter().enumerate() {
        let name = NAMES.get(position).map_or_else(|| format!("number {}", position + 1), |&name| name.into());
        inputs.push(match argument {
            Argument::View(view) => add_view(&mut graph, &name, view),
            Argument::Number(number) => graph.input(&name, number.dtype, Vec::new()),
            Argument::Result => add_view(&mut graph, &name, &result.view()),
        }?);
    }
    for (name, output) in ["result", "indices"].into_iter().zip(body(&mut graph, inputs)?) {
        graph.output(name, &output)?;
    }
    // Reuse could have an earlier launch write the result while its present data is still needed.
    let updates = arguments.iter().any(|argument| matches!(argument, Argument::Result));
    let options = Options { reuse: !updates, ..Options::default() };
    let devices = crate::device::with_host(&[device]);
    let module = Arc::new(Module::new(compile(graph.finish(), &devices, options), &devices)?);
    debug_assert!(module.executable().weights.is_empty(), "{name} has weights");
    Ok(Entry { session: Session::for_operation(&module)?, module })
}

/// What would be a fault of a model is here a fault of the arguments.
#[cold]
fn blame_arguments(error: Error) -> Error {
    if error.kind() == ErrorKind::InvalidModel { Error::new(ErrorKind::InvalidInput, error.to_string()) } else { error }
}
