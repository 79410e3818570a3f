//! Your own OpenCL kernel draws into a texture, and a model finds its edges in another, with no copy and no download:
//! `cargo run -p tenstow --example texture_model`.

#![allow(unsafe_code)]

use std::error::Error;
use std::ptr::null;

use opencl3::command_queue::enqueue_nd_range_kernel;
use opencl3::context::Context;
use opencl3::error_codes::ClError;
use opencl3::event::Event;
use opencl3::kernel::Kernel;
use opencl3::program::Program;
use tenstow::{DType, Device, Input, Model, Output, Raw, SharedTensor};

/// The size of the picture, and of the edges that the model returns for it.
const SIDE: usize = 34;
const EDGES_SIDE: usize = (SIDE - 2) / 2;

// With up to four channels, a texture is an ordinary RGBA image.
const SOURCE: &str = "
kernel void draw_square(write_only image2d_t picture) {
    int2 at = (int2)(get_global_id(0), get_global_id(1));
    float is_inside = all(at >= 10 && at < 24);
    write_imagef(picture, at, (float4)(is_inside, 0.0f, 0.0f, 1.0f));
}";

/// Builds the kernel for an OpenCL device.
fn build(gpu: &Device) -> Result<Kernel, Box<dyn Error>> {
    let handle = gpu.raw_context()?.context;
    // SAFETY: the handle is live, and is retained because its wrapper releases it.
    unsafe { opencl3::context::context::retain_context(handle) }.map_err(ClError)?;
    let program = Program::create_and_build_from_source(&Context::new(handle, &[]), SOURCE, "")?;
    Ok(Kernel::create(&program, "draw_square")?)
}

/// Queues the kernel.
///
/// # Safety
/// `picture` is a texture on the kernel's device, and may be written.
unsafe fn launch(draw: &Kernel, picture: Raw) -> Result<(), ClError> {
    let extent = picture.extent.expect("a texture has an extent");
    // SAFETY: the argument matches the kernel's, and there is one work-item for each texel.
    unsafe {
        draw.set_arg(0, &picture.memory)?;
        let launched =
            enqueue_nd_range_kernel(picture.stream, draw.get(), 2, null(), extent.as_ptr(), null(), 0, null());
        launched.map(Event::new).map(drop).map_err(ClError)
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let gpu = Device::builder("opencl").textures(true).open()?;
    let model = Model::load(concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/edges/model.onnx"), &gpu)?;
    let (draw, mut session, before) = (build(&gpu)?, model.session()?, gpu.traffic());

    let mut picture = SharedTensor::new(DType::F32, &[1, 3, SIDE, SIDE]);
    let mut canvas = picture.write_only(gpu.texture())?;
    // SAFETY: the kernel is queued on the given stream, and writes every texel.
    unsafe {
        canvas.with_raw(|raw| launch(&draw, raw))??;
        canvas.assume_init();
    }

    let mut edges = SharedTensor::new(DType::F32, &[1, 2, EDGES_SIDE, EDGES_SIDE]);
    session
        .enqueue_to(&[("picture", Input::from(&picture))], &mut [("edges", Output::at(gpu.texture(), &mut edges))])?;
    gpu.synchronize()?;
    // Another kernel of yours, or another model, could take `edges` from here.
    assert!(gpu.traffic() == before && !picture.is_current(&gpu) && !edges.is_current(&gpu));
    println!("{} launches on {}, and no byte uploaded or downloaded", session.usage()[0].launches, gpu.name());

    // Only printing the result downloads it.
    let strengths = edges.to_vec::<f32>()?;
    let (across, down) = strengths.split_at(EDGES_SIDE * EDGES_SIDE);
    let marks: Vec<char> = across.iter().zip(down).map(|(a, b)| if a + b > 0.5 { '#' } else { '.' }).collect();
    marks.chunks(EDGES_SIDE).for_each(|row| println!("{}", String::from_iter(row)));
    assert_eq!(String::from_iter(&marks[8 * EDGES_SIDE..][..EDGES_SIDE]), "....#......#....");
    Ok(())
}
