//! Models, and the sessions in which any number of threads run one.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, TryLockError};

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use tenstow::{Encoding, ErrorKind, Result, Session, SharedTensor, TensorInfo};
use tenstow_core::{error, lock};

use crate::array::Array;
use crate::bound::BoundOutputs;
use crate::detach::detached;
use crate::device::Device;
use crate::inputs::{Feed, Inputs};
use crate::stop::Stop;
use crate::tensor::Tensor;

/// A name, a type, the sizes unless there is no declared rank, and the names of the axes.
type Signature = (String, String, Option<Vec<Option<usize>>>, Vec<String>);
type Figures = (String, BTreeMap<&'static str, usize>);
type DataSize = (String, String, Option<i64>);
type Bounds = Vec<(String, i64)>;

/// The arguments of one run.
struct Request<'py, 'a> {
    feeds: Vec<Feed<'py>>,
    /// The positions of the outputs to return.
    wanted: Vec<usize>,
    /// Further outputs, which go to the caller's memory.
    bound: BoundOutputs,
    stop: Option<&'a Stop>,
}

/// An output in memory of its own.
#[derive(IntoPyObject)]
enum Allocated {
    OnHost(Array),
    OnDevice(Tensor),
}

#[pyclass(frozen)]
pub struct Model {
    model: tenstow::Model,
    device: tenstow::Device,
}

#[pymethods]
impl Model {
    #[staticmethod]
    fn load(py: Python<'_>, path: PathBuf, device: &Device) -> PyResult<Self> {
        let model = detached(py, || tenstow::Model::load(path, &device.0))?;
        Ok(Self { model, device: device.0.clone() })
    }

    /// A thread that drops `bytes` without the interpreter's lock only leaves it for the next one that has the lock.
    #[staticmethod]
    fn from_bytes(py: Python<'_>, bytes: PyBackedBytes, device: &Device) -> PyResult<Self> {
        let model = detached(py, || tenstow::Model::from_owner(bytes, &device.0))?;
        Ok(Self { model, device: device.0.clone() })
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        detached(py, || self.model.save(path))
    }

    fn compile_for(&self, py: Python<'_>, shapes: Vec<(String, Vec<usize>)>) -> PyResult<()> {
        let shapes: Vec<_> = shapes.iter().map(|(name, shape)| (&name[..], &shape[..])).collect();
        detached(py, || self.model.compile_for(&shapes))
    }

    fn inputs(&self) -> Vec<Signature> {
        self.model.inputs().into_iter().map(signature).collect()
    }

    fn overridable_initializers(&self) -> Vec<Signature> {
        self.model.overridable_initializers().into_iter().map(signature).collect()
    }

    fn outputs(&self) -> Vec<Signature> {
        self.model.outputs().into_iter().map(signature).collect()
    }

    fn strings(&self) -> &[String] {
        self.model.strings()
    }

    fn string_inputs(&self) -> Vec<String> {
        self.model.inputs().into_iter().filter(|info| info.encoding.is_some()).map(|info| info.name).collect()
    }

    /// For each output that has an encoding: its position, its kind or the type of its keys, and its sizes or keys.
    fn output_encodings(&self) -> Vec<(usize, &'static str, Vec<i64>, Vec<String>)> {
        let describe = |(position, info): (usize, TensorInfo)| {
            Some(match info.encoding? {
                Encoding::IntegerMaps(keys) => (position, "int64", keys, Vec::new()),
                Encoding::StringMaps(keys) => (position, "string", Vec::new(), keys),
                Encoding::Sequence(sizes) => {
                    (position, "sequence", sizes.iter().map(|&size| size as i64).collect(), Vec::new())
                }
                _ => (position, "strings", Vec::new(), Vec::new()),
            })
        };
        self.model.outputs().into_iter().enumerate().filter_map(describe).collect()
    }

    fn metadata(&self) -> (&str, &str, &str, &str, &str, i64, &BTreeMap<String, String>) {
        let metadata = self.model.metadata();
        (
            &metadata.producer_name,
            &metadata.graph_name,
            &metadata.domain,
            &metadata.description,
            &metadata.graph_description,
            metadata.version,
            &metadata.properties,
        )
    }

    fn plan(
        &self,
        py: Python<'_>,
        feeds: Vec<Feed<'_>>,
        bounds: Option<Bounds>,
    ) -> PyResult<(bool, bool, Vec<DataSize>, Vec<Figures>)> {
        let inputs = Inputs::new(feeds)?;
        let plan = |inputs: &[(&str, tenstow::Input<'_>)]| match &bounds {
            Some(bounds) => self.model.plan_assuming(inputs, &borrowed(bounds)),
            None => self.model.plan_for(inputs),
        };
        let plan = detached(py, || inputs.lend(plan))?;
        let figures = |device: tenstow::DevicePlan| {
            let figures = [
                ("peak_bytes", device.peak_bytes),
                ("minimum_limit_bytes", device.minimum_limit_bytes),
                ("weight_bytes", device.weight_bytes),
                ("streamed_bytes", device.streamed_bytes),
                ("texture_bytes", device.texture_bytes),
                ("arena_bytes", device.arena_bytes),
                ("input_bytes", device.input_bytes),
                ("output_bytes", device.output_bytes),
            ];
            (device.name, figures.into())
        };
        let sizes = plan.data_sizes.into_iter().map(|size| (size.name, size.node, size.bound)).collect();
        Ok((plan.exact, plan.upper_bound, sizes, plan.devices.into_iter().map(figures).collect()))
    }
}

fn borrowed(bounds: &Bounds) -> Vec<(&str, i64)> {
    bounds.iter().map(|(name, bound)| (&name[..], *bound)).collect()
}

fn signature(info: TensorInfo) -> Signature {
    (info.name, info.dtype.to_string(), info.has_rank.then_some(info.shape), info.axis_names)
}

/// Gives each run a session that no other is using. They share the weights, and each has its own arena.
#[pyclass(frozen)]
pub struct Runner {
    model: tenstow::Model,
    device: tenstow::Device,
    /// The session that holds what was reserved. A run takes it whenever it is free.
    first: Mutex<Session>,
    /// Whether the first session may hold a reservation.
    is_reserved: AtomicBool,
    spares: Mutex<Vec<Session>>,
}

impl Runner {
    fn in_session<T>(&self, inputs: &Inputs, work: impl Fn(&mut Session) -> Result<T>) -> Result<T> {
        match self.first.try_lock() {
            Ok(mut first) => return work(&mut first),
            Err(TryLockError::Poisoned(first)) => return work(&mut first.into_inner()),
            Err(TryLockError::WouldBlock) => {}
        }
        let spare = lock(&self.spares).pop();
        let mut session = spare.map_or_else(|| self.model.session(), Ok)?;
        let outcome = work(&mut session);
        lock(&self.spares).push(session);
        match outcome {
            // A reserved arena is never evicted, so a run that has no room beside it needs that very session.
            Err(error)
                if error.kind() == ErrorKind::OverLimit && self.is_reserved.load(Relaxed) && self.can_fit(inputs) =>
            {
                work(&mut lock(&self.first))
            }
            outcome => outcome,
        }
    }

    /// Whether a run on `inputs` fits the limit at all, so that waiting for the first session is not in vain.
    fn can_fit(&self, inputs: &Inputs) -> bool {
        let (plan, limit) = (inputs.lend(|inputs| self.model.plan_for(inputs)), self.device.memory().limit_bytes);
        // The inputs may be borrowed, or be on the device already.
        let least = |device: &tenstow::DevicePlan| device.minimum_limit_bytes.saturating_sub(device.input_bytes);
        plan.is_ok_and(|plan| Some(least(&plan.devices[0])) <= limit)
    }

    /// Runs the model, and converts the outputs at the `wanted` positions, of which none comes twice.
    ///
    /// The conversion is part of the run, so other threads wait for the memory that it frees instead of being refused.
    fn deliver<T: Send>(
        &self,
        py: Python<'_>,
        Request { feeds, wanted, bound, stop }: Request<'_, '_>,
        convert: impl Fn(usize, SharedTensor) -> Result<T> + Sync,
    ) -> PyResult<Vec<T>> {
        let inputs = Inputs::new(feeds)?;
        let select = |outputs: Vec<SharedTensor>| {
            bound.complete(&outputs)?;
            let mut outputs: Vec<_> = outputs.into_iter().map(Some).collect();
            let take = |&position: &usize| {
                let tensor = outputs.get_mut(position).and_then(Option::take);
                convert(position, tensor.ok_or_else(|| error!(InvalidInput, "there is no output {position}"))?)
            };
            wanted.iter().map(take).collect()
        };
        let run = |session: &mut Session| {
            inputs.lend(|inputs| bound.lend(|bound| session.run_then(inputs, &wanted, bound, select)))
        };
        let run = |session: &mut Session| match stop {
            Some(stop) => stop.0.watch(session.cancel_handle(), || run(session)),
            None => run(session),
        };
        detached(py, || self.in_session(&inputs, run))
    }

    /// Leaves an output where it is: on the device, or on its host after a host fallback.
    fn keep(&self, output: SharedTensor) -> Result<Tensor> {
        let place = if output.is_current(&self.device) { self.device.clone() } else { self.device.host() };
        Tensor::at(output, place)
    }
}

#[pymethods]
impl Runner {
    #[new]
    fn new(py: Python<'_>, model: &Model) -> PyResult<Self> {
        let (first, spares) = (Mutex::new(detached(py, || model.model.session())?), Mutex::default());
        Ok(Self {
            model: model.model.clone(),
            device: model.device.clone(),
            first,
            is_reserved: AtomicBool::new(false),
            spares,
        })
    }

    fn run(
        &self,
        py: Python<'_>,
        feeds: Vec<Feed<'_>>,
        wanted: Vec<usize>,
        stop: Option<&Stop>,
    ) -> PyResult<Vec<Array>> {
        let request = Request { feeds, wanted, bound: BoundOutputs::default(), stop };
        self.deliver(py, request, |_, tensor| Array::new(tensor, &self.device))
    }

    /// Runs the model into the `bound` outputs, and returns the `wanted` ones. Those at the positions `on_device` are
    /// left where they were computed.
    fn run_to(
        &self,
        py: Python<'_>,
        feeds: Vec<Feed<'_>>,
        wanted: Vec<usize>,
        on_device: Vec<usize>,
        bound: Vec<(usize, Feed<'_>)>,
        stop: Option<&Stop>,
    ) -> PyResult<Vec<Allocated>> {
        let request = Request { feeds, wanted, bound: BoundOutputs::new(bound)?, stop };
        self.deliver(py, request, |position, tensor| match on_device.contains(&position) {
            true => self.keep(tensor).map(Allocated::OnDevice),
            false => Array::new(tensor, &self.device).map(Allocated::OnHost),
        })
    }

    fn reserve(&self, py: Python<'_>, feeds: Vec<Feed<'_>>, bounds: Option<Bounds>) -> PyResult<()> {
        let inputs = Inputs::new(feeds)?;
        let reserve = |inputs: &[(&str, tenstow::Input<'_>)]| {
            let mut first = lock(&self.first);
            self.is_reserved.store(true, Relaxed);
            match &bounds {
                Some(bounds) => first.reserve_assuming(inputs, &borrowed(bounds)).map(drop),
                None => first.reserve_for(inputs).map(drop),
            }
        };
        detached(py, || inputs.lend(reserve))
    }

    fn trim(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || {
            lock(&self.spares).clear();
            let mut first = lock(&self.first);
            first.trim().map(|()| self.is_reserved.store(false, Relaxed))
        })
    }
}
