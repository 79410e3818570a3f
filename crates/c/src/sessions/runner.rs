//! Runs a model from any number of threads, from values to values.

use std::sync::{Arc, Mutex, PoisonError, RwLock};

use tenstow::{CancelFlag, DType, Device, Encoding, ErrorKind, Input, Model, Output, SharedTensor, TensorInfo};

use crate::status::{Result, Status, require};
use crate::values::encoding::{StringPositions, decode};
use crate::values::lock;
use crate::values::memory::Memory;
use crate::values::memory_info::MemoryInfo;
use crate::values::tensor::{Numbers, Tensor};
use crate::values::types::Element;
use crate::values::value::Value;

/// Runs under a limit wait for each other's memory, but not for results that are still being copied out of it. So each
/// shares this lock until its results are out, and one that is refused tries again with the lock to itself.
static DELIVERY: RwLock<()> = RwLock::new(());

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
    pub inputs: Vec<TensorInfo>,
    pub initializers: Vec<TensorInfo>,
    pub outputs: Vec<TensorInfo>,
    strings: StringPositions,
    /// The sessions that no run is using. They share the weights, and each has its own arena.
    idle: Mutex<Vec<tenstow::Session>>,
}

/// What a run reads of one input.
enum Feed {
    Numbers(DType, Numbers),
    Positions(Vec<i64>),
}

impl Feed {
    fn of_numbers(dtype: DType, numbers: Numbers) -> Result<Self> {
        Ok(match numbers {
            Numbers::Host(memory) if !memory.is_aligned_for(dtype) => {
                Self::Numbers(dtype, Numbers::Host(Arc::new(Memory::copy_of(memory.bytes())?)))
            }
            _ => Self::Numbers(dtype, numbers),
        })
    }

    fn input<'a>(&'a self, shape: &'a [usize]) -> Result<Input<'a>> {
        Ok(match self {
            Self::Numbers(dtype, Numbers::Host(memory)) => Input::from_bytes(*dtype, memory.bytes(), shape)?,
            Self::Numbers(_, Numbers::Gpu(tensor, _)) => Input::from(&**tensor),
            Self::Positions(positions) => Input::from_slice(positions, shape),
        })
    }

    fn memory(&self) -> Option<&Memory> {
        if let Self::Numbers(_, Numbers::Host(memory)) = self { Some(memory) } else { None }
    }
}

/// One output that a run is asked for.
struct Wanted<'a> {
    declared: &'a TensorInfo,
    target: &'a Target,
    /// The position of an earlier request for the same output.
    repeats: Option<usize>,
    /// The caller's memory, if the run may be able to write it directly.
    direct: Option<(DType, &'a [usize], Arc<Memory>)>,
}

impl Runner {
    /// Reads the model's weights, so that what is wrong with them shows now.
    pub fn new(model: Model, device: Device) -> Result<Self> {
        let (idle, strings) = (Mutex::new(vec![model.session()?]), StringPositions::of(&model));
        let (inputs, initializers, outputs) = (model.inputs(), model.overridable_initializers(), model.outputs());
        Ok(Self { model, device, inputs, initializers, outputs, strings, idle })
    }

    pub fn input(&self, name: &str) -> Result<&TensorInfo> {
        let initializer = self.initializers.iter().find(|info| info.name == name);
        initializer.map_or_else(|| find(&self.inputs, name, "input"), Ok)
    }

    pub fn output(&self, name: &str) -> Result<&TensorInfo> {
        find(&self.outputs, name, "output")
    }

