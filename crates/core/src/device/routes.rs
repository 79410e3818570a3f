//! The way that a whole tensor takes from one place to another. A texture is reached only by kernels, so data goes
//! into and out of one through a buffer on its device.

#![allow(unsafe_code)]

use super::Place;
use super::textures::copy_on_device;
use super::transfer::{self, End, Urgency};
use crate::memory::{Access, Block, Scope, Stream};
use crate::{DType, Result, WithContext, byte_size};

/// The type and the shape of a tensor.
pub(crate) type Spec<'a> = (DType, &'a [usize]);

impl Place<'_> {
    /// Memory for a tensor at this place.
    #[inline]
    pub(crate) fn reserve(self, (dtype, shape): Spec<'_>) -> Result<Block> {
        if !self.scope.is_texture() {
            return self.pool().reserve(byte_size(dtype, shape)?);
        }
        let image = self.texture_form(dtype, shape)?.image;
        if image.bytes() == 0 { self.pool().reserve(0) } else { self.pool().reserve_image(image) }
    }

    /// The buffer through which a tensor goes into or out of this texture.
    pub(crate) fn reserve_passage(self, spec: Spec<'_>) -> Result<Block> {
        let mut buffer = self.device.global().reserve(spec).context(|| "no room to convert a texture")?;
        buffer.swap_for_idle();
        Ok(buffer)
    }
}

/// Starts to copy a tensor from one end to the other, as [`transfer::copy`] does between buffers.
///
/// # Safety
/// As for [`transfer::copy`]. Each end is the tensor's size, or its image if it is at a texture place.
pub(crate) unsafe fn copy(spec: Spec<'_>, from: End<'_>, to: End<'_>, urgency: Urgency) -> Result<()> {
    // SAFETY: the contract is the same for each leg, and a passage is ours alone and is written before it is read.
    unsafe {
        match (from, to) {
            _ if spec.1.contains(&0) => Ok(()),
            (End::Block(source, from), End::Block(target, to)) if one_kernel_joins(source, target) => {
                copy_on_device(spec, (source, from), (target, to), Stream::Compute)
            }
            (End::Block(source, image), _) if source.scope.is_texture() => {
                let (passage, global) = (source.reserve_passage(spec)?, source.device.global());
                // A host that waits for the data must not wait behind other kernels.
                let stream = match urgency {
                    Urgency::Now => {
                        image.wait(Access::Read).and_then(|()| passage.wait(Access::Write)).map(|()| Stream::Direct)?
                    }
                    Urgency::Later => Stream::Compute,
                };
                copy_on_device(spec, (source, image), (global, &passage), stream)?;
                copy(spec, End::Block(global, &passage), to, urgency)
            }
            (_, End::Block(target, _)) if target.scope.is_texture() => {
                let passage = target.reserve_passage(spec)?;
                let passage = End::Block(target.device.global(), &passage);
                copy(spec, from, passage, urgency).and_then(|()| copy(spec, passage, to, urgency))
            }
            _ => transfer::copy(from, to, urgency),
        }
    }
}

fn one_kernel_joins(a: Place<'_>, b: Place<'_>) -> bool {
    let is_on_one_gpu = a.device == b.device && !a.is_host() && !b.is_host();
    is_on_one_gpu && [a.scope, b.scope].contains(&Scope::Global)
}
