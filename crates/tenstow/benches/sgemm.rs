//! SGEMM on OpenCL beside CLBlast's, on the same device and buffers: `cargo bench -p tenstow --bench sgemm`.
//! It needs `libclblast.so.1` (Debian's libclblast1).

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::time::Instant;

use tenstow::{DType, Device, Raw, SharedTensor, ops};

const SIZE: usize = 1024;
const ROW_MAJOR: i32 = 101;
const NO_TRANSPOSE: i32 = 111;

type Handle = *mut c_void;
#[rustfmt::skip]
type Sgemm = unsafe extern "C" fn(
    i32, i32, i32, usize, usize, usize, f32, Handle, usize, usize, Handle, usize, usize, f32, Handle, usize, usize,
    *mut Handle, *mut Handle,
) -> i32;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let gpu = Device::builder("opencl").open()?;
    let values: Vec<f32> = (0..SIZE * SIZE).map(|index| (index % 7) as f32 - 3.0).collect();
    let (a, b) =
        (SharedTensor::from_slice(&gpu, &values, &[SIZE; 2])?, SharedTensor::from_slice(&gpu, &values, &[SIZE; 2])?);
    let mut theirs = SharedTensor::new(DType::F32, &[SIZE; 2]);
    theirs.write_only(&gpu)?.fill(0.0f32)?;

    // SAFETY: the library has no harmful initialiser, and this is the function's signature.
    let (_library, sgemm) = unsafe {
        let library = libloading::Library::new("libclblast.so.1")?;
        let sgemm = *library.get::<Sgemm>("CLBlastSgemm")?;
        (library, sgemm)
    };
    let multiply = |a: Raw, b: Raw, mut c: Raw| {
        let (order, plain, none) = (ROW_MAJOR, NO_TRANSPOSE, std::ptr::null_mut());
        // SAFETY: each matrix fills a buffer of its own, and the work goes on the tensors' stream.
        #[rustfmt::skip]
        let status = unsafe {
            sgemm(order, plain, plain, SIZE, SIZE, SIZE, 1.0, a.memory, 0, SIZE, b.memory, 0, SIZE, 0.0, c.memory, 0, SIZE, &mut c.stream, none)
        };
        assert_eq!((status, opencl3::command_queue::finish(c.stream)), (0, Ok(())));
    };

    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..11 {
        let start = Instant::now();
        let ours = ops::matmul(&gpu, &a, &b)?;
        gpu.synchronize()?;
        times[0].push(start.elapsed());
        let (left, right, mut result, start) = (a.read(&gpu)?, b.read(&gpu)?, theirs.read_write(&gpu)?, Instant::now());
        // SAFETY: the closure reads two tensors and writes the third, and has finished when it returns.
        unsafe { left.with_raw(|a| right.with_raw(|b| result.with_raw(|c| multiply(a, b, c)))) }???;
        times[1].push(start.elapsed());
        assert!(ours.read(&gpu.host())?.as_slice::<f32>()? == theirs.read(&gpu.host())?.as_slice::<f32>()?);
    }
    let [ours, theirs] = times.map(|mut times| {
        times.sort();
        2.0 * (SIZE as f64).powi(3) / times[times.len() / 2].as_secs_f64() / 1e9
    });
    println!("{ours:.1} GFLOP/s beside CLBlast's {theirs:.1}: {:.2} of its time", theirs / ours);
    Ok(())
}