    /// Runs the model, and returns the value of each of `outputs`.
    pub fn run(
        &self,
        flag: Option<&CancelFlag>,
        inputs: &[(impl AsRef<str>, Value)],
        outputs: &[(impl AsRef<str>, Target)],
    ) -> Result<Vec<Value>> {
        require!(!outputs.is_empty(), "a run needs at least one output");
        let feeds = inputs.iter().map(|(name, value)| self.feed(name.as_ref(), value)).collect::<Result<Vec<_>>>()?;
        let mut named = Vec::with_capacity(feeds.len());
        for ((name, _), (feed, shape)) in inputs.iter().zip(&feeds) {
            let input = feed.input(shape).map_err(in_input(name.as_ref()))?;
            named.push((name.as_ref(), input));
        }
        let mut wanted = Vec::with_capacity(outputs.len());
        for (name, target) in outputs {
            wanted.push(self.want(name.as_ref(), target, &wanted)?);
        }

        let read: Vec<_> = feeds.iter().filter_map(|(feed, _)| feed.memory()).collect();
        let attempt = || self.execute(flag, &named, &read, &wanted).map(|results| self.deliver(&wanted, results));
        if self.device.memory().limit_bytes.is_none() {
            return attempt()?;
        }
        let shared = DELIVERY.read().unwrap_or_else(PoisonError::into_inner);
        match attempt() {
            Err(error) if error.kind() == ErrorKind::OverLimit && self.can_fit(&named) => {
                drop(shared);
                let _alone = DELIVERY.write().unwrap_or_else(PoisonError::into_inner);
                attempt()?
            }
            outcome => outcome?,
        }
    }

