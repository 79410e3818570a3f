//! `Run`, and `RunAsync`, which calls back from another thread.

use std::ffi::{c_char, c_void};
use std::sync::Arc;

use ort_sys::OrtValue;

use super::runner::Target;
use super::session::Session;
use crate::abi::{Array, Buffer, Callback};
use crate::settings::run_options::RunOptions;
use crate::status::Result;
use crate::values::memory_info::HOST;
use crate::values::value::Value;

type Names = Array<*const c_char>;
type Slots = Buffer<*mut OrtValue>;

fn named_inputs<'a, N: From<&'a str>>(
    names: &'a Names,
    values: &Array<*const OrtValue>,
    len: usize,
) -> Result<Vec<(N, Value)>> {
    let (names, values) = (names.read::<&str>(len, "input names")?, values.read::<&Value>(len, "inputs")?);
    Ok(names.into_iter().map(N::from).zip(values.into_iter().cloned()).collect())
}

/// Each output goes into the value that is in its slot, or into a new one if that is null.
fn named_targets<'a, N: From<&'a str>>(names: &'a Names, slots: &Slots, len: usize) -> Result<Vec<(N, Target)>> {
    let (names, slots) = (names.read::<&str>(len, "output names")?, slots.read::<Option<&Value>>(len, "outputs")?);
    let target = |slot: Option<&Value>| slot.cloned().map_or(Target::New(HOST), Target::Given);
    Ok(names.into_iter().map(N::from).zip(slots.into_iter().map(target)).collect())
}

/// Puts the new values into their slots, and leaves the caller's own as they are.
fn fill<N>(slots: &Slots, targets: &[(N, Target)], values: Vec<Value>) -> Result {
    let new = |((_, target), value): (&(N, Target), Value)| matches!(target, Target::New(_)).then_some(value);
    slots.write_some(targets.len(), "outputs", targets.iter().zip(values).map(new))
}

#[allow(clippy::too_many_arguments)]
pub fn run(
    session: &Session,
    options: Option<&RunOptions>,
    input_names: Names,
    inputs: Array<*const OrtValue>,
    input_count: usize,
    output_names: Names,
    output_count: usize,
    slots: Slots,
) -> Result {
    let inputs = named_inputs::<&str>(&input_names, &inputs, input_count)?;
    let targets = named_targets::<&str>(&output_names, &slots, output_count)?;
    let values = session.runner.run(options.map(|options| &*options.flag), &inputs, &targets)?;
    fill(&slots, &targets, values)
}

#[allow(clippy::too_many_arguments)]
pub fn run_async(
    session: &Session,
    options: Option<&RunOptions>,
    input_names: Names,
    inputs: Array<*const OrtValue>,
    input_count: usize,
    output_names: Names,
    output_count: usize,
    slots: Slots,
    callback: Callback,
    user_data: *mut c_void,
) -> Result {
    let inputs = named_inputs::<String>(&input_names, &inputs, input_count)?;
    let targets = named_targets::<String>(&output_names, &slots, output_count)?;
    let (runner, flag) = (Arc::clone(&session.runner), options.map(|options| Arc::clone(&options.flag)));
    // The closure owns all this, so it is let go before the callback, after which the program may end.
    let work = move |slots: &Slots| fill(slots, &targets, runner.run(flag.as_deref(), &inputs, &targets)?);
    session.queue.push(callback.after(work, user_data, slots, output_count))
}
