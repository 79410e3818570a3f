//! What a plan tells the user.

use std::sync::Arc;

use tenstow_alloc::Lifetime;
use tenstow_core::index::IndexVec;
use tenstow_core::{DType, DeviceId, Shape};
use tenstow_ir::bytecode::{Executable, Instruction};
use tenstow_ir::disassemble;

use crate::bind::{Binding, Step, StorageId, Work};

/// What one run takes on one fresh device.
#[derive(Clone, Debug)]
pub struct Plan {
    /// Whether the plan covers the whole run. If not, it ends at the first size or branch that depends on data.
    pub exact: bool,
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

/// A tensor, or a kernel's scratch, in an arena.
#[derive(Clone, Debug)]
pub struct ArenaAllocation {
    /// The node of the model that first writes the allocation.
    pub node: Arc<str>,
    /// The primitive that first writes the allocation, with what was fused into it, or `scratch`.
    pub operation: String,
    /// The type of the allocation's elements.
    pub dtype: DType,
    /// The shape that the node writes, if that covers the whole allocation.
    pub shape: Option<Shape>,
    /// Where the allocation starts in the arena.
    pub offset: usize,
    /// The allocation's size, and the steps at which it is live.
    pub lifetime: Lifetime,
}

/// How the first step that writes a storage uses it.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    FirstOutput,
    OtherOutput,
    Scratch,
}

/// Describes everything in the arena of one device.
pub(super) fn arena_allocations(program: &Executable, binding: &Binding, device: DeviceId) -> Vec<ArenaAllocation> {
    let mut writers: IndexVec<StorageId, Option<(&Step, Use)>> = vec![None; binding.storages.len()].into();
    for step in binding.steps.iter().rev() {
        step.work.scratch().into_iter().for_each(|storage| writers[storage] = Some((step, Use::Scratch)));
        for (position, &storage) in step.work.outputs().iter().enumerate() {
            writers[storage] = Some((step, if position == 0 { Use::FirstOutput } else { Use::OtherOutput }));
        }
    }
    let describe = |&(id, lifetime): &(StorageId, Lifetime)| {
        let (storage, writer) = (&binding.storages[id], writers[id]);
        let (node, operation) = match writer {
            None => ("no node".into(), "unwritten".into()),
            Some((step, usage)) => {
                let (node, operation) = describe_step(program, step);
                (Arc::clone(node), if usage == Use::Scratch { "scratch".into() } else { operation })
            }
        };
        let is_whole = |shape: &Shape| shape.iter().product::<usize>() * storage.dtype.size() == storage.bytes;
        let written = writer.filter(|&(_, usage)| usage == Use::FirstOutput).map(|(step, _)| step.output_shape.clone());
        let shape = written.filter(is_whole);
        ArenaAllocation { node, operation, dtype: storage.dtype, shape, offset: storage.offset, lifetime }
    };
    binding.devices[device].arena.iter().map(describe).collect()
}

/// The node that a step comes from, and what plans and profiles call its operation.
pub(crate) fn describe_step<'a>(program: &'a Executable, step: &Step) -> (&'a Arc<str>, String) {
    let instruction = &program.code[step.instruction];
    let operation = match (&step.work, instruction) {
        (Work::Read(_), _) => "load".into(),
        (_, Instruction::Launch { primitive, .. }) => disassemble::summary(primitive),
        _ => "device_copy".into(),
    };
    (instruction.node().expect("a step comes from a launch or a copy"), operation)
}
