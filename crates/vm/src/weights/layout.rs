//! Groups a program's weights into chunks, in the order in which they deserve their device's memory.

use tenstow_core::index::IndexVec;
use tenstow_core::memory::{Image, Texture};
use tenstow_core::primitive::Primitive;
use tenstow_core::{DeviceId, Devices, MAX_OPERANDS, Packing, PerDevice, Result, Scope, Weight, error};
use tenstow_ir::bytecode::{Executable, Instruction, StorageRegister, WeightId};

use super::section::Sections;

/// Small weights share a chunk up to this size.
const SHARED_BYTES: usize = 1 << 20;

tenstow_core::index_types! {
    /// The position of a chunk among those of its device.
    pub(crate) struct ChunkId;
}

/// Weights that become resident, and are evicted, together.
#[derive(Clone)]
pub(crate) struct Chunk {
    /// The chunk's size, which is a multiple of the device's alignment.
    pub bytes: usize,
    /// The image that the chunk is, if it holds one weight as a texture.
    pub image: Option<Image>,
    /// Where the chunk starts in the program's file, if it can be mapped from there.
    pub file_offset: Option<u64>,
    pub weights: Vec<WeightId>,
    /// Whether the chunk is the first that a variant adds to those of the earlier ones.
    pub starts_variant: bool,
}

/// Where a weight lies while it is resident.
#[derive(Clone, Copy, Default)]
pub(crate) struct WeightSlot {
    pub device: DeviceId,
    pub chunk: ChunkId,
    /// Where the weight starts in its chunk.
    pub offset: usize,
    pub bytes: usize,
    pub texture: Option<Texture>,
}

#[derive(Clone)]
pub(super) struct WeightLayout {
    pub chunks: PerDevice<IndexVec<ChunkId, Chunk>>,
    pub slots: IndexVec<WeightId, WeightSlot>,
    /// The scope that the program asks for, which a weight may not get.
    pub scopes: IndexVec<WeightId, Scope>,
}

impl WeightLayout {
    pub fn empty(devices: &Devices) -> Self {
        Self { chunks: devices.map(|_| IndexVec::new()), slots: IndexVec::new(), scopes: IndexVec::new() }
    }

    /// Adds chunks for the weights of `program` that follow those which are laid out already.
    pub fn extended(self, program: &Executable, sections: &Sections, devices: &Devices) -> Result<Self> {
        let Self { mut chunks, mut slots, mut scopes } = self;
        let (first_new, earlier_chunks) =
            (slots.next_idx(), chunks.iter().map(|chunks| chunks.len()).collect::<PerDevice<_>>());
        slots.resize(program.weights.len(), WeightSlot::default());
        scopes.resize(program.weights.len(), Scope::Global);
        let (is_read_whole, mut order) = (read_whole(program), Vec::new());
        for instruction in &program.code {
            let &Instruction::LoadConst { to, weight, place } = instruction else { continue };
            if weight < first_new {
                continue;
            }
            let bytes = program.weights[weight].bytes()?;
            scopes[weight] = place.scope;
            slots[weight] = WeightSlot { device: place.device, bytes, ..WeightSlot::default() };
            // Small weights come first, because streaming has a fixed cost for each weight. Embedding tables come last,
            // because a gather reads only a few of their rows.
            let is_table = !is_read_whole[to] && bytes > SHARED_BYTES;
            order.push(((is_table, bytes), weight));
        }
        let total = slots.iter().try_fold(0isize, |sum, slot| sum.checked_add_unsigned(slot.bytes));
        total.ok_or_else(|| error!(TooLarge, "the size of the weights overflows"))?;
        order.sort_by_key(|&(priority, ..)| priority);

        for (_, weight) in order {
            let (slot, scope) = (&mut slots[weight], scopes[weight]);
            let (device, chunks, bytes) = (&devices[slot.device], &mut chunks[slot.device], slot.bytes);
            let fits = |image: &Image| device.textures().is_some_and(|limits| limits.allow(*image));
            let image =
                panel_image(&program.weights[weight], bytes).filter(|_| scope == Scope::TextureWeight).filter(fits);
            let section = sections.get(weight).and_then(Option::as_ref);
            let mappable = section.filter(|section| section.can_be_mapped() && device.maps_weights() && bytes > 0);
            let file_offset = mappable.map(|section| section.start);
            let has_room = |chunk: &Chunk| {
                let follows = chunk.file_offset.map(|start| start + chunk.bytes as u64) == file_offset;
                follows && image.or(chunk.image).is_none() && chunk.bytes + bytes <= SHARED_BYTES
            };
            let starts_variant = chunks.len() == earlier_chunks[slot.device];
            if starts_variant || !chunks.last().is_some_and(has_room) {
                chunks.push(Chunk { bytes: 0, image, file_offset, weights: Vec::new(), starts_variant });
            }
            slot.chunk = chunks.last_idx();
            let (chunk, alignment) = (&mut chunks[slot.chunk], device.pool().driver().limits().alignment);
            slot.offset = chunk.bytes;
            slot.texture = image.map(|image| Texture { channels: 4, pixels_per_row: image.width, in_panels: false });
            chunk.bytes += image.map_or(bytes.next_multiple_of(alignment), Image::bytes);
            chunk.weights.push(weight);
        }
        Ok(Self { chunks, slots, scopes })
    }
}

/// For each register, whether some launch uses it other than as the table of a gather.
fn read_whole(program: &Executable) -> IndexVec<StorageRegister, bool> {
    let mut is_read_whole = IndexVec::from(vec![false; program.storage_registers]);
    let mut operands = [StorageRegister::default(); MAX_OPERANDS];
    for instruction in &program.code {
        match instruction {
            Instruction::AllocTensor { to, storage, .. } => operands[to.index()] = *storage,
            Instruction::Launch { primitive, inputs, .. } => {
                let tables = usize::from(matches!(primitive, Primitive::Gather { .. }));
                inputs.iter().skip(tables).for_each(|input| is_read_whole[operands[input.index()]] = true);
            }
            _ => {}
        }
    }
    is_read_whole
}

/// The image that holds a weight in panels of four, one to a row.
fn panel_image(weight: &Weight, bytes: usize) -> Option<Image> {
    let Packing::Panels { width: 4, batch_axes, interleaved: false } = weight.packing else { return None };
    let width: usize = weight.layout.shape[batch_axes..weight.layout.rank() - 1].iter().product();
    Some(Image { width, height: bytes.checked_div(4 * width * weight.dtype.size())?, dtype: weight.dtype })
}
