//! Runs a model from any number of threads, from values to values.

use std::sync::{Arc, Mutex};

use tenstow::{CancelFlag, DType, Device, Input, Model, Output, SharedTensor};

use super::feed::Feed;
use super::signature::Signature;
use crate::status::{Result, Status, require};
use crate::values::encoding::{StringPositions, decode};
use crate::values::lock;
use crate::values::memory::Memory;
use crate::values::memory_info::{HOST, MemoryInfo};
use crate::values::tensor::{Numbers, Tensor};
use crate::values::types::Element;
use crate::values::value::Value;

/// How many arenas are kept after a burst of runs.
const MOST_IDLE: usize = 8;
/// A result of up to this size is always copied, so that keeping it does not keep its device's threads and pages.
const SMALL_BYTES: usize = 32 << 10;

/// Where an output goes.
#[derive(Clone)]
pub enum Target {
    /// Into a value of the caller's.
    Given(Value),
    /// Into a new value, in this kind of memory.
    New(MemoryInfo),
}

pub struct Runner {
    pub model: Model,
    pub device: Device,
    pub signature: Signature,
    strings: StringPositions,
    /// The sessions that no run is using. They share the weights, and each has its own arena.
    idle: Mutex<Vec<tenstow::Session>>,
}

/// One output that a run is asked for.
struct Wanted<'a> {
    position: usize,
    target: &'a Target,
    /// The caller's memory, if the run may be able to write it directly.
    direct: Option<(DType, &'a [usize], Arc<Memory>)>,
}

impl Runner {
    /// Reads the model's weights, so that what is wrong with them shows now.
    pub fn new(model: Model, device: Device) -> Result<Self> {
        let (idle, strings) = (Mutex::new(vec![model.session()?]), StringPositions::of(&model));
        Ok(Self { signature: Signature::of(&model), model, device, strings, idle })
    }

    /// Runs the model, and returns the value of each of `outputs`.
    pub fn run(
        &self,
        flag: Option<&CancelFlag>,
        inputs: &[(impl AsRef<str>, Value)],
        outputs: &[(impl AsRef<str>, Target)],
    ) -> Result<Vec<Value>> {
        require!(!outputs.is_empty(), "a run needs at least one output");
        let mut feeds = Vec::with_capacity(inputs.len());
        for (name, value) in inputs {
            let name = name.as_ref();
            feeds.push(Feed::new(value, self.signature.input(name)?, &self.strings).map_err(within("input", name))?);
        }
        let mut named = Vec::with_capacity(inputs.len());
        for ((name, _), feed) in inputs.iter().zip(&feeds) {
            named.push((name.as_ref(), feed.input().map_err(within("input", name.as_ref()))?));
        }

        // An output that is asked for again gets the value of the first request.
        let (mut wanted, mut first_requests) = (Vec::new(), vec![None; self.signature.outputs.list.len()]);
        let mut requests = Vec::with_capacity(outputs.len());
        for (name, target) in outputs {
            let position = self.signature.outputs.position(name.as_ref())?;
            requests.push(*first_requests[position].get_or_insert_with(|| {
                wanted.push(self.want(position, target));
                wanted.len() - 1
            }));
        }

        let read: Vec<_> = feeds.iter().filter_map(Feed::memory).collect();
        let results = self.execute(flag, &named, &read, &wanted)?;
        let place = |((name, target), request): (&(_, Target), usize)| {
            let result: &Value = &results[request];
            let Target::Given(given) = target else { return Ok(result.clone()) };
            given.assign(result).map(|()| given.clone()).map_err(within("output", AsRef::as_ref(name)))
        };
        outputs.iter().zip(requests).map(place).collect()
    }

