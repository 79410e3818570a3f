//! Describes what lies in a binding's arenas, for plans and refusals.

use std::cmp::Reverse;
use std::sync::Arc;

use tenstow_alloc::Lifetime;
use tenstow_core::index::IndexVec;
use tenstow_core::{DType, DeviceId, Shape, text};
use tenstow_ir::bytecode::{Executable, Instruction};
use tenstow_ir::disassemble;

use super::binding::{Binding, Step, StorageId, Work};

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

impl ArenaAllocation {
    /// The allocation's type and shape, as far as it has any.
    pub fn contents(&self) -> String {
        match &self.shape {
            Some(shape) => format!("{} {}", self.dtype, text::shape(shape)),
            None if self.operation == "scratch" => "bytes".into(),
            None => self.dtype.to_string(),
        }
    }

    /// The first step at which the most bytes of `all` are live, and those that are live there, the largest first.
    pub fn at_fullest_step(all: &[Self]) -> (usize, Vec<&Self>) {
        let mut changes = vec![0isize; all.iter().map(|allocation| allocation.lifetime.last + 2).max().unwrap_or(0)];
        for Self { lifetime, .. } in all {
            changes[lifetime.first] += lifetime.bytes as isize;
            changes[lifetime.last + 1] -= lifetime.bytes as isize;
        }
        let live_bytes = changes.iter().scan(0, |live, change| Some(*live + change).inspect(|&sum| *live = sum));
        let step = live_bytes.enumerate().min_by_key(|&(_, bytes)| -bytes).map_or(0, |(step, _)| step);
        let mut live: Vec<_> =
            all.iter().filter(|each| (each.lifetime.first..=each.lifetime.last).contains(&step)).collect();
        live.sort_by_key(|allocation| Reverse(allocation.lifetime.bytes));
        (step, live)
    }
}

/// How the first step that writes a storage uses it.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    FirstOutput,
    OtherOutput,
    Scratch,
}

/// Describes everything in the arena of one device.
pub(crate) fn arena_allocations(program: &Executable, binding: &Binding, device: DeviceId) -> Vec<ArenaAllocation> {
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
