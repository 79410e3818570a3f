//! Tensors that a session keeps from run to run and appends to in place.
//!
//! The program sees each as a dense input and a dense output. Both lie in one block that has room for the longest, so the
//! binder spreads out their views and leaves out the copy from one to the other.

use tenstow_core::memory::Block;
use tenstow_core::{Layout, Result, Shape, WithContext, byte_size, ensure, text};

use crate::Module;
use tenstow_ir::bytecode::{Axis, Cache, Instruction, StorageRegister};

/// How a dense tensor lies in its cache: `[outer, length, inner]` in `[outer, capacity, inner]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Spread {
    /// `length * inner`.
    pub used: usize,
    /// `capacity * inner`.
    pub pitch: usize,
}

impl Spread {
    /// The view of the cache that has the elements of `view` of the dense tensor, if strides can express that.
    pub fn apply(self, view: &Layout) -> Option<Layout> {
        if view.is_empty() {
            return Some(view.clone());
        }
        let (mut spread, used) = (view.clone(), self.used as isize);
        // The axes that stay within one of the outer parts.
        let mut within = Layout { offset: view.offset % self.used, ..view.clone() };
        for (own, inner) in
            spread.strides.iter_mut().zip(&mut within.strides).filter(|(stride, _)| **stride % used == 0)
        {
            (*own, *inner) = (*own / used * self.pitch as isize, 0);
        }
        spread.offset = view.offset / self.used * self.pitch + within.offset;
        (within.span()?.end <= self.used).then_some(spread)
    }
}

pub(crate) struct Kept {
    pub cache: Cache,
    pub device: usize,
    /// The register of its output.
    pub register: StorageRegister,
    /// Its shape when it is full.
    pub full: Shape,
    pub length: usize,
    pub block: Block,
}

impl Kept {
    /// Empty caches of `capacity` positions, whose other dynamic axes have size `batch`.
    pub fn all(module: &Module, batch: usize, capacity: usize) -> Result<Vec<Self>> {
        let program = module.executable();
        ensure!(
            !program.caches.is_empty(),
            Unsupported,
            "none of the model's outputs is an input with something appended"
        );
        let Some(Instruction::Ret(returned)) = program.code.last() else { unreachable!("a program ends by returning") };
        let keep = |&cache: &Cache| {
            let spec = &program.inputs[cache.input];
            let size = |(position, axis): (usize, &Axis)| match *axis {
                _ if position == cache.axis => capacity,
                Axis::Fixed(size) => size,
                Axis::Dynamic { .. } => batch,
            };
            let (full, device): (Shape, _) =
                (spec.axes.iter().enumerate().map(size).collect(), module.readers(cache.input)[0]);
            let block = byte_size(spec.dtype, &full).and_then(|bytes| module.devices()[device].pool().alloc(bytes));
            let block = block.context(|| format!("no room to keep '{}'", spec.name))?;
            Ok(Self { cache, device, register: returned[cache.output].storage, full, length: 0, block })
        };
        program.caches.iter().map(keep).collect()
    }

    /// The shape of what it holds.
    pub fn shape(&self) -> Shape {
        let mut shape = self.full.clone();
        shape[self.cache.axis] = self.length;
        shape
    }

    /// How a tensor of this shape lies in it.
    pub fn spread(&self, shape: &[usize]) -> Result<Spread> {
        let (axis, inner) = (self.cache.axis, self.full[self.cache.axis + 1..].iter().product::<usize>());
        let is_alike =
            shape.len() == self.full.len() && (0..shape.len()).all(|own| own == axis || shape[own] == self.full[own]);
        ensure!(
            is_alike,
            InvalidInput,
            "the cache has shape {}, but the run needs {}",
            text::shape(&self.full),
            text::shape(shape)
        );
        let (length, capacity) = (shape[axis], self.full[axis]);
        ensure!(
            length <= capacity,
            InvalidInput,
            "the cache would hold {length} positions, but has room for {capacity}"
        );
        Ok(Spread { used: length * inner, pitch: capacity * inner })
    }
}
