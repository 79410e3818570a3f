//! Running models.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use smallvec::{SmallVec, smallvec};
use tenstow_core::{Result, ensure, error, text};
use tenstow_vm::{ModelSession, PlannedInput, RunOptions, Target};

use crate::{CancelHandle, DataSize, Input, Model, Output, Outputs, SharedTensor};

/// Runs a [`Model`] on inputs of any size. It holds the arena, which grows to fit each run. The arena shrinks after eight
/// runs in a row that use less than a quarter of it, and goes if the device's limit needs the room between runs.
pub struct Session {
    inner: ModelSession,
    devices: usize,
    names: Arc<[String]>,
    /// The tensors that a run to the caller's outputs writes. The caller's own are swapped in for that run.
    lent: Outputs,
}

impl Session {
    pub(crate) fn new(model: &Model) -> Result<Self> {
        let names = model.outputs().into_iter().map(|output| output.name).collect();
        let (inner, devices) =
            (ModelSession::new(&model.variants)?, model.variants.description().devices().all().len());
        Ok(Self { inner, devices, names, lent: Outputs::default() })
    }

    /// Runs the model on the named inputs. After an error the session works as before.
    pub fn run(&mut self, inputs: &[(&str, Input<'_>)]) -> Result<Outputs> {
        let mut outputs = Outputs::default();
        self.run_into(inputs, &mut outputs)?;
        Ok(outputs)
    }

    /// Runs the model and reuses the memory of `outputs`. A call with the same shapes as the one before allocates
    /// no tensor memory, and on the CPU nothing at all. If the run fails, the outputs are untouched or hold no data.
    pub fn run_into(&mut self, inputs: &[(&str, Input<'_>)], outputs: &mut Outputs) -> Result<()> {
        self.execute(inputs, outputs, RunOptions::default(), |_| Ok(()))
    }

    /// Runs the model, and puts each named output where the caller [wants it](Output). The others are not computed.
    ///
    /// # Errors
    /// Besides those of [`Session::run`], `InvalidInput` for a name that is unknown or given twice, and for a slice of
    /// another type or shape than its output. The tensors are then untouched or hold no data.
    pub fn run_to(&mut self, inputs: &[(&str, Input<'_>)], outputs: &mut [(&str, Output<'_>)]) -> Result<()> {
        self.execute_to(inputs, outputs, false)
    }

    /// Queues a run on its GPU, and returns without waiting for it. Its outputs can go straight into other runs and
    /// operations, and its inputs may be changed or dropped at once. On the CPU it is [`Session::run`].
    ///
    /// The host still waits where it takes part: for a size that depends on data, a copy between devices or a streamed
    /// weight. A session that [keeps a cache](Session::keep_cache) waits for the whole run.
    ///
    /// ```
    /// # use tenstow::{Device, Input, Model};
    /// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).unwrap();
    /// # let device = Device::cpu();
    /// let mut session = Model::load("examples/digits/model.onnx", &device)?.session()?;
    /// let stroke = [0.0f32, 0.0, 0.0, 16.0, 16.0, 0.0, 0.0, 0.0].repeat(8);
    /// let outputs = session.enqueue(&[("image", Input::from_slice(&stroke, &[1, 8, 8]))])?;
    /// assert_eq!(outputs["digit"].to_vec::<i64>()?, [1]); // waits
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`Session::run`], except that what only a kernel finds, such as an index out of range,
    /// [comes later](crate#queued-work).
    pub fn enqueue(&mut self, inputs: &[(&str, Input<'_>)]) -> Result<Outputs> {
        let mut outputs = Outputs::default();
        self.execute(inputs, &mut outputs, RunOptions { queues: true, ..RunOptions::default() }, |_| Ok(()))?;
        Ok(outputs)
    }

    /// [Queues](Session::enqueue) a run whose outputs go where those of [`Session::run_to`] do.
    ///
    /// # Errors
    /// Those of the two.
    pub fn enqueue_to(&mut self, inputs: &[(&str, Input<'_>)], outputs: &mut [(&str, Output<'_>)]) -> Result<()> {
        self.execute_to(inputs, outputs, true)
    }

    /// Runs the model, and hands its outputs to `deliver` while other runs under its limit still wait for their memory. So
    /// threads that copy their results out there are never refused because of each other's outputs.
    ///
    /// Outputs are known by their positions in [`Model::outputs`]. Those that are `wanted` get new tensors, and those that are
    /// `bound` go [where the caller says](Output); a bound tensor moves to `deliver`. It gets a tensor for every position, of
    /// which the others hold no data. It must take no memory under the limit, or it may wait for its own run.
    ///
    /// ```
    /// # use tenstow::{Device, Input, Model};
    /// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).unwrap();
    /// let cpu = Device::builder("cpu").memory_limit(1 << 20).open()?;
    /// let mut session = Model::load("examples/digits/model.onnx", &cpu)?.session()?;
    /// let stroke = [0.0f32, 0.0, 0.0, 16.0, 16.0, 0.0, 0.0, 0.0].repeat(8);
    /// let inputs = [("image", Input::from_slice(&stroke, &[1, 8, 8]))];
    /// assert_eq!(session.run_then(&inputs, &[0], &mut [], |outputs| outputs[0].to_vec::<i64>())?, [1]);
    /// assert!(session.run_then(&inputs, &[2], &mut [], |_| Ok(())).is_err());
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`Session::run_to`] and of `deliver`.
    pub fn run_then<T>(
        &mut self,
        inputs: &[(&str, Input<'_>)],
        wanted: &[usize],
        bound: &mut [(usize, Output<'_>)],
        deliver: impl Fn(Vec<SharedTensor>) -> Result<T>,
    ) -> Result<T> {
        let take = |tensor: &mut SharedTensor| std::mem::replace(tensor, no_data());
        let deliver = |tensors: &mut [SharedTensor]| deliver(tensors.iter_mut().map(take).collect());
        let mut targets: SmallVec<[Target<'_>; 8]> = self.names.iter().map(|_| Target::Unwanted).collect();
        for &position in wanted.iter().chain(bound.iter().map(|(position, _)| position)) {
            ensure!(position < targets.len(), InvalidInput, "there is no output {position}");
            targets[position] = Target::Device;
        }
        let mut outputs = Outputs::default();
        outputs.tensors.resize_with(self.names.len(), no_data);
        for (position, output) in bound {
            output.tensor.iter_mut().for_each(|tensor| outputs.tensors[*position] = take(tensor));
            targets[*position] = output.target.reborrow();
        }
        self.execute(inputs, &mut outputs, RunOptions { targets: &mut targets, ..RunOptions::default() }, deliver)
    }

    /// Runs the model as [`Session::run_into`] does, and times each launch.
    pub fn profile(&mut self, inputs: &[(&str, Input<'_>)], outputs: &mut Outputs) -> Result<Vec<NodeTime>> {
        let mut timings = Vec::new();
        self.execute(inputs, outputs, RunOptions { timings: Some(&mut timings), ..RunOptions::default() }, |_| Ok(()))?;
        let time = |tenstow_vm::Timing { node, operation, shape, duration }| NodeTime {
            node: (*node).into(),
            operation,
            shape,
            duration,
        };
        Ok(timings.into_iter().map(time).collect())
    }

    /// Gets the memory for runs on inputs of up to these shapes now, so that a server fails as it starts rather than under
    /// load. The arena then stays until [`Session::trim`].
    ///
    /// Returns whether that covers the whole run. It does not where a [plan](Model::plan) would not be exact.
    ///
    /// ```
    /// # use tenstow::{Device, ErrorKind, Model};
    /// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).unwrap();
    /// let cpu = Device::builder("cpu").memory_limit(8 << 20).open()?;
    /// let mut session = Model::load("examples/digits/model.onnx", &cpu)?.session()?;
    /// assert_eq!(session.reserve(&[("image", &[1_000_000, 8, 8])]).unwrap_err().kind(), ErrorKind::OverLimit);
    /// assert!(session.reserve(&[("image", &[16, 8, 8])])?);
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    pub fn reserve(&mut self, largest: &[(&str, &[usize])]) -> Result<bool> {
        self.inner.reserve(largest.iter().map(|&(name, shape)| PlannedInput::shaped(name, shape)), None)
    }

    /// [Reserves](Session::reserve) the memory for inputs like these, whose values count as in [`Model::plan_for`].
    pub fn reserve_for(&mut self, largest: &[(&str, Input<'_>)]) -> Result<bool> {
        self.inner.reserve(largest.iter().map(|(name, input)| input.planned(name)), None)
    }

    /// [Reserves](Session::reserve) the memory for inputs like these, and for sizes that depend on data up to `bounds`, which
    /// count as in [`Model::plan_assuming`]. Returns whether that covers the whole run.
    pub fn reserve_assuming(&mut self, largest: &[(&str, Input<'_>)], bounds: &[(&str, i64)]) -> Result<bool> {
        self.inner.reserve(largest.iter().map(|(name, input)| input.planned(name)), Some(bounds))
    }

    /// The sizes that depend on data, with the largest value that each had in the last run.
    pub fn data_sizes(&self) -> Vec<DataSize> {
        self.inner.current().data_sizes().into_iter().map(DataSize::new).collect()
    }

    /// Gives back the arena, reserved or not, and the memory that its devices have only cached.
    pub fn trim(&mut self) -> Result<()> {
        self.inner.trim()
    }

    /// Makes the session keep a decoder's KV cache, on its device, and append to it in place.
    ///
    /// The cache is each input that the model returns with something appended. It starts empty, with room for `capacity`
    /// positions; its other dynamic axes have size `batch`. Leave those inputs out of each run. Their outputs get a shape
    /// but no data, and a run that fails adds nothing. The session stays with the [variant](Model::compile_for) that it
    /// last ran.
    ///
    /// ```no_run
    /// # use tenstow::{Device, Input, Model};
    /// let mut session = Model::load("decoder.onnx", &Device::cpu())?.session()?;
    /// session.keep_cache(1, 1024)?;
    /// for token in [464i64, 3290, 318] {
    ///     let mask = vec![1i64; session.cache_len() + 1];
    ///     let outputs = session.run(&[
    ///         ("input_ids", Input::from_slice(&[token], &[1, 1])),
    ///         ("attention_mask", Input::from_slice(&mask, &[1, mask.len()])),
    ///     ])?;
    /// }
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    pub fn keep_cache(&mut self, batch: usize, capacity: usize) -> Result<()> {
        self.inner.keep_kv_caches(batch, capacity)
    }

    /// How many positions the [cache](Session::keep_cache) holds.
    pub fn cache_len(&self) -> usize {
        self.inner.current().kv_length()
    }

    /// Keeps only the first `len` positions of the [cache](Session::keep_cache). Zero starts a new text.
    pub fn truncate_cache(&mut self, len: usize) {
        self.inner.truncate_kv_caches(len);
    }

    /// A handle with which another thread can stop this session's runs.
    pub fn cancel_handle(&self) -> CancelHandle {
        CancelHandle(Arc::clone(self.inner.current().cancellation()))
    }

    /// What the last run did on each device, in the order of the model's [plan](Model::plan).
    pub fn usage(&self) -> Vec<Usage> {
        let usage = (0..self.devices).map(|device| self.inner.current().usage(device.into()));
        usage.map(|usage| Usage { launches: usage.launches, texture_bytes: usage.texture_bytes }).collect()
    }

    fn execute_to(
        &mut self,
        inputs: &[(&str, Input<'_>)],
        outputs: &mut [(&str, Output<'_>)],
        queues: bool,
    ) -> Result<()> {
        let mut positions = SmallVec::<[usize; 8]>::new();
        for (name, _) in &*outputs {
            let position = self.names.iter().position(|output| output == name).ok_or_else(|| {
                let names = text::brief_list(self.names.iter().map(|name| format!("'{name}'")));
                error!(InvalidInput, "the model has no output '{name}'; it returns {names}")
            })?;
            ensure!(!positions.contains(&position), InvalidInput, "output '{name}' was given twice");
            positions.push(position);
        }
        let mut lent = std::mem::take(&mut self.lent);
        lent.tensors.resize_with(self.names.len(), no_data);
        let exchange = |outputs: &mut [(&str, Output<'_>)], lent: &mut Outputs| {
            for ((_, output), &position) in outputs.iter_mut().zip(&positions) {
                output.tensor.iter_mut().for_each(|tensor| std::mem::swap(*tensor, &mut lent.tensors[position]));
            }
        };

        exchange(outputs, &mut lent);
        let mut is_kept: SmallVec<[bool; 8]> = smallvec![false; self.names.len()];
        let mut targets: SmallVec<[Target<'_>; 8]> = self.names.iter().map(|_| Target::Unwanted).collect();
        for ((_, output), &position) in outputs.iter_mut().zip(&positions) {
            (is_kept[position], targets[position]) = (output.tensor.is_some(), output.target.reborrow());
        }
        // The other tensors go before the lease ends, so that runs wait for their memory.
        let drop_others = |tensors: &mut [SharedTensor]| {
            tensors
                .iter_mut()
                .zip(&is_kept)
                .filter(|(_, is_kept)| !**is_kept)
                .for_each(|(tensor, _)| *tensor = no_data());
            Ok(())
        };
        let outcome =
            self.execute(inputs, &mut lent, RunOptions { targets: &mut targets, queues, timings: None }, drop_others);
        drop(targets);
        exchange(outputs, &mut lent);
        lent.tensors.clear();
        self.lent = lent;
        outcome
    }

    fn execute<T>(
        &mut self,
        inputs: &[(&str, Input<'_>)],
        outputs: &mut Outputs,
        options: RunOptions<'_, '_>,
        deliver: impl FnMut(&mut [SharedTensor]) -> Result<T>,
    ) -> Result<T> {
        let _span = tracing::debug_span!("run").entered();
        outputs.names = Arc::clone(&self.names);
        outputs.tensors.resize_with(self.names.len(), no_data);
        let inputs = inputs.iter().map(|&(name, input)| (name, input.0));
        self.inner.run_then(inputs, &mut outputs.tensors, |tensor| &mut tensor.0, options, deliver)
    }
}

fn no_data() -> SharedTensor {
    SharedTensor::new(crate::DType::F32, &[0])
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").finish_non_exhaustive()
    }
}

/// What a run did on one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The number of kernels that the run launched.
    pub launches: usize,
    /// The size of the weights and intermediate tensors that were textures.
    pub texture_bytes: usize,
}

/// How long one launch of a [profiled](Session::profile) run took.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodeTime {
    /// The node of the model that the launch came from.
    pub node: String,
    /// What the launch computed, such as `matmul+bias+gelu`.
    pub operation: String,
    /// The shape of the launch's result, as its kernel sees it.
    pub shape: Vec<usize>,
    /// The time until the device had finished the launch.
    pub duration: Duration,
}
