//! What a run will need.

use std::fmt;

use tenstow_core::{Devices, Error, PerDevice};
use tenstow_vm::Coverage;

/// The memory of one run, from [`Model::plan`](crate::Model::plan).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// Whether the figures hold to the byte for a fresh device, one session and one run, whose inputs are tensors on
    /// the [host](crate::Device::host) and whose outputs are read there. Inputs that are borrowed slices take that much less.
    ///
    /// The figures are not exact if a size or a branch depends on data. The plan then ends there, and a run needs at
    /// least what it says, unless it was made [with bounds](crate::Model::plan_assuming).
    pub exact: bool,
    /// Whether the figures cover the whole run: they are exact, or take each size that depends on data at its bound.
    pub upper_bound: bool,
    /// The sizes that depend on data.
    pub data_sizes: Vec<DataSize>,
    /// One entry for each device that the model was loaded on, and then one for their host unless it is among them.
    pub devices: Vec<DevicePlan>,
}

impl Plan {
    pub(crate) fn new(plans: PerDevice<tenstow_vm::Plan>, sizes: Vec<tenstow_vm::DataSize>, devices: &Devices) -> Self {
        let fallback = |tenstow_vm::Fallback { node, reason, copied_bytes }: &tenstow_vm::Fallback| Fallback {
            node: node.to_string(),
            reason: reason.clone(),
            copied_bytes: *copied_bytes,
        };
        let public = |(plan, device): (tenstow_vm::Plan, &tenstow_core::Device)| DevicePlan {
            name: device.name().into(),
            peak_bytes: plan.peak_bytes,
            weight_bytes: plan.weight_bytes,
            streamed_bytes: plan.streamed_bytes,
            texture_bytes: plan.texture_bytes,
            arena_bytes: plan.arena_bytes,
            arena_floor_bytes: plan.arena_floor_bytes,
            input_bytes: plan.input_bytes,
            output_bytes: plan.output_bytes,
            minimum_limit_bytes: plan.minimum_limit_bytes,
            fallbacks: plan.fallbacks.iter().map(fallback).collect(),
            inner: Inner(plan),
        };
        Self {
            exact: plans[0].coverage == Coverage::Exact,
            upper_bound: plans[0].coverage != Coverage::Partial,
            data_sizes: sizes.into_iter().map(DataSize::new).collect(),
            devices: plans.into_iter().zip(devices.all()).map(public).collect(),
        }
    }
}

/// A size that depends on data: how many elements `NonZero` finds, how long a loop goes on, a length that the model
/// predicts, or the condition of a branch.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DataSize {
    /// The name by which a [plan](crate::Model::plan_assuming) is given the size's bound. It comes from the name of the
    /// node or the input, and stays the same for as long as the model does.
    pub name: String,
    /// The node of the model that first needs the size.
    pub node: String,
    /// The most that the model lets the size be. It is `None` if the model sets no bound, or if the size comes after
    /// another that has none.
    pub bound: Option<i64>,
    /// The largest value that the size had in a [run](crate::Session::data_sizes) that got to it. A float is rounded up.
    pub value: Option<i64>,
}

impl DataSize {
    pub(crate) fn new(tenstow_vm::DataSize { name, node, bound, value }: tenstow_vm::DataSize) -> Self {
        Self { name, node: node.to_string(), bound, value }
    }
}

/// One device's part of a [`Plan`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DevicePlan {
    /// The name of the device.
    pub name: String,
    /// The most bytes that the device holds at once, over loading and running.
    pub peak_bytes: usize,
    /// The size of the weights, as the device holds them.
    pub weight_bytes: usize,
    /// The size of the weights that the device's limit leaves in their files, and that each run reads.
    pub streamed_bytes: usize,
    /// The size of the weights and intermediate tensors that are textures.
    pub texture_bytes: usize,
    /// The size of the intermediate tensors and the kernels' scratch, packed. Textures are not in it.
    pub arena_bytes: usize,
    /// The most arena bytes that are live at one step, which no packing can beat.
    pub arena_floor_bytes: usize,
    /// The size of the inputs.
    pub input_bytes: usize,
    /// The size of the outputs.
    pub output_bytes: usize,
    /// The least memory limit under which the run succeeds.
    pub minimum_limit_bytes: usize,
    /// The nodes that the device cannot run.
    pub fallbacks: Vec<Fallback>,
    inner: Inner,
}

impl DevicePlan {
    /// Everything in the arena. This is for the `tenstow` command, and is not part of the API.
    #[doc(hidden)]
    pub fn __allocations(&self) -> &[tenstow_vm::ArenaAllocation] {
        &self.inner.0.allocations
    }

    /// The refusal of the run under a `limit` that is less than its least. This is for the `tenstow` command, and is not
    /// part of the API.
    #[doc(hidden)]
    pub fn __refusal(&self, limit: usize) -> Error {
        self.inner.0.refusal(&self.name, limit)
    }
}

#[derive(Clone)]
struct Inner(tenstow_vm::Plan);

impl fmt::Debug for Inner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

/// A node that runs on the CPU because its device cannot run it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fallback {
    /// The model's name for the node.
    pub node: String,
    /// Why the node's device cannot run it.
    pub reason: String,
    /// The bytes that each run copies to the CPU for the node, and back.
    pub copied_bytes: usize,
}
