//! All that is fixed about a program's weights: their layout, and the quickest way to read each.

use std::sync::Arc;

use tenstow_core::index::IndexVec;
use tenstow_core::memory::Image;
use tenstow_core::{DeviceId, Devices, Layout, Loader, Packing, Result, Weight};
use tenstow_ir::bytecode::{Executable, WeightId};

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
        let layout = WeightLayout::new(program, &sections, devices)?;
        let readable = program.weights.iter_enumerated().map(|(id, weight)| match sections.get(id) {
            Some(Some(section)) if weight.packing != Packing::Strided => already_packed(weight, section),
            _ => weight.clone(),
        });
        Ok(Self { devices: devices.clone(), layout, readable: readable.collect(), sections })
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

fn already_packed(weight: &Weight, section: &Arc<Section>) -> Weight {
    let (axis, unit) = outer_axis(weight);
    let rows = weight.layout.shape[axis].div_ceil(unit);
    let layout = Layout::dense(&[rows, section.bytes / weight.dtype.size() / rows]);
    Weight { source: Arc::clone(section) as _, dtype: weight.dtype, layout, packing: Packing::Strided }
}
