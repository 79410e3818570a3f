//! OpenCL's RGBA images.

#![allow(unsafe_code)]

use std::ptr::{null, null_mut};
use std::sync::Arc;

use opencl3::command_queue as cl;
use opencl3::device::{CL_DEVICE_TYPE_GPU, Device};
use opencl3::event::Event;
use opencl3::memory::{self as mem, Buffer, ClMem, cl_image_desc, cl_image_format};
use opencl3::types::{CL_BLOCKING, cl_mem};
use tenstow_core::memory::{Allocation, Image, ImageLimits, Images, MemoryRange, Stream};
use tenstow_core::{DType, Result};

use super::device::{ClDevice, During, handle};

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
        let alignments = || Some([device.image_pitch_alignment().ok()?, device.image_base_address_alignment().ok()?]);
        let alignments =
            over_buffers.then(alignments).flatten().filter(|both| both.iter().all(|texels| texels.is_power_of_two()));
        // The texture cache pays on GPUs that share the host's memory, such as Mali, Adreno and Intel's.
        let preferred = device.dev_type().ok()? & CL_DEVICE_TYPE_GPU != 0 && opened.shares_host_memory;
        let (width, height) = (device.image2d_max_width().ok()?, device.image2d_max_height().ok()?);
        let limits = ImageLimits {
            width,
            height,
            buffer_alignment: alignments.map(|both| both.map(|texels| texels as usize)),
            preferred,
        };
        device.image_support().ok()?.then(|| Self { device: Arc::clone(opened), limits })
    }

    /// Creates an image, over `buffer` unless that is null.
    ///
    /// # Safety
    /// `buffer` is null with a `pitch` of 0, or is a live buffer that holds the rows.
    unsafe fn create(&self, image: Image, buffer: cl_mem, pitch: usize) -> Result<mem::Image> {
        let image_channel_data_type = if image.dtype == DType::F16 { mem::CL_HALF_FLOAT } else { mem::CL_FLOAT };
        let format = cl_image_format { image_channel_order: mem::CL_RGBA, image_channel_data_type };
        let description = cl_image_desc {
            image_type: mem::CL_MEM_OBJECT_IMAGE2D,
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
        // SAFETY: by the contract above; no host pointer is asked for or given.
        unsafe { mem::Image::create(&self.device.context, mem::CL_MEM_READ_WRITE, &format, &description, null_mut()) }
            .during("clCreateImage")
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
        let part = mem::cl_buffer_region { origin: range.offset, size: range.bytes };
        // SAFETY: the range is aligned and lies in a buffer that is not itself a sub-buffer. Kernels reach that buffer
        // only through such parts, no launch has two that overlap, and launches run in order.
        unsafe {
            let kind = mem::CL_BUFFER_CREATE_TYPE_REGION;
            let part =
                mem::create_sub_buffer(handle(range.handle), mem::CL_MEM_READ_WRITE, kind, (&raw const part).cast());
            let part = Buffer::<u8>::new(part.during("clCreateSubBuffer")?);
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
        // SAFETY: the rows lie within the image, and the slice holds them without gaps.
        let event = unsafe {
            cl::enqueue_write_image(
                queue,
                handle(to.handle),
                CL_BLOCKING,
                origin.as_ptr(),
                size.as_ptr(),
                0,
                0,
                from,
                0,
                null(),
            )
        };
        Event::new(event.during("clEnqueueWriteImage")?).wait().during("clWaitForEvents")
    }

    unsafe fn poison(&self, to: MemoryRange, image: Image) -> Result<()> {
        let (colour, origin, size) = ([f32::NAN; 4], [0; 3], [image.width, image.height, 1]);
        // SAFETY: the fill covers exactly the image, and the driver copies the colour.
        let event = unsafe {
            cl::enqueue_fill_image(
                self.device.queue(Stream::Compute)?.get(),
                handle(to.handle),
                colour.as_ptr().cast(),
                origin.as_ptr(),
                size.as_ptr(),
                0,
                null(),
            )
        };
        event.map(Event::new).map(drop).during("clEnqueueFillImage")
    }
}

/// An image, and the sub-buffer that it lies over. They are held only to be released, in this order.
struct OwnedImage {
    _image: mem::Image,
    _sub_buffer: Option<Buffer<u8>>,
}

// SAFETY: nothing is done with the handles through a shared reference.
unsafe impl Sync for OwnedImage {}
