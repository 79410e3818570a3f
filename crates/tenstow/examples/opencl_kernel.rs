//! Your own OpenCL kernel on `SharedTensor`s: `cargo run -p tenstow --example opencl_kernel`.

#![allow(unsafe_code)]

use std::error::Error;
use std::ptr::null;

use opencl3::command_queue::enqueue_nd_range_kernel;
use opencl3::context::Context;
use opencl3::error_codes::ClError;
use opencl3::event::Event;
use opencl3::kernel::Kernel;
use opencl3::program::Program;
use tenstow::{DType, Device, Raw, SharedTensor};

const SOURCE: &str = "
kernel void square(global const float *x, global float *y) {
    float value = x[get_global_id(0)];
    y[get_global_id(0)] = value * value;
}";

/// Builds the kernel for an OpenCL device.
fn build(gpu: &Device) -> Result<Kernel, Box<dyn Error>> {
    let handle = gpu.raw_context()?.context;
    // SAFETY: the handle is live, and is retained because its wrapper releases it.
    unsafe { opencl3::context::context::retain_context(handle) }.map_err(ClError)?;
    let program = Program::create_and_build_from_source(&Context::new(handle, &[]), SOURCE, "")?;
    Ok(Kernel::create(&program, "square")?)
}

/// Queues the kernel.
///
/// # Safety
/// `x` and `y` are as many floats on the kernel's device, and `y` may be written.
unsafe fn launch(square: &Kernel, x: Raw, y: Raw) -> Result<(), ClError> {
    let count = x.bytes / size_of::<f32>();
    // SAFETY: the arguments match the kernel's, and there is one work-item for each element.
    unsafe {
        square.set_arg(0, &x.memory)?;
        square.set_arg(1, &y.memory)?;
        let launched = enqueue_nd_range_kernel(x.stream, square.get(), 1, null(), &count, null(), 0, null());
        launched.map(Event::new).map(drop).map_err(ClError)
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let (cpu, gpu) = (Device::cpu(), Device::builder("opencl").open()?);
    let square = build(&gpu)?;

    let mut x = SharedTensor::from_vec(&cpu, vec![1.0f32, 2.0, 3.0, 4.0], &[4])?;
    let mut y = SharedTensor::new(DType::F32, &[4]);
    for _ in 0..2 {
        let (input, mut output) = (x.read(&gpu)?, y.write_only(&gpu)?); // only the first round uploads anything
        // SAFETY: the kernel is queued on the given stream, reads only x, and writes all of y.
        unsafe {
            input.with_raw(|x| output.with_raw(|y| launch(&square, x, y)))???;
            output.assume_init();
        }
        std::mem::swap(&mut x, &mut y);
    }

    let powers = x.read(&cpu)?.as_slice::<f32>()?; // waits for the kernels, and downloads the result
    assert_eq!(powers, [1.0, 16.0, 81.0, 256.0]);
    println!("{powers:?} from {}; {:?}", gpu.name(), gpu.traffic());
    Ok(())
}
