//! How the tensors of a program lie in the KV caches that a session keeps.
//!
//! The program sees a KV cache as a dense input and a longer dense output. Both lie in one block that has room for the
//! longest, so the binder gives their views a pitch and leaves out the copy from one to the other.

use tenstow_core::{DeviceId, Layout, Result, Shape, ensure, text};
use tenstow_ir::bytecode::{KvCacheSpec, StorageRegister};

tenstow_core::index_types! {
    /// The position of a KV cache among those that a session keeps.
    pub(crate) struct KvCacheId;
}

/// What the binder needs to know of one KV cache.
pub(crate) struct KvLayout {
    pub spec: KvCacheSpec,
    pub device: DeviceId,
    /// The register of the output.
    pub register: StorageRegister,
    /// The shape of the KV cache when it is full.
    pub full: Shape,
    /// The size of the KV cache's block.
    pub bytes: usize,
}

impl KvLayout {
    /// How a dense tensor of this shape lies in the KV cache.
    pub(super) fn pitched(&self, shape: &[usize]) -> Result<Pitched> {
        let (axis, inner) = (self.spec.axis, self.full[self.spec.axis + 1..].iter().product::<usize>());
        let is_alike = shape.len() == self.full.len()
            && (0..shape.len()).all(|other| other == axis || shape[other] == self.full[other]);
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
        Ok(Pitched { used: length * inner, pitch: capacity * inner })
    }
}

/// A pitched layout: a dense tensor `[outer, length, inner]` inside `[outer, capacity, inner]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Pitched {
    /// The elements of one row that are in use: `length * inner`.
    used: usize,
    /// The distance between rows: `capacity * inner`.
    pitch: usize,
}

impl Pitched {
    /// The view of the KV cache that has the elements of `view` of the dense tensor, if strides can express that.
    pub fn apply(self, view: &Layout) -> Option<Layout> {
        if view.is_empty() {
            return Some(view.clone());
        }
        let (mut pitched, used) = (view.clone(), self.used as isize);
        // The view with only the axes that stay within one row.
        let mut within = Layout { offset: view.offset % self.used, ..view.clone() };
        for (stride, inner) in
            pitched.strides.iter_mut().zip(&mut within.strides).filter(|(stride, _)| **stride % used == 0)
        {
            (*stride, *inner) = (*stride / used * self.pitch as isize, 0);
        }
        pitched.offset = view.offset / self.used * self.pitch + within.offset;
        (within.span()?.end <= self.used).then_some(pitched)
    }
}
