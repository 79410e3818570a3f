//! The KV caches that a session keeps from run to run and appends to in place.

use tenstow_core::index::IndexVec;
use tenstow_core::memory::Block;
use tenstow_core::{Result, Shape, WithContext, byte_size, ensure};
use tenstow_ir::bytecode::{Executable, InputId, Instruction, KvCacheSpec, OutputId};

use crate::bind::{KvCacheId, KvLayout};
use crate::module::Module;
use crate::pools::Pools;

/// The shape of a KV cache that holds `length` positions. An axis that is dynamic in its output too has size `batch`.
pub(crate) fn full_kv_shape(program: &Executable, spec: KvCacheSpec, batch: usize, length: usize) -> Shape {
    let mut shape = program.inputs[spec.input].shape(|_| batch as i64);
    // Some exporters leave the head size of the input dynamic.
    shape.iter_mut().zip(&program.outputs[spec.output].shape).for_each(|(size, fixed)| *size = fixed.unwrap_or(*size));
    shape[spec.axis] = length;
    shape
}

#[derive(Default)]
pub(crate) struct KvCaches {
    pub layouts: IndexVec<KvCacheId, KvLayout>,
    pub blocks: IndexVec<KvCacheId, Block>,
    /// How many positions each KV cache holds.
    lengths: IndexVec<KvCacheId, usize>,
}

impl KvCaches {
    /// Allocates the program's KV caches, empty, with room for `capacity` positions. Their other dynamic axes have
    /// size `batch`.
    pub fn new(module: &Module, pools: &Pools, batch: usize, capacity: usize) -> Result<Self> {
        let (program, mut caches) = (module.executable(), Self::default());
        ensure!(
            !program.kv_caches.is_empty(),
            Unsupported,
            "none of the model's outputs is an input with something appended"
        );
        let Some(Instruction::Ret(returned)) = program.code.last() else { unreachable!("a program ends by returning") };
        for &spec in &program.kv_caches {
            let (input, device) = (&program.inputs[spec.input], module.readers[spec.input][0]);
            let full = full_kv_shape(program, spec, batch, capacity);
            let block = byte_size(input.dtype, &full).and_then(|bytes| pools[device].alloc(bytes));
            let block = block.context(|| format!("no room to keep '{}'", input.name))?;
            let (register, bytes) = (returned[spec.output.index()].storage, block.range().bytes);
            caches.layouts.push(KvLayout { spec, device, register, full, bytes });
            caches.blocks.push(block);
            caches.lengths.push(0);
        }
        Ok(caches)
    }

    /// Each input that the caches stand for, with the shape of what it holds.
    pub fn inputs(&self) -> impl Iterator<Item = (InputId, Shape)> {
        self.layouts.iter().zip(&self.lengths).map(|(layout, &length)| {
            let mut shape = layout.full.clone();
            shape[layout.spec.axis] = length;
            (layout.spec.input, shape)
        })
    }

    /// How many positions the longest cache holds.
    pub fn length(&self) -> usize {
        self.lengths.iter().copied().max().unwrap_or(0)
    }

    /// Keeps the positions that a successful run has appended. `size_of` gives the size of an axis of an output.
    pub fn commit(&mut self, mut size_of: impl FnMut(OutputId, usize) -> usize) {
        for (layout, length) in self.layouts.iter().zip(&mut self.lengths) {
            *length = size_of(layout.spec.output, layout.spec.axis);
        }
    }

    /// Forgets the positions from `length` on.
    pub fn truncate(&mut self, length: usize) {
        self.lengths.iter_mut().for_each(|held| *held = length.min(*held));
    }
}
