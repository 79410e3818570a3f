//! OpenCL's RGBA images.

#![allow(unsafe_code)]

use std::ptr::{null, null_mut};
use std::sync::Arc;

use opencl_sys::{self as cl, CL_BLOCKING, cl_image_desc, cl_image_format, cl_mem};
use tenstow_core::memory::{Allocation, Image, ImageLimits, Images, MemoryRange, Stream};
use tenstow_core::{DType, Result};

use super::api::{Device, Event, Memory, call, create, handle};
use super::device::ClDevice;

/// The allocator of a device's RGBA images.
pub(super) struct Rgba {
    device: Arc<ClDevice>,
    limits: ImageLimits,
}

impl Rgba {
    /// The allocator for `device`, or `None` if it has no images. OpenCL requires RGBA in `float` and `half` of every
    /// device that has images at all.
    pub fn of(device: &Device, opened: &Arc<ClDevice>) -> Option<Self> {
        let over_buffers = opened.quirks.has_images_over_buffers;
        let alignments = || {
            let texels = |query| device.number::<u32>(query).ok();
            Some([texels(cl::CL_DEVICE_IMAGE_PITCH_ALIGNMENT)?, texels(cl::CL_DEVICE_IMAGE_BASE_ADDRESS_ALIGNMENT)?])
        };
        let alignments =
            over_buffers.then(alignments).flatten().filter(|both| both.iter().all(|texels| texels.is_power_of_two()));
        // The texture cache pays on GPUs that share the host's memory, such as Mali, Adreno and Intel's.
        let preferred = device.is(cl::CL_DEVICE_TYPE_GPU) && opened.shares_host_memory;
        let limits = ImageLimits {
            width: device.number(cl::CL_DEVICE_IMAGE2D_MAX_WIDTH).ok()?,
            height: device.number(cl::CL_DEVICE_IMAGE2D_MAX_HEIGHT).ok()?,
            buffer_alignment: alignments.map(|both| both.map(|texels| texels as usize)),
            preferred,
        };
        device.says(cl::CL_DEVICE_IMAGE_SUPPORT).then(|| Self { device: Arc::clone(opened), limits })
    }

    /// Creates an image, over `buffer` unless that is null.
    ///
    /// # Safety
    /// `buffer` is null with a `pitch` of 0, or is a live buffer that holds the rows.
    unsafe fn create(&self, image: Image, buffer: cl_mem, pitch: usize) -> Result<Memory> {
        let image_channel_data_type = if image.dtype == DType::F16 { cl::CL_HALF_FLOAT } else { cl::CL_FLOAT };
        let format = cl_image_format { image_channel_order: cl::CL_RGBA, image_channel_data_type };
        let description = cl_image_desc {
            image_type: cl::CL_MEM_OBJECT_IMAGE2D,
            image_width: image.width,
            image_height: image.height,
            image_depth: 1,
            image_array_size: 1,
            image_row_pitch: pitch,
            image_slice_pitch: 0,
            num_mip_levels: 0,
            num_samples: 0,
            buffer,
        };
        let context = self.device.context.get();
        // SAFETY: by the contract above; no host pointer is asked for or given.
        unsafe {
            Ok(Memory::own(create!(clCreateImage(context, cl::CL_MEM_READ_WRITE, &format, &description, null_mut()))?))
        }
    }
}

impl Images for Rgba {
    fn limits(&self) -> ImageLimits {
        self.limits
    }

    fn allocate(&self, image: Image) -> Result<Allocation> {
        // SAFETY: there is no buffer.
        let created = unsafe { self.create(image, null_mut(), 0) }?;
        Ok(Allocation::new(
            created.get().expose_provenance(),
            image.bytes(),
            OwnedImage { _image: created, _sub_buffer: None },
        ))
    }

    unsafe fn over(&self, image: Image, range: MemoryRange, pitch: usize) -> Result<Allocation> {
        let part = cl::cl_buffer_region { origin: range.offset, size: range.bytes };
        // SAFETY: the range is aligned and lies in a buffer that is not itself a sub-buffer. Kernels reach that buffer
        // only through such parts, no launch has two that overlap, and launches run in order.
        unsafe {
            let kind = cl::CL_BUFFER_CREATE_TYPE_REGION;
            let part =
                create!(clCreateSubBuffer(handle(range.handle), cl::CL_MEM_READ_WRITE, kind, (&raw const part).cast()));
            let part = Memory::own(part?);
            let created = self.create(image, part.get(), pitch)?;
            Ok(Allocation::new(
                created.get().expose_provenance(),
                image.bytes(),
                OwnedImage { _image: created, _sub_buffer: Some(part) },
            ))
        }
    }

    unsafe fn write(&self, to: MemoryRange, image: Image, first_row: usize, rows: &[u8]) -> Result<()> {
        let (origin, size) = ([0, first_row, 0], [image.width, rows.len() / image.texel_bytes() / image.width, 1]);
        let (queue, from) = (self.device.queue(Stream::Compute)?.get(), rows.as_ptr().cast_mut().cast());
        let (to, origin, size) = (handle(to.handle), origin.as_ptr(), size.as_ptr());
        // SAFETY: the rows lie within the image, and the slice holds them without gaps.
        let written = unsafe {
            Event::of(|event| {
                call!(clEnqueueWriteImage(queue, to, CL_BLOCKING, origin, size, 0, 0, from, 0, null(), event))
            })
        };
        written?.wait()
    }

    unsafe fn poison(&self, to: MemoryRange, image: Image) -> Result<()> {
        let (colour, origin, size) = ([f32::NAN; 4], [0; 3], [image.width, image.height, 1]);
        let (queue, to, colour) =
            (self.device.queue(Stream::Compute)?.get(), handle(to.handle), colour.as_ptr().cast());
        // SAFETY: the fill covers exactly the image, and the driver copies the colour.
        unsafe { call!(clEnqueueFillImage(queue, to, colour, origin.as_ptr(), size.as_ptr(), 0, null(), null_mut())) }
    }
}

/// An image, and the sub-buffer that it lies over. They are held only to be released, in this order.
struct OwnedImage {
    _image: Memory,
    _sub_buffer: Option<Memory>,
}
