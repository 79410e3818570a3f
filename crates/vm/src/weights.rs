//! Where a program's weights lie on its devices.

use tenstow_core::memory::{Image, Texture};
use tenstow_core::primitive::Primitive;
use tenstow_core::{Devices, MAX_OPERANDS, Packing, Result, Scope, Weight, error};

use crate::binding::{Home, Storage};
use crate::stow::Stowage;
use tenstow_ir::bytecode::{Executable, Instruction};

/// Weights share a chunk up to this size.
const SHARED_BYTES: usize = 1 << 20;

/// Weights that become resident, and stop being so, together.
pub(crate) struct Chunk {
    /// A multiple of the device's alignment.
    pub bytes: usize,
    /// If it is one weight's image.
    pub image: Option<Image>,
    /// Where it starts in the program's file, if it can be used as it lies there.
    pub in_file: Option<u64>,
    pub weights: Vec<usize>,
}

pub(crate) struct Weights {
    /// For each device, in the order in which they deserve its memory.
    chunks: Vec<Vec<Chunk>>,
    /// One for each weight.
    storages: Vec<Storage>,
}

impl Weights {
    pub fn lay_out(executable: &Executable, stowage: Option<&Stowage>, devices: &Devices) -> Result<Self> {
        let read_whole = read_whole(executable);
        let (mut order, mut storages) = (Vec::new(), Vec::new());
        for instruction in &executable.code {
            let &Instruction::LoadConst { to, weight, place } = instruction else { continue };
            let own = &executable.weights[weight];
            let storage = Storage { packing: own.packing, ..Storage::in_arena(place.device, own.dtype, own.bytes()?) };
            // Streaming costs a small weight most for each byte, and a table of which only rows are read least.
            order.push((!read_whole[to.0] && storage.bytes > SHARED_BYTES, storage.bytes, weight, place.scope));
            storages.push(storage);
        }
        let total = storages.iter().try_fold(0isize, |sum, storage| sum.checked_add_unsigned(storage.bytes));
        total.ok_or_else(|| error!(TooLarge, "the size of the weights overflows"))?;
        order.sort_by_key(|&(is_table, bytes, ..)| (is_table, bytes));

        let mut chunks: Vec<Vec<Chunk>> = devices.all().iter().map(|_| Vec::new()).collect();
        for (_, bytes, weight, scope) in order {
            let storage = &mut storages[weight];
            let (device, chunks) = (&devices[storage.device], &mut chunks[storage.device]);
            let fits = |image: &Image| device.textures().is_some_and(|limits| limits.allow(*image));
            let image =
                panel_image(&executable.weights[weight], bytes).filter(|_| scope == Scope::TextureWeight).filter(fits);
            let section = stowage.and_then(|stowage| stowage.sections[weight].as_ref());
            let in_file =
                section.filter(|own| own.can_be_mapped() && device.maps_weights() && bytes > 0).map(|own| own.start);
            let has_room = |chunk: &Chunk| {
                let follows = chunk.in_file.map(|start| start + chunk.bytes as u64) == in_file;
                follows && image.or(chunk.image).is_none() && chunk.bytes + bytes <= SHARED_BYTES
            };
            if !chunks.last().is_some_and(has_room) {
                chunks.push(Chunk { bytes: 0, image, in_file, weights: Vec::new() });
            }
            let (position, alignment) = (chunks.len() - 1, device.pool().driver().limits().alignment);
            (storage.home, storage.offset) = (Home::Weights(position), chunks[position].bytes);
            storage.texture = image.map(|image| Texture { channels: 4, pixels_per_row: image.width });
            chunks[position].bytes += image.map_or(bytes.next_multiple_of(alignment), Image::bytes);
            chunks[position].weights.push(weight);
        }
        Ok(Self { chunks, storages })
    }

    /// Where a weight is when it is resident.
    pub fn storage(&self, weight: usize) -> Storage {
        self.storages[weight]
    }

    pub fn chunks(&self, device: usize) -> &[Chunk] {
        &self.chunks[device]
    }

    /// The bytes of the first `count` chunks on `device`, and those of them that are textures.
    pub fn bytes_on(&self, device: usize, count: usize) -> [usize; 2] {
        let own = || self.chunks[device].iter().take(count);
        [own().map(|chunk| chunk.bytes).sum(), own().filter_map(|chunk| chunk.image).map(Image::bytes).sum()]
    }
}

/// For each register, whether some launch uses it other than as the table of a gather.
fn read_whole(executable: &Executable) -> Vec<bool> {
    let (mut whole, mut operands) = (vec![false; executable.storage_registers], [0; MAX_OPERANDS]);
    for instruction in &executable.code {
        match instruction {
            Instruction::AllocTensor { to, storage, .. } => operands[to.0] = storage.0,
            Instruction::Launch { primitive, inputs, .. } => {
                let tables = usize::from(matches!(primitive, Primitive::Gather { .. }));
                inputs[tables..].iter().for_each(|input| whole[operands[input.0]] = true);
            }
            _ => {}
        }
    }
    whole
}

/// The image that holds a weight in panels of four, one to a row.
fn panel_image(weight: &Weight, bytes: usize) -> Option<Image> {
    let Packing::Panels { width: 4, batch_axes } = weight.packing else { return None };
    let width: usize = weight.layout.shape[batch_axes..weight.layout.rank() - 1].iter().product();
    Some(Image { width, height: bytes.checked_div(4 * width * weight.dtype.size())?, dtype: weight.dtype })
}
