//! What a plan tells the user.

use std::sync::Arc;

use tenstow_core::index::IndexSlice;
use tenstow_core::{Error, ErrorKind, text};
use tenstow_ir::bytecode::{DataSizeId, DataSizeKind, Executable};

use crate::bind::ArenaAllocation;
use crate::exec::{Seen, advice};

/// A loop that may make this many trips has been given no real bound.
pub(super) const ENDLESS: i64 = i32::MAX as i64;

/// How much of a run a plan covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Coverage {
    /// The plan ends at a size or a branch that depends on data.
    Partial,
    /// The plan takes such sizes at their bounds, and no run within those needs more.
    UpperBound,
    /// The plan is that of the run.
    Exact,
}

/// A size that depends on data, as a plan or a run has found it.
#[derive(Clone, Debug)]
pub struct DataSize {
    /// The name by which the user bounds the size.
    pub name: String,
    /// The node of the model that first needs the size.
    pub node: Arc<str>,
    /// The most that the model lets the size be, if it says and that is known.
    pub bound: Option<i64>,
    /// The largest value that the size had, if the run got to it.
    pub value: Option<i64>,
}

pub(crate) fn data_sizes(program: &Executable, seen: &IndexSlice<DataSizeId, [Seen]>) -> Vec<DataSize> {
    let listed = program.data_sizes.iter().zip(seen).filter(|(size, _)| size.kind != DataSizeKind::Trips);
    let report = |(size, seen): (&tenstow_ir::bytecode::DataSize, &Seen)| DataSize {
        name: size.name.clone(),
        node: Arc::clone(&size.node),
        bound: seen.bound.filter(|&bound| size.kind != DataSizeKind::Iterations || bound < ENDLESS),
        value: seen.value,
    };
    listed.map(report).collect()
}

/// What one run takes on one fresh device.
#[derive(Clone, Debug)]
pub struct Plan {
    /// How much of the run the plan covers.
    pub coverage: Coverage,
    /// The budget's high-water mark.
    pub peak_bytes: usize,
    /// The least limit under which the run succeeds.
    pub minimum_limit_bytes: usize,
    /// The size of the weights, as the device holds them.
    pub weight_bytes: usize,
    /// The size of the weights that the limit leaves in their files.
    pub streamed_bytes: usize,
    /// The size of the weights and intermediate tensors that are textures.
    pub texture_bytes: usize,
    /// The packed size of the arena, for the region that needs the largest.
    pub arena_bytes: usize,
    /// The most arena bytes that are live at one step.
    pub arena_floor_bytes: usize,
    /// The size of the inputs, before any rounding.
    pub input_bytes: usize,
    /// The size of the outputs, before any rounding.
    pub output_bytes: usize,
    /// Everything in the largest arena.
    pub allocations: Vec<ArenaAllocation>,
    /// The nodes that the device leaves to the host.
    pub fallbacks: Vec<Fallback>,
}

impl Plan {
    /// The refusal of a run whose least plan on `device` this is, under a `limit` that is lower.
    pub fn refusal(&self, device: &str, limit: usize) -> Error {
        let [needed, allowed] = [self.minimum_limit_bytes, limit].map(text::exact_size);
        let at_least = if self.coverage == Coverage::Partial { "at least " } else { "" };
        let parts =
            [(self.arena_bytes, "its arena"), (self.input_bytes, "its inputs"), (self.output_bytes, "its outputs")];
        let remedy = format!("give smaller inputs, or raise the limit to {at_least}{} bytes", self.minimum_limit_bytes);
        let cause = format!("the run needs {at_least}{needed} on {device}, but the limit is {allowed}");
        Error::new(ErrorKind::OverLimit, cause).with_lines(advice(device, &parts, &self.allocations, remedy))
    }
}

/// A node that runs on the host, and what that costs.
#[derive(Clone, Debug)]
pub struct Fallback {
    /// The model's name for the node.
    pub node: Arc<str>,
    /// Why the node's device cannot run it.
    pub reason: String,
    /// The bytes that are copied to the host for the node, and back.
    pub copied_bytes: usize,
}