    /// What a run reads of `value`, and the shape that it is given with.
    fn feed<'a>(&self, name: &str, value: &'a Value) -> Result<(Feed, &'a [usize])> {
        let declared = self.input(name)?;
        let feed = value.tensor().and_then(|tensor| {
            // ONNX Runtime does not check the rank of a scalar, and programs rely on that.
            let is_scalar =
                declared.has_rank && declared.shape.is_empty() && tensor.shape.iter().all(|&size| size == 1);
            let feed = match declared.encoding {
                Some(Encoding::Strings) => Feed::Positions(self.strings.encode(tensor)?),
                _ if is_scalar => Feed::of_numbers(tensor.dtype()?, Numbers::Host(tensor.memory()?))?,
                _ => Feed::of_numbers(tensor.dtype()?, tensor.numbers()?)?,
            };
            Ok((feed, if is_scalar { &[] } else { &tensor.shape[..] }))
        });
        feed.map_err(in_input(name))
    }

    fn want<'a>(&'a self, name: &str, target: &'a Target, earlier: &[Wanted<'_>]) -> Result<Wanted<'a>> {
        let declared = self.output(name)?;
        let repeats = earlier.iter().position(|other| std::ptr::eq(other.declared, declared));
        let direct = match target {
            Target::Given(Value::Tensor(tensor)) if declared.encoding.is_none() && repeats.is_none() => {
                match (tensor.element, tensor.numbers()) {
                    (Element::Number(dtype), Ok(Numbers::Host(memory))) if memory.is_aligned_for(dtype) => {
                        Some((dtype, &tensor.shape[..], memory))
                    }
                    _ => None,
                }
            }
            _ => None,
        };
        Ok(Wanted { declared, target, repeats, direct })
    }

    /// Whether a run on `inputs` fits the limit at all, so that holding up the others is not in vain.
    fn can_fit(&self, inputs: &[(&str, Input<'_>)]) -> bool {
        // The inputs may be borrowed, or be on the device already.
        let least = |plan: &tenstow::DevicePlan| plan.minimum_limit_bytes.saturating_sub(plan.input_bytes);
        self.model.plan_for(inputs).is_ok_and(|plan| Some(least(&plan.devices[0])) <= self.device.memory().limit_bytes)
    }

    /// Runs the model. There is a tensor for each output that was neither written directly nor asked for before.
    fn execute(
        &self,
        flag: Option<&CancelFlag>,
        inputs: &[(&str, Input<'_>)],
        read: &[&Memory],
        wanted: &[Wanted<'_>],
    ) -> tenstow::Result<Vec<Option<SharedTensor>>> {
        let mut results: Vec<_> = wanted.iter().map(|_| None).collect();
        let direct: Vec<_> = wanted.iter().map(|output| output.direct.as_ref().map(|(.., memory)| &**memory)).collect();
        Memory::lend(read, &direct, |lent| {
            let mut outputs = Vec::with_capacity(wanted.len());
            for ((output, bytes), result) in wanted.iter().zip(lent).zip(&mut results) {
                let place = match output.direct.as_ref().zip(bytes) {
                    Some((&(dtype, shape, _), bytes)) => Output::from_bytes(dtype, bytes, shape)?,
                    None if output.repeats.is_some() => continue,
                    None => Output::from(result.insert(SharedTensor::new(output.declared.dtype, &[0]))),
                };
                outputs.push((&output.declared.name[..], place));
            }
            let idle = lock(&self.idle).pop();
            let mut session = idle.map_or_else(|| self.model.session(), Ok)?;
            let outcome = match flag {
                Some(flag) => flag.watch(session.cancel_handle(), || session.run_to(inputs, &mut outputs)),
                None => session.run_to(inputs, &mut outputs),
            };
            lock(&self.idle).push(session);
            outcome
        })?;
        Ok(results)
    }

    fn deliver(&self, wanted: &[Wanted<'_>], results: Vec<Option<SharedTensor>>) -> Result<Vec<Value>> {
        let mut values = Vec::<Value>::with_capacity(wanted.len());
        for (output, result) in wanted.iter().zip(results) {
            let value = match result {
                Some(result) => self.value_of(result, output).map(Some),
                None => Ok(output.repeats.map(|earlier| values[earlier].clone())),
            };
            let placed = value.and_then(|value| match (output.target, value) {
                (Target::Given(given), Some(value)) => given.tensor()?.assign(value.tensor()?).map(|()| given.clone()),
                (Target::Given(given), None) => Ok(given.clone()),
                (Target::New(_), value) => Ok(value.expect("only a given value is written directly")),
            });
            values.push(placed.map_err(|status| status.within(format_args!("output '{}'", output.declared.name)))?);
        }
        Ok(values)
    }

    /// The value for a result. Under a limit it is a copy, so that the values which a program keeps cannot use the limit up.
    fn value_of(&self, mut result: SharedTensor, output: &Wanted<'_>) -> Result<Value> {
        let info = match output.target {
            Target::New(info) => info.clone(),
            Target::Given(value) => value.memory_info()?.clone(),
        };
        let (host, is_limited) = (self.device.host(), self.device.memory().limit_bytes.is_some());
        let (dtype, shape) = (result.dtype(), result.shape().to_vec());
        let tensor = if host != self.device && (info.is_on_gpu() || !is_limited) {
            Tensor::on_gpu(result, info, host)
        } else if is_limited {
            Tensor::on_host(dtype, shape, info, Memory::copy_of(result.read(&host)?.as_bytes()?)?)
        } else {
            Tensor::on_host(dtype, shape, info, Memory::taking(&mut result, &host)?)
        };
        match &output.declared.encoding {
            Some(encoding) => decode(tensor, encoding, &self.model),
            None => Ok(tensor.into()),
        }
    }
}

fn find<'a>(declared: &'a [TensorInfo], name: &str, what: &str) -> Result<&'a TensorInfo> {
    declared.iter().find(|info| info.name == name).ok_or_else(|| {
        const LISTED: usize = 8;
        let mut names: Vec<_> = declared.iter().take(LISTED).map(|info| format!("'{}'", info.name)).collect();
        names.extend((declared.len() > LISTED).then(|| format!("and {} more", declared.len() - LISTED)));
        let names = if names.is_empty() { "none".into() } else { names.join(", ") };
        Status::invalid(format_args!("the model has no {what} '{name}'; it has {names}"))
    })
}

fn in_input(name: &str) -> impl FnOnce(Status) -> Status {
    move |status| status.within(format_args!("input '{name}'"))
}
