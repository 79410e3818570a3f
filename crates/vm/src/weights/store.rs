//! All that is fixed about a program's weights: their layout, and the quickest way to read each.

use std::collections::HashMap;
use std::sync::Arc;

use tenstow_core::index::IndexVec;
use tenstow_core::memory::Image;
use tenstow_core::{DeviceId, Devices, Identity, Layout, Loader, Packing, Result, Weight};
use tenstow_ir::bytecode::{Executable, Instruction, PlaceId, WeightId};

use super::layout::{Chunk, WeightLayout, WeightSlot};
use super::section::{Section, Sections};
use super::slices::outer_axis;

pub(crate) struct Weights {
    pub devices: Devices,
    layout: WeightLayout,
    sections: Sections,
    readable: IndexVec<WeightId, Weight>,
}

/// The size of some chunks.
pub(crate) struct ChunkBytes {
    pub total: usize,
    /// The part of the total that is textures.
    pub textures: usize,
}

impl Weights {
    /// Lays out the weights of `program`. Nothing is read or allocated.
    pub fn new(program: &Executable, sections: Sections, devices: &Devices) -> Result<Self> {
        Self::after(WeightLayout::empty(devices), program, sections, devices)
    }

    /// The weights of a further variant, which are these and then what else `program` needs. `earlier` describes these, and
    /// `program` is rewritten to number its weights in the same way.
    pub fn extended(&self, earlier: &Executable, program: &mut Executable, sections: Sections) -> Result<Self> {
        let place = |id: WeightId| PlaceId { device: self.layout.slots[id].device, scope: self.layout.scopes[id] };
        let mut known = HashMap::<_, Vec<_>>::new();
        for (id, weight) in earlier.weights.iter_enumerated().rev() {
            known.entry(identity(weight, place(id))).or_default().push(id);
        }
        let own = std::mem::replace(&mut program.weights, earlier.weights.clone());
        let mut all_sections = self.sections.clone();
        all_sections.resize(earlier.weights.len(), None);
        for instruction in &mut program.code {
            let Instruction::LoadConst { weight, place, .. } = instruction else { continue };
            *weight = known.get_mut(&identity(&own[*weight], *place)).and_then(Vec::pop).unwrap_or_else(|| {
                all_sections.push(sections.get(*weight).cloned().flatten());
                program.weights.push(own[*weight].clone())
            });
        }
        Self::after(self.layout.clone(), program, all_sections, &self.devices)
    }

    fn after(layout: WeightLayout, program: &Executable, sections: Sections, devices: &Devices) -> Result<Self> {
        let layout = layout.extended(program, &sections, devices)?;
        let readable = program.weights.iter_enumerated().map(|(id, weight)| match sections.get(id) {
            Some(Some(section)) if weight.packing != Packing::Strided => already_packed(weight, section),
            _ => weight.clone(),
        });
        Ok(Self { devices: devices.clone(), layout, readable: readable.collect(), sections })
    }

    /// The number of weights.
    pub fn count(&self) -> usize {
        self.readable.len()
    }

    /// Where a weight lies while it is resident.
    pub fn slot(&self, weight: WeightId) -> WeightSlot {
        self.layout.slots[weight]
    }

    /// The chunks of a device, in the order in which they become resident.
    pub fn chunks(&self, device: DeviceId) -> &[Chunk] {
        self.layout.chunks[device].as_raw_slice()
    }

    /// The size of the first `count` chunks of a device.
    pub fn bytes_on(&self, device: DeviceId, count: usize) -> ChunkBytes {
        let chunks = || self.chunks(device).iter().take(count);
        let textures = chunks().filter_map(|chunk| chunk.image).map(Image::bytes).sum();
        ChunkBytes { total: chunks().map(|chunk| chunk.bytes).sum(), textures }
    }

    /// The quickest way to a weight's bytes. If its file has them packed already, they are a strided matrix with a row
    /// for each step along the weight's [outer axis](outer_axis).
    pub fn readable(&self, weight: WeightId) -> &Weight {
        &self.readable[weight]
    }

    /// The host's loader, which reads and packs weights.
    pub fn loader(&self) -> &dyn Loader {
        self.devices[self.devices.host()].backend().loader().expect("a host has a loader")
    }

    /// The bytes of a weight in its `.stow` file, if they are as its device wants them.
    pub(super) fn section(&self, weight: WeightId) -> Option<&Arc<Section>> {
        self.sections.get(weight)?.as_ref()
    }
}

/// What two weights have in common if one can stand for the other.
fn identity(Weight { source, dtype, layout, packing }: &Weight, place: PlaceId) -> Identity {
    let mut identity = Identity::default();
    identity.add_source((dtype, layout, packing, place), source);
    identity
}

fn already_packed(weight: &Weight, section: &Arc<Section>) -> Weight {
    let (axis, unit) = outer_axis(weight);
    let rows = weight.layout.shape[axis].div_ceil(unit);
    let layout = Layout::dense(&[rows, section.bytes / weight.dtype.size() / rows]);
    Weight { source: Arc::clone(section) as _, dtype: weight.dtype, layout, packing: Packing::Strided }
}
