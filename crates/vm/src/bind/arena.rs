//! Assigns a region's temporary storages their offsets in each device's arena, and its textures their images.

use tenstow_alloc::{Arena, Lifetime, Plane, pack, share_images};
use tenstow_core::memory::Image;
use tenstow_core::{Devices, Result, error};

use super::binding::{Binding, DevicePart, ImageId, ImageNeed, Location, StorageId};

/// A storage that a region allocates and kills, with the first and the last step at which it is live.
#[derive(Clone, Copy)]
pub(super) struct Temporary {
    pub storage: StorageId,
    pub first: usize,
    pub last: usize,
    /// The image that the storage needs, if it is a texture.
    pub image: Option<Image>,
}

/// How far the steps have come in the life of a storage.
#[derive(Clone, Copy)]
pub(super) enum Life {
    /// The region allocates the storage, as this image if it is a texture, but no step has used it yet.
    Unused(Option<Image>),
    Live(Temporary),
    /// The life has ended, or is not this region's concern.
    Elsewhere,
}

impl Temporary {
    fn lifetime(self, bytes: usize) -> Lifetime {
        Lifetime { bytes, first: self.first, last: self.last }
    }
}

fn packed(lifetimes: &[Lifetime]) -> Result<Arena> {
    pack(lifetimes).ok_or_else(|| error!(TooLarge, "the size of its tensors overflows"))
}

pub(super) fn assign_offsets(binding: &mut Binding, temporaries: &[Temporary], devices: &Devices) -> Result<()> {
    let Binding { storages, devices: parts, .. } = binding;
    for ((id, device), part) in devices.all().iter_enumerated().zip(parts) {
        let alignment = device.pool().driver().limits().alignment;
        part.arena.clear();
        let (mut textures, mut lifetimes) = (Vec::new(), Vec::new());
        for &temporary in temporaries {
            let storage = &storages[temporary.storage];
            match temporary.image {
                _ if storage.device != id || storage.bytes == 0 => {}
                Some(image) => textures.push((temporary, image)),
                None => {
                    let lifetime = temporary.lifetime(storage.bytes.next_multiple_of(alignment));
                    lifetimes.push(lifetime);
                    part.arena.push((temporary.storage, lifetime));
                }
            }
        }
        let arena = packed(&lifetimes)?;
        part.arena.iter().zip(arena.offsets).for_each(|(&(storage, _), offset)| storages[storage].offset = offset);
        (part.arena_bytes, part.arena_floor_bytes) = (arena.bytes, arena.floor);

        let images = match device.textures().and_then(|limits| limits.buffer_alignment) {
            Some(texel_alignment) => images_over_arena(part, &textures, texel_alignment, alignment)?,
            None => shared_images(part, &textures),
        };
        for ((temporary, _), image) in textures.iter().zip(images) {
            storages[temporary.storage].location = Location::Image(image);
        }
    }
    Ok(())
}

/// Gives each texture an image over a part of the image arena. That is a second arena, since OpenCL leaves it undefined
/// to use a buffer together with a part of it.
fn images_over_arena(
    part: &mut DevicePart,
    textures: &[(Temporary, Image)],
    [row_texels, start_texels]: [usize; 2],
    alignment: usize,
) -> Result<Vec<ImageId>> {
    let padded_bytes = |image: Image| Image { width: image.width.next_multiple_of(row_texels), ..image }.bytes();
    let start = textures.iter().map(|(_, image)| start_texels * image.texel_bytes()).fold(alignment, usize::max);
    let lifetime =
        |&(temporary, image): &(Temporary, _)| temporary.lifetime(padded_bytes(image).next_multiple_of(start));
    let arena = packed(&textures.iter().map(lifetime).collect::<Vec<_>>())?;
    (part.image_arena_bytes, part.texture_bytes) = (arena.bytes, arena.bytes);
    let add =
        |(&(_, image), offset)| part.images.push(ImageNeed { image, over: Some(offset..offset + padded_bytes(image)) });
    Ok(textures.iter().zip(arena.offsets).map(add).collect())
}

/// Gives the textures images with memory of their own, which those that are never live together share.
fn shared_images(part: &mut DevicePart, textures: &[(Temporary, Image)]) -> Vec<ImageId> {
    let plane = |&(Temporary { first, last, .. }, Image { width, height, dtype })| Plane {
        extent: [width, height],
        format: dtype.size(),
        first,
        last,
    };
    let (assigned, extents) = share_images(&textures.iter().map(plane).collect::<Vec<_>>());
    for (id, [width, height]) in extents.into_iter().enumerate() {
        let user = assigned.iter().position(|&image| image == id).expect("each image holds some texture");
        let image = Image { width, height, ..textures[user].1 };
        part.texture_bytes += image.bytes();
        part.images.push(ImageNeed { image, over: None });
    }
    assigned.into_iter().map(ImageId::new).collect()
}
