//! Tensors in textures: the image that one needs, and the kernel that converts it from and to a buffer.

#![allow(unsafe_code)]

use super::Place;
use crate::memory::{Access, Block, Image, Scope, Stream, Texture, enqueue};
use crate::primitive::Primitive;
use crate::{DType, Launch, Layout, Memory, Operand, Result, bail, byte_size, ensure, text};

/// How a tensor of four axes lies in an image.
#[derive(Clone, Debug)]
pub struct TextureForm {
    /// How the tensor is folded, once its axes are in the order of `buffer_view`.
    pub texture: Texture,
    /// The image that holds it. An empty tensor has an empty image, which is never allocated.
    pub image: Image,
    /// The view of the row-major tensor whose axes are in the texture's order, with the lanes along the last.
    pub buffer_view: Layout,
}

impl TextureForm {
    /// The operand of a copy between the tensor's texture and its buffer, for one of those two ends.
    pub fn operand(&self, is_texture: bool) -> Operand {
        let (dtype, view) = (self.image.dtype, &self.buffer_view);
        match is_texture {
            true => Operand { texture: Some(self.texture), ..Operand::strided(dtype, Layout::dense(&view.shape)) },
            false => Operand::strided(dtype, view.clone()),
        }
    }
}

impl Place<'_> {
    /// How a tensor lies at this place, which is a texture; or why it cannot.
    pub fn texture_form(self, dtype: DType, shape: &[usize]) -> Result<TextureForm> {
        let name = self.device.name();
        let Some(limits) = self.device.0.images else {
            bail!(Unsupported, "{name} has no images, so it has no textures")
        };
        let is_weight = self.scope == Scope::TextureWeight;
        let (axes, order) = if is_weight { ("[M, C, KH, KW]", [2, 3, 1, 0]) } else { ("[N, C, H, W]", [0, 2, 3, 1]) };
        ensure!(
            shape.len() == 4,
            InvalidInput,
            "a texture holds {axes}, but the tensor has shape {}",
            text::shape(shape)
        );
        let is_float = matches!(dtype, DType::F32 | DType::F16);
        ensure!(is_float, InvalidInput, "a texture holds float32 or float16, but the tensor is {dtype}");
        byte_size(dtype, shape)?;

        let buffer_view = Layout::dense(shape).select_axes(order);
        let (texture, image) = match Texture::of(self.scope, dtype, &buffer_view.shape) {
            _ if buffer_view.is_empty() => (Texture::default(), Image { width: 0, height: 0, dtype }),
            Some(activation) => activation,
            None => Texture::of_weight(dtype, &buffer_view.shape),
        };
        ensure!(
            buffer_view.is_empty() || limits.allow(image),
            TooLarge,
            "a tensor of shape {} needs an image of {} x {} texels in the scope {}, but those of {name} have up to {} x {}",
            text::shape(shape),
            image.width,
            image.height,
            self.scope,
            limits.width,
            limits.height
        );
        Ok(TextureForm { texture, image, buffer_view })
    }
}

/// Queues a kernel on `stream` that copies a tensor between two blocks of one device, of which at most one is a
/// texture.
///
/// # Safety
/// Each block is the tensor's size or image at its place. `from` is initialised, or will be by its pending write.
pub(super) unsafe fn copy_on_device(
    (dtype, shape): (DType, &[usize]),
    from: (Place<'_>, &Block),
    to: (Place<'_>, &Block),
    stream: Stream,
) -> Result<()> {
    let texture_place = [from.0, to.0].into_iter().find(|place| place.scope.is_texture());
    let form = texture_place.map(|place| place.texture_form(dtype, shape)).transpose()?;
    let operand = |place: Place<'_>| match &form {
        Some(form) => form.operand(place.scope.is_texture()),
        None => Operand::strided(dtype, Layout::dense(&[shape.iter().product()])),
    };
    let (inputs, outputs) = (&[operand(from.0)], &[operand(to.0)]);
    let kernel = to.0.device.backend().prepare(Launch { primitive: &Primitive::Copy, inputs, outputs, dims: &[] })?;
    let memory = Memory { operands: &[from.1.range(), to.1.range()], stream, ..Memory::default() };
    let streams = to.1.streams().expect("the blocks are a device's");
    // SAFETY: the views cover just the two blocks, a copy has no scratch, and `enqueue` orders it and keeps their
    // memory.
    let launch = || unsafe { kernel.launch(memory) };
    enqueue(streams, stream, [(from.1, Access::Read), (to.1, Access::Write)], launch).map(drop)
}