    fn want<'a>(&self, position: usize, target: &'a Target) -> Wanted<'a> {
        let is_plain = self.signature.outputs.list[position].encoding.is_none();
        let direct = match target {
            // A single element may have another rank than the output, and a buffer for truths may hold any bytes.
            Target::Given(Value::Tensor(tensor)) if is_plain && !tensor.is_single() => {
                match (tensor.element, tensor.numbers()) {
                    (Element::Number(dtype), Ok(Numbers::Host(memory)))
                        if dtype != DType::Bool && memory.is_aligned_for(dtype) =>
                    {
                        Some((dtype, &tensor.shape[..], memory))
                    }
                    _ => None,
                }
            }
            _ => None,
        };
        Wanted { position, target, direct }
    }

    /// Runs the model. Each output's value is the caller's own if that was written directly, and otherwise a new one.
    fn execute(
        &self,
        flag: Option<&CancelFlag>,
        inputs: &[(&str, Input<'_>)],
        read: &[&Memory],
        wanted: &[Wanted<'_>],
    ) -> Result<Vec<Value>> {
        let direct: Vec<_> = wanted.iter().map(|output| output.direct.as_ref().map(|(.., memory)| &**memory)).collect();
        Memory::lend(read, &direct, |lent| {
            let is_written: Vec<_> = lent.iter().map(Option::is_some).collect();
            let (mut new, mut bound) = (Vec::new(), Vec::new());
            for (output, bytes) in wanted.iter().zip(lent) {
                match output.direct.as_ref().zip(bytes) {
                    Some((&(dtype, shape, _), bytes)) => {
                        bound.push((output.position, Output::from_bytes(dtype, bytes, shape)?));
                    }
                    None => new.push(output.position),
                }
            }
            let deliver = |mut results: Vec<SharedTensor>| {
                let value = |(output, &is_written): (&Wanted<'_>, _)| match output.target {
                    Target::Given(given) if is_written => Ok(given.clone()),
                    _ => self.value_of(&mut results[output.position], output),
                };
                Ok(wanted.iter().zip(&is_written).map(value).collect::<Result<Vec<_>>>())
            };
            self.in_session(flag, |session| session.run_then(inputs, &new, &mut bound, deliver))?
        })
    }

    fn in_session<T>(
        &self,
        flag: Option<&CancelFlag>,
        work: impl FnOnce(&mut tenstow::Session) -> tenstow::Result<T>,
    ) -> Result<T> {
        let idle = lock(&self.idle).pop();
        let mut session = idle.map_or_else(|| self.model.session(), Ok)?;
        let outcome = match flag {
            Some(flag) => flag.watch(session.cancel_handle(), || work(&mut session)),
            None => work(&mut session),
        };
        let mut idle = lock(&self.idle);
        if idle.len() < MOST_IDLE {
            idle.push(session);
        }
        Ok(outcome?)
    }

    /// The value for a result. Under a limit it is a copy, so that the values which a program keeps cannot use the limit up.
    fn value_of(&self, result: &mut SharedTensor, output: &Wanted<'_>) -> Result<Value> {
        let info = match output.target {
            Target::New(info) => info.clone(),
            Target::Given(value) => value.memory_info().cloned().unwrap_or(HOST),
        };
        let (host, is_limited) = (self.device.host(), self.device.memory().limit_bytes.is_some());
        let (dtype, shape) = (result.dtype(), result.shape().to_vec());
        let tensor = if host != self.device && (info.is_on_gpu() || !is_limited) {
            Tensor::on_gpu(std::mem::replace(result, SharedTensor::new(dtype, &[0])), info, host)
        } else if is_limited || shape.iter().product::<usize>() * dtype.size() <= SMALL_BYTES {
            Tensor::on_host(dtype, shape, info, Memory::copy_of(result.read(&host)?.as_bytes()?)?)
        } else {
            Tensor::on_host(dtype, shape, info, Memory::taking(result, &host)?)
        };
        match &self.signature.outputs.list[output.position].encoding {
            Some(encoding) => decode(tensor, encoding, &self.model),
            None => Ok(tensor.into()),
        }
    }
}

fn within<'a>(what: &'a str, name: &'a str) -> impl FnOnce(Status) -> Status {
    move |status| status.within(format_args!("{what} '{name}'"))
}
