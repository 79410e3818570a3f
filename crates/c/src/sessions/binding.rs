//! `OrtIoBinding`: the inputs and outputs of runs, kept from one to the next.

use std::ffi::c_char;
use std::sync::{Arc, Mutex};

use ort_sys::OrtValue;

use super::runner::{Runner, Target};
use super::session::Session;
use crate::abi::{Object, Out};
use crate::settings::run_options::RunOptions;
use crate::status::{Result, Status, require};
use crate::values::allocator::Allocator;
use crate::values::lock;
use crate::values::memory_info::MemoryInfo;
use crate::values::value::Value;

pub struct Binding {
    runner: Arc<Runner>,
    bound: Mutex<Bound>,
}

#[derive(Default)]
struct Bound {
    inputs: Vec<(String, Value)>,
    outputs: Vec<(String, Target)>,
    /// What the last run gave for each output that has not been bound anew since.
    results: Vec<Option<Value>>,
}

impl Object for Binding {
    type Handle = ort_sys::OrtIoBinding;
}

/// Binds `name`, in the position that it has if it is bound already, and returns that position.
fn bind<T>(list: &mut Vec<(String, T)>, name: &str, item: T) -> usize {
    let position = list.iter().position(|(bound, _)| bound == name);
    match position {
        Some(position) => list[position].1 = item,
        None => list.push((name.into(), item)),
    }
    position.unwrap_or(list.len() - 1)
}

impl Binding {
    pub fn new(session: &Session) -> Result<Self> {
        Ok(Self { runner: Arc::clone(&session.runner), bound: Mutex::default() })
    }

    pub fn bind_input(&self, name: &str, value: &Value) -> Result {
        self.runner.signature.input(name)?;
        bind(&mut lock(&self.bound).inputs, name, value.clone());
        Ok(())
    }

    pub fn bind_output(&self, name: &str, value: &Value) -> Result {
        self.bind_target(name, Target::Given(value.clone()))
    }

    pub fn bind_output_to_device(&self, name: &str, info: &MemoryInfo) -> Result {
        let (device, MemoryInfo { name: memory, id, .. }) = (self.runner.device.name(), info);
        require!(
            !info.is_on_gpu() || info.is_on(device),
            "output '{name}' cannot be in {memory:?} number {id}: the session is on {device}"
        );
        self.bind_target(name, Target::New(info.clone()))
    }

    fn bind_target(&self, name: &str, target: Target) -> Result {
        self.runner.signature.outputs.position(name)?;
        let Bound { outputs, results, .. } = &mut *lock(&self.bound);
        let given = if let Target::Given(value) = &target { Some(value.clone()) } else { None };
        let position = bind(outputs, name, target);
        results.resize(outputs.len(), None);
        results[position] = given;
        Ok(())
    }

    pub fn clear_inputs(&self) {
        lock(&self.bound).inputs.clear();
    }

    pub fn clear_outputs(&self) {
        let Bound { outputs, results, .. } = &mut *lock(&self.bound);
        outputs.clear();
        results.clear();
    }

    /// Gives the names end to end, with no NUL, and their lengths.
    pub fn output_names(
        &self,
        allocator: Allocator,
        text: Out<*mut c_char>,
        lengths: Out<*mut usize>,
    ) -> Result<usize> {
        let outputs = &lock(&self.bound).outputs;
        let joined = allocator.array::<u8>(outputs.iter().flat_map(|(name, _)| name.bytes()).collect::<Vec<_>>())?;
        lengths.set(allocator.array::<usize>(outputs.iter().map(|(name, _)| name.len()))?);
        text.set(joined);
        Ok(outputs.len())
    }

    pub fn output_values(&self, allocator: Allocator, values: Out<*mut *mut OrtValue>) -> Result<usize> {
        let Bound { outputs, results, .. } = &*lock(&self.bound);
        let value = |((name, _), result): (&(String, Target), &Option<Value>)| {
            result.clone().ok_or_else(|| Status::invalid(format_args!("no run has computed output '{name}'")))
        };
        let found = outputs.iter().zip(results).map(value).collect::<Result<Vec<_>>>()?;
        values.set(allocator.array::<*mut OrtValue>(found)?);
        Ok(outputs.len())
    }
}

pub fn run(session: &Session, options: Option<&RunOptions>, binding: &Binding) -> Result {
    let Bound { inputs, outputs, results } = &mut *lock(&binding.bound);
    // The last run's values that the program no longer holds go first, so that this run can have their memory.
    results.iter_mut().for_each(|result| _ = result.take_if(|value| !value.is_shared()));
    let values = session.runner.run(options.map(|options| &*options.flag), inputs, outputs)?;
    for (result, value) in results.iter_mut().zip(values) {
        // As in ONNX Runtime, one that it holds shows this run's result too, if that has its shape.
        if result.as_ref().is_none_or(|held| held.assign(&value).is_err()) {
            *result = Some(value);
        }
    }
    Ok(())
}
